//! Runs one role of this binary inside a jail that a [`JailPlan`] describes.
//!
//! [`Launcher`] executes the binary afresh, with an empty environment, as the *keeper*. The keeper makes the
//! cgroups and forks the jail's first process, which builds every layer in order and then enters its role.
//! The keeper stays outside. It ends the jail when told to, when its time is up, or when its owner dies, and
//! then removes the cgroups.

mod apparmor;
mod cgroup;
mod family;
mod freezer;
mod gate;
mod hits;
mod id_range;
mod identity;
mod image;
mod in_place;
mod init;
mod keeper;
mod landlock;
mod launcher;
mod memory;
pub mod mounts;
mod plan;
mod report;
mod rootfs;
mod seccomp;
mod stillness;
mod sys_files;
mod usage;
mod written;

pub use apparmor::apparmor_remedy;
pub use family::family_ids;
pub use gate::{FILE_CAPABILITIES, GateRole, GatedMounts, Handover, OWN_CAPABILITIES};
pub use id_range::has_subordinate_ids;
pub use identity::caller_is_root;
pub use image::{give_owners, memory_takes_layers};
pub use in_place::{Reach, confine_in_place};
pub use init::{drop_privileges, raise_descriptor_limit};
pub use keeper::{KEEPER_ARGUMENT, Role, keep};
pub use landlock::{landlock_abi, landlock_guards_sockets};
pub use launcher::{Jail, Launcher, Notice, Packer, Sensors};
pub use plan::{
    Access, Deferred, Enforce, Entry, Gated, Image, JailPlan, Kind, Layered, Limit, Network, Resources,
    Restore,
};
pub use report::{Ending, Enforcement, Layers, Resource};
pub use seccomp::{
    Debugging, Filter, Gating, Hearer, Imported, Listener, Narrowed, Profile, Refusals, Relayed, Sorter,
    Waiting, call_name, can_listen, enforce as enforce_filter, import_oci, is_always_allowed,
    is_ever_allowed, reported_as,
};
pub use usage::Usage;
