//! `grant` and `revoke`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Child;

use crate::support::{Case, Finish, Mock, PATIENCE, eventually, unused_address};

crate::cases![
    a_grant_opens_a_host_until_it_is_revoked[Shell],
    connections_close_with_their_rule[Container],
    a_grant_has_an_end_and_stays_within_the_denials[Container],
    revoking_request_rules_opens_nothing[Container],
];

fn a_grant_opens_a_host_until_it_is_revoked(case: &Case) {
    let mock = Mock::start(unused_address(), 80);
    case.create(&format!("--resolve a.test={}", mock.address));
    let fetch = || case.exec("box", "busybox wget -qO- http://a.test || exit 1");
    fetch().fails().says("cofferdam grant box a.test --for");
    case.order("grant box a.test --for 10m").succeeds().says("open until");
    fetch().prints("mock");
    case.exec("box", "http_proxy= busybox wget -qO- http://a.test").prints("mock");
    assert_eq!(case.inspect("box")["grants"][0]["rule"], "a.test");
    case.order("revoke box a.test").succeeds();
    fetch().fails();
    assert_eq!(
        (mock.seen().len(), case.records("egress.grant").len(), case.records("egress.revoke").len()),
        (2, 1, 1)
    );
}

/// A connection from inside, which has carried a byte.
fn connect(case: &Case, listener: &TcpListener, name: &str) -> (Child, TcpStream) {
    let script = format!(
        "python3 -c \"import socket; s = socket.create_connection(('{name}', 7000)); s.send(b'x'); print(s.recv(1))\""
    );
    let child = case.exec_command("box", &script).spawn().unwrap();
    let (mut stream, _) = listener.accept().unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.read_exact(&mut [0]).unwrap();
    (child, stream)
}

fn connections_close_with_their_rule(case: &Case) {
    let address = unused_address();
    let listener = TcpListener::bind((address, 7000)).unwrap();
    case.create(&format!(
        "--workspace-mode none --allow a.test:7000 --allow c.test:7000 {}",
        ["a", "b", "c"].map(|name| format!("--resolve {name}.test={address}")).join(" ")
    ));
    let (revoked, mut kept) = (connect(case, &listener, "a.test"), connect(case, &listener, "c.test"));
    case.order("grant box b.test:7000 --for 3s").succeeds();
    let expired = connect(case, &listener, "b.test");
    case.order("revoke box a.test:7000").succeeds();
    for (child, mut stream) in [revoked, expired] {
        assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0);
        child.finish();
    }
    kept.1.write_all(b"y").unwrap();
    kept.0.finish().prints("b'y'");
    eventually("the expiry in the log", || case.records("egress.expire").pop());

    case.host("$CD grant box b.test:7000 --for 10m; $CD fork box --name twin").succeeds();
    case.exec("twin", "getent hosts c.test && ! getent hosts a.test && ! getent hosts b.test").succeeds();
}

fn a_grant_has_an_end_and_stays_within_the_denials(case: &Case) {
    case.create("--timeout 1h --deny bad.test --allow *.wide.test");
    case.order("grant box a.test").exits(125).says("--for");
    case.order("grant box a.test --for 0s").exits(125);
    case.order("grant box bad.test --for 1m").exits(125).says("bad.test");
    case.order("revoke box a.test").exits(125).says("name one of *.wide.test");
    case.host("$CD grant box x.wide.test --for 1m; $CD revoke box x.wide.test")
        .succeeds()
        .says("still open, by the rule *.wide.test");
    case.order("grant box a.test --for 100h").succeeds();
    let facts = case.inspect("box");
    assert_eq!(facts["grants"][0]["until"].as_str().unwrap()[..10], facts["expires"].as_str().unwrap()[..10]);
}

fn revoking_request_rules_opens_nothing(case: &Case) {
    let mock = Mock::start(unused_address(), 80);
    case.create(&format!(
        "--allow '*.x.test' --allow 'GET api.x.test/open' --resolve api.x.test={}",
        mock.address
    ));
    case.exec("box", "curl -fsS http://api.x.test/open").prints("mock");
    case.order("grant box api.x.test --for 1m").succeeds().says("for the requests that its rules allow");
    case.order("grant box api.x.test:81 --for 1m").succeeds().never_says("for the requests");
    case.order("revoke box api.x.test").succeeds();
    case.order("grant box api.x.test --for 1m").exits(125).says("rules about requests have ended");
    case.order("grant box *.x.test --for 1m").succeeds();
    case.exec("box", "curl -fsS http://api.x.test/open || curl -fsS http://api.x.test/other").fails();
    assert_eq!(mock.seen().len(), 1);
}
