//! Forking, and the state that a new process starts with.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use rustix::process::Pid;
use rustix::thread::UnshareFlags;

use crate::{check, signal};

/// The smallest size of a page. With a larger one, the kernel refuses a range that is not aligned to it.
const PAGE: u64 = 0x1000;

/// A child made by [`run_in_child`].
pub struct Forked {
    pub pid: Pid,
    pub pidfd: OwnedFd,
}

/// Runs `child` in a copy of this process that starts in new `namespaces`, and in the v2 `cgroup` if given.
///
/// The copy exits with the status that `child` returns. Of the descriptors above 2 it has only those in
/// `keep`, so `child` must use no other that it captured. What `child` owns is dropped in the parent.
/// A process with several threads is refused.
pub fn run_in_child(
    namespaces: UnshareFlags,
    cgroup: Option<BorrowedFd<'_>>,
    keep: &[RawFd],
    child: impl FnOnce() -> i32,
) -> io::Result<Forked> {
    // Unsharing the address space is a no-op that the kernel refuses when another thread shares it.
    // SAFETY: CLONE_VM changes no descriptor table and no memory.
    check(unsafe { libc::unshare(libc::CLONE_VM) })?;

    let mut pidfd: RawFd = -1;
    let flags = u64::from(namespaces.bits() | libc::CLONE_PIDFD.unsigned_abs());
    // SAFETY: the `unshare` above has shown that there is one thread, and only this one could have started another.
    let pid = check(unsafe { fork(flags, cgroup, &mut pidfd) })?;
    let Some(pid) = Pid::from_raw(i32::try_from(pid).map_err(io::Error::other)?) else {
        let status = match close_all_but(keep) {
            Ok(()) => catch_unwind(AssertUnwindSafe(child)).unwrap_or(1),
            Err(_) => 1,
        };
        // SAFETY: `_exit` runs no destructor, so the owners of the descriptors closed above never see them.
        unsafe { libc::_exit(status) }
    };
    // SAFETY: CLONE_PIDFD made the kernel store a new descriptor here, which nothing else owns.
    Ok(Forked { pid, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } })
}

/// Uses `clone3` only when it must, because container runtimes commonly refuse it.
///
/// # Safety
///
/// The process must have one thread. The child would otherwise inherit locks, the allocator's among them, that no thread
/// of its own will release. `flags` must not share memory or descriptors.
unsafe fn fork(flags: u64, cgroup: Option<BorrowedFd<'_>>, pidfd: &mut RawFd) -> libc::c_long {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let exit_signal = u64::from(libc::SIGCHLD.unsigned_abs());
    let pidfd = std::ptr::from_mut(pidfd);
    let Some(cgroup) = cgroup else {
        // SAFETY: without CLONE_VM and with no new stack this is `fork`. The caller has checked that there
        // is one thread, so the child inherits no held lock. `pidfd` is writable, and is the third argument
        // on x86-64 and aarch64 alike.
        return unsafe { libc::syscall(libc::SYS_clone, flags | exit_signal, 0usize, pidfd, 0usize, 0usize) };
    };
    // SAFETY: `clone_args` holds only integers, for which all-zero bytes are valid.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = flags | CLONE_INTO_CGROUP;
    arguments.pidfd = pidfd.expose_provenance() as u64;
    arguments.exit_signal = exit_signal;
    arguments.cgroup = cgroup.as_raw_fd().unsigned_abs().into();
    // SAFETY: a `fork` of a single thread, as above; `arguments` outlives the call and has the size passed.
    unsafe { libc::syscall(libc::SYS_clone3, &raw mut arguments, size_of::<libc::clone_args>()) }
}

/// Closes every descriptor above 2. Call it first in `main`, before anything in the process owns one.
pub fn close_inherited() -> io::Result<()> {
    close_all_but(&[])
}

