//! Review then apply equals the same edits made directly, and so does `git apply` of the patch.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;

use crate::scene::{LISTING, Scene, Tier, sh, tiers};

const NAMES: &[&[u8]] =
    &[b"a", b"b", b"c", b"d e ", b"\xff\xfe", "é".as_bytes(), b"q\"\\\t\x1b", b"n\nl", b"-x%41"];
const LINES: &[&[u8]] =
    &[b"one\n", b"two\n", b"three\r\n", b"\n", b"-- a/x\n", b"\\ no\n", b"\xe9 \n", b"@@ -1 +1 @@\n"];
/// What git keeps: files and links, and of a mode only whether it is executable.
const GIT_LISTING: &str =
    r"{ find . ! -type d -printf '%p %y %l\n' -type f -exec cksum {} +; find . -type f -perm -100; } | sort";

fn printf(bytes: &[u8]) -> String {
    format!("printf '{}'", bytes.iter().map(|byte| format!("\\{byte:03o}")).collect::<String>())
}

fn word(path: &Path) -> String {
    format!("\"./$({})\"", printf(path.as_os_str().as_bytes()))
}

fn content(random: &mut Rng) -> String {
    let mut bytes: Vec<u8> = match random.u8(..8) {
        0 => Vec::new(),
        1 | 2 => (0..random.usize(..200)).map(|_| random.u8(..)).chain([0]).collect(),
        _ => (0..random.usize(..30)).flat_map(|_| LINES[random.usize(..LINES.len())]).copied().collect(),
    };
    bytes.truncate(bytes.len().saturating_sub(random.usize(..2)));
    printf(&bytes)
}

fn entries(top: &Path, path: &Path, found: &mut Vec<(PathBuf, fs::FileType)>) {
    let mut names: Vec<OsString> =
        fs::read_dir(top.join(path)).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    for child in names.iter().map(|name| path.join(name)) {
        let kind = fs::symlink_metadata(top.join(&child)).unwrap().file_type();
        found.push((child.clone(), kind));
        if kind.is_dir() {
            entries(top, &child, found);
        }
    }
}

/// One command that makes sense for the tree as it is.
fn edit(random: &mut Rng, top: &Path) -> String {
    let mut all = Vec::new();
    entries(top, Path::new(""), &mut all);
    let name =
        |random: &mut Rng| PathBuf::from(std::ffi::OsStr::from_bytes(NAMES[random.usize(..NAMES.len())]));
    let directories = all.iter().filter(|(_, kind)| kind.is_dir()).map(|(path, _)| path.as_path());
    let place =
        random.choice(directories.chain([Path::new("")]).collect::<Vec<_>>()).unwrap().join(name(random));
    let to = word(&place);
    let Some((path, kind)) = random.choice(&all) else { return format!("mkdir {to}") };
    let (at, is_apart) = (word(path), !path.starts_with(&place) && !place.starts_with(path));
    match random.u8(..16) {
        0..=2 => format!("rm -rf {to}; mkdir {to}"),
        // Links dangle: `git apply` looks through one that a directory replaces, even in its own patches.
        3 => format!("rm -rf {to}; ln -s {}-target {to}", word(&name(random))),
        4 => format!("rm -rf {at}"),
        5 | 6 if is_apart => format!("rm -rf {to}; mv {at} {to}"),
        7 if kind.is_dir() => format!("chmod {} {at}", random.choice(["700", "755", "1777"]).unwrap()),
        7 | 8 if kind.is_file() => format!("chmod {} {at}", random.choice(["600", "644", "755"]).unwrap()),
        9 if kind.is_file() => format!("{} >> {at}", content(random)),
        10 if kind.is_file() => format!("sed -i '{}d; {}s/^/new/' {at}", random.u8(1..9), random.u8(9..30)),
        11 => format!("touch -h {at}"),
        12 => format!("rm -rf {at}; {} > {at}", content(random)),
        13 => format!("rm -rf {at}; mkdir {at}; {} > {at}/a", content(random)),
        _ => format!("rm -rf {to}; {} > {to}", content(random)),
    }
}

/// Makes the edits directly, and returns them as a script.
fn edits(random: &mut Rng, top: &Path, count: usize) -> String {
    let commands = (0..count).map(|_| {
        let command = edit(random, top);
        sh(top, &command);
        command
    });
    commands.collect::<Vec<_>>().join("\n")
}

fn check(tier: Tier, seed: u64) {
    let (random, direct) = (&mut Rng::with_seed(seed), tempfile::tempdir().unwrap());
    let mut scene = Scene::new(tier, &edits(random, direct.path(), 20));
    for round in 0..3 {
        let case = format!("{tier:?}, seed {seed}, round {round}");
        let before = scene.host(LISTING);
        scene.edit(&edits(random, direct.path(), 8));
        if !seed.is_multiple_of(4) {
            fs::write(scene.top.join("patch"), crate::scene::written(&scene.diff(&[]))).unwrap();
            let prepare = "rm -rf git; cp -a host git; cd git; find . -mindepth 1 -type d -empty -delete";
            let patched =
                sh(&scene.top, &format!("{prepare}; git apply --allow-empty ../patch; {GIT_LISTING}"));
            assert_eq!(patched, sh(direct.path(), GIT_LISTING), "{case}");
        }
        let pending = scene.pending();
        assert_eq!(scene.host(LISTING), before, "{case}");
        let applied = scene.apply(&[]);
        assert_eq!((applied.held, applied.unreviewed, applied.applied.len()), (vec![], 0, pending), "{case}");
        assert_eq!(scene.host(LISTING), sh(direct.path(), LISTING), "{case}");
        assert_eq!((scene.pending(), sh(&scene.top, "ls state/blobs")), (0, String::new()), "{case}");
    }
}

/// `COFFERDAM_REVIEW_SEEDS` asks for more.
#[test]
fn review_then_apply_equals_editing_directly() {
    let seeds = std::env::var("COFFERDAM_REVIEW_SEEDS").map_or(12, |count| count.parse().unwrap());
    tiers().for_each(|tier| (0..seeds).for_each(|seed| check(tier, seed)));
}
