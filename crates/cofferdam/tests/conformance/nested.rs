//! Containers and sandboxes inside a microVM.

use crate::owners::in_servers;
use crate::support::{Case, Mock, unused_address};

crate::cases![
    docker_podman_and_bubblewrap_run_and_reach_only_allowed_hosts[Microvm, RootCaller],
    the_hosts_side_is_the_same[Microvm, Shell],
    other_tiers_refuse_it[Container],
];

fn docker_podman_and_bubblewrap_run_and_reach_only_allowed_hosts(case: &Case) {
    let mock = Mock::start(unused_address(), 80);
    let flags = format!(
        "--nested --memory 1g --allow a.test --resolve a.test={0} --resolve b.test={0}",
        mock.address
    );
    let script = format!("ADDRESS={}\n{}", mock.address, include_str!("programs/containers.sh"));
    in_servers(case, &flags, &script).prints("bwrap 1\ndocker mock\npodman mock").says("--allow b.test");
    assert_eq!(mock.seen().len(), 2);
    assert_eq!(case.read("from-docker"), "mock");
    // The control.
    in_servers(case, "--user root", "bwrap --unshare-all --ro-bind / / true").fails();
}

fn the_hosts_side_is_the_same(case: &Case) {
    let look = |flags: &str| {
        let child = case.start(flags, "echo ready; cat; grep -o 'virtio[0-9]*$' /proc/interrupts | wc -l");
        let vmm = crate::layers::jails(child.id())[0];
        let words = std::fs::read_to_string(format!("/proc/{vmm}/cmdline")).unwrap();
        let devices = crate::support::Finish::finish(child).succeeds().out;
        (words, devices, case.records("sandbox.start")[0]["layers"]["landlock_abi"].clone())
    };
    assert_eq!(look("--nested"), look(""));
}

fn other_tiers_refuse_it(case: &Case) {
    for tier in ["container", "gvisor"] {
        case.host(&format!("$CD run --isolation {tier} --nested touch ran"))
            .exits(125)
            .says("--isolation microvm");
    }
    assert!(!case.has("ran"));
}
