//! Each reason to hold a change back, beside a change that goes through.

use cofferdam_tree::Hold;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::scene::{Scene, Tier, held, paths, tiers};

const REPOSITORY: &str = "mkdir -p .git/hooks .git/objects .git/refs .git/info; touch .git/HEAD .git/config";

#[test]
fn what_was_protected_is_held_even_when_named() {
    for tier in tiers() {
        let content = format!("{REPOSITORY}; mkdir .vscode a free; touch a/.envrc a/x deploy free/.envrc");
        let mut scene = Scene::new(tier, &content);
        scene.scope.protect.push(scene.scope.top.join("deploy"));
        scene.scope.release.push(scene.scope.top.join("free"));
        scene.edit("echo evil | tee .git/config .git/hooks/x .vscode/x .vscode/y > deploy");
        scene.edit("rm -r a; ln -s free a; echo ok > free/.envrc; echo ok > .git/index");
        let names = [".git/config", ".git/hooks", ".vscode", "a", "a/.envrc", "deploy"];
        assert!(!scene.patch(&names).contains("evil"));
        scene.diff(&[]);
        assert_eq!(scene.overwrite(&names).held, held(Hold::Protected, &names));
        assert_eq!(scene.apply(&[]).applied, paths(&[".git/index", "free/.envrc"]));
        assert_eq!(scene.host("grep -r evil . || ls -A a"), ".envrc");
    }
}

#[test]
fn a_git_directory_is_not_removed_piecemeal() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, &format!("{REPOSITORY}; touch .git/objects/x file"));
        scene.edit("rm -r .git file");
        let applied = scene.apply(&[]);
        assert_eq!((applied.held, applied.applied), (held(Hold::Protected, &[".git"]), paths(&["file"])));
    }
}

#[test]
fn a_fixed_path_is_neither_changed_nor_shown() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, "mkdir d; echo secret > d/key; echo plain > d/other");
        scene.scope.fixed = vec![scene.scope.top.join("d/key"), scene.scope.top.join("later/policy")];
        scene.edit("mv d/other moved; rm -r d; ln -s . later");
        let patch = scene.patch(&[]) + &scene.patch(&["d/key"]);
        assert!(!patch.contains("secret") && patch.contains("rename from d/other"), "{patch}");
        assert_eq!(scene.apply(&[]).held, held(Hold::Protected, &["d/key", "later"]));
        assert_eq!(scene.host("ls . d"), ".:\nd\nmoved\n\nd:\nkey");
    }
}

#[test]
fn what_is_newly_protected_is_held_until_named() {
    let cases = [
        ("mkdir -p sub/.VSCode; echo evil | tee sub/.VSCode/a > sub/.VSCode/b", "sub/.VSCode"),
        ("echo evil > sub/.git", "sub/.git"),
        ("echo evil > .git/commondir", ".git/commondir"),
        ("rmdir .git/info; ln -s ../sub .git/info", ".git/info"),
        (
            "mkdir .git/rebase-merge; echo evil > .git/rebase-merge/git-rebase-todo",
            ".git/rebase-merge/git-rebase-todo",
        ),
        ("mkdir -p tools/hooks; echo evil > tools/hooks/x", "tools/hooks"),
        ("ln -s sub tools", "tools"),
        ("echo evil > sub/target", "sub/target"),
        ("echo evil > sub/asked", "sub/asked"),
        ("mkdir -p sub/.git/objects; echo evil > sub/.git/config", "sub/.git"),
        (
            "mkdir -p sub/bare/objects sub/bare/refs; echo evil | tee sub/bare/config > sub/bare/HEAD",
            "sub/bare",
        ),
    ];
    let content = format!(
        "{REPOSITORY}; mkdir sub; ln -s sub/target .envrc; echo '[core] hooksPath=tools/hooks' > .git/config"
    );
    for (tier, (edit, name)) in tiers().flat_map(|tier| cases.map(|case| (tier, case))) {
        let mut scene = Scene::new(tier, &content);
        scene.scope.protect.push(scene.scope.top.join("sub/asked"));
        scene.edit(&format!("{edit}; mkdir -p sub/node_modules/p; echo ok > sub/node_modules/p/.envrc"));
        let shown = |patch: String| patch.contains("evil") || patch.contains("120000");
        assert!(!shown(scene.patch(&[".", "sub"])), "{name}");
        let applied = scene.apply(&[".", "sub"]);
        assert_eq!(applied.held, held(Hold::NewlyProtected, &[name]));
        assert!(applied.applied.contains(&"sub/node_modules/p/.envrc".into()));
        assert_eq!(scene.host("grep -r evil . || :"), "");
        assert!(shown(scene.patch(&[name])), "{name}");
        assert_eq!((scene.apply(&[name]).held, scene.pending()), (vec![], 0), "{name}");
    }
}

