//! Rules about requests, deny rules, caps, and rules that expire.

use std::io::Read;
use std::net::TcpListener;
use std::time::{Duration, SystemTime};

use crate::support::{Case, Site, unused_address};

crate::cases![
    only_matching_requests_pass,
    tls_is_ended_only_where_it_must_be[Container],
    common_tools_trust_the_authority[HostDirectories],
    a_client_that_hangs_up_is_not_said_to_distrust_it[Container],
    streams_are_not_buffered[Container],
    caps_hold[Container],
    an_expired_rule_closes_its_connections[Container],
    policies_extend_others[Container],
    check_flags_expired_and_broad_rules[Container],
];

fn flags(case: &Case, site: &Site, network: &str) -> String {
    case.write("../policy.toml", &format!("version = 1\n[network]\n{network}"));
    format!("{} --policy ../policy.toml", site.flags)
}

const STATUS: &str = "status() { curl -s -o /dev/null -w '%{http_code} ' --path-as-is \"$@\" || :; }";

fn only_matching_requests_pass(case: &Case) {
    let site = Site::start(case);
    let flags = flags(
        case,
        &site,
        "allow = ['*.test', 'GET,PUT a.test/v1/**']\ndeny = ['PUT a.test/v1/admin/**', 'c.test']",
    );
    let script = format!(
        "{STATUS}; status https://a.test/v1/x/../%79?q=hunter2 https://a.test/v1/../v2 https://a.test/v1/..%2fv2 http://a.test/v2
        status -X PUT https://a.test/v1/Admin/x; status -X POST https://a.test/v1/x; status http://c.test
        status -H 'Host: b.test' https://a.test/v1/x; status --http1.1 --noproxy '*' -H 'Host: b.test' https://a.test/v1/x"
    )
    .replace("-o /dev/null", "-o /dev/null -o /dev/null -o /dev/null -o /dev/null");
    case.sh(&flags, &script)
        .prints("200 403 400 403 403 403 403 403 403")
        .says("add --allow 'POST a.test/v1/x'");
    assert_eq!(site.seen().iter().map(|request| &request["url"]).collect::<Vec<_>>(), ["/v1/y?q=hunter2"]);
    assert_eq!(case.records("egress.request")[0]["path"], "/v1/y");
    let reasons: Vec<_> = case
        .records("egress.deny")
        .iter()
        .map(|denial| denial["reason"].as_str().unwrap().to_owned())
        .collect();
    let expected = "request-not-allowed ambiguous-request request-not-allowed denied-by-rule request-not-allowed \
        denied-by-rule host-mismatch host-mismatch";
    assert_eq!(reasons.join(" "), expected);
}

fn tls_is_ended_only_where_it_must_be(case: &Case) {
    let site = Site::start(case);
    let flags = flags(case, &site, "allow = ['GET a.test', 'b.test']");
    let ran = case.sh(&flags, "curl -sv https://a.test https://b.test 2>&1 | grep -o 'issuer: CN=.[a-z-]*'");
    ran.prints("issuer: CN=Cofferdam\nissuer: CN=test-ca");
    case.sh(&flags, "curl -sSI --suppress-connect-headers https://a.test | head -n 1").prints("HTTP/2 403");
    case.sh(&flags, "curl -sS --connect-to ::a.test: https://b.test").fails().says("TLS for another host");
    case.sh(&flags, "curl -sS --cacert /etc/ssl/certs/ca-certificates.crt https://a.test; sleep 1").fails();
    assert_eq!(site.seen().len(), 2);
}

/// git, pip and npm are in `jobs`.
fn common_tools_trust_the_authority(case: &Case) {
    let site = Site::start(case);
    case.write("Get.java", include_str!("programs/Get.java"));
    case.host("javac Get.java").succeeds();
    let script = "curl -fsS https://a.test; java Get https://a.test/
        python3 -c 'import urllib.request as u; print(u.urlopen(\"https://a.test\").read().decode(), end=\"\")'
        node -e 'fetch(\"https://a.test/\").then(answer => answer.text()).then(console.log)'";
    case.sh(&flags(case, &site, "allow = ['GET a.test']"), script).prints("site\nsite\nsite\nsite");
    assert_eq!(case.records("egress.request").len(), 4);
}

