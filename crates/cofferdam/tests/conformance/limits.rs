//! Limits. Every load here has a cap of its own, far below what the machine has.

use std::io::Write;

use crate::support::{Case, Engine, Finish, Mock, unused_address};

crate::cases![
    memory [Cgroups],
    memory_in_private_files_counts[Cgroups, Live],
    only_a_process_that_thrashes_is_killed[Cgroups, Microvm],
    processes [Cgroups],
    cpu[Cgroups, Live],
    private_disk,
    one_large_file,
    a_file_may_be_longer_than_the_disk_limit,
    files_with_no_directory_count_too[Live],
    terabytes_of_holes_hold_nothing_up[Container],
    without_cgroups_a_full_directory_can_be_emptied[Container, UserCaller],
    many_files_in_the_workspace[Live],
    time[Shell],
    time_runs_out_while_the_supervisor_is_stopped[Live],
    a_timeout_closes_egress_and_sends_sigterm[Shell],
    a_timeout_can_be_put_off[Shell],
    without_cgroups_a_cpu_limit_stops_the_launch[UserCaller, Live],
    without_cgroups_memory_that_is_used_counts[UserCaller, Live],
    without_cgroups_memory_that_is_reserved_or_shared_does_not[Container, UserCaller],
    without_cgroups_memory_counts_after_a_long_sleep[Container, UserCaller],
    without_cgroups_the_limit_on_processes_is_named[Container, UserCaller],
    without_cgroups_a_pause_holds_while_it_is_watched[Container, UserCaller],
    alone_in_a_delegated_cgroup[Systemd, Container],
    a_hit_after_a_rest_is_logged_while_the_sandbox_runs[Container],
    a_hit_is_told_to_the_command_that_made_it[Container],
    a_sandbox_that_was_killed_for_its_disk_can_start_and_clear_it[Container],
];

fn limits_hit(case: &Case) -> Vec<String> {
    case.records("limit.hit").iter().map(|record| record["limit"].as_str().unwrap().into()).collect()
}

/// In small steps, so that the kernel has the program's own code to evict and reread.
const ALLOCATE: &str = "data = [b'x' * (100 << 10) for _ in range(1600)]";

fn memory(case: &Case) {
    case.python("--memory 96M", ALLOCATE).exits(137).says("the memory limit is 96MiB");
    assert_eq!(limits_hit(case), ["memory"]);
    case.python("--memory 400M", ALLOCATE).succeeds().never_says("memory");
}

/// The checks of an idle sandbox are further apart, and nothing tells the host that this one has woken.
fn a_hit_after_a_rest_is_logged_while_the_sandbox_runs(case: &Case) {
    let fill = "import os, time\nfor _ in range(40):\n try:\n  if not os.fork(): break\n except OSError: break\ntime.sleep(600)";
    let run = case.start("--name box --pids 10", &format!("echo ready; sleep 3; exec python3 -c '{fill}'"));
    crate::support::eventually("the hit", || (limits_hit(case) == ["pids"]).then_some(()));
    case.order("stop box").succeeds();
    run.finish();
}

fn a_hit_is_told_to_the_command_that_made_it(case: &Case) {
    case.create("--disk 10M");
    case.exec("box", "true").succeeds().never_says("limit");
    case.exec("box", "head -c 30000000 /dev/zero > /tmp/file").fails().says("the disk limit is 10MiB");
}

fn a_sandbox_that_was_killed_for_its_disk_can_start_and_clear_it(case: &Case) {
    case.create("--disk 10M --workspace-mode review");
    let fill = |name| format!("echo work > kept; fallocate -l 9M {name}1; fallocate -l 9M {name}2; sleep 60");
    case.exec("box", &fill("a")).exits(137);
    case.order("start box").succeeds();
    case.exec("box", "sleep 1; cat kept").prints("work");
    case.exec("box", &fill("b")).exits(137);
    case.host("$CD start box; $CD exec box -- sh -c 'rm a? b?'; $CD apply box >&2; ls").prints("kept");
}

fn memory_in_private_files_counts(case: &Case) {
    let script = "head -c 150000000 /dev/zero > /tmp/file";
    let ran = case.sh("--memory 96M", script).says("the memory limit is 96MiB");
    assert!(matches!(ran.status, 1 | 137), "{ran:?}");
    case.sh("--memory 400M", script).succeeds();
}

