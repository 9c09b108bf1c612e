//! What a sandbox did to the host's own files can be seen, and put back.

use crate::protected::COMMIT;
use crate::support::{Case, Finish, eventually};

crate::cases![
    a_removed_project_comes_back,
    random_changes_are_undone_in_turn[Container],
    later_edits_are_spared[Live],
    an_edit_while_the_sandbox_runs_is_spared[Live],
    later_commits_are_spared[Container],
    unfinished_and_empty_work_in_git_is_undone[Container],
    a_new_repository_goes_whole[Container],
    work_in_a_submodule_or_on_the_sandboxs_branch_is_spared[Container],
    nothing_hides_a_change_or_blocks_its_undoing[Container],
    an_old_file_does_not_come_back_as_a_hook[Container],
    paths_and_other_directories_can_be_chosen[Container],
    the_journal_outlasts_a_kill[Container, UserCaller],
    what_cannot_be_kept_is_named[Container],
    old_journals_go[Container],
    diff_shows_what_was_done[Container],
];

const LISTING: &str = r"find . -printf '%p %y %m %l\n' -type f -exec cksum {} + | sort";

fn a_removed_project_comes_back(case: &Case) {
    ["src/main.c", ".env", ".vscode/tasks.json", "app/.envrc", "notes"]
        .iter()
        .for_each(|file| case.write(file, file));
    case.host(&format!(
        "git init -q; git add src; {COMMIT}; ln -s notes link; chmod 700 notes; touch -d @5 notes"
    ))
    .succeeds();
    let before = case.host(LISTING).out;
    case.sh("", "rm -rf * .[a-z]*; ls -A").prints("");
    assert!(!case.has(".git") && !case.has("notes"));
    case.order("undo").succeeds().says("to take this back");
    assert_eq!(case.host(LISTING).out, before);
    case.host("git fsck --strict; git log --format=%s; stat -c %Y notes").prints("first\n5");
    case.sh("", "cat .vscode/tasks.json").prints(".vscode/tasks.json");
    assert!(case.order("undo").succeeds().out.starts_with("undid 0 changes"));
}

fn random_change(random: &mut fastrand::Rng) -> String {
    let mut path = || {
        (0..random.usize(1..4)).map(|_| random.choice(["a", "b", "c"]).unwrap()).collect::<Vec<_>>().join("/")
    };
    let (one, other, number) = (path(), path(), random.u16(..));
    match random.u8(..13) {
        0..2 => format!("echo {number} > {one}"),
        2 => format!("echo {number} >> {one}"),
        3 => format!("mkdir -p {one}"),
        4 => format!("rm -rf {one}"),
        5..8 => format!("mv -T {one} {other}"),
        8 => format!("chmod {} {one}", random.choice(["700", "755", "u+x"]).unwrap()),
        9 => format!("ln {one} {other} && echo {number} >> {other}"),
        10 => format!("ln -s nowhere{number} {one}"),
        11 => format!("sed -i s/^/{number}/ {one}"),
        _ => format!("touch -c {one}; truncate -c -s 2 {other}"),
    }
}

fn random_changes_are_undone_in_turn(case: &Case) {
    let mut random = fastrand::Rng::with_seed(1);
    case.host("for f in a/a/a a/a/b a/b b/a/c b/c c; do mkdir -p $(dirname $f); echo $f > $f; done")
        .succeeds();
    for round in 0..6 {
        let mut listings = Vec::new();
        for run in 0..3 {
            let script = (0..25).map(|_| random_change(&mut random)).collect::<Vec<_>>().join("\n");
            listings.push((case.host(LISTING).out, script.clone()));
            case.sh(&format!("--name run{round}{run}"), &format!("set +e; {script}; echo {run} > last"))
                .succeeds();
        }
        let (last, mut redo) = (case.host(LISTING).out, None);
        for (run, (listing, script)) in listings.iter().enumerate().rev() {
            let ran = case.order(&format!("undo run{round}{run} --json"));
            assert_eq!((ran.status, &case.host(LISTING).out), (0, listing), "{script}\n{ran:?}");
            let id = serde_json::from_str::<serde_json::Value>(&ran.out).unwrap()["redo"]
                .as_str()
                .unwrap()
                .to_owned();
            redo = Some(redo.map_or_else(|| id.clone(), |earlier| format!("{id} {earlier}")));
        }
        redo.unwrap().split(' ').for_each(|id| drop(case.order(&format!("undo {id}")).succeeds()));
        assert_eq!(case.host(LISTING).out, last);
    }
}

