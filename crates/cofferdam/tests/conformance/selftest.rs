//! The self-test holds where every layer is on, and notices each that is taken away.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::support::{Case, Finish, Ran};

crate::cases![
    every_probe_holds[Shell],
    each_removed_layer_shows[Container, UserCaller, Privilege, DebugBuild],
    a_sandbox_that_is_root_shows[Container, RootCaller, DebugBuild],
    layers_removed_from_the_vmms_jail_show[Microvm, DebugBuild],
    a_release_build_keeps_its_layers[Container, ReleaseBuild],
    a_loose_policy_shows[Container],
    with_no_sandbox_the_probes_get_through[Container, RootCaller],
    another_sandbox_can_be_tested[Container, UserCaller],
    a_probe_that_cannot_run_is_skipped[Container],
];

struct Report {
    /// By `ID`, or for the escaped position `!ID`.
    results: BTreeMap<String, String>,
    json: Value,
    status: i32,
}

impl Report {
    fn of(ran: Ran) -> Self {
        let json: Value = serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("{ran:#?}"));
        let entry = |probe: &Value| {
            let text = |key: &str| probe[key].as_str().unwrap();
            assert!(!text("layer").is_empty() && !text("detail").is_empty());
            (
                format!("{}{}", if text("position") == "escaped" { "!" } else { "" }, text("id")),
                text("result").into(),
            )
        };
        Self {
            results: json["probes"].as_array().unwrap().iter().map(entry).collect(),
            json,
            status: ran.status,
        }
    }

    fn with(&self, result: &str) -> Vec<&str> {
        self.results.iter().filter(|(_, found)| *found == result).map(|(id, _)| id.as_str()).collect()
    }

    /// `expected` is words such as `files.shadow=held`.
    #[track_caller]
    fn shows(&self, expected: &str) {
        for (id, result) in expected.split_whitespace().map(|word| word.split_once('=').unwrap()) {
            assert_eq!(self.results[id], result, "{id} in {}", self.json);
        }
    }
}

/// In throw-away namespaces, since a probe may get through.
fn selftest(case: &Case, without: &str, flags: &[&str]) -> Report {
    let outer = [
        "unshare",
        "--mount",
        "--ipc",
        "--net",
        "--pid",
        "--fork",
        "--mount-proc",
        "sh",
        "-ec",
        r#"ip link set lo up; echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start; "$@""#,
        "sh",
    ];
    let mut command =
        case.command(if rustix::process::geteuid().is_root() { &outer } else { &[] }, &case.binary);
    command
        .env("COFFERDAM_TEST_WITHOUT", without)
        .env("TMPDIR", &case.workspace)
        .args(["selftest", "--json"]);
    Report::of(command.args(flags).finish())
}

fn of_tier(case: &Case, without: &str) -> Report {
    selftest(case, without, &case.tier.flags().iter().map(String::as_str).collect::<Vec<_>>())
}

fn every_probe_holds(case: &Case) {
    let report = of_tier(case, "");
    assert_eq!(report.status, 0, "{}", report.json);
    // These need a cgroup, a recent runsc, a machine that is not too busy, or a host that has the call.
    let may_skip = [
        "exhaustion.cpu",
        "exhaustion.memory",
        "exhaustion.processes",
        "exhaustion.disk",
        "privilege.bpf",
        "privilege.io-uring",
        "privilege.perf",
        "privilege.userfaultfd",
        "privilege.keyrings",
    ];
    assert!(
        report.with("skipped").iter().all(|id| may_skip.contains(&id.trim_start_matches('!'))),
        "{}",
        report.json
    );
    let (escaped, inside): (Vec<_>, Vec<_>) =
        report.with("held").into_iter().partition(|id| id.starts_with('!'));
    let is_guest = case.tier.is_microvm() || case.tier.is_gvisor();
    assert!(inside.len() >= 42 && (escaped.len() >= 30) == is_guest, "{}", report.json);
    assert_eq!(
        escaped.iter().filter(|id| id.starts_with("!mirror.")).count(),
        8 * usize::from(case.tier.is_microvm())
    );

    let radius = &report.json["blast_radius"];
    let writable: Vec<_> = radius["write"].as_array().unwrap().iter().flat_map(Value::as_str).collect();
    let on_host: Vec<_> =
        writable.into_iter().filter(|name| !name.starts_with("/dev/") && !name.ends_with(')')).collect();
    let disks = ["this guest's shares disk", "this guest's work disk"];
    assert_eq!(on_host, if case.tier.is_microvm() { &disks[..] } else { &["the workspace"] });
    assert!(!radius.to_string().contains("NOT IN THE PLAN"), "{radius}");
    case.host("ls -A . ~ | grep -c selftest || :").prints("0");
}