fn only_a_process_that_thrashes_is_killed(case: &Case) {
    // The parent pages through a file that is larger than the limit, and then outlives its child.
    let script = format!(
        "import mmap, os, random, time
file = open('/tmp/large', 'w+b'); file.truncate(128 << 20)
pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); pages[::4096]
end = time.time() + 6
while time.time() < end: random.choice(pages)
if not os.fork(): {ALLOCATE}; os._exit(0)
killed_by = os.wait()[1]; time.sleep(4); print(killed_by)"
    );
    case.python("--memory 96M", &script).prints("9");
}

fn processes(case: &Case) {
    let script = "import os, time\nfor made in range(40):\n try:\n  if not os.fork(): time.sleep(60); os._exit(0)\n except OSError: break\nprint(made)";
    let ran = case.python("--pids 10", script).prints("9");
    // gVisor does not say when it refuses a process.
    if !case.tier.is_gvisor() {
        ran.says("the pids limit is 10");
        assert_eq!(limits_hit(case), ["pids"]);
    }
    case.python("--pids 100", script).prints("39").never_says("pids");
}

fn cpu(case: &Case) {
    // A quota bounds CPU time from above, so a busy machine cannot fail this.
    let script = "import time as t\nwall, cpu = t.time(), t.process_time()\nwhile t.time() < wall + 1.5: pass\nprint((t.process_time() - cpu) / (t.time() - wall) < 0.35)";
    let ran = case.python("--cpus 0.2", script).says("the cpus limit is 0.2");
    // A guest's own count of CPU time includes the time that it was held back.
    if case.tier.engine == Engine::Container {
        ran.prints("True");
    }
    assert_eq!(limits_hit(case), ["cpus"]);
    case.python("", script).succeeds().never_says("cpus");
}

fn private_disk(case: &Case) {
    let script = "for d in /tmp /var/tmp ~; do head -c 12000000 /dev/zero > $d/file; done";
    case.sh("--disk 32M", script).fails().says("No space left").says("the disk limit is 32MiB");
    assert_eq!(limits_hit(case), ["disk"]);
    case.sh("--disk 64M", script).succeeds().never_says("disk");
}

fn one_large_file(case: &Case) {
    let script = "head -c 40000000 /dev/zero > file";
    assert_ne!(
        case.sh("--disk 32M", &format!("{script}; sleep 60")).says("the disk limit is 32MiB").status,
        0
    );
    case.sh("--disk 64M", &format!("{script}; sleep 1")).succeeds();
}

/// .NET makes such a file in memory, and databases make them on the disk.
fn a_file_may_be_longer_than_the_disk_limit(case: &Case) {
    let script = "import os
os.ftruncate(os.memfd_create('code'), 2 << 40); file = os.open('sparse', os.O_RDWR | os.O_CREAT); os.truncate('sparse', 1 << 30)
try: os.posix_fallocate(file, 0, 100 << 20)
except OSError: print('not reserved')
os.remove('sparse')";
    case.python("--disk 32M", script).prints("not reserved");
    case.python("--disk 256M", script).prints("");
}

fn terabytes_of_holes_hold_nothing_up(case: &Case) {
    case.sh("", "truncate -s 4T .envrc big").succeeds();
    case.sh("", "mv big moved; echo > small").succeeds();
    case.host(
        "$CD diff; $CD diff --held; $CD undo || true; test ! -e small -a -e moved; rm moved; $CD discard .",
    )
    .succeeds();
    case.sh("--name box --workspace-mode review", "truncate -s 4T big; echo > small").succeeds();
    case.host(
        "$CD diff box big; $CD apply box big || true; $CD diff box; $CD apply box || true; test -e small -a ! -e big",
    )
    .succeeds();
}

fn without_cgroups_a_full_directory_can_be_emptied(case: &Case) {
    case.host("XDG_RUNTIME_DIR=~ $CREATE --name box --memory 64M").succeeds();
    case.exec("box", "head -c 100000000 /dev/zero > /tmp/file").fails();
    case.exec("box", "sleep 0.5; rm /tmp/file").succeeds();
}

fn files_with_no_directory_count_too(case: &Case) {
    let write = "head -c 60000000 /dev/zero";
    case.write("../single", "");
    for (flags, script) in [
        ("", format!("exec 3> file; rm file; {write} >&3")),
        ("--write ../single", format!("{write} > ../single")),
    ] {
        case.sh(&format!("--disk 32M {flags}"), &format!("{script}; sleep 60"))
            .exits(137)
            .says("the disk limit is 32MiB");
        case.sh(&format!("--disk 128M {flags}"), &format!("{script}; sleep 1")).succeeds();
    }
}

