//! The main job: real clients, against real servers on loopback.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::support::{Case, Finish, Suite, unused_address};

crate::cases![clone_install_and_build[HostDirectories], cargo_builds_without_an_alert[HostDirectories, RootCaller]];

/// Each step needs the network, and prints one line.
const STEPS: [&str; 3] = [
    "git clone -q https://git.test/hello.git && make -s -C hello && hello/hello",
    "python3 -m venv venv && venv/bin/pip install -q --retries 0 --index-url https://pypi.test/simple six \
     && venv/bin/python -c 'import six; print(six.__version__)'",
    "npm install --loglevel error --no-fund --no-audit --fetch-retries 0 --registry https://npm.test is-number >&2 \
     && node -p 'require(\"is-number\")(5)'",
];

fn clone_install_and_build(case: &Case) {
    let (address, site) = (unused_address(), case.top.join("site"));
    let mut server = std::process::Command::new("python3");
    server
        .args(["-c", include_str!("programs/registries.py"), &address.to_string()])
        .arg(&site)
        .arg(Suite::fixtures());
    let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();

    let ca = format!("{}/ca.pem", site.display());
    let trust = ["GIT_SSL_CAINFO", "PIP_CERT", "npm_config_cafile"].map(|name| format!("--env {name}={ca}"));
    let hosts = ["git.test", "pypi.test", "npm.test"];
    let pins = hosts.map(|host| format!("--resolve {host}={address}"));
    let flags = format!("--read {ca} {} {}", trust.join(" "), pins.join(" "));
    case.write("package.json", "{}");

    for (step, host) in STEPS.iter().zip(hosts) {
        case.sh(&flags, step).fails().says(&format!("add --allow {host}\n"));
        case.host("rm -rf venv").succeeds();
    }
    assert_eq!(case.read("../site/connections"), "");

    let allowed = format!("{flags} --allow {}", hosts.join(" --allow "));
    case.sh(&allowed, &STEPS.join(" && ")).prints("hello from C\n1.16.0\ntrue").never_says("blocked");
    assert_eq!(case.alerts(), [""; 0]);
    assert_ne!(case.read("../site/connections"), "");
    case.host("hello/hello; ls node_modules").prints("hello from C\nis-number");

    // With rules about requests, the proxy ends TLS, and no client is told whom to trust.
    let rules = hosts.map(|host| format!("'GET,POST {host}'")).join(", ");
    case.write(
        "../policy.toml",
        &format!("version = 1\nnetwork = {{ allow = [{rules}], upstream_ca = ['{ca}'] }}"),
    );
    case.host("rm -rf hello node_modules package-lock.json; venv/bin/pip uninstall -qy six").succeeds();
    let steps = STEPS.join(" && ").replace("python3 -m venv venv && ", "");
    case.sh(&format!("--policy ../policy.toml {}", pins.join(" ")), &steps)
        .prints("hello from C\n1.16.0\ntrue");
    assert!(
        hosts
            .iter()
            .all(|host| case.records("egress.request").iter().any(|request| request["host"] == *host))
    );
    server.finish().succeeds();
}

fn cargo_builds_without_an_alert(case: &Case) {
    let bin = std::path::Path::new(env!("CARGO")).parent().unwrap();
    let flags = format!("--read {} --env PATH={}:/usr/bin", bin.parent().unwrap().display(), bin.display());
    case.sh(&flags, "cargo new -q hello; cd hello; cargo run -q --offline").prints("Hello, world!");
    assert_eq!(case.alerts(), [""; 0]);
}
