//! Makes a caller's connections, on a kernel whose Landlock cannot keep it from the host's Unix sockets.
//!
//! None is left to the kernel, which would read the address again, and could find another socket behind the descriptor.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use cofferdam_sys::confine::{Notification, fail_notification};
use cofferdam_sys::mediate;
use rustix::fs::{CWD, OFlags, ResolveFlags, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::net::AddressFamily;
use rustix::net::sockopt::{Timeout, socket_domain, socket_timeout};
use rustix::process::Pid;

use crate::caller::{Caller, Process, path_of};
use crate::calls::{Answer, At};
use crate::files::{is_mount, kind_of};
use crate::locate;
use crate::share::Share;

const MAX_ADDRESS_BYTES: usize = 128;
/// Each is a thread of the sandbox's that waits for room at a listener.
const MAX_WAITING: usize = 400;
const PAUSE: Duration = Duration::from_millis(5);

struct Attempt {
    call: u64,
    thread: u32,
    socket: OwnedFd,
    address: Vec<u8>,
    /// The socket's file, which `address` names by this descriptor.
    _file: Option<OwnedFd>,
    deadline: Option<Instant>,
}

pub(crate) struct Connections {
    init: Pid,
    waiting: Vec<Attempt>,
    last_try: Option<Instant>,
}

impl Attempt {
    /// Never waits. `None` if a caller that blocks would go on waiting.
    fn make(&self, is_first: bool) -> Option<io::Result<()>> {
        let Ok(flags) = rustix::fs::fcntl_getfl(&self.socket) else { return Some(Err(Errno::BADF.into())) };
        if flags.contains(OFlags::NONBLOCK) {
            return Some(mediate::connect(self.socket.as_fd(), &self.address));
        }
        let _ = rustix::fs::fcntl_setfl(&self.socket, flags | OFlags::NONBLOCK);
        let made = mediate::connect(self.socket.as_fd(), &self.address);
        let _ = rustix::fs::fcntl_setfl(&self.socket, flags);
        match made.as_ref().err().and_then(Errno::from_io_error) {
            // On loopback it has mostly been answered by now.
            Some(Errno::INPROGRESS) if is_first => self.make(false),
            Some(Errno::INPROGRESS | Errno::ALREADY | Errno::AGAIN) => {
                self.deadline.is_some_and(|deadline| Instant::now() >= deadline).then_some(made)
            }
            _ => Some(made),
        }
    }
}

/// All that the host shares is read-only to the sandbox, or is a mount of one file.
fn is_the_hosts(shares: &[Share], file: &OwnedFd) -> io::Result<bool> {
    let stat = rustix::fs::fstat(file)?;
    let is_read_only = rustix::fs::fstatvfs(file)?.f_flag.contains(StatVfsMountFlags::RDONLY);
    Ok(kind_of(&stat).is_socket()
        && (is_read_only || is_mount(file))
        && !shares.iter().any(|share| share.has_bound(&stat)))
}

impl Connections {
    pub fn new(init: Pid) -> Self {
        Self { init, waiting: Vec::new(), last_try: None }
    }

    pub fn connect(
        &mut self,
        shares: &[Share],
        caller: &Caller<'_>,
        call: &Notification,
    ) -> io::Result<Answer> {
        let [descriptor, address, length, ..] = call.arguments;
        let socket = match caller.duplicate(crate::calls::low(descriptor).cast_signed()) {
            // Init is as closed to the gate as to the workload, and dials only published ports.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && caller.is(self.init) => {
                return Ok(Answer::GoOn);
            }
            socket => socket?,
        };
        let length =
            usize::try_from(crate::calls::low(length)).ok().filter(|length| *length <= MAX_ADDRESS_BYTES);
        let mut address = caller.bytes(address, length.ok_or(Errno::INVAL)?).ok_or(Errno::FAULT)?;
        caller.lend_rights()?;
        let (unix, mut file) = (AddressFamily::UNIX.as_raw().to_ne_bytes(), None);
        let path = address.strip_prefix(&unix).and_then(|rest| rest.split(|byte| *byte == 0).next());
        if let Some(path) =
            path.filter(|path| !path.is_empty() && socket_domain(&socket) == Ok(AddressFamily::UNIX))
        {
            let at = At {
                descriptor: CWD.as_raw_fd(),
                path: path.into(),
                follows: true,
                resolve: ResolveFlags::empty(),
            };
            let (found, _) = locate::object(caller, &at)?;
            if is_the_hosts(shares, &found)? {
                return Err(Errno::ACCESS.into());
            }
            (address, file) = ([&unix, path_of(&found).as_bytes()].concat(), Some(found));
        }
        let deadline =
            socket_timeout(&socket, Timeout::Send)?.and_then(|timeout| Instant::now().checked_add(timeout));
        let attempt = Attempt { call: call.id, thread: call.thread, socket, address, _file: file, deadline };
        match attempt.make(true) {
            Some(made) => made.map(|()| Answer::Done),
            None if self.waiting.len() >= MAX_WAITING => Err(Errno::AGAIN.into()),
            None => {
                self.waiting.push(attempt);
                Ok(Answer::Later)
            }
        }
    }

    pub fn next_try(&self) -> Option<Duration> {
        (!self.waiting.is_empty()).then_some(PAUSE)
    }

    pub fn try_again(&mut self, listener: BorrowedFd<'_>, process: &Process) {
        if self.waiting.is_empty() || self.last_try.is_some_and(|last| last.elapsed() < PAUSE) {
            return;
        }
        self.last_try = Some(Instant::now());
        self.waiting.retain(|attempt| {
            // A signal may have ended the call.
            if !mediate::is_waiting(listener, attempt.call) {
                return false;
            }
            let made = Caller::new(process, attempt.thread)
                .lend_rights()
                .map_or_else(|error| Some(Err(error)), |()| attempt.make(false));
            let answer = |made: io::Result<()>| match made {
                Ok(()) => mediate::succeed(listener, attempt.call),
                Err(error) => fail_notification(
                    listener,
                    attempt.call,
                    error.raw_os_error().unwrap_or(Errno::IO.raw_os_error()),
                ),
            };
            made.map(answer).is_none()
        });
    }
}
