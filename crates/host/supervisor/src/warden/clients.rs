//! The control socket, and the connections to it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use cofferdam_state::registry::Folder;
use cofferdam_state::snapshot::Draft;
use cofferdam_wire::{Channel, Result, Sinks, Step};
use rustix::event::{Timespec, epoll};

use crate::protocol::{ControlRequest, ControlResponse};

/// A client that is stopped half-way through a message holds up the sandbox no longer than this.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_CLIENTS: usize = 512;
const LISTENER: u64 = 0;

pub(super) type ClientId = u64;

struct Client {
    channel: Channel<ControlResponse, ControlRequest>,
    /// A fork's snapshot.
    held: Option<Draft>,
}

#[derive(Default)]
pub(super) struct Clients {
    /// The control socket once it is open, and an epoll set of that and the clients.
    socket: Option<(UnixListener, OwnedFd)>,
    all: BTreeMap<ClientId, Client>,
    last: ClientId,
    pub sinks: Sinks,
}

impl Clients {
    pub fn listen(&mut self, folder: &Folder) -> Result<()> {
        let listen = |path: String| {
            let _ = std::fs::remove_file(&path);
            let (listener, ready) = (UnixListener::bind(&path)?, epoll::create(epoll::CreateFlags::CLOEXEC)?);
            std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600))?;
            listener.set_nonblocking(true)?;
            epoll::add(&ready, &listener, epoll::EventData::new_u64(LISTENER), epoll::EventFlags::IN)?;
            Ok((listener, ready))
        };
        self.socket = Some(folder.at_control(listen).step("make the control socket")?);
        Ok(())
    }

    /// A descriptor that is readable when [`Self::next`] has something.
    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.socket.as_ref().map(|(_, ready)| ready.as_fd())
    }

    /// A client's request, or with none, its leaving.
    pub fn next(&mut self) -> Option<(ClientId, Option<ControlRequest>)> {
        let mut events = Vec::with_capacity(1);
        epoll::wait(self.source()?, rustix::buffer::spare_capacity(&mut events), Some(&Timespec::default()))
            .ok()?;
        let id = events.pop()?.data.u64();
        if id == LISTENER {
            let _ = self.accept();
            return None;
        }
        let (order, outputs) = self.all.get(&id)?.channel.receive_with().ok().unzip();
        outputs.into_iter().flatten().for_each(|output| self.sinks.add(output));
        if order.is_none() {
            self.all.remove(&id);
        }
        Some((id, order))
    }

    fn accept(&mut self) -> io::Result<()> {
        let Some((listener, ready)) = &self.socket else { return Ok(()) };
        let (socket, _) = listener.accept()?;
        if self.all.len() < MAX_CLIENTS && is_owner(&socket)? {
            self.last += 1;
            epoll::add(ready, &socket, epoll::EventData::new_u64(self.last), epoll::EventFlags::IN)?;
            self.all.insert(
                self.last,
                Client { channel: Channel::new(socket.into()).with_patience(PATIENCE), held: None },
            );
        }
        Ok(())
    }

    /// A client that cannot be answered is hung up on, and then seen to leave.
    pub fn answer(&self, id: ClientId, answer: &ControlResponse, fds: &[OwnedFd]) {
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        if let Some(client) =
            self.all.get(&id).filter(|client| client.channel.send_with(answer, &fds).is_err())
        {
            let _ = rustix::net::shutdown(&client.channel, rustix::net::Shutdown::Both);
        }
    }

    pub fn answer_all(&self, answer: &ControlResponse) {
        self.all.keys().for_each(|id| self.answer(*id, answer, &[]));
    }

    pub fn hold(&mut self, id: ClientId, draft: Draft) {
        self.all.entry(id).and_modify(|client| client.held = Some(draft));
    }
}

/// An ordinary user's sandboxes have that user's id on the host, but never its user namespace.
fn is_owner(socket: &UnixStream) -> io::Result<bool> {
    let peer = rustix::net::sockopt::socket_peercred(socket)?;
    let namespace =
        |process: &str| std::fs::metadata(format!("/proc/{process}/ns/user")).map(|file| file.ino());
    Ok(peer.uid == rustix::process::geteuid() && namespace(&peer.pid.to_string())? == namespace("self")?)
}
