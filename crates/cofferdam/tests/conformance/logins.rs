//! A login's tokens stay outside, with a server that spends them at each refresh.

use std::process::{Command, Stdio};

use crate::layers::jails;
use crate::secrets::SEARCH;
use crate::support::{Case, Finish, Site, children, eventually};

crate::cases![
    refreshes_at_once_log_nobody_out[Container],
    no_file_or_memory_of_the_sandbox_holds_a_token[Privilege],
    a_first_login_is_made_inside[Container],
    a_pause_and_a_stop_lose_no_refresh[Container],
    a_token_that_comes_back_unchanged_is_stored_whole[Container],
];

const POLICY: &str = r#"version = 1
[network]
allow = ["a.test", "b.test"]
[[network.logins]]
file = "login.json"
token_url = "https://b.test/token"
hosts = ["a.test"]
access = "/access_token"
refresh = "/refresh_token"
"#;

const CLIENT: &str = r#"field() { sed -n "s/.*\"$1\": *\"\([^\"]*\)\".*/\1/p" ~/login.json; }
    refresh() { curl -sS https://b.test/token -d grant_type=refresh_token -d refresh_token=$(field refresh_token) > ~/new; mv ~/new ~/login.json; }
    me() { curl -fsS -H "Authorization: Bearer $(field access_token)" https://a.test/me; }
"#;

fn prepare(case: &Case) -> (Site, String) {
    let site = Site::services(case, &[]);
    case.write("../policy.toml", POLICY);
    case.write(
        "../home/login.json",
        r#"{"access_token": "real-access-0", "refresh_token": "real-refresh-0", "other": "canary"}"#,
    );
    let flags = format!("--policy ../policy.toml {}", site.flags);
    (site, flags)
}

fn refreshes_at_once_log_nobody_out(case: &Case) {
    let (site, flags) = prepare(case);
    let script = format!(
        "{CLIENT} me; read line; refresh; refresh; refresh; ! grep 'real-\\|canary\\|error' ~/login.json"
    );
    let (mut all, mut idle) = (
        [(); 3].map(|()| case.start(&flags, &script)),
        case.start(&flags, &format!("{CLIENT} me; read line; sleep 1; me")),
    );
    for sandbox in &mut all {
        sandbox.stdin.take();
    }
    for sandbox in all {
        sandbox.finish().succeeds();
    }
    assert!(
        case.read("../home/login.json").contains("real-refresh-9")
            && case.read("../home/login.json").contains("canary")
    );
    // The program outside is still logged in, and its refresh reaches a sandbox that is running.
    let curl =
        format!("curl() {{ command curl --cacert ../site/ca.pem --connect-to ::{}: \"$@\"; }}", site.address);
    case.host(&format!("{curl}\n{CLIENT} me; refresh; me")).prints("welcome\nwelcome");
    idle.stdin.take();
    idle.finish().prints("welcome");
}

fn no_file_or_memory_of_the_sandbox_holds_a_token(case: &Case) {
    let (_site, flags) = prepare(case);
    let flags =
        format!("{flags} --home one {}", if case.tier.is_microvm() { "--memory 128m --cold" } else { "" });
    let mut child = case.start(&flags, &format!("{CLIENT} refresh; kept=$(cat ~/login.json); me; read line"));
    let search = |pid: &u32, text: &str| {
        let mut python = Command::new("python3");
        python.args(["-c", SEARCH, &pid.to_string(), text]).stdout(Stdio::piped()).finish().succeeds().out
            == "True\n"
    };
    let mut inside = jails(child.id());
    assert!(search(&inside.pop().unwrap(), "real-access-1"));
    inside.extend(inside.clone().into_iter().flat_map(children));
    assert!(!inside.iter().any(|pid| search(pid, "real-access") || search(pid, "real-refresh")));
    child.stdin.take();
    child.finish();
    case.host("cd; grep -rlE 'real-(access|refresh)' . ../project").prints("./login.json");
    assert_eq!(case.records("login.refresh").len(), 1);
}

fn a_first_login_is_made_inside(case: &Case) {
    let (site, flags) = prepare(case);
    let (flags, before) = (format!("{flags} --home one"), case.read("../home/login.json"));
    let other = "curl -sS https://b.test/token -d grant_type=refresh_token -d refresh_token=other";
    assert!(case.sh(&flags, other).out.contains("passes on only a first login") && site.seen().is_empty());
    let login = "curl -sS --path-as-is https://b.test//x/../token -d grant_type=authorization_code -d code=good-code > ~/login.json";
    case.sh(&flags, &format!("{CLIENT} {login}; me; ! grep real- ~/login.json")).prints("welcome");
    case.sh(&flags, &format!("{CLIENT} me; refresh; me; ! grep real- ~/login.json"))
        .prints("welcome\nwelcome");
    case.sh(&flags, "echo {} > ~/login.json").succeeds();
    case.sh(&flags, &format!("{CLIENT} me")).prints("welcome");
    assert_eq!(case.read("../home/login.json"), before);
    case.host("$CD home rm one; ! grep -r real-refresh-2 ~").succeeds();
}

fn a_pause_and_a_stop_lose_no_refresh(case: &Case) {
    let (site, flags) = prepare(case);
    case.create(&flags);
    let refresh = "curl -s https://b.test/token -d grant_type=refresh_token -d refresh_token=$(field refresh_token) -d scope=slow";
    let client = case.exec_command("box", &format!("{CLIENT} {refresh}")).spawn().unwrap();
    eventually("the refresh", || site.seen().pop());
    case.host("$CD pause box; $CD stop box").succeeds();
    client.finish();
    assert!(case.read("../home/login.json").contains("real-refresh-1"));
}

fn a_token_that_comes_back_unchanged_is_stored_whole(case: &Case) {
    let (_site, flags) = prepare(case);
    case.write("../policy.toml", &POLICY.replace("b.test/token", "a.test/token"));
    let refresh = r#"curl -s https://a.test/token -H "Authorization: Bearer $(field access_token)" \
        -d grant_type=refresh_token -d refresh_token=$(field refresh_token) -d scope=same"#;
    assert!(!case.sh(&flags, &format!("{CLIENT} {refresh}; me")).succeeds().out.contains("real-"));
    assert!(case.read("../home/login.json").contains("real-access-0"));
}
