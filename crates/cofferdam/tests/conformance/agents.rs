//! `cofferdam agent`, with the real agents and stand-ins for their models.

use crate::support::{Case, Ran, Site, Tmux};

crate::cases![
    claude_works_and_remembers[HostDirectories],
    codex_works_and_remembers[HostDirectories],
    gemini_works_and_remembers[HostDirectories],
    opencode_works_and_remembers[HostDirectories],
    the_hosts_codex_works_in_a_microvm[Microvm],
    claude_is_granted_a_host_in_mid_task[Container],
    each_opens_its_screen_with_no_question_and_no_denial[Container],
    claude_stays_logged_in_without_a_token[Container],
    a_gateways_key_goes_only_to_the_gateway[Container],
    a_new_agent_is_one_file[Shell],
    a_missing_or_planted_agent_is_refused[Container],
    nothing_is_taken_from_another_projects_sandbox[Container],
];

const HOSTS: [&str; 8] = [
    "raw.githubusercontent.com",
    "api.anthropic.com",
    "platform.claude.com",
    "api.openai.com",
    "chatgpt.com",
    "generativelanguage.googleapis.com",
    "models.dev",
    "models.opencode.ai",
];
const DONE: &str = "Finished, knowing [sum=42].";

/// The start of a script, after which the tests' own installs of the agents are on `PATH`.
pub fn installed(case: &Case) -> String {
    format!("export PATH={}:$PATH;", case.suite.agents().display())
}

/// Nothing but the tier and the way to the stand-ins is added to `cofferdam agent NAME`.
fn line(case: &Case, site: &Site, variables: &str, name: &str, arguments: &str) -> String {
    let tier = case.tier.flags().join(" ");
    format!("{} {variables} $CD agent {name} {tier} {} -- {arguments}", installed(case), site.flags)
}

#[track_caller]
fn finishes(case: &Case, line: &str) -> Ran {
    let ran = case.host(line).succeeds().never_says("blocked");
    assert!(ran.out.contains(DONE) && case.alerts().is_empty(), "{ran:#?}");
    ran
}

fn works_and_remembers(case: &Case, name: &str, key: &str, [first, second]: [&str; 2]) {
    let (site, key) = (Site::services(case, &HOSTS), format!("{key}=made-up-key"));
    case.host("git init -q").succeeds();
    finishes(case, &line(case, &site, &key, name, &format!("{first} please-edit")))
        .says("changed note.txt; `cofferdam diff` shows that, and `cofferdam undo` takes it back");
    case.host("git log --format=%s; git show HEAD:note.txt").prints("Add a note\nhello");
    finishes(case, &line(case, &site, &key, name, &format!("{second} please-recall")));
    case.host("ls -A ~; ! grep -rl made-up-key ~ .").prints(".local");
}

fn claude_works_and_remembers(case: &Case) {
    works_and_remembers(case, "claude", "ANTHROPIC_API_KEY", ["-p", "--continue -p"]);
}

fn codex_works_and_remembers(case: &Case) {
    works_and_remembers(case, "codex", "OPENAI_API_KEY", ["exec", "exec resume --last"]);
}

fn the_hosts_codex_works_in_a_microvm(case: &Case) {
    codex_works_and_remembers(case);
}

fn gemini_works_and_remembers(case: &Case) {
    works_and_remembers(case, "gemini", "GEMINI_API_KEY", ["-p", "--resume latest -p"]);
}

fn opencode_works_and_remembers(case: &Case) {
    works_and_remembers(case, "opencode", "ANTHROPIC_API_KEY", ["run", "run --continue"]);
}

fn claude_is_granted_a_host_in_mid_task(case: &Case) {
    let site = Site::services(case, &HOSTS);
    case.host("git init -q").succeeds();
    let agent = Tmux::start(case, "agent", &line(case, &site, "ANTHROPIC_API_KEY=made-up-key", "claude", ""));
    let watch = Tmux::start(case, "watch", "$CD watch");
    let ask = |prompt: &str| {
        agent.press(prompt);
        agent.expect(prompt);
        agent.press("Enter");
    };
    agent.expect("bypass permissions on");
    ask("please-edit");
    agent.expect(DONE);
    watch.expect("new   note.txt");
    ask("please-fetch");
    assert!(watch.expect("[o] once").contains("connect to a.test:443?"));
    assert!(site.seen().iter().all(|request| request["url"] != "/page"));
    watch.press("o");
    agent.expect("Finished, knowing [sum=42,a page].");
    ask("/exit");
    assert!(!agent.expect("status 0").contains("blocked") && case.alerts().is_empty());
    assert_eq!(case.records("egress.answer").len(), 1);
}