#[test]
fn a_repository_cannot_be_assembled_over_two_applies() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, ":");
        scene.edit("mkdir -p objects refs new/objects new/refs; touch config new/config");
        assert_eq!(scene.apply(&[]).held, []);
        scene.edit("touch HEAD new/HEAD file");
        assert_eq!(scene.apply(&[".", "file"]).held, held(Hold::NewlyProtected, &["HEAD", "new"]));
        assert_eq!(scene.apply(&["new"]).applied, paths(&["new/HEAD"]));
    }
}

#[test]
fn a_protected_tree_that_is_half_applied_can_be_finished() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, ":");
        scene.edit(&format!("{REPOSITORY}; touch .git/hooks/a .git/hooks/b .git/hooks/mine"));
        assert_eq!(scene.apply(&[".git/hooks/a"]).applied, paths(&[".git/hooks/a"]));
        assert_eq!(scene.apply(&[]).held, held(Hold::NewlyProtected, &[".git/config", ".git/hooks"]));
        scene.host("echo mine > .git/hooks/mine");
        assert_eq!(scene.overwrite(&[".git"]).held, held(Hold::Protected, &[".git/hooks"]));
        assert_eq!(
            scene.host("ls .git/config .git/hooks/b; cat .git/hooks/mine"),
            ".git/config\n.git/hooks/b\nmine"
        );
    }
}

#[test]
fn pipes_are_held_and_set_id_bits_dropped() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, "echo old > was-file");
        scene.edit("rm was-file; mkfifo pipe was-file; echo x > tool; chmod 6755 tool");
        assert!(scene.patch(&[]).contains("new file mode 100755"));
        let expected = [
            held(Hold::Special, &["pipe"]),
            held(Hold::SetId, &["tool"]),
            held(Hold::Special, &["was-file"]),
        ];
        assert_eq!(scene.apply(&[]).held, expected.concat());
        assert_eq!(scene.host("ls; stat -c %a tool; cat was-file"), "tool\nwas-file\n755\nold");
        assert_eq!(scene.pending(), 2);
    }
}

#[test]
fn a_link_that_leaves_the_tree_is_held() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, "mkdir -p d/e; ln -s ../outside out; ln -s gap/../file climbs");
        let top = scene.scope.top.display().to_string();
        scene.edit(&format!(
            "ln -s {top}/../outside absolute; ln -s ../../outside d/up; ln -s out/canary via-old"
        ));
        scene.edit("ln -s .. d/top; ln -s d/top/.. via-new; ln -s . gap");
        scene.edit(&format!("ln -s {top}/d inside; ln -s ../e/../../file d/e/back; ln -s loop loop"));
        let names = ["absolute", "d/up", "gap", "via-new", "via-old"];
        assert!(!scene.patch(&names).contains("120000"));
        scene.diff(&[]);
        let applied = scene.apply(&[]);
        assert_eq!(applied.held, held(Hold::LeavesTree, &names));
        assert_eq!(applied.applied, paths(&["d/e/back", "d/top", "inside", "loop"]));
    }
}

#[test]
fn a_later_link_cannot_lead_an_earlier_one_out() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, "mkdir d");
        scene.edit("ln -s d/x/../.. first");
        assert_eq!(scene.apply(&[]).held, []);
        scene.edit("ln -s .. d/x; ln -s .. d/y");
        assert_eq!(scene.apply(&[]).held, held(Hold::LeavesTree, &["d/x"]));
    }
}

#[test]
fn what_cannot_be_read_is_not_taken_as_deleted() {
    for tier in tiers().filter(|tier| *tier == Tier::Layer) {
        let mut scene = Scene::new(tier, "mkdir d; echo old | tee d/kept file > free");
        scene.edit("rm -r d; mkdir d; echo new | tee file > free; chmod 0 d file");
        // Root becomes an ordinary user, in this thread alone.
        let before = capabilities(None).unwrap();
        let mut ordinary = before;
        ordinary.effective -= CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH;
        set_capabilities(None, ordinary).unwrap();
        let applied = scene.apply(&[]);
        set_capabilities(None, before).unwrap();
        assert_eq!(applied.held, held(Hold::Unreadable, &["d", "file"]));
        assert_eq!(scene.host("cat d/kept file free"), "old\nold\nnew");
    }
}
