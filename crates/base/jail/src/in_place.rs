//! Confines the calling process where it is, for a host that allows no new namespace, as a restricted Pod does not.

use std::path::PathBuf;

use cofferdam_wire::{Result, Step};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::landlock;
use crate::seccomp::{self, Filter, Hearer, Profile};

/// Drops every capability, and enforces `filter` and a view of only the `readable` paths. Threads that exist already stay
/// as they are, so start none first.
pub fn confine_in_place(filter: Filter, readable: &[PathBuf]) -> Result<()> {
    let none = CapabilitySet::empty();
    rustix::thread::set_no_new_privs(true).step("set no_new_privs")?;
    landlock::allow_only_reading(readable)?;
    rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )
    .step("drop capabilities")?;
    seccomp::enforce(Profile { filter, refuse_set_id: false, refuse_root: false }, Hearer::Nobody).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_paths_can_be_read() {
        let top = tempfile::tempdir().unwrap();
        let [named, other] = ["named", "other"].map(|name| top.path().join(name));
        [&named, &other].iter().for_each(|path| std::fs::write(path, "x").unwrap());
        let confined = || {
            confine_in_place(Filter::Gateway, std::slice::from_ref(&named)).unwrap();
            [
                std::fs::read(&named).is_ok(),
                std::fs::read(&other).is_ok(),
                std::fs::write(&named, "y").is_ok(),
            ]
        };
        assert_eq!(std::thread::scope(|scope| scope.spawn(confined).join().unwrap()), [true, false, false]);
        std::fs::read(&other).unwrap();
    }
}
