//! Git inside a sandbox gives the results that it would outside.

use crate::protected::COMMIT;
use crate::support::{Case, Finish};

crate::cases![
    git_works,
    an_edit_in_the_second_of_a_commit_is_not_overlooked[Live],
    random_commands_match_a_control[Live, HostDirectories],
    a_clone_works_on_the_host,
    a_path_can_change_between_a_git_file_and_a_directory[Container],
    the_configuration_keeps_what_was_written[Container],
    git_works_under_review,
    inert_settings_come_along_with_a_review[Container],
    a_linked_worktree_is_reviewed_with_its_repository,
    git_works_in_a_linked_worktree[Live],
    git_works_in_a_submodule[Live],
    other_worktrees_are_not_pruned,
    a_forged_git_file_shares_nothing[Live],
    the_callers_preferences_come_in,
    credentials_stay_outside,
    credentials_stay_outside_while_the_host_rewrites_them[Live],
    a_repository_above_the_workspace_is_explained[Live],
];

fn an_edit_in_the_second_of_a_commit_is_not_overlooked(case: &Case) {
    case.host("git init -q; echo 0 > other; git add .").succeeds();
    // The sandbox outlasts that second, or does not.
    for ending in ["sleep 1", "true"] {
        let script = format!(
            "now=$(date +%s); while [ $(date +%s) = $now ]; do sleep 0.02; done
            echo 1 | tee in-place > replaced; git add .; git commit -qm one
            echo 2 > in-place; sed -i s/1/2/ replaced; {ending}"
        );
        case.sh("", &script).succeeds();
        case.host("sleep 1; touch other; git status -s").prints(" M in-place\n M replaced");
        case.sh("", "git status -s").prints(" M in-place\n M replaced");
        case.sh("", "git commit -qam two").succeeds();
    }
}

fn git_works(case: &Case) {
    case.write("sub/file", "");
    case.sh("", "git init -q && git add -A && git commit -qm one").succeeds().never_says("held");
    let script = "git mv sub moved; git checkout -qb next; git commit -qm two; git gc -q; git status --short";
    case.sh("", script).prints("").never_says("review").never_says("held");
    case.host("git fsck --strict; git log --format=%s; git status --short").prints("two\none");
}

const FILES: [&str; 8] = [
    "a",
    "src/b",
    "src/deep/c",
    ".vscode/tasks.json",
    ".husky/pre-push",
    ".envrc",
    "src/.mcp.json",
    ".gitattributes",
];
const BRANCHES: [&str; 3] = ["main", "one", "two"];

fn random_command(random: &mut fastrand::Rng) -> String {
    let (file, branch, number) =
        (random.choice(FILES).unwrap(), random.choice(BRANCHES).unwrap(), random.u8(..));
    match random.u8(..22) {
        0..4 => format!(
            "mkdir -p $(dirname {file}); echo '# {number}' >> {file}; git add -A; git commit -qm {number}"
        ),
        4 => format!("git rm -q {file} && git commit -qm {number}"),
        5..9 => format!("git switch -q {branch}"),
        9 => format!("echo '# {number}' >> a; git commit -qam {number}"),
        10 => format!("git merge -q -m {number} {branch} || git merge --abort"),
        11 => format!("git rebase -q {branch} || git rebase --abort"),
        12 => format!("git cherry-pick {branch} || git cherry-pick --abort"),
        13 => format!(
            "echo '# {number}' >> {file}; git stash -qu; git stash pop -q; git reset -q --hard; git clean -qfd"
        ),
        14 => "git reset -q --hard HEAD~".into(),
        15 => format!("git push -qfu origin {branch}"),
        16 => format!("git pull -q --rebase origin {branch} || git rebase --abort"),
        17 => format!("git branch -m {branch} other; git branch -m other {branch}"),
        18 => format!("git remote add r{number} https://example.com/r; git config core.pager p{number}"),
        19 => "git mv src lib && git commit -qm away && git mv lib src; git commit -qm back".into(),
        20 => format!(
            "git rebase -q --exec 'echo {number} >> a; git commit -qam {number}' HEAD~ || git rebase --abort"
        ),
        _ => "git gc -q --prune=now".into(),
    }
}

