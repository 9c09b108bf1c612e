//! The whole proxy, over loopback sockets, against a fake resolver and dialer.

use std::collections::VecDeque;
use std::io;
use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use cofferdam_policy::{Policy, Refusal};

use crate::gate::{Gate, Internet};
use crate::{Authority, Configuration, Event};

const PUBLIC: &str = "93.184.216.34";
/// An address that starts with this never answers.
const SILENT: &str = "2606:2800::";

#[derive(Default)]
struct Traffic {
    answers: VecDeque<Vec<IpAddr>>,
    looked_up: Vec<String>,
    dialled: Vec<SocketAddr>,
}

/// Whatever is dialled, the connection goes to one mock on loopback.
struct FakeInternet(Arc<Mutex<Traffic>>, SocketAddr);

impl Internet for FakeInternet {
    async fn look_up(&self, name: String) -> io::Result<Vec<IpAddr>> {
        let mut traffic = self.0.lock().unwrap();
        traffic.looked_up.push(name);
        traffic.answers.pop_front().ok_or_else(|| io::Error::other("no such name"))
    }

    async fn dial(&self, address: SocketAddr) -> io::Result<tokio::net::TcpStream> {
        self.0.lock().unwrap().dialled.push(address);
        if address.ip().to_string().starts_with(SILENT) {
            std::future::pending::<()>().await;
        }
        tokio::net::TcpStream::connect(self.1).await
    }
}

struct Proxy {
    address: SocketAddr,
    upstream: TcpListener,
    traffic: Arc<Mutex<Traffic>>,
    events: mpsc::Receiver<Event>,
}

fn patient(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    stream
}

fn read_head(stream: &mut TcpStream) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        stream.read_exact(&mut byte).unwrap();
        head.push(byte[0]);
    }
    String::from_utf8(head).unwrap()
}

fn read_rest(mut stream: TcpStream) -> Vec<u8> {
    let mut rest = Vec::new();
    if let Err(error) = stream.read_to_end(&mut rest) {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
    rest
}

impl Proxy {
    fn start(allow: &[&str], answers: &[&[&str]]) -> Self {
        Self::with(&format!("allow = {allow:?}"), answers, Configuration::default())
    }

    fn with(network: &str, answers: &[&[&str]], configuration: Configuration) -> Self {
        let (listener, upstream) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let answers =
            answers.iter().map(|answer| answer.iter().map(|text| text.parse().unwrap()).collect()).collect();
        let traffic = Arc::new(Mutex::new(Traffic { answers, ..Traffic::default() }));
        let network = Policy::parse(format!("version = 1\n[network]\n{network}").as_bytes()).unwrap().network;
        let (sender, events) = mpsc::channel();
        let internet = FakeInternet(Arc::clone(&traffic), upstream.local_addr().unwrap());
        let gate = Gate::new(Configuration { network, ..configuration }, internet, move |event| {
            drop(sender.send(event))
        })
        .unwrap();
        let address = listener.local_addr().unwrap();
        listener.set_nonblocking(true).unwrap();
        std::thread::spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async {
                crate::serve(
                    tokio::net::TcpListener::from_std(listener).unwrap(),
                    gate.into(),
                    Arc::new(tokio::sync::Semaphore::new(8)),
                )
                .await
            })
        });
        Self { address, upstream, traffic, events }
    }

    fn send(&self, request: impl AsRef<[u8]>) -> TcpStream {
        let mut client = patient(TcpStream::connect(self.address).unwrap());
        client.write_all(request.as_ref()).unwrap();
        client
    }

    /// The whole reply to a request that the proxy answers itself.
    fn ask(&self, request: &str) -> String {
        String::from_utf8(read_rest(self.send(request))).unwrap()
    }

    fn accept(&self) -> TcpStream {
        patient(self.upstream.accept().unwrap().0)
    }

    fn tunnel(&self, target: &str) -> (TcpStream, TcpStream) {
        let mut client = self.send(connect(target));
        assert!(read_head(&mut client).starts_with("HTTP/1.1 200"), "{target}");
        (client, self.accept())
    }

    /// What the server receives when a client sends `opening` through a tunnel.
    fn carried(&self, target: &str, opening: &[u8]) -> Vec<u8> {
        let (mut client, server) = self.tunnel(target);
        client.write_all(opening).unwrap();
        let _ = client.shutdown(Shutdown::Write);
        read_rest(server)
    }

    fn refusals(&self) -> Vec<Refusal> {
        let refusal = |event| if let Event::Denied { refusal, .. } = event { Some(refusal) } else { None };
        self.events.try_iter().filter_map(refusal).collect()
    }

    fn assert_nothing_left(&self) {
        let traffic = self.traffic.lock().unwrap();
        assert_eq!((&traffic.looked_up, &traffic.dialled), (&vec![], &vec![]));
    }
}

