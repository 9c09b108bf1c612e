//! Mounts a filesystem in a microVM. Set-id bits and file capabilities have no effect on it.

use std::ffi::CString;
use std::fs;
use std::path::Path;

use cofferdam_wire::{Result, Step};
use rustix::mount::MountFlags;

pub(crate) fn mount(kind: &str, source: &str, target: impl AsRef<Path>, options: &str) -> Result<()> {
    let target = target.as_ref();
    let step = format_args!("mount {}", target.display());
    let mut flags = MountFlags::NOSUID | MountFlags::NOATIME;
    flags.set(MountFlags::RDONLY, options == "ro");
    fs::create_dir_all(target).step(step)?;
    rustix::mount::mount(source, target, kind, flags, CString::new(options).step(step)?.as_c_str()).step(step)
}
