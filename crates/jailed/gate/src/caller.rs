//! The thread whose call is waiting, and the gate's own rights while it acts for that thread.

use std::cell::{Cell, OnceCell};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use cofferdam_jail::{FILE_CAPABILITIES, OWN_CAPABILITIES};
use cofferdam_sys::mediate::read_memory;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Gid, Pid, PidfdFlags, PidfdGetfdFlags, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets};

const PAGE: u64 = 4096;
const MAX_PATH: usize = 4096;
/// No thread has this id.
const OWN_THREAD: u32 = 0;
const BY_PATH: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// A path that leads to an open file. It is relative, since the gate stands in its own `/proc/self/fd`.
pub(crate) fn path_of(file: &impl AsFd) -> String {
    file.as_fd().as_raw_fd().to_string()
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Rights {
    uid: Uid,
    gid: Gid,
    capabilities: CapabilitySet,
}

/// The gate's own process.
pub(crate) struct Process {
    proc: OwnedFd,
    descriptors: OwnedFd,
    pub root: OwnedFd,
    pub nests: bool,
    has_several_users: bool,
    own: Rights,
    present: Cell<Option<Rights>>,
    /// The thread whose umask the gate has, and when that was read. Reading it takes longer than making a file.
    pub last_umask: Cell<Option<(u32, Instant)>>,
}

impl Process {
    pub fn new(proc: OwnedFd, has_several_users: bool, nests: bool) -> io::Result<Self> {
        let descriptors = rustix::fs::openat(&proc, "self/fd", BY_PATH, Mode::empty())?;
        rustix::process::fchdir(&descriptors)?;
        let root = rustix::fs::open("/", BY_PATH, Mode::empty())?;
        let own = Rights {
            uid: rustix::process::geteuid(),
            gid: rustix::process::getegid(),
            capabilities: FILE_CAPABILITIES,
        };
        Ok(Self {
            proc,
            descriptors,
            root,
            nests,
            has_several_users,
            own,
            present: Some(own).into(),
            last_umask: None.into(),
        })
    }

    /// For the calls that take only a path, and a relative one.
    pub fn standing_in<T>(&self, directory: impl AsFd, act: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        rustix::process::fchdir(directory)?;
        let result = act();
        rustix::process::fchdir(&self.descriptors)?;
        result
    }

    fn assume(&self, rights: Rights) -> io::Result<()> {
        // After a failure, nothing is known of the rights.
        let before = self.present.take();
        if before == Some(rights) {
            self.present.set(before);
            return Ok(());
        }
        let keep = |effective| {
            let sets = CapabilitySets {
                effective,
                permitted: FILE_CAPABILITIES | OWN_CAPABILITIES,
                inheritable: CapabilitySet::empty(),
            };
            rustix::thread::set_capabilities(None, sets)
        };
        if before.is_none_or(|before| (before.uid, before.gid) != (rights.uid, rights.gid)) {
            keep(OWN_CAPABILITIES)?;
            rustix::thread::set_thread_res_gid(self.own.gid, rights.gid, self.own.gid)?;
            rustix::thread::set_thread_res_uid(self.own.uid, rights.uid, self.own.uid)?;
        }
        keep(OWN_CAPABILITIES | rights.capabilities)?;
        self.present.set(Some(rights));
        Ok(())
    }

    /// Takes the rights with which the gate keeps its store.
    pub fn act_as_self(&self) {
        // With fewer rights than these, the work fails by itself.
        let _ = self.assume(self.own);
    }
}

struct Status {
    process: Pid,
    umask: Mode,
    rights: Rights,
}

pub(crate) struct Caller<'a> {
    pub process: &'a Process,
    thread: u32,
    status: OnceCell<Option<Status>>,
}

impl<'a> Caller<'a> {
    pub fn new(process: &'a Process, thread: u32) -> Self {
        Self { process, thread, status: OnceCell::new() }
    }