fn connect(target: &str) -> String {
    format!("CONNECT {target} HTTP/1.1\r\n\r\n")
}

/// A minimal ClientHello, in records of at most `record_size` bytes.
fn client_hello(name: Option<&str>, record_size: usize) -> Vec<u8> {
    let sized = |bytes: &[u8]| [&u16::try_from(bytes.len()).unwrap().to_be_bytes(), bytes].concat();
    let mut extensions = vec![0, 13, 0, 4, 0, 2, 4, 3];
    if let Some(name) = name {
        extensions.extend([vec![0, 0], sized(&sized(&[vec![0], sized(name.as_bytes())].concat()))].concat());
    }
    let body = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0xc0, 0x2b, 1, 0], &sized(&extensions)].concat();
    let message = [vec![1, 0], sized(&body)].concat();
    message.chunks(record_size).flat_map(|chunk| [vec![22, 3, 1], sized(chunk)].concat()).collect()
}

#[test]
fn a_refused_name_is_never_looked_up() {
    let proxy = Proxy::start(&["a.test"], &[&[PUBLIC]]);
    let reply = proxy.ask(&connect("b.test:443"));
    assert!(reply.starts_with("HTTP/1.1 403") && reply.ends_with("--allow b.test\n"), "{reply}");
    let reply = proxy.ask("GET http://a.test:8080/ HTTP/1.1\r\nHost: a.test\r\n\r\n");
    assert!(reply.starts_with("HTTP/1.1 403") && reply.ends_with("--allow a.test:8080\n"), "{reply}");
    proxy.assert_nothing_left();
    assert_eq!(proxy.refusals(), [Refusal::HostNotAllowed, Refusal::PortNotAllowed]);

    proxy.tunnel("A.TEST.:443");
    assert_eq!(proxy.traffic.lock().unwrap().looked_up, ["a.test"]);
}

#[test]
fn only_a_vetted_address_is_dialled() {
    let proxy = Proxy::start(&["a.test"], &[&["10.0.0.1", PUBLIC], &["169.254.169.254", "::ffff:127.0.0.1"]]);
    proxy.tunnel("a.test:443");
    let reply = proxy.ask(&connect("a.test:443"));
    assert!(reply.starts_with("HTTP/1.1 403") && reply.contains("not a public address"), "{reply}");
    let traffic = proxy.traffic.lock().unwrap();
    assert_eq!(traffic.looked_up.len(), 2, "one look-up for each connection");
    assert_eq!(traffic.dialled, [SocketAddr::new(PUBLIC.parse().unwrap(), 443)]);
}

#[test]
fn broken_ipv6_does_not_hold_up_ipv4() {
    let silent: Vec<_> = (1..10).map(|number| format!("{SILENT}{number}")).collect();
    let answer: Vec<_> = silent.iter().map(String::as_str).chain([PUBLIC]).collect();
    let proxy = Proxy::start(&["a.test"], &[&answer]);
    proxy.tunnel("a.test:443");
    let dialled = &proxy.traffic.lock().unwrap().dialled;
    assert_eq!(
        dialled.iter().take(2).map(|address| address.ip().to_string()).collect::<Vec<_>>(),
        [answer[0], PUBLIC]
    );
}

#[test]
fn a_name_that_does_not_resolve_is_a_bad_gateway() {
    let proxy = Proxy::start(&["a.test"], &[]);
    let reply = proxy.ask(&connect("a.test:443"));
    assert!(reply.starts_with("HTTP/1.1 502") && reply.contains("no such name"), "{reply}");
    assert!(matches!(
        proxy.events.try_iter().collect::<Vec<_>>()[..],
        [Event::LookingUp(_), Event::Unreachable { .. }]
    ));
}

