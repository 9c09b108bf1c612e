//! Reading a policy or a tenants file, with errors that give the place and the fix.

use std::fmt;
use std::ops::Range;

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use crate::policy::Policy;
use crate::text::{closest, decode, printable};

/// The largest policy file.
pub const MAX_FILE_BYTES: usize = 1 << 20;
/// The most entries in any one list.
const MAX_LIST_ENTRIES: usize = 10_000;

/// A fault in a policy file. It displays as `LINE:COLUMN: MESSAGE`, with the line beneath.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub struct ParseError {
    pub line: usize,
    pub column: usize,
    pub message: String,
    excerpt: String,
}

impl ParseError {
    fn at(text: &str, offset: usize, message: &str) -> Self {
        let before = &text[..text.floor_char_boundary(offset)];
        let start = before.rfind('\n').map_or(0, |newline| newline + 1);
        Self {
            line: before.matches('\n').count() + 1,
            column: before[start..].chars().count() + 1,
            message: printable(message.as_bytes(), 400),
            excerpt: printable(text[start..].lines().next().unwrap_or_default().trim().as_bytes(), 100),
        }
    }
}

impl fmt::Display for ParseError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}: {}", self.line, self.column, self.message)?;
        if self.excerpt.is_empty() {
            Ok(())
        } else {
            write!(formatter, "\n  {} | {}", self.line, self.excerpt)
        }
    }
}

impl Policy {
    /// Parses a policy file. Its paths stay as written: see [`Policy::anchor`].
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let policy: Self = parse_table(bytes, Self::VERSION, check_sections, home_of)?;
        policy.watch.effective_rules().map_err(|(name, fault)| {
            let text = toml_text(bytes);
            let place = |table: Spanned<DeTable<'_>>| {
                Some(
                    table
                        .get_ref()
                        .get("watch")?
                        .get_ref()
                        .get("rules")?
                        .get_ref()
                        .get(name.as_str())?
                        .span(),
                )
            };
            ParseError::at(&text, start(DeTable::parse(&text).ok().and_then(place)), &fault.to_string())
        })?;
        Ok(policy)
    }
}

/// Parses another of our TOML formats, which takes the same encodings and limits as a policy.
pub fn parse_versioned<T: DeserializeOwned>(bytes: &[u8], version: u32) -> Result<T, ParseError> {
    parse_table(bytes, version, |_| Ok(()), |_| None)
}

/// A TOML file's text, with `\n` for any line ending.
pub fn toml_text(bytes: &[u8]) -> String {
    decode(bytes).replace("\r\n", "\n").replace('\r', "\n")
}

fn start(span: Option<Range<usize>>) -> usize {
    span.map_or(0, |span| span.start)
}

fn parse_table<T: DeserializeOwned>(
    bytes: &[u8],
    version: u32,
    check: fn(&DeTable<'_>) -> Result<(), Spanned<String>>,
    home_of: fn(&str) -> Option<Home>,
) -> Result<T, ParseError> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(ParseError::at(
            "",
            0,
            "the file is over the limit of 1MiB; check that it is the right one",
        ));
    }
    let text = toml_text(bytes);
    // A path with a replaced byte in it would name, and so hide, another file.
    if let Some(offset) = text.find(['\0', char::REPLACEMENT_CHARACTER]) {
        return Err(ParseError::at(
            &text,
            offset,
            "this is not UTF-8 text; save the file with the UTF-8 encoding",
        ));
    }
    let table = DeTable::parse(&text).map_err(|error| {
        let offset = start(error.span());
        ParseError::at(&text, offset, &syntax_advice(error.message(), &text, offset))
    })?;
    check_version(table.get_ref(), version)
        .and_then(|()| check(table.get_ref()))
        .and_then(|()| check_lengths(table.get_ref()))
        .map_err(|fault| ParseError::at(&text, fault.span().start, fault.get_ref()))?;
    T::deserialize(Deserializer::from(table))
        .map_err(|error| ParseError::at(&text, start(error.span()), &value_advice(error.message(), home_of)))
}

