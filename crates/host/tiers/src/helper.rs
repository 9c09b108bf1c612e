//! A process beside runsc in its jail. runsc takes orders to pause or save only from another runsc, which this starts.

use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::{fs, io};

use cofferdam_policy::printable;
use cofferdam_wire::{Channel, Message};
use rustix::process::{DumpableBehavior, getegid, geteuid};
use serde::{Deserialize, Serialize};

/// To the helper, a command. From it, nothing if that worked, and otherwise its errors.
#[derive(Serialize, Deserialize)]
pub(crate) struct HelperMessage(pub Vec<String>);

impl Message for HelperMessage {
    const MAX_BYTES: usize = 8 << 10;
}

/// In the jail. `runsc --rootless` would make these namespaces itself, but cannot restore.
pub(crate) fn start_helper(socket: OwnedFd) -> io::Result<()> {
    let maps = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("0 {} 1", geteuid().as_raw())),
        ("gid_map", format!("0 {} 1", getegid().as_raw())),
    ];
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    cofferdam_sys::process::unshare_user()?;
    maps.iter().try_for_each(|(file, map)| fs::write(format!("/proc/self/{file}"), map))?;
    cofferdam_sys::process::unshare_mounts()?;
    let kept = [std::os::fd::AsRawFd::as_raw_fd(&socket)];
    let serve = || {
        let supervisor = Channel::<HelperMessage, HelperMessage>::new(socket);
        while let Ok(HelperMessage(words)) = supervisor.receive() {
            let ran = Command::new("/bin/runsc").args(words).env_clear().stdin(Stdio::null()).output();
            let errors = match ran {
                Ok(ran) if ran.status.success() => None,
                Ok(ran) => {
                    Some(printable(ran.stderr.split(|byte| *byte == b'\n').next().unwrap_or_default(), 400))
                }
                Err(error) => Some(error.to_string()),
            };
            let _ = supervisor.send(&HelperMessage(errors.into_iter().collect()));
        }
        0
    };
    cofferdam_sys::process::run_in_child(rustix::thread::UnshareFlags::empty(), None, &kept, serve).map(drop)
}
