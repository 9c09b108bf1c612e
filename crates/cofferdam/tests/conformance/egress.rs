//! The allowlist, through the real proxy in its jail. The proxy's own tests cover hostile requests.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::mpsc;

use serde_json::json;

use crate::support::{Case, Finish, Mock, eventually, unused_address};

crate::cases![
    an_empty_allowlist_reaches_nothing,
    nothing_passes_around_the_proxy,
    the_suggested_flag_permits_the_connection,
    names_have_one_form[Live],
    another_port_of_an_allowed_host_is_refused,
    a_tunnel_carries_tls_only_for_its_host,
    the_hosts_loopback_has_a_name,
    only_allowed_names_are_looked_up[Privilege],
    many_connections_at_once,
    a_flood_of_denials_stays_short,
];

fn web(port: u16) -> (Mock, String) {
    let mock = Mock::start(unused_address(), port);
    let pins = ["a.test", "x.a.test", "evil-a.test"].map(|name| format!("--resolve {name}={}", mock.address));
    (mock, pins.join(" "))
}

fn an_empty_allowlist_reaches_nothing(case: &Case) {
    let (mock, pins) = web(80);
    for url in
        ["http://a.test".into(), "https://a.test".into(), format!("--noproxy '' http://{}", mock.address)]
    {
        case.sh(&pins, &format!("curl -fsS {url}")).fails().says("403");
    }
    assert!(mock.seen().is_empty());
    case.sh(&format!("{pins} --allow a.test"), "curl -fsS http://a.test").prints("mock");
}

fn nothing_passes_around_the_proxy(case: &Case) {
    let (mock, pins) = web(80);
    let direct = format!("curl -fsS --noproxy '*' http://{}", mock.address);
    case.sh(&format!("{pins} --allow a.test --allow {}", mock.address), &direct).exits(7);
    assert!(mock.seen().is_empty());
    case.host(&direct).prints("mock");
    // Some kernels put tunnel devices, down and unusable, in every new namespace.
    case.python(
        "",
        "import socket; print([n for _, n in socket.if_nameindex() if n not in ('sit0', 'tunl0')])",
    )
    .prints("['lo']");
}

fn the_suggested_flag_permits_the_connection(case: &Case) {
    let (mock, pins) = web(8080);
    let script = "curl -sS http://a.test:8080/path?token=secret";
    let denied =
        case.sh(&pins, script).succeeds().says("blocked a.test:8080").says("add --allow a.test:8080\n");
    assert!(denied.out.contains("--allow a.test:8080"), "{denied:?}");
    let record = &case.records("egress.deny")[0];
    assert_eq!(
        [&record["host"], &record["port"], &record["reason"]],
        [&json!("a.test"), &json!(8080), &json!("host-not-allowed")]
    );
    assert_eq!(case.sh(&format!("{pins} --quiet"), script).err, "");

    case.sh(&format!("{pins} --allow a.test:8080"), script).prints("mock").never_says("blocked");
    assert_eq!(case.records("egress.allow")[0]["address"], mock.address.to_string());
    assert!(mock.seen()[0].starts_with("GET /path?token=secret HTTP/1.1\r\n"));
}

fn names_have_one_form(case: &Case) {
    let (mock, pins) = web(80);
    let script = |host: &str| format!("curl -fsS --request-target 'http://{host}/' http://placeholder.test");
    for host in ["A.TEST", "a.test.", "[a.test]"] {
        case.sh(&format!("{pins} --allow a.test"), &script(host)).prints("mock");
    }
    assert!(mock.seen().iter().all(|request| request.contains("Host: a.test\r\n")));
    let wildcard = format!("{pins} --allow *.a.test");
    for host in
        ["a.test", "evil-a.test", "evil-a.test%2e.a.test", "x.a.test@evil-a.test", "evil-a.test#.a.test"]
    {
        case.sh(&wildcard, &script(host)).exits(22);
    }
    assert_eq!(mock.seen().len(), 3);
    case.sh(&wildcard, &script("x.a.test")).prints("mock");
}

fn another_port_of_an_allowed_host_is_refused(case: &Case) {
    let (mock, pins) = web(8080);
    for tunnel in ["", "--proxytunnel"] {
        let script = format!("curl -fsS {tunnel} http://a.test:8080");
        case.sh(&format!("{pins} --allow a.test"), &script).fails().says("no rule allows this port");
    }
    assert!(mock.seen().is_empty());
    case.sh(&format!("{pins} --allow a.test:8080"), "curl -fsS --proxytunnel http://a.test:8080")
        .prints("mock");
}

