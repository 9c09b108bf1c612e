//! What comes in with the caller: the shell, the terminal, the locale, the time zone, and the pipes on the command line.

use crate::support::{Case, Finish, Pty, Ran, eventually};

crate::cases![
    the_shell_is_the_callers_or_bash,
    a_terminal_comes_with_its_description[Shell],
    a_locale_that_the_image_lacks_stays_out[Image, Shell],
    a_time_zone_comes_with_its_rules,
    a_password_is_asked_for_beside_other_input[Container],
    named_pipes_come_in[Shell],
    only_named_pipes_come_in[Container],
    a_server_inside_is_reached_by_any_of_its_addresses,
];

fn with(case: &Case, variables: &[(&str, &str)], script: &str) -> Ran {
    case.sandbox("", &["sh", "-ec", script]).envs(variables.iter().copied()).finish()
}

fn bash(case: &Case, script: &str) -> Ran {
    case.command(&[], "bash").args(["-ec", script]).finish()
}

fn the_shell_is_the_callers_or_bash(case: &Case) {
    let script = "echo $SHELL $(getent passwd $(id -u) | cut -d: -f7)";
    with(case, &[("SHELL", "/usr/bin/dash")], script).prints("/usr/bin/dash /usr/bin/dash");
    with(case, &[("SHELL", "/usr/bin/absent:x")], script).prints("/bin/bash /bin/bash");
}

fn a_terminal_comes_with_its_description(case: &Case) {
    case.host("mkdir -p ~/.terminfo/r; cp /lib/terminfo/v/vt100 ~/.terminfo/r/rare; echo hunter2 > ~/.terminfo/r/rest")
        .succeeds();
    let size = std::fs::metadata("/lib/terminfo/v/vt100").unwrap().len();
    with(case, &[("TERM", "rare"), ("COLORTERM", "truecolor")], "echo $COLORTERM; wc -c < $TERMINFO/r/rare")
        .prints(&format!("truecolor\n{size}"));
    // No variable brings in a file of another kind.
    let secret = case.home.join(".terminfo/r/rest");
    with(
        case,
        &[("TERM", "rest"), ("TZ", secret.to_str().unwrap())],
        "test ! -e /etc/cofferdam/terminfo -a ! -e /etc/zoneinfo",
    )
    .succeeds();
}

fn a_locale_that_the_image_lacks_stays_out(case: &Case) {
    let variables = [("LANG", "de_DE.UTF-8"), ("LC_TIME", "de_DE.UTF-8"), ("LC_COLLATE", "C")];
    with(case, &variables, "echo $LANG ${LC_TIME-unset} $LC_COLLATE").prints("C.UTF-8 unset C");
}

fn a_time_zone_comes_with_its_rules(case: &Case) {
    case.host("cp /usr/share/zoneinfo/Asia/Tokyo ~/zone").succeeds();
    for zone in ["Asia/Tokyo", &format!(":{}/zone", case.home.display())] {
        with(case, &[("TZ", zone)], "date -d @0 +%H").prints("09");
    }
}

fn a_password_is_asked_for_beside_other_input(case: &Case) {
    let program = "import getpass, sys; print(getpass.getpass().upper(), sys.stdin.read())";
    let (pty, mut command) = (Pty::open(), case.command(Pty::SESSION, "sh"));
    let modes = pty.modes();
    let child = pty.spawn(command.args(["-c", &format!("echo piped | $RUN python3 -c '{program}'")]));
    pty.expect("Password:");
    eventually("the echo to go off", || (pty.modes() != modes).then_some(()));
    pty.press("hunter2\r");
    pty.expect("HUNTER2 piped");
    child.finish().succeeds();
}

fn named_pipes_come_in(case: &Case) {
    let script = r#"inside='cmp $1 $2 && cat $3 > $4 && seq 50000 > ${5#*=}'
        ($START sh -c "$inside" sh <(seq 90000) <(seq 90000) <(echo short) >(cat > one) --to=>(wc -l > two))
        until test -s one -a -s two; do sleep 0.1; done; cat one two; rm one two"#;
    bash(case, &format!("START=$RUN; {script}")).prints("short\n50000");
    case.create("--workspace-mode none");
    bash(case, &format!("START=\"$CD exec box\"; {script}")).prints("short\n50000");
}

fn only_named_pipes_come_in(case: &Case) {
    let script = "exec 3< <(echo named) 4< <(echo other) 5< ../outside
        $RUN sh -c 'cat $1; for path in /dev/fd/4 $2; do test ! -e $path; done; readlink $1 | cut -c1-4' sh /dev/fd/3 /dev/fd/5
        test $($RUN readlink /dev/fd/4) != $(readlink /dev/fd/4)";
    bash(case, script).prints("named\npipe");
    bash(case, &format!("$RUN cat {}", "<(echo 1) ".repeat(11))).prints(&["1"; 11].join("\n"));
    bash(case, &format!("$RUN cat {}", "<(echo 1) ".repeat(12))).exits(125).says("more than 11");
    bash(case, "$RUN absent /dev/fd/{3..13} 3< <(:) 4< <(:) 7< <(:) 9< <(:) 11< <(:) 13< <(:)").exits(127);
}

fn a_server_inside_is_reached_by_any_of_its_addresses(case: &Case) {
    let script = r#"python3 -m http.server 8000 > /dev/null 2>&1 & until curl -fs localhost:8000 > /dev/null; do sleep 0.2; done
        for host in 0.0.0.0 $(uname -n) 127.0.0.2 127.9.9.9; do curl -so /dev/null -w '%{http_code} ' $host:8000; done
        python3 -c 'import sys, urllib.request as r; print(*(r.urlopen(f"http://{host}:8000").status for host in sys.argv[1:]))' 0.0.0.0 $(uname -n) 127.0.0.2 app.localhost"#;
    case.sh("", script).prints("200 200 200 200 200 200 200 200").never_says("blocked");
    // An address that a rule names is the host's.
    let mock = crate::support::Mock::start(crate::support::unused_address(), 80);
    case.sh(&format!("--allow {}", mock.address), &format!("curl -s {}", mock.address)).prints("mock");
}
