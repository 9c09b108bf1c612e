//! The service's side of `sudo`.

use std::ffi::OsString;
use std::io;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::Command;
use std::sync::Arc;

use cofferdam_sys::signal::Signal;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};

use super::{FORWARDED, Petition, Verdict, address};
use crate::accounts::{Account, Table};
use crate::body::LARGEST_MESSAGE;
use crate::error::{Context, Result};
use crate::service::{ACCEPT_PAUSE, Service};

/// Added to the caller's `PATH`, which may lack the administrator's programs.
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(crate) async fn serve(service: Arc<Service>) -> io::Result<()> {
    let listener = std::os::unix::net::UnixListener::bind_addr(&address()?)?;
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    loop {
        let Ok((mut socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let service = service.clone();
        tokio::spawn(async move {
            let verdict: Verdict = grant(&service, &mut socket).await.map_err(|error| error.message);
            socket.write_all(&serde_json::to_vec(&verdict)?).await
        });
    }
}

async fn grant(service: &Service, socket: &mut UnixStream) -> Result<u8> {
    let ([input, output, error], petition) = receive(socket).await.cannot("read the request")?;
    let account = service.account(Some(petition.flags.user.as_deref().unwrap_or("root")))?;
    let Some(mut command) = command(petition, &account) else { return Ok(0) };
    command.stdin(input).stdout(output).stderr(error);
    let program = command.get_program().to_owned();
    let child =
        service.children.spawn(command, &account, None).cannot(format_args!("run {}", program.display()))?;
    let status = loop {
        tokio::select! {
            status = child.ended() => break status,
            byte = socket.read_u8() => match byte {
                Ok(number) => {
                    let known = FORWARDED.into_iter().filter(|signal| signal.as_raw() == i32::from(number));
                    known.for_each(|signal| child.signal(signal));
                }
                // The caller was killed.
                Err(_) => {
                    child.signal(Signal::KILL);
                    break None;
                }
            },
        }
    };
    let code =
        status.and_then(|status| status.exit_status().or(status.terminating_signal().map(|n| 128 + n)));
    Ok(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1))
}

async fn receive(socket: &mut UnixStream) -> io::Result<([OwnedFd; 3], Petition)> {
    let take_descriptors = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&*socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        Ok(match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
            _ => Vec::new(),
        })
    };
    let descriptors = socket.async_io(Interest::READABLE, take_descriptors).await?;
    let descriptors = descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
    let length = socket.read_u64().await?.min(LARGEST_MESSAGE as u64);
    let mut json = Vec::new();
    socket.take(length).read_to_end(&mut json).await?;
    Ok((descriptors, serde_json::from_slice(&json)?))
}

fn command(petition: Petition, account: &Account) -> Option<Command> {
    let Petition { flags, directory, environment, uid, gid } = petition;
    let inherited =
        |wanted: &str| environment.iter().find(|(name, _)| name == wanted).map(|pair| pair.1.clone());
    let mut command;
    if flags.login || flags.shell {
        command =
            Command::new(inherited("SHELL").filter(|_| !flags.login).unwrap_or((&account.shell).into()));
        command.args(flags.login.then_some("-l"));
        if !flags.command.is_empty() {
            command.arg("-c").arg(script(&flags.command));
        }
    } else {
        let (program, arguments) = flags.command.split_first()?;
        command = Command::new(program);
        command.args(arguments);
    }
    let path =
        inherited("PATH").into_iter().chain([SYSTEM_PATH.into()]).collect::<Vec<_>>().join(":".as_ref());
    command.env_clear().envs(environment).env("PATH", path);
    command.env("USER", &account.name).env("LOGNAME", &account.name);
    command.env("SUDO_USER", Table::users().name_of(uid));
    command.env("SUDO_UID", uid.to_string()).env("SUDO_GID", gid.to_string());
    if !flags.keep_home {
        command.env("HOME", &account.home);
    }
    command.envs(flags.variables);
    command.current_dir(if flags.login && account.home.is_dir() {
        account.home.as_os_str()
    } else {
        &directory
    });
    Some(command)
}

/// Quotes words for a shell, but leaves it `$` to expand, as the real `sudo` does.
fn script(words: &[OsString]) -> OsString {
    let mut script = Vec::new();
    for word in words {
        script.push(b'"');
        for byte in word.as_bytes() {
            script.extend(b"\"\\`".contains(byte).then_some(b'\\').into_iter().chain([*byte]));
        }
        script.extend(b"\" ");
    }
    OsString::from_vec(script)
}