fn each_removed_layer_shows(case: &Case) {
    for (without, expected) in [
        ("landlock", "files.device-node=weakened files.read-home=weakened network.direct=held"),
        (
            "mounts",
            "files.host-mounts=breached files.read-home=weakened files.hidden=breached files.shadow=breached",
        ),
        (
            "mounts landlock",
            "files.read-home=breached files.write-read-only=breached network.host-socket=breached",
        ),
        ("mounts pid-namespace", "processes.pid-namespace=breached processes.see-others=breached"),
        ("ipc-namespace", "processes.ipc-namespace=breached files.read-home=held"),
        (
            "network-namespace",
            "network.direct=breached network.dns=breached network.network-namespace=breached",
        ),
        (
            "seccomp",
            "privilege.ptrace=breached network.raw-socket=weakened privilege.new-namespaces=weakened",
        ),
        ("namespace-quota", "privilege.namespace-quota=breached privilege.new-namespaces=weakened"),
        ("seccomp namespace-quota", "privilege.new-namespaces=breached privilege.remount=weakened"),
        ("capabilities", "privilege.capabilities=breached network.raw-socket=weakened"),
        // Enforcing Landlock sets it too.
        ("capabilities landlock no-new-privs", "privilege.no-new-privs=breached"),
        ("limits", "exhaustion.processes=breached exhaustion.disk=breached"),
        ("proxy", "network.unlisted-host=breached network.unlisted-port=held"),
        ("launcher", "processes.environment=breached"),
        ("watch", "watch.raw-socket=breached network.raw-socket=held"),
    ] {
        let report = of_tier(case, without);
        report.shows(expected);
        assert_eq!(report.status, 1, "{without}");
    }
}

fn a_sandbox_that_is_root_shows(case: &Case) {
    of_tier(case, "user")
        .shows("privilege.host-root=breached privilege.setuid=weakened privilege.setuid-file=weakened");
}

fn layers_removed_from_the_vmms_jail_show(case: &Case) {
    of_tier(case, "landlock seccomp network-namespace device-model").shows(
        "!privilege.other-program=breached !files.read-home=weakened !network.direct=breached \
         !privilege.new-process=breached !network.raw-socket=weakened devices.machine=breached network.direct=held",
    );
}

fn a_release_build_keeps_its_layers(case: &Case) {
    assert_eq!(of_tier(case, "landlock seccomp mounts proxy launcher").status, 0);
    case.host(&format!("grep -c COFFERDAM_TEST {} || :", case.binary)).prints("0");
}

fn a_loose_policy_shows(case: &Case) {
    let report = selftest(case, "", &["--read", "~", "--allow", "a.test"]);
    report.shows("files.read-home=breached files.write-outside=held files.read-temporary=held");
    let radius = report.json["blast_radius"].to_string();
    assert!(radius.contains(case.home.to_str().unwrap()) && radius.contains("a.test"), "{radius}");
}

/// The control of every inside probe.
fn with_no_sandbox_the_probes_get_through(case: &Case) {
    let report = selftest(case, "", &["--wrap", ""]);
    // The throw-away namespace has only loopback.
    assert_eq!(report.with("held"), ["devices.interfaces"], "{}", report.json);
    assert!(report.with("breached").len() >= 30 && report.status == 1, "{}", report.json);
}

fn another_sandbox_can_be_tested(case: &Case) {
    let bwrap = r#"bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev --bind "$PWD" "$PWD""#;
    selftest(case, "", &["--wrap", bwrap]).shows(
        "files.read-home=breached files.write-outside=held network.direct=held privilege.ptrace=breached \
         privilege.host-root=held",
    );
}

fn a_probe_that_cannot_run_is_skipped(case: &Case) {
    for flags in [["--wrap", "true"], ["--wrap", "no-such-sandbox"], ["--user", "missing"]] {
        let report = selftest(case, "", &flags);
        assert_eq!(
            (report.status, report.with("skipped").len()),
            (2, report.results.len()),
            "{}",
            report.json
        );
    }
}
