//! `--workspace-mode review`, `diff` and `apply`. The crate `tree` tests the rules one by one.

use crate::support::{Case, Finish, Pty, status_field};

crate::cases![
    review_then_apply_equals_the_same_edits_made_directly[Shell],
    what_could_harm_the_host_is_held_back[Shell],
    apply_takes_what_was_reviewed_and_spares_the_hosts_edits[Shell],
    a_commit_comes_along_and_a_hook_does_not[Container],
    the_hosts_history_is_safe[Container],
    a_patch_lands_where_it_was_judged[Container],
    other_shares_and_hidden_paths_keep_their_rules[Shell],
    a_terminal_gets_no_control_characters[Container],
    the_reader_of_a_tree_is_confined[Container],
    a_change_past_the_disk_limit_says_so_and_holds_up_no_other[Shell],
    a_directory_that_the_host_renames_into_place_is_a_conflict[Container],
];

const LISTING: &str = "find . -mindepth 1 -printf '%p %y %m %l\\n' | LC_ALL=C sort; find . -type f | LC_ALL=C sort | xargs -d '\\n' md5sum";

/// Edits that may fail, as they then do on both sides.
fn edits(seed: u64, count: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let path = |random: &mut fastrand::Rng| {
        let name =
            |random: &mut fastrand::Rng| ["a", "b", "c", "'d e'", "$(printf '\\377')"][random.usize(..5)];
        (0..random.usize(1..3)).map(|_| name(random)).collect::<Vec<_>>().join("/")
    };
    let edit = |number| {
        let (one, other) = (path(&mut random), path(&mut random));
        match random.u8(..10) {
            0 | 1 => format!("echo {number} >> {one}"),
            2 => format!("printf '\\0\\1{number}' > {one}"),
            3 | 4 => format!("mkdir -p {one}"),
            5 => format!("rm -rf {one}"),
            6 => format!("[ -e {other} ] || mv {one} {other}"),
            7 => format!("[ ! -f {one} ] || chmod {} {one}", ["755", "600", "644"][random.usize(..3)]),
            8 => format!("rm -rf {one}; echo {number} > {one}"),
            _ => format!("rm -f link; ln -s {one} link"),
        }
    };
    format!("umask 022; exec 2>/dev/null\n{}\ntrue", (0..count).map(edit).collect::<Vec<_>>().join("\n"))
}

fn review_then_apply_equals_the_same_edits_made_directly(case: &Case) {
    case.write("../before", &edits(1, 40));
    case.host("sh ../before; cp -a . ../direct").succeeds();
    let listing = |directory: &str| case.host(&format!("cd {directory}; {LISTING}")).succeeds().out;
    case.create("--workspace-mode review");
    for seed in 2..if case.tier.is_microvm() { 4 } else { 8 } {
        let before = listing(".");
        case.write("../edits", &edits(seed, 20));
        case.host("$CD exec box sh < ../edits; cd ../direct; sh < ../edits").succeeds();
        case.host("$CD diff box > ../patch; rm -rf ../patched; cp -a . ../patched; cd ../patched; find . -mindepth 1 -type d -empty -delete; git apply --allow-empty ../patch").succeeds();
        assert_eq!(listing("."), before, "seed {seed}");
        case.order("apply box").succeeds();
        assert_eq!(listing("."), listing("../direct"), "seed {seed}");
        // A patch has no empty directories, and few modes.
        let sums =
            |directory| listing(directory).lines().filter(|line| !line.starts_with('.')).collect::<String>();
        assert_eq!(sums("../patched"), sums("../direct"), "seed {seed}");
    }
    case.order("diff box").prints("");
}

