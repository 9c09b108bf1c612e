//! Long-lived sandboxes: `create`, `exec`, `cp`, `ls`, `inspect`, `pause` and `rm`.

use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;

use crate::support::{Case, Finish, Pty, eventually, kill};

crate::cases![
    commands_share_a_sandbox_and_run_at_once[Shell],
    a_command_has_a_terminal_and_gets_signals[Shell],
    files_are_copied_in_and_out[Shell],
    a_pause_holds_every_process[Shell],
    a_sandbox_ends_when_its_time_is_up[Container],
    every_command_is_watched[Shell],
    a_command_that_is_frozen_as_it_starts_goes_on[Container],
    names_and_misuse_are_explained[Container],
    the_control_socket_is_the_owners_alone[Container],
    the_library_example_runs[Container],
];

fn commands_share_a_sandbox_and_run_at_once(case: &Case) {
    let id = case.create("--env A=1");
    case.exec("box", "echo kept > /tmp/x; echo made > made; echo $A $COFFERDAM_SANDBOX")
        .prints(&format!("1 {id}"));
    case.host("$CD exec -it -e A=2 -w /tmp box sh -c 'echo $A; cat x; echo err >&2; exit 7' > out || echo $? >> out; cat out")
        .prints("2\nkept\n7")
        .says("err");
    case.order("exec box nonesuch").exits(127).says("not found in the sandbox");
    case.order("exec -w /nowhere box true").exits(125).says("working directory");
    case.order("exec --timeout 300ms box sleep 60").exits(124);
    case.host(
        "$CD exec box yes | head -n 1; $CD exec box sh -c '(sleep 0.5; seq 20000 && echo > /tmp/survived) &'",
    )
    .prints("y");
    case.exec("box", "until [ -e /tmp/survived ]; do sleep 0.1; done").succeeds();
    case.host("head -c 2000000 /dev/urandom > ../data; $CD exec box cat < ../data | cmp - ../data")
        .succeeds();
    // Each waits for all the others to have started.
    let meet = "for n in 1 2 3 4 5 6; do $CD exec box sh -c \"touch /tmp/at$n; until [ \\$(ls /tmp/at? | wc -l) = 6 ]; do sleep 0.1; done; echo $n\" & done | sort | xargs";
    case.host(meet).prints("1 2 3 4 5 6");

    let facts = case.inspect(&id[..6]);
    assert_eq!(
        (&facts["state"], &facts["layers"]["seccomp"], &facts["layers"]["no_new_privs"]),
        (&"running".into(), &true.into(), &true.into())
    );
    assert!(
        facts["usage"]["memory_bytes"].as_u64().unwrap() > 0 && facts["layers"]["host_uid"] != 0,
        "{facts}"
    );
    assert!(case.order("ls").succeeds().out.contains(&format!("{id}  box   running")));
    case.order("rm box").succeeds();
    assert_eq!((case.read("made"), case.order("ls -q").out), ("made\n".into(), String::new()));
    case.order("log verify box").succeeds();
    assert_eq!((case.records("exec.start").len(), case.records("exec.exit").len()), (15, 15));
}

fn a_command_has_a_terminal_and_gets_signals(case: &Case) {
    case.create("");
    let pty = Pty::open();
    let (modes, script) =
        (pty.modes(), "trap 'stty size' WINCH; trap 'exit 9' INT; stty size; while :; do sleep 0.1; done");
    let child = pty.spawn(case.command(Pty::SESSION, &case.binary).args(["exec", "box", "sh", "-c", script]));
    pty.expect("24 80");
    pty.resize(40, 100);
    pty.expect("40 100");
    pty.press("\x03");
    child.finish().exits(9);
    assert_eq!(pty.modes(), modes);

    let start =
        || Case::await_line(&mut case.exec_command("box", "echo $$ > /tmp/pid; echo; exec sleep 300"));
    let child = start();
    kill(child.id(), Signal::TERM);
    child.finish().exits(143);
    let child = start();
    case.exec("box", "kill -0 $(cat /tmp/pid)").succeeds();
    kill(child.id(), Signal::KILL);
    child.finish();
    case.exec("box", "while kill -0 $(cat /tmp/pid); do sleep 0.1; done").succeeds();
    let child = start();
    case.order("rm box").succeeds();
    child.finish().exits(122).says("the sandbox was stopped");
}

fn files_are_copied_in_and_out(case: &Case) {
    case.host(r"mkdir -p ../tree/d ../back; cd ../tree; head -c 300000 /dev/urandom > d/blob; echo x > $(printf '\377'); chmod 751 d/blob; ln -s d/blob link")
        .succeeds();
    case.host("ln -s .. up; ln -s ../outside leak; mkdir -p .git/hooks; ln -s .git/hooks out").succeeds();
    case.create("");
    case.host("$CD cp ../tree box:/tmp; $CD cp ../tree/. box:/tmp/same; $CD cp ../tree/d/blob box:~/blob")
        .succeeds();
    case.exec("box", "cd /tmp; mv ~/blob renamed; cmp tree/link renamed; stat -c %a same/d/blob; ln -s /etc/passwd tree/out; mkfifo tree/pipe").prints("751");
    case.host("$CD cp box:/tmp/tree ../back; diff -r --no-dereference ../tree ../back/tree")
        .succeeds()
        .says("left out tree/out")
        .says("left out tree/pipe");
    case.order("cp box:/tmp/none ../back").exits(125).says("No such file");
    case.order("cp ../tree box:/proc/x").exits(125);

    case.order("cp box:/tmp/renamed up/outside").exits(125).says("is a symbolic link in");
    case.order("cp box:/tmp/renamed leak").exits(125).says("is a symbolic link in");
    case.order("cp leak box:/tmp/stolen").exits(125).says("is a symbolic link in");
    case.order("cp box:/tmp/renamed out").exits(125).says("is a symbolic link in");
    // Inside, such a link leads only to the sandbox's own files.
    case.order("cp box:up/outside ../back").exits(125).says("No such file");
    case.order("cp ../tree/d/blob box:up/outside");
}

