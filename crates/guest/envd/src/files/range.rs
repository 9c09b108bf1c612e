//! The part of a file that a download asks for.

use std::ops::Range;

use hyper::HeaderMap;

use crate::body::header;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Wanted {
    Whole,
    Part(Range<u64>),
    /// It starts past the end.
    Nothing,
}

/// HTTP lets a server answer with the whole file. This one does for several ranges, and for a condition, since it gives
/// nothing by which a client could tell that the file is still the same.
pub(super) fn wanted(headers: &HeaderMap, size: u64) -> Wanted {
    let range = header(headers, "range").filter(|_| !headers.contains_key("if-range"));
    let Some((first, last)) = range.and_then(|range| range.strip_prefix("bytes=")?.trim().split_once('-'))
    else {
        return Wanted::Whole;
    };
    let range = match (first.parse::<u64>(), last.parse::<u64>()) {
        (Ok(first), Ok(last)) if first <= last => first..last.saturating_add(1).min(size),
        (Ok(first), _) if last.is_empty() => first..size,
        (_, Ok(count)) if first.is_empty() => size.saturating_sub(count)..size,
        _ => return Wanted::Whole,
    };
    if range.is_empty() { Wanted::Nothing } else { Wanted::Part(range) }
}

#[cfg(test)]
mod tests {
    use super::Wanted::{Nothing, Part, Whole};

    #[test]
    fn ranges_are_read_as_http_has_them() {
        for (range, expected) in [
            ("bytes=2-4", Part(2..5)),
            ("bytes=2-", Part(2..10)),
            ("bytes=-3", Part(7..10)),
            ("bytes=-30", Part(0..10)),
            ("bytes=0-18446744073709551615", Part(0..10)),
            ("bytes=10-", Nothing),
            ("bytes=-0", Nothing),
            ("bytes=4-2", Whole),
            ("bytes=0-1,4-5", Whole),
            ("lines=1-2", Whole),
        ] {
            let headers = [(hyper::header::RANGE, range.parse().unwrap())].into_iter().collect();
            assert_eq!(super::wanted(&headers, 10), expected, "{range}");
        }
    }
}
