//! Signal masks and `signalfd`. Cofferdam installs no signal handler.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

pub use rustix::process::Signal;

use crate::check;

fn set_of(signals: &[Signal]) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the whole set before `sigaddset` or `assume_init` reads it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal.as_raw());
        }
        set.assume_init()
    }
}

fn change_mask(how: libc::c_int, signals: &[Signal]) -> io::Result<()> {
    // SAFETY: the set is initialised and outlives the call; the old mask is not asked for.
    check(unsafe { libc::sigprocmask(how, &set_of(signals), std::ptr::null_mut()) })?;
    Ok(())
}

/// Blocks `signals` in this thread, and so in the threads and processes that it starts.
pub fn block(signals: &[Signal]) -> io::Result<()> {
    change_mask(libc::SIG_BLOCK, signals)
}

/// For a helper thread, which must leave every signal to the thread that watches for them.
pub fn block_all() -> io::Result<()> {
    block(&(1..32).filter_map(Signal::from_named_raw).collect::<Vec<_>>())
}

/// Unblocks `signals` in this thread.
pub fn unblock(signals: &[Signal]) -> io::Result<()> {
    change_mask(libc::SIG_UNBLOCK, signals)
}

/// Gives `signal` its default action.
pub fn reset(signal: Signal) {
    reset_number(signal.as_raw());
}

fn reset_number(number: libc::c_int) {
    // SAFETY: the default action runs no code of ours. A number that cannot be changed only fails.
    unsafe { libc::signal(number, libc::SIG_DFL) };
}

/// Gives every signal its default action, and unblocks it.
pub fn reset_all() -> io::Result<()> {
    (1..=64).for_each(reset_number);
    change_mask(libc::SIG_SETMASK, &[])
}

/// Whether `signal` is ignored, as SIGHUP is under `nohup`.
pub fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: a null new action only queries. `action` is writable, and valid while still all zero.
    unsafe {
        libc::sigaction(signal.as_raw(), std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Signals delivered through a descriptor.
pub struct Signals(OwnedFd);

impl Signals {
    /// Blocks `signals` and starts queueing them. Call it before starting any thread.
    pub fn watch(signals: &[Signal]) -> io::Result<Self> {
        block(signals)?;
        // SAFETY: the set is initialised and outlives the call.
        let fd = unsafe { libc::signalfd(-1, &set_of(signals), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) };
        check(fd)?;
        // SAFETY: given -1, `signalfd` returns a new descriptor, which nothing else owns.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// The next queued signal, without waiting.
    pub fn take(&self) -> Option<Signal> {
        let mut record = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.0, &mut record).ok()?;
        Signal::from_named_raw(i32::from_ne_bytes(*record.first_chunk()?))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
