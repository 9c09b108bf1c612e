//! Finds a credential in a value of git's configuration.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::git_config::Key;

/// A value, cut around its credential.
pub struct Split {
    before: String,
    pub secret: Vec<u8>,
    after: String,
    /// For Basic authentication, the user's name and its colon, which are encoded with the credential.
    encoded_with: Option<Vec<u8>>,
}

impl Split {
    pub fn with(&self, placeholder: &str) -> Vec<u8> {
        let middle = self.encoded_with.as_ref().map_or(placeholder.into(), |user| {
            BASE64_STANDARD.encode([user, placeholder.as_bytes()].concat())
        });
        format!("{}{middle}{}", self.before, self.after).into()
    }
}

pub fn find(key: &Key, value: &[u8]) -> Option<Split> {
    let value = str::from_utf8(value).ok()?;
    if key.family() == "http.extraheader" { in_header(value) } else { in_url(value) }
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
