//! CPython's own tests of the operating system, inside against outside.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use crate::support::{Caller, Case, Finish, Ran};

crate::cases![results_match_those_outside[Container]];

type Results = BTreeMap<String, String>;

const RUNNER: &str = include_str!("programs/cpython.py");
const DIFFERENCES: &str = include_str!("programs/cpython-differences.txt");

fn results(ran: Ran) -> Results {
    serde_json::from_str(ran.succeeds().out.lines().last().unwrap()).unwrap()
}

fn results_match_those_outside(case: &Case) {
    // The sandbox's user is never root, so an ordinary user's results are the measure for both callers.
    static OUTSIDE: OnceLock<Results> = OnceLock::new();
    let child = case.sandbox("", &["python3", "-c", RUNNER]).spawn().unwrap();
    let inside = std::thread::spawn(|| results(child.finish()));
    let outside = OUTSIDE.get_or_init(|| {
        let plain = Case::new(&case.suite, case.tier, Caller::User);
        results(plain.command(&[], "python3").args(["-c", RUNNER]).finish())
    });
    let inside = inside.join().unwrap();
    assert_eq!(case.alerts(), [""; 0]);
    assert!(outside.values().filter(|result| *result == "passed").count() > 500, "{outside:#?}");

    let listed: BTreeSet<_> = DIFFERENCES.lines().filter(|line| !line.starts_with('#')).collect();
    let names: BTreeSet<_> = outside.keys().chain(inside.keys()).collect();
    let different = names
        .into_iter()
        .filter(|name| inside.get(*name) != outside.get(*name) && !listed.contains(name.as_str()));
    let different: Vec<_> = different.map(|name| (name, outside.get(name), inside.get(name))).collect();
    assert!(different.is_empty(), "test, outside, inside: {different:#?}");
}