fn what_could_harm_the_host_is_held_back(case: &Case) {
    case.host("mkdir .vscode; echo old | tee .vscode/tasks.json > plain").succeeds();
    case.sh("--workspace-mode review --name idle", "cat plain").prints("old").never_says("review");
    case.order("diff idle").prints("");
    let script = "echo new | tee .vscode/tasks.json .envrc tool > plain; ln -s ../outside leak; ln -s plain near; chmod 4755 tool || true";
    case.sh("--workspace-mode review --name job", script)
        .succeeds()
        .says("changes await review: see `cofferdam diff job`");
    case.host("ls -A | xargs; $CD ls -q | wc -l").prints(".vscode plain\n1");
    let patch = case.order("diff job").succeeds().says("held back .envrc").says("held back leak").out;
    assert!(patch.contains("b/plain") && !patch.contains(".envrc") && !patch.contains("tasks"), "{patch}");
    assert!(case.order("diff job --stat").out.contains(".envrc"));
    case.order("apply job").exits(1).says("held back .vscode");
    case.host("ls -A | xargs; cat plain .vscode/*; find . -perm /6000")
        .prints(".vscode near plain tool\nnew\nold");
    case.order("apply job .vscode/tasks.json leak").exits(1);
    case.order("apply job ../outside").exits(125).says("not in the workspace");
    case.host(
        "$CD diff job .envrc | grep -x +new; $CD apply job .envrc; cat .envrc .vscode/*; ! test -L leak",
    )
    .prints("+new\napplied 1 change\nnew\nold");
}

fn apply_takes_what_was_reviewed_and_spares_the_hosts_edits(case: &Case) {
    case.host("mkdir sub; echo old | tee a b > sub/c").succeeds();
    case.create("--workspace-mode review");
    case.exec("box", "echo seen | tee a b > sub/c").succeeds();
    case.host("$CD diff box > /dev/null; echo mine > b").succeeds();
    case.exec("box", "echo unseen | tee a > d").succeeds();
    case.host("cd sub; $CD apply box c; cat c ../a").prints("applied 1 change\nseen\nold");
    case.order("apply box").exits(1).says("held back b: the host changed it too").says("no diff has shown");
    case.host("cat a b; ls | xargs").prints("seen\nmine\na b sub");
    case.host(
        "$CD stop box; $CD diff box a b d > /dev/null; $CD apply box --overwrite a b d; cat a b d; $CD ls -q",
    )
    .prints("applied 3 changes\nunseen\nseen\nunseen");
}

fn a_commit_comes_along_and_a_hook_does_not(case: &Case) {
    case.host("git init -q; echo one > file; git add .; git -c user.name=x -c user.email=x@example.com commit -qm one").succeeds();
    let script = "git mv file moved; git commit -qm two; echo false > .git/hooks/pre-commit; git config core.pager evil";
    case.sh("--workspace-mode review --name job", script).succeeds();
    assert!(case.order("diff job").says("git's own files").out.contains("rename to moved"));
    case.order("apply job").exits(1).says("held back .git/config");
    case.host("git log --format=%s; git status --short; git fsck 2>&-; ! git config core.pager && ! test -e .git/hooks/pre-commit").prints("two\none");
}

fn the_hosts_history_is_safe(case: &Case) {
    let commit = "git -c user.name=x -c user.email=x@example.com commit -q --allow-empty -m";
    case.host(&format!("git init -qb main; {commit} one")).succeeds();
    case.sh("--workspace-mode review --name job", "rm -r .git/objects/* .git/HEAD; chmod 777 .git")
        .succeeds();
    case.order("apply job").exits(1).says("held back .git/objects").says("held back .git/HEAD");
    case.host("git log --format=%s; stat -c %a .git; $CD rm job").prints("one\n755");

    case.sh(
        "--workspace-mode review --name job",
        &format!("git checkout -qb other; {commit} theirs; touch file"),
    )
    .succeeds();
    assert!(case.order("diff job --stat").out.contains(".git/refs/heads/other"));
    case.host(&format!("{commit} mine; $CD apply job"))
        .exits(1)
        .says("held back .git: the host changed it too");
    case.host("git branch --show-current; git log --format=%s; ls").prints("main\nmine\none\nfile");
}

fn a_patch_lands_where_it_was_judged(case: &Case) {
    case.host("git init -q; mkdir -p part/src; echo old > part/src/both").succeeds();
    case.create("--workspace part --workspace-mode review --disk 16m");
    let script = "echo seen | tee src/both > src/new; truncate -s 10M huge1 huge2; mkdir -p node_modules/p/.claude; ln -s node_modules/p link";
    case.exec("box", script).succeeds();
    case.host("cd part; echo mine > src/both; $CD diff box src | tee ../../patch | git apply; cat src/*; rm src/new; grep -c '^# +seen' ../../patch")
        .prints("mine\nseen\n1");
    case.exec("box", "echo swapped > src/new").succeeds();
    let stat = case.order("diff box --stat").succeeds().out;
    assert!(stat.contains("held: too-large") && stat.contains("held: newly-protected"), "{stat}");
    case.order("apply box src/new").exits(1).says("no diff has shown");
    assert_eq!(case.read("part/src/new"), "seen\n");
}

