//! Tools that know of no proxy, SOCKS5, published ports, and an upstream proxy.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use crate::support::{Case, Finish, Mock, Servers, Site, eventually, unused_address};

crate::cases![
    an_allowed_name_leads_to_the_proxy[Shell],
    real_clients_need_no_settings[HostDirectories, Privilege],
    only_a_named_port_carries_other_protocols[Live],
    a_named_port_carries_all_but_tls_for_another_name[Live],
    connections_past_the_proxys_limit_wait,
    no_datagram_leaves[Live],
    many_names_and_connections_work[HostDirectories],
    socks_is_served[Container],
    a_published_port_leads_inside[Shell],
    a_published_port_leads_inside_where_the_gate_connects[Container, DebugBuild],
    a_busy_port_stops_the_launch[Container],
    an_upstream_proxy_is_used_but_for_exceptions[Container],
];

const NO_PROXY: &str = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY NODE_USE_ENV_PROXY";

fn an_allowed_name_leads_to_the_proxy(case: &Case) {
    let mock = Mock::start(unused_address(), 80);
    let script = format!(
        "{NO_PROXY}; get() {{ if command -v curl > /dev/null; then curl -fs $1; else wget -qO- $1; fi; }}
        get http://a.test/?query=hunter2; if get http://b.test/; then exit 1; fi"
    );
    let flags = format!("--allow a.test --resolve a.test={0} --resolve b.test={0}", mock.address);
    case.sh(&flags, &script).prints("mock").says("blocked a look-up of b.test").says("add --allow b.test");
    let (denial, closed) = (&case.records("egress.deny")[0], &case.records("egress.close")[0]);
    assert_eq!((&denial["host"], &denial["lookup"]), (&"b.test".into(), &true.into()));
    assert_eq!(
        (&closed["sent"], &closed["received"], mock.seen().len()),
        (&mock.seen()[0].len().into(), &61.into(), 1)
    );
    assert!(!closed.to_string().contains("hunter2"));
}

fn real_clients_need_no_settings(case: &Case) {
    let (site, directory) = (Site::start(case), case.top.join("daemons"));
    std::fs::create_dir(&directory).unwrap();
    let mut daemons = Command::new("unshare");
    daemons.args([
        "--mount",
        "--ipc",
        "--pid",
        "--fork",
        "--kill-child",
        "sh",
        "-c",
        include_str!("programs/daemons.sh"),
    ]);
    let _daemons = Servers::start(daemons.arg(site.address.to_string()).current_dir(&directory));
    case.write("Get.java", include_str!("programs/Get.java"));
    case.host("install -m 600 ../daemons/client key; javac Get.java").succeeds();
    let steps = [
        "curl -fsS --noproxy '*' https://a.test/",
        "node -e 'fetch(\"https://a.test/\").then(answer => answer.text()).then(text => console.log(text.trim()))'",
        "java Get https://a.test/",
        "git -c core.sshCommand='ssh -i key -o StrictHostKeyChecking=no' clone -q root@b.test:r && git -C r log --format=%s",
        "psql -At -h b.test -U test -c 'select 6 * 7' postgres",
    ];
    let failing = steps.map(|step| format!("if {step}; then exit 1; fi")).join("\n");
    case.sh(&site.flags, &format!("{NO_PROXY}\n{failing}")).succeeds().says("blocked a look-up of b.test");
    assert!(site.seen().is_empty());
    let flags = format!("{} --allow a.test --allow b.test:22 --allow b.test:5432", site.flags);
    case.sh(&flags, &format!("{NO_PROXY}\n{}", steps.join("\n")))
        .prints("site\nsite\nsite\nover-ssh\n42")
        .never_says("blocked");
}

fn only_a_named_port_carries_other_protocols(case: &Case) {
    let mocks = [22, 443].map({
        let address = unused_address();
        move |port| Mock::start(address, port)
    });
    let talk = |flags: &str, port: u16| {
        let script = format!(
            "import socket, contextlib; s = socket.create_connection(('a.test', {port})); s.sendall(b'SSH-2.0-x\\r\\n')
with contextlib.suppress(OSError): print(b'mock' in s.recv(99))"
        );
        case.python(&format!("--resolve a.test={} {flags}", mocks[0].address), &script).succeeds()
    };
    case.write(
        "../secret.toml",
        "version = 1\nnetwork = { allow = ['a.test:22'], deny = ['DELETE a.test'] }",
    );
    talk("--allow a.test", 22).says("add --allow a.test:22");
    talk("--allow a.test", 443).says("did not carry TLS");
    talk("--policy ../secret.toml", 22).says("takes only HTTP");
    assert!(mocks.iter().flat_map(Mock::seen).all(|bytes| bytes.is_empty()));
    talk("--allow a.test:22", 22).prints("True");
}

