//! The `proxy` and `socks` fuzz targets. Every connection is a socket pair, so nothing leaves the process.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Context, Poll, Waker};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cofferdam_policy::{Destination, Host, Network, Policy};
use cofferdam_wire::Channel;
use memchr::memmem;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::client::Client;
use crate::forward::Origin;
use crate::gate::{Gate, Internet};
use crate::{Authority, Configuration, Event, Mark, ProxyRequest, Substitution, front, http, socks};

const POLICY: &str = r#"
version = 1
[network]
allow = ["a.test", "*.b.test", "raw.test:5432", "private.test", "GET api.test/v1/**"]
deny = ["no.b.test", "* api.test/v1/admin/**"]
secrets = ["TOKEN@api.test"]
"#;
/// It passes for public, and is never dialled.
const PUBLIC: IpAddr = IpAddr::V4(Ipv4Addr::new(93, 184, 216, 34));
const PRIVATE: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
/// In an input, the client pauses here.
const PAUSE: &[u8] = b"<pause>";
/// In an input, what follows is the server's reply.
const REPLY: &[u8] = b"<reply>";
const USUAL_REPLY: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

static NETWORK: LazyLock<Network> = LazyLock::new(|| Policy::parse(POLICY.as_bytes()).unwrap().network);
static AUTHORITY: LazyLock<Authority> = LazyLock::new(|| Authority::generate("fuzz").unwrap());
/// The end of a signature, which no input can guess.
static SECRET: LazyLock<String> =
    LazyLock::new(|| BASE64_STANDARD.encode(AUTHORITY.certificate.last_chunk::<18>().unwrap()));

/// The policy once more, without the code under test.
fn is_allowed(name: &str, port: u16) -> bool {
    match name {
        "raw.test" => port == 5432,
        "no.b.test" => false,
        "a.test" | "private.test" | "api.test" => matches!(port, 80 | 443),
        _ => name.ends_with(".b.test") && matches!(port, 80 | 443),
    }
}

#[derive(Default)]
struct Traffic {
    events: Vec<Event>,
    /// The name and port of each connection, and what its server received.
    servers: Vec<(String, u16, Vec<u8>)>,
}

struct FakeInternet {
    traffic: Arc<Mutex<Traffic>>,
    reply: Option<Vec<u8>>,
}

impl Internet for FakeInternet {
    async fn look_up(&self, name: String) -> io::Result<Vec<IpAddr>> {
        assert!(is_allowed(&name, 443) || is_allowed(&name, 5432), "{name} was looked up");
        match name.as_str() {
            "private.test" => Ok(vec![PRIVATE]),
            "gone.b.test" => Err(io::Error::other("no such name")),
            _ => Ok(vec![PRIVATE, PUBLIC]),
        }
    }

    async fn dial(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let mut traffic = self.traffic.lock().unwrap();
        let Some(Event::Allowed { destination, .. }) = traffic.events.last() else {
            panic!("{address} was dialled before that was reported");
        };
        let (name, port) = (destination.host.to_string(), destination.port);
        assert!(is_allowed(&name, port) && address == (PUBLIC, port).into(), "{destination} at {address}");
        let ((ours, mut server), index) = (pair(), traffic.servers.len());
        traffic.servers.push((name, port, Vec::new()));
        let (traffic, reply) = (Arc::clone(&self.traffic), self.reply.clone());
        tokio::spawn(async move {
            let mut bytes = Vec::with_capacity(4096);
            while let Ok(1..) = server.read_buf(&mut bytes).await {
                traffic.lock().unwrap().servers[index].2.append(&mut bytes);
                let _ = server.write_all(reply.as_deref().unwrap_or(USUAL_REPLY)).await;
                if reply.is_some() {
                    // It may be half a reply, for whose rest the proxy would wait.
                    let _ = server.shutdown().await;
                }
            }
        });
        Ok(ours)
    }
}

fn pair() -> (TcpStream, TcpStream) {
    let sockets: [UnixStream; 2] = UnixStream::pair().unwrap().into();
    let streams = sockets.map(|socket| {
        socket.set_nonblocking(true).unwrap();
        TcpStream::from_std(OwnedFd::from(socket).into()).unwrap()
    });
    streams.into()
}

fn split_once<'a>(bytes: &'a [u8], mark: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    memmem::find(bytes, mark).map(|at| (&bytes[..at], &bytes[at + mark.len()..]))
}

/// Lets the other tasks act on what has been written.
async fn settle() {
    for _ in 0..8 {
        tokio::task::yield_now().await;
    }
}

