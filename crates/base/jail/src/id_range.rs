//! Host ids for a jail's other users, such as the one that `apt` downloads as, or the owners of an image's files.

use std::fs::File;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::process::Command;
use std::{fs, io};

use cofferdam_wire::{Failure, Result, Step};
use rustix::process::{Pid, geteuid};

const COUNT: u32 = 65_535;
/// Root's ranges follow the ids of its jails' first users, and end below 2^31.
const FIRST_CLAIMED: u32 = 0x7040_0000;
const RANGES: u32 = 4000;
const CLAIMS: &str = "/run/cofferdam-ids";
const HELPERS: [&str; 2] = ["/usr/bin/newuidmap", "/usr/bin/newgidmap"];

pub(crate) struct IdRange {
    first_uid: u32,
    first_gid: u32,
    /// Root's lock on its range. An ordinary user's range is the one that the system gave it.
    claim: Option<File>,
}

/// Whether a jail of an ordinary user's can have further ids.
pub fn has_subordinate_ids() -> bool {
    IdRange::subordinate().is_some()
}

/// Maps the id `own` to `host`, and the others below 65,536 to a range.
fn lines(own: u32, host: u32, first: u32) -> String {
    let below = own.min(COUNT);
    let others = [(0, first, below), (own.saturating_add(1), first + below, COUNT - below)];
    let all = [(own, host, 1)].into_iter().chain(others).filter(|(.., count)| *count > 0);
    all.map(|(inside, outside, count)| format!("{inside} {outside} {count}\n")).collect()
}

impl IdRange {
    /// A range that no other live jail has.
    pub fn claim() -> io::Result<Self> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(CLAIMS)?;
        for index in 0..RANGES {
            let claim = File::create(format!("{CLAIMS}/{index}"))?;
            if claim.try_lock().is_ok() {
                let first = FIRST_CLAIMED + index * (COUNT + 1);
                return Ok(Self { first_uid: first, first_gid: first, claim: Some(claim) });
            }
        }
        Err(io::Error::other("all are in use"))
    }

    /// The caller's subordinate ids, if it has enough and the programs that map them are installed.
    pub fn subordinate() -> Option<Self> {
        let uid = geteuid().as_raw().to_string();
        let accounts = fs::read_to_string("/etc/passwd").unwrap_or_default();
        let name = accounts
            .lines()
            .find(|line| line.split(':').nth(2) == Some(&uid))
            .and_then(|line| line.split(':').next());
        let first = |file| {
            fs::read_to_string(file).ok()?.lines().find_map(|line| {
                match line.split(':').collect::<Vec<_>>()[..] {
                    [owner, first, count]
                        if (owner == uid || Some(owner) == name) && count.parse::<u32>().ok()? >= COUNT =>
                    {
                        first.parse().ok()
                    }
                    _ => None,
                }
            })
        };
        HELPERS.iter().all(|helper| fs::metadata(helper).is_ok_and(|file| file.uid() == 0)).then_some(())?;
        Some(Self { first_uid: first("/etc/subuid")?, first_gid: first("/etc/subgid")?, claim: None })
    }

    /// Each pair is the jail's own id inside and on the host. Everyone else gets this range.
    pub fn map(&self, pid: Pid, uid: (u32, u32), gid: (u32, u32)) -> Result<()> {
        let pid = pid.as_raw_pid().to_string();
        let maps = [("uid_map", uid, self.first_uid), ("gid_map", gid, self.first_gid)];
        for ((file, (own, host), first), helper) in maps.into_iter().zip(HELPERS) {
            let (step, map) = (format_args!("write the user namespace's {file}"), lines(own, host, first));
            if self.claim.is_some() {
                fs::write(format!("/proc/{pid}/{file}"), map).step(step)?;
                continue;
            }
            let ran = Command::new(helper).arg(&pid).args(map.split_whitespace()).output().step(step)?;
            if !ran.status.success() {
                return Err(Failure::new(step, String::from_utf8_lossy(&ran.stderr).trim())
                    .remedy("check /etc/subuid and /etc/subgid"));
            }
        }
        Ok(())
    }
}