#[test]
fn hostile_targets_are_rejected_before_matching() {
    let proxy = Proxy::start(&["a.test", "*.a.test"], &[]);
    let targets = [
        "b.test\0.a.test",
        "b\x01.a.test",
        "b.test%00.a.test",
        "b.test@a.test",
        "b.test#.a.test",
        "0x7f.1",
        "",
    ];
    let others = [
        "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n",
        "GET https://a.test/ HTTP/1.1\r\n\r\n",
        "GET http://b@a.test/ HTTP/1.1\r\n\r\n",
    ];
    for request in
        targets.iter().map(|target| connect(&format!("{target}:443"))).chain(others.map(String::from))
    {
        assert!(proxy.ask(&request).starts_with("HTTP/1.1 400"), "{request:?}");
        assert_eq!(proxy.events.recv_timeout(Duration::from_secs(20)), Ok(Event::Malformed));
    }
    proxy.assert_nothing_left();
}

#[test]
fn an_oversized_head_is_refused() {
    let proxy = Proxy::start(&["a.test"], &[]);
    let mut client = proxy.send("GET http://a.test/ HTTP/1.1\r\nX: ");
    let _ = client.write_all(&[b'x'; 256 << 10]);
    assert_eq!(proxy.events.recv_timeout(Duration::from_secs(20)), Ok(Event::Malformed));
    proxy.assert_nothing_left();
}

#[test]
fn tls_must_name_the_tunnels_host() {
    let proxy = Proxy::start(&["*.test", "*.test:8443", PUBLIC], &[&[PUBLIC][..]; 16]);
    for (target, name) in [("a.test:443", Some("a.test")), ("a.test:443", Some("A.test")), (PUBLIC, None)] {
        for hello in [client_hello(name, 500), client_hello(name, 5)] {
            assert_eq!(proxy.carried(target, &hello), hello);
        }
    }
    assert_eq!(proxy.refusals(), []);

    let other = || Refusal::TlsName(Some("b.test".parse().unwrap()));
    let after_alert = [vec![21, 3, 1, 0, 2, 1, 90], client_hello(Some("b.test"), 500)].concat();
    let cases = [
        ("a.test:443", client_hello(Some("b.test"), 500), other()),
        ("a.test:8443", client_hello(Some("b.test"), 5), other()),
        (PUBLIC, client_hello(Some("b.test"), 500), other()),
        ("a.test:443", client_hello(None, 500), Refusal::TlsName(None)),
        ("a.test:443", client_hello(Some("a.test"), 500)[..30].to_vec(), Refusal::TlsName(None)),
        ("a.test:8443", after_alert, Refusal::TlsName(None)),
    ];
    for (target, opening, refusal) in cases {
        assert_eq!(proxy.carried(target, &opening), b"");
        assert_eq!(proxy.refusals(), [refusal]);
    }
}

#[test]
fn bytes_sent_with_the_request_are_checked_too() {
    let proxy = Proxy::start(&["a.test"], &[&[PUBLIC][..]; 2]);
    for (name, passes) in [("b.test", false), ("a.test", true)] {
        let hello = client_hello(Some(name), 500);
        let client = proxy.send([connect("a.test:443").as_bytes(), &hello].concat());
        let _ = client.shutdown(Shutdown::Write);
        assert_eq!(read_rest(proxy.accept()), if passes { hello } else { vec![] });
    }
}

#[test]
fn other_protocols_need_a_named_port() {
    let proxy = Proxy::start(&["a.test", "a.test:22"], &[&[PUBLIC][..]; 2]);
    assert_eq!(proxy.carried("a.test:443", b"GET / HTTP/1.1\r\nHost: b.test\r\n\r\n"), b"");
    assert_eq!(proxy.refusals(), [Refusal::NotTls]);

    let (mut client, mut server) = proxy.tunnel("a.test:22");
    server.write_all(b"server first\r\n\r\n").unwrap();
    assert_eq!(read_head(&mut client), "server first\r\n\r\n");
    client.write_all(b"reply").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_rest(server.try_clone().unwrap()), b"reply");
    server.write_all(b"after half-close").unwrap();
    drop(server);
    assert_eq!(read_rest(client), b"after half-close");
}

