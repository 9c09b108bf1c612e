//! Docker's logins, in its file and behind its credential helpers, and a registry's challenges.

use std::collections::HashMap;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Mutex, PoisonError};

use base64::Engine;
use cofferdam_wire::{Failure, Result, Step};
use serde::Deserialize;

use super::reference::{DEFAULT_REGISTRY, canonical};
use crate::manifest::read_document;
use crate::{Helpers, shown};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Settings {
    auths: Option<HashMap<String, Written>>,
    creds_store: Option<String>,
    cred_helpers: Option<HashMap<String, String>>,
}

#[derive(Deserialize)]
struct Written {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Helped {
    username: String,
    secret: String,
}

#[derive(Clone)]
pub(super) enum Login {
    /// A user and a password, in Base64.
    Basic(String),
    /// A token server takes it for an access token.
    IdentityToken(String),
}

impl Login {
    fn basic(user: &str, password: &str) -> Self {
        Self::Basic(base64::engine::general_purpose::STANDARD.encode(format!("{user}:{password}")))
    }

    /// As a value of `Authorization`.
    pub fn into_basic(self) -> Option<String> {
        if let Self::Basic(encoded) = self { Some(format!("Basic {encoded}")) } else { None }
    }
}

/// The error is what went wrong with a helper. A public image needs no login, so that alone fails nothing.
type Found = std::result::Result<Option<Login>, String>;

pub(super) struct Logins<'a> {
    settings: Settings,
    helpers: Helpers<'a>,
    /// A helper may ask the user, so each registry is looked up once.
    found: Mutex<HashMap<String, Found>>,
}

impl<'a> Logins<'a> {
    pub fn read(helpers: Helpers<'a>) -> Result<Self> {
        Ok(Self { settings: settings()?, helpers, found: Mutex::default() })
    }

    /// For a registry's name or URL.
    pub fn get(&self, registry: &str) -> Found {
        let mut found = self.found.lock().unwrap_or_else(PoisonError::into_inner);
        found.entry(canonical(registry)).or_insert_with_key(|registry| self.find(registry)).clone()
    }

    fn find(&self, registry: &str) -> Found {
        let Settings { auths, creds_store, cred_helpers } = &self.settings;
        let own = cred_helpers
            .iter()
            .flatten()
            .find(|(key, _)| canonical(key) == registry)
            .map(|(_, helper)| helper);
        let helper = own.or(creds_store.as_ref()).filter(|helper| !helper.is_empty());
        let helped = helper.map_or(Ok(None), |helper| self.ask(helper, registry));
        let filled = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        let mut written = auths.iter().flatten().filter(|(key, _)| canonical(key) == registry).filter_map(
            |(_, written)| {
                let pair = || Some(Login::basic(written.username.as_ref()?, written.password.as_ref()?));
                filled(&written.identitytoken)
                    .map(Login::IdentityToken)
                    .or(filled(&written.auth).map(Login::Basic))
                    .or_else(pair)
            },
        );
        match (helped, written.next()) {
            (Ok(None) | Err(_), Some(written)) => Ok(Some(written)),
            (helped, _) => helped,
        }
    }

    fn ask(&self, helper: &str, registry: &str) -> Found {
        let name = format!("docker-credential-{helper}");
        let failed = |cause: &dyn std::fmt::Display| shown(format!("{name} {cause}"));
        let found = (self.helpers)(&name).filter(|_| !helper.contains('/'));
        let mut command = found.ok_or_else(|| failed(&"is not on PATH"))?;
        command
            .arg("get")
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut child = command.spawn().map_err(|error| failed(&format_args!("cannot start: {error}")))?;
        // Docker files its own registry under this address.
        let key = if registry == DEFAULT_REGISTRY {
            format!("https://index.{registry}/v1/")
        } else {
            registry.into()
        };
        let _ = child.stdin.take().map(|mut input| input.write_all(key.as_bytes()));
        let output = child.wait_with_output().map_err(|error| failed(&error))?;
        match serde_json::from_slice(&output.stdout).ok().filter(|_| output.status.success()) {
            Some(Helped { secret, .. }) if secret.is_empty() => Ok(None),
            Some(Helped { username, secret }) if username == "<token>" => {
                Ok(Some(Login::IdentityToken(secret)))
            }
            Some(Helped { username, secret }) => Ok(Some(Login::basic(&username, &secret))),
            None if output.stdout.starts_with(b"credentials not found") => Ok(None),
            None => Err(failed(&format_args!("gave no login ({})", output.status))),
        }
    }
}

fn settings() -> Result<Settings> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let Some(directory) = variable("DOCKER_CONFIG").or_else(|| Some(variable("HOME")?.join(".docker")))
    else {
        return Ok(Settings::default());
    };
    let path = directory.join("config.json");
    let step = format!("read {}", path.display());
    let bytes = match File::open(&path).and_then(read_document) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Settings::default()),
        bytes => bytes.step(&step)?,
    };
    let text = cofferdam_policy::decode(&bytes);
    // Docker takes an empty file for one with no login.
    if text.trim().is_empty() {
        return Ok(Settings::default());
    }
    // The parser's own message could quote a password.
    serde_json::from_str(&text).map_err(|error| {
        Failure::new(
            step,
            format_args!("it is not Docker's JSON, at line {}, column {}", error.line(), error.column()),
        )
        .remedy("mend it, or set DOCKER_CONFIG to another directory")
    })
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