fn later_edits_are_spared(case: &Case) {
    ["edited", "gone", "moved", "plain"].iter().for_each(|file| case.write(file, "old\n"));
    case.sh(
        "",
        "echo new | tee edited plain made > /dev/null; rm gone; mv moved there; mkdir d; touch d/own",
    )
    .succeeds();
    case.host("echo mine | tee -a edited gone made there > d/mine").succeeds();
    case.order("undo").exits(1).says("left edited: it has changed since").says("left moved: what it was");
    case.host("cat plain edited gone made there; ls d")
        .prints("old\nnew\nmine\nmine\nnew\nmine\nold\nmine\nmine");
    case.order("undo --overwrite edited there d")
        .exits(1)
        .says("left there: the sandbox moved it")
        .says("left d: it holds");
    case.host("cat edited there").prints("old\nold\nmine");
}

fn an_edit_while_the_sandbox_runs_is_spared(case: &Case) {
    ["twice", "once", "plain"].iter().for_each(|file| case.write(file, "old\n"));
    case.create("");
    case.exec("box", "echo one | tee -a twice once plain").succeeds();
    case.host("sleep 0.5; echo mine | tee -a twice once; sleep 0.5").succeeds();
    case.exec("box", "echo two >> twice").succeeds();
    assert!(case.order("diff box --stat").succeeds().out.contains("plain"));
    case.order("undo").exits(125).says("still running");
    case.order("stop box").succeeds();
    case.order("undo box").exits(1).says("left once");
    case.host("cat plain once; head -3 twice").prints("old\nold\none\nmine\nold\none\nmine");
    // gVisor has kept the file open, so the gate has not heard of its second change.
    assert_eq!(case.read("twice").contains("two"), case.tier.is_gvisor());
}

fn later_commits_are_spared(case: &Case) {
    case.host(&format!("git init -q; echo old > file; git add -A; {COMMIT}")).succeeds();
    let work = "echo new > file; git commit -qam second";
    case.sh("", work).succeeds();
    case.sh("", "git update-index --force-write-index").succeeds();
    case.host("git update-index --force-write-index; $CD undo").succeeds();
    case.host("git fsck --strict --no-dangling; git log --format=%s; git status -s; cat file")
        .prints("first\nold");

    case.sh("", work).succeeds();
    case.host("sleep 0.05; echo staged > other; git add other; rm other; ! $CD undo > /dev/null; git show :other; git reset -q --hard HEAD~").prints("staged");

    case.sh("", work).succeeds();
    case.host(COMMIT).succeeds();
    case.order("undo").exits(1).says("left .git: it has changed since");
    case.host("git fsck --strict --no-dangling; git log --format=%s; cat file")
        .prints("first\nsecond\nfirst\nold");
}

fn unfinished_and_empty_work_in_git_is_undone(case: &Case) {
    case.host(&format!(
        "git init -q ../main; cd ../main; {COMMIT}; {COMMIT}; git worktree add -q ../project"
    ))
    .succeeds();
    let state = "git status | cksum; git rev-parse HEAD; ls ../main/.git/worktrees/project";
    let before = case.host(state).out;
    for work in [
        "! git rebase -q -x false HEAD~",
        "git rebase -q -f -x true HEAD~",
        "git commit -q --allow-empty -m more",
    ] {
        case.sh("", work).succeeds();
        case.order("undo").succeeds();
        assert_eq!(case.host(state).out, before, "{work}");
    }
}

fn a_new_repository_goes_whole(case: &Case) {
    let work = "git init -q new; cd new; touch file; git add -A; git commit -qm one; mkdir -p locked/in; chmod 0 locked/in locked";
    case.sh("", work).succeeds();
    case.order("undo").succeeds();
    case.host("ls -A").prints("");
    case.sh("", work).succeeds();
    case.host("git -C new branch mine; ! $CD undo > /dev/null; git -C new log --format=%s mine")
        .prints("one");
}

fn work_in_a_submodule_or_on_the_sandboxs_branch_is_spared(case: &Case) {
    let add = "git -c protocol.file.allow=always submodule -q add ../library";
    case.host(&format!("git init -q ../library; (cd ../library; {COMMIT}); git init -q; {add}; {COMMIT}"))
        .succeeds();
    case.host(&format!("cd library; $RUN git commit -q --allow-empty -m second; {COMMIT}; ! $CD undo > /dev/null; git fsck; git log --format=%s"))
        .prints("first\nsecond\nfirst");
    case.sh("", "git branch new").succeeds();
    case.host("sleep 0.05; git switch -q new; ! $CD undo > /dev/null; git log --format=%s").prints("first");
}

