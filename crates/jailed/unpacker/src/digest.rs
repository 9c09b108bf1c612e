//! SHA-256 digests, and a reader that takes one.

use std::io::Read;
use std::str::FromStr;
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::{invalid, shown};

/// Always 64 lower-case hexadecimal digits, so it is safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Sha256::new_with_prefix(bytes).into()
    }

    pub fn hex(&self) -> &str {
        &self.0
    }

    pub fn expect(&self, expected: &Self) -> io::Result<()> {
        if self == expected { Ok(()) } else { Err(invalid(format!("its digest is {self}, not {expected}"))) }
    }
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(cofferdam_wire::hex(&hasher.finalize()))
    }
}

impl FromStr for Digest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_hex =
            |hex: &&str| hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        let hex = text.strip_prefix("sha256:").filter(is_hex);
        hex.map(|hex| Self(hex.into())).ok_or_else(|| format!("`{}` is not a SHA-256 digest", shown(text)))
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "sha256:{}", self.0)
    }
}

/// Hashes and counts what is read through it, and fails past a limit.
pub struct Measured<R> {
    source: R,
    hasher: Sha256,
    limit: u64,
    pub bytes: u64,
}

impl<R> Measured<R> {
    pub fn new(source: R, limit: u64) -> Self {
        Self { source, hasher: Sha256::new(), limit, bytes: 0 }
    }

    pub fn digest(self) -> Digest {
        self.hasher.into()
    }
}

impl<R: Read> Read for Measured<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.bytes += count as u64;
        if self.bytes > self.limit {
            return Err(invalid("the image is over the size limit; raise it with --max-size"));
        }
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}
