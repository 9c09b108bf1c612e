//! A stand-in for `sudo`, which `no_new_privs` defeats: the service runs the command on the caller's behalf.
//!
//! The caller sends one byte with its three standard descriptors, a length and a [`Petition`], and then a byte
//! for each signal. The service answers with a [`Verdict`], and closes.

mod flags;
mod grant;

use std::ffi::OsString;
use std::fs::Permissions;
use std::io::{IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;
use std::{fs, io};

use cofferdam_sys::signal;
use cofferdam_sys::signal::{Signal, Signals};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::stdio::{stderr, stdin, stdout};
use serde::{Deserialize, Serialize};

use self::flags::Flags;
pub(crate) use self::grant::serve;
use crate::error::{Code, Context, Result};

pub(crate) const ARGUMENT: &str = "__sudo";
const FORWARDED: [Signal; 5] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::WINCH];

#[derive(Deserialize, Serialize)]
struct Petition {
    flags: Flags,
    directory: OsString,
    environment: Vec<(OsString, OsString)>,
    uid: u32,
    gid: u32,
}

/// The exit status, or why the command did not start.
type Verdict = std::result::Result<u8, String>;

fn address() -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name("cofferdam-envd-sudo")
}

/// Writes the script that stands for `sudo`. `launcher` starts this program.
pub(crate) fn install(path: &Path, launcher: &[OsString]) -> io::Result<()> {
    let own = if launcher.is_empty() { vec![std::env::current_exe()?.into()] } else { launcher.to_vec() };
    let words = shlex::bytes::try_join(own.iter().map(|word| word.as_bytes())).map_err(io::Error::other)?;
    path.parent().into_iter().try_for_each(fs::create_dir_all)?;
    // The real one may be there, setuid or behind a link.
    let _ = fs::remove_file(path);
    fs::write(path, [b"#!/bin/sh\nexec ", &words[..], format!(" {ARGUMENT} \"$@\"\n").as_bytes()].concat())?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

pub(crate) fn run(words: impl Iterator<Item = OsString>) -> Result<u8> {
    let petition = Petition {
        flags: Flags::parse(words)?,
        directory: std::env::current_dir().unwrap_or_else(|_| "/".into()).into(),
        environment: std::env::vars_os().collect(),
        uid: rustix::process::getuid().as_raw(),
        gid: rustix::process::getgid().as_raw(),
    };
    ask(&petition).cannot("reach the sandbox's envd")?.map_err(|reason| Code::Denied.because(reason))
}

fn ask(petition: &Petition) -> io::Result<Verdict> {
    let heeded: Vec<_> = FORWARDED.into_iter().filter(|signal| !signal::is_ignored(*signal)).collect();
    let signals = Signals::watch(&heeded)?;
    let mut socket = UnixStream::connect_addr(&address()?)?;
    let descriptors = [stdin(), stdout(), stderr()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    let json = serde_json::to_vec(petition)?;
    socket.write_all(&(json.len() as u64).to_be_bytes())?;
    socket.write_all(&json)?;
    loop {
        let mut watched = [PollFd::new(&socket, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        if !watched[0].revents().is_empty() {
            // Reading on to the end would fail if a late signal is left unread.
            return Ok(Verdict::deserialize(&mut serde_json::Deserializer::from_reader(&socket))?);
        }
        while let Some(signal) = signals.take() {
            let _ = socket.write_all(&[u8::try_from(signal.as_raw()).unwrap_or_default()]);
        }
    }
}
