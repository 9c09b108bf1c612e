//! A path on the host, as a policy names it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::text::{InvalidValue, text_value};

/// A path on the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicyPath(pub PathBuf);

impl PolicyPath {
    /// Makes it absolute: `~` becomes `home`, and a relative path starts at `base`.
    pub fn anchor(&mut self, base: &Path, home: Option<&Path>) -> Result<(), InvalidValue> {
        let full = match (self.0.strip_prefix("~"), home) {
            (Ok(rest), Some(home)) => home.join(rest),
            (Ok(_), None) => {
                let problem = "starts with `~`, but HOME is not set; set it, or write the whole path";
                return Err(InvalidValue::new(&self.to_string(), problem));
            }
            (Err(_), _) => base.join(&self.0),
        };
        self.0 = full.components().collect();
        Ok(())
    }
}

impl FromStr for PolicyPath {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let problem = if text.is_empty() || text.contains('\0') {
            "is not a path; write one such as `data` or `~/.pyenv`"
        } else if text.contains('*') {
            // Taken literally, `hide = ["*.pem"]` would hide nothing and say nothing.
            "is a pattern, but only plain paths work here; list each path, or the directory that holds them"
        } else if text.starts_with('$') {
            "starts with a variable, which is not expanded; write `~` for the home directory"
        } else {
            return Ok(Self(text.into()));
        };
        Err(InvalidValue::new(text, problem))
    }
}

impl fmt::Display for PolicyPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(formatter)
    }
}

text_value!(PolicyPath, "a path in quotes");

/// A path in a home, relative to its top.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HomePath(pub PathBuf);

impl FromStr for HomePath {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let PolicyPath(path) = text.strip_prefix("~/").unwrap_or(text).parse()?;
        if !path.components().all(|part| matches!(part, std::path::Component::Normal(_))) {
            return Err(InvalidValue::new(
                text,
                "is not in a home; write a path without `..`, such as `.config/tool`",
            ));
        }
        Ok(Self(path.components().collect()))
    }
}

impl fmt::Display for HomePath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(formatter)
    }
}

text_value!(HomePath, "a path in quotes, relative to the home");
