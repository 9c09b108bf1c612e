//! Turning a feed into advisories. One malformed statement about the kernel refuses the whole feed.

mod cve;
mod debian;
mod osv;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::list::{Advisories, Advisory};
use crate::upstream::Upstream;

type Parsed<T = ()> = Result<T, String>;
/// An object whose values are still text, so that a database's other packages cost no memory.
type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// Judging and merging compare ranges with each other, so their number is bounded.
const MOST_RANGES: usize = 200;
const MOST_STATEMENTS: usize = 2_000_000;

pub(crate) fn parse(bytes: &[u8]) -> Parsed<Advisories> {
    let text = cofferdam_policy::decode(bytes);
    let document: &RawValue =
        serde_json::from_str(&text).map_err(|error| format!("it is not JSON ({error})"))?;
    let (mut found, mut budget) = (Advisories::new(), MOST_STATEMENTS);
    let several = match document.get().starts_with('[') {
        true => Some(document),
        false => typed::<Fields>(document)?.get("vulns").copied(),
    };
    for record in several.map_or(Ok(vec![document]), typed)? {
        let fields: Fields = typed(record)?;
        if fields.contains_key("cveMetadata") {
            cve::read(typed(record)?, &mut found)?;
        } else if fields.get("id").is_some_and(|id| id.get().starts_with('"')) {
            osv::read(typed(record)?, &mut found, &mut budget)?;
        } else {
            debian::read(&fields, &mut found)?;
        }
    }
    if found.is_empty() { Err("it has no advisory on the Linux kernel".into()) } else { Ok(found) }
}

fn typed<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Parsed<T> {
    serde_json::from_str(value.get()).map_err(|error| format!("it is malformed ({error})"))
}

/// Identifiers and package names are printed as they are, so they must be plain.
fn name(text: &str) -> Parsed<&str> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_+:".contains(&byte));
    if is_plain && (1..=64).contains(&text.len()) { Ok(text) } else { Err(format!("`{text}` is not a name")) }
}

/// The advisory of this id, made if need be. Its title is the first sentence of `description`.
fn entry<'a>(found: &'a mut Advisories, id: &str, description: Option<&str>) -> Parsed<&'a mut Advisory> {
    let advisory = found.entry(name(id)?.into()).or_default();
    if advisory.title.is_empty() {
        let text = description.unwrap_or_default();
        let text = text.split_once("vulnerability has been resolved:").map_or(text, |(_, rest)| rest).trim();
        let sentence =
            text.split('\n').flat_map(|line| line.split("  ")).flat_map(|part| part.split(". ")).next();
        advisory.title = sentence.unwrap_or_default().chars().take(100).collect();
    }
    Ok(advisory)
}

fn add_upstream(advisory: &mut Advisory, more: &Upstream) -> Parsed {
    let count = |upstream: &Upstream| upstream.affected.len() + upstream.fixes.len();
    if count(&advisory.upstream) + count(more) > MOST_RANGES {
        return Err(format!("an advisory has more than {MOST_RANGES} ranges"));
    }
    advisory.upstream.merge(more);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_about_the_kernel_is_refused() {
        let deep = "[".repeat(100_000);
        for feed in
            ["", "<html>", "null", "7", "{}", "[]", "[[]]", r#"{"vulns": 1}"#, r#"{"linux": []}"#, &deep]
        {
            assert!(parse(feed.as_bytes()).is_err(), "{feed}");
        }
        let other = br#"{"util-linux": {"CVE-2026-1": {"releases": {}}}}"#;
        assert!(parse(other).unwrap_err().contains("no advisory on the Linux kernel"));
    }
}
