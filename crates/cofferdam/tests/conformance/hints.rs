//! When the caller is told of a denial, and what a hint names.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::support::{Case, Finish, Pty};

crate::cases![
    a_denial_is_told_once_and_at_once[Shell],
    nothing_is_painted_into_a_full_screen[Shell],
    a_program_that_takes_every_key_is_left_alone[Container],
    what_a_deny_rule_refuses_is_no_news[Container],
    a_sandbox_inside_is_explained[Container],
    a_hint_names_all_that_a_program_needs[Container],
];

const FETCH: &str =
    "(if command -v curl; then curl -s http://a.test; else wget -q http://a.test; fi) > /dev/null 2>&1";

fn a_denial_is_told_once_and_at_once(case: &Case) {
    let script = format!("{FETCH}; {FETCH}; read line; {FETCH}; true");
    case.create("--workspace-mode none");
    let exec = || case.exec_command("box", &format!("set +e; {script}"));
    for mut command in [case.sandbox("", &["sh", "-c", &script]), exec(), exec()] {
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        // The command waits for its input meanwhile.
        let mut lines = BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("blocked a.test:80")));
        child.finish().succeeds().never_says("blocked");
    }
}

/// The denial comes between `enter` and `leave`.
fn waits_for_the_screen(case: &Case, flags: &str, enter: &str, leave: &str) {
    let script = format!("{enter}; {FETCH}; sleep 1; echo drawn; {leave}; read line");
    let (pty, mut command) = (Pty::open(), case.wrapped(Pty::SESSION, flags, &["sh", "-c", &script]));
    let child = pty.spawn(&mut command);
    pty.expect("drawn");
    pty.expect("blocked a.test:80");
    pty.press("\n");
    child.finish().succeeds();
}

fn nothing_is_painted_into_a_full_screen(case: &Case) {
    waits_for_the_screen(case, "", r"printf '\033[?1049h'; sleep 0.5", r"printf '\033[?1049l'");
}

fn a_program_that_takes_every_key_is_left_alone(case: &Case) {
    waits_for_the_screen(case, "", "stty raw", "stty -raw");
    waits_for_the_screen(
        case,
        "--terminal raw",
        r"printf '\033[?25l\033[?2004h'; sleep 0.5",
        r"printf '\033[?25h'",
    );
}

fn what_a_deny_rule_refuses_is_no_news(case: &Case) {
    let script = "for n in $(seq 25); do curl -s $n.a.test > /dev/null; getent hosts $n.a.test || true; done";
    case.sh("--deny *.a.test", script).succeeds().never_says("a.test");
    assert_eq!((case.records("egress.deny").len() >= 50, case.alerts().len()), (true, 0));
    case.sh("", script).says("blocked 1.a.test:80").says("alert [sweep]");
}

fn a_sandbox_inside_is_explained(case: &Case) {
    for program in ["bwrap --unshare-all --bind / / true", "chromium --headless --dump-dom about:blank"] {
        let ran = case.sh("", program).says("blocked a sandbox inside this one").says("--no-sandbox");
        assert_ne!(ran.status, 0);
    }
    case.sh(&format!("--read {}", case.binary), &format!("{} run true", case.binary))
        .exits(125)
        .says("inside a Cofferdam sandbox already");
}

fn a_hint_names_all_that_a_program_needs(case: &Case) {
    // As rustup does, the program on PATH only starts one that is elsewhere. Its interpreter is in a third place.
    case.write("../home/.cargo/bin/rustup", "#!/usr/bin/env rare\ncat ~/.rustup/toolchain");
    case.write("../home/.rustup/toolchain", "built");
    let script = r#"mkdir ~/tools; cp /bin/dash ~/tools/rare; cd ~/.cargo/bin; chmod +x rustup; ln -s rustup cargo; cd - > /dev/null
        PATH=~/.cargo/bin:~/tools:$PATH; $RUN $($RUN cargo 2>&1 | sed -n 's/.*to show it, add //p') cargo"#;
    case.host(script).prints("built");
    case.host("PATH=~/tools:$PATH; $CREATE --name box; $CD exec box rare")
        .exits(127)
        .says("/tools to `cofferdam create`");
}