fn each_opens_its_screen_with_no_question_and_no_denial(case: &Case) {
    let site = Site::services(case, &HOSTS);
    case.host("git init -q").succeeds();
    for (name, key, ready) in [
        ("codex", "OPENAI", "Ask Codex"),
        ("gemini", "GEMINI", "Type your message"),
        ("opencode", "ANTHROPIC", "Ask anything"),
    ] {
        let agent =
            Tmux::start(case, name, &line(case, &site, &format!("{key}_API_KEY=made-up-key"), name, ""));
        agent.expect(ready);
        agent.press("please-recall");
        agent.expect("please-recall");
        // Keys that come faster are taken for pasted text.
        std::thread::sleep(std::time::Duration::from_millis(500));
        agent.press("Enter");
        agent.expect("Finished, knowing");
        let denials = case.records("egress.deny");
        assert!(
            denials.iter().all(|denial| denial["reason"] == "denied-by-rule") && case.alerts().is_empty(),
            "{denials:?}"
        );
    }
}

fn claude_stays_logged_in_without_a_token(case: &Case) {
    let site = Site::services(case, &HOSTS);
    let expired = r#"{"claudeAiOauth": {"accessToken": "real-access-old", "refreshToken": "real-refresh-0",
        "expiresAt": 1000, "scopes": ["user:inference"], "subscriptionType": "pro"}}"#;
    case.write("../home/.claude/.credentials.json", expired);
    case.host("git init -q").succeeds();
    finishes(case, &line(case, &site, "", "claude", "-p please-edit"));
    finishes(case, &line(case, &site, "", "claude", "--continue -p please-recall"));
    case.host("cd; grep -rlE 'real-(access|refresh)' . ../project; grep -c real-refresh-1 .claude/.credentials.json")
        .prints("./.claude/.credentials.json\n1");
}

fn a_gateways_key_goes_only_to_the_gateway(case: &Case) {
    let site = Site::services(case, &HOSTS);
    let with = |variables: &str| case.host(&line(case, &site, variables, "claude", "-p please-recall"));
    with("ANTHROPIC_BASE_URL=https://a.test ANTHROPIC_API_KEY=made-up-key").prints("Finished, knowing [].");
    let has_key = |request: &serde_json::Value| request["headers"]["x-api-key"] == "made-up-key";
    assert!(site.seen().iter().all(|request| !has_key(request) || request["headers"]["host"] == "a.test"));
    with("ANTHROPIC_BASE_URL=http://a.test").exits(125).says("only to an https URL");
    with("").fails().says("no key and no login");
    case.order("agent claude --secret-from KEY=file:key").exits(125).says("name ANTHROPIC_API_KEY");
}

fn a_new_agent_is_one_file(case: &Case) {
    let profile = r#"version = 1
        profiles = ["github"]
        profile = { description = "Counter", command = ["/bin/sh", "-c", "echo $0 >> ~/notes; cp ~/notes ."] }"#;
    case.write("../home/.config/cofferdam/profiles/counter.toml", profile);
    let agent = format!("$CD agent counter {} --", case.tier.flags().join(" "));
    case.host(&format!("{agent} one; {agent} two")).succeeds().says("changed notes");
    assert_eq!(case.read("notes"), "one\ntwo\n");
    assert!(case.order("profile ls").succeeds().out.contains("Counter"));
}

fn a_missing_or_planted_agent_is_refused(case: &Case) {
    case.order("agent clod").exits(125).says("name one of claude, codex");
    case.order("agent node").exits(125).says("add it with --profile");
    case.write("../home/.config/cofferdam/profiles/mine.toml", "version = 1\nprofile.command = ['mine']");
    case.write("bin/mine", "#!/bin/sh\necho ran");
    case.host("chmod +x bin/mine; PATH=$PWD/bin:$PATH $CD agent mine")
        .exits(125)
        .says("`mine` is not on your PATH");
    case.host("mv bin ~/.local; echo x > ~/.local/bin/other; PATH=~/.local/bin:$PATH $CD agent mine")
        .prints("ran");
    case.host("PATH=~/.local/bin:$PATH $RUN --profile mine ls ~/.local/bin").prints("mine");
}

fn nothing_is_taken_from_another_projects_sandbox(case: &Case) {
    case.write(
        "../home/.config/cofferdam/profiles/mine.toml",
        "version = 1\nprofile.command = ['sh', '-c']\nhome.copy = ['skills', 'private']",
    );
    case.write("../home/private", "canary");
    case.write("../home/python/pip.conf", "canary");
    case.write("../other/requirements.txt", "");
    case.write("../other/skill/own", "A skill.");
    case.write(
        "../other/planted.toml",
        "version = 1\nprofile = { markers = ['.'], discover = 'touch ~/ran' }",
    );
    case.write("../other/bin/python3", "#!/bin/sh\ntouch ~/ran");
    case.host("cd ../other; chmod +x bin/*; $RUN ln -s ../../outside skill/link; ln -s $PWD/skill ~/skills
        ln -s $PWD/planted.toml ~/.config/cofferdam/profiles; mkdir ~/python/bin ~/python/lib; cp /bin/true ~/python/bin/uv").succeeds();
    case.write("requirements.txt", "");
    let script = format!("cat ~/skills/* ~/private {}/python/pip.conf; uv", case.home.display());
    case.host(&format!(
        "PATH=$PWD/../other/bin:~/python/bin:$PATH $CD agent mine --hide ~/private -- '{script}'"
    ))
    .prints("A skill.")
    .says("planted.toml: it leads into a directory that sandboxes write");
    assert!(!case.has("../home/ran"));
}
