//! The host's own edits, and what only looks like one.

use cofferdam_tree::{Hold, Review};

use crate::scene::{Scene, Tier, held, paths, streamed, tiers};

#[test]
fn an_edit_on_the_host_stays_unless_overwritten_by_name() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, "mkdir d; echo old | tee both gone free > d/f");
        scene.edit("echo sandbox | tee both made > free; rm -r gone d");
        scene.host("echo host | tee both made gone > d/new");
        assert!(
            !scene.patch(&[]).contains("-host") && scene.patch(&["both"]).contains("# -host\n# +sandbox")
        );
        let applied = scene.apply(&[]);
        assert_eq!(applied.held, held(Hold::Conflict, &["both", "d", "d/new", "gone", "made"]));
        assert_eq!(applied.applied, paths(&["d/f", "free"]));
        assert!(scene.with(|review, source| review.apply(source, &paths(&["."]), true)).is_err());
        assert_eq!(scene.host("cat both made gone d/new | uniq"), "host");
        assert_eq!(scene.overwrite(&["both", "d"]).held, []);
        assert_eq!(scene.host("ls; cat both made"), "both\nfree\ngone\nmade\nsandbox\nhost");
    }
}

#[test]
fn what_was_applied_is_no_conflict_until_the_host_touches_it() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, "echo 0 > edited");
        for round in 1..3 {
            scene.edit(&format!("echo {round} | tee edited removed > free"));
            assert_eq!(scene.apply(&[]).applied.len(), 3);
        }
        scene.host("echo 1 > edited; rm removed");
        scene.edit("echo 3 | tee edited removed > free");
        assert_eq!(scene.apply(&[]).held, held(Hold::Conflict, &["edited", "removed"]));
    }
}

#[test]
fn a_removal_after_the_diff_is_a_conflict() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, "echo old > file");
        scene.edit("echo new > file");
        scene.diff(&[]);
        scene.host("rm file");
        assert_eq!(scene.apply(&[]).held, held(Hold::Conflict, &["file"]));
        assert_eq!(scene.overwrite(&["file"]).applied, paths(&["file"]));
    }
}

#[test]
fn replacing_one_name_of_a_file_is_no_edit_of_the_others() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, "echo old > a; ln a b; ln a c");
        scene.edit("rm a b c; echo new | tee a b > c");
        assert_eq!(scene.apply(&["a"]).held, []);
        assert_eq!(scene.apply(&[]).applied, paths(&["b", "c"]));
    }
}

#[test]
fn a_fork_inherits_what_was_applied_and_not_what_was_reviewed() {
    let mut scene = Scene::new(Tier::Stream, ":");
    scene.edit("echo 1 | tee file > temporary");
    scene.apply(&[]);
    scene.edit("echo 2 > file; rm temporary");
    scene.diff(&[]);
    scene.edit("echo 3 > file");
    Review::copy_ledger(&scene.top.join("state"), &scene.top.join("fork")).unwrap();
    let mut fork = Review::open(&scene.top.join("fork"), scene.scope.clone()).unwrap();
    assert_eq!(fork.apply(streamed(scene.stream()), &[], false).unwrap().held, []);
    assert_eq!(scene.host("ls; cat file"), "file\n3");
}
