//! SIGKILL of each of Cofferdam's processes, at many moments.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::snapshots::{COUNTER, add};
use crate::support::{Case, Finish, children, eventually, kill};

crate::cases![
    changes_outlast_the_death_of_any_process[Shell],
    a_killed_snapshot_is_whole_or_absent[Shell],
    a_killed_apply_loses_nothing[Container],
    a_killed_create_leaves_nothing[Container],
    ended_sandboxes_do_not_pile_up[Container],
];

fn warden(case: &Case) -> u32 {
    case.inspect("box")["pid"].as_u64().unwrap().try_into().unwrap()
}

/// Stopped first, so that none can clear up after another.
fn kill_all(pids: &[u32]) {
    for signal in [Signal::STOP, Signal::KILL] {
        for pid in pids.iter().filter_map(|pid| rustix::process::Pid::from_raw(pid.cast_signed())) {
            let _ = rustix::process::kill_process(pid, signal);
        }
    }
}

fn await_death(case: &Case) {
    eventually("every process to end", || case.processes().is_empty().then_some(()));
}

fn names(path: &std::path::Path) -> Vec<String> {
    let entries = std::fs::read_dir(path).into_iter().flatten();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

fn changes_outlast_the_death_of_any_process(case: &Case) {
    for victim in ["warden", "keeper", "first", "all"] {
        let folder = case.state().join("sandboxes").join(case.create("--workspace-mode review"));
        case.exec("box", &format!("echo {victim} > {victim}")).succeeds();
        let (warden, first) =
            (warden(case), case.inspect("box")["layers"]["pid"].as_u64().unwrap().try_into().unwrap());
        let victims = match victim {
            "warden" => vec![warden],
            "keeper" => {
                children(warden).into_iter().filter(|keeper| children(*keeper).contains(&first)).collect()
            }
            "first" => vec![first],
            // As a reboot would leave things.
            _ => case.processes(),
        };
        kill_all(&victims);
        await_death(case);
        assert!(
            case.inspect("box")["state"] == "stopped"
                && !folder.join("control").exists()
                && !case.has(victim)
        );
        case.order("apply box").prints("applied 1 change");
        case.host(&format!("cat {victim}; $CD ls -q; $CD diff box; $CD apply box"))
            .prints(&format!("{victim}\napplied 0 changes"));
        assert!(names(&folder).iter().all(|name| !name.contains("layer")));
    }
    let child = case.start("--workspace-mode review --name job", "echo run > run; sync; echo; sleep 300");
    kill(child.id(), Signal::KILL);
    child.finish();
    await_death(case);
    assert!(case.order("diff job").succeeds().out.contains("+run"));
}

fn a_killed_snapshot_is_whole_or_absent(case: &Case) {
    let has_memory = case.tier.is_gvisor() || case.tier.is_microvm();
    case.create("--workspace-mode none");
    case.cofferdam(&["exec", "-d", "box", "sh", "-c", COUNTER]).succeeds();
    case.exec("box", &format!("head -c 3000000 /dev/zero | tr '\\0' x > ~/data; {}", add(7))).prints("7");
    let start = Instant::now();
    case.order("snapshot create box base").succeeds();
    let (whole, points) = (start.elapsed(), if case.tier.is_microvm() { 4 } else { 10 });
    for point in 1..=points {
        let (warden, name) = (warden(case), format!("s{point}"));
        let child =
            case.command(&[], &case.binary).args(["snapshot", "create", "box", &name]).spawn().unwrap();
        std::thread::sleep(whole * point / (points - 1));
        kill(warden, Signal::KILL);
        let was_acknowledged = child.finish().status == 0;
        await_death(case);
        let is_listed = case.order("snapshot ls box").succeeds().out.contains(&format!("\n{name} "));
        assert!(is_listed || !was_acknowledged);
        assert!(
            names(&case.state().join("sandboxes/@box/snapshots")).iter().all(|name| !name.starts_with('.'))
        );
        case.order(&format!("rollback box {}", if is_listed { &name } else { "base" })).succeeds();
        case.exec("box", "wc -c < ~/data").prints("3000000");
        has_memory.then(|| case.exec("box", &add(0)).prints("7"));
    }
}

fn a_killed_apply_loses_nothing(case: &Case) {
    let edits = "for n in $(seq 40); do echo new $n > edit$n; rm gone$n; mv from$n to$n; mkdir dir$n; echo $n > dir$n/file; done";
    case.host("for n in $(seq 40); do echo old $n | tee edit$n gone$n > from$n; done; cp -a . ../direct; cp -a . ../old").succeeds();
    case.host(&format!("cd ../direct; {edits}")).succeeds();
    case.sh("--workspace-mode review --name job", edits).succeeds();
    case.order("diff job").succeeds();
    let (mut delay, mut half_way) = (Duration::ZERO, 0);
    while !case.order("ls -q").out.is_empty() {
        let child = case.command(&[], &case.binary).args(["apply", "job"]).spawn().unwrap();
        std::thread::sleep(delay);
        kill(child.id(), Signal::KILL);
        assert!([0, -9].contains(&child.finish().status));
        for number in 1..=40 {
            assert!(
                [format!("old {number}\n"), format!("new {number}\n")]
                    .contains(&case.read(&format!("edit{number}")))
            );
            assert!(case.has(&format!("from{number}")) || case.has(&format!("to{number}")));
        }
        half_way += usize::from(case.host("! diff -r . ../old && ! diff -r . ../direct").status == 0);
        delay = delay.mul_f32(1.05) + Duration::from_millis(1);
    }
    case.host("diff -r . ../direct").succeeds();
    assert!(half_way > 0, "no kill came half-way");
}

fn a_killed_create_leaves_nothing(case: &Case) {
    for milliseconds in 0..30 {
        let child = case
            .command(&[], &case.binary)
            .args(["create", "--name", "box", "--workspace-mode", "review"])
            .spawn()
            .unwrap();
        std::thread::sleep(Duration::from_millis(milliseconds));
        kill_all(&case.processes());
        child.finish();
        // One that the kills missed is a whole sandbox, or ends by itself.
        eventually("the sandbox to go", || {
            case.order("rm --force box");
            case.processes().is_empty().then_some(())
        });
        case.order("ls -q").prints("");
        assert_eq!(names(&case.state().join("sandboxes")), Vec::<String>::new());
    }
}

fn ended_sandboxes_do_not_pile_up(case: &Case) {
    case.sh("--name kept --workspace-mode review", "touch new").succeeds();
    case.host("for n in $(seq 35); do $RUN --name box$n --workspace-mode review true; done").succeeds();
    let parent = case.state().join("sandboxes");
    let left_after = |age: &str| {
        case.host(&format!("touch -d '-{age}' {}/[0-9a-f]*/spent; $RUN true", parent.display())).succeeds();
        names(&parent).iter().filter(|name| !name.starts_with('@')).count()
    };
    assert_eq!(left_after("1 minute"), 32 + 1);
    assert_eq!(left_after("2 hours"), 1);
    assert!(case.order("diff kept").succeeds().out.contains("b/new"));
}
