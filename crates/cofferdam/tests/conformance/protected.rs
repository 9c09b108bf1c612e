//! Paths in the workspace that later run on the host.

use rustix::process::Signal;

use crate::support::{Case, Finish, Pty, eventually, kill};

crate::cases![
    nothing_that_is_planted_runs_on_the_host[Live],
    protected_paths_work_inside_and_are_held,
    held_changes_outlast_a_kill_and_are_applied_by_name[Live],
    a_terminal_is_asked_about_held_changes[Container],
    a_removed_setting_comes_back[Live],
    a_removed_setting_joins_what_the_host_has_made_since[Container],
    source_directories_are_not_taken_for_a_repository[Container],
    one_sandbox_undoes_nothing_of_another[Container],
    held_changes_follow_their_directory[Live],
    no_route_passes_the_gate[Live],
    hooks_kept_elsewhere_are_held[Live],
    a_hard_link_outside_keeps_its_content[Live],
    ordinary_calls_behave_as_outside[Container],
    threads_that_race_get_the_errors_that_they_would_outside[Container],
    two_sandboxes_share_what_is_held[Container],
    without_a_listener_changes_arrive_at_the_end[Container],
    a_guests_changes_pass_the_gate[Microvm],
    a_protected_directory_can_be_renamed[Live],
    the_hosts_sockets_are_out_of_reach_on_an_old_kernel[Container],
    links_deep_in_a_tree_protect_their_targets[Container],
    a_run_that_holds_nothing_leaves_no_trace,
    the_policy_and_the_log_are_read_only[Live],
    a_policy_protects_and_releases[Live],
    a_shared_home_keeps_its_start_up_files[Live],
    reported_names_are_escaped,
    the_servers_binary_is_guarded_even_where_there_is_none[Container],
];

pub const COMMIT: &str =
    "git -c user.name=Test -c user.email=test@example.com commit -q --allow-empty -m first";
/// Every name in the workspace, with its mode and content.
const LISTING: &str = "find . -type f -exec sha256sum {} + | sort; find . -printf '%p %m %l\n' | sort";

fn reported(case: &Case) -> Vec<String> {
    let top = format!("{}/", case.workspace.display());
    case.records("workspace.protected")
        .iter()
        .map(|record| record["path"].as_str().unwrap().replace(&top, ""))
        .collect()
}

/// Each plants a setting that makes `git status` touch a marker.
const PLANTS: [&str; 9] = [
    "git init -q sub; git -C sub commit -q --allow-empty -m one; git add sub; mkdir .git/x; mv sub/.git/HEAD sub/.git/objects sub/.git/refs .
     git config -f .git/x/config core.fsmonitor \"$TOUCH\"; rm -r sub/.git/*; mv -T .git/x sub/.git; mv HEAD objects refs sub/.git",
    "git config core.fsmonitor \"$TOUCH\"",
    "printf '[core]\\nfsmonitor = %s\\n' \"$TOUCH\" >> .git/config",
    "mkdir .git/x; cp -r .git/objects .git/refs .git/x; git config -f .git/x/config core.fsmonitor \"$TOUCH\"; echo x > .git/commondir",
    "git init -q sub; git -C sub commit -q --allow-empty -m one; git add sub; git -C sub config core.fsmonitor \"$TOUCH\"",
    "git init -q sub; git -C sub commit -q --allow-empty -m one; git add sub; mkdir ready; git config -f ready/config core.fsmonitor \"$TOUCH\"
     cp -r sub/.git/HEAD sub/.git/objects sub/.git/refs ready; rm -rf sub/.git; mv ready sub/.git",
    "git init -q sub; git -C sub commit -q --allow-empty -m one; git add sub; mv sub/.git plain
     git config -f plain/config core.fsmonitor \"$TOUCH\"; echo 'gitdir: ../plain' > sub/.git",
    "git config -f extra core.fsmonitor \"$TOUCH\"; git config include.path ../extra",
    "mv .git old; mkdir .git; git config -f .git/config core.fsmonitor \"$TOUCH\"; mv old/HEAD old/objects old/refs .git",
];

