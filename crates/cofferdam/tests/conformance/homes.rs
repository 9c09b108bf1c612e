//! Lasting homes.

use crate::support::{Case, Finish};

crate::cases![
    a_home_lasts_and_is_one_sandboxs_alone[Shell],
    it_starts_with_settings_and_no_credential[Container],
    the_host_follows_no_link_in_a_home[Container],
    two_share_it_and_its_placeholders_stay[Container],
    it_counts_against_the_disk_limit[Live, Shell],
];

fn a_home_lasts_and_is_one_sandboxs_alone(case: &Case) {
    case.sh("--home one", "mkdir ~/.ssh; echo kept > ~/.bashrc; ln -s .bashrc ~/link").succeeds();
    case.sh("--home one", "cat ~/link; rm ~/link").prints("kept");
    case.sh("--home one", "test ! -L ~/link; cat ~/.bashrc").prints("kept");
    case.sh("--home two", "cat ~/.bashrc").fails();
    case.host("ls -A ~; $CD home rm one; $CD home ls | cut -d' ' -f1").prints(".local\nNAME\ntwo");
    case.order("home rm ../logs").exits(125);
}

fn it_starts_with_settings_and_no_credential(case: &Case) {
    let files = [
        (".claude/CLAUDE.md", "Be brief."),
        (".claude/skills/tidy/SKILL.md", "Tidy up."),
        (".claude/skills/tidy/.env", "canary"),
        (
            ".claude/settings.json",
            "\u{feff}{\"model\": \"opus\", \"env\": {\"A\": \"canary\"}, \"apiKeyHelper\": \"canary\"}",
        ),
        (".claude/skills/tidy/set/up.json", r#"{"api_key": "canary"}"#),
        (
            ".claude/keybindings.json",
            r#"["https://me:canary@a.test", "https://a.test/?key=canary", "curl -H 'A: Bearer canary'"]"#,
        ),
        (".claude/projects/other/talk.jsonl", "canary"),
        (".gemini/settings.json", "{\r\n// Mine.\r\n\"general\": {\"vimMode\": true,}}"),
        (".claude.json", r#"{"primaryApiKey": "canary"}"#),
        (".codex/config.toml", "model = 'big'\n[mcp_servers.a]\nargs = ['canary']\n[projects.'/canary']\n"),
    ];
    for (path, text) in files {
        case.write(&format!("../home/{path}"), text);
    }
    let script = "cd; cat .claude/CLAUDE.md .claude/skills/*/*.md; grep -oh 'opus\\|big' .claude/settings.json .codex/config.toml
        ! grep -r canary .claude* .codex; echo changed > .claude/CLAUDE.md";
    case.sh("--profile claude --profile codex --home one", script).prints("Be brief.Tidy up.opus\nbig");
    assert_eq!(case.read("../home/.claude/CLAUDE.md"), "Be brief.");
    case.write("../home/.claude/settings.json", "{ 'a': 1 'b': 2 }");
    case.sh("--profile claude --home two", "true")
        .exits(125)
        .says("settings.json cannot be read as settings");
    case.sh("--profile gemini --home two", "grep -c 'vimMode\\|enableAutoUpdate\"' ~/.gemini/settings.json")
        .prints("2");
    for name in [".env", ".env.local", "a.env"] {
        case.write(&format!("../home/{name}"), "KEY=canary");
        case.write("../policy.toml", &format!("version = 1\nhome.copy = ['{name}']"));
        case.sh("--policy ../policy.toml --home three", "true")
            .exits(125)
            .says("named like a file of secrets");
    }
}

fn the_host_follows_no_link_in_a_home(case: &Case) {
    case.write("../policy.toml", "version = 1\nhome.files = { a = 'fresh', 'b/outside' = 'fresh' }");
    let (flags, top) = ("--home one --policy ../policy.toml", case.top.display());
    case.sh(flags, &format!("ln -sf {top}/outside ~/a")).succeeds();
    case.sh(flags, &format!("cat ~/a; rm -r ~/b; ln -s {top} ~/b")).prints("fresh");
    case.sh(flags, "true").exits(125).says("cofferdam home rm one");
}

fn two_share_it_and_its_placeholders_stay(case: &Case) {
    let mut first = case.start("--home one", "echo first > ~/note; echo; read line; cat ~/note");
    case.sh("--home one", "cat ~/note; echo second > ~/note").prints("first");
    case.order("home rm one").exits(125).says("a sandbox is using it");
    first.stdin.take();
    first.finish().prints("second");
    let placeholder = |home: &str| {
        case.host(&format!("KEY=made-up $RUN --home {home} --allow a.test --secret KEY@a.test printenv KEY"))
            .succeeds()
            .out
    };
    assert!(placeholder("one") == placeholder("one") && placeholder("one") != placeholder("two"));
}

fn it_counts_against_the_disk_limit(case: &Case) {
    let fill = |name: &str| format!("head -c 20000000 /dev/zero > ~/{name}; sleep 2");
    case.sh("--home one --disk 100m", &fill("a")).succeeds();
    let ran = case.sh("--home one --disk 10m", &format!("{}; sleep 20", fill("b")));
    assert!(ran.status != 0 && ran.err.contains("disk"), "{ran:#?}");
}
