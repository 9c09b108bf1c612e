//! Runs a program of the host's, such as a VMM, as the only thing in a jail.

use std::cell::OnceCell;
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use cofferdam_jail::{Access, Ending, Entry, Filter, Jail, JailPlan, Kind, Launcher};
use cofferdam_policy::printable;
use cofferdam_wire::{Channel, Failure, Message, Result, Step};
use serde::{Deserialize, Serialize};

use super::{Mishap, PATIENCE, is_breach};
use crate::view::View;
use crate::watch::escape::Escape;

/// The name of the role that executes the program.
pub(crate) const ROLE: &str = "program";
pub(crate) const LOADER: &str =
    if cfg!(target_arch = "aarch64") { "/lib/ld-linux-aarch64.so.1" } else { "/lib64/ld-linux-x86-64.so.2" };
const TAIL_BYTES: usize = 16 << 10;
const TAIL_LINES: usize = 15;

/// The descriptor on which a program finds the first of its [`Given::others`].
pub(crate) const FIRST_OTHER: i32 = 20;

/// The descriptors for a launch.
#[derive(Default)]
pub(crate) struct Given<'a> {
    pub input: Option<BorrowedFd<'a>>,
    pub others: Vec<BorrowedFd<'a>>,
    /// For a plan that restores.
    pub archive: Option<BorrowedFd<'a>>,
}

/// What the role does. It comes with the console, standard input, and the others.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Invocation {
    pub arguments: Vec<OsString>,
    pub environment: Vec<(String, String)>,
    /// Where to listen first. Landlock lets the program connect only to a socket that was made in its jail.
    pub listen: Option<String>,
    /// The program is root in namespaces of its own, and the last of the others is the channel to an aide there.
    pub has_aide: bool,
}

impl Message for Invocation {
    const MAX_BYTES: usize = 64 << 10;
}

/// The answer, with the listener if one was asked for.
#[derive(Serialize, Deserialize)]
struct Starting;

impl Message for Starting {
    const MAX_BYTES: usize = 0;
}

/// The role's entry point.
pub(crate) fn main(mut fds: Vec<OwnedFd>) -> i32 {
    let Some(supervisor) = fds.pop().map(Channel::<Starting, Invocation>::new) else { return 1 };
    let Ok((invocation, fds)) = supervisor.receive_with() else { return 1 };
    let mut fds = fds.into_iter();
    let execute = || -> io::Result<()> {
        let console = fds.next().ok_or(io::ErrorKind::InvalidInput)?;
        rustix::stdio::dup2_stdout(&console)?;
        rustix::stdio::dup2_stderr(&console)?;
        rustix::stdio::dup2_stdin(fds.next().ok_or(io::ErrorKind::InvalidInput)?)?;
        if invocation.has_aide {
            super::checkpoint::start_aide(fds.next_back().ok_or(io::ErrorKind::InvalidInput)?)?;
        }
        let others = fds
            .map(|fd| rustix::io::fcntl_dupfd_cloexec(fd, FIRST_OTHER))
            .collect::<rustix::io::Result<Vec<_>>>()?;
        others.iter().try_for_each(|fd| rustix::io::fcntl_setfd(fd, rustix::io::FdFlags::empty()))?;
        let listener = invocation.listen.map(UnixListener::bind).transpose()?;
        supervisor
            .send_with(&Starting, listener.as_ref().map(AsFd::as_fd).as_slice())
            .map_err(io::Error::other)?;
        let (program, arguments) = invocation.arguments.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        cofferdam_sys::signal::reset_all()?;
        Err(Command::new(program).args(arguments).env_clear().envs(invocation.environment).exec())
    };
    if let Err(error) = { execute }() {
        eprintln!("cannot execute the program: {error}");
    }
    1
}

#[derive(Clone)]
pub(crate) struct Program {
    pub path: PathBuf,
}

impl Program {
    /// Looks along PATH, except where a sandbox could have put a program of its own.
    pub fn find(name: &str, view: &View) -> Option<Self> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let directories =
            std::env::split_paths(&path).chain(["/usr/bin", "/usr/sbin", "/sbin"].map(PathBuf::from));
        let found = directories.filter(|directory| directory.is_absolute()).filter_map(|directory| {
            let resolved = cofferdam_workspace::resolve(&directory.join(name)).ok()?;
            let is_safe = resolved
                .links
                .iter()
                .chain([&resolved.path])
                .all(|path| !view.untrusted.iter().any(|top| path.starts_with(top)));
            is_safe.then_some(resolved.path)
        });
        found.into_iter().find(|path| path.is_file()).map(|path| Self { path })
    }

    pub fn own() -> Result<Self> {
        Ok(Self { path: std::env::current_exe().step("find Cofferdam's own binary")? })
    }

    /// Tells one build from another, wherever it is installed.
    pub fn fingerprint(&self) -> Result<String> {
        let sum = std::fs::File::open(&self.path).and_then(|file| crate::snapshot::sparse::scan(&file, None));
        let name = self.path.file_name().unwrap_or_default().display();
        sum.map(|sum| format!("{name} {:08x}", sum.crc32)).step(format_args!("read {name}"))
    }

    /// The loader and the shared libraries, where the loader looks for them. A static program has none.
    pub fn libraries(&self) -> Vec<PathBuf> {
        let listing =
            Command::new(LOADER).arg("--list").arg(&self.path).env_clear().stdin(Stdio::null()).output();
        let listing = listing
            .ok()
            .filter(|listing| listing.status.success())
            .map(|listing| listing.stdout)
            .unwrap_or_default();
        let text = String::from_utf8_lossy(&listing);
        let paths = text.lines().filter_map(|line| line.rsplit_once(" (")?.0.trim().rsplit(" => ").next());
        paths.filter(|path| path.starts_with('/')).map(PathBuf::from).collect()
    }

    /// A jail that holds this program, as `/bin/NAME`, with its libraries, and in which no other can be executed.
    pub fn plan(&self, name: &str, filter: Filter) -> Result<JailPlan> {
        let (inside, libraries) = (format!("/bin/{name}"), self.libraries());
        let mut plan = JailPlan::closed(ROLE, filter);
        plan.programs = Some(
            std::iter::once(inside.clone()).chain((!libraries.is_empty()).then(|| LOADER.into())).collect(),
        );
        plan.entries.push(host_file(inside, &self.path, Access::Read)?);
        for library in libraries {
            plan.entries.push(host_file(&library, &library, Access::Read)?);
        }
        Ok(plan)
    }
}

