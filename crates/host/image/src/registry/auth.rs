//! Docker's credential file, and a registry's challenges.

use std::collections::HashMap;
use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;

use base64::Engine;
use cofferdam_wire::{Failure, Result, Step};
use serde::Deserialize;

use super::reference::canonical;
use crate::manifest::read_document;

#[derive(Deserialize)]
struct Settings {
    auths: Option<HashMap<String, Login>>,
}

#[derive(Deserialize)]
struct Login {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
}

/// The `Authorization` value for this registry's user and password, if the caller has logged in to it.
pub(super) fn login(registry: &str) -> Result<Option<String>> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let Some(directory) = variable("DOCKER_CONFIG").or_else(|| Some(variable("HOME")?.join(".docker")))
    else {
        return Ok(None);
    };
    let path = directory.join("config.json");
    let step = format!("read {}", path.display());
    let bytes = match File::open(&path).and_then(read_document) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.step(&step)?,
    };
    let text = cofferdam_policy::decode(&bytes);
    // Docker takes an empty file for one with no login.
    if text.trim().is_empty() {
        return Ok(None);
    }
    // The parser's own message could quote a password.
    let settings = serde_json::from_str::<Settings>(&text).map_err(|error| {
        Failure::new(
            step,
            format_args!("it is not Docker's JSON, at line {}, column {}", error.line(), error.column()),
        )
        .remedy("mend it, or set DOCKER_CONFIG to another directory")
    })?;
    let logins = settings.auths.into_iter().flatten().filter(|(key, _)| canonical(key) == registry);
    let encode = |pair: String| base64::engine::general_purpose::STANDARD.encode(pair);
    let mut encoded = logins.filter_map(|(_, Login { auth, username, password })| {
        auth.filter(|auth| !auth.is_empty()).or_else(|| Some(encode(format!("{}:{}", username?, password?))))
    });
    Ok(encoded.next().map(|encoded| format!("Basic {encoded}")))
}

/// A `WWW-Authenticate` value. The scheme and the keys are in lower case.
pub(super) struct Challenge {
    pub scheme: String,
    pub parameters: HashMap<String, String>,
}

impl Challenge {
    pub fn parse(text: &str) -> Self {
        let (scheme, mut rest) = text.trim().split_once(' ').unwrap_or((text, ""));
        let mut parameters = HashMap::new();
        while let Some((key, after)) = rest.split_once('=') {
            let (after, end) = after.strip_prefix('"').map_or((after, ','), |quoted| (quoted, '"'));
            let (value, after) = after.split_once(end).unwrap_or((after, ""));
            parameters.insert(key.trim_matches([',', ' ']).to_ascii_lowercase(), value.into());
            rest = after;
        }
        Self { scheme: scheme.to_ascii_lowercase(), parameters }
    }
}

#[cfg(test)]
mod tests {
    use super::Challenge;

    #[test]
    fn a_quoted_value_may_hold_commas() {
        let challenge =
            Challenge::parse(r#"Bearer scope="a:pull,push", Realm="https://a.test/t?x=1",service=b"#);
        assert_eq!(challenge.scheme, "bearer");
        assert_eq!(
            ["scope", "realm", "service"].map(|key| &*challenge.parameters[key]),
            ["a:pull,push", "https://a.test/t?x=1", "b"]
        );
    }
}
