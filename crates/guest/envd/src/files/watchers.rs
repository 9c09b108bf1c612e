//! The two ways of delivering a watcher's events: as a stream, and when asked.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::json;
use tokio::task::JoinHandle;

use super::watch::Watcher;
use crate::body::Response;
use crate::connect::{Sender, Timing};
use crate::error::{Code, Error, Result};
use crate::{connect, lock};

const MOST_WATCHERS: usize = 128;

/// The watchers that clients poll.
#[derive(Default)]
pub(crate) struct Watchers {
    created: AtomicU64,
    by_id: Mutex<HashMap<String, Polled>>,
}

struct Polled {
    watcher: Arc<Watcher>,
    gathering: JoinHandle<()>,
}

impl Watchers {
    pub(super) fn insert(&self, watcher: Arc<Watcher>) -> Result<String> {
        let mut by_id = lock(&self.by_id);
        if by_id.len() >= MOST_WATCHERS {
            return Err(Code::Exhausted.because(format_args!("{MOST_WATCHERS} watchers exist: stop one")));
        }
        let id = format!("w{}", self.created.fetch_add(1, Ordering::Relaxed));
        let this = watcher.clone();
        let gathering = tokio::spawn(async move { while this.advance().await.is_ok() {} });
        by_id.insert(id.clone(), Polled { watcher, gathering });
        Ok(id)
    }

    pub(super) fn get(&self, id: &str) -> Result<Arc<Watcher>> {
        lock(&self.by_id).get(id).map(|polled| polled.watcher.clone()).ok_or_else(|| unknown(id))
    }

    pub(super) fn remove(&self, id: &str) -> Result<()> {
        lock(&self.by_id).remove(id).map(|polled| polled.gathering.abort()).ok_or_else(|| unknown(id))
    }
}

fn unknown(id: &str) -> Error {
    Code::NotFound.because(format_args!("watcher with id {id} not found"))
}

pub(super) fn stream(watcher: Arc<Watcher>, timing: Timing) -> Response {
    let (sender, receiver) = connect::channel();
    let _ = sender.try_send(Ok(connect::frame(&json!({"start": {}}))));
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            Err(error) = forward(&watcher, &sender) => drop(sender.send(Err(error)).await),
        }
    });
    timing.stream(receiver, &json!({"keepalive": {}}))
}

async fn forward(watcher: &Arc<Watcher>, sender: &Sender) -> Result<()> {
    loop {
        let events = watcher.take().await?;
        if events.is_empty() {
            watcher.advance().await?;
        }
        for event in events {
            let _ = sender.send(Ok(connect::frame(&json!({"filesystem": event})))).await;
        }
    }
}