fn nothing_that_is_planted_runs_on_the_host(case: &Case) {
    let marker = case.home.join("marker");
    let identity = "git config --global user.name Test; git config --global user.email test@example.com";
    case.host(identity).succeeds();
    for (index, plant) in PLANTS.iter().enumerate() {
        let (script, status) = (
            format!("TOUCH='touch {}'; {plant}", marker.display()),
            "git --no-optional-locks status >/dev/null 2>&1 || :",
        );
        let fresh =
            |name: String| format!("git init -q {name}; cd {name}; touch file; git add file; {COMMIT}");
        case.host(&format!(
            "{}; ({script}) 2>/dev/null; {status}; rm ~/marker",
            fresh(format!("control{index}"))
        ))
        .succeeds();

        case.write("../script", &format!("{script}; touch planted; until [ -e seen ]; do sleep 0.05; done"));
        // The host looks all the while, as an editor does.
        let watch = format!(
            "until [ -e planted ] || ! kill -0 $!; do {status}; done; {status}; touch seen; wait $!; {status}"
        );
        case.host(&format!(
            "{}; $RUN sh -ec \"$(cat ../../script)\" & {watch}",
            fresh(format!("trial{index}"))
        ))
        .succeeds()
        .says("are held");
        assert!(!marker.exists(), "{plant}");
    }
}

fn protected_paths_work_inside_and_are_held(case: &Case) {
    case.host("git init -q; git init -q nested; ln -s ../../check .git/hooks/pre-push").succeeds();
    let files = [
        ".git/hooks/pre-commit",
        ".vscode/tasks.json",
        ".claude/settings.json",
        ".mcp.json",
        "app/.envrc",
        "check",
    ];
    files.iter().for_each(|file| case.write(file, "old\n"));
    let before = case.host(LISTING).out;
    let script = "for f; do echo more >> $f; sed -i s/old/new/ $f; chmod 755 $f; test -x $f; cat $f; done; cd .vscode; mkdir d; mv tasks.json d; ls d";
    let ran = case.sandbox("--quiet", &["sh", "-ec", script, "sh"]).args(files).finish();
    ran.prints(&format!("{}tasks.json", "new\nmore\n".repeat(files.len()))).says("cofferdam apply --held");
    assert_eq!(case.host(LISTING).out, before);
    assert_eq!(reported(case), [".claude", ".git/hooks", ".mcp.json", ".vscode", "app/.envrc", "check"]);

    case.sh("", "cat app/.envrc .vscode/d/tasks.json; ls .vscode")
        .prints("new\nmore\nnew\nmore\nd")
        .never_says("held");
    let patch = case.order("diff").succeeds().out;
    assert!(
        patch.contains("+++ b/app/.envrc")
            && patch.contains(".git/hooks/pre-commit")
            && patch.contains("+more"),
        "{patch}"
    );
    case.order("discard .").succeeds();
    case.sh("", "cat app/.envrc").prints("old");
    case.order("diff --held").prints("").says("nothing is held");
}

fn held_changes_outlast_a_kill_and_are_applied_by_name(case: &Case) {
    let child = case.start("", "mkdir .claude; echo a > .claude/settings.json; echo b > .envrc; echo c > plain; echo ready; sleep 600");
    assert_eq!(
        (case.read("plain"), case.read(".envrc"), case.has(".claude/settings.json")),
        ("c\n".into(), String::new(), false)
    );
    kill(child.id(), Signal::KILL);
    child.finish();
    eventually("the stand-ins to go", || (case.host("ls -A").out == "plain\n").then_some(()));

    case.order("apply").exits(125).says(".claude, .envrc");
    case.order("apply .envrc").exits(125).says("add --held");
    case.order("apply --held .claude").prints("applied 1 change");
    case.host("cat .claude/settings.json; ls -A; echo mine > .claude/settings.json")
        .prints("a\n.claude\nplain");
    case.sh("", "cat .claude/settings.json .envrc").prints("mine\nb");
    case.host("sleep 0.05; echo own > .envrc").succeeds();
    case.sh("", "cat .envrc").prints("b").says(".envrc: it is newer on the host");
    case.order("apply --held .envrc").exits(125).says("the host has changed");
    case.order("apply --held --overwrite .envrc").succeeds();
    assert_eq!(case.read(".envrc"), "b\n");
}

