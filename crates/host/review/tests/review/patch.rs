//! The text of patches and of the stat.

use crate::scene::{LISTING, Scene, Tier, patch, sh};

#[test]
fn nothing_can_drive_a_terminal() {
    let mut scene = Scene::new(Tier::Stream, ":");
    scene.edit(
        r#"printf 'a\033[2J\r\302\233\342\200\256\377\té\n' > "$(printf 'n\033\nm')"; printf '\0' > bin"#,
    );
    let diff = scene.diff(&[]);
    let mut text = patch(&diff, true);
    diff.write_stat(&mut text).unwrap();
    let text = String::from_utf8(text).unwrap();
    assert!(text.contains("+a\\u{1b}[2J\\r\\u{9b}\\u{202e}\\xff\té\n"), "{text}");
    assert!(text.contains(r#"+++ "b/n\033\nm""#) && text.contains("Binary files /dev/null and b/bin differ"));
    assert!(!text.contains(|character: char| character.is_control() && !"\t\n".contains(character)));
    assert!(patch(&diff, false).contains(&0x1b));
}

#[test]
fn the_stat_has_what_the_patch_cannot() {
    let mut scene = Scene::new(Tier::Stream, "mkdir .git; seq 9 > text; echo x > from; touch private");
    scene.edit("sed -i 's/5/a\\nb/' text; mv from to; chmod 600 private; mkdir empty; printf '\\0' > bin");
    scene.edit("touch .envrc .git/index .git/HEAD");
    let mut stat = Vec::new();
    scene.diff(&[]).write_stat(&mut stat).unwrap();
    let expected = " .envrc     | held: newly-protected
 .git/HEAD  | written
 bin        | Bin 0 -> 1 bytes
 empty      | new directory
 private    | mode 644 -> 600
 text       | 3 ++-
 from => to | 0
 1 change in git directories (0 deleted), not in the patch
 6 files changed, 2 insertions(+), 1 deletion(-), 1 held back
";
    assert_eq!(String::from_utf8(stat).unwrap(), expected);
}

#[test]
fn git_takes_a_huge_file_and_skips_a_named_hook() {
    let mut scene = Scene::new(Tier::Stream, "mkdir .git; seq 700000 > huge; seq 50000 > turned");
    scene.edit("echo more >> huge; seq 50000 -1 1 > turned; printf 'diff --git a/x b/x\\n' > .git/config");
    let diff = scene.diff(&[".", ".git/config"]);
    assert_eq!(diff.changes.iter().map(|change| change.is_binary).collect::<Vec<_>>(), [false, true, false]);
    std::fs::write(scene.top.join("patch"), patch(&diff, false)).unwrap();
    scene.edit("rm .git/config");
    assert_eq!(scene.host(&format!("git apply ../patch; {LISTING}")), sh(&scene.top.join("view"), LISTING));
    // The host no longer has what this diff saw.
    assert!(diff.write_patch(&mut Vec::new(), false).is_err());
}