/// In each exchange, the second half is sent only when the first has come back.
fn streams_are_not_buffered(case: &Case) {
    let site = Site::start(case);
    let flags = format!(
        "{} --secret HOME@a.test",
        flags(case, &site, "allow = ['GET,POST a.test', 'GET,POST a.test:8443']")
    );
    for (version, port) in [("http2", 443), ("http1.1", 443), ("http2", 8443), ("http1.1", 8443)] {
        let url = format!("https://a.test:{port}");
        let script = format!(
            "curl -sN --{version} {url}/events | {{ read line; echo $line; curl -s {url}/next; grep .; }}"
        );
        case.sh(&flags, &script).prints("data: first\ndata: second");
    }
    assert_eq!((&site.seen()[0]["version"], &site.seen()[4]["version"]), (&"2.0".into(), &"1.1".into()));
    let duplex = "node -e 'const session = require(`http2`).connect(`https://a.test`)
        const stream = session.request({`:path`: `/duplex`, `:method`: `POST`}); stream.write(`one`)
        stream.once(`data`, () => stream.end(`two`)).on(`end`, () => session.close()).pipe(process.stdout)'";
    case.sh(&flags, &duplex.replace('`', "\"")).prints("onetwo");
    let socket = "import asyncio, websockets
async def main():
    async with websockets.connect('wss://a.test/socket') as socket:
        for word in 'one', 'two': await socket.send(word); print(await socket.recv())
asyncio.run(main())";
    case.python(&flags, socket).prints("one\ntwo");
    case.sh(
        &flags,
        "head -c 20M /dev/urandom > big; curl -sS -X POST -T big https://a.test/duplex | cmp - big",
    )
    .succeeds();
}

/// Reads each connection to its end, and yields how much came.
fn sink() -> (String, std::sync::mpsc::Receiver<usize>) {
    let (listener, (sender, sizes)) =
        (TcpListener::bind((unused_address(), 7000)).unwrap(), std::sync::mpsc::channel());
    let pin = format!("resolve = ['s.test={}']", listener.local_addr().unwrap().ip());
    std::thread::spawn(move || {
        for (mut client, sender) in listener.incoming().flatten().map(|client| (client, sender.clone())) {
            std::thread::spawn(move || {
                let mut all = Vec::new();
                let _ = client.read_to_end(&mut all);
                sender.send(all.len())
            });
        }
    });
    (pin, sizes)
}

fn caps_hold(case: &Case) {
    let (site, (pin, sizes)) = (Site::start(case), sink());
    let capped = |cap: &str| {
        flags(case, &site, &format!("allow = ['s.test:7000', 'b.test', 'GET a.test']\n{pin}\n{cap}"))
    };
    let upload = "head -c 3M /dev/zero | bash -c 'cat > /dev/tcp/s.test/7000' || :; sleep 1; curl -so /dev/null -w '%{http_code}' http://b.test";
    case.sh(&capped("max_upload = '2MiB'"), upload).prints("429").says("reached its max_upload");
    assert_eq!(sizes.recv(), Ok(2 << 20));
    case.sh(&capped(""), upload).prints("200");

    let script = format!(
        "{STATUS}; for url in http://b.test https://b.test https://a.test https://a.test; do status $url; done"
    );
    case.sh(&capped("max_requests_per_minute = 3"), &script).prints("200 200 200 429");
    let script = "import socket, time
def tunnel():
    s = socket.create_connection(('127.0.0.1', 61080)); s.sendall(b'CONNECT s.test:7000 HTTP/1.1\\r\\n\\r\\n')
    print(s.recv(99).split()[1].decode(), end=' '); return s
first, second, third = tunnel(), tunnel(), tunnel(); first.shutdown(1); first.recv(1); tunnel()";
    case.python(&capped("max_connections = 2"), script).prints("200 200 429 200");
    // Those still open at the end are logged too.
    assert_eq!(case.records("egress.close").len(), 3);
}