fn a_tunnel_carries_tls_only_for_its_host(case: &Case) {
    let (mock, pins) = web(443);
    let flags = format!("{pins} --allow a.test --allow evil-a.test");
    case.sh(&flags, "curl -sS --connect-to ::a.test: https://evil-a.test")
        .fails()
        .says("TLS for another host, evil-a.test");
    assert_eq!(eventually("the connection", || mock.seen().pop()), "");
    assert_eq!(case.records("egress.deny")[0]["reason"], "tls-name-mismatch");
    // The mock speaks no TLS, but the hello reaches it.
    case.sh(&flags, "curl -sS https://a.test").never_says("blocked");
    assert!(mock.seen()[1].contains("a.test"));
}

fn the_hosts_loopback_has_a_name(case: &Case) {
    let mock = Mock::start(Ipv4Addr::LOCALHOST, 0);
    let (script, flag) = (
        format!("curl -fsS http://host.cofferdam.internal:{}", mock.port),
        format!("--allow 127.0.0.1:{}", mock.port),
    );
    case.sh("", &script).fails().says(&flag);
    assert!(mock.seen().is_empty());
    case.sh(&flag, &script).prints("mock");
}

/// A name server that answers every A query with `answer`, and yields the names asked for.
fn name_server(address: Ipv4Addr, answer: Ipv4Addr) -> mpsc::Receiver<String> {
    let (socket, (sender, asked)) = (UdpSocket::bind((address, 53)).unwrap(), mpsc::channel());
    std::thread::spawn(move || {
        let mut packet = [0; 512];
        while let Ok((_, client)) = socket.recv_from(&mut packet) {
            let end = 12 + packet[12..].iter().position(|byte| *byte == 0).unwrap();
            let _ = sender.send(String::from_utf8_lossy(&packet[13..end]).replace(char::is_control, "."));
            let is_a = packet[end + 2] == 1;
            let record = [&[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4][..], &answer.octets()].concat();
            let header = [packet[0], packet[1], 0x81, 0x80, 0, 1, 0, is_a.into(), 0, 0, 0, 0];
            socket
                .send_to(
                    &[&header[..], &packet[12..end + 5], if is_a { &record } else { &[] }].concat(),
                    client,
                )
                .unwrap();
        }
    });
    asked
}

fn only_allowed_names_are_looked_up(case: &Case) {
    let (mock, server) = (Mock::start(unused_address(), 80), unused_address());
    let asked = name_server(server, mock.address);
    case.write("../resolv.conf", &format!("search corp.test\noptions ndots:5\nnameserver {server}\n"));
    let wrapper = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        r#"mount --bind ../resolv.conf /etc/resolv.conf; exec "$@""#,
        "sh",
    ];
    let run = |flags: &str, script| case.wrapped(&wrapper, flags, &["sh", "-c", script]).finish();

    run("--allow a.test", "getent hosts b.test; curl -fsS http://b.test; curl -fsS https://b.test").fails();
    assert_eq!(asked.try_iter().next(), None);

    let pin = format!("--resolve a.test={}", mock.address);
    run("--allow a.test", "curl -fsS http://a.test").fails().says("not a public address").says(&pin);
    let names: Vec<_> = asked.try_iter().collect();
    assert!(matches!(names.len(), 1 | 2) && names.iter().all(|name| name == "a.test"), "{names:?}");
    assert!(mock.seen().is_empty());
    run(&format!("--allow a.test {pin}"), "curl -fsS http://a.test").prints("mock");
}

fn many_connections_at_once(case: &Case) {
    let (mock, pins) = web(80);
    let script = "curl -fsS --parallel --parallel-immediate --parallel-max 50 'http://a.test/[1-200]'";
    case.sh(&format!("{pins} --allow a.test"), script).prints(&"mock".repeat(200));
    assert_eq!((mock.seen().len(), case.records("egress.allow").len()), (200, 200));
}

fn a_flood_of_denials_stays_short(case: &Case) {
    let ran = case.sh("", "curl -s 'http://a.test/[1-3]' 'http://h[1-100].test' > /dev/null");
    let told = ran.says("and 81 more").err;
    assert!(told.lines().count() <= 26 && told.matches("blocked a.test:80").count() == 1, "{told}");
    assert!(case.alerts().len() <= 4);
    assert_eq!(case.records("egress.deny").len(), 103);
}
