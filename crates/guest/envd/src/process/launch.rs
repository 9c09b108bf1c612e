//! Turning a request into a child with pipes or a terminal.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Uid, geteuid};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::thread::set_thread_res_uid;
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;

use crate::accounts::Account;
use crate::children::Child;
use crate::error::{Code, Context, Result};
use crate::service::Service;
use crate::{lock, login, register};

/// The service's end of a pipe or terminal.
pub(super) type End = Arc<AsyncFd<OwnedFd>>;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

impl Pty {
    pub fn resize(&self, terminal: &End) -> io::Result<()> {
        let size = Winsize { ws_row: self.size.rows, ws_col: self.size.cols, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(tcsetwinsize(terminal.get_ref(), size)?)
    }
}

#[derive(Deserialize)]
pub(super) struct Start {
    pub process: Config,
    pub tag: Option<String>,
    pty: Option<Pty>,
    stdin: Option<bool>,
}

#[derive(Default)]
pub(super) struct Ends {
    pub stdin: Option<End>,
    pub stdout: Option<End>,
    pub stderr: Option<End>,
    pub terminal: Option<End>,
}

pub(super) fn launch(service: &Service, account: &Account, start: &Start) -> Result<(Child, Ends)> {
    let mut command = command(service, account, &start.process)?;
    let (ends, terminal) = match &start.pty {
        Some(pty) => attach_terminal(&mut command, account, pty).cannot("open a terminal")?,
        None => (attach_pipes(&mut command, account, start.stdin != Some(false)).cannot("make pipes")?, None),
    };
    // The SDKs take `not_found` to be about a pid or the sandbox.
    let child = service.children.spawn(command, account, terminal).map_err(|error| {
        Code::Invalid
            .because(format_args!("cannot start '{}' as {}: {error}", start.process.cmd, account.name))
    })?;
    Ok((child, ends))
}

fn command(service: &Service, account: &Account, config: &Config) -> Result<Command> {
    let asked = config.cwd.as_deref().unwrap_or_default();
    let mut directory = service.resolve(account, asked);
    if !directory.is_dir() {
        if !asked.is_empty() {
            return Err(Code::Invalid.because(format_args!("cwd '{}' does not exist", directory.display())));
        }
        directory = "/".into();
    }
    let mut arguments = config.args.clone();
    let path = config
        .envs
        .get("PATH")
        .cloned()
        .or_else(|| lock(&service.variables).get("PATH").cloned())
        .or_else(|| std::env::var("PATH").ok());
    let saved = match (&*config.cmd, &mut arguments[..], path) {
        ("/bin/bash", [first, second, script], Some(path)) if first == "-l" && second == "-c" => {
            script.insert_str(0, login::RESTORE);
            Some((login::SAVED, path))
        }
        _ => None,
    };
    let mut command;
    if config.cmd == "/bin/bash" && !Path::new(&config.cmd).exists() {
        command = Command::new("/bin/sh");
        command.args(for_sh(&arguments));
    } else {
        command = Command::new(&config.cmd);
        command.args(&arguments);
    }
    command.envs(account.variables()).envs(saved);
    command.env("PWD", &directory).envs(&*lock(&service.variables)).envs(&config.envs).current_dir(directory);
    Ok(command)
}

/// Every `sh` has `-c`, `-i` and `-l`, but not bash's long options, which come first.
fn for_sh(arguments: &[String]) -> impl Iterator<Item = &str> {
    let count = arguments.iter().take_while(|word| word.starts_with("--") && word.len() > 2).count();
    let (long, rest) = arguments.split_at(count);
    long.iter().filter(|word| *word == "--login").map(|_| "-l").chain(rest.iter().map(String::as_str))
}

fn keep(end: OwnedFd) -> io::Result<End> {
    rustix::io::ioctl_fionbio(&end, true)?;
    register(end).map(Arc::new)
}

/// A pipe that `account` owns, or it could not reopen it as `/dev/stdout`.
fn pipe(account: &Account) -> io::Result<(OwnedFd, OwnedFd)> {
    let create = || pipe_with(PipeFlags::CLOEXEC);
    let ends = create()?;
    if fchown(&ends.0, Some(account.uid), None).is_ok() || !geteuid().is_root() {
        return Ok(ends);
    }
    // On gVisor a pipe keeps its creator as its owner. This thread's saved id lets it return to root.
    let act_as = |uid| set_thread_res_uid(None, uid, None);
    if act_as(Uid::from_raw(account.uid)).is_err() {
        return Ok(ends);
    }
    let ends = create();
    act_as(Uid::ROOT)?;
    Ok(ends?)
}

fn attach_pipes(command: &mut Command, account: &Account, with_stdin: bool) -> io::Result<Ends> {
    let ((stdout, out), (stderr, err)) = (pipe(account)?, pipe(account)?);
    command.stdin(Stdio::null()).stdout(out).stderr(err);
    let mut ends = Ends { stdout: Some(keep(stdout)?), stderr: Some(keep(stderr)?), ..Ends::default() };
    if with_stdin {
        let (reader, writer) = pipe(account)?;
        command.stdin(reader);
        ends.stdin = Some(keep(writer)?);
    }
    Ok(ends)
}

fn attach_terminal(
    command: &mut Command,
    account: &Account,
    pty: &Pty,
) -> io::Result<(Ends, Option<OwnedFd>)> {
    let leader = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    unlockpt(&leader)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let follower = rustix::fs::open(ptsname(&leader, Vec::new())?, flags, Mode::empty())?;
    let _ = fchown(&follower, Some(account.uid), None);
    let terminal = keep(leader)?;
    pty.resize(&terminal)?;
    command.stdin(follower.try_clone()?).stdout(follower.try_clone()?).stderr(follower.try_clone()?);
    Ok((Ends { terminal: Some(terminal), ..Ends::default() }, Some(follower)))
}