fn an_expired_rule_closes_its_connections(case: &Case) {
    let (site, (pin, sizes)) = (Site::start(case), sink());
    let soon = humantime::format_rfc3339_seconds(SystemTime::now() + Duration::from_secs(8));
    let network = format!(
        "allow = [{{ host = 's.test:7000', expires = {soon} }}, 'GET a.test until {soon}', 'b.test']\n{pin}"
    );
    let script = format!(
        "{STATUS}; curl -sN https://a.test/events | grep . & bash -c 'exec 3<> /dev/tcp/s.test/7000; echo hi >&3; cat <&3' || :
        wait; status http://a.test; status http://b.test; getent hosts s.test || echo gone"
    );
    case.sh(&flags(case, &site, &network), &script).prints("data: first\n403 200 gone").says("has expired");
    assert_eq!(sizes.recv(), Ok(3));
}

fn policies_extend_others(case: &Case) {
    case.write("shared/base.toml", "version = 1\nfiles.hide = ['secret']\nnetwork = { allow = ['*.test'], deny = ['b.test'] }\nlimits = { disk = '1g', timeout = '1m' }");
    case.write(
        "shared/left.toml",
        "version = 1\nextends = ['base.toml']\nlimits.timeout = '2m'\nworkspace.mode = 'write'",
    );
    case.write(
        "own.toml",
        "version = 1\nextends = ['shared/left.toml', 'shared/base.toml']\nnetwork.allow = ['b.test']",
    );
    let shown: serde_json::Value =
        serde_json::from_str(&case.cofferdam(&["policy", "show", "own.toml", "--json"]).succeeds().out)
            .unwrap();
    assert_eq!((&shown["limits"]["disk"], &shown["limits"]["timeout"]), (&"1GiB".into(), &"2m".into()));
    assert_eq!(shown["files"]["hide"][0], case.workspace.join("shared/secret").to_str().unwrap());
    case.cofferdam(&["policy", "why", "a.test", "--policy", "own.toml"]).succeeds();
    case.cofferdam(&["policy", "why", "b.test", "--policy", "own.toml"]).exits(1);
    case.sh("--policy own.toml", "touch shared/other; echo >> shared/base.toml").fails().says("Read-only");

    case.write("shared/base.toml", "version = 1\nextends = ['../own.toml']");
    case.sh("--policy own.toml", "true").exits(125).says("there is a cycle");
    case.write("shared/base.toml", "version = 1\nalow = 1");
    case.cofferdam(&["policy", "check", "own.toml"]).exits(125).says("base.toml:2:1");
}

fn check_flags_expired_and_broad_rules(case: &Case) {
    case.write(
        "p.toml",
        "version = 1\nnetwork.allow = ['a.test until 2020-01-01', '*.com', '*.github.io', '*.example.com']",
    );
    let ran = case
        .cofferdam(&["policy", "check", "p.toml"])
        .succeeds()
        .says("a.test until 2020-01-01T00:00:00Z` has expired");
    ran.says("`*.com` is too broad").says("`*.github.io` is too broad").never_says("example.com");
    case.cofferdam(&["policy", "check", "--strict", "p.toml"]).exits(1);
}

fn a_client_that_hangs_up_is_not_said_to_distrust_it(case: &Case) {
    let site = Site::start(case);
    let run = |words: &str| case.host(&format!("$RUN {} --allow 'GET a.test' -- {words}", site.flags));
    let hang_up = "import socket, ssl
hello = ssl.MemoryBIO()
try: ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello, server_hostname='a.test').do_handshake()
except ssl.SSLWantReadError: pass
bytes = hello.read()
for count in 1, 1 << 16:
    with socket.create_connection(('a.test', 443)) as client: client.send(bytes); client.recv(count)";
    case.write("client.py", hang_up);
    run("python3 client.py").succeeds();
    assert!(case.records("egress.deny").is_empty());
    run("curl -sS --cacert /etc/ssl/certs/ca-certificates.crt https://a.test").fails();
    assert_eq!(case.records("egress.deny")[0]["reason"], "certificate-not-trusted");
}
