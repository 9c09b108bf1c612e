//! Puts secrets into requests to their own hosts, and notices placeholders and decoys that go anywhere else.

use std::sync::{Arc, Mutex, PoisonError};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cofferdam_policy::{Destination, Host};
use hyper::Request;
use hyper::header::{HeaderMap, HeaderValue};
use memchr::memmem;

use crate::Event;
use crate::messages::{Mark, Substitution};
use crate::meter::Meter;

pub(crate) struct Secrets {
    substitutions: Mutex<Vec<Substitution>>,
    marks: Vec<Mark>,
    meter: Arc<Meter>,
}

/// Looks for marks in one stream or request, and reports each once.
pub(crate) struct Scanner {
    unseen: Vec<Mark>,
    /// The end of what came before, in which a mark may have begun.
    tail: Vec<u8>,
    destination: Destination,
    meter: Arc<Meter>,
}

const MAX_MARK_BYTES: usize = 64;

impl Scanner {
    pub fn scan(&mut self, bytes: &[u8]) {
        self.tail.extend(&bytes[..bytes.len().min(MAX_MARK_BYTES)]);
        let is_in = |mark: &mut Mark| {
            [bytes, &self.tail].iter().any(|part| memmem::find(part, mark.text.as_bytes()).is_some())
        };
        for mark in self.unseen.extract_if(.., is_in) {
            (self.meter.record)(Event::Leak { destination: self.destination.clone(), mark: mark.name });
        }
        let last = if bytes.len() > MAX_MARK_BYTES { bytes } else { &self.tail };
        self.tail = last[last.len().saturating_sub(MAX_MARK_BYTES)..].to_vec();
    }

    pub fn scan_head<B>(&mut self, request: &Request<B>) {
        self.scan(request.uri().to_string().as_bytes());
        for (name, value) in request.headers() {
            self.scan(name.as_ref());
            self.scan(basic_credentials(value).as_deref().unwrap_or(value.as_bytes()));
        }
    }
}

fn basic_credentials(value: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, encoded) = value.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("basic").then(|| BASE64_STANDARD.decode(encoded.trim()).ok())?
}

/// What a request was given, and so what its answer must not show.
#[derive(Default)]
pub(crate) struct Given {
    pub names: Vec<String>,
    pub values: Vec<Vec<u8>>,
}

impl Secrets {
    pub fn new(substitutions: Vec<Substitution>, marks: Vec<Mark>, meter: Arc<Meter>) -> Self {
        Self { substitutions: substitutions.into(), marks, meter }
    }

    fn of_host(&self, host: &Host) -> Vec<Substitution> {
        let all = self.substitutions.lock().unwrap_or_else(PoisonError::into_inner);
        all.iter().filter(|secret| secret.host == *host).cloned().collect()
    }

    pub fn renew(&self, name: &str, value: &[u8]) {
        let mut all = self.substitutions.lock().unwrap_or_else(PoisonError::into_inner);
        for secret in all.iter_mut().filter(|secret| secret.name == name) {
            secret.value = value.into();
        }
    }

    /// A placeholder belongs only in TLS to its own host.
    pub fn scanner(&self, destination: &Destination, is_tls: bool) -> Scanner {
        let own = self.of_host(&destination.host);
        let is_own = |mark: &Mark| own.iter().any(|secret| secret.placeholder.contains(&mark.text));
        let unseen = self.marks.iter().filter(|mark| !is_tls || !is_own(mark));
        let told = |mark: &Mark| Mark {
            name: format!("{}{}", mark.name, if is_own(mark) { ", without TLS," } else { "" }),
            text: mark.text.clone(),
        };
        let unseen = unseen.map(told).collect();
        Scanner { unseen, tail: Vec::new(), destination: destination.clone(), meter: Arc::clone(&self.meter) }
    }

    /// Call it only for a request that goes to `host` over verified TLS.
    pub fn substitute(&self, host: &Host, headers: &mut HeaderMap) -> Given {
        let mut secrets = self.of_host(host);
        secrets.retain(|secret| !secret.value.is_empty());
        // A server may show in one answer what an earlier request gave it.
        let mut given =
            Given { names: Vec::new(), values: secrets.iter().map(|secret| secret.value.clone()).collect() };
        for value in headers.values_mut().filter(|_| !secrets.is_empty()) {
            let decoded = basic_credentials(value);
            let (mut bytes, mut has_changed) =
                (decoded.clone().unwrap_or_else(|| value.as_bytes().into()), false);
            for secret in &secrets {
                // Once only, so that a header cannot be made to swell.
                if let Some(start) = memmem::find(&bytes, secret.placeholder.as_bytes()) {
                    bytes.splice(start..start + secret.placeholder.len(), secret.value.iter().copied());
                    given.names.extend((!given.names.contains(&secret.name)).then(|| secret.name.clone()));
                    has_changed = true;
                }
            }
            if has_changed && decoded.is_some() {
                let encoded = BASE64_STANDARD.encode(bytes);
                bytes = format!("Basic {encoded}").into();
                given.values.push(encoded.into());
            }
            if let Some(Ok(mut filled)) = has_changed.then(|| HeaderValue::from_bytes(&bytes)) {
                // This keeps it out of HTTP/2's compression tables.
                filled.set_sensitive(true);
                *value = filled;
            }
        }
        given
    }
}

/// Overwrites each of `values` in `bytes`. Returns how many bytes at the end could be the start of another.
///
/// That count never depends on what a value starts with, or the cut of an answer would confirm guesses at it.
pub(crate) fn mask(bytes: &mut [u8], values: &[Vec<u8>]) -> usize {
    for value in values {
        let starts: Vec<_> = memmem::find_iter(bytes, value).collect();
        starts.into_iter().for_each(|start| bytes[start..start + value.len()].fill(b'*'));
    }
    let longest = values.iter().map(Vec::len).max().unwrap_or(0);
    bytes.iter().rev().take(longest.saturating_sub(1)).take_while(|byte| !byte.is_ascii_control()).count()
}

#[cfg(test)]
mod tests {
    use super::mask;

    #[test]
    fn what_is_held_back_says_nothing_of_the_value() {
        let held = |text: &str| mask(&mut text.as_bytes().to_vec(), &[b"secret".into()]);
        assert_eq!(["a guess: sec", "a guess: sex", "event\n", "\nse"].map(held), [5, 5, 0, 2]);
    }
}
