//! The numbers of kernel.org's releases.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::shown;

/// A release candidate sorts before its release. `-rc0` stands for the very start of a branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Version {
    pub branch: Branch,
    pub patch: u32,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Branch(pub u32, pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Candidate(u32),
    Released,
}

fn number(text: &str) -> Option<(u32, &str)> {
    let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    Some((digits.parse().ok()?, rest))
}

impl Branch {
    pub fn start(self) -> Version {
        Version { branch: self, patch: 0, stage: Stage::Candidate(0) }
    }

    /// A version above all of this branch, and below all of any later one.
    pub fn end(self) -> Version {
        Self(self.0, self.1.saturating_add(1)).start()
    }

    pub fn may_follow(self, earlier: Self) -> bool {
        self == earlier.end().branch || self == Self(earlier.0.saturating_add(1), 0)
    }
}

impl Version {
    pub const FIRST: Self = Self { branch: Branch(0, 0), patch: 0, stage: Stage::Released };

    fn split(text: &str) -> Option<(Self, &str)> {
        let (major, rest) = number(text)?;
        let (minor, rest) = number(rest.strip_prefix('.')?)?;
        let (patch, rest) = rest.strip_prefix('.').map_or(Some((0, rest)), number)?;
        Some((Self { branch: Branch(major, minor), patch, stage: Stage::Released }, rest))
    }

    /// The version at the start of a `uname -r` or of a package's version, however it spells a candidate.
    pub fn leading(text: &str) -> Option<Self> {
        let (version, rest) = Self::split(text)?;
        let candidate = rest.match_indices("rc").find_map(|(at, _)| {
            let is_in_word = rest[..at].ends_with(|before: char| before.is_ascii_alphabetic());
            number(&rest[at + 2..]).filter(|_| !is_in_word)
        });
        Some(candidate.map_or(version, |(count, _)| Self { stage: Stage::Candidate(count), ..version }))
    }

    pub fn is_candidate(self) -> bool {
        self.stage != Stage::Released
    }

    /// Whether it is from a stable branch, not the mainline, whose releases had three numbers until 3.0.
    pub fn is_stable(self) -> bool {
        self.patch > 0 && self.branch.0 > 2
    }

    /// What a release brought, its candidates may have had too.
    pub fn with_candidates(self) -> Self {
        if self.is_candidate() { self } else { Self { stage: Stage::Candidate(0), ..self } }
    }

    /// The least version above this one.
    pub fn successor(self) -> Self {
        match self.stage {
            Stage::Candidate(count) => Self { stage: Stage::Candidate(count.saturating_add(1)), ..self },
            Stage::Released => Self { patch: self.patch.saturating_add(1), ..self },
        }
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let exact = Self::split(text).and_then(|(version, rest)| match rest {
            "" => Some(version),
            _ => {
                let (count, rest) = number(rest.strip_prefix("-rc")?)?;
                rest.is_empty().then_some(Self { stage: Stage::Candidate(count), ..version })
            }
        });
        exact
            .or((text == "0").then_some(Self::FIRST))
            .ok_or_else(|| format!("`{}` is not a kernel version", shown(text)))
    }
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl fmt::Display for Branch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.branch)?;
        if self.patch > 0 {
            write!(formatter, ".{}", self.patch)?;
        }
        match self.stage {
            Stage::Candidate(count) => write!(formatter, "-rc{count}"),
            Stage::Released => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn candidates_sort_by_number_and_before_their_release() {
        let order = "2.6.27 6.9.12 6.10-rc1 6.10-rc2 6.10-rc10 6.10 6.10.1-rc1 6.10.1 6.10.10 7.0";
        let versions: Vec<Version> = order.split(' ').map(|text| text.parse().unwrap()).collect();
        assert!(versions.is_sorted_by(|a, b| a < b));
        assert_eq!(versions.iter().map(Version::to_string).collect::<Vec<_>>().join(" "), order);
    }

    #[test]
    fn a_candidate_is_found_in_every_spelling() {
        for release in ["7.3.0-rc6", "7.3-rc6-amd64", "7.3~rc6-1~exp1", "7.3.0-0.rc6.fc45", "7.3.0-070300rc6"]
        {
            assert_eq!(Version::leading(release), "7.3-rc6".parse().ok(), "{release}");
        }
        for release in ["7.3.0-arch1", "7.3.0-sparc64", "7.3.0-rcu", "7.3.0+é"] {
            assert_eq!(Version::leading(release), "7.3".parse().ok(), "{release}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "7", "7.", "7.3.", "v7.3", "7.3-rc", "7.3-rc1x", "7.99999999999", "7.3.*"] {
            assert!(text.parse::<Version>().is_err(), "{text}");
        }
    }
}
