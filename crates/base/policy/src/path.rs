//! Request paths, in the one form in which they are matched and sent on, and the patterns that match them.

use std::fmt;
use std::fmt::Write;

/// A path with no empty or dot segment, in which only what must be escaped is, in upper case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestPath(String);

impl RequestPath {
    /// `None` for a path that servers read in different ways.
    pub fn normalise(raw: &str) -> Option<Self> {
        let mut segments = Vec::new();
        for segment in raw.strip_prefix('/')?.split('/').map(normalise_escapes) {
            match segment?.as_str() {
                "" | "." => {}
                ".." => drop(segments.pop()?),
                // Some servers decode twice, take an escaped slash for a real one, or drop what follows `;`.
                segment if pieces(&segment.replace("%25", "%").to_ascii_uppercase()).any(is_dots) => {
                    return None;
                }
                segment if segment.split("%2F").any(|piece| piece.starts_with(';')) => return None,
                segment => segments.push(segment.to_owned()),
            }
        }
        let last = normalise_escapes(raw.rsplit('/').next()?)?;
        let is_directory = !segments.is_empty() && ["", ".", ".."].contains(&last.as_str());
        Some(Self(format!("/{}{}", segments.join("/"), if is_directory { "/" } else { "" })))
    }

    /// As written, and as a server reads it that decodes slashes.
    fn readings(&self) -> [Vec<&str>; 2] {
        let segments = || self.0.split('/').filter(|segment| !segment.is_empty());
        [
            segments().collect(),
            segments().flat_map(|segment| segment.split("%2F")).filter(|part| !part.is_empty()).collect(),
        ]
    }
}

fn pieces(segment: &str) -> impl Iterator<Item = &str> {
    segment
        .split("%2F")
        .map(|piece| piece.split(';').next().unwrap_or(piece).split("%3B").next().unwrap_or(piece))
}

fn is_dots(piece: &str) -> bool {
    [".", ".."].contains(&piece.replace("%2E", ".").as_str())
}

fn normalise_escapes(segment: &str) -> Option<String> {
    let (mut normal, mut bytes) = (String::new(), segment.bytes());
    while let Some(first) = bytes.next() {
        let mut digit = || u8::try_from(char::from(bytes.next()?).to_digit(16)?).ok();
        let byte = if first == b'%' { digit()? << 4 | digit()? } else { first };
        match byte {
            _ if byte.is_ascii_control() || byte == b'\\' => return None,
            _ if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => normal.push(byte.into()),
            _ if first != b'%' && b"!$&'()*+,;=:@".contains(&byte) => normal.push(byte.into()),
            _ => write!(normal, "%{byte:02X}").ok()?,
        }
    }
    Some(normal)
}

impl fmt::Display for RequestPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// `*` matches within a segment. A final `/**` matches the path before it, and all beneath that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathPattern(RequestPath);

impl PathPattern {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let is_plain = !text.strip_suffix("/**").unwrap_or(text).contains("**") && !text.contains(['?', '#']);
        RequestPath::normalise(text).filter(|_| is_plain).map(Self)
    }

    pub(crate) fn is_everything(&self) -> bool {
        self.0.0 == "/**"
    }

    /// Whether it matches however a server reads the path.
    pub(crate) fn surely_matches(&self, path: &RequestPath) -> bool {
        let strictly = |pattern: &str, segment: &str| {
            glob(pattern, segment)
                && (pattern.contains(';')
                    || pieces(segment).all(|piece| segment.contains("%2F") || glob(pattern, piece)))
        };
        self.0.readings().iter().zip(path.readings()).all(|(pattern, path)| matches(pattern, &path, strictly))
    }

    /// Whether it matches as any server may read the path: also in another case, decoded twice, or less a `;` and what follows.
    pub(crate) fn may_match(&self, path: &RequestPath) -> bool {
        let loosely = |pattern: &str, segment: &str| {
            let (pattern, segment) = (loose(pattern), loose(segment));
            glob(&pattern, &segment) || glob(&pattern, segment.split(';').next().unwrap_or_default())
        };
        let twice_decoded = RequestPath::normalise(&path.0.replace("%25", "%"));
        std::iter::once(path).chain(&twice_decoded).any(|path| {
            self.0
                .readings()
                .iter()
                .zip(path.readings())
                .any(|(pattern, path)| matches(pattern, &path, loosely))
        })
    }
}