/// Paths in a guest, and the host's files that go there.
pub(crate) type GuestFiles = Vec<(String, PathBuf)>;

/// The files with which Cofferdam's own binary runs from `directory` on any Linux, and the words that start it.
pub fn portable_program(directory: &str) -> Result<(GuestFiles, Vec<String>)> {
    let own = Program::own()?;
    let place = |path: &Path| format!("{directory}/{}", path.file_name().unwrap_or_default().display());
    let mut files: Vec<_> = own.libraries().into_iter().map(|path| (place(&path), path)).collect();
    let loader = [place(LOADER.as_ref()), "--library-path".into(), directory.into()];
    let mut command: Vec<_> = loader.into_iter().filter(|_| !files.is_empty()).collect();
    command.push(place("cofferdam".as_ref()));
    files.push((place("cofferdam".as_ref()), own.path));
    Ok((files, command))
}

/// That binary as the first process of a guest of this kind.
pub(crate) fn guest_program(kind: &str) -> Result<(GuestFiles, Vec<String>)> {
    let (files, mut command) = portable_program("/.cofferdam")?;
    command.extend([cofferdam_relay::ARGUMENT, kind].map(String::from));
    Ok((files, command))
}

pub(crate) fn host_file(inside: impl Into<PathBuf>, source: &Path, access: Access) -> Result<Entry> {
    let source = source.canonicalize().step(format_args!("find {}", source.display()))?;
    let as_owner =
        access == Access::Write || access == Access::Read && !crate::view::is_program_path(&source);
    Ok(Entry::new(inside, Kind::Host { source, access, as_owner }))
}

/// The end of what a jailed program printed. The rest is read and dropped.
pub(crate) struct Console(mpsc::Receiver<Vec<u8>>, OnceCell<Vec<u8>>);

impl Console {
    fn open() -> io::Result<(Self, OwnedFd)> {
        let ((mut ours, theirs), (sender, receiver)) = (UnixStream::pair()?, mpsc::channel());
        std::thread::Builder::new().spawn(move || {
            // This thread starts before the supervisor takes over its signals, and must not receive them.
            let _ = crate::supervise::leave_signals();
            let (mut tail, mut buffer) = (Vec::new(), [0; 4096]);
            while let Ok(count @ 1..) = ours.read(&mut buffer) {
                tail.extend_from_slice(&buffer[..count]);
                tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            }
            sender.send(tail)
        })?;
        Ok((Self(receiver, OnceCell::new()), theirs.into()))
    }

    /// Call it once the program has been stopped.
    pub fn bytes(&self) -> &[u8] {
        self.1.get_or_init(|| self.0.recv_timeout(Duration::from_secs(5)).unwrap_or_default())
    }

    /// As lines to follow an error, safe for a terminal.
    pub fn tail(&self) -> String {
        let lines: Vec<_> = self
            .bytes()
            .split(|byte| *byte == b'\n')
            .map(<[u8]>::trim_ascii)
            .filter(|line| !line.is_empty())
            .collect();
        // A panic's reason comes before its long trace.
        let (head, last) = lines.split_at(lines.len().saturating_sub(TAIL_LINES));
        let reasons = head
            .iter()
            .filter(|line| line.starts_with(b"cofferdam: ") || line.windows(5).any(|word| word == b"panic"));
        reasons.take(3).chain(last).map(|line| format!("\n  | {}", printable(line, 200))).collect()
    }
}

pub(crate) struct Running {
    pub jail: Jail,
    pub console: Console,
    pub listener: Option<OwnedFd>,
}

impl Running {
    /// Ends the program, and adds what it said and did to the failure.
    pub fn fail(&self, failure: Failure, who: &'static str, own_breach: Option<Ending>) -> Mishap {
        let escape = is_breach(self.jail.end(), own_breach)
            .then(|| Escape { who, console: self.console.bytes().into() });
        Mishap::new(failure.detail(&self.console.tail()), escape, None)
    }
}

pub(crate) fn launch(
    launcher: Launcher,
    plan: JailPlan,
    invocation: &Invocation,
    given: &Given<'_>,
) -> Result<Running> {
    let step = format_args!("start {}", invocation.arguments[0].display());
    let (channel, socket) = Channel::<Invocation, Starting>::pair().step(step)?;
    let jail =
        launcher.launch(plan, &[socket.as_fd()].into_iter().chain(given.archive).collect::<Vec<_>>())?;
    drop(socket);
    let (console, writer) = Console::open().step(step)?;
    let channel = channel.with_patience(PATIENCE);
    let (nothing, _) = io::pipe().step(step)?;
    let fds = [&[writer.as_fd(), given.input.unwrap_or(nothing.as_fd())], given.others.as_slice()].concat();
    channel.send_with(invocation, &fds).step(step)?;
    let (Starting, mut fds) = channel.receive_with().step(step)?;
    Ok(Running { jail, console, listener: fds.pop() })
}
