//! A crate's folder says how far it is trusted, and so what it may depend on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// The folders that each folder's crates may use.
const MAY_USE: [(&str, &[&str]); 7] = [
    ("base", &["base"]),
    ("jailed", &["base", "jailed"]),
    ("guest", &["base", "jailed", "guest"]),
    ("host", &["base", "jailed", "guest", "host"]),
    ("front", &["base", "jailed", "guest", "host", "front"]),
    ("cofferdam", &["base", "jailed", "guest", "host", "front"]),
    ("server", &["base", "jailed", "guest", "host", "front", "server"]),
];

fn cargo(words: &str) -> String {
    let ran =
        Command::new(env!("CARGO")).args(words.split(' ')).args(["--offline", "--locked"]).output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    String::from_utf8(ran.stdout).unwrap()
}

fn folder(path: &str) -> &str {
    path.rsplit_once("/crates/").unwrap().1.split('/').next().unwrap()
}

fn linked_by(package: &str) -> String {
    cargo(&format!("tree -p {package} -e normal --prefix none"))
}

#[test]
fn dependencies_run_one_way() {
    let metadata: Value = serde_json::from_str(&cargo("metadata --no-deps --format-version 1")).unwrap();
    for package in metadata["packages"].as_array().unwrap() {
        let own = folder(package["manifest_path"].as_str().unwrap());
        let allowed = MAY_USE.iter().find(|(name, _)| *name == own).unwrap().1;
        let used = package["dependencies"].as_array().unwrap().iter().filter(|used| used["kind"].is_null());
        for path in used.filter_map(|used| used["path"].as_str()) {
            assert!(allowed.contains(&folder(path)), "{} uses {path}", package["name"]);
        }
    }
}

#[test]
fn the_core_and_the_front_end_link_no_kubernetes_or_sqlite() {
    let [core, front_end, server] = ["cofferdam", "cofferdam-frontend", "cofferdam-server"].map(linked_by);
    for name in ["\nkube ", "\nrusqlite ", "\ncofferdam-broker ", "\ncofferdam-manager "] {
        assert!(server.contains(name) && !core.contains(name) && !front_end.contains(name), "{name}");
    }
    assert!(core.contains("/crates/host/") && !front_end.contains("/crates/host/"), "{front_end}");
}

fn sources(directory: &Path) -> Vec<PathBuf> {
    let entries = directory.read_dir().unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty())
}

/// For each module at the top of a crate, the others that it names, directly or through the root's `use` lines.
fn imports(root: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let (top, text) = (root.parent().unwrap(), std::fs::read_to_string(root).unwrap());
    let mut homes = BTreeMap::new();
    for (_, path) in text.split(';').filter_map(|item| item.rsplit_once("use ")) {
        let home = words(path).find(|word| !["self", "crate"].contains(word)).unwrap_or_default();
        homes.extend(words(path).map(|name| (name, home)));
    }
    let mut all = BTreeMap::<String, BTreeSet<String>>::new();
    for file in sources(top).iter().filter(|file| *file != root && !file.ends_with("tests.rs")) {
        let parts: Vec<_> =
            file.strip_prefix(top).unwrap().iter().map(|part| part.to_str().unwrap()).collect();
        let (own, code) = (parts[0].trim_end_matches(".rs"), std::fs::read_to_string(file).unwrap());
        let code = code.split("mod tests {").next().unwrap();
        let to_top = "super::".repeat(parts.len() - usize::from(file.ends_with("mod.rs")));
        let code = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<String>();
        for path in code.replace(&to_top, "crate::").split("crate::").skip(1) {
            let names = words(path.split(';').next().unwrap()).take(if path.starts_with('{') {
                usize::MAX
            } else {
                1
            });
            let used = names.map(|name| homes.get(name).copied().unwrap_or(name)).filter(|name| *name != own);
            all.entry(own.into()).or_default().extend(used.map(String::from));
        }
    }
    all
}

/// What is left once every module that leads to no cycle has been taken away.
fn cyclic(mut modules: BTreeMap<String, BTreeSet<String>>) -> Vec<String> {
    while let Some(leaf) =
        modules.keys().find(|name| modules[*name].iter().all(|used| !modules.contains_key(used)))
    {
        modules.remove(&leaf.clone());
    }
    modules.into_keys().collect()
}

#[test]
fn imports_between_modules_run_one_way() {
    let crates = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    let is_root = |path: &&PathBuf| {
        ["src/lib.rs", "src/main.rs", "cofferdam/main.rs"].iter().any(|end| path.ends_with(end))
    };
    for root in crates.iter().filter(is_root).filter(|root| !root.ends_with("cofferdam/src/lib.rs")) {
        assert_eq!(cyclic(imports(root)), [""; 0], "{}", root.display());
    }

    let control = tempfile::tempdir().unwrap();
    for (name, code) in
        [("lib.rs", "pub use b::B;"), ("a.rs", "use crate::{B, c};"), ("b.rs", "use super::a::A;")]
    {
        std::fs::write(control.path().join(name), code).unwrap();
    }
    assert_eq!(cyclic(imports(&control.path().join("lib.rs"))), ["a", "b"]);
}