/// Without case, and with the punctuation that may be written either way unescaped.
fn loose(segment: &str) -> String {
    let unescape =
        |text: String, mark: char| text.replace(&format!("%{:02x}", u32::from(mark)), &mark.to_string());
    "!$&'()+,;=:@".chars().fold(segment.to_ascii_lowercase(), unescape)
}

fn matches(pattern: &[&str], path: &[&str], same: impl Fn(&str, &str) -> bool) -> bool {
    let (fixed, is_open) = pattern.strip_suffix(&["**"]).map_or((pattern, false), |fixed| (fixed, true));
    (path.len() == fixed.len() || is_open && path.len() > fixed.len())
        && fixed.iter().zip(path).all(|(pattern, segment)| same(pattern, segment))
}

/// It never backtracks, since the earliest place for each part leaves the most for the rest.
fn glob(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |text, part| Some(text.split_once(part)?.1)))
        .is_some()
}

impl fmt::Display for PathPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn verdicts(pattern: &str, path: &str) -> (bool, bool) {
        let (pattern, path) = (PathPattern::parse(pattern).unwrap(), RequestPath::normalise(path).unwrap());
        (pattern.surely_matches(&path), pattern.may_match(&path))
    }

    #[test]
    fn paths_have_one_form() {
        for (raw, normal) in
            [("/a//b/./c/../d/", "/a/b/d/"), ("/%61/%2e%2E/%7e%2f%c3%a9", "/~%2F%C3%A9"), ("/a/..", "/")]
        {
            assert_eq!(RequestPath::normalise(raw).unwrap().to_string(), normal);
        }
        for raw in [
            "a",
            "/..",
            "/a/..;/b",
            "/a/x%2f..%2fb",
            "/a/%252e%252e/b",
            "/a\\b",
            "/a%5cb",
            "/a%00",
            "/a%2",
            "/%zz",
        ] {
            assert_eq!(RequestPath::normalise(raw), None, "{raw}");
        }
    }

    #[test]
    fn doubt_counts_against_the_request() {
        assert_eq!(verdicts("/a/**", "/a"), (true, true));
        assert_eq!(verdicts("/a/**", "/a/@b%2fc"), (true, true));
        assert_eq!(verdicts("/a/**", "/ab"), (false, false));
        assert_eq!(verdicts("/a/*.t*z", "/a/b.tar.gz"), (true, true));
        assert_eq!(verdicts("/a/*", "/a/b/c"), (false, false));
        assert_eq!(verdicts("/a/*.txt", "/a/other.jsp;.txt"), (false, true));
        for path in ["/%2561/b:c", "/A/b:c", "/a%2fb:c", "/a;x/b:c", "/a/b%3ac"] {
            assert_eq!(verdicts("/a/b:c", path), (false, true), "{path}");
        }
    }

    fn path() -> impl Strategy<Value = String> {
        "(/(a|b|A|\\.|\\.\\.|%2e|%2f|%61|%25|;|){1,3}){1,5}"
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 3000, ..crate::seeded() })]

        #[test]
        fn normalising_twice_changes_nothing(raw in path()) {
            if let Some(normal) = RequestPath::normalise(&raw) {
                prop_assert_eq!(RequestPath::normalise(&normal.0), Some(normal));
            }
        }

        /// The server decodes everything, drops parameters, and only then resolves dots.
        #[test]
        fn a_careless_server_stays_within_an_allow_and_out_of_a_deny(raw in path()) {
            if let Some(normal) = RequestPath::normalise(&raw) {
                let decoded = normal.0.replace("%2F", "/");
                let mut served = Vec::new();
                for segment in decoded.split('/').map(|segment| segment.split(';').next().unwrap()) {
                    match segment {
                        "" | "." => {}
                        ".." => drop(served.pop()),
                        name => served.push(name),
                    }
                }
                let (pattern, is_within) = (PathPattern::parse("/a/**").unwrap(), served.first() == Some(&"a"));
                prop_assert!(is_within || !pattern.surely_matches(&normal));
                prop_assert!(!is_within || pattern.may_match(&normal));
            }
        }
    }
}
