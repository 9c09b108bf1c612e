//! A crate's folder says how far it is trusted, and so what it may depend on.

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
    for name in ["\nkube ", "\nrusqlite ", "\ncofferdam-broker "] {
        assert!(server.contains(name) && !core.contains(name) && !front_end.contains(name), "{name}");
    }
    assert!(core.contains("/crates/host/") && !front_end.contains("/crates/host/"), "{front_end}");
}
