//! Untrusted values as bounded, visible text.

use cofferdam_policy::printable;
use serde_json::Value;

/// The most characters shown of an id or a keyword.
const NAME: usize = 80;
/// The most shown of a path, a host or a sentence. Any valid host name fits.
const LINE: usize = 260;
/// The most shown of an explanation.
const PROSE: usize = 700;

/// The second pass bounds what the first one's escapes added.
fn cut(text: &str, limit: usize) -> String {
    printable(printable(text.as_bytes(), limit).as_bytes(), limit)
}

fn show(value: &Value, limit: usize) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => cut(text, limit),
        other => cut(&other.to_string(), limit),
    }
}

pub fn name(value: &Value) -> String {
    show(value, NAME)
}

pub fn key(text: &str) -> String {
    cut(text, NAME)
}

pub fn line(value: &Value) -> String {
    show(value, LINE)
}

pub fn prose(value: &Value) -> String {
    show(value, PROSE)
}

pub fn sentence(text: &str) -> String {
    cut(text, PROSE)
}

/// `text`, or `fallback` if it is empty.
pub fn or(text: String, fallback: &str) -> String {
    if text.is_empty() { fallback.into() } else { text }
}

/// An array's items. A lone value stands for a list of one, so that it is not lost.
pub fn list(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        other => std::slice::from_ref(other),
    }
}

/// A number with its thousands separated.
pub fn number(value: impl TryInto<u64>) -> String {
    let digits = value.try_into().unwrap_or(u64::MAX).to_string();
    let mut text = String::new();
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// A count with a noun whose plural ends in "s".
pub fn plural(count: impl TryInto<u64>, noun: &str) -> String {
    let count = number(count);
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}
