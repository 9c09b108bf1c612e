//! A process that faces the guest breaks its filter. `strace` turns one of its calls into a harmless other.

use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::layers::jails;
use crate::support::{Case, Finish, Ran, children};

crate::cases![
    a_vmm_or_runsc_that_breaks_its_filter_taints_the_host[Guest, Shell, Privilege],
    so_does_the_proxy[Container, Privilege],
    so_does_the_shim[Guest, HostDirectories, Privilege],
    a_garbled_channel_raises_an_alert[Guest, HostDirectories, Privilege],
    a_workload_cannot_feign_an_escape[Shell, Live],
    a_vulnerable_host_warns_daily_or_is_refused[Container],
];

/// No filter but the workload's allows it.
const FORBIDDEN: &str = "retval=0:syscall=getpgrp";
const BUSY: &str = "touch made; echo ready; while :; do echo; sleep 0.1; done";

fn tamper(child: Child, pid: u32, injection: &str) -> Ran {
    let mut strace = Command::new("strace");
    strace.args(["-fqq", "-o", "/dev/null", "-e", &format!("inject={injection}"), "-p", &pid.to_string()]);
    let strace = strace.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let ran = child.finish();
    strace.finish();
    ran
}

fn taint(case: &Case, flags: &[&str]) -> Value {
    let report: Value =
        serde_json::from_str(&case.cofferdam(&[&["doctor", "--json"], flags].concat()).out).unwrap();
    report["checks"].as_array().unwrap().iter().find(|check| check["id"] == "taint").unwrap()["status"]
        .clone()
}

fn assert_escape(case: &Case, ran: Ran, who: &str) {
    let ran = ran.exits(123).says(&format!("critical alert [escape]: {who} made")).says("marked as tainted");
    assert_eq!(case.alerts(), ["critical escape"]);
    let evidence = ran.err.lines().find_map(|line| line.split_once("the evidence is in ")).unwrap().1;
    case.cofferdam(&["log", "verify", &format!("{evidence}/log.jsonl")]).succeeds();
    assert_eq!(taint(case, &[]), "problem");
}

fn a_vmm_or_runsc_that_breaks_its_filter_taints_the_host(case: &Case) {
    let child = case.start("", BUSY);
    let first = jails(child.id())[0];
    let is_kernel =
        |pid: &u32| std::fs::read(format!("/proc/{pid}/cmdline")).unwrap().starts_with(b"runsc-sandbox");
    let (who, pid) = match case.tier.is_microvm() {
        true => ("the VMM", first),
        false => ("runsc", children(first).into_iter().flat_map(children).find(is_kernel).unwrap()),
    };
    assert_escape(case, tamper(child, pid, &format!("write,sendmsg:{FORBIDDEN}")), who);
    assert!(case.has("made") || case.tier.is_microvm());
    case.host("find ~/.local/state/cofferdam -path '*/mirrors/*' -name disk").prints("");
}

fn so_does_the_proxy(case: &Case) {
    let child =
        case.start("", "curl -s a.test > /dev/null; echo ready; while :; do curl -s a.test; sleep 1; done");
    let proxy = jails(child.id())[1];
    assert_escape(case, tamper(child, proxy, &format!("accept4:{FORBIDDEN}")), "the proxy");

    case.write("../policy.toml", "version = 1\nhost.require_patched = true");
    case.sh("--policy ../policy.toml", "touch ran").exits(125).says("tainted");
    assert!(!case.has("ran"));
    case.sh("", "true").succeeds().says("tainted");
    case.sh("", "true").succeeds().never_says("tainted");
    assert_eq!(taint(case, &["--clear-taint"]), "ok");
    case.sh("--policy ../policy.toml", "true").never_says("tainted");
}

fn so_does_the_shim(case: &Case) {
    let child = case.start("", BUSY);
    let shim = jails(child.id())[1];
    assert_escape(case, tamper(child, shim, &format!("read:{FORBIDDEN}")), "the shim");
}

fn a_garbled_channel_raises_an_alert(case: &Case) {
    let child = case.start("", BUSY);
    let shim = jails(child.id())[1];
    tamper(child, shim, "read:poke_exit=@arg2=ff").exits(122).says("high alert [malformed-channel]");
    assert_eq!(case.records("channel.malformed").len(), 1);
    assert_eq!(taint(case, &[]), "ok");
}

fn a_workload_cannot_feign_an_escape(case: &Case) {
    for script in [
        "kill -SYS 1; sleep 0.3; exit 159",
        "kill -SYS $$",
        "kill -SYS -1; sleep 0.3",
        "kill -KILL -1; sleep 0.3",
    ] {
        case.sandbox("", &["sh", "-c", script]).finish().never_says("escape");
    }
    assert_eq!(taint(case, &[]), "ok");
}

/// The feed's advisory has no fix anywhere, so that every host is at best unknown.
fn a_vulnerable_host_warns_daily_or_is_refused(case: &Case) {
    let affected = r#"{"vendor": "Linux", "product": "Linux", "defaultStatus": "affected", "versions": [{"version": "2.6.12", "status": "affected"}]}"#;
    let feed = format!(
        r#"{{"dataType": "CVE_RECORD", "dataVersion": "5.1", "cveMetadata": {{"cveId": "CVE-2099-0001", "state": "PUBLISHED"}},
        "containers": {{"cna": {{"title": "A test", "affected": [{affected}]}}}}}}"#
    );
    case.write("../feed.json", &feed);
    case.cofferdam(&["doctor", "--update", "../feed.json"]).fails();
    case.write("../policy.toml", "version = 1\n[host]\nrequire_patched = true");
    case.sh("--policy ../policy.toml", "touch ran").exits(125).says("cofferdam doctor");
    assert!(!case.has("ran"));
    case.sh("", "true").succeeds().says("cofferdam doctor");
    case.sh("", "true").succeeds().never_says("cofferdam doctor");
    case.host("touch -d '2 days ago' ~/.local/state/cofferdam/advisories/checked; $RUN true")
        .says("cofferdam doctor");
}
