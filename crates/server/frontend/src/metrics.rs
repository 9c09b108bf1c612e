//! Prometheus's text. It names no tenant and no sandbox.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::reply;
use crate::reply::Reply;

/// By the first digit of their status.
#[derive(Default)]
pub struct Replies([AtomicU64; 6]);

impl Replies {
    pub fn count(&self, status: hyper::StatusCode) {
        self.0[usize::from(status.as_u16() / 100).min(5)].fetch_add(1, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub struct Page(String);

impl Page {
    pub fn one(self, kind: &str, name: &str, value: impl Display) -> Self {
        Self(format!("{}# TYPE cofferdam_{name} {kind}\ncofferdam_{name} {value}\n", self.0))
    }

    pub fn each<T: Display>(
        mut self,
        (kind, name, label): (&str, &str, &str),
        rows: impl IntoIterator<Item = (impl Display, T)>,
    ) -> Self {
        self.0 += &format!("# TYPE cofferdam_{name} {kind}\n");
        self.0.extend(
            rows.into_iter().map(|(row, value)| format!("cofferdam_{name}{{{label}=\"{row}\"}} {value}\n")),
        );
        self
    }

    pub fn finish(self, replies: &Replies) -> Reply {
        let rows = (1..6).map(|class| (format!("{class}xx"), replies.0[class].load(Ordering::Relaxed)));
        let Self(text) = self.each(("counter", "http_responses_total", "class"), rows);
        reply::text(200, "text/plain; version=0.0.4", text)
    }
}
