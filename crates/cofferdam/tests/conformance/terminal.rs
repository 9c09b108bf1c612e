//! A real terminal, with job control inside and outside.

use rustix::process::Signal;

use crate::support::{Case, Finish, Pty, eventually, kill};

crate::cases![
    a_shell_inside_has_job_control[Linux],
    the_size_follows_the_callers[Shell],
    the_callers_terminal_is_restored_on_any_exit,
    ctrl_z_returns_to_the_callers_shell,
    ctrl_c_stops_the_callers_loop,
    a_pager_gets_keys[HostKernel],
    a_redirected_stream_stays_binary,
    in_a_pipeline_ctrl_c_and_ctrl_d_still_work,
    a_workload_cannot_stop_its_supervisor,
    only_what_draws_reaches_the_terminal[Shell],
    a_pipe_and_a_raw_terminal_get_every_byte[Container],
    modes_that_the_sandbox_set_are_reset[Container],
    full_screen_programs_look_the_same_through_the_filter[Container, UserCaller],
];

const BASH: &[&str] = &["env", "PS1=prompt>", "bash", "--norc", "--noediting", "-i"];
/// Says when it has started and resumed, so that no key is pressed too early.
const JOB: &str = "python3 -c \"import signal as s, time, os; s.signal(s.SIGINT, s.SIG_DFL); \
    s.signal(s.SIGCONT, lambda *_: os.write(1, b'%d\\n' % (7 * 11))); print(6 * 7); [time.sleep(0.1) for _ in range(6000)]\"";

fn suspend_resume_and_interrupt(pty: &Pty, job: &str) {
    pty.expect("prompt>");
    pty.press(&format!("{job}\r"));
    pty.expect("42\r\n");
    pty.press("\x1a");
    pty.expect("Stopped");
    pty.expect("prompt>");
    pty.press("fg\r");
    pty.expect("77\r\n");
    pty.press("\x03");
    pty.expect("prompt>");
    pty.press("echo status=$?; exit 9\r");
    pty.expect("status=130");
}

fn a_shell_inside_has_job_control(case: &Case) {
    let pty = Pty::open();
    let child = pty.spawn(&mut case.wrapped(Pty::SESSION, "", BASH));
    suspend_resume_and_interrupt(&pty, JOB);
    child.finish().exits(9);
}

fn ctrl_z_returns_to_the_callers_shell(case: &Case) {
    let pty = Pty::open();
    let child = pty.spawn(case.command(Pty::SESSION, BASH[0]).args(&BASH[1..]));
    suspend_resume_and_interrupt(&pty, &format!("$RUN {JOB}"));
    child.finish().exits(9);
}

fn the_size_follows_the_callers(case: &Case) {
    let pty = Pty::open();
    let script = "trap 'stty size; exit' WINCH; stty size; while :; do sleep 0.1; done";
    let child = pty.spawn(&mut case.wrapped(Pty::SESSION, "", &["sh", "-c", script]));
    pty.expect("24 80");
    pty.resize(40, 100);
    pty.expect("40 100");
    child.finish().succeeds();
}

fn the_callers_terminal_is_restored_on_any_exit(case: &Case) {
    for signal in [None, Some(Signal::TERM), Some(Signal::KILL)] {
        let pty = Pty::open();
        let before = pty.modes();
        let child = pty.spawn(&mut case.wrapped(
            Pty::SESSION,
            "",
            &["sh", "-c", "stty -echo; echo ready; read line"],
        ));
        pty.expect("ready");
        assert_ne!(pty.modes(), before);
        match signal {
            Some(signal) => kill(child.id(), signal),
            None => pty.press("\r"),
        }
        child.finish();
        eventually("the terminal's modes", || (pty.modes() == before).then_some(()));
    }
}

fn ctrl_c_stops_the_callers_loop(case: &Case) {
    let pty = Pty::open();
    let script = "for n in 1 2; do touch ran$n; $RUN sh -c 'echo ready; while :; do sleep 0.1; done'; done";
    let child = pty.spawn(case.command(Pty::SESSION, "bash").args(["-c", script]));
    pty.expect("ready");
    pty.press("\x03");
    child.finish().exits(-2);
    assert!(case.has("ran1") && !case.has("ran2"));
}

fn a_pager_gets_keys(case: &Case) {
    let pty = Pty::open();
    let script =
        "echo text | $RUN sh -c 'cat; stty -icanon < /dev/tty; echo ready; echo got-$(head -c 1 /dev/tty)'";
    let before = pty.modes();
    let child = pty.spawn(case.command(Pty::SESSION, "sh").args(["-c", script]));
    pty.expect("text\r\nready");
    eventually("the terminal to be raw", || (pty.modes() != before).then_some(()));
    pty.press("q");
    pty.expect("got-q\r\n");
    child.finish().succeeds();
}

