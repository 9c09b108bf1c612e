//! A microVM's shares stay in step with the host's, and outlast whatever is killed.

use std::io::{BufRead, BufReader, Write};
use std::process::Child;

use rustix::process::Signal;

use crate::layers::{assert_jailed, jails};
use crate::support::{Case, Finish, children, eventually, kill};

crate::cases![
    changes_cross_both_ways_while_it_runs[Microvm, Shell],
    a_hosts_edit_raises_an_event[Microvm],
    files_arrive_as_they_are[Microvm, Shell],
    an_edit_on_both_sides_keeps_both[Microvm, Shell],
    what_was_synced_survives_any_kill[Microvm, Shell],
    what_was_synced_survives_a_panic[Microvm, Shell],
    what_is_written_through_a_memory_map_arrives[Microvm],
    git_sees_an_edit_of_the_second_in_which_it_committed[Microvm],
    a_shared_file_that_the_host_has_replaced_is_a_conflict[Microvm, Shell],
    a_second_start_copies_only_what_has_changed[Microvm, Shell],
    a_command_sees_all_that_came_before_it[Microvm, Shell],
    a_secret_that_is_replaced_stays_on_the_host[Microvm],
    a_read_only_workspace_follows_the_host[Microvm, Shell],
    the_gate_is_jailed[Microvm, Shell, Privilege],
];

/// The process that reads the guest's stream.
fn gate(supervisor: &Child) -> u32 {
    children(children(supervisor.id())[1])[1]
}

/// Gives the script a line, and returns its next.
fn step(child: &mut Child) -> String {
    let mut line = String::new();
    child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    line.trim_end().into()
}

#[track_caller]
fn await_content(case: &Case, path: &str, content: &str) {
    eventually(path, || {
        std::fs::read_to_string(case.workspace.join(path)).ok().filter(|found| found == content)
    });
}

fn changes_cross_both_ways_while_it_runs(case: &Case) {
    case.write("old", "");
    let script = "echo ready; mkdir d; echo guest > d/out; until grep -s host d/e/in; do sleep 0.05; done
        while test -e old; do sleep 0.05; done; rm d/out; cat";
    let mut child = case.start("", script);
    await_content(case, "d/out", "guest\n");
    case.host("mkdir d/e; echo host > d/e/in; rm old").succeeds();
    eventually("the removal", || (!case.has("d/out")).then_some(()));
    assert!(child.try_wait().unwrap().is_none());
    child.finish().prints("host");
}

fn a_hosts_edit_raises_an_event(case: &Case) {
    case.host("echo old | tee edited saved > removed").succeeds();
    let script = "import ctypes, os
libc = ctypes.CDLL(None); events = libc.inotify_init(); libc.inotify_add_watch(events, b'.', 0x3c8)
print('ready', flush=True); seen = b''
while not all(name in seen for name in [b'edited', b'saved', b'removed']): seen += os.read(events, 4096)
print(open('edited').read(), open('saved').read(), os.path.exists('removed'))";
    let child = Case::await_line(&mut case.sandbox("", &["python3", "-c", script]));
    case.host("printf new >> edited; printf new > ../draft; mv ../draft saved; rm removed").succeeds();
    child.finish().prints("old\nnew new False");
}

fn files_arrive_as_they_are(case: &Case) {
    let content = "mkdir -p a/b gone/deep same; seq 9 > a/b/f; echo 1 > gone/deep/f; echo 2 > edit; echo 3 > same/f; echo 4 > mode
        ln edit twin; truncate -s 1G hole";
    let edits = r#"mv a z; rm -r gone; echo more >> edit; chmod 700 mode; ln -s z link; mkdir -m 711 dark
        seq 200000 > dark/big; printf '\0\377' > "$(printf 'odd \377')"; ln dark/big hard; echo end >> hole
        truncate -s 64M sparse; touch -d '2020-01-02 03:04:05' sparse"#;
    case.host(&format!("{content}; cp -a . ../direct; cd ../direct; {edits}")).succeeds();
    let (untouched, modified) = (case.host("stat -c %i:%z same/f").out, case.host("stat -c %y same/f").out);
    case.sh(
        "",
        &format!("{edits}; cp /bin/busybox setuid; chmod 4755 setuid; mkfifo pipe; stat -c %y same/f"),
    )
    .prints(modified.trim_end());
    case.host("stat -c %a setuid; rm setuid").prints("755");
    let listing = r"(find . -printf '%p %y %m %u %l\n' -type f -printf '%p %n %s\n' -size -9M -exec cksum {} \;) | sort
        tail -c 4 hole; date -r sparse";
    assert_eq!(case.host(listing).out, case.host(&format!("cd ../direct; {listing}")).out);
    case.host("du -sm hole sparse | cut -f1 | awk '$1 > 1'").prints("");
    assert_eq!(case.host("stat -c %i:%z same/f").out, untouched);
}