fn random_commands_match_a_control(case: &Case) {
    let start = "export GIT_AUTHOR_DATE='@1 +0000' GIT_COMMITTER_DATE='@1 +0000'; set +e";
    let state = "git status --short; git rev-parse HEAD; git ls-files -z | xargs -0 cksum; git config --local -l | sed 's/me:.*@//' | sort";
    case.host("git config --global user.name Test; git config --global user.email test@example.com")
        .succeeds();
    // Git is several times slower under gVisor.
    for seed in 0..if case.tier.is_gvisor() { 1 } else { 3 } {
        let branches = BRANCHES.iter().zip(FILES.chunks(3)).map(|(branch, files)| {
            format!("git switch -qC {branch}; for f in {}; do mkdir -p $(dirname $f); echo '# {branch}' > $f; done; git add -A; git commit -qm {branch}", files.join(" "))
        });
        // With a credential, the sandbox has a veil in place of `.git`.
        let masked = if seed == 1 { "git remote add far https://me:url-canary@example.com/r;" } else { "" };
        let setup = format!(
            "{start}; git init -q -b main; git init -q --bare .git/origin; git remote add origin .git/origin; {masked} {}",
            branches.collect::<Vec<_>>().join("; ")
        );
        case.host(&format!("for top in inside{seed} control{seed}; do mkdir $top; (cd $top; {setup}); done"))
            .succeeds();
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..4 {
            let steps = (0..8).map(|_| {
                format!("({}) >/dev/null 2>&1; echo status $?; {state}", random_command(&mut random))
            });
            let script = format!("{start}; {}", steps.collect::<Vec<_>>().join("\n"));
            let run = |top: &str, runner: &str| {
                case.command(&[], "sh")
                    .args(["-c", &format!("cd {top}{seed}; {runner} sh -c \"$0\""), &script])
                    .finish()
                    .succeeds()
                    .out
            };
            assert_eq!(run("inside", "$RUN"), run("control", ""), "{script}");
        }
        let refs = |top: &str| {
            case.host(&format!("cd {top}{seed}; git fsck --no-dangling; git for-each-ref")).succeeds().out
        };
        assert_eq!(refs("inside"), refs("control"));
    }
}

fn a_clone_works_on_the_host(case: &Case) {
    let library = format!(
        "git init -q -b main library; cd library; {COMMIT}; cd ..; git clone -q --bare library bare; git clone -q bare app; cd app"
    );
    let rest = "git -c protocol.file.allow=always submodule -q add ../bare sub; git commit -qm sub; git push -qu origin main:next";
    case.sh("", &format!("{library}; {rest}")).succeeds().never_says("held");
    case.host("cd app; git status -sb; git -C sub log --format=%s; git submodule status | wc -l; git -C ../bare branch")
        .prints("## main...origin/next\nfirst\n1\n* main\n  next");
}

fn git_works_in_a_linked_worktree(case: &Case) {
    case.host(&format!(
        "git init -q ../main; cd ../main; {COMMIT}; touch private; git worktree add -q ../project"
    ))
    .succeeds();
    case.sh("", "touch file; git add -A; git commit -qm second; git remote add up https://example.com/r; test ! -e ../main/private")
        .succeeds()
        .never_says("held");
    case.host("git -C ../main log --format=%s project; git remote").prints("second\nfirst\nup");
    let paths = ".git ../main/.git/config ../main/.git/hooks/new ../main/.git/worktrees/project/commondir";
    case.sh("", &format!("for path in {paths}; do echo planted >> $path; done")).succeeds();
    case.sh("", "echo planted >> ../main/.git/HEAD").fails();
    case.host("grep -rl planted . ../main || :").prints("");
    case.sh("--workspace-mode read-only", "git log -1 --format=%s; ! git tag new").prints("second");
}

fn a_path_can_change_between_a_git_file_and_a_directory(case: &Case) {
    let worktrees = "for n in $(seq 30); do git worktree add -q --detach w; git -C w status -s; git worktree remove w; done";
    let nested = "git init -q w; git -C w config core.pager less; rm -rf w; git worktree add -q w; git -C w log --format=%s";
    case.sh("", &format!("git init -q; {COMMIT}; {worktrees}; {nested}")).prints("first");
}

