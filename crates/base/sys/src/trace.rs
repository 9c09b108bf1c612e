//! Following a family of processes with ptrace, to hear of their refused calls where seccomp has no listener.

use std::io;

use rustix::process::Pid;

use crate::check;

/// Why a traced thread has stopped. It stays so until it is resumed.
pub enum Stop {
    /// Its filter has passed a call to the tracer, and would let it run.
    Call,
    /// It has started a thread or a process, which is traced too.
    Spawned,
    /// Its process has been suspended.
    Suspended,
    /// A signal is about to reach it. Zero is none.
    Signal(i32),
}

fn request(request: libc::c_uint, thread: Pid, data: usize) -> io::Result<()> {
    // SAFETY: this module passes either an integer, or the address of a live `user_regs_struct` for a request
    // that reads or writes exactly one.
    check(unsafe { libc::syscall(libc::SYS_ptrace, request, thread.as_raw_pid(), 0usize, data) }).map(drop)
}

/// Traces `thread` and all that it starts. They are killed if the caller ends.
pub fn seize(thread: Pid) -> io::Result<()> {
    let spawns = libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK | libc::PTRACE_O_TRACECLONE;
    let options = spawns | libc::PTRACE_O_TRACESECCOMP | libc::PTRACE_O_EXITKILL;
    request(libc::PTRACE_SEIZE, thread, options.unsigned_abs() as usize)
}

/// Waits for a traced thread to stop. It is an error once there is none.
pub fn next_stop() -> io::Result<(Pid, Stop)> {
    loop {
        let mut status = 0;
        // SAFETY: `status` is writable, and outlives the call.
        let thread = match check(unsafe { libc::waitpid(-1, &raw mut status, libc::__WALL) }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            thread => Pid::from_raw(i32::try_from(thread?).map_err(io::Error::other)?),
        };
        let Some(thread) = thread.filter(|_| libc::WIFSTOPPED(status)) else { continue };
        let stop = match (status >> 16, libc::WSTOPSIG(status)) {
            (0, signal) => Stop::Signal(signal),
            (libc::PTRACE_EVENT_SECCOMP, _) => Stop::Call,
            (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Stop::Signal(0),
            (libc::PTRACE_EVENT_STOP, _) => Stop::Suspended,
            _ => Stop::Spawned,
        };
        return Ok((thread, stop));
    }
}

/// Lets a thread go on as it would have without a tracer. After a [`Stop::Call`], cancel the call first.
pub fn resume(thread: Pid, stop: &Stop) -> io::Result<()> {
    match stop {
        Stop::Suspended => request(libc::PTRACE_LISTEN, thread, 0),
        Stop::Signal(signal) => request(libc::PTRACE_CONT, thread, signal.unsigned_abs() as usize),
        Stop::Call | Stop::Spawned => request(libc::PTRACE_CONT, thread, 0),
    }
}

/// Makes a stopped call fail, with the `errno` that `decide` gives for its number and arguments.
#[cfg(target_arch = "x86_64")]
pub fn cancel_call<T>(thread: Pid, decide: impl FnOnce(u32, [u64; 6]) -> (i32, T)) -> io::Result<T> {
    // SAFETY: `user_regs_struct` holds only integers, for which all-zero bytes are valid.
    let mut registers: libc::user_regs_struct = unsafe { std::mem::zeroed() };
    request(libc::PTRACE_GETREGS, thread, (&raw mut registers).expose_provenance())?;
    let libc::user_regs_struct { orig_rax, rdi, rsi, rdx, r10, r8, r9, .. } = registers;
    let (errno, decision) = decide(orig_rax.try_into().unwrap_or(u32::MAX), [rdi, rsi, rdx, r10, r8, r9]);
    (registers.orig_rax, registers.rax) = (u64::MAX, (-i64::from(errno.max(1))).cast_unsigned());
    request(libc::PTRACE_SETREGS, thread, (&raw const registers).expose_provenance()).map(|()| decision)
}

/// Only a gVisor guest is traced, and that tier needs x86-64.
#[cfg(not(target_arch = "x86_64"))]
pub fn cancel_call<T>(_: Pid, _: impl FnOnce(u32, [u64; 6]) -> (i32, T)) -> io::Result<T> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Runs `child` in a copy of this process, which keeps every descriptor. Unlike `process::run_in_child`, it needs nothing
/// that gVisor lacks. A process with several threads is refused. Returns the copy's pid.
pub fn fork_tracer(child: impl FnOnce() -> i32) -> io::Result<i32> {
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: there is one thread, so the child inherits no held lock.
    let pid = check(unsafe { libc::fork() })?;
    if pid == 0 {
        let status = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).unwrap_or(1);
        // SAFETY: `_exit` runs no destructor of the parent's values.
        unsafe { libc::_exit(status) }
    }
    i32::try_from(pid).map_err(io::Error::other)
}
