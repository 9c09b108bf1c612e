//! Paths in JSON, which has only Unicode: percent-encoded, for use with `#[serde(with)]`.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

fn encode(path: impl AsRef<OsStr>) -> String {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    percent_encode(path.as_ref().as_bytes(), ESCAPED).to_string()
}

fn decode<T: From<OsString>>(text: String) -> T {
    OsString::from_vec(percent_decode_str(&text).collect()).into()
}

pub mod one {
    use super::*;

    pub fn serialize<S: Serializer>(path: impl AsRef<OsStr>, out: S) -> Result<S::Ok, S::Error> {
        encode(path).serialize(out)
    }

    pub fn deserialize<'a, D: Deserializer<'a>, T: From<OsString>>(input: D) -> Result<T, D::Error> {
        String::deserialize(input).map(decode)
    }
}

pub mod list {
    use super::*;

    pub fn serialize<S: Serializer>(paths: &[PathBuf], out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(paths.iter().map(encode))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Vec<PathBuf>, D::Error> {
        Ok(Vec::deserialize(input)?.into_iter().map(decode).collect())
    }
}

pub mod pairs {
    use super::*;

    type List<T> = Vec<(PathBuf, T)>;

    pub fn serialize<S: Serializer, T: Serialize>(list: &List<T>, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(list.iter().map(|(path, value)| (encode(path), value)))
    }

    pub fn deserialize<'a, D: Deserializer<'a>, T: Deserialize<'a>>(input: D) -> Result<List<T>, D::Error> {
        Ok(Vec::deserialize(input)?.into_iter().map(|(path, value)| (decode(path), value)).collect())
    }
}

pub mod keys {
    use super::*;

    type Map<T> = BTreeMap<PathBuf, T>;

    pub fn serialize<S: Serializer, T: Serialize>(map: &Map<T>, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(map.iter().map(|(path, value)| (encode(path), value)))
    }

    pub fn deserialize<'a, D: Deserializer<'a>, T: Deserialize<'a>>(input: D) -> Result<Map<T>, D::Error> {
        Ok(BTreeMap::deserialize(input)?.into_iter().map(|(path, value)| (decode(path), value)).collect())
    }
}
