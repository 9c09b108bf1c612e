//! The text of patches and of the stat.

use cofferdam_tree::Form;

use crate::scene::{LISTING, Scene, Tier, sh, written};

#[test]
fn nothing_can_drive_a_terminal() {
    let mut scene = Scene::new(Tier::Stream, ":");
    scene.edit(
        r#"printf 'a\033[2J\r\302\233\342\200\256\377\té\n' > "$(printf 'n\033\nm')"; printf '\0' > bin"#,
    );
    let text = [Form::Escaped, Form::Stat].map(|form| written(&scene.diff_as(&[], form))).concat();
    let text = String::from_utf8(text).unwrap();
    assert!(text.contains("+a\\u{1b}[2J\\r\\u{9b}\\u{202e}\\xff\té\n"), "{text}");
    assert!(text.contains(r#"+++ "b/n\033\nm""#) && text.contains("Binary files /dev/null and b/bin differ"));
    assert!(!text.contains(|character: char| character.is_control() && !"\t\n".contains(character)));
    assert!(written(&scene.diff(&[])).contains(&0x1b));
}

#[test]
fn the_stat_has_what_the_patch_cannot() {
    let mut scene = Scene::new(Tier::Stream, "mkdir .git; seq 9 > text; echo x > from; touch private");
    scene.edit("sed -i 's/5/a\\nb/' text; mv from to; chmod 600 private; mkdir empty; printf '\\0' > bin");
    scene.edit("touch .envrc .git/index .git/HEAD");
    let stat = written(&scene.diff_as(&[], Form::Stat));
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
    let [stat, diff] = [Form::Stat, Form::Patch].map(|form| scene.diff_as(&[".", ".git/config"], form));
    assert_eq!(stat.changes.iter().map(|change| change.is_binary).collect::<Vec<_>>(), [false, true, false]);
    std::fs::write(scene.top.join("patch"), written(&diff)).unwrap();
    scene.edit("rm .git/config");
    assert_eq!(scene.host(&format!("git apply ../patch; {LISTING}")), sh(&scene.top.join("view"), LISTING));
    // The host no longer has what this diff saw.
    assert!(diff.write(&mut Vec::new()).is_err());
}

#[test]
fn what_the_hosts_rules_ignore_is_summed_up_unless_it_is_tracked() {
    let rules = r"printf 'build/\n*.o\n!kept.o\n.env\n' > .gitignore";
    let mut scene = Scene::new(
        Tier::Stream,
        &format!(
            "{rules}; mkdir build; touch build/old build/gone build/forced; git init -q; git add -f build/forced"
        ),
    );
    scene.edit("rm build/gone; mkdir build/d src own; echo '*' > own/.gitignore; echo x | tee build/old build/forced build/d/a build/d/b .env src/a.o src/b.o src/kept.o own/a own/b");
    let stat = String::from_utf8(written(&scene.diff_as(&[], Form::Stat))).unwrap();
    let names: Vec<_> = stat.lines().filter_map(|line| Some(line.split_once('|')?.0.trim())).collect();
    assert_eq!(
        names,
        [".env", "build/forced", "own/.gitignore", "own/a", "own/b", "src/kept.o", "build/", "src/"]
    );
    assert!(stat.contains("| ignored by git: 2 added, 1 modified, 1 deleted\n"), "{stat}");
    assert!(!scene.patch(&[]).contains("build/d/a") && scene.patch(&["build"]).contains("build/d/a"));
    scene.apply(&[]);
    assert_eq!(scene.host(LISTING), sh(&scene.top.join("view"), LISTING));
}