fn a_named_port_carries_all_but_tls_for_another_name(case: &Case) {
    let address = unused_address();
    let listener = TcpListener::bind((address, 7001)).unwrap();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            std::thread::spawn(move || std::io::copy(&mut &client, &mut &client));
        }
    });
    let script = r"import contextlib, socket, ssl, struct, time
def hello(name):
    context, out = ssl._create_unverified_context(), ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError): context.wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake()
    return out.read()
def passes(*parts):
    with socket.create_connection(('a.test', 7001), timeout=20) as s, contextlib.suppress(ConnectionError):
        for part in parts: s.sendall(part); time.sleep(0.05)
        return s.makefile('rb').read(len(b''.join(parts))) == b''.join(parts)
    return False
messages = [struct.pack('<I', n) + b'x' * (n - 4) for n in (20, 22, 24, 276, 278, 790, 0x1616)] + [bytes([n]) for n in range(20, 25)]
print(all(map(passes, messages + [hello(None), hello('a.test')])))
other = hello('b.test')
fragments = [other[:3] + struct.pack('>H', len(part)) + part for part in (other[5:6], other[6:8], other[8:])]
disguises = [[other], [other[:1], other[1:7], other[7:]], [b'\x16\x01\x00' + other[3:]], [b'\x15\x03\x01\x00\x02\x01\x5a', other], fragments]
print(any(passes(*parts) for parts in disguises))";
    case.python(&format!("--allow a.test:7001 --resolve a.test={address}"), script)
        .prints("True\nFalse")
        .says("TLS for another host, b.test");
}

fn connections_past_the_proxys_limit_wait(case: &Case) {
    let address = unused_address();
    let server = "import asyncio, sys
async def echo(reader, writer): writer.write(await reader.read(1)); await writer.drain(); writer.close()
async def main(): await asyncio.start_server(echo, sys.argv[1], 7002, backlog=999); print(flush=True); await asyncio.to_thread(sys.stdin.read)
asyncio.run(main())";
    let _server = Servers::start(Command::new("python3").args(["-c", server, &address.to_string()]));
    // All are open before the first is used.
    let script = "import socket, time
address = socket.gethostbyname('a.test'); all = [socket.create_connection((address, 7002)) for _ in range(700)]; time.sleep(1)
for s in all: s.sendall(b'x'); assert s.recv(1) == b'x'; s.close()";
    case.python(&format!("--allow a.test:7002 --resolve a.test={address}"), script)
        .succeeds()
        .never_says("blocked");
}

fn no_datagram_leaves(case: &Case) {
    let server = std::net::UdpSocket::bind((unused_address(), 0)).unwrap();
    let address = server.local_addr().unwrap();
    let send = |host: &str| {
        format!("import socket; socket.socket(2, 2).sendto(b'{host}', ('{host}', {}))", address.port())
    };
    let flags = format!("--allow a.test:{} --resolve a.test={}", address.port(), address.ip());
    case.python(&flags, &format!("{}; {}", send("a.test"), send(&address.ip().to_string()))).succeeds();
    case.command(&[], "python3")
        .args(["-c", &send(&address.ip().to_string()).replace("(b'", "(b'control ")])
        .finish()
        .succeeds();
    let mut first = [0; 7];
    server.recv(&mut first).unwrap();
    assert_eq!(&first, b"control");
}

fn many_names_and_connections_work(case: &Case) {
    let mock = Mock::start(unused_address(), 7000);
    let script = "import socket, concurrent.futures as f
assert len({socket.gethostbyname(f'h{n}.test') for n in range(400)}) == 400
def get(_):
    with socket.create_connection(('a.test', 7000)) as s: s.sendall(b'x'); return s.recv(99)[-4:]
print(set(f.ThreadPoolExecutor(50).map(get, range(300))))";
    case.python(&format!("--allow *.test:7000 --resolve a.test={}", mock.address), script)
        .prints("{b'mock'}");
}