fn an_edit_on_both_sides_keeps_both(case: &Case) {
    case.write("both", "old");
    let script =
        "echo ready; read line; echo guest | tee both other; until grep -q host both; do sleep 0.05; done";
    let mut child = case.start("", script);
    kill(gate(&child), Signal::STOP);
    case.write("both", "host");
    assert_eq!(step(&mut child), "guest");
    kill(gate(&child), Signal::CONT);
    let ran = child.finish().exits(122).says("held back both: it changed on the host too");
    let kept = ran.err.lines().find_map(|line| line.split_once(" are in ")).unwrap().1;
    case.host(&format!("cat both other {kept}$PWD/both")).prints("hostguest\nguest");
}

/// A guest that has synced a file, of which the host has nothing. It runs `then` at its next line of input.
fn ahead_of_the_host(case: &Case, flags: &str, name: &str, then: &str) -> Child {
    let script = format!("echo ready; read line; seq 9999 > {name}; sync; echo synced; read line; {then}");
    let mut child = case.start(flags, &script);
    kill(gate(&child), Signal::STOP);
    assert_eq!(step(&mut child), "synced");
    assert!(!case.has(name));
    child
}

fn what_was_synced_survives_any_kill(case: &Case) {
    for name in ["vmm", "gate", "shim", "supervisor"] {
        let mut child = ahead_of_the_host(case, "", name, "");
        let (_input, gate, jails) = (child.stdin.take(), gate(&child), jails(child.id()));
        let victims = [("vmm", jails[0]), ("gate", gate), ("shim", jails[2]), ("supervisor", child.id())];
        kill(victims.iter().find(|(its, _)| *its == name).unwrap().1, Signal::KILL);
        let _ = rustix::process::Pid::from_raw(gate.cast_signed())
            .map(|gate| rustix::process::kill_process(gate, Signal::CONT));
        if name == "supervisor" {
            child.finish().exits(-9);
            case.assert_nothing_left();
            // The next sandbox there, of whatever tier, starts with it.
            case.host("$CD run tail -n 1 supervisor").prints("9999");
        } else {
            child.finish().exits(122);
        }
        case.host(&format!("seq 9999 | cmp - {name}; find ~/.local/state/cofferdam/mirrors -name disk"))
            .prints("");
    }
}

fn what_was_synced_survives_a_panic(case: &Case) {
    let mut child = ahead_of_the_host(case, "--nested", "made", "echo c > /proc/sysrq-trigger");
    let (gate, vmm) = (gate(&child), jails(child.id())[0]);
    child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    eventually("the machine to end", || (!std::fs::exists(format!("/proc/{vmm}")).unwrap()).then_some(()));
    kill(gate, Signal::CONT);
    child.finish().exits(122);
    case.host("seq 9999 | cmp - made").succeeds();
}

fn what_is_written_through_a_memory_map_arrives(case: &Case) {
    case.write("mapped", "....");
    let script = "import mmap, os, sys
file = os.open('mapped', os.O_RDWR); view = mmap.mmap(file, 4); view[:2] = b'ab'; os.utime(file)
print(flush=True); sys.stdin.read(); view[2:] = b'cd'";
    let child = Case::await_line(&mut case.sandbox("", &["python3", "-c", script]));
    await_content(case, "mapped", "ab..");
    child.finish().succeeds();
    assert_eq!(case.read("mapped"), "abcd");
}

