//! What a tier declares of itself. Code outside the tiers asks this, and never which tier it has.

#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The process on the host that a workload would have to take over first, as a report names it.
    pub outer_process: &'static str,
    /// What stands between that process and the host's kernel, in a report's words.
    pub outer_filter: &'static str,
    /// The workload's calls go to a kernel of its own, whose memory a snapshot can hold.
    pub has_own_kernel: bool,
    /// The sandbox works on a disk with a copy of the shares. Its files take no memory, and it enforces its own limits.
    pub copies_shares: bool,
    pub needs_image: bool,
    pub needs_kvm: bool,
    /// Landlock confines the workload, so its programs can be narrowed.
    pub has_landlock: bool,
    /// What `--debugger` can allow.
    pub debugging: cofferdam_jail::Debugging,
    /// Files inside can have several owners, so that one user can become another.
    pub has_several_users: bool,
    pub owners: Owning,
    /// The workload can be let run containers and sandboxes of its own.
    pub can_nest: bool,
    pub own_binary: OwnBinary,
}

/// Where an image's files get their owners.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owning {
    InJail,
    InGuest,
    OnDisk,
}

/// Where Cofferdam's own binary is before anything asks for it.
#[derive(Clone, Copy, Debug)]
pub enum OwnBinary {
    Absent,
    /// In the guest, outside the sandbox's root.
    InGuest,
    InSandbox,
}
