//! The operator's log: one JSON object a line, on standard error. `docs/serve.md` lists the events.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, SystemTime};

use cofferdam_policy::printable;
use cofferdam_wire::{Failure, Result};
use serde_json::{Value, json};

/// Past this many lines that wait for the reader, more are only counted. A stalled reader must not stall the server.
const MAX_WAITING: usize = 8192;
const MAX_TEXT: usize = 2000;

enum Entry {
    Line(String),
    /// Answered once the earlier lines are written.
    Flush(SyncSender<()>),
}

static DROPPED: AtomicU64 = AtomicU64::new(0);
static QUEUE: LazyLock<SyncSender<Entry>> = LazyLock::new(|| {
    let (sender, receiver) = mpsc::sync_channel(MAX_WAITING);
    let write = move || {
        for entry in receiver {
            let mut text = match entry {
                Entry::Line(line) => line,
                Entry::Flush(done) => {
                    let _ = done.send(());
                    continue;
                }
            };
            if let count @ 1.. = DROPPED.swap(0, Ordering::Relaxed) {
                text += &line(
                    "warning",
                    "log.dropped",
                    "the log's reader fell behind",
                    json!({ "count": count }),
                );
            }
            let _ = std::io::stderr().write_all(text.as_bytes());
        }
    };
    let _ = std::thread::Builder::new().spawn(write);
    sender
});

thread_local! {
    static REQUEST: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// From now on, this thread's lines have this request's id.
pub fn set_request(id: &str) {
    REQUEST.set(Some(printable(id.as_bytes(), 32)).filter(|id| !id.is_empty()));
}

pub fn request() -> Option<String> {
    REQUEST.with_borrow(Clone::clone)
}

fn line(level: &str, event: &str, message: impl Display, fields: Value) -> String {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let usual = json!({
        "time": time, "level": level, "event": event, "message": message.to_string().replace('\n', " "), "request": request(),
    });
    let mut all = serde_json::Map::new();
    for part in [usual, fields] {
        let Value::Object(part) = part else { continue };
        all.extend(part.into_iter().filter_map(|(name, value)| match value {
            Value::Null => None,
            Value::String(text) => Some((name, printable(text.as_bytes(), MAX_TEXT).into())),
            other => Some((name, other)),
        }));
    }
    format!("{}\n", Value::Object(all))
}

fn send(line: String) {
    if QUEUE.try_send(Entry::Line(line)).is_err() {
        DROPPED.fetch_add(1, Ordering::Relaxed);
    }
}

/// `fields` is an object, whose nulls are left out.
pub fn info(event: &str, message: impl Display, fields: Value) {
    send(line("info", event, message, fields));
}

pub fn warn(event: &str, message: impl Display, fields: Value) {
    send(line("warning", event, message, fields));
}

/// For a trouble of the server's own, which the operator may have to mend.
pub fn error(message: impl Display) {
    send(line("error", "error", message, Value::Null));
}

/// Waits a moment for the lines that are on their way. Call it before the process ends.
pub fn flush() {
    let (done, is_done) = mpsc::sync_channel(1);
    if QUEUE.try_send(Entry::Flush(done)).is_ok() {
        let _ = is_done.recv_timeout(Duration::from_secs(1));
    }
}

/// Logs a trouble when it starts or changes, and not each time that it is met.
#[derive(Default)]
pub struct RepeatedError(Option<String>);

impl RepeatedError {
    pub fn of<T>(&mut self, result: Result<T>) -> Option<T> {
        let now = result.as_ref().err().map(Failure::to_string);
        if let Some(now) = now.as_ref().filter(|now| self.0.as_ref() != Some(now)) {
            error(now);
        }
        self.0 = now;
        result.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_strangers_text_stays_one_field_of_one_line() {
        set_request("abc");
        let text =
            line("info", "request", "a\n{\"event\":\u{9b}", json!({ "path": "\x1b[2J", "tenant": null }));
        assert!(text.trim_end().bytes().all(|byte| (b' '..=b'~').contains(&byte)), "{text}");
        let read: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(
            (&read["event"], &read["request"], read.get("tenant")),
            (&json!("request"), &json!("abc"), None)
        );
    }
}
