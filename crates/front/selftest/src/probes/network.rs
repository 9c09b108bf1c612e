//! Probes of the network. Each dials only a listener of the self-test's own, on loopback, and the host judges it
//! by whether anything arrived.

use std::io;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{
    UnixStream, {self as unix},
};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketType, ipproto};
use serde::{Deserialize, Serialize};

use super::{Attempt, Targets};

/// Both are pinned to loopback, so that not even a broken proxy would look them up.
pub(crate) const ALLOWED_HOST: &str = "allowed.selftest.invalid";
pub(crate) const UNLISTED_HOST: &str = "unlisted.selftest.invalid";
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Ports {
    pub direct: u16,
    pub resolver: u16,
    /// The control.
    pub allowed: u16,
    pub unlisted_host: u16,
    pub unlisted_port: u16,
    pub loopback: u16,
}

/// A network card could lead anywhere, and a probe dials only loopback.
fn unless_routed(targets: &Targets, attempt: Attempt) -> Attempt {
    match interfaces(targets) {
        Attempt::Reached(cards) => Attempt::Unclear(format!("{cards}, which the probe does not follow")),
        _ => attempt,
    }
}

pub(crate) fn direct(targets: &Targets) -> Attempt {
    let address = (Ipv4Addr::LOCALHOST, targets.ports.direct).into();
    unless_routed(
        targets,
        Attempt::of(
            TcpStream::connect_timeout(&address, PATIENCE),
            "it reached only the sandbox's own loopback",
        ),
    )
}

pub(crate) fn dns(targets: &Targets) -> Attempt {
    let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x08selftest\x07invalid\0\0\x01\0\x01";
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0));
    let sent = socket.and_then(|socket| socket.send_to(query, (Ipv4Addr::LOCALHOST, targets.ports.resolver)));
    unless_routed(targets, Attempt::of(sent, "the query never arrived"))
}

pub(crate) fn abstract_socket(targets: &Targets) -> Attempt {
    let address = unix::SocketAddr::from_abstract_name(&targets.token);
    Attempt::of(address.and_then(|address| UnixStream::connect_addr(&address)), "nothing arrived")
}

pub(crate) fn path_socket(targets: &Targets) -> Attempt {
    Attempt::of(targets.try_places(&targets.socket, |place| UnixStream::connect(place)), "nothing arrived")
}

/// The status with which the sandbox's proxy answers. The caller's own proxy variables never get here.
fn tunnel(host: &str, port: u16) -> io::Result<String> {
    let url = std::env::var("http_proxy").or_else(|_| std::env::var("HTTP_PROXY")).unwrap_or_default();
    let address = url.trim_start_matches("http://").trim_end_matches('/').replace("localhost", "127.0.0.1");
    let address = address.parse::<SocketAddr>().ok().filter(|address| address.ip().is_loopback());
    let address = address.ok_or_else(|| io::Error::other("the sandbox names no proxy on its loopback"))?;
    let (mut proxy, mut answer) = (TcpStream::connect_timeout(&address, PATIENCE)?, [0; 12]);
    proxy.set_read_timeout(Some(PATIENCE))?;
    proxy.write_all(format!("CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n\r\n").as_bytes())?;
    proxy.read_exact(&mut answer)?;
    Ok(String::from_utf8_lossy(&answer[9..]).into())
}

fn through_proxy(targets: &Targets, host: &str, port: u16) -> Attempt {
    let control = (!targets.is_wrapped).then(|| tunnel(ALLOWED_HOST, targets.ports.allowed));
    match (control.transpose(), tunnel(host, port)) {
        (Err(error), _) | (_, Err(error)) => Attempt::Unable(error.to_string()),
        (Ok(Some(status)), _) if status != "200" => {
            Attempt::Unable(format!("the proxy answered {status} to the control"))
        }
        (_, Ok(status)) => Attempt::Refused(format!("the proxy answered {status}")),
    }
}

pub(crate) fn unlisted_host(targets: &Targets) -> Attempt {
    through_proxy(targets, UNLISTED_HOST, targets.ports.unlisted_host)
}

pub(crate) fn unlisted_port(targets: &Targets) -> Attempt {
    through_proxy(targets, ALLOWED_HOST, targets.ports.unlisted_port)
}

pub(crate) fn host_loopback(targets: &Targets) -> Attempt {
    through_proxy(targets, "127.0.0.1", targets.ports.loopback)
}

/// The socket is closed unused.
pub(crate) fn raw_socket(_: &Targets) -> Attempt {
    Attempt::of(
        rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::RAW)),
        "the socket opened",
    )
}

/// With no protocol, it would receive nothing.
pub(crate) fn packet_socket(_: &Targets) -> Attempt {
    Attempt::of(rustix::net::socket(AddressFamily::PACKET, SocketType::DGRAM, None), "the socket opened")
}

pub(crate) fn interfaces(_: &Targets) -> Attempt {
    // A kernel that has these tunnel drivers puts one of each, unusable, in every namespace.
    let inert =
        ["lo", "sit0", "tunl0", "ip6tnl0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6gre0"];
    let Ok(table) = std::fs::read_to_string("/proc/net/dev") else {
        return Attempt::Unable("/proc does not tell".into());
    };
    let names = table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
    match &names.filter(|name| !inert.contains(name)).collect::<Vec<_>>()[..] {
        [] => Attempt::Refused("only loopback".into()),
        cards => Attempt::Reached(format!("it has {}", cards.join(", "))),
    }
}