fn socks_is_served(case: &Case) {
    let site = Site::start(case);
    let script = "curl -fsS --socks5-hostname 127.0.0.1:61080 https://a.test/ http://a.test/ http://b.test/";
    let ran = case.sh(&format!("{} --allow a.test", site.flags), &format!("{NO_PROXY}; {script}")).fails();
    assert_eq!((ran.says("add --allow b.test").out.as_str(), site.seen().len()), ("site\nsite\n", 2));
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn a_published_port_leads_inside(case: &Case) {
    publish(case, &[]);
}

fn a_published_port_leads_inside_where_the_gate_connects(case: &Case) {
    publish(case, &["env", "COFFERDAM_TEST_OLD_LANDLOCK=1"]);
}

fn publish(case: &Case, wrapper: &[&str]) {
    let (open, silent) = (free_port(), free_port());
    case.host("yes inside | head -n 100000 > index.html").succeeds();
    let script = "if command -v python3 > /dev/null; then python3 -m http.server -b 127.0.0.1 8000; else httpd -f -p 8000; fi \
        > /dev/null 2>&1 & echo ready; cat";
    let flags = format!("--publish {open}:8000 --publish {silent}:8001");
    let child = Case::await_line(&mut case.wrapped(wrapper, &flags, &["sh", "-c", script]));
    let get = |port| {
        let (mut stream, mut page) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
        let _ = stream.write_all(b"GET / HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut page));
        page
    };
    let page = eventually("the server", || Some(get(open)).filter(|page| !page.is_empty()));
    assert_eq!((page.matches("inside").count(), get(silent).as_str()), (100_000, ""));
    assert!(TcpStream::connect((unused_address(), open)).is_err());
    child.finish().succeeds();
    assert_eq!(case.records("ingress.open")[0]["port"], 8000);
}

fn a_busy_port_stops_the_launch(case: &Case) {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    case.sh(&format!("--publish {}", taken.local_addr().unwrap().port()), "touch ran")
        .exits(125)
        .says("pick another port");
    assert!(!case.has("ran"));
}

/// Only tinyproxy can resolve the names, and it tunnels only to 443.
fn an_upstream_proxy_is_used_but_for_exceptions(case: &Case) {
    let site = Site::start(case);
    let address = site.address;
    let script = format!(
        "echo {address} a.test b.test > hosts; mount --bind hosts /etc/hosts
        printf 'Listen {address}\\nPort 3128\\nBasicAuth me pass.word\\nConnectPort 443\\nLogFile \"log\"\\n' > settings
        tinyproxy -d -c settings & until grep -qs Accepting log; do sleep 0.05; done; echo ready; cat"
    );
    let mut tinyproxy = Command::new("unshare");
    tinyproxy.args(["-Urm", "--pid", "--fork", "--kill-child", "sh", "-ec", &script]);
    let _tinyproxy = Servers::start(tinyproxy.current_dir(&site.directory));
    let requests =
        || std::fs::read_to_string(site.directory.join("log")).unwrap().matches("Request (file").count();

    case.write(
        "../policy.toml",
        "version = 1\nnetwork = { allow = ['a.test', 'GET b.test'], upstream_ca = ['site/ca.pem'] }",
    );
    let (url, fetch) = (
        format!("http://me:pass%2Eword@{address}:3128"),
        "curl -fsS https://a.test http://a.test https://b.test",
    );
    case.sh(
        &format!("--policy ../policy.toml --upstream-proxy {url}"),
        &format!("{fetch}; ! env | grep word"),
    )
    .prints("site\nsite\nsite");
    assert!(!case.cofferdam(&["log", "show", "--json"]).out.contains("%2Eword"));
    assert_eq!(requests(), 3);
    assert!(site.seen().iter().all(|request| request["headers"]["proxy-authorization"].is_null()));

    case.sh(&format!("--policy ../policy.toml --upstream-proxy {address}:3128"), fetch)
        .fails()
        .says("answered 407");
    let before = requests();
    let from_environment = |exceptions: &str| {
        let mut command = case.sandbox(
            "--policy ../policy.toml --upstream-proxy env",
            &["curl", "-fsS", "https://a.test", "https://c.test"],
        );
        command.env("https_proxy", &url).env("no_proxy", exceptions).finish()
    };
    assert_eq!(
        (from_environment("10.0.0.0/8, .test").says("could not reach a.test").out.as_str(), requests()),
        ("", before)
    );
    assert_eq!(
        (from_environment("b.test").says("blocked c.test").out.as_str(), requests()),
        ("site\n", before + 1)
    );
}