/// One connection to the proxy's port. An input that opens as HTTP/2 is served as if inside a tunnel to `api.test`,
/// since no input can complete the handshake that leads there.
pub fn proxy(input: &[u8]) {
    let (request, reply) = split_once(input, REPLY).unzip();
    let (request, traffic) = (request.unwrap_or(input), Arc::new(Mutex::new(Traffic::default())));
    let inspected = Destination { host: Host::Name("api.test".into()), port: 80 };
    let configuration = Configuration {
        network: NETWORK.clone(),
        substitutions: vec![Substitution {
            name: "TOKEN".into(),
            host: inspected.host.clone(),
            placeholder: "placeholder".into(),
            value: SECRET.as_bytes().into(),
        }],
        marks: vec![Mark { name: "TOKEN".into(), text: "placeholder".into() }],
        authority: memmem::find(request, b"api.test").map(|_| AUTHORITY.clone()),
        ..Configuration::default()
    };
    let internet = FakeInternet { traffic: Arc::clone(&traffic), reply: reply.map(Vec::from) };
    let log = Arc::clone(&traffic);
    let record = move |event| log.lock().unwrap().events.push(event);
    let gate = Arc::new(Gate::new(configuration, internet, record).unwrap());

    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let (mut client, accepted) = pair();
        if request.starts_with(b"PRI ") {
            let (accepted, origin) = (Client::new(accepted, Vec::new()), Origin::new(inspected, false));
            tokio::spawn(http::serve_origin(accepted, origin, true, gate));
        } else {
            tokio::spawn(front::serve(accepted, gate));
        }
        let ((mut from_proxy, mut to_proxy), mut sink) = (client.split(), tokio::io::sink());
        let send = async {
            let mut rest = request;
            while let Some((piece, after)) = split_once(rest, PAUSE) {
                let _ = to_proxy.write_all(piece).await;
                settle().await;
                rest = after;
            }
            let _ = to_proxy.write_all(rest).await;
            let _ = to_proxy.shutdown().await;
        };
        let _ = tokio::join!(send, tokio::io::copy(&mut from_proxy, &mut sink));
        settle().await;
    });

    let traffic = traffic.lock().unwrap();
    // An event that cannot cross would end the proxy.
    let (channel, supervisor) = Channel::<Event, ProxyRequest>::pair().unwrap();
    let supervisor = Channel::<ProxyRequest, Event>::new(supervisor);
    for event in &traffic.events {
        channel.send(event).unwrap();
        assert_eq!(supervisor.receive().unwrap(), *event);
    }
    for (name, port, received) in &traffic.servers {
        assert!(memmem::find(received, SECRET.as_bytes()).is_none(), "the secret was sent without TLS");
        match (received.first(), port) {
            (None, _) => {}
            (Some(20..=24), _) => check_hello(name, received),
            (Some(_), 5432) => {}
            (Some(_), _) => check_requests(name, *port, received),
        }
    }
}

/// The records hold the name that was allowed.
fn check_hello(name: &str, mut records: &[u8]) {
    let mut payload = Vec::new();
    while let Some((&[_, _, _, high, low], rest)) = records.split_first_chunk() {
        let (part, rest) = rest.split_at(rest.len().min(u16::from_be_bytes([high, low]).into()));
        payload.extend(part.to_ascii_lowercase());
        records = rest;
    }
    assert!(memmem::find(&payload, name.as_bytes()).is_some(), "a hello for another host reached {name}");
}

/// Each request names the allowed host, has one framing, and is within the rules.
fn check_requests(name: &str, port: u16, mut received: &[u8]) {
    while let Some((head, rest)) = split_once(received, b"\r\n\r\n") {
        let head = String::from_utf8_lossy(head);
        let lower = head.to_ascii_lowercase();
        let values = |header: &str| -> Vec<_> {
            let fields = lower.split("\r\n").skip(1).filter_map(|line| line.split_once(':'));
            fields.filter(|(key, _)| *key == header).map(|(_, value)| value.trim()).collect()
        };
        let (lengths, encodings) = (values("content-length"), values("transfer-encoding"));
        assert_eq!(values("host"), [if port == 80 { name.into() } else { format!("{name}:{port}") }]);
        assert!(lengths.len() + encodings.len() <= 1 && values("proxy-authorization").is_empty(), "{head}");
        assert!(!head.replace("\r\n", "").contains(['\r', '\n']), "{head}");
        if name == "api.test" {
            let target = head.strip_prefix("GET /").unwrap_or_else(|| panic!("{head}"));
            let path: Vec<_> = target.split([' ', '?']).next().unwrap().split('/').collect();
            let is_denied = path.get(1).is_some_and(|second| second.eq_ignore_ascii_case("admin"));
            assert!(path[0] == "v1" && !is_denied && !path.contains(&".."), "{head}");
        }
        if !encodings.is_empty() || !values("upgrade").is_empty() {
            return;
        }
        received =
            rest.get(lengths.first().map_or(0, |length| length.parse().unwrap())..).unwrap_or_default();
    }
}

/// A destination is the one that the bytes spell, and no byte past the request is taken.
pub fn socks(input: &[u8]) {
    let mut client = tokio::io::join(input, Vec::new());
    let outcome = pin!(socks::read_request(&mut client)).poll(&mut Context::from_waker(Waker::noop()));
    let (unread, written) = client.into_inner();
    let Poll::Ready(Ok(Some(destination))) = outcome else {
        return assert!(outcome.is_ready() && matches!(written[..], [] | [5, 0 | 0xff]));
    };
    let (methods, request) = input[2..input.len() - unread.len()].split_at(input[1].into());
    assert!(methods.contains(&0) && written == [5, 0]);
    let [5, 1, _, kind, host @ .., high, low] = request else { panic!("{request:?} is no CONNECT") };
    let host = match (kind, host) {
        (1, _) => Host::Address(<[u8; 4]>::try_from(host).unwrap().into()),
        (3, [length, name @ ..]) if name.len() == usize::from(*length) => {
            String::from_utf8_lossy(name).parse().unwrap()
        }
        (4, _) => Host::Address(IpAddr::from(<[u8; 16]>::try_from(host).unwrap()).to_canonical()),
        _ => panic!("{request:?} has no address"),
    };
    assert_eq!(destination, Destination { host, port: u16::from_be_bytes([*high, *low]) });
    assert_eq!(Destination::parse(&destination.to_string(), 0).as_ref(), Ok(&destination));
}
