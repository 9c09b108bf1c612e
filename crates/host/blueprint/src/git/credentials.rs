//! Finds the credentials in shared repositories' configuration, and puts a placeholder in the place of each.

use std::collections::BTreeSet;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cofferdam_policy::{Destination, Host};
use cofferdam_wire::Result;
use cofferdam_workspace::git_config::{Config, Key};
use cofferdam_workspace::tree::read_small;

/// What the sandbox sees in place of the credentials.
#[derive(Default)]
pub struct Masks {
    /// Each file that has one, and its content inside.
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// The key's family, its value, and its value inside.
    pub values: Vec<(String, Vec<u8>, Vec<u8>)>,
}

/// A value, cut around its credential.
struct Split {
    before: String,
    secret: Vec<u8>,
    after: String,
    /// For Basic authentication, the user's name and its colon, which are encoded with the credential.
    encoded_with: Option<Vec<u8>>,
}

impl Split {
    fn with(&self, placeholder: &str) -> Vec<u8> {
        let middle = self.encoded_with.as_ref().map_or(placeholder.into(), |user| {
            BASE64_STANDARD.encode([user, placeholder.as_bytes()].concat())
        });
        format!("{}{middle}{}", self.before, self.after).into()
    }
}

fn https_host(url: &str) -> Option<Host> {
    let authority = url.strip_prefix("https://")?.split('/').next()?;
    Some(Destination::parse(authority.rsplit('@').next()?, 443).ok()?.host)
}

/// The password, or a name that is long enough to be a token.
fn in_url(url: &str) -> Option<Split> {
    const MIN_TOKEN_BYTES: usize = 20;
    let (scheme, rest) = url.split_once("://").filter(|(scheme, _)| ["https", "http"].contains(scheme))?;
    let (login, _) = rest.split('/').next()?.rsplit_once('@')?;
    let (start, end) = match login.split_once(':') {
        Some((user, "" | "x-oauth-basic")) => (0, user.len()),
        Some((user, _)) => (user.len() + 1, login.len()),
        None => (0, Some(login.len()).filter(|length| *length >= MIN_TOKEN_BYTES)?),
    };
    let secret = percent_encoding::percent_decode_str(&login[start..end]).collect();
    Some(Split {
        before: format!("{scheme}://{}", &login[..start]),
        secret,
        after: rest[end..].into(),
        encoded_with: None,
    })
}

fn in_header(header: &str) -> Option<Split> {
    let (name, value) = header.split_once(':')?;
    let is_credential = ["auth", "token", "key", "cookie", "secret"]
        .iter()
        .any(|word| name.to_ascii_lowercase().contains(word));
    let last = value.split_whitespace().next_back().filter(|_| is_credential)?;
    let before = header.trim_end().strip_suffix(last)?.to_owned();
    let basic =
        before.to_ascii_lowercase().ends_with("basic ").then(|| BASE64_STANDARD.decode(last).ok()).flatten();
    let login = basic.and_then(|mut user| {
        let secret = user.split_off(user.iter().position(|byte| *byte == b':')? + 1);
        Some((user, secret)).filter(|(_, secret)| !secret.is_empty())
    });
    let (encoded_with, secret) = login.map_or((None, last.into()), |(user, secret)| (Some(user), secret));
    Some(Split { before, secret, after: String::new(), encoded_with })
}

/// `placeholder_for` gets each credential, and the hosts to which git would send it over TLS.
pub(crate) fn mask(
    repositories: &[PathBuf],
    mut placeholder_for: impl FnMut(Vec<u8>, BTreeSet<Host>) -> Result<String>,
) -> Result<Masks> {
    let mut masks = Masks::default();
    for path in repositories.iter().map(|repository| repository.join("config")) {
        let is_regular = path.symlink_metadata().is_ok_and(|found| found.is_file());
        let Some(mut config) =
            read_small(&path).filter(|_| is_regular).and_then(|content| Config::parse(&content))
        else {
            continue;
        };
        let settings = config.settings();
        let texts = || {
            settings.iter().flat_map(|(key, values)| {
                values.iter().filter_map(move |value| Some((key, str::from_utf8(value).ok()?)))
            })
        };
        let remotes = || {
            texts()
                .filter(|(key, _)| key.family() == "remote.url")
                .filter_map(|(_, url)| https_host(url))
                .collect()
        };
        let scope = |key: &Key| {
            key.subsection.as_ref().map(|url| https_host(&String::from_utf8_lossy(url)).into_iter().collect())
        };
        let before = config.to_bytes();
        for (key, value) in texts() {
            let found = match key.family().as_str() {
                "http.extraheader" => {
                    in_header(value).map(|split| (split, scope(key).unwrap_or_else(remotes)))
                }
                _ => in_url(value).map(|split| (split, https_host(value).into_iter().collect())),
            };
            if let Some((split, hosts)) = found {
                let placeholder = placeholder_for(split.secret.clone(), hosts)?;
                masks.values.push((key.family(), value.into(), split.with(&placeholder)));
            }
        }
        config.replace(
            masks.values.iter().map(|(key, real, shown)| (key.as_str(), real.as_slice(), shown.as_slice())),
        );
        masks.files.extend(Some((path, config.to_bytes())).filter(|(_, after)| *after != before));
    }
    Ok(masks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_credential_is_replaced() {
        let shown = |split: Option<Split>| {
            split.map(|split| {
                [split.with("P"), split.secret].map(|bytes| String::from_utf8(bytes).unwrap()).join(" ")
            })
        };
        for (url, expected) in [
            ("https://me:a%2Fb@example.com/r@v", Some("https://me:P@example.com/r@v a/b")),
            (
                "https://01234567890123456789@example.com/r",
                Some("https://P@example.com/r 01234567890123456789"),
            ),
            ("https://token:x-oauth-basic@example.com", Some("https://P:x-oauth-basic@example.com token")),
            ("https://me@example.com/r", None),
            ("ssh://git@example.com/r", None),
        ] {
            assert_eq!(shown(in_url(url)).as_deref(), expected);
        }
        for (header, expected) in [
            ("AUTHORIZATION: basic eDp0b2tlbg==", Some("AUTHORIZATION: basic eDpQ token")),
            ("Authorization: Bearer token", Some("Authorization: Bearer P token")),
            ("Accept-Language: en", None),
        ] {
            assert_eq!(shown(in_header(header)).as_deref(), expected);
        }
    }
}
