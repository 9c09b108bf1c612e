//! Policy files, and the commands that write and explain them.

use serde_json::{Value, json};

use crate::support::{Case, Finish, Mock, unused_address};

crate::cases![
    a_policy_takes_effect_and_flags_add_to_it,
    a_faulty_policy_runs_nothing[Container],
    a_policy_is_never_picked_up_unasked[Container],
    init_check_show_and_why [Container],
    the_schema_agrees_with_the_parser [Container, UserCaller],
];

fn a_policy_takes_effect_and_flags_add_to_it(case: &Case) {
    let mock = Mock::start(unused_address(), 80);
    case.write("../conf/data/file", "data");
    case.write(".env", "secret");
    let policy = format!(
        "\u{feff}version = 1\r\n[workspace]\r\nmode = 'read-only'\r\n[files]\r\nread = ['data']\r\nhide = ['../project/.env']\r\n\
         [env]\r\nset = ['A=1', 'B=1']\r\n[network]\r\nallow = ['BÜCHER.test']\r\nresolve = ['bücher.test={}']\r\n",
        mock.address
    );
    case.write("../conf/policy.toml", &policy);
    let script = "cat ../conf/data/file .env; curl -fsS http://xn--bcher-kva.test; echo $A$B; touch made";
    assert_eq!(case.sh("--policy ../conf/policy.toml", script).fails().out, "datamock11\n");
    case.sh("--policy ../conf/policy.toml --env B=2 --workspace-mode write", script).prints("datamock12");
}

fn a_faulty_policy_runs_nothing(case: &Case) {
    case.write("p.toml", "version = 1\n\n[network]\nalow = []\n");
    case.sh("--policy p.toml", "touch ran")
        .exits(125)
        .says("p.toml:4:1: unknown key `alow`; did you mean `allow`?");
    case.cofferdam(&["policy", "check", "p.toml"]).exits(125).says("p.toml:4:1");
    case.sh("--policy /dev/zero", "touch ran").exits(125).says("over the limit of 1MiB");
    case.sh("--policy absent.toml", "touch ran").exits(125).says("absent.toml");
    case.sh("--allow https://example.com/x", "touch ran").exits(125).says("is a URL");
    assert!(!case.has("ran"));
}

fn a_policy_is_never_picked_up_unasked(case: &Case) {
    case.write("cofferdam.toml", "version = 1\n[files]\nread = ['../outside']\n");
    case.sh("", "cat ../outside").fails();
    case.sh("--policy cofferdam.toml", "cat ../outside").prints("canary");
}

fn init_check_show_and_why(case: &Case) {
    case.cofferdam(&["policy", "init"]).succeeds();
    case.cofferdam(&["policy", "check", "cofferdam.toml"]).succeeds();
    case.cofferdam(&["policy", "init", "../outside"]).exits(125).says("File exists");

    let shown = case
        .cofferdam(&["policy", "show", "cofferdam.toml", "--allow", "*.A.test", "--memory", "2g"])
        .succeeds()
        .out;
    assert!(shown.contains(r#"allow = ["*.a.test"]"#) && shown.contains(r#"memory = "2GiB""#), "{shown}");
    case.write("shown.toml", &shown);
    let why = |target, status| {
        let ran =
            case.cofferdam(&["policy", "why", "--json", "--policy", "shown.toml", target]).exits(status);
        serde_json::from_str::<Value>(&ran.out).unwrap()
    };
    assert_eq!(why("https://x.a.test/path", 0)["rule"], "*.a.test");
    assert_eq!(why("x.a.test:22", 1)["remedy"], "--allow x.a.test:22");
}

fn the_schema_agrees_with_the_parser(case: &Case) {
    case.write("schema.json", &case.cofferdam(&["policy", "schema"]).succeeds().out);
    let shown =
        case.cofferdam(&["policy", "show", "--json", "--allow", "a.test", "--cpus", "0.5"]).succeeds().out;
    let validate = |policy: &str| {
        let script = "import json, sys, jsonschema; jsonschema.validate(json.loads(sys.argv[1]), json.load(open('schema.json')))";
        case.command(&[], "python3").args(["-c", script, policy]).finish()
    };
    validate(&shown).succeeds();
    for faulty in [
        json!({}),
        json!({"version": 2}),
        json!({"version": 1, "network": {"alow": []}}),
        json!({"version": 1, "isolation": "x"}),
    ] {
        validate(&faulty.to_string()).fails().says("ValidationError");
    }
}
