//! Nothing is left after any exit, and a launch that fails runs nothing.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::Signal;

use crate::support::{Case, Engine, Finish, children, eventually, kill};

crate::cases![
    descendants_end_with_the_command[Shell],
    a_descriptor_in_flight_cannot_hold_the_exit,
    an_early_kill_leaves_nothing,
    cgroups_go_on_every_exit[Cgroups, Live],
    a_killed_helper_is_a_failure_and_ends_the_sandbox[HostKernel],
    each_failed_step_stops_the_launch[Container],
];

fn descendants_end_with_the_command(case: &Case) {
    let top = case.top.display();
    case.sh("", &format!("sh -c 'sleep 300; : {top}' & setsid sh -c 'sleep 300; : {top}' & echo ok"))
        .prints("ok");
    assert_eq!(case.processes(), [0u32; 0]);
}

fn a_descriptor_in_flight_cannot_hold_the_exit(case: &Case) {
    let script = "import socket as s; a, b = s.socketpair(); s.send_fds(a, [b'x'], [1, 2, a.fileno(), b.fileno()]); print('ok')";
    case.python("", script).prints("ok");
}

fn an_early_kill_leaves_nothing(case: &Case) {
    let script = format!("sleep 300; : {}", case.top.display());
    // Every 250 microseconds of the first 30 milliseconds, which spans a container's launch. A guest's is longer.
    let (steps, stride) = if case.tier.engine == Engine::Container { (120, 250) } else { (25, 12_000) };
    for step in 0..steps {
        let mut child = case.sandbox("", &["sh", "-c", &script]).spawn().unwrap();
        std::thread::sleep(Duration::from_micros(stride * step));
        child.kill().unwrap();
        child.finish().exits(-9);
    }
    case.assert_nothing_left();
}

/// The directories of the cgroups that were made for the jail of `keeper`.
fn cgroups(keeper: u32) -> Vec<PathBuf> {
    let memberships = std::fs::read_to_string(format!("/proc/{}/cgroup", children(keeper)[0])).unwrap();
    let directories =
        memberships.lines().filter(|line| line.ends_with(&format!("/cofferdam-{keeper}"))).map(|line| {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            Path::new("/sys/fs/cgroup").join(controllers).join(&path[1..])
        });
    directories.collect()
}

fn cgroups_go_on_every_exit(case: &Case) {
    for victim in ["nobody", "supervisor", "keeper"] {
        let child = case.start("--cpus 1", "echo ready; read line");
        let keeper = children(child.id())[0];
        let directories = cgroups(keeper);
        assert!(!directories.is_empty() && directories.iter().all(|directory| directory.exists()));
        match victim {
            "supervisor" => kill(child.id(), Signal::KILL),
            "keeper" => kill(keeper, Signal::KILL),
            _ => {}
        }
        child.finish();
        eventually("the cgroups to go", || {
            // Only a keeper removes cgroups, so those of a killed one wait for the next.
            if victim == "keeper" {
                case.sh("--cpus 1", "true").succeeds();
            }
            directories.iter().all(|directory| !directory.exists()).then_some(())
        });
    }
}

fn a_killed_helper_is_a_failure_and_ends_the_sandbox(case: &Case) {
    for (jail, inner, message) in
        [(0, false, "keeper"), (0, true, "init"), (1, false, "proxy"), (1, true, "proxy")]
    {
        let script =
            format!("curl -s http://a.test > /dev/null; echo ready; sleep 300; : {}", case.top.display());
        let child = case.start("", &script);
        let keeper = children(child.id())[jail];
        kill(if inner { children(keeper)[0] } else { keeper }, Signal::KILL);
        child.finish().exits(122).says(message);
        assert_eq!(case.records("sandbox.exit")[0]["reason"], "failed");
        case.assert_nothing_left();
    }
}

/// `strace` makes one kind of system call fail, from its first use on, then from its second, and so on.
fn each_failed_step_stops_the_launch(case: &Case) {
    let calls = "socketpair close_range unshare setresgid setresuid setsid sethostname mount open_tree mount_setattr \
        fsopen fsconfig fsmount move_mount mkdirat mknodat symlinkat fchdir pivot_root umount2 prctl capset \
        landlock_create_ruleset landlock_add_rule landlock_restrict_self seccomp bind listen signalfd4";
    case.host("git init -q; touch .env").succeeds();
    for call in calls.split_whitespace() {
        for count in 1.. {
            let (only, inject) = (format!("trace={call}"), format!("inject={call}:error=EIO:when={count}+"));
            let ran = case.host(&format!(
                "XDG_RUNTIME_DIR=~ strace -fqq -o ../trace -e {only} -e {inject} $RUN --hide .env touch ran"
            ));
            if !case.read("../trace").contains("(INJECTED)") {
                assert!(count > 1, "{call} is never called");
                ran.succeeds();
                case.host("rm ran").succeeds();
                break;
            }
            // The gate makes some of these for the command, and its failure ends the sandbox.
            let has_stopped =
                ran.status == 125 && !case.has("ran") || ran.status == 122 && ran.err.contains("the gate");
            assert!(has_stopped && ran.err.contains("cannot"), "{call} {count}: {ran:#?}");
            case.host("rm -f ran").succeeds();
            assert_eq!(case.processes(), [0u32; 0]);
        }
    }
}