fn a_redirected_stream_stays_binary(case: &Case) {
    let pty = Pty::open();
    let script = r"$RUN sh -ec 'test -t 0; test ! -t 1; test -t 2; printf a\\nb; echo seen >&2' > ../file";
    let child = pty.spawn(case.command(Pty::SESSION, "sh").args(["-c", script]));
    pty.expect("seen\r\n");
    child.finish().succeeds();
    assert_eq!(case.read("../file"), "a\nb");
}

fn in_a_pipeline_ctrl_c_and_ctrl_d_still_work(case: &Case) {
    for (keys, status) in [("\x04", 0), ("\x03", 130)] {
        let pty = Pty::open();
        let script = "trap : INT; $RUN cat | { trap '' INT; while read line; do echo got-$line; done; }";
        let child = pty.spawn(case.command(Pty::SESSION, "sh").args(["-c", script]));
        pty.press("typed\r");
        pty.expect("got-typed");
        pty.press(keys);
        child.finish();
        assert_eq!(case.records("sandbox.exit")[0]["status"], status);
    }
}

fn a_workload_cannot_stop_its_supervisor(case: &Case) {
    let pty = Pty::open();
    let script = "set -m; $RUN sh -c '(sleep 0.5; kill -CONT $$) & kill -STOP $$; exit 5'";
    pty.spawn(case.command(Pty::SESSION, "bash").args(["-c", &format!("{script}; exit $?")]))
        .finish()
        .exits(5);
}

/// Sets the clipboard, asks for the title and for a setting, moves the window, and then draws.
const PRINT: &str = r"printf '<\033]52;c;aGk=\a\033[21t\033P$qm\033\\\033[3;0;0t\033[1mbold\033[6n>'";

fn only_what_draws_reaches_the_terminal(case: &Case) {
    case.write("print", PRINT);
    case.create("");
    for script in [
        "$RUN sh print",
        "$CD exec box sh print",
        "$CD exec box sh print < /dev/null",
        "true | $RUN sh -c 'sh print >&2' | cat",
    ] {
        let pty = Pty::open();
        pty.spawn(case.command(Pty::SESSION, "sh").args(["-c", script])).finish().succeeds();
        pty.expect("<\x1b[1mbold\x1b[6n>");
    }
}

fn a_pipe_and_a_raw_terminal_get_every_byte(case: &Case) {
    let whole = case.host(PRINT).out;
    case.sh("", PRINT).prints(&whole);
    let pty = Pty::open();
    pty.spawn(&mut case.wrapped(Pty::SESSION, "--terminal raw", &["sh", "-c", PRINT])).finish().succeeds();
    pty.expect(&whole);
}

fn modes_that_the_sandbox_set_are_reset(case: &Case) {
    for signal in [None, Some(Signal::KILL)] {
        let pty = Pty::open();
        let script = r"printf '\033[?1000h\033[?25lready'; read line";
        let child = pty.spawn(&mut case.wrapped(Pty::SESSION, "", &["sh", "-c", script]));
        pty.expect("ready");
        match signal {
            Some(signal) => kill(child.id(), signal),
            None => pty.press("\r"),
        }
        child.finish();
        pty.expect("\x1b[?1000l");
    }
}

/// The caller's terminal is a tmux, which can print its screen with the colours.
fn full_screen_programs_look_the_same_through_the_filter(case: &Case) {
    case.write("text.sh", &"echo 'héllo 日本語' \u{1b}[31mred\u{1b}[m # $HOME\n".repeat(60));
    // Each has a command, what it shows at first, keys, and what it shows after those.
    let programs = [
        ("vim -nNu NONE -c 'syntax on' -c 'set mouse=a number' text.sh", "héllo", ":vsplit Enter G", " 60 "),
        ("less -R text.sh", "héllo", "/red Enter G", "(END)"),
        (
            "tmux -uf /dev/null new 'head -n 3 text.sh; cat' ';' set status-right end",
            "end",
            "typed C-b z",
            "typed",
        ),
        ("htop", "Tasks", "F1", "Released under"),
    ];
    let tmux = |words: &str| {
        case.host(&format!("SHELL=/bin/sh tmux -uf /dev/null -S ../tmux {words}")).succeeds().out
    };
    for (program, first, keys, last) in programs {
        case.write("program.sh", program);
        let modes = ["raw", "filtered"];
        for mode in modes {
            tmux(&format!("new -d -s {mode} -x 100 -y 30 \"$RUN --terminal {mode} sh program.sh\""));
        }
        let screen = |mode| {
            tmux(&format!(
                "capture-pane -ep -t {mode} ';' display -p -t {mode} '#{{cursor_x}} #{{cursor_y}} #{{alternate_on}} #{{mouse_any_flag}}'"
            ))
        };
        for mode in modes {
            eventually(first, || screen(mode).contains(first).then_some(()));
            tmux(&format!("send -t {mode} {keys}"));
        }
        eventually(program, || {
            Some(modes.map(screen)).filter(|[raw, filtered]| raw == filtered && raw.contains(last))
        });
        tmux("kill-server");
        case.assert_nothing_left();
    }
}
