//! Exit status, signals, pipes, and the command's surroundings.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::{Case, Finish, kill};

crate::cases![
    exit_status_is_the_commands_own[Shell],
    a_command_that_cannot_run_is_126_or_127,
    signals_are_forwarded[Shell],
    a_handled_signal_leaves_the_status_to_the_command,
    ignored_signals_are_not_inherited,
    binary_data_passes_unchanged[Shell],
    a_closed_pipe_ends_the_command[Shell],
    streams_stay_apart_or_in_order,
    unread_input_is_left_for_the_caller[Container],
    a_socket_as_input_is_only_a_pipe_inside,
    lost_output_is_a_failure,
    arguments_pass_unchanged,
    only_chosen_variables_come_in,
    no_descriptor_is_inherited,
    the_user_has_a_name_and_a_home[Shell],
    multiprocessing_works,
    servers_inside_need_no_rule,
];

fn exit_status_is_the_commands_own(case: &Case) {
    for status in [0, 1, 42, 255] {
        assert_eq!(case.sh("--quiet", &format!("exit {status}")).exits(status).err, "");
    }
    case.sh("", "kill -TERM $$").exits(143);
    case.sh("", "kill -KILL $$").exits(137).never_says("memory");
}

fn a_command_that_cannot_run_is_126_or_127(case: &Case) {
    case.write("plain", "");
    case.sandbox("", &["no-such-program"]).finish().exits(127).says("cannot run no-such-program: not found");
    case.sandbox("", &["./plain"]).finish().exits(126).says("Permission denied");
    case.sandbox("--no-such-flag", &["true"]).finish().exits(125);
    case.sandbox("", &[]).finish().exits(125);
}

fn signals_are_forwarded(case: &Case) {
    for (signal, status) in [(Signal::INT, 130), (Signal::TERM, 143), (Signal::HUP, 129)] {
        let child = case.start("", "echo ready; exec sleep 600");
        kill(child.id(), signal);
        child.finish().exits(status);
        assert_eq!(case.records("sandbox.exit")[0]["status"], status);
    }
}

fn a_handled_signal_leaves_the_status_to_the_command(case: &Case) {
    let child = case.start("", "trap 'echo handled; exit 7' TERM; echo ready; while :; do sleep 0.1; done");
    kill(child.id(), Signal::TERM);
    assert_eq!(child.finish().exits(7).out, "handled\n");
}

fn ignored_signals_are_not_inherited(case: &Case) {
    case.host(
        "env --ignore-signal=CHLD,PIPE,INT --block-signal=TERM $RUN sh -c 'kill -INT $$; exit 0' || echo $?",
    )
    .prints("130");
}

fn binary_data_passes_unchanged(case: &Case) {
    case.host("head -c 67108864 /dev/urandom > ../data").succeeds();
    let hash = case.host("sha256sum < ../data").succeeds().out;
    case.host("cat ../data | $RUN cat | sha256sum").prints(hash.trim_end());
    case.host("$RUN cat < ../data > ../copy; sha256sum < ../copy").prints(hash.trim_end());
}

fn a_closed_pipe_ends_the_command(case: &Case) {
    case.host("{ $RUN yes || echo $? >&2; } | head -1").prints("y").says("141");
    case.host("yes | $RUN head -1").prints("y");
}

fn streams_stay_apart_or_in_order(case: &Case) {
    let ran = case.sh("--quiet", "echo out > /dev/stdout; echo err > /dev/stderr").prints("out");
    assert_eq!(ran.err, "err\n");
    let script =
        "$RUN --quiet sh -c 'for n in $(seq 200); do echo $n >&$((n % 2 + 1)); done' 2>&1 | grep -v emulate";
    case.host(script).prints(case.host("seq 200").out.trim_end());
    case.host("echo in | $RUN cat /dev/stdin").prints("in");
}

fn unread_input_is_left_for_the_caller(case: &Case) {
    let script = "{ $RUN sleep 0.1; $RUN sh -c 'read line; echo took $line'; cat; }";
    case.host(&format!("seq 3 | {script}")).prints("took 1\n2\n3");
    case.host(&format!("seq 3 > lines; {script} < lines")).prints("took 1\n2\n3");
}

fn a_socket_as_input_is_only_a_pipe_inside(case: &Case) {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    ours.write_all(b"through\n").unwrap();
    drop(ours);
    let input = Stdio::from(std::os::fd::OwnedFd::from(theirs));
    case.sandbox("", &["sh", "-ec", "test -p /dev/stdin; cat"]).stdin(input).finish().prints("through");
}

fn lost_output_is_a_failure(case: &Case) {
    case.host("$RUN echo lost > /dev/full").exits(122).says("No space left");
}

fn arguments_pass_unchanged(case: &Case) {
    case.sandbox("", &["printf", "[%s]", "", "a b", "--quiet", "\n"]).finish().prints("[][a b][--quiet][\n]");
    case.host(r#"$RUN printf %s "$(printf '\377')" --help | od -An -tx1"#).prints(" ff 2d 2d 68 65 6c 70");
}

fn only_chosen_variables_come_in(case: &Case) {
    let script = "echo $TOKEN/$ASKED/$SET/$TZ/$LC_TIME/${UNSET-unset}; cat /proc/*/environ /proc/*/cmdline 2>&1 | grep -c 'hunter[2]' || :";
    let mut command = case.sandbox("--env ASKED --env SET=a=b --env UNSET", &["sh", "-c", script]);
    command.envs([("TOKEN", "hunter2"), ("ASKED", "yes"), ("TZ", "UTC"), ("LC_TIME", "C")]);
    command.finish().prints("/yes/a=b/UTC/C/unset\n0");
}

fn no_descriptor_is_inherited(case: &Case) {
    let script =
        "sh -c 'cd /proc/$$/fd; for fd in *; do if test -e $fd; then echo $fd; fi; done' 7< ../outside";
    assert!(case.host(script).out.contains('7'));
    case.host(&format!("$RUN {script}")).prints("0\n1\n2");
}

fn the_user_has_a_name_and_a_home(case: &Case) {
    case.sh("", r#"id -un && touch "$HOME/x""#).prints("sandbox");
    case.sh("", r#"ls -A "$HOME" | grep -c '^x$' || :"#).prints("0");
    assert!(!case.home.join("x").exists());
}

fn multiprocessing_works(case: &Case) {
    let name = format!("/dev/shm/{}", case.top.file_name().unwrap().display());
    let script =
        format!("import multiprocessing as m; print(m.Pool(2).map(abs, [-1, -2])); open('{name}', 'w')");
    case.python("", &script).prints("[1, 2]");
    assert!(!case.has(&name));
}

fn servers_inside_need_no_rule(case: &Case) {
    case.python("", include_str!("programs/servers.py")).prints("200\n200\nunix\nunix");
    assert!(case.records("egress.allow").is_empty() && case.records("egress.deny").is_empty());
}