fn close_all_but(keep: &[RawFd]) -> io::Result<()> {
    let mut stops: Vec<u32> = keep.iter().map(|fd| fd.unsigned_abs()).filter(|fd| *fd > 2).collect();
    stops.sort_unstable();
    stops.push(u32::MAX);
    let mut first = 3;
    for stop in stops {
        if first < stop {
            // SAFETY: no owner of these descriptors runs again: either none exists yet (`close_inherited`),
            // or it lives in a stack frame that the child of `run_in_child` never returns to.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, stop - 1, 0) })?;
        }
        first = stop.saturating_add(1);
    }
    Ok(())
}

/// Makes `command` start as a job: in a process group of its own, with default signal handling, and in the
/// foreground of `terminal`, which must be the caller's controlling terminal.
pub fn start_as_job(command: &mut Command, terminal: Option<OwnedFd>) {
    let prepare = move || {
        rustix::process::setpgid(None, None)?;
        if let Some(terminal) = &terminal {
            // A background group may take the terminal only while SIGTTOU is blocked.
            signal::block(&[signal::Signal::TTOU])?;
            rustix::termios::tcsetpgrp(terminal, rustix::process::getpid())?;
        }
        signal::reset_all()
    };
    // SAFETY: `prepare` makes only async-signal-safe system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// Makes `command` start a session of its own, with default signal handling, that `terminal` controls.
pub fn start_as_session(command: &mut Command, terminal: Option<OwnedFd>) {
    let prepare = move || {
        // SAFETY: `setsid` touches no memory. An old gVisor returns 0 from it, which `rustix` cannot take.
        check(unsafe { libc::setsid() })?;
        terminal.iter().try_for_each(rustix::process::ioctl_tiocsctty)?;
        signal::reset_all()
    };
    // SAFETY: `prepare` makes only async-signal-safe system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// Gives `command` each descriptor under the number beside it. No descriptor that its start needs may have one of those
/// numbers, these included.
pub fn pass_descriptors(command: &mut Command, descriptors: Vec<(OwnedFd, RawFd)>) {
    let prepare = move || {
        // SAFETY: this runs in the child just before `exec`, where no owner of a descriptor that it replaces runs again.
        descriptors
            .iter()
            .try_for_each(|(fd, number)| check(unsafe { libc::dup2(fd.as_raw_fd(), *number) }).map(drop))
    };
    // SAFETY: `prepare` makes only async-signal-safe system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// A copy of a descriptor that this process was started with. Those that it opened itself close on `exec`.
pub fn copy_inherited(number: RawFd) -> Option<OwnedFd> {
    // SAFETY: `F_GETFD` touches no memory, and fails for a number that is not open.
    if unsafe { libc::fcntl(number, libc::F_GETFD) } != 0 {
        return None;
    }
    // SAFETY: as above, and the descriptor itself stays as it is.
    let copy = Some(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) }).filter(|copy| *copy >= 0)?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Some(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Moves the caller into a new cgroup namespace, whose root is its present cgroup.
pub fn unshare_cgroup() -> io::Result<()> {
    // SAFETY: only CLONE_FILES can make `unshare` invalidate what this process owns, and it is not passed.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }?)
}

/// Unmaps the code of the program and its libraries, most of which only start-up needed. What is used again comes
/// back from the page cache, and the kernel can reclaim the rest first. The free pages of the heap and the stack go too.
pub fn release_memory() {
    unsafe extern "C" fn release(
        object: *mut libc::dl_phdr_info,
        _: usize,
        _: *mut libc::c_void,
    ) -> libc::c_int {
        // SAFETY: `dl_iterate_phdr` passes a valid description, with `dlpi_phnum` headers, for this call's duration.
        let (base, headers) = unsafe {
            (
                (*object).dlpi_addr,
                std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into()),
            )
        };
        for header in
            headers.iter().filter(|header| header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_W == 0)
        {
            // gVisor's vDSO is linked at an address that wraps.
            let Some(first) = base.checked_add(header.p_vaddr) else { continue };
            let start = first.next_multiple_of(PAGE);
            let length = (first + header.p_filesz).saturating_sub(start) / PAGE * PAGE;
            // SAFETY: these whole pages lie in a segment that is never written, so one that is dropped reads the
            // same when it is next touched.
            unsafe { libc::syscall(libc::SYS_madvise, start, length, libc::MADV_DONTNEED) };
        }
        0
    }
    #[cfg(target_env = "gnu")]
    // SAFETY: the allocator takes its own locks, and gives back only pages that hold nothing.
    unsafe {
        libc::malloc_trim(0)
    };
    // SAFETY: `release` ignores the data pointer, and neither unwinds nor loads a library.
    unsafe { libc::dl_iterate_phdr(Some(release), std::ptr::null_mut()) };
    release_stack();
}

/// Frees the pages that deeper calls have left on the first thread's stack.
#[inline(never)]
fn release_stack() {
    /// The kernel maps nothing else within 1 MiB below that stack.
    const DEPTH: u64 = 512 << 10;
    if rustix::thread::gettid() != rustix::process::getpid() {
        return;
    }
    let marker = 0_u8;
    let here = std::ptr::from_ref(std::hint::black_box(&marker)).addr() as u64;
    let end = (here - PAGE) / PAGE * PAGE;
    // SAFETY: the range starts a whole page below this small frame, so no live frame is in it, nor that of `syscall`. It
    // holds only stack, and addresses that are not mapped, which the kernel passes over.
    unsafe { libc::syscall(libc::SYS_madvise, end - DEPTH, DEPTH, libc::MADV_DONTNEED) };
}

/// What all the threads of any process have used so far.
pub fn cpu_time(pid: Pid) -> io::Result<std::time::Duration> {
    // The clock's id, as `clock_getcpuclockid` makes it with a further system call.
    let (clock, mut time) = (!pid.as_raw_pid() << 3 | 2, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: `time` is writable, and outlives the call.
    check(unsafe { libc::clock_gettime(clock, &raw mut time) })?;
    Ok(std::time::Duration::new(
        time.tv_sec.unsigned_abs(),
        time.tv_nsec.try_into().map_err(io::Error::other)?,
    ))
}

/// Moves the caller, which must have one thread, into a new user namespace.
pub fn unshare_user() -> io::Result<()> {
    // SAFETY: as in `unshare_cgroup`, CLONE_FILES is not passed.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER) }?)
}

/// Moves the caller into a new mount namespace.
pub fn unshare_mounts() -> io::Result<()> {
    // SAFETY: as in `unshare_cgroup`, CLONE_FILES is not passed.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?)
}

/// Gives the calling thread a working directory and a umask of its own.
pub fn unshare_directories() -> io::Result<()> {
    // SAFETY: as in `unshare_cgroup`, CLONE_FILES is not passed.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?)
}

/// Signals every other process of the pid namespace. Only its process 1 may call this.
pub fn signal_all_others(signal: rustix::process::Signal) -> io::Result<()> {
    if !rustix::process::getpid().is_init() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    // SAFETY: `kill` touches no memory.
    check(unsafe { libc::kill(-1, signal.as_raw()) }).map(drop)
}

/// Unlike `rustix`'s calls, these two allow for a leader that is outside the pid namespace, and so has pid 0.
pub fn leads_session() -> bool {
    // SAFETY: `getsid` touches no memory.
    unsafe { libc::getsid(0) == rustix::process::getpid().as_raw_pid() }
}

/// Whether `terminal` controls this process, and has another process group in the foreground.
pub fn in_background(terminal: BorrowedFd<'_>) -> bool {
    // SAFETY: neither call touches memory.
    let (foreground, own) = unsafe { (libc::tcgetpgrp(terminal.as_raw_fd()), libc::getpgrp()) };
    foreground != -1 && foreground != own
}
