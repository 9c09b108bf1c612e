//! What headless Chromium makes of the page.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use crate::hostile::{ESCAPED, MARKUP, poisoned_page};
use crate::samples::between;

const ISOLATED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../scripts/isolated");
const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --enable-logging=stderr --dump-dom";
/// Part of the console's message about anything that the page's policy refuses.
const REFUSAL: &str = "Content Security Policy";

/// The document as Chromium built it, and its console. It runs with no network but loopback.
fn load(page: &str) -> (String, String) {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("report.html");
    fs::write(&file, page).unwrap();
    let is_root = fs::metadata(&file).unwrap().uid() == 0;
    let output = Command::new(ISOLATED)
        .args(["timeout", "--kill-after=5", "120", "chromium"])
        .args(FLAGS.split_whitespace())
        .args(is_root.then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", directory.path().join("profile").display()))
        .arg(format!("file://{}", file.display()))
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let console = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(
        output.status.success(),
        "chromium, which must be on PATH, ended with {}: {console}",
        output.status
    );
    (String::from_utf8(output.stdout).unwrap(), console)
}

/// The names of the opening tags, in order. A serialised document has a literal `<` nowhere else.
fn elements(document: &str) -> Vec<&str> {
    let names = document.split('<').filter_map(|rest| rest.split([' ', '>']).next());
    names.filter(|name| name.starts_with(char::is_alphabetic)).collect()
}

#[test]
#[ignore = "it needs Chromium; scripts/test runs it"]
fn hostile_text_makes_no_element_unless_it_is_unescaped() {
    let page = poisoned_page();
    let (document, console) = load(&page);
    assert_eq!(elements(&document), elements(&page));
    assert!(!elements(&document).iter().any(|name| ["x-guest", "script"].contains(name)));
    assert_eq!(document.matches("&lt;x-guest&gt;").count(), page.matches("&lt;x-guest&gt;").count());
    assert!(!console.contains(REFUSAL), "the policy refused the page's own style: {console}");

    // Unescaped, the same text makes elements, and only the policy stops its script.
    let unescaped = page.replace(ESCAPED, MARKUP);
    let (document, console) = load(&unescaped);
    assert!(["x-guest", "script"].iter().all(|name| elements(&document).contains(name)));
    assert_eq!(between(&document, "<title>", "</title>"), "Cofferdam report");
    assert!(console.contains(REFUSAL), "{console}");

    let (document, _) = load(&unescaped.replace("http-equiv=", "name="));
    assert_eq!(between(&document, "<title>", "</title>"), "ran");
}