fn nothing_hides_a_change_or_blocks_its_undoing(case: &Case) {
    case.host("git init -q; mkdir src d; echo old | tee same a d/f locked src/a > src/b; git add -A")
        .succeeds();
    let before = case.host(LISTING).out;
    let work = "cp -p same /tmp/same; echo new > same; touch -r /tmp/same same
        mv a t; mkdir a; mv t a/a; mv d/f t; rmdir d; mv t d; mkdir .cofferdam-undo.d; touch .cofferdam-undo.d/x; truncate -s 8G holes
        echo src >> .git/info/exclude; git rm -qr --cached src; echo new | tee src/a > src/b; mkdir -m 750 e; cp -a e copy; echo new > locked
        python3 -c \"import os, time; file = os.open('locked', os.O_RDONLY | os.O_CREAT); time.sleep(0.1); os.utime(file); time.sleep(0.1)\"; echo more >> locked";
    case.sh("--disk 10G", work).succeeds();
    let patch = case.order("diff").succeeds().says("holes: it is a large sparse file").out;
    assert!(
        patch.contains("+++ b/same") && patch.contains("+++ b/src/a") && patch.contains("-old\n+new\n+more"),
        "{patch}"
    );
    case.order("undo").succeeds();
    assert_eq!(case.host(LISTING).out, before);
}

fn an_old_file_does_not_come_back_as_a_hook(case: &Case) {
    case.sh("", "mkdir -p d/hooks; echo planted > d/hooks/pre-receive").succeeds();
    case.sh("", "rm -r d/hooks; git init -q --bare --template= d").succeeds();
    case.order("undo d/hooks").exits(1).says("has become a repository");
    assert!(!case.has("d/hooks/pre-receive"));
    case.order("undo").succeeds();
    case.host("ls d; cat d/hooks/pre-receive").prints("hooks\nplanted");
}

fn paths_and_other_directories_can_be_chosen(case: &Case) {
    ["d/one", "d/two", "big", "../cache/entry"].iter().for_each(|file| case.write(file, "old\n"));
    case.sh("--write ../cache", "rm -r d ../cache/entry; mv big other").succeeds();
    case.order("undo missing").exits(125).says("matches no change");
    case.order("undo other").exits(1).says("no other copy");
    case.order("undo d/one").succeeds();
    case.host("ls . d ../cache").prints(".:\nd\nother\n\n../cache:\n\nd:\none");
    case.order("undo").succeeds();
    case.host("cat big d/two ../cache/entry; ls").prints("old\nold\nold\nbig\nd");
    assert!(case.order("undo").succeeds().out.starts_with("undid 0 changes"));
}

fn the_journal_outlasts_a_kill(case: &Case) {
    ["removed", "written"].iter().for_each(|file| case.write(file, "old\n"));
    let child = case.start("", "rm removed; echo new > written; sleep 0.3; echo ready; sleep 600");
    let processes: Vec<_> = case.processes().iter().map(u32::to_string).collect();
    // Some end with their parents before the signal comes.
    case.host(&format!("kill -KILL {} || :", processes.join(" "))).succeeds();
    child.finish();
    eventually("the sandbox to end", || case.processes().is_empty().then_some(()));
    case.order("undo").succeeds();
    case.host("cat removed written").prints("old\nold");
}

fn what_cannot_be_kept_is_named(case: &Case) {
    case.host("echo build/ > .gitignore; mkdir build; truncate -s 3G huge; truncate -s 300M build/big; echo old | tee small > build/small")
        .succeeds();
    case.sh("-q", "rm -r .gitignore build huge small")
        .succeeds()
        .says("huge could not be kept")
        .says("build could be kept");
    case.order("undo").exits(1).says("left huge: what it was").says("left build/big");
    case.host("cat small build/small").prints("old\nold");
}

fn old_journals_go(case: &Case) {
    case.sh("--name first", "touch one").succeeds();
    case.sh("--name second", "touch two").succeeds();
    let journals = "cd ~/.local/state/cofferdam/workspaces";
    case.host(&format!("{journals}; touch -d '8 days ago' $(ls -d */undo/* | head -1)/log")).succeeds();
    case.sh("", "touch three").succeeds();
    case.order("undo first").exits(125);
    case.order("undo second").succeeds();
    case.host("ls").prints("one\nthree");
}

fn diff_shows_what_was_done(case: &Case) {
    case.host("git init -q; echo node_modules > .gitignore; echo old | tee edited > gone; seq 9 > moved; cp -a . ../before").succeeds();
    let work = "echo new > edited; rm gone; mv moved there; mkdir -p node_modules/p; touch node_modules/p/a node_modules/p/b; echo x > .envrc";
    case.sh("", work).succeeds();
    case.host("$CD diff > ../patch")
        .succeeds()
        .says("in ./node_modules: 2 added")
        .says("these changes are held");
    case.host("cd ../before; git apply ../patch; cat edited .envrc; ls").prints("new\nx\nedited\nthere");
    assert!(case.order("diff --ignored").out.contains("node_modules/p/a"));
    let (named, held) = (case.order("diff edited").succeeds().out, case.order("diff --held").succeeds().out);
    assert!(named.contains("-old\n+new") && !named.contains("gone") && !named.contains(".envrc"), "{named}");
    assert!(held.contains(".envrc") && !held.contains("edited"), "{held}");
}
