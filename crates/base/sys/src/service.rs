//! Starting a command as another user.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use crate::check;

/// Makes `command` start with these ids, and unless `uid` is root's, with no capability.
///
/// A user namespace may refuse `groups`. The command then has none, or if that is refused too, the caller's.
pub fn start_as_user(command: &mut Command, uid: u32, gid: u32, groups: Vec<u32>) {
    let prepare = move || {
        // SAFETY: `setgroups` reads only as many ids as it is told, which `groups` has; the others touch no
        // memory. The child has one thread, so the C library has no other to signal.
        unsafe {
            if libc::setgroups(groups.len(), groups.as_ptr()) == -1 {
                libc::setgroups(0, groups.as_ptr());
            }
            check(libc::setgid(gid))?;
            check(libc::setuid(uid))?;
        }
        if uid != 0 {
            // `setuid` leaves the inheritable set, and under some securebits all of them.
            let none = CapabilitySet::empty();
            set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
        }
        Ok(())
    };
    // SAFETY: `prepare` makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}