#[test]
fn each_plain_request_is_decided_and_gets_its_own_host() {
    let proxy = Proxy::start(&["a.test"], &[&[PUBLIC]]);
    let mut client = proxy.send(
        "POST http://A.test/p?q HTTP/1.1\r\nHost: b.test\r\nProxy-Authorization: x\r\nConnection: X-Hop\r\n\
         X-Hop: 1\r\nContent-Length: 2\r\n\r\nhi",
    );
    let mut server = proxy.accept();
    let mut head: Vec<_> = read_head(&mut server).lines().map(String::from).collect();
    head.sort();
    assert_eq!(head, ["", "Content-Length: 2", "Host: a.test", "POST /p?q HTTP/1.1"]);
    server.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
    assert!(read_head(&mut client).starts_with("HTTP/1.1 204"));

    client.write_all(b"GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n").unwrap();
    assert!(read_head(&mut client).starts_with("HTTP/1.1 403"));
    assert_eq!(read_rest(server), b"hi");
}

#[test]
fn a_tunnel_to_port_80_carries_only_http_for_its_host() {
    let proxy = Proxy::start(&["a.test"], &[&[PUBLIC]]);
    let ask = |request: &str| proxy.ask(&(connect("a.test:80") + request));
    assert!(ask("GET / HTTP/1.1\r\nHost: b.test\r\n\r\n").contains("HTTP/1.1 403"));
    assert!(ask("GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n").contains("HTTP/1.1 403"));
    assert_eq!(proxy.refusals(), [Refusal::OtherHost, Refusal::OtherHost]);
    ask("SSH-2.0-test\r\n");
    let event = proxy.events.recv_timeout(Duration::from_secs(20));
    assert!(matches!(event, Ok(Event::Denied { refusal: Refusal::NotHttp, .. })), "{event:?}");
    proxy.assert_nothing_left();
    let _client = proxy.send(connect("a.test:80") + "GET /p HTTP/1.1\r\nHost: A.test\r\n\r\n");
    assert_eq!(read_head(&mut proxy.accept()), "GET /p HTTP/1.1\r\nHost: a.test\r\n\r\n");
}

#[test]
fn ambiguous_framing_is_refused() {
    let proxy = Proxy::start(&["POST a.test/**"], &[&[PUBLIC]]);
    let request = |headers: &str| format!("POST http://a.test/ HTTP/1.1\r\n{headers}\r\n\r\n0\r\n\r\n");
    for headers in [
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nContent-Length: 5",
        "Content-Length: 5\r\nContent-Length: 6",
        "Content-Length: +5",
        "Transfer-Encoding: gzip, chunked",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding : chunked",
        "Content-Length: 5\r\nX-HTTP-Method-Override: DELETE",
    ] {
        assert!(proxy.ask(&request(headers)).starts_with("HTTP/1.1 400"), "{headers}");
    }
    proxy.assert_nothing_left();
    let _client = proxy.send(request("Transfer-Encoding: chunked"));
    assert!(read_head(&mut proxy.accept()).starts_with("POST / "));
}

#[test]
fn slow_and_half_open_clients_are_let_go() {
    let authority = Some(Authority::generate("test").unwrap());
    let proxy = Proxy::with(
        "allow = ['a.test', '* b.test']",
        &[&[PUBLIC][..]; 2],
        Configuration { authority, ..Configuration::default() },
    );
    let hello = client_hello(Some("b.test"), 500);
    let openings: [&[u8]; 7] = [
        b"",
        b"GET http://a.test/ HTTP/1.1\r\nX: ",
        b"POST http://a.test/ HTTP/1.1\r\nContent-Length: 9\r\n\r\nabc",
        &[5, 1],
        b"CONNECT a.test:443 HTTP/1.1\r\n\r\n",
        &[connect("b.test:443").as_bytes(), &hello[..20]].concat(),
        &[connect("b.test:443").as_bytes(), &hello].concat(),
    ];
    // Each read fails the test if the proxy keeps its connection open.
    drop(openings.map(|opening| proxy.send(opening)).map(read_rest));
}

