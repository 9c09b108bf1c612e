//! The audit log, as a user meets it.

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{Case, Finish, Mock, kill, unused_address};

crate::cases![
    a_run_leaves_a_log_that_verifies,
    logs_are_found_by_id_and_name[Container],
    a_killed_run_verifies_as_incomplete,
    values_of_variables_are_not_logged[Container],
    the_copy_never_replaces_another_file[Container],
    the_state_directory_is_out_of_reach[Container],
    a_link_in_the_state_directory_is_refused[Container],
    a_log_that_cannot_be_written_stops_the_sandbox[Privilege, Container],
    every_request_is_recorded_after_thousands[Container, UserCaller],
    egress_stops_when_the_log_is_full[Container],
    logs_are_kept_by_age_and_size_not_by_number[Container],
];

fn a_run_leaves_a_log_that_verifies(case: &Case) {
    case.sh("--log ../copy", "curl -s http://a.test; exit 3").exits(3);
    let copy = case.read("../copy");
    case.cofferdam(&["log", "show", "--json"]).prints(copy.trim_end());
    let records: Vec<Value> = copy.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for (seq, (record, kind)) in
        records.iter().zip(["sandbox.start", "egress.deny", "sandbox.exit"]).enumerate()
    {
        assert_eq!(
            (&record["version"], &record["seq"], &record["kind"]),
            (&1.into(), &seq.into(), &kind.into())
        );
        assert!(
            record["time"].as_str().unwrap().ends_with('Z') && record["sandbox"] == records[0]["sandbox"]
        );
    }
    assert_eq!(records[2]["status"], 3);
    assert!(case.cofferdam(&["log", "verify", "../copy"]).succeeds().out.starts_with("intact: 3 records"));

    case.write("../copy", &copy.replace(r#""host":"a.test""#, r#""host":"b.test""#));
    assert!(case.cofferdam(&["log", "verify", "../copy"]).exits(1).out.starts_with("broken at line 2"));
}

fn logs_are_found_by_id_and_name(case: &Case) {
    case.cofferdam(&["log", "show"]).exits(125).says("none yet");
    let id = case.sh("--name first", "printf $COFFERDAM_SANDBOX; exit 4").out;
    case.sh("", "exit 5").exits(5);
    for (wanted, status) in [(&["first"][..], 4), (&[id.as_str()], 4), (&[], 5)] {
        assert!(
            case.cofferdam(&[&["log", "show"], wanted].concat()).out.contains(&format!("status={status}"))
        );
    }
    case.cofferdam(&["log", "verify", "first"]).succeeds();
    case.cofferdam(&["log", "show", "other"]).exits(125);
}

fn a_killed_run_verifies_as_incomplete(case: &Case) {
    let child = case.start("--log ../copy", "echo ready; read line");
    kill(child.id(), Signal::KILL);
    child.finish();
    case.assert_nothing_left();
    assert!(case.cofferdam(&["log", "verify", "--json", "../copy"]).exits(1).out.contains("incomplete"));
}

fn values_of_variables_are_not_logged(case: &Case) {
    case.sh("--env TOKEN=hunter2 --log ../copy", "true").succeeds();
    assert!(case.read("../copy").contains("TOKEN") && !case.read("../copy").contains("hunter2"));
}

fn the_copy_never_replaces_another_file(case: &Case) {
    case.sh("--log ../outside", "true").exits(125).says("not an audit log");
    case.sh("--log ../absent/copy", "true").exits(125);
    for _ in 0..2 {
        case.sh("--log ../copy", "true").succeeds();
        case.cofferdam(&["log", "verify", "../copy"]).succeeds();
    }
}

fn the_state_directory_is_out_of_reach(case: &Case) {
    let run = |script| case.sandbox("", &["sh", "-ec", script]).env("COFFERDAM_HOME", "deep/state").finish();
    run("ls -A deep/state").prints("");
    for change in ["touch deep/state/new", "mv deep/state deep/moved", "mv deep moved"] {
        run(change).fails();
    }
    case.host("ls deep/state/logs | wc -l").prints("4");
}

fn a_link_in_the_state_directory_is_refused(case: &Case) {
    case.host("mkdir -p ~/.local/state/cofferdam ../elsewhere; ln -s $PWD/../elsewhere ~/.local/state/cofferdam/logs").succeeds();
    case.sh("", "touch ran").exits(125).says("symbolic link");
    case.host("ls . ../elsewhere").prints(".:\n\n../elsewhere:");
    case.host("rm ~/.local/state/cofferdam/logs; $RUN true").succeeds();
}

fn a_log_that_cannot_be_written_stops_the_sandbox(case: &Case) {
    case.sh("--log /dev/full", "touch ran").exits(125).says("write the audit log");
    assert!(!case.has("ran"));

    let arrange = format!(r#"mount -t tmpfs -o size=16k,uid={} tmpfs ../home; exec "$@""#, case.uid);
    let script = "curl -s 'http://h[1-500].test' > /dev/null; sleep 300";
    let ran = case
        .wrapped(&["unshare", "--mount", "sh", "-ec", &arrange, "sh"], "", &["sh", "-c", script])
        .finish();
    ran.exits(122).says("write the audit log");
}

fn every_request_is_recorded_after_thousands(case: &Case) {
    let mock = Mock::start(unused_address(), 80);
    let script = "curl -s 'http://a.test/[1-6000]' > /dev/null; curl -s -X DELETE http://a.test/last";
    case.sh(&format!("--allow a.test --resolve a.test={}", mock.address), script).prints("mock");
    assert_eq!((case.records("egress.allow").len(), mock.seen().len()), (6001, 6001));
    assert!(case.records("log.dropped").is_empty());
    case.order("log verify").succeeds();
}

fn egress_stops_when_the_log_is_full(case: &Case) {
    let mock = Mock::start(unused_address(), 80);
    let flags = format!("--log-limit 1m --allow a.test --resolve a.test={}", mock.address);
    case.sh(&flags, "curl -fs --fail-early 'http://a.test/[1-9000]' > /dev/null || echo stopped")
        .prints("stopped")
        .says("--log-limit");
    let count = mock.seen().len();
    assert!((500..9000).contains(&count) && case.records("egress.allow").len() >= count, "{count}");
    assert_eq!(case.records("egress.stop")[0]["cause"], "log-limit");
    case.order("log verify").succeeds();

    case.create(&flags);
    case.exec("box", "curl -fs --fail-early 'http://a.test/[1-9000]' > /dev/null").fails();
    case.exec("box", "curl -fs http://a.test").fails().says("--log-limit");
    case.order("grant box b.test --for 1m").exits(125).says("egress was stopped");
}

fn logs_are_kept_by_age_and_size_not_by_number(case: &Case) {
    case.sh("--name first", "true").succeeds();
    let copy = "cd ~/.local/state/cofferdam/logs; log=$(ls *.jsonl); rm -f .pruned
        for n in $(seq 1000 1600); do cp $log 1${log%%-*}-00000000$n.jsonl; done; touch -d '3 days ago' $log";
    case.host(copy).succeeds();
    case.sh("--name last", "true").succeeds();
    case.order("log verify first").succeeds();
    case.order("log keep --age 2").exits(125).says("with its unit");
    case.order("log keep --age 7y").succeeds();
    assert!(case.order("log keep --age 2d").succeeds().out.contains("removed 1"));
    let count = || case.host("ls ~/.local/state/cofferdam/logs | wc -l").out.trim().parse::<u32>().unwrap();
    assert_eq!(count(), 602);
    case.order("log keep --size 1m").succeeds();
    assert!((1..=256).contains(&count()));
    case.order("log verify last").succeeds();
}
