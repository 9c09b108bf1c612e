//! What is applied is what was reviewed.

use cofferdam_tree::Hold;

use crate::scene::{Scene, Tier, paths, sh, tiers};

#[test]
fn later_edits_wait_for_the_next_diff() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, "echo old > kept");
        scene.edit("echo reviewed | tee a > b");
        scene.diff(&[]);
        scene.edit("echo later | tee a b > c; rm kept");
        scene.diff(&["b"]);
        let applied = scene.apply(&[]);
        assert_eq!((applied.applied, applied.unreviewed), (paths(&["a", "b"]), 3));
        assert_eq!(scene.apply(&[]).applied, paths(&[]));
        assert_eq!(scene.host("cat *"), "reviewed\nlater\nold");
        scene.diff(&[]);
        assert_eq!(scene.apply(&[]).applied, paths(&["a", "c", "kept"]));
    }
}

#[test]
fn a_diff_that_only_lists_a_held_path_does_not_swap_what_was_read() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, ":");
        scene.edit("mkdir .vscode; echo reviewed > .vscode/a");
        scene.diff(&[".vscode"]);
        scene.edit("echo later | tee .vscode/a > .vscode/b");
        scene.diff(&[]);
        assert_eq!(scene.apply(&[".vscode"]).unreviewed, 2);
        assert_eq!(scene.host("cat .vscode/*"), "reviewed");
    }
}

#[test]
fn chosen_paths_bring_their_directories_and_must_match() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, "touch same");
        scene.edit("mkdir -p a/b; touch a/b/c a/other same");
        for stray in ["same", "a/b/cd", "../host/a", "/a"] {
            assert!(
                scene.with(|review, source| review.diff(source, &crate::scene::request(&[stray]))).is_err()
            );
            assert!(scene.with(|review, source| review.apply(source, &paths(&[stray]), false)).is_err());
        }
        assert_eq!(scene.apply(&["./a/b/"]).applied, paths(&["a/b/c"]));
        assert_eq!(scene.apply(&["a/b"]).applied, paths(&[]));
        assert_eq!(scene.pending(), 1);
    }
}

#[test]
fn a_damaged_copy_is_not_applied_and_a_move_keeps_its_source() {
    let mut scene = Scene::new(Tier::Stream, "echo content > from");
    scene.edit("mv from to");
    scene.diff(&[]);
    sh(&scene.top, "for blob in state/blobs/*; do echo damaged > $blob; done");
    assert!(matches!(scene.apply(&[]).held[..], [(_, Hold::Failed(_)), (_, Hold::Failed(_))]));
    assert_eq!(scene.host("ls -A"), "from");
    scene.diff(&[]);
    assert_eq!(scene.apply(&[]).applied, paths(&["from", "to"]));
}

#[test]
fn what_was_only_listed_is_not_applied_when_its_hold_lapses() {
    for tier in tiers() {
        let mut scene = Scene::new(tier, "ln -s ../outside out");
        scene.edit("rm out; ln -s out/x unseen");
        scene.diff(&[]);
        assert_eq!(scene.apply(&[]).applied, paths(&["out"]));
        let again = scene.apply(&[]);
        assert_eq!((again.applied, again.unreviewed), (paths(&[]), 1));
        scene.diff(&[]);
        assert_eq!(scene.apply(&[]).applied, paths(&["unseen"]));
    }
}