#[test]
fn a_denied_address_is_not_dialled_by_name() {
    let network = format!("allow = ['a.test']\ndeny = ['{PUBLIC}']");
    let proxy = Proxy::with(&network, &[&[PUBLIC], &[PUBLIC, "93.184.216.35"]], Configuration::default());
    assert!(proxy.ask(&connect("a.test:443")).contains("the deny rule"));
    proxy.tunnel("a.test:443");
    assert_eq!(proxy.traffic.lock().unwrap().dialled, ["93.184.216.35:443".parse().unwrap()]);
}

#[test]
fn socks_connects_and_does_nothing_else() {
    let proxy = Proxy::start(&["a.test:22"], &[&[PUBLIC]]);
    let ask = |command: u8, address: &[u8]| {
        let (mut client, mut reply) =
            (proxy.send([&[5, 1, 0, 5, command, 0], address, &[0, 22], b"early"].concat()), [0; 12]);
        client.read_exact(&mut reply).unwrap();
        let _ = client.shutdown(Shutdown::Write);
        reply[3]
    };
    let (bind, udp, name) = (2, 3, b"\x03\x06a.test");
    assert_eq!(
        [ask(bind, name), ask(udp, name), ask(1, b"\x03\x06b.test"), ask(1, &[1, 10, 0, 0, 1])],
        [7, 7, 2, 2]
    );
    proxy.assert_nothing_left();
    assert_eq!(ask(1, name), 0);
    assert_eq!(read_rest(proxy.accept()), b"early");
}

/// As after a restore or a fork, when a running process still has only the first proxy's certificate.
#[test]
fn each_proxy_of_one_authority_is_trusted_alike() {
    let [ours, other] = ["ours", "other"].map(|name| Authority::generate(name).unwrap());
    let mut roots = rustls::RootCertStore::empty();
    roots.add(ours.certificate.clone().into()).unwrap();
    let client = rustls::ClientConfig::builder_with_provider(crate::tls::provider())
        .with_safe_default_protocol_versions();
    let client = Arc::new(client.unwrap().with_root_certificates(roots).with_no_client_auth());
    for (authority, is_trusted) in [(&ours, true), (&ours, true), (&other, false)] {
        let configuration = Configuration { authority: Some(authority.clone()), ..Configuration::default() };
        let proxy = Proxy::with("allow = ['GET a.test']", &[], configuration);
        let mut stream = proxy.send(connect("a.test:443"));
        read_head(&mut stream);
        let mut session =
            rustls::ClientConnection::new(Arc::clone(&client), "a.test".try_into().unwrap()).unwrap();
        assert_eq!(session.complete_io(&mut stream).is_ok(), is_trusted);
    }
}

#[test]
fn a_half_closed_tunnel_does_not_rest_for_ever() {
    let proxy = Proxy::start(&["a.test:22"], &[&[PUBLIC]]);
    let (client, _silent_server) = proxy.tunnel("a.test:22");
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_rest(client), b"");
}

#[test]
fn a_large_download_arrives_whole_and_counted_past_urgent_data() {
    let proxy = Proxy::start(&["a.test:7000"], &[&[PUBLIC]]);
    let mut client = proxy.send("CONNECT a.test:7000 HTTP/1.1\r\n\r\nhello");
    let bytes: Vec<_> = (0..2_000_000u32).flat_map(u32::to_le_bytes).collect();
    let upstream = &proxy.upstream;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut server = upstream.accept().unwrap().0;
            server.read_exact(&mut [0; 5]).unwrap();
            server.write_all(&bytes[..5_000_000]).unwrap();
            rustix::net::send(&server, b"!", rustix::net::SendFlags::OOB).unwrap();
            server.write_all(&bytes[5_000_000..]).unwrap();
        });
        assert!(read_head(&mut client).starts_with("HTTP/1.1 200") && read_rest(client) == bytes);
    });
    let closed = proxy.events.iter().find(|event| matches!(event, Event::Closed { .. }));
    assert!(matches!(closed, Some(Event::Closed { sent: 5, received: 8_000_000, .. })));
}
