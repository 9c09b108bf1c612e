//! The logins that the proxy keeps, and which requests are for their token endpoints.

use cofferdam_policy::{Destination, RequestPath};
use hyper::{Method, Request};
use tokio::sync::{Mutex, mpsc};

use crate::messages::LoginPlaceholders;

pub(crate) struct Logins {
    all: Vec<LoginPlaceholders>,
    pub refresh_tokens: mpsc::Sender<Option<String>>,
    /// Whoever has it is the one request under way.
    pub turn: Mutex<mpsc::Receiver<Option<String>>>,
}

impl Logins {
    pub fn new(all: Vec<LoginPlaceholders>) -> Self {
        let (refresh_tokens, turn) = mpsc::channel(1);
        Self { all, refresh_tokens, turn: turn.into() }
    }

    pub fn find<B>(
        &self,
        destination: &Destination,
        request: &Request<B>,
    ) -> Option<(usize, &LoginPlaceholders)> {
        let asked = plain(request.uri().path());
        let is_for = |(at, path): &(Destination, String)| at == destination && plain(path) == asked;
        self.all
            .iter()
            .enumerate()
            .find(|(_, login)| is_for(&login.endpoint) && request.method() == Method::POST)
    }

    pub fn is_token_request<B>(&self, destination: &Destination, request: &Request<B>) -> bool {
        self.find(destination, request).is_some()
    }
}

/// The same for each spelling that a server might take for this path.
fn plain(path: &str) -> Vec<String> {
    let path = RequestPath::normalise(path)
        .map_or(path.into(), |path| path.to_string())
        .to_lowercase()
        .replace("%2f", "/");
    path.split('/')
        .filter_map(|part| part.split(';').next())
        .filter(|part| !part.is_empty())
        .map(Into::into)
        .collect()
}