/// Comes first, since the keys of a newer format would only be reported as unknown.
fn check_version(table: &DeTable<'_>, current: u32) -> Result<(), Spanned<String>> {
    let Some(version) = table.get("version") else {
        let misspelt = table.keys().find(|key| closest(key.get_ref(), ["version"]).is_some());
        return Err(match misspelt {
            Some(key) => Spanned::new(key.span(), format!("unknown key `{key}`; did you mean `version`?")),
            None => Spanned::new(
                0..0,
                format!("the file has no version; make `version = {current}` its first line"),
            ),
        });
    };
    let number = version
        .get_ref()
        .as_integer()
        .and_then(|number| u32::from_str_radix(number.as_str(), number.radix()).ok());
    let message = match number {
        Some(number) if number == current => return Ok(()),
        Some(number) if number > current => {
            format!(
                "version {number} is newer than this Cofferdam reads; upgrade it, or write `version = {current}`"
            )
        }
        _ => format!("this is not a version; write `version = {current}`"),
    };
    Err(Spanned::new(version.span(), message))
}

/// Serde would fill a table's keys, by position, from a list given in its place.
fn check_sections(table: &DeTable<'_>) -> Result<(), Spanned<String>> {
    let Some((key, _)) = table.iter().find(|(key, value)| {
        value.get_ref().is_array() && !["extends", "profiles"].contains(&key.get_ref().as_ref())
    }) else {
        return Ok(());
    };
    let advice = match home_of(key.get_ref()) {
        Some(Home::Table(table)) => format!("it belongs under `[{table}]`"),
        Some(Home::Top) | None => format!("write it as a table, `[{key}]`, with its keys beneath"),
    };
    Err(Spanned::new(key.span(), format!("`{key}` cannot be a list at the top level; {advice}")))
}

fn check_lengths(table: &DeTable<'_>) -> Result<(), Spanned<String>> {
    table.values().try_for_each(|value| match value.get_ref() {
        DeValue::Table(inner) => check_lengths(inner),
        DeValue::Array(list) if list.len() > MAX_LIST_ENTRIES => {
            let message = format!("this list is over the limit of {MAX_LIST_ENTRIES} entries; shorten it");
            Err(Spanned::new(value.span(), message))
        }
        _ => Ok(()),
    })
}

fn syntax_advice(message: &str, text: &str, offset: usize) -> String {
    let start = text[..text.floor_char_boundary(offset)].rfind('\n').map_or(0, |newline| newline + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let advice = if line.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones"
    } else if line.contains(['\u{a0}', '\u{200b}', '\u{feff}']) {
        "replace the invisible or non-breaking spaces with plain ones"
    } else if message.contains("duplicate") {
        "keep one, and merge their contents"
    } else {
        "the file is TOML: write `key = \"text\"` or `key = [\"a\", \"b\"]`"
    };
    format!("{message}; {advice}")
}

/// Rewrites serde's messages in the policy's own terms.
fn value_advice(message: &str, home_of: fn(&str) -> Option<Home>) -> String {
    if let Some((key, expected)) =
        message.strip_prefix("unknown field `").and_then(|rest| rest.rsplit_once("`, expected "))
    {
        let here: Vec<_> = expected.split('`').skip(1).step_by(2).collect();
        let advice = match (home_of(key), closest(key, here.iter().copied())) {
            (Some(Home::Top), _) => "it belongs at the top level, outside any table".into(),
            (Some(Home::Table(table)), _) => format!("it belongs under `[{table}]`"),
            (None, Some(near)) => format!("did you mean `{near}`?"),
            (None, None) => format!("the keys here are: {}", here.join(", ")),
        };
        return format!("unknown key `{key}`; {advice}");
    }
    message.replace("expected a sequence", "expected a list in brackets, such as [\"a\", \"b\"]")
}

enum Home {
    Top,
    Table(String),
}