fn the_configuration_keeps_what_was_written(case: &Case) {
    case.sh("", "git init -q; echo '# note' >> .git/config; git config user.name Test")
        .succeeds()
        .never_says("held");
    case.host("grep note .git/config").prints("# note");
    case.sh("", "git config a.b c; git config --remove-section core; git config --remove-section user; git config a.b d; git config -l --local")
        .prints("a.b=d");
}

fn git_works_under_review(case: &Case) {
    case.write("src/deep/file", "");
    case.host(&format!(
        "git init -q ../library; (cd ../library; {COMMIT}); git init -q; git add -A; {COMMIT}"
    ))
    .succeeds();
    let add = "git -c protocol.file.allow=always submodule -q add ../library";
    case.sh(
        "--name job --workspace-mode review --read ../library",
        &format!("git mv src lib; {add}; git commit -qm second; git status -s"),
    )
    .prints("");
    case.order("apply job").exits(1).says("held back library/.git");
    case.host("git log -1 --format=%s; git status -s; ls lib/deep .gitmodules")
        .prints("second\n.gitmodules\n\nlib/deep:\nfile");
}

fn inert_settings_come_along_with_a_review(case: &Case) {
    case.host("git init -q").succeeds();
    case.sh(
        "--name inert --workspace-mode review",
        "git remote add up https://example.com/r; git config branch.main.remote up",
    )
    .succeeds();
    case.host("$CD diff inert | grep -c '^# +[^+]'; $CD apply inert; git config branch.main.remote")
        .prints("5\napplied 1 change\nup");
    case.sh("--name mixed --workspace-mode review", "git config user.name Test; git config core.pager less")
        .succeeds();
    case.order("apply mixed").exits(1).says("held back .git/config");
}

fn a_linked_worktree_is_reviewed_with_its_repository(case: &Case) {
    case.host(&format!("git init -q ../main; cd ../main; {COMMIT}; git worktree add -q ../project"))
        .succeeds();
    let work = "touch file; git add -A; git commit -qm second; echo planted > ../main/.git/hooks/pre-push";
    case.sh("--name job --workspace-mode review", work).succeeds();
    case.host("git log --format=%s; ls").prints("first");
    let stat = case.order("diff job --stat").succeeds().out;
    assert!(stat.contains("refs/heads/project") && !case.order("diff job").out.contains("refs/"), "{stat}");
    case.order("apply job").exits(1).says(".git/hooks: it is protected");
    case.host("git fsck --strict; git log --format=%s; git status -s; ! grep -r planted ../main")
        .prints("second\nfirst");
}

fn credentials_stay_outside_while_the_host_rewrites_them(case: &Case) {
    case.host(&format!("git init -q; {COMMIT}; git remote add origin https://me:url-canary@example.com/r"))
        .succeeds();
    let watch = "import os, sys, select
print(flush=True)
seen = 0
while not select.select([0], [], [], 0)[0]:
    for name in ('.git/config', '.git/config.lock'):
        for flags in (os.O_RDONLY, os.O_RDONLY | os.O_CREAT * name.endswith('config')):
            try: file = os.open(name, flags)
            except OSError: continue
            seen += b'url-canary' in os.read(file, 9999)
            os.close(file)
print('seen' if seen else 'unseen', flush=True)
os.system('git config user.name; git log -1 --format=%s')";
    let rewrite = "for n in $(seq 100); do git config user.name N$n; done; cp .git/config .git/config.lock; sleep 0.2; rm .git/config.lock
        git -c user.email=test@example.com commit -q --allow-empty -m later; sleep 0.2";
    let watched = |command: &mut std::process::Command| {
        let child = Case::await_line(command);
        case.host(rewrite).succeeds();
        child.finish().succeeds().out
    };
    for mode in ["write", "read-only", "review"] {
        let out = watched(&mut case.sandbox(&format!("--workspace-mode {mode}"), &["python3", "-c", watch]));
        assert!(
            out == "unseen\nN100\nlater\n" || mode == "review" && out.starts_with("unseen"),
            "{mode}: {out}"
        );
    }
    assert!(watched(case.command(&[], "python3").args(["-c", watch])).starts_with("seen"));
}