fn git_sees_an_edit_of_the_second_in_which_it_committed(case: &Case) {
    case.host("git init -q; echo 0 | tee edited > other; git add .").succeeds();
    let script = "now=$(date +%s); edit() { echo $1 > edited; touch -d @$now edited; }
        edit 1; git commit -qam one; edit 2; touch -d @$now .git/index";
    case.sh("", script).succeeds();
    case.host("sleep 1; touch other; git status -s").prints(" M edited");
    case.sh("", "git status -s").prints(" M edited");
}

fn a_shared_file_that_the_host_has_replaced_is_a_conflict(case: &Case) {
    case.write("../single", "old");
    let child = case.start("--write ../single", "echo ready; cat; echo guest > ../single");
    case.host("echo host > ../draft; mv ../draft ../single").succeeds();
    let ran = child.finish().exits(122);
    let kept = ran.err.lines().find_map(|line| line.split_once(" are in ")).unwrap().1;
    case.host(&format!("cd ..; cat single {kept}$PWD/single")).prints("host\nguest");
}

fn a_second_start_copies_only_what_has_changed(case: &Case) {
    case.host("echo old | tee same edited > removed; sleep 0.1").succeeds();
    // A new copy would have another change time.
    let identity = "stat -c %i:%z same made";
    let first = case.sh("", &format!("touch made; {identity}")).succeeds().out;
    case.host("echo new | tee edited > added; rm removed").succeeds();
    case.sh("", &format!("{identity}; ls; cat edited"))
        .prints(&format!("{first}added\nedited\nmade\nsame\nnew"));
    case.sh("--hide edited", "cat edited added").prints("new");
}

fn a_command_sees_all_that_came_before_it(case: &Case) {
    case.create("");
    case.host("for turn in 1 2 3 4 5; do echo $turn > in; $CD exec box cp in out; cat out; done")
        .prints("1\n2\n3\n4\n5");
}

fn a_secret_that_is_replaced_stays_on_the_host(case: &Case) {
    case.host("git init -q; git remote add origin https://u:hush1@example.com/r; echo hush2 > .env")
        .succeeds();
    let script = "echo ready; until git remote | grep plain; do sleep 0.05; done; touch seen
        until test -e control; do sleep 0.05; done; grep -rl hush .";
    let child = case.start("--hide .env", script);
    case.host("git remote add plain https://example.com/r").succeeds();
    await_content(case, "seen", "");
    case.host(
        "echo hush3 > ../new; mv ../new .env; git remote add other https://u:hush4@example.com/r
        sleep 1; echo hush5 > ../new; mv ../new control",
    )
    .succeeds();
    child.finish().prints("plain\n./control");
}

fn a_read_only_workspace_follows_the_host(case: &Case) {
    case.host("git init -q").succeeds();
    let script =
        "echo ready; until grep -s host in; do sleep 0.05; done; ! grep hush .git/config && ! touch out";
    let child = case.start("--workspace-mode read-only", script);
    case.host("git remote add origin https://u:hush@example.com/r; sleep 0.5; echo host > in").succeeds();
    child.finish().prints("host");
    assert!(!case.has("out"));
}

fn the_gate_is_jailed(case: &Case) {
    let child = case.start("", "echo ready; cat");
    let (gate, field) = (gate(&child), crate::support::status_field);
    assert_eq!([field(gate, "NoNewPrivs").unwrap(), field(gate, "Seccomp").unwrap()], ["1", "2"]);
    let namespace = |pid: u32, name: &str| std::fs::read_link(format!("/proc/{pid}/ns/{name}")).unwrap();
    assert!(["mnt", "user"].iter().all(|name| namespace(gate, name) != namespace(child.id(), name)));
    assert_jailed(case, jails(child.id())[1], &[], true);
    let within = |path: &str| std::fs::exists(format!("/proc/{gate}/root{path}")).unwrap();
    assert!(!within(case.top.to_str().unwrap()) && !within("/usr") && !within("/etc"));
    child.finish().succeeds();
}
