//! The commands for long-lived sandboxes reach one under `run` too, and a stopped one starts again.

use crate::support::{Case, Finish, Mock, eventually, unused_address};

crate::cases![
    a_run_takes_every_command[Shell],
    a_run_without_a_name_is_listed_and_leaves_nothing[Container],
    runs_may_share_a_name[Container],
    a_command_that_joins_a_run_is_watched_too,
    a_finished_run_takes_another_turn[Shell],
    a_start_loses_neither_the_changes_nor_what_was_reviewed[Shell],
    a_sandbox_with_nothing_kept_starts_afresh[Container],
    an_older_warden_is_named_and_can_be_restarted[Container],
];

fn a_run_takes_every_command(case: &Case) {
    let mock = Mock::start(unused_address(), 80);
    let run = case.start(
        &format!("--name job --resolve a.test={}", mock.address),
        "echo own > ~/note; echo ready; sleep 600",
    );
    let fetch = || {
        case.exec("job", "if which curl > /dev/null; then curl -fs a.test; else wget -qO- http://a.test; fi")
    };
    assert!(case.order("ls").out.contains("job"));
    case.exec("job", "cat ~/note").prints("own");
    fetch().fails();
    case.order("grant job a.test --for 10m").succeeds();
    fetch().prints("mock");
    case.order("revoke job a.test").succeeds();
    fetch().fails();
    case.order("extend job --by 1h").succeeds();
    case.order("snapshot create job first").exits(125).says("cofferdam create");
    case.order("pause job").succeeds();
    assert_eq!(case.inspect("job")["state"], "paused");
    case.order("resume job").succeeds();
    case.exec("job", "echo kept > file").succeeds();
    case.order("stop job").succeeds();
    run.finish().exits(122).says("the sandbox was stopped").says("blocked a.test");
    assert_eq!(case.read("file"), "kept\n");
    case.order("ls -q").prints("");
}

fn a_run_without_a_name_is_listed_and_leaves_nothing(case: &Case) {
    let run = case.start("--env TOKEN=hunter2", "echo ready; read line; exit 7");
    let id = eventually("the run to be listed", || Some(case.order("ls -q").out).filter(|id| !id.is_empty()));
    case.exec(id.trim(), "echo $TOKEN").prints("hunter2");
    case.host("! grep -r hunter2 ~/.local").succeeds();
    run.finish().exits(7);
    case.host("ls -A ~/.local/state/cofferdam/sandboxes").prints("");
}

fn runs_may_share_a_name(case: &Case) {
    let id = case.create("");
    case.sh("--name box", "echo ran").prints("ran");
    let run = case.start("--name box", "echo ready; read line; true");
    case.order("rm box").exits(125).says("give the id");
    run.finish().succeeds();
    assert_eq!(case.inspect("box")["id"], id);
    case.order("rm box").succeeds();
}

fn a_command_that_joins_a_run_is_watched_too(case: &Case) {
    let run = case.start("--name job", "echo ready; read line; true");
    case.exec("job", "python3 -c 'import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)'").fails();
    run.finish().succeeds();
    assert_eq!(case.records("syscall.deny").len(), 1);
}

fn a_finished_run_takes_another_turn(case: &Case) {
    case.write("old", "host");
    case.sh("--workspace-mode review --name job", "echo one > file; rm old").succeeds();
    case.order("start job").succeeds();
    case.order("start job").exits(125).says("it is running");
    case.exec("job", "echo two >> file; id -un; ls").prints("sandbox\nfile");
    case.host("$CD stop job; $CD start job; $CD exec job sh -c 'echo three >> file'; $CD stop job; ls")
        .prints("old");
    case.host("$CD apply job > /dev/null; ls; cat file").prints("file\none\ntwo\nthree");
}

fn a_start_loses_neither_the_changes_nor_what_was_reviewed(case: &Case) {
    case.host("mkdir ../data").succeeds();
    case.sh("--workspace-mode review --name job --read ../data", "echo read > file").succeeds();
    case.host("rmdir ../data; $CD start job").exits(125).says("data");
    case.host("$CD diff job | tail -n 1").prints("+read");
    case.host("mkdir ../data; $CD start job; $CD exec job sh -c 'echo unread > file'").succeeds();
    case.host("$CD apply job > /dev/null || :; cat file").prints("read");
}

fn a_sandbox_with_nothing_kept_starts_afresh(case: &Case) {
    case.create("--env FROM=policy");
    case.host("$CD stop box; $CD start box; $CD exec box sh -c 'echo $FROM'")
        .prints("policy")
        .says("start empty");
}

fn an_older_warden_is_named_and_can_be_restarted(case: &Case) {
    let id = case.create("--workspace-mode review");
    case.exec("box", "echo work > file").succeeds();
    // The last release's wardens wrote no version.
    let record = case.state().join(format!("sandboxes/{id}/record.json"));
    case.host(&format!(r#"sed -i 's/"protocol":[0-9]*,//' {}"#, record.display())).succeeds();
    case.order("extend box --by 1h").exits(125).says("an older release").says("cofferdam start box");
    case.host("$CD stop box; $CD start box; $CD extend box --by 1h > /dev/null; $CD exec box cat file")
        .prints("work");
}
