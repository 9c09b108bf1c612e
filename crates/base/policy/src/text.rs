//! Values that are written as text, the same in a flag as in a policy file.

use std::borrow::Cow;
use std::fmt;
use std::fmt::Write;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::{Error, Visitor};

/// Why a value was refused, and what to write instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{value}` {problem}")]
pub struct InvalidValue {
    value: String,
    problem: String,
}

impl InvalidValue {
    pub(crate) fn new(value: &str, problem: impl Into<String>) -> Self {
        Self { value: printable(value.as_bytes(), 80), problem: problem.into() }
    }
}

/// The text of a file that a person saved: UTF-8, or what its byte order mark says. Other bytes become U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Untrusted bytes as one line that cannot drive a terminal or reorder text, cut after `limit` characters.
pub fn printable(bytes: &[u8], limit: usize) -> String {
    let mut text = String::new();
    let units = bytes
        .utf8_chunks()
        .flat_map(|chunk| chunk.valid().chars().map(Ok).chain(chunk.invalid().iter().map(Err)));
    for (index, unit) in units.enumerate() {
        match unit {
            _ if index == limit => return text + "...",
            Ok(plain @ ('"' | '\'' | '\\')) => text.push(plain),
            Ok(character) => text.extend(character.escape_debug()),
            Err(byte) => drop(write!(text, "\\x{byte:02x}")),
        }
    }
    text
}

/// The candidate that `word` is most likely a misspelling of.
pub(crate) fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    let scored = candidates.into_iter().map(|candidate| (strsim::jaro_winkler(&word, candidate), candidate));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, best)| best)
}

/// Parses one of a fixed set of words.
pub(crate) fn keyword<T: Copy>(text: &str, what: &str, words: &[(&str, T)]) -> Result<T, InvalidValue> {
    let wanted = text.trim().replace('_', "-");
    let found = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(&wanted));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = words.iter().map(|(word, _)| *word).collect();
        let advice = match closest(text, names.iter().copied()) {
            Some(word) => format!("did you mean `{word}`?"),
            None => format!("use one of: {}", names.join(", ")),
        };
        InvalidValue::new(text, format!("is not {what}; {advice}"))
    })
}

/// Deserialises through `FromStr`. With `numbers`, a TOML number is parsed as its digits would be.
pub(crate) struct TextVisitor<T> {
    pub expecting: &'static str,
    pub numbers: bool,
    pub target: PhantomData<T>,
}

impl<T: FromStr<Err = InvalidValue>> TextVisitor<T> {
    fn number<E: Error>(self, number: impl fmt::Display) -> Result<T, E> {
        if !self.numbers {
            return Err(E::invalid_type(serde::de::Unexpected::Other("a number"), &self));
        }
        self.visit_str(&number.to_string())
    }
}

impl<T: FromStr<Err = InvalidValue>> Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.expecting)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
        self.number(number)
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<T, E> {
        self.number(number)
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<T, E> {
        self.number(number)
    }
}

/// Implements serde's traits and `JsonSchema` for a type through its `FromStr` and `Display`.
macro_rules! text_value {
    ($type:ty, $expecting:literal, numbers: $numbers:literal, $schema:tt) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let text = self.to_string();
                match (text.parse(), text.parse()) {
                    (Ok(whole), _) if $numbers => serializer.serialize_u64(whole),
                    (_, Ok(fraction)) if $numbers => serializer.serialize_f64(fraction),
                    _ => serializer.serialize_str(&text),
                }
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let target = std::marker::PhantomData;
                let visitor = $crate::text::TextVisitor { expecting: $expecting, numbers: $numbers, target };
                if $numbers { deserializer.deserialize_any(visitor) } else { deserializer.deserialize_str(visitor) }
            }
        }

        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                let mut schema = schemars::json_schema!($schema);
                schema.insert("description".into(), $expecting.into());
                schema
            }
        }
    };
    ($type:ty, $expecting:literal) => {
        $crate::text::text_value!($type, $expecting, numbers: false, { "type": "string" });
    };
}
pub(crate) use text_value;

/// Defines an enum that is written as one of a fixed set of words. The first is the default.
macro_rules! keywords {
    ($(#[$doc:meta])* $name:ident, $what:literal, { $first:ident = $first_word:literal $(, $variant:ident = $word:literal)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name {
            #[default]
            $first,
            $($variant),*
        }

        impl std::str::FromStr for $name {
            type Err = $crate::InvalidValue;

            fn from_str(text: &str) -> Result<Self, $crate::InvalidValue> {
                $crate::text::keyword(text, $what, &[($first_word, Self::$first), $(($word, Self::$variant)),*])
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str(match self {
                    Self::$first => $first_word,
                    $(Self::$variant => $word),*
                })
            }
        }

        $crate::text::text_value!($name, $what, numbers: false, { "type": "string", "enum": [$first_word, $($word),*] });
    };
}
pub(crate) use keywords;

#[cfg(test)]
mod tests {
    use super::printable;

    #[test]
    fn escapes_what_could_drive_a_terminal() {
        assert_eq!(printable("a\x1b[2J\n\u{9b}\u{202e}é'".as_bytes(), 80), r"a\u{1b}[2J\n\u{9b}\u{202e}é'");
        assert_eq!(printable(b"a\xffb", 80), r"a\xffb");
        assert_eq!(printable(b"abcdef", 3), "abc...");
        assert_eq!(printable(b"abc", 3), "abc");
    }
}