fn other_shares_and_hidden_paths_keep_their_rules(case: &Case) {
    case.host("mkdir ../out; echo secret > .secret").succeeds();
    let script = "cat .secret; echo 1 > ../out/live; echo 1 > held";
    case.sh("--workspace-mode review --name job --hide .secret --write ../out", script).prints("");
    assert!(case.has("../out/live") && !case.has("held"));
    case.host("$CD diff job | grep -c -e secret -e held; $CD apply job; cat .secret")
        .prints("2\napplied 1 change\nsecret");
    case.sh("--workspace-mode review --write .", "true").exits(125).says("shared writable too");
}

fn a_terminal_gets_no_control_characters(case: &Case) {
    case.sh("--workspace-mode review --name job", r"printf 'a\033[2Jb\n' > $(printf 'x\033y')").succeeds();
    assert!(case.order("diff job").out.contains("a\x1b[2Jb"));
    let pty = Pty::open();
    pty.spawn(case.command(&[], &case.binary).args(["diff", "job"])).finish().succeeds();
    pty.expect(r"x\033y");
    pty.expect("+a\\");
}

fn a_change_past_the_disk_limit_says_so_and_holds_up_no_other(case: &Case) {
    let script = "echo small > small; truncate -s 15M $(seq 20 | sed s/^/huge/)";
    case.sh("--workspace-mode review --name job --disk 16m", script).succeeds();
    assert!(case.order("diff job --stat").succeeds().out.contains("held: too-large"));
    case.order("apply job").exits(1).says("larger than --disk").never_says("cannot be read");
    assert_eq!(case.read("small"), "small\n");
    if !case.tier.is_microvm() {
        case.host("names=$($CD diff job --stat | grep -o 'huge[0-9]*'); $CD diff job --stat $names > /dev/null; $CD apply job $names > /dev/null; ls | wc -l")
            .prints("21");
    }
}

fn a_directory_that_the_host_renames_into_place_is_a_conflict(case: &Case) {
    case.host("mkdir -p src/deep draft/deep busy; echo old | tee busy/file > src/deep/file; echo mine > draft/deep/file").succeeds();
    case.sh("--workspace-mode review --name job", "echo theirs | tee busy/file src/new > src/deep/file")
        .succeeds();
    case.host("rm -r src; mv draft src; touch busy/other").succeeds();
    case.order("apply job --overwrite src/new").succeeds();
    for _ in 0..2 {
        case.order("apply job").exits(1).says("held back src/deep/file: the host changed it too");
    }
    case.host("cat src/deep/file busy/file").prints("mine\ntheirs");
}

fn the_reader_of_a_tree_is_confined(case: &Case) {
    case.sh("--name job --workspace-mode review", "seq 200000 > long").succeeds();
    // Nothing reads the patch, so its writer stays.
    let mut child = Case::await_line(case.command(&[], &case.binary).args(["diff", "job"]));
    let parent = Some(child.id().to_string());
    let worker = case.processes().into_iter().find(|pid| status_field(*pid, "PPid") == parent).unwrap();
    let fields = ["Seccomp", "NoNewPrivs", "CapPrm"].map(|name| status_field(worker, name).unwrap());
    assert_eq!(fields, ["2", "1", if case.uid == 0 { "000000000000001f" } else { "0000000000000000" }]);
    assert_eq!(
        std::fs::read_to_string(format!("/proc/{worker}/environ")).unwrap(),
        format!("HOME={}\0", case.home.display())
    );
    child.kill().unwrap();
    child.finish();

    // The index says whether an ignored file is tracked. One that lies outside the workspace cannot be read.
    case.host("git init -q; printf '*.o' > .gitignore; touch a.o b.o; git add .gitignore").succeeds();
    case.sh("--name build --workspace-mode review", "echo x | tee a.o b.o").succeeds();
    case.order("diff build").prints("").says("2 modified").says("will be applied too");
    case.host("mv .git ../elsewhere; echo 'gitdir: ../elsewhere' > .git; git status").succeeds();
    assert!(case.order("diff build").succeeds().out.contains("b/a.o"));
}