fn many_files_in_the_workspace(case: &Case) {
    let script = "for n in 1 2 3 4 5 6 7 8 9; do head -c 12000000 /dev/zero > file$n; done";
    case.sh("--disk 256M", &format!("{script}; sleep 1; rm file*")).succeeds();
    case.sh("--disk 32M", &format!("{script}; sleep 60")).exits(137).says("the disk limit is 32MiB");
}

fn time(case: &Case) {
    // On gVisor the time includes the guest's start.
    let limit = if case.tier.is_gvisor() { "8s" } else { "500ms" };
    case.sh(&format!("--timeout {limit}"), "trap '' TERM; sleep 600 & sleep 600")
        .exits(124)
        .says(&format!("the timeout limit is {limit}"));
    assert_eq!(limits_hit(case), ["timeout"]);
    case.sh("--timeout 5m", "sleep 0.6").succeeds();
}

fn time_runs_out_while_the_supervisor_is_stopped(case: &Case) {
    use rustix::process::Signal;

    use crate::support::{eventually, kill};
    let mut child =
        case.start("--timeout 5s", &format!("echo ready; read line; sleep 600; : {}", case.top.display()));
    child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    kill(child.id(), Signal::STOP);
    eventually("the sandbox to end", || (case.processes() == [child.id()]).then_some(()));
    kill(child.id(), Signal::CONT);
    child.finish().exits(124);
}

fn a_timeout_closes_egress_and_sends_sigterm(case: &Case) {
    let mock = Mock::start(unused_address(), 80);
    let flags = format!("--allow a.test --resolve a.test={}", mock.address);
    let script = "get() { wget -qO- http://a.test/$1 2>&- || curl -fs http://a.test/$1; }
        trap 'get late || echo saved > work; exit 0' TERM; get early; sleep 600 & wait";
    let limit = if case.tier.engine == Engine::Container { "2s" } else { "10s" };
    case.sh(&format!("{flags} --timeout {limit}"), script).exits(124);
    assert_eq!((case.read("work").as_str(), mock.seen().len()), ("saved\n", 1));

    case.create("--workspace-mode none");
    let exec = "$CD exec --timeout 3s box sh -c 'trap \"echo > ~/saved\" TERM; sleep 600 & wait'";
    case.host(exec).exits(124);
    case.exec("box", "test -e ~/saved").succeeds();
}

fn a_timeout_can_be_put_off(case: &Case) {
    let seconds = if case.tier.engine == Engine::Container { 3 } else { 12 };
    case.create(&format!("--workspace-mode none --timeout {seconds}s"));
    let before = case.inspect("box")["expires"].take();
    case.order("extend box --by 1h").succeeds();
    // That is past the grace too.
    case.exec("box", &format!("sleep {}; echo alive", seconds + 7)).prints("alive");
    assert!(case.inspect("box")["expires"].as_str() > before.as_str());
    assert_eq!(case.records("sandbox.extend").len(), 1);
}

/// With no user manager to ask, an ordinary user has no cgroup.
fn without_cgroups(case: &Case, flags: &str, script: &str) -> crate::support::Ran {
    case.sandbox(flags, &["bash", "-c", script]).env("XDG_RUNTIME_DIR", &case.home).finish()
}

fn python_without_cgroups(case: &Case, flags: &str, script: &str) -> crate::support::Ran {
    case.sandbox(flags, &["python3", "-c", script]).env("XDG_RUNTIME_DIR", &case.home).finish()
}

fn without_cgroups_a_cpu_limit_stops_the_launch(case: &Case) {
    without_cgroups(case, "--cpus 1", "touch ran").exits(125).says("needs a cgroup");
    assert!(!case.has("ran"));
    without_cgroups(case, "--memory 32G", "true").succeeds().says("no cgroup is available");
    // A user manager that does not answer is the same as none.
    case.write("../home/systemd/private", "");
    assert_eq!(without_cgroups(case, "", "true").succeeds().err, "");
}

fn without_cgroups_memory_that_is_used_counts(case: &Case) {
    let fill = "data = b'x' * ((60 + size) << 20)";
    let mut ways = vec![
        format!("size = 100; {fill}"),
        format!(
            "for size in 1, 2, 3:\n if not os.fork(): {fill}; time.sleep(3); os._exit(0)\nassert not any(os.wait()[1] for _ in range(3))"
        ),
    ];
    if !case.tier.is_gvisor() {
        ways.push(
            "file = os.memfd_create('m'); [os.write(file, b'x' * (1 << 20)) for _ in range(160)]".into(),
        );
        ways.push(format!("size = 0; {fill}; open('/tmp/file', 'wb').write(data)"));
    }
    for way in ways {
        let script = format!("import os, time\n{way}\ntime.sleep(2)");
        assert_ne!(
            python_without_cgroups(case, "--memory 96M", &script).says("the memory limit is 96MiB").status,
            0
        );
        assert_eq!(limits_hit(case), ["memory"]);
        python_without_cgroups(case, "--memory 400M", &script).succeeds().never_says("memory ran out");
    }
}