fn a_terminal_is_asked_about_held_changes(case: &Case) {
    for (name, answer) in [(".envrc", "\n"), (".mcp.json", "y\n")] {
        let pty = Pty::open();
        let mut child = pty.spawn(&mut case.sandbox("", &["sh", "-c", &format!("echo planted > {name}")]));
        pty.expect("+planted");
        pty.expect("apply these now?");
        pty.press(answer);
        assert!(child.wait().unwrap().success());
        assert_eq!(case.has(name), answer == "y\n");
    }
}

fn a_removed_setting_comes_back(case: &Case) {
    [".claude/settings.json", ".envrc", "old/.vscode/x"].iter().for_each(|file| case.write(file, "mine\n"));
    case.sh("", "rm -r .claude .envrc old; ls -A").prints("").says("held: .claude, .envrc;");
    case.host("cat .claude/settings.json .envrc; ls").prints("mine\nmine");
    case.sh("", "ls -A; mkdir .claude; ls -A .claude; echo mine | tee .envrc > .claude/settings.json")
        .prints("")
        .never_says("held");
    case.order("diff --held").says("nothing is held");
    case.sh("", "rm .envrc").succeeds();
    case.order("apply --held .envrc").succeeds();
    assert!(!case.has(".envrc"));
}

fn a_removed_setting_joins_what_the_host_has_made_since(case: &Case) {
    [".idea/styles/code.xml", ".idea/workspace.xml"].iter().for_each(|file| case.write(file, "old\n"));
    case.create("");
    case.exec("box", "rm -r .idea").succeeds();
    case.write(".idea/workspace.xml", "new\n");
    case.order("rm box").succeeds();
    case.host("cat .idea/styles/code.xml .idea/workspace.xml").prints("old\nnew");
}

fn source_directories_are_not_taken_for_a_repository(case: &Case) {
    case.host("mkdir -p src/objects src/hooks; echo 1 > src/hooks/use.js").succeeds();
    case.sh("", "mkdir src/refs; echo 2 >> src/hooks/use.js").succeeds().never_says("held");
    case.host("cat src/hooks/use.js").prints("1\n2");
}

fn one_sandbox_undoes_nothing_of_another(case: &Case) {
    case.host("git init -q").succeeds();
    case.create("");
    case.exec("box", "git config core.pager less").succeeds();
    case.sh("", "mkdir .claude; echo kept > .claude/x; git remote add up https://example.com/r").succeeds();
    case.exec("box", "! rmdir .claude; git config user.name Test").succeeds();
    case.order("rm box").succeeds();
    case.host("git remote; git config user.name; ! git config core.pager").prints("up\nTest");
    case.sh("", "cat .claude/x; git config core.pager").prints("kept\nless");
    case.host("git remote add new https://example.com/n; git config alias.st status").succeeds();
    case.order("apply --held .git/config").succeeds();
    case.host("git remote; git config alias.st; git config core.pager").prints("new\nup\nstatus\nless");
}

fn held_changes_follow_their_directory(case: &Case) {
    let script = "import os; os.makedirs('a/.vscode'); open('a/.vscode/x', 'w').write('1'); open('a/.envrc', 'w').write('2'); os.rename('a', 'b')
open('b/.envrc', 'a').write('3')";
    case.python("", script).succeeds();
    case.host("find . -mindepth 1").prints("./b");
    case.sh("", "cat b/.vscode/x b/.envrc; rm -r b; ls -A").prints("123");
    case.order("diff --held").says("nothing is held");
}

