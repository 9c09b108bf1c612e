//! Each layer, as the host's `/proc` shows it, and on hosts that lack one.

use std::fs;

use crate::support::{Caller, Case, Finish, children, status_field};

crate::cases![
    the_sandbox_and_the_proxy_are_jailed[Privilege, HostKernel],
    roots_sandboxes_never_share_a_user [RootCaller],
    landlock_holds_without_the_read_only_mount [Container, Privilege],
    a_masked_proc_is_refused [Container, Privilege],
    a_host_without_user_namespaces_is_refused[UserCaller, Container],
    root_in_a_user_namespace_is_an_ordinary_user[UserCaller, Container],
    root_that_cannot_become_another_user_is_refused[RootCaller, Container],
    a_read_only_proc_is_refused [Container, Privilege],
];

const NAMESPACES: [&str; 7] = ["user", "mnt", "pid", "ipc", "uts", "cgroup", "net"];

fn shared_namespaces(pid: u32) -> Vec<&'static str> {
    let namespace = |process: &str, kind: &str| fs::read_link(format!("/proc/{process}/ns/{kind}")).unwrap();
    NAMESPACES
        .into_iter()
        .filter(|kind| namespace(&pid.to_string(), kind) == namespace("self", kind))
        .collect()
}

fn host_uid(pid: u32) -> u32 {
    let ids: Vec<u32> = status_field(pid, "Uid").unwrap().split('\t').map(|id| id.parse().unwrap()).collect();
    assert!(ids.iter().all(|id| *id == ids[0]));
    ids[0]
}

/// The first process of each of a supervisor's jails, oldest first.
pub fn jails(supervisor: u32) -> Vec<u32> {
    children(supervisor).into_iter().map(|keeper| children(keeper)[0]).collect()
}

pub fn assert_jailed(case: &Case, pid: u32, shared: &[&str], without_capabilities: bool) {
    let field = |name| status_field(pid, name).unwrap();
    for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"].into_iter().filter(|_| without_capabilities)
    {
        assert_eq!(field(set), "0000000000000000", "{set}");
    }
    assert_eq!([field("NoNewPrivs"), field("Seccomp"), field("Groups")], ["1", "2", ""]);
    assert!(if case.caller == Caller::Root { host_uid(pid) > 1 << 30 } else { host_uid(pid) == case.uid });
    assert_eq!(shared_namespaces(pid), shared);
}

fn the_sandbox_and_the_proxy_are_jailed(case: &Case) {
    let child = case.start("", "curl -s http://a.test > /dev/null; echo ready; read line");
    let [sandbox, proxy] = jails(child.id())[..] else { panic!("expected two jails") };
    for pid in [sandbox, proxy].into_iter().chain(children(sandbox)) {
        assert_jailed(case, pid, if pid == proxy { &["net"] } else { &[] }, true);
    }
    let files = std::process::Command::new("sh")
        .args(["-c", &format!("cd /proc/{proxy}/root; find . -type f | sort")])
        .output();
    assert_eq!(files.unwrap().stdout, b"./etc/hosts\n./etc/nsswitch.conf\n./etc/resolv.conf\n");
    assert_eq!(fs::read_to_string(format!("/proc/{proxy}/environ")).unwrap().matches("HOME").count(), 0);
    child.finish();
}

fn roots_sandboxes_never_share_a_user(case: &Case) {
    let both = [(); 2].map(|()| case.start("", "echo ready; read line"));
    let [first, second] = both.each_ref().map(|child| host_uid(children(children(child.id())[0])[0]));
    assert_ne!(first, second);
    drop(both.map(Finish::finish));
}

/// `strace` makes the named calls succeed without doing anything, which removes a layer.
fn landlock_holds_without_the_read_only_mount(case: &Case) {
    case.host("mkdir -m 777 ../data").succeeds();
    let attempt = |skipped: &str| {
        let script = format!(
            r#"mount --bind ../data /mnt; exec strace -fqq -o /dev/null -e inject={skipped}:retval=0 "$@""#
        );
        let wrapper = ["unshare", "--mount", "sh", "-ec", &script, "sh"];
        case.wrapped(&wrapper, "--workspace-mode none --read /mnt", &["touch", "/mnt/new"]).finish()
    };
    attempt("landlock_restrict_self").fails().says("Read-only file system");
    attempt("mount_setattr").fails().says("Permission denied");
    assert!(!case.has("../data/new"));
    attempt("mount_setattr,landlock_restrict_self").succeeds();
    assert!(case.has("../data/new"));
}

/// Runs a command on a host that `arrange` has changed, in a mount namespace of its own.
fn arranged(case: &Case, arrange: &str) -> crate::support::Ran {
    let script = format!(r#"{arrange}; exec "$@""#);
    case.wrapped(&["unshare", "--mount", "sh", "-ec", &script, "sh"], "", &["touch", "ran"]).finish()
}

fn a_masked_proc_is_refused(case: &Case) {
    arranged(case, "mount --bind /dev/null /proc/uptime").exits(125).says("systempaths=unconfined");
    assert!(!case.has("ran"));
    arranged(case, "true").succeeds();
}

fn a_read_only_proc_is_refused(case: &Case) {
    arranged(case, "mount -o remount,bind,ro /proc").exits(125);
    assert!(!case.has("ran"));
}

fn a_host_without_user_namespaces_is_refused(case: &Case) {
    case.host("unshare -Ur sh -ec 'echo 0 > /proc/sys/user/max_user_namespaces; $RUN touch ran'")
        .exits(125)
        .says("user.max_user_namespaces");
    assert!(!case.has("ran"));
}

fn root_in_a_user_namespace_is_an_ordinary_user(case: &Case) {
    case.host("unshare -Ur $RUN sh -c 'id -u; touch made'; stat -c %u made")
        .prints(&format!("1000\n{}", case.uid));
}

fn root_that_cannot_become_another_user_is_refused(case: &Case) {
    for crippled in ["unshare -Ur", "setpriv --bounding-set -setuid"] {
        case.host(&format!("{crippled} $RUN touch ran")).exits(125).says("as an ordinary user");
    }
    assert!(!case.has("ran"));
}
