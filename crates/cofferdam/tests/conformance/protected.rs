//! Paths in the workspace that later run on the host.

use crate::support::{Case, Finish};

crate::cases![
    git_works,
    git_works_in_a_linked_worktree[Live],
    git_works_in_a_submodule[Live],
    a_forged_git_file_shares_nothing[Live],
    hooks_kept_elsewhere_are_read_only[Live],
    existing_paths_are_read_only[Live],
    the_git_directory_cannot_be_swapped[Live],
    a_refused_git_command_is_explained[Live],
    new_paths_are_reported,
    a_directory_that_hides_its_contents_is_reported[UserCaller, Live],
    no_placeholder_ever_appears,
    the_policy_and_the_log_are_read_only[Live],
    a_policy_protects_and_releases[Live],
    a_shared_home_keeps_its_start_up_files[Live],
    reported_names_are_escaped,
    the_servers_binary_is_guarded_even_where_there_is_none[Container],
];

const COMMIT: &str = "git -c user.name=Test -c user.email=test@example.com commit -q --allow-empty -m first";

fn reported(case: &Case) -> Vec<String> {
    let top = format!("{}/", case.workspace.display());
    case.records("workspace.protected")
        .iter()
        .map(|record| record["path"].as_str().unwrap().replace(&top, ""))
        .collect()
}

fn git_works(case: &Case) {
    case.write("sub/file", "");
    case.sh("", "git init -q && git add -A && git commit -qm one").succeeds().says("review .git: it is new");
    let script =
        "git mv sub/file moved; git checkout -qb next; git commit -qm two; git gc -q; git status --short";
    case.sh("", script).prints("").never_says("review");
    case.host("git fsck --strict; git log --format=%s; git status --short").prints("two\none");
}

fn git_works_in_a_linked_worktree(case: &Case) {
    case.host(&format!(
        "git init -q ../main; cd ../main; {COMMIT}; touch private; git worktree add -q ../project"
    ))
    .succeeds();
    case.sh("", "touch file; git add -A; git commit -qm second; test ! -e ../main/private")
        .succeeds()
        .never_says("review");
    case.host("git -C ../main log --format=%s project").prints("second\nfirst");
    for path in
        [".git", "../main/.git/config", "../main/.git/hooks/new", "../main/.git/worktrees/project/commondir"]
    {
        case.sh("", &format!("echo x >> {path}")).fails().says("Read-only file system");
    }
    case.sh("--workspace-mode read-only", "git log -1 --format=%s; ! git tag new").prints("second");
}

fn git_works_in_a_submodule(case: &Case) {
    let add = "git -c protocol.file.allow=always submodule -q add ../library";
    case.host(&format!("git init -q ../library; (cd ../library; {COMMIT}); git init -q; {add}")).succeeds();
    case.host("cd library; $RUN git commit -q --allow-empty -m second; git log -1 --format=%s")
        .prints("second");
    case.sh("", "echo x >> .git/modules/library/config").fails().says("Read-only file system");
}

fn a_forged_git_file_shares_nothing(case: &Case) {
    case.host(&format!("git init -q ../victim; cd ../victim; {COMMIT}; git worktree add -q ../other"))
        .succeeds();
    case.write("fake/worktrees/w/gitdir", &format!("{}/.git\n", case.workspace.display()));
    case.write("fake/worktrees/w/commondir", "../../../../victim/.git\n");
    for target in ["../victim/.git", "../victim/.git/worktrees/other", "fake/worktrees/w"] {
        case.write(".git", &format!("gitdir: {target}\n"));
        case.sh("", "test -e ../victim/.git/HEAD").exits(1);
    }
    case.host("cd ../other; $RUN test -e ../victim/.git/HEAD").succeeds();
}

fn hooks_kept_elsewhere_are_read_only(case: &Case) {
    let main = format!("git init -q ../main; cd ../main; {COMMIT}; git config core.hooksPath tools");
    case.host(&format!("{main}; git worktree add -q ../project")).succeeds();
    case.host("mkdir tools ../cache; touch ../cache/script; ln -s ../cache/script .envrc").succeeds();
    for change in ["touch tools/pre-commit", "echo x >> .envrc"] {
        case.sh("--write ../cache", change).fails().says("Read-only file system");
    }
    case.sh("--write ../cache", "touch plain ../cache/plain").succeeds();
}