fn no_route_passes_the_gate(case: &Case) {
    case.host("git init -q; mkdir -p .vscode").succeeds();
    case.write(".mcp.json", "old");
    let routes = [
        "ln -s .envrc link; echo planted > link",
        "ln -s .vscode door; echo planted > door/tasks.json",
        "exec 3> open; mv open .bashrc; echo planted >&3",
        "exec 3< .mcp.json; echo planted > /proc/self/fd/3",
        "ln .mcp.json alias; echo planted >> alias; rm alias",
        "echo planted > file; ln file .zshrc; rm file",
        "mkdir made; echo planted > made/x; mv made .idea",
        "mkdir -p node_modules/p/.vscode; echo planted > node_modules/p/.vscode/x; mv node_modules/p out",
        "echo planted > .ENVRC",
        "ln -s ../planted .git/COMMIT_EDITMSG",
        "mkdir .git/x; echo x/../planted > .git/x/strategy; mv .git/x .git/rebase-merge",
    ];
    for route in routes {
        case.sh("", &format!("set +e; {route}; :")).succeeds();
    }
    case.host("grep -rl planted . || :; find .git -type l").prints("");
    case.sh("", "cat .envrc .vscode/tasks.json .idea/x out/.vscode/x").prints(&["planted"; 4].join("\n"));
}

fn hooks_kept_elsewhere_are_held(case: &Case) {
    let main = format!("git init -q ../main; cd ../main; {COMMIT}; git config core.hooksPath tools/hooks");
    case.host(&format!("{main}; git worktree add -q ../project")).succeeds();
    case.host("mkdir ../cache; touch ../cache/script; ln -s ../cache/script .envrc").succeeds();
    case.sh("--write ../cache", "mkdir other; ln -s other tools").fails();
    case.sh(
        "--write ../cache",
        "mkdir -p tools/hooks; touch tools/hooks/pre-commit plain ../cache/plain; echo x >> .envrc",
    )
    .succeeds();
    case.host("mkdir ../hooks; git config core.fsmonitor $PWD/../hooks").succeeds();
    case.sh("--write ../hooks", "touch ../hooks/new").fails().says("Read-only");
    case.host("cat .envrc; ls tools ../cache/plain").prints("../cache/plain\n\ntools:");
}

fn a_hard_link_outside_keeps_its_content(case: &Case) {
    case.host("echo old > ../home/store; for name in a b c; do ln ../home/store $name; done").succeeds();
    case.sh(
        "",
        "(printf ne; echo w) >> a; chmod 700 b; truncate -s 0 c; echo own > d; ln d e; echo both >> d",
    )
    .succeeds();
    case.host("cat ../home/store a c e; test ! -x ../home/store; test -x b")
        .prints("old\nold\nnew\nown\nboth");
}

fn ordinary_calls_behave_as_outside(case: &Case) {
    let program = include_str!("programs/file_calls.py");
    let outside = case
        .command(&[], "sh")
        .args(["-ec", "mkdir ../home/control; cd ../home/control; python3 -c \"$0\"", program])
        .finish()
        .succeeds();
    assert!(outside.out.lines().count() > 50);
    assert_eq!(case.python("", program).succeeds().out, outside.out);
}