fn a_pause_holds_every_process(case: &Case) {
    case.create("");
    let mut child = Case::await_line(&mut case.exec_command("box", "echo; read line; echo got $line"));
    case.order("pause box").succeeds();
    std::io::Write::write_all(child.stdin.as_mut().unwrap(), b"it\n").unwrap();
    case.order("exec box true").exits(125).says("cofferdam resume box");
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert!(child.try_wait().unwrap().is_none() && case.inspect("box")["state"] == "paused");
    case.order("resume box").succeeds();
    child.finish().prints("got it");
    case.host("$CD exec box touch late; $CD pause box; $CD rm box").succeeds();
    assert!(case.has("late"));
    assert_eq!(
        (case.records("sandbox.pause").len(), &case.records("sandbox.exit")[0]["reason"]),
        (2, &"stopped".into())
    );
}

fn a_sandbox_ends_when_its_time_is_up(case: &Case) {
    case.create("--timeout 2s");
    case.order("exec box sleep 60").exits(124).says("time is up");
    case.order("exec box true").exits(125).says("it has stopped (timeout)");
    case.order("rm box").succeeds();
    case.host("$CREATE --timeout 1s | xargs $CD pause").succeeds();
    eventually("a paused sandbox to end", || case.order("ls -q").out.is_empty().then_some(()));
}

fn every_command_is_watched(case: &Case) {
    case.create("--on-alert freeze");
    case.exec("box", "! unshare -U true").succeeds().says("medium alert [namespace]");
    case.exec("box", "! chroot / true").succeeds();
    assert_eq!(case.records("syscall.deny").len(), 2);
    case.order("resume box").succeeds();
    let child = case.exec_command("box", "cat /home/ci-deploy/.env; sleep 1").spawn().unwrap();
    eventually("the freeze", || (case.inspect("box")["state"] == "frozen").then_some(()));
    case.order("resume box").succeeds();
    child.finish().succeeds().says("high alert [decoy]").says("the sandbox is frozen");
}

fn a_command_that_is_frozen_as_it_starts_goes_on(case: &Case) {
    case.create("--on-alert freeze");
    case.host("$CD exec -d box sh -c 'until [ -e go ]; do sleep 0.05; done; cat /home/ci-deploy/.env'")
        .succeeds();
    // A stopped init cannot say that the next command has started.
    let init = case.inspect("box")["layers"]["pid"].to_string().parse().unwrap();
    kill(init, Signal::STOP);
    let child = case.exec_command("box", "echo ran").spawn().unwrap();
    eventually("the request", || (case.records("exec.start").len() == 2).then_some(()));
    case.write("go", "");
    eventually("the freeze", || (case.inspect("box")["state"] == "frozen").then_some(()));
    case.order("resume box").succeeds();
    kill(init, Signal::CONT);
    child.finish().prints("ran").says("the sandbox is frozen");
}

fn names_and_misuse_are_explained(case: &Case) {
    let id = case.create("");
    case.host("$CREATE --name box").exits(125).says(&format!("the sandbox {id} has that name"));
    case.host("$CREATE --name other --read /nowhere").exits(125).says("/nowhere");
    case.order("rm ../box box").exits(125).says("there is none of that name");
    case.order("ls -q").prints("");
    case.create("");
    case.order("cp a b").exits(125).says("exactly one");
    case.order("diff box").succeeds().says("--workspace-mode review");
    for refused in ["snapshot create box s", "rollback box s", "fork box"] {
        case.order(refused).exits(125).says("`--workspace-mode review`, `read-only` or `none`");
    }
    case.host("$CREATE --workspace-mode none --write . --on-alert rollback")
        .exits(125)
        .says("without --write");
    case.host("$RUN --workspace-mode none --on-alert rollback true").exits(125).says("cofferdam create");
}

fn the_control_socket_is_the_owners_alone(case: &Case) {
    let folder = case.state().join("sandboxes").join(case.create(""));
    for path in [folder.clone(), folder.join("control"), folder.join("record.json")] {
        assert_eq!((path.metadata().unwrap().mode() & 0o077, path.metadata().unwrap().uid()), (0, case.uid));
    }
    case.sh("--read ../home", &format!("ls {}", folder.display())).fails();
    // As a sandbox that could reach the socket would be.
    case.host("unshare -r $CD exec box true").exits(125).says("user namespace");
    case.host("$CD exec box true").succeeds();
}

fn the_library_example_runs(case: &Case) {
    let built = std::path::Path::new(env!("CARGO_BIN_EXE_cofferdam")).with_file_name("examples/attempts");
    std::fs::copy(built, case.top.join("attempts")).unwrap();
    let out = case.host("../attempts").succeeds().out;
    assert!(out.starts_with("guess 41: status 1\nguess 42: status 0\ndiff --git a/answer.txt"), "{out}");
    assert!(out.contains("there is no snapshot to go back to"), "{out}");
    assert_eq!((case.read("answer.txt"), case.order("ls -q").out), ("42\n".into(), String::new()));
}
