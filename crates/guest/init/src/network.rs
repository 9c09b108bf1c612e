//! Lets tools that know of no proxy reach it. An allowed name gets an address on loopback, with a listener on each
//! of its ports, and each connection to one goes to the host as a stream. The proxy still decides.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use cofferdam_wire::ChannelError;
use cofferdam_wire::init::{Addresses, Event, MAX_LOOK_UPS, Purpose, SSH_SOCKET, is_local_name};
use rustix::event::{Timespec, epoll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use crate::Host;
use crate::dns::Query;

/// Past this, the listeners of the name that was asked for longest ago are closed.
const MAX_LISTENERS: usize = 600;
/// Also listened on, so that a connection to the wrong one of them is refused aloud.
const USUAL_PORTS: [u16; 3] = [22, 80, 443];
const RESOLVER_KEY: u64 = 0;
const SSH_KEY: u64 = 1;

struct Name {
    name: String,
    address: Ipv4Addr,
    listeners: BTreeMap<u16, TcpListener>,
}

/// It is readable when there is a query or a connection.
pub(crate) struct Network {
    ready: OwnedFd,
    resolver: UdpSocket,
    asked: VecDeque<(Query, SocketAddr)>,
    /// The most recently asked for is last.
    names: VecDeque<Name>,
    /// Those that no name has had. An address is never given to a second one.
    unused: std::ops::RangeInclusive<Ipv4Addr>,
    ssh: Option<UnixListener>,
}

/// A server of the workload's that asks to share the port may then listen on every address too.
fn bind(kind: SocketType, address: Ipv4Addr, port: u16) -> io::Result<OwnedFd> {
    let socket = rustix::net::socket_with(
        AddressFamily::INET,
        kind,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    rustix::net::bind(&socket, &SocketAddr::from((address, port)))?;
    Ok(socket)
}

impl Network {
    pub fn start(addresses: Addresses) -> io::Result<Self> {
        let (ready, resolver) =
            (epoll::create(epoll::CreateFlags::CLOEXEC)?, bind(SocketType::DGRAM, addresses.resolver, 53)?);
        epoll::add(&ready, &resolver, epoll::EventData::new_u64(RESOLVER_KEY), epoll::EventFlags::IN)?;
        Ok(Self {
            ready,
            resolver: resolver.into(),
            asked: VecDeque::new(),
            names: VecDeque::new(),
            unused: addresses.names[0]..=addresses.names[1],
            ssh: None,
        })
    }

    pub fn listen_for_ssh(&mut self) -> io::Result<()> {
        // A snapshot may have brought an old one.
        let _ = std::fs::remove_file(SSH_SOCKET);
        let listener = self.ssh.insert(UnixListener::bind(SSH_SOCKET)?);
        listener.set_nonblocking(true)?;
        Ok(epoll::add(&self.ready, listener, epoll::EventData::new_u64(SSH_KEY), epoll::EventFlags::IN)?)
    }

    /// `None` while the host has look-ups to answer first.
    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        (self.asked.len() < MAX_LOOK_UPS).then(|| self.ready.as_fd())
    }

    pub fn serve(&mut self, host: &Host) -> Result<(), ChannelError> {
        let mut events = Vec::with_capacity(1);
        epoll::wait(&self.ready, rustix::buffer::spare_capacity(&mut events), Some(&Timespec::default()))?;
        match events.pop().map(|event| event.data.u64()) {
            None => Ok(()),
            Some(RESOLVER_KEY) => self.read_query(host),
            Some(SSH_KEY) => match self.ssh.as_ref().map(UnixListener::accept) {
                Some(Ok((client, _))) => host.send_with(&Event::Stream(Purpose::SshAgent), &[client.as_fd()]),
                _ => Ok(()),
            },
            Some(key) => self.accept(host, key).unwrap_or(Ok(())),
        }
    }

    fn read_query(&mut self, host: &Host) -> Result<(), ChannelError> {
        let mut packet = [0; 512];
        let Ok((size, client)) = self.resolver.recv_from(&mut packet) else { return Ok(()) };
        match Query::parse(&packet[..size]) {
            Some(query) if query.is_routine() => drop(self.resolver.send_to(&query.answer(None), client)),
            Some(query) => {
                host.send(&Event::LookUp(query.name.clone()))?;
                self.asked.push_back((query, client));
            }
            None => {}
        }
        Ok(())
    }

    fn accept(&self, host: &Host, key: u64) -> Option<Result<(), ChannelError>> {
        let (name, port) = (
            self.names.iter().find(|name| u64::from(name.address.to_bits()) == key >> 16)?,
            (key & 0xffff).try_into().ok()?,
        );
        let (connection, _) = name.listeners.get(&port)?.accept().ok()?;
        Some(pass(host, Purpose::Outbound { name: name.name.clone(), port }, &connection))
    }

    pub fn answer(&mut self, ports: &[u16]) {
        if let Some((query, client)) = self.asked.pop_front() {
            let address = (!ports.is_empty()).then(|| self.listen(&query.name, ports)).flatten();
            let address = address.or(is_local_name(&query.name).then_some(Ipv4Addr::LOCALHOST));
            let _ = self.resolver.send_to(&query.answer(address), client);
        }
    }

    fn listen(&mut self, wanted: &str, ports: &[u16]) -> Option<Ipv4Addr> {
        let known =
            self.names.iter().position(|name| name.name == wanted).and_then(|index| self.names.remove(index));
        let mut name = known.or_else(|| {
            let address = self.unused.next()?;
            Some(Name { name: wanted.into(), address, listeners: BTreeMap::new() })
        })?;
        for &port in ports.iter().chain(&USUAL_PORTS).take(MAX_LISTENERS / 4) {
            let open = || {
                let socket = bind(SocketType::STREAM, name.address, port)?;
                rustix::net::listen(&socket, 1024)?;
                let key = u64::from(name.address.to_bits()) << 16 | u64::from(port);
                epoll::add(&self.ready, &socket, epoll::EventData::new_u64(key), epoll::EventFlags::IN)?;
                io::Result::Ok(socket.into())
            };
            // It fails where a server of the workload's has the port on every address, and so gets the connection.
            if let Some(Ok(listener)) = (!name.listeners.contains_key(&port)).then(open) {
                name.listeners.insert(port, listener);
            }
        }
        let address = name.address;
        self.names.push_back(name);
        while self.names.iter().map(|name| name.listeners.len().max(1)).sum::<usize>() > MAX_LISTENERS {
            self.names.pop_front();
        }
        Some(address)
    }
}

fn pass(host: &Host, purpose: Purpose, connection: &TcpStream) -> Result<(), ChannelError> {
    let _ = connection.set_nodelay(true);
    host.send_with(&Event::Stream(purpose), &[connection.as_fd()])
}

/// For a connection to a published port.
pub(crate) fn dial(host: &Host, ticket: u32, port: u16) -> Result<(), ChannelError> {
    // Only a server whose backlog is full makes this wait.
    let connect = |address: SocketAddr| TcpStream::connect_timeout(&address, Duration::from_millis(100));
    match connect((Ipv4Addr::LOCALHOST, port).into()).or_else(|_| connect((Ipv6Addr::LOCALHOST, port).into()))
    {
        Ok(connection) => pass(host, Purpose::Inbound(ticket), &connection),
        Err(_) => host.send(&Event::Unanswered(ticket)),
    }
}