    /// The gate itself, as it makes a guest's changes.
    pub fn own(process: &'a Process) -> Self {
        let status = Status { process: Pid::INIT, umask: Mode::empty(), rights: process.own };
        Self { process, thread: OWN_THREAD, status: Some(status).into() }
    }

    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        (length == 0 || read_memory(self.thread, address, &mut bytes).ok()? == length).then_some(bytes)
    }

    /// A string that ends in NUL, and is no longer than a path.
    pub fn text(&self, address: u64) -> Option<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() < MAX_PATH {
            // The next page may not be mapped.
            let start = address.checked_add(text.len() as u64)?;
            let part = self.bytes(start, usize::try_from(PAGE - start % PAGE).ok()?.min(512))?;
            let end = part.iter().position(|byte| *byte == 0);
            text.extend(&part[..end.unwrap_or(part.len())]);
            if end.is_some() {
                return Some(text).filter(|text| text.len() < MAX_PATH);
            }
        }
        None
    }

    /// The start of a file in the caller's directory of `/proc`.
    fn read(&self, name: &str) -> Option<String> {
        let file = rustix::fs::openat(
            &self.process.proc,
            format!("{}/{name}", self.thread),
            OFlags::CLOEXEC,
            Mode::empty(),
        )
        .ok()?;
        let mut buffer = [0; 4096];
        let length = rustix::io::read(file, &mut buffer).ok()?;
        Some(String::from_utf8_lossy(&buffer[..length]).into())
    }

    fn status(&self) -> io::Result<&Status> {
        let read = || {
            // The first line is a name of the caller's choosing, in which the kernel escapes line breaks.
            let text = self.read("status")?;
            let field = |name: &str, radix| {
                let line = text.lines().find_map(|line| line.strip_prefix(name))?;
                u64::from_str_radix(line.split_whitespace().next_back()?, radix).ok()
            };
            let id = |name| u32::try_from(field(name, 10)?).ok();
            let capabilities = CapabilitySet::from_bits_truncate(field("CapEff:", 16)?) & FILE_CAPABILITIES;
            Some(Status {
                process: Pid::from_raw(id("Tgid:")?.cast_signed())?,
                umask: Mode::from_raw_mode(field("Umask:", 8)?.try_into().ok()?),
                rights: Rights {
                    uid: Uid::from_raw(id("Uid:")?),
                    gid: Gid::from_raw(id("Gid:")?),
                    capabilities,
                },
            })
        };
        self.status.get_or_init(read).as_ref().ok_or_else(|| Errno::SRCH.into())
    }

    pub fn is(&self, process: Pid) -> bool {
        self.status().is_ok_and(|status| status.process == process)
    }

    /// Gives the gate the caller's rights over files, and no more.
    pub fn lend_rights(&self) -> io::Result<()> {
        let plain = Rights { capabilities: CapabilitySet::empty(), ..self.process.own };
        self.process.assume(if self.process.has_several_users || self.thread == OWN_THREAD {
            self.status()?.rights
        } else {
            plain
        })
    }

    pub fn lend_umask(&self) -> io::Result<()> {
        // Any call of `umask` clears this. It is also so brief that no other thread can have come by the id.
        let is_current = |(thread, read): (u32, Instant)| {
            thread == self.thread && read.elapsed() < Duration::from_millis(2)
        };
        if self.thread == OWN_THREAD || !self.process.last_umask.get().is_some_and(is_current) {
            rustix::process::umask(self.status()?.umask);
            self.process.last_umask.set(Some((self.thread, Instant::now())));
        }
        Ok(())
    }

    /// Whether this descriptor of the caller's is on a mount that takes changes by itself.
    pub fn can_change(&self, descriptor: i32) -> bool {
        let found = rustix::fs::statvfs(format!("../../{}/fd/{descriptor}", self.thread));
        found.is_ok_and(|mount| !mount.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY))
    }

    /// Turns an id that the caller gives into the gate's. `map` is `uid_map` or `gid_map`.
    pub fn translate(&self, map: &str, id: u32) -> Option<u32> {
        if !self.process.nests {
            return Some(id);
        }
        self.read(map)?.lines().find_map(|line| {
            let [inner, outer, count] =
                line.split_whitespace().flat_map(str::parse).collect::<Vec<u32>>().try_into().ok()?;
            outer.checked_add(id.checked_sub(inner).filter(|offset| *offset < count)?)
        })
    }

    /// The caller's own open file.
    pub fn duplicate(&self, descriptor: i32) -> io::Result<OwnedFd> {
        let process = rustix::process::pidfd_open(self.status()?.process, PidfdFlags::empty())?;
        Ok(rustix::process::pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty())?)
    }

    /// What a descriptor of the caller's leads to, or with `AT_FDCWD`, its working directory.
    pub fn reach(&self, descriptor: i32) -> io::Result<OwnedFd> {
        let name = match descriptor == rustix::fs::CWD.as_raw_fd() {
            true => format!("{}/cwd", self.thread),
            false => format!("{}/fd/{descriptor}", self.thread),
        };
        match rustix::fs::openat(&self.process.proc, name, BY_PATH, Mode::empty()) {
            // A process that is not dumpable has that directory closed.
            Err(Errno::ACCESS) => self.duplicate(descriptor),
            opened => Ok(opened?),
        }
    }
}
