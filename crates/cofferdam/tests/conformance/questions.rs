//! `--on-deny ask`, and `cofferdam watch`.

use std::process::{Child, Stdio};

use serde_json::Value;

use crate::support::{Case, Finish, Site, Tmux, eventually};

crate::cases![
    each_answer_lasts_as_long_as_it_says,
    a_first_connection_is_asked_about_too[Container],
    with_nobody_to_ask_the_agent_is_told_what_to_say[Container],
    some_things_are_never_asked_about[Container],
    a_flood_cannot_move_the_question[Container],
    a_desktop_is_asked_if_nobody_watches[Container],
    watch_shows_and_freezes_and_kills[Container],
];

fn fetch(case: &Case, options: &str) -> Child {
    let mut command = case.exec_command("box", &format!("curl -fsS {options}"));
    command.stdin(Stdio::null()).spawn().unwrap()
}

fn watched<'a>(case: &'a Case, flags: &str) -> Tmux<'a> {
    case.create(&format!("--on-deny ask {flags}"));
    let watch = Tmux::start(case, "watch", "$CD watch");
    watch.expect("running");
    watch
}

#[track_caller]
fn answer(watch: &Tmux<'_>, destination: &str, key: &str) {
    watch.expect(&format!("connect to {destination}?"));
    watch.expect("[o] once");
    watch.press(key);
}

fn logged(case: &Case, kind: &str, field: &str) -> Vec<Value> {
    case.records(kind).iter().map(|record| record[field].clone()).collect()
}

fn each_answer_lasts_as_long_as_it_says(case: &Case) {
    let site = Site::start(case);
    let watch = watched(case, &site.pins);
    // The first client ignores the proxy variables, so it starts with a look-up.
    let steps = [
        ("a.test:80", "--noproxy '*' http://a.test", "o"),
        ("b.test:8443", "-k https://b.test:8443", "h"),
        ("a.test:443", "-k https://a.test", "w"),
    ];
    for (destination, options, key) in steps {
        let client = fetch(case, options);
        answer(&watch, destination, key);
        client.finish().prints("site");
        if key == "o" {
            eventually("once to end", || {
                case.records("egress.expire").pop().or(case.records("egress.revoke").pop())
            });
        } else {
            fetch(case, options).finish().prints("site");
        }
    }
    let client = fetch(case, "http://b.test");
    answer(&watch, "b.test:80", "n");
    client.finish().fails();
    fetch(case, "http://b.test").finish().fails();
    assert_eq!(logged(case, "egress.answer", "answer"), ["once", "for 1h", "workspace", "no"]);

    watch.press("q");
    watch.expect("status 0");
    let again = format!("$RUN --on-deny ask {} -- curl -fsSk https://a.test", site.pins);
    case.host(&format!("{again}; $CD allowed ls | grep -c a.test; ls -A")).prints("site\n1");
    case.host(&format!("mkdir ../other; cd ../other; {again}")).fails();
    case.host(&format!("$CD allowed rm a.test; {again}")).fails();
}

fn a_first_connection_is_asked_about_too(case: &Case) {
    let (site, watch) = (Site::start(case), Tmux::start(case, "watch", "$CD watch"));
    watch.expect("No sandbox is running");
    let flags = format!("--on-deny ask {}", site.pins);
    let client = case.sandbox(&flags, &["curl", "-fsS", "--noproxy", "*", "http://a.test"]).spawn().unwrap();
    answer(&watch, "a.test:80", "o");
    client.finish().prints("site");
}

fn with_nobody_to_ask_the_agent_is_told_what_to_say(case: &Case) {
    let site = Site::start(case);
    case.create(&format!("--on-deny ask {}", site.pins));
    let told = case.exec("box", "curl -sS http://a.test").succeeds().out;
    let words = told
        .lines()
        .find_map(|line| line.strip_prefix("Ask your user to run this outside the sandbox: cofferdam "));
    case.order(words.unwrap()).succeeds();
    fetch(case, "http://a.test").finish().prints("site");
    assert!(case.records("egress.ask").is_empty());
}

fn some_things_are_never_asked_about(case: &Case) {
    let site = Site::start(case);
    let watch = watched(case, &format!("{} --deny b.test", site.pins));
    for url in
        ["http://b.test".into(), format!("--noproxy '' http://{}", site.address), "http://10.0.0.1".into()]
    {
        fetch(case, &url).finish().fails();
    }
    let client = fetch(case, "http://a.test");
    answer(&watch, "a.test:80", "n");
    client.finish().fails();
    assert_eq!((logged(case, "egress.ask", "host"), site.seen()), (vec!["a.test".into()], vec![]));
}

fn a_flood_cannot_move_the_question(case: &Case) {
    let site = Site::start(case);
    let watch = watched(case, &site.pins);
    let client = fetch(case, "http://a.test");
    watch.expect("connect to a.test:80?");
    let flood = fetch(case, "--parallel --parallel-immediate http://name[1-40].test");
    assert!(watch.expect("7 more to come").contains("connect to a.test:80?"));
    answer(&watch, "a.test:80", "h");
    client.finish().prints("site");
    watch.press("q");
    flood.finish().fails();
    assert_eq!(logged(case, "egress.grant", "rule"), ["a.test"]);
}

fn a_desktop_is_asked_if_nobody_watches(case: &Case) {
    let site = Site::start(case);
    case.write("../bin/notify-send", "#!/bin/sh\necho \"$@\" > ~/asked; cat ~/choice");
    let run = format!(
        "chmod +x ../bin/*; DISPLAY=:9 PATH=$PWD/../bin:$PATH $RUN --on-deny ask {} -- curl -fsS http://a.test",
        site.pins
    );
    case.host(&format!("echo 1 > ~/choice; {run}")).prints("site");
    assert!(
        case.read("../home/asked").contains("--action=1=Once")
            && case.read("../home/asked").ends_with("connect to a.test:80?\n")
    );
    assert_eq!(logged(case, "egress.answer", "by"), ["desktop"]);
    case.host(&format!(": > ~/choice; {run}")).fails();
    case.host(&format!("rm ~/choice; {run}")).fails();
}

fn watch_shows_and_freezes_and_kills(case: &Case) {
    let site = Site::start(case);
    let watch = watched(case, &format!("{} --allow a.test --deny b.test", site.pins));
    let script = r#"curl -s http://a.test/page http://b.test; unshare -n true || :
        mkdir .vscode; echo {} > .vscode/tasks.json; touch "$(printf 'a\033[2Jb')""#;
    case.exec("box", script).succeeds();
    for text in ["a.test:80", "blocked b.test:80", "held  .vscode", "[2Jb", "unshare"] {
        watch.expect(text);
    }
    watch.press("f");
    watch.expect("paused");
    watch.press("f");
    watch.expect("running");
    watch.press("k");
    watch.expect("Press k again");
    assert_eq!(case.inspect("box")["state"], "running");
    watch.press("k");
    watch.expect("No sandbox is running");
    case.order("watch").exits(125).says("pass --json");
}