fn existing_paths_are_read_only(case: &Case) {
    case.host("git init -q; git init -q nested; mkdir -p .git/hooks; ln -s ../../check .git/hooks/pre-push")
        .succeeds();
    let files = [
        ".git/hooks/pre-commit",
        ".git/info/attributes",
        ".vscode/tasks.json",
        ".claude/settings.json",
        ".mcp.json",
        "app/.envrc",
        "check",
    ];
    files.iter().chain(&["plain", ".git/description"]).for_each(|file| case.write(file, "old"));
    let listing = "find . -type f -exec sha256sum {} + | sort; find . -printf '%p %m\n' | sort";
    let before = case.host(listing).out;
    let attempts = r#"for f; do echo x >> $f && echo wrote $f; chmod 777 $f && echo chmod $f; ln $f alias && echo linked $f
        mv $f moved && echo moved $f; rm -f $f && echo removed $f; done; :"#;
    let run = |files: &[&str]| case.sandbox("", &["sh", "-c", attempts, "sh"]).args(files).finish();
    let done = run(&[&files[..], &[".git/config", "nested/.git/config"]].concat()).succeeds().out;
    // gVisor does not pass on the host's refusal of a chmod. The listing shows that there was one.
    assert!(done.lines().all(|line| case.tier.is_gvisor() && line.starts_with("chmod")), "{done}");
    case.host("rm -f moved").succeeds();
    assert_eq!(case.host(listing).out, before);
    run(&["plain"]).prints("wrote plain\nchmod plain\nlinked plain\nmoved plain\nremoved plain");
    case.sh("", "echo new > .git/description").succeeds();
}

fn the_git_directory_cannot_be_swapped(case: &Case) {
    case.host("git init -q; git init -q a/nested; mkdir plain").succeeds();
    let rename = |path| case.python("", &format!("import os; os.rename('{path}', 'moved')"));
    for path in [".git", ".git/hooks", "a", "a/nested", "a/nested/.git"] {
        rename(path).fails().says("Device or resource busy");
    }
    rename("plain").succeeds();
    case.python("", "import os; os.rename('moved', 'a/nested/moved')").succeeds();
}

fn a_refused_git_command_is_explained(case: &Case) {
    case.host("git init -q").succeeds();
    case.sh("", "git remote add origin https://example.com/r")
        .fails()
        .says(".git/config is read-only in the sandbox");
    case.host("git remote").prints("");
    case.host("mkdir src; cd src; $RUN git status").exits(128).says("add --workspace");
}

fn new_paths_are_reported(case: &Case) {
    case.host("git init -q; rm -r .git/hooks").succeeds();
    let script =
        "git init -q deep/er; echo .. > .git/commondir; mkdir .git/hooks .vscode; touch plain deep/.envrc";
    let ran = case.sh("", script).succeeds();
    let expected = [".git/commondir", ".git/hooks", ".vscode", "deep/.envrc", "deep/er/.git"];
    assert_eq!(reported(case), expected);
    expected.iter().fold(ran, |ran, path| ran.says(&format!("review {path}: it is new")));
    case.sh("", "true").succeeds().never_says("review");
}

fn the_servers_binary_is_guarded_even_where_there_is_none(case: &Case) {
    case.host("mkdir bin; cp $CD bin/").succeeds();
    case.host("bin/cofferdam serve").exits(125).says("cargo install --locked --path crates/server/server");
    let write = "bin/cofferdam run -- touch bin/other bin/cofferdam-server";
    case.host(write).succeeds().says("review bin/cofferdam-server: it is new").never_says("other");
    case.host(write).fails().says("cofferdam-server': Read-only").never_says("other");
}

fn a_directory_that_hides_its_contents_is_reported(case: &Case) {
    case.sh("", "mkdir -p dark/.git; chmod 111 dark").succeeds().says("review dark");
    case.host("chmod 755 dark").succeeds();
}

fn no_placeholder_ever_appears(case: &Case) {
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
    case.sh("", "echo >> conf/policy.toml; echo >> audit.jsonl; mv conf moved").succeeds();
}

fn a_policy_protects_and_releases(case: &Case) {
    case.host("git init -q; touch deploy").succeeds();
    case.write(
        "../policy.toml",
        "version = 1\n[workspace]\nprotect = ['deploy', 'later']\nunprotect = ['.git/config']\n",
    );
    case.sh(
        "--policy ../policy.toml",
        "git remote add origin https://example.com/r; touch later; echo x > deploy",
    )
    .fails();
    assert_eq!(reported(case), ["later"]);
    case.host("git remote; cat deploy").prints("origin");
}

fn a_shared_home_keeps_its_start_up_files(case: &Case) {
    case.host("cd; mkdir .ssh; touch .bashrc").succeeds();
    for change in ["echo x >> .bashrc", "touch .ssh/authorized_keys"] {
        case.sh("--workspace ../home", change).fails().says("Read-only file system");
    }
    case.sh("--write ~/.ssh", "true").succeeds().never_says("review");
    case.sh("--write ~/.ssh", "touch ~/.ssh/config").succeeds().says(".ssh: it changed");
    case.sh("--workspace ../home", "touch notes; ls -A .local/state/cofferdam").prints("");
}

fn reported_names_are_escaped(case: &Case) {
    case.sh("", r#"mkdir -p "$(printf 'a\033[2J\nb')/.vscode""#).succeeds().says("review").never_says("\x1b");
    assert!(!case.cofferdam(&["log", "show"]).out.contains('\x1b'));
}
