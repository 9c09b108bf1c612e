//! Fields of a request that the server's front end reads too, for the audit log. Both must find the same ones.

use hyper::{HeaderMap, Uri};
use percent_encoding::percent_decode_str;

use crate::body::header;
use crate::connect;

/// The first value of this name in the query that is not empty.
pub fn query(uri: &Uri, wanted: &str) -> Option<String> {
    let mut pairs = uri.query()?.split('&').filter_map(|pair| pair.split_once('='));
    let value = pairs.find(|(name, value)| *name == wanted && !value.is_empty())?.1.replace('+', " ");
    Some(percent_decode_str(&value).decode_utf8_lossy().into())
}

/// The user that a Connect request names. If that cannot be decoded it is taken as it stands, and names no account.
pub fn user(headers: &HeaderMap) -> Option<String> {
    let basic = header(headers, "authorization")?.strip_prefix("Basic ")?;
    let credentials = connect::decode(basic).unwrap_or_else(|_| basic.into());
    String::from_utf8_lossy(&credentials).split(':').next().filter(|name| !name.is_empty()).map(Into::into)
}

/// The `Content-Disposition` among the headers of a form's part.
pub fn disposition(head: &[u8]) -> String {
    let head = String::from_utf8_lossy(head);
    let mut fields = head.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(name, _)| name.eq_ignore_ascii_case("content-disposition")).unwrap_or_default().1.into()
}

/// The parameter `wanted` of a header such as `form-data; name="file"`.
pub fn parameter(header: &str, wanted: &str) -> Option<String> {
    let mut rest = header;
    loop {
        let (name, tail) = rest.split_once(';')?.1.split_once('=')?;
        let value;
        (value, rest) = match tail.strip_prefix('"') {
            Some(quoted) => unquote(quoted)?,
            None => (tail.split(';').next()?.trim().into(), tail),
        };
        if name.trim().eq_ignore_ascii_case(wanted) {
            return Some(value);
        }
    }
}

/// The text up to the closing quote, and what follows that.
fn unquote(text: &str) -> Option<(String, &str)> {
    let (mut value, mut rest) = (String::new(), text.chars());
    loop {
        match rest.next()? {
            '"' => return Some((value, rest.as_str())),
            '\\' if rest.as_str().starts_with(['"', '\\']) => value.extend(rest.next()),
            other => value.push(other),
        }
    }
}