/// Where `key` is valid, according to the schema.
fn home_of(key: &str) -> Option<Home> {
    let schema = Policy::schema();
    let top = schema.get("properties")?.as_object()?;
    if top.contains_key(key) {
        return Some(Home::Top);
    }
    // Several tables have an `allow`, and this is the usual one.
    let network = top.get_key_value("network");
    network.into_iter().chain(top).find_map(|(table, property)| {
        let definition = schema.pointer(property.get("$ref")?.as_str()?)?;
        definition.get("properties")?.get(key).map(|_| Home::Table(table.clone()))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CLEAN: &str =
        "version = 1\n[network]\nallow = [\"xn--bcher-kva.example\"]\n[limits]\nmemory = \"2GiB\"\n";

    #[test]
    fn files_as_people_save_them_mean_the_same() {
        let clean = Policy::parse(CLEAN.as_bytes()).unwrap();
        assert_eq!(clean.limits.memory.unwrap().bytes(), 2 << 30);
        let marked = format!("\u{feff}{CLEAN}");
        let variants = [
            marked.clone().into_bytes(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            CLEAN.replace('\n', "\r\n").into_bytes(),
            CLEAN.replace('\n', "\r").into_bytes(),
            CLEAN.trim_end().into(),
            CLEAN.replace("xn--bcher-kva.example", "BÜCHER.Example.").into_bytes(),
            CLEAN.replace("2GiB", "2g").into_bytes(),
            CLEAN.replace("2GiB", "2 GiB").into_bytes(),
        ];
        for variant in variants {
            assert_eq!(Policy::parse(&variant).as_ref(), Ok(&clean), "{}", variant.escape_ascii());
        }
    }

    #[test]
    fn faults_give_the_line_and_the_fix() {
        let cases: &[(&[u8], usize, &str)] = &[
            (b"version = 1\n[network]\nalow = []", 3, "unknown key `alow`; did you mean `allow`?"),
            (b"version = 1\n\n[netwrk]", 3, "did you mean `network`?"),
            (b"version = 1\nallow = []", 2, "it belongs under `[network]`"),
            (b"version = 1\n[files]\nisolation = 'container'", 3, "it belongs at the top level"),
            (b"version = 1\n[files]\nzzz = 1", 3, "the keys here are: read, write, hide"),
            (b"version = 1\n[env]\nzzz = 1", 3, "the keys here are: set"),
            (b"version = 1\n[network]\nallow = [\n'a.test',\n'https://b.test/x',\n]", 5, "is a URL"),
            (b"version = 1\n[network]\nallow = 'a.test'", 3, "a list in brackets"),
            (b"version = 1\n[workspace]\nmode = 'readonly'", 3, "did you mean `read-only`?"),
            (b"version = 1\n[workspace]\nprotect = ['../x']", 3, "not inside the workspace"),
            (b"version = 1\n[files]\nhide = ['*.pem']", 3, "is a pattern"),
            (b"version = 1\r\n[limits]\r\nmemory = 512", 3, "with its unit"),
            (b"version = 1\n[limits]\npids = -1", 3, "whole number"),
            (b"version = 1\n[limits]\n[limits]", 3, "keep one"),
            (b"version = 1\nlimits = []", 2, "a table, `[limits]`"),
            (b"version = 1\nnetwork = [['a.test']]", 2, "a table, `[network]`"),
            (b"", 1, "`version = 1`"),
            (b"verison = 1", 1, "did you mean `version`?"),
            (b"\nversion = 2\nfuture = true", 2, "upgrade"),
            (b"version = '1'", 1, "write `version = 1`"),
            (b"version = 1\n# caf\xe9", 2, "UTF-8"),
            ("version = 1\nisolation = “container”".as_bytes(), 2, "curly quotes"),
        ];
        for (text, line, expected) in cases {
            let error = Policy::parse(text).unwrap_err();
            assert!(
                error.line == *line && error.message.contains(expected),
                "{}: {error}",
                text.escape_ascii()
            );
        }
    }

    #[test]
    fn size_limits() {
        let rules = |count| format!("version = 1\n[network]\nallow = [{}]", "'a.test',".repeat(count));
        assert_eq!(
            Policy::parse(rules(MAX_LIST_ENTRIES).as_bytes()).unwrap().network.allow.len(),
            MAX_LIST_ENTRIES
        );
        assert!(Policy::parse(rules(MAX_LIST_ENTRIES + 1).as_bytes()).unwrap_err().message.contains("10000"));
        assert!(Policy::parse(&vec![b'#'; MAX_FILE_BYTES + 1]).unwrap_err().message.contains("1MiB"));
        assert!(Policy::parse(format!("version = 1\na = {}", "[".repeat(100_000)).as_bytes()).is_err());
        assert!(Policy::parse(format!("version = 1\n[{}a]", "a.".repeat(100_000)).as_bytes()).is_err());
    }

    #[test]
    fn a_printed_policy_parses_back() {
        let text = format!("{CLEAN}cpus = 0.5\n[env]\nset = ['A', 'B=1=2']\n[files]\nread = ['123']");
        let mut policy = Policy::parse(text.as_bytes()).unwrap();
        policy.limits = policy.effective_limits();
        assert_eq!(Policy::parse(policy.to_toml().unwrap().as_bytes()), Ok(policy));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_file_never_prints_control_bytes(at in 0..CLEAN.len(), junk in "[\\x00-\\x7fé\u{202e}]{1,3}") {
            let text = format!("{}{junk}{}", &CLEAN[..at], &CLEAN[at..]);
            if let Err(error) = Policy::parse(text.as_bytes()) {
                let hostile = |character: char| character == '\u{202e}' || character.is_control() && character != '\n';
                prop_assert!(!error.to_string().contains(hostile));
            }
        }
    }
}