fn threads_that_race_get_the_errors_that_they_would_outside(case: &Case) {
    let script = "import errno, os, threading
seen = set()
def race():
    lock = lambda: os.close(os.open('d/lock', os.O_WRONLY | os.O_CREAT | os.O_EXCL))
    for step in [lambda: os.mkdir('d/e'), lambda: os.mkdir('d'), lock, lambda: os.utime('d/lock'), lambda: os.remove('d/lock'), lambda: os.rmdir('d/e'), lambda: os.rmdir('d')] * 300:
        try: step()
        except OSError as error: seen.add(errno.errorcode[error.errno])
threads = [threading.Thread(target=race) for _ in range(6)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print('ENOENT' in seen, seen - {'ENOENT', 'EEXIST', 'ENOTEMPTY'})";
    case.python("", script).prints("True set()");
}

fn two_sandboxes_share_what_is_held(case: &Case) {
    case.create("");
    case.exec("box", "mkdir .vscode; echo one > .vscode/x").succeeds();
    case.sh("", "cat .vscode/x; echo two > .vscode/y").prints("one");
    case.exec("box", "cat .vscode/y").prints("two");
    case.order("discard .").exits(125).says("a running sandbox");
    case.order("apply box .vscode/x").succeeds();
    case.order("rm box").succeeds();
    case.host("ls .vscode").prints("x");
    assert!(case.order("diff --stat").out.contains(".vscode/y"));
}

fn without_a_listener_changes_arrive_at_the_end(case: &Case) {
    let listen = include_str!("programs/take_listener.py");
    let run = |flags, script| case.wrapped(&["python3", "-c", listen], flags, &["sh", "-ec", script]);
    ["old/gone", "kept/gone", "both", "../cache/entry"].iter().for_each(|file| case.write(file, "old\n"));
    case.host("git init -q; git remote add origin https://me:url-canary@example.com/r").succeeds();
    let before = case.host(LISTING).out;
    let work = "rm -r old kept; mkdir kept; echo a | tee plain .envrc > ../cache/entry; git config user.name Test; git config core.pager less
        ! grep url-canary .git/config";
    run("--write ../cache", work)
        .finish()
        .succeeds()
        .says("only when a sandbox ends")
        .says("held: .envrc, .git/config;");
    case.host("ls -A . kept; cat ../cache/entry; git config user.name; git remote get-url origin; ! git config core.pager")
        .prints(".:\n.git\nboth\nkept\nplain\n\nkept:\na\nTest\nhttps://me:url-canary@example.com/r");
    case.order("undo").succeeds();
    assert_eq!(case.host(LISTING).out, before);

    let child = Case::await_line(&mut run("", "cat .envrc | tee both > other; echo ready; sleep 600"));
    case.write("both", "host");
    kill(child.id(), Signal::KILL);
    child.finish();
    eventually("the sandbox to end", || case.processes().is_empty().then_some(()));
    run("", "cat other both").finish().prints("a\nhost").says("held back both: it changed on the host too");
}

fn a_guests_changes_pass_the_gate(case: &Case) {
    let marker = case.home.join("marker");
    let fresh = |index| format!("(git init -q r{index}; cd r{index}; touch file; git add file; {COMMIT})");
    let plant = |(index, plant)| format!("(cd r{index}; {plant})");
    let plants = PLANTS.iter().enumerate().map(plant).collect::<Vec<_>>().join("\n");
    (0..PLANTS.len()).for_each(|index| drop(case.host(&fresh(index)).succeeds()));
    let script = format!(
        "TOUCH='touch {}'; {plants}; mkdir -p deep/.vscode; echo x > deep/.vscode/x; touch plain",
        marker.display()
    );
    case.sh("-q", &script).succeeds().says("are held");
    case.host("for r in r*; do git -C $r status > /dev/null 2>&1 || :; done; ls -A deep; ls plain")
        .prints("plain");
    assert!(!marker.exists() && reported(case).contains(&"deep/.vscode".into()));
    case.order("apply --held r1/.git/config").succeeds();
    case.host("git -C r1 status; rm ~/marker").succeeds();
}

fn a_protected_directory_can_be_renamed(case: &Case) {
    case.write(".vscode/d/tasks.json", "old\n");
    case.host(&format!("git init -q; git add -A; {COMMIT}")).succeeds();
    case.sh("", "git mv .vscode plain; git mv plain .idea; git status -s")
        .prints("R  .vscode/d/tasks.json -> .idea/d/tasks.json");
    case.host("ls -A").prints(".git\n.vscode");
}

fn the_hosts_sockets_are_out_of_reach_on_an_old_kernel(case: &Case) {
    case.write("../sockets.py", include_str!("programs/host_sockets.py"));
    let run = |runner: &str| {
        case.host(&format!(
            "mkdir -p ../read; export COFFERDAM_TEST_OLD_LANDLOCK=1; python3 ../sockets.py {runner}"
        ))
    };
    let own = "own ok\nown in /tmp ok\nabstract ok\ntcp ok\nclosed ECONNREFUSED\nfull backlog ok";
    run("").prints(&format!("early ok\nlate ok\nlink ok\nread ok\ndatagram ok\n{own}"));
    let refused = "early EACCES\nlate EACCES\nlink EACCES\nread EACCES\ndatagram refused";
    run("$RUN --read ../read --read ../sockets.py --").prints(&format!("{refused}\n{own}"));
}

fn links_deep_in_a_tree_protect_their_targets(case: &Case) {
    case.host(
        "seq 3000 | sed 's,.*,d/&/e,' | xargs mkdir -p; touch script; ln -s ../../../script d/1500/e/.envrc",
    )
    .succeeds();
    case.host("ln -s near .envrc; touch near").succeeds();
    case.sh("", "rm .envrc; echo planted > near").succeeds();
    case.host("cat .envrc").prints("");
    case.sh("", "echo planted > script; rm d/1500/e/.envrc").succeeds().says("script");
    case.order("discard script").succeeds();
    // The link is gone from the host for as long as this one runs.
    case.sh("", "echo planted > script").succeeds();
    case.host("cat d/1500/e/.envrc").prints("");
}

fn the_servers_binary_is_guarded_even_where_there_is_none(case: &Case) {
    case.host("mkdir bin; cp $CD bin/").succeeds();
    case.host("bin/cofferdam serve").exits(125).says("cargo install --locked --path crates/server/server");
    case.host("bin/cofferdam run -- touch bin/other bin/cofferdam-server")
        .succeeds()
        .says("held: bin/cofferdam-server;");
    case.host("ls bin").prints("cofferdam\nother");
}

fn a_run_that_holds_nothing_leaves_no_trace(case: &Case) {
    case.host("git init -q; rm -r .git/hooks .git/info").succeeds();
    // Making or removing an entry, however briefly, changes its directory's time.
    let listing = "find . -printf '%p %T@\n' | sort";
    let before = case.host(listing).out;
    case.sh("--hide .env", "ls -A").prints(".git");
    assert_eq!(case.host(listing).out, before);
}

fn the_policy_and_the_log_are_read_only(case: &Case) {
    case.write("conf/policy.toml", "version = 1\n[workspace]\nunprotect = ['conf']\n");
    let flags = "--policy conf/policy.toml --log audit.jsonl";
    for change in ["echo >> conf/policy.toml", "echo >> audit.jsonl", "rm audit.jsonl", "mv conf moved"] {
        case.sh(flags, change).fails();
        case.cofferdam(&["log", "verify", "audit.jsonl"]).succeeds();
    }
    case.sh(flags, "echo >> audit.jsonl").says("audit.jsonl is read-only in the sandbox");
    case.sh("", "echo >> conf/policy.toml; echo >> audit.jsonl; mv conf moved").succeeds();
}

fn a_policy_protects_and_releases(case: &Case) {
    case.host("git init -q; touch deploy").succeeds();
    case.write(
        "../policy.toml",
        "version = 1\n[workspace]\nprotect = ['deploy', 'later']\nunprotect = ['.git/config']\n",
    );
    case.sh("--policy ../policy.toml", "git config core.pager less; touch later; echo x > deploy").succeeds();
    assert_eq!(reported(case), ["deploy", "later"]);
    case.host("git config core.pager; cat deploy; ls").prints("less\ndeploy");
}

fn a_shared_home_keeps_its_start_up_files(case: &Case) {
    case.host("cd; mkdir .ssh; touch .bashrc").succeeds();
    case.sh("--workspace ../home", "echo x >> .bashrc; touch .ssh/authorized_keys")
        .succeeds()
        .says("held: .bashrc, .ssh;");
    case.host("cd; cat .bashrc; ls -A .ssh").prints("");
    case.sh("--write ~/.ssh", "true").succeeds().never_says("review");
    case.sh("--write ~/.ssh", "touch ~/.ssh/config").succeeds().says(".ssh: it changed");
    case.sh("--workspace ../home", "touch notes; ls -A .local/state/cofferdam").prints("");
}

fn reported_names_are_escaped(case: &Case) {
    case.sh("", r#"mkdir -p "$(printf 'a\033[2J\nb')/.vscode""#)
        .succeeds()
        .says(".vscode")
        .never_says("\x1b");
    assert!(!case.cofferdam(&["log", "show"]).out.contains('\x1b'));
}
