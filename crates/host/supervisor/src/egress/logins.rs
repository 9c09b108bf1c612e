//! The supervisor's part in a login. It alone reads and writes the file, and lets one sandbox refresh at a time.

use std::fs::File;
use std::time::{Duration, Instant};

use cofferdam_proxy::{Configuration, EXCHANGE_TIME, Event, ProxyRequest};
use cofferdam_state::logins::LoginFile;

/// How long a refresh waits for other sandboxes' before it gives up.
const LOCK_TIME: Duration = Duration::from_mins(2);

enum Refresh {
    Waiting(usize, Instant),
    UnderWay { index: usize, since: Instant, lock: Option<File>, before: serde_json::Value },
}

/// What came of a refresh: the login's file, whether the login is new, and why its tokens are not stored, if they are not.
pub(crate) struct Stored(pub String, pub bool, pub Option<String>);

pub(crate) struct Logins {
    files: Vec<LoginFile>,
    /// The access tokens that the files had when they were last read.
    seen: Vec<Option<String>>,
    refresh: Option<Refresh>,
    pub stored: Vec<Stored>,
}

fn renew(configuration: &mut Configuration, index: usize, token: &str) -> ProxyRequest {
    let name = configuration.logins[index].name.clone();
    for secret in configuration.substitutions.iter_mut().filter(|secret| secret.name == name) {
        secret.value = token.into();
    }
    ProxyRequest::Renewed(name, token.into())
}

impl Logins {
    pub fn new(files: Vec<LoginFile>) -> Self {
        Self { seen: vec![None; files.len()], files, refresh: None, stored: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn is_refreshing(&self) -> bool {
        matches!(self.refresh, Some(Refresh::UnderWay { since, .. }) if since.elapsed() <= 2 * EXCHANGE_TIME)
    }

    pub fn hear(&mut self, event: &Event, configuration: &mut Configuration) {
        match (event, &self.refresh) {
            (Event::Refreshing(index), None) if *index < self.files.len() => {
                self.refresh = Some(Refresh::Waiting(*index, Instant::now()));
            }
            (Event::Refreshed(Some(tokens)), Some(Refresh::UnderWay { index, before, .. })) => {
                let (file, name) = (&self.files[*index], configuration.logins[*index].name.clone());
                self.stored.push(Stored(
                    name,
                    tokens.is_new_login,
                    file.store(tokens, before).err().map(|error| error.to_string()),
                ));
                renew(configuration, *index, &tokens.access);
                self.refresh = None;
            }
            (Event::Refreshed(_), _) => self.refresh = None,
            _ => {}
        }
    }

    /// The proxy has gone.
    pub fn abandon(&mut self) {
        self.refresh = None;
    }

    /// The answer to a refresh that waits, once it is that one's turn.
    pub fn take_turn(&mut self, is_frozen: bool) -> Option<ProxyRequest> {
        match &mut self.refresh {
            Some(Refresh::Waiting(index, since)) if !is_frozen => {
                let (file, lock) = (&self.files[*index], self.files[*index].try_lock());
                if matches!(lock, Ok(None)) && since.elapsed() < LOCK_TIME {
                    return None;
                }
                let lock = lock.ok().flatten();
                let token = lock.as_ref().and_then(|_| file.refresh_token());
                let before = file.read().unwrap_or_default();
                self.refresh = Some(Refresh::UnderWay { index: *index, since: Instant::now(), lock, before });
                Some(ProxyRequest::RefreshToken(token))
            }
            // A proxy that hangs must not keep the others waiting.
            Some(Refresh::UnderWay { since, lock, .. }) if since.elapsed() > 2 * EXCHANGE_TIME => {
                *lock = None;
                None
            }
            _ => None,
        }
    }

    /// The access tokens that another sandbox, or the program outside, has replaced.
    pub fn follow(&mut self, configuration: &mut Configuration) -> Vec<ProxyRequest> {
        // The proxy may have a newer one than the file.
        if self.is_refreshing() {
            return Vec::new();
        }
        let mut news = Vec::new();
        for (index, (file, seen)) in self.files.iter().zip(&mut self.seen).enumerate() {
            if let Some(token) = file.access_token().filter(|token| seen.as_ref() != Some(token)) {
                news.push(renew(configuration, index, &token));
                *seen = Some(token);
            }
        }
        news
    }
}
