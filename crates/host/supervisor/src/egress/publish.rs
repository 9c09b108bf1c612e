//! Ports on the host's loopback that lead inside. No socket of the host's ever enters the sandbox.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cofferdam_policy::Publish;
use cofferdam_wire::{Result, Step};
use rustix::event::epoll;

/// Further connections wait in the backlog until init has answered.
const MAX_WAITING: usize = 32;

/// The tickets from here on are for the connections that a long-lived sandbox's owner makes.
pub(crate) const OWNERS_TICKETS: u32 = 1 << 31;

#[derive(Default)]
pub(crate) struct Published {
    listeners: Vec<(Publish, TcpListener)>,
    ready: Option<OwnedFd>,
    waiting: VecDeque<(u32, TcpStream)>,
    last_ticket: u32,
}

impl Published {
    pub fn open(ports: &[Publish]) -> Result<Self> {
        let mut published = Self::default();
        for port in ports {
            let mut open = || -> std::io::Result<()> {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.outside))?;
                listener.set_nonblocking(true)?;
                let ready =
                    published.ready.take().map_or_else(|| epoll::create(epoll::CreateFlags::CLOEXEC), Ok)?;
                epoll::add(
                    published.ready.insert(ready),
                    &listener,
                    epoll::EventData::new_u64(0),
                    epoll::EventFlags::IN,
                )?;
                published.listeners.push((*port, listener));
                Ok(())
            };
            let opened = open().step(format_args!("publish on 127.0.0.1:{}", port.outside));
            opened.map_err(|failure| {
                failure.remedy(format!("pick another port, as in `--publish HOSTPORT:{}`", port.inside))
            })?;
        }
        Ok(published)
    }

    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.ready.as_ref().filter(|_| self.waiting.len() < MAX_WAITING).map(AsFd::as_fd)
    }

    /// A new connection's ticket, and its ports.
    pub fn accept(&mut self) -> Option<(u32, Publish)> {
        // So that a busy port does not starve the others.
        self.listeners.rotate_left(1);
        let (port, stream) =
            self.listeners.iter().find_map(|(port, listener)| Some((*port, listener.accept().ok()?.0)))?;
        self.last_ticket = (self.last_ticket + 1) % OWNERS_TICKETS;
        self.waiting.push_back((self.last_ticket, stream));
        Some((self.last_ticket, port))
    }

    pub fn hang_up(&mut self) {
        self.waiting.clear();
    }

    pub fn take(&mut self, ticket: u32) -> Option<TcpStream> {
        let index = self.waiting.iter().position(|(waiting, _)| *waiting == ticket)?;
        self.waiting.remove(index).map(|(_, stream)| stream)
    }
}
