//! Where a secret's value comes from, and logins whose tokens the proxy keeps.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::destination::Destination;
use crate::policy_path::{HomePath, PolicyPath};
use crate::text::{InvalidValue, text_value};

/// `NAME=file:PATH`, `NAME=command:CMD` or `NAME=env:OTHER`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretSource {
    pub name: String,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    File(PolicyPath),
    Command(String),
    /// Where `NAME` itself is not set.
    Variable(String),
}

impl FromStr for SecretSource {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let (name, rest) = text.split_once('=').unwrap_or_default();
        let source = match rest.split_once(':').filter(|(_, rest)| !rest.is_empty() && !name.is_empty()) {
            Some(("file", path)) => Source::File(path.parse()?),
            Some(("command", command)) => Source::Command(command.into()),
            Some(("env", variable)) => Source::Variable(variable.into()),
            // The rest may be the secret itself.
            _ => {
                return Err(InvalidValue::new(
                    name,
                    "has no source; write NAME=file:PATH or NAME=command:CMD",
                ));
            }
        };
        Ok(Self { name: name.trim().into(), source })
    }
}

impl fmt::Display for SecretSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            Source::File(path) => write!(formatter, "{}=file:{path}", self.name),
            Source::Command(command) => write!(formatter, "{}=command:{command}", self.name),
            Source::Variable(variable) => write!(formatter, "{}=env:{variable}", self.name),
        }
    }
}

text_value!(SecretSource, "a name and its source, such as \"TOKEN=file:~/token\"");

/// An `https` URL with no query.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub destination: Destination,
    pub path: String,
}

impl FromStr for Endpoint {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let parts = text
            .strip_prefix("https://")
            .and_then(|rest| rest.split_once('/'))
            .filter(|_| !text.contains('?'));
        let (authority, path) =
            parts.ok_or_else(|| InvalidValue::new(text, "is not of the form https://HOST/PATH"))?;
        Ok(Self { destination: Destination::parse(authority, 443)?, path: format!("/{path}") })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "https://{}{}", self.destination, self.path)
    }
}

text_value!(Endpoint, "a URL in quotes");

/// An OAuth login that a program keeps in a JSON file. Its fields are named by JSON pointers, such as `/tokens/access`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Login {
    /// In the caller's home. The sandbox's has one with placeholders.
    pub file: HomePath,
    /// Where tokens are issued and refreshed.
    pub token_url: Endpoint,
    /// The hosts that get the access token.
    pub hosts: Vec<crate::Rule>,
    pub access: String,
    pub refresh: String,
    /// When the access token expires, in milliseconds since 1970.
    #[serde(default)]
    pub expires: Option<String>,
    /// An ID token, which the sandbox gets without its signature.
    #[serde(default)]
    pub identity: Option<String>,
    /// Further fields that the sandbox gets as they are.
    #[serde(default)]
    pub keep: Vec<String>,
    /// What the placeholders for the access and the refresh token start with.
    #[serde(default)]
    pub prefixes: [String; 2],
}