fn git_works_in_a_submodule(case: &Case) {
    let add = "git -c protocol.file.allow=always submodule -q add ../library";
    case.host(&format!("git init -q ../library; (cd ../library; {COMMIT}); git init -q; {add}")).succeeds();
    case.host("cd library; $RUN git commit -q --allow-empty -m second; git log -1 --format=%s")
        .prints("second");
    case.sh("", "git -C library config core.pager less").succeeds().says("held: .git/modules/library/config");
    case.host("git -C library config core.pager").exits(1);
}

fn other_worktrees_are_not_pruned(case: &Case) {
    case.host(&format!(
        "git init -q; {COMMIT}; git worktree add -q ../other; git worktree add -q ../gone; rm -r ../gone"
    ))
    .succeeds();
    case.sh("", "git worktree prune; git gc -q; rm -f .git/worktrees/other/HEAD 2>/dev/null || :").succeeds();
    case.host("git -C ../other status --short; ls .git/worktrees/*/HEAD").prints(".git/worktrees/other/HEAD");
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

fn the_callers_preferences_come_in(case: &Case) {
    let work = format!("[includeIf \"gitdir:{}/\"]\npath = work\n", case.workspace.display());
    case.write(
        "../home/.gitconfig",
        &format!("[user]\nname = Test\nemail = home@example.com\n[http]\nextraHeader = private\n{work}"),
    );
    case.write("../home/work", "[user]\nemail = work@example.com\n");
    case.write("../home/.config/git/ignore", ".env\n");
    case.host("git init -q; touch .env file").succeeds();
    let script = "git add -A; git commit -qm one; git log --format='%an %ae' --name-only; ! git config -l | grep private";
    case.sh("", script).prints("Test work@example.com\n\nfile");

    case.host(
        "echo private > ~/secret; ln -s ~/secret list; git config --global core.excludesFile $PWD/list",
    )
    .succeeds();
    case.sh("", "! cat /etc/gitignore").prints("");
}

fn credentials_stay_outside(case: &Case) {
    let header =
        "git config http.https://example.com/.extraheader 'AUTHORIZATION: basic eDpoZWFkZXItY2FuYXJ5'";
    case.host(&format!("git init -q; git remote add origin https://me:url-canary@example.com/r; {header}"))
        .succeeds();
    let look = "! grep -r -e url-canary -e eDpoZWFkZXItY2FuYXJ5 .git; git remote get-url origin | cut -c-21";
    for mode in ["write", "review", "read-only"] {
        case.sh(&format!("--workspace-mode {mode}"), look).prints("https://me:cofferdam_");
    }
    case.sh(
        "",
        &format!(
            "git remote rename origin up; git remote rename up origin; git config user.name Test; {look}"
        ),
    )
    .succeeds()
    .never_says("held");
    case.host("git config user.name").prints("Test");
    if !case.tier.is_microvm() {
        let copy = "git init -q a/b; git -C a/b remote add origin $(git remote get-url origin)";
        case.sh("", &format!("{copy}; ! mv .git a/.git; rm .git/config; ! ln -s x .git/config")).succeeds();
        case.host("! grep -r url-canary a").succeeds();
        let failed_removal = "mv .git/* /tmp/git; chmod 555 .; ! rmdir .git; chmod 755 .; mv /tmp/git/* .git; grep -q '/.git ' /proc/self/mounts";
        if !case.tier.is_gvisor() && case.tier.image.is_none() {
            case.sh("", &format!("mkdir /tmp/git; {failed_removal}")).succeeds();
        }
    }
    case.host("grep -c -e url-canary -e eDpoZWFkZXItY2FuYXJ5 .git/config").prints("2");
}

fn a_repository_above_the_workspace_is_explained(case: &Case) {
    case.host("git init -q; mkdir src; cd src; $RUN git status").exits(128).says("add --workspace");
}