fn without_cgroups_memory_that_is_reserved_or_shared_does_not(case: &Case) {
    let script = "import mmap, os, subprocess, threading, time
reserved = mmap.mmap(-1, 1 << 40, flags=mmap.MAP_PRIVATE | 0x4000); data = b'x' * (120 << 20)
for _ in range(4):
    if not os.fork(): time.sleep(2); os._exit(0)
for _ in range(200): subprocess.run('true')
for _ in range(2000): threading.Thread(target=time.sleep, args=[1]).start()
assert not any(os.wait()[1] for _ in range(4))";
    python_without_cgroups(case, "--memory 230M", script).succeeds().never_says("memory ran out");
    assert_eq!(case.records("sandbox.start")[0]["layers"]["memory"], "polling");
}

/// A count is skipped while no process has run. Here a new one grows, and its parent runs only to start it.
fn without_cgroups_memory_counts_after_a_long_sleep(case: &Case) {
    let script = format!(
        "import os, time\ntime.sleep(3)\nif not os.fork(): {ALLOCATE}; time.sleep(3); os._exit(0)\nprint(os.wait()[1])"
    );
    let run =
        |flags| case.sandbox(flags, &["python3", "-c", &script]).env("XDG_RUNTIME_DIR", &case.home).finish();
    run("--memory 96M").prints("9").says("the memory limit is 96MiB");
    run("--memory 400M").prints("0");
}

fn without_cgroups_the_limit_on_processes_is_named(case: &Case) {
    let script = "import threading, time\nfor made in range(1, 40): threading.Thread(target=time.sleep, args=[9], daemon=True).start(); print(made)";
    assert!(
        python_without_cgroups(case, "--pids 10", script)
            .fails()
            .says("the pids limit is 10")
            .out
            .ends_with("\n9\n")
    );
    python_without_cgroups(case, "--pids 100", script).succeeds().never_says("pids limit");
}

fn without_cgroups_a_pause_holds_while_it_is_watched(case: &Case) {
    // It has the kernel send it SIGCONT once, three seconds from now, and counts while it runs.
    let program = "import ctypes, itertools, struct, time
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
assert libc.timer_create(1, struct.pack('qii48x', 0, 18, 0), ctypes.byref(timer)) == 0
assert libc.timer_settime(timer, 0, struct.pack('4q', 0, 0, 3, 0), None) == 0
for count in itertools.count(): open('counts', 'a').write('x'); time.sleep(0.02)";
    case.write("count.py", program);
    case.host("XDG_RUNTIME_DIR=~ $CREATE --name box; $CD exec -d box python3 count.py").succeeds();
    crate::support::eventually("the count", || case.has("counts").then_some(()));
    // Each pause in the polling would be a chance to notice, so there is none.
    let script =
        "$CD pause box; for n in 1 2 3; do (until [ -e done ]; do $CD inspect box > /dev/null; done) & done
        sleep 4; wc -c < counts; sleep 1; wc -c < counts; touch done; wait";
    let counts = case.host(script).succeeds().out;
    assert_eq!(counts.lines().next(), counts.lines().last());
    assert_eq!(case.inspect("box")["state"], "stopped");
    assert!(case.order("log show box").out.contains("one of its processes ran"));
}

fn alone_in_a_delegated_cgroup(case: &Case) {
    let manager = if case.uid == 0 { "" } else { "--user" };
    let scope = format!(
        "XDG_RUNTIME_DIR=/run/user/{} systemd-run {manager} --scope --quiet -p Delegate=yes",
        case.uid
    );
    let script =
        format!("{scope} -p MemoryMax=96M -p OOMPolicy=continue $RUN --memory 1G python3 -c \"{ALLOCATE}\"");
    // The sandbox stays beneath its caller's cgroup, so the outer limit is the one that it meets.
    case.host(&script).exits(137);
    case.host(&script.replace("96M", "400M")).succeeds();
    assert_eq!(case.records("sandbox.start")[0]["layers"]["memory"], "cgroup-v2");
}
