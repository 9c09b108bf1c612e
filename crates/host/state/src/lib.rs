//! What Cofferdam stores: the state directory, sandboxes' folders, snapshots and audit logs.

pub mod allowed;
pub mod audit;
mod directory;
mod files;
pub mod held;
pub mod homes;
pub mod logins;
mod marks;
pub mod registry;
pub mod reviewing;
pub mod snapshot;
mod text;
pub mod undo;
pub mod written;

pub use directory::{State, caller_home, full_disk_remedy, name_full_disk, state_directory, state_path};
pub use files::digest;
pub use marks::Marks;
pub use registry::check_name;
pub use snapshot::{Depth, Listed};
pub use text::quoted;
