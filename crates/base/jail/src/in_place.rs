//! Confines the calling process where it is: for work on the caller's own files, and for a host that allows no new namespace,
//! as a restricted Pod does not.

use std::path::PathBuf;

use cofferdam_wire::{Result, Step};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::gate::FILE_CAPABILITIES;
use crate::landlock;
use crate::seccomp::{self, Filter, Hearer, Profile};

/// The files that a process keeps, with all beneath them. Those that do not exist are left out.
#[derive(Default)]
pub struct Reach {
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    /// Root keeps its capabilities over files.
    pub keeps_file_rights: bool,
}

/// Drops capabilities, and enforces `filter` and `reach`. Threads that exist already stay as they are, so start none first.
pub fn confine_in_place(filter: Filter, reach: &Reach) -> Result<()> {
    rustix::thread::set_no_new_privs(true).step("set no_new_privs")?;
    landlock::allow_only(&reach.readable, &reach.writable)?;
    let drop_others = |own: CapabilitySets| {
        let kept =
            if reach.keeps_file_rights { own.effective & FILE_CAPABILITIES } else { CapabilitySet::empty() };
        rustix::thread::set_capabilities(
            None,
            CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
        )
    };
    rustix::thread::capabilities(None).and_then(drop_others).step("drop capabilities")?;
    seccomp::enforce(Profile::of(filter), Hearer::Nobody).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_paths_are_in_reach() {
        let top = tempfile::tempdir().unwrap();
        let paths = ["read", "write", "other"].map(|name| top.path().join(name));
        paths.iter().for_each(|path| std::fs::write(path, "x").unwrap());
        let tried =
            || paths.each_ref().map(|path| (std::fs::read(path).is_ok(), std::fs::write(path, "y").is_ok()));
        for (filter, can_write) in [(Filter::Gateway, false), (Filter::Tree, true)] {
            let confined = || {
                let (readable, writable) =
                    (vec![paths[0].clone()], paths.iter().skip(1).take(can_write.into()).cloned().collect());
                confine_in_place(filter, &Reach { readable, writable, keeps_file_rights: can_write })
                    .unwrap();
                tried()
            };
            let reached = std::thread::scope(|scope| scope.spawn(confined).join().unwrap());
            assert_eq!(reached, [(true, false), (can_write, can_write), (false, false)]);
        }
        assert_eq!(tried(), [(true, true); 3]);
    }
}
