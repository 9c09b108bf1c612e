//! Follows a sandbox's audit log, for the server's counts and for what its operator must hear of.

use std::io::{BufRead, BufReader, Read};

use cofferdam_api::log;
use cofferdam_state::audit::Reader;
use serde_json::{Value, json};

use crate::counters::Counters;

/// How much of one log is read at a time, so that a flood in one sandbox does not hold up the others' news.
const MAX_BYTES: u64 = 4 << 20;

pub(crate) struct Trail {
    log: BufReader<Reader>,
    /// The start of a record that is still being written.
    line: Vec<u8>,
    /// Why the sandbox has ended, once its log says.
    pub reason: Option<String>,
}

impl Trail {
    pub fn new(log: Reader) -> Self {
        Self { log: BufReader::new(log), line: Vec::new(), reason: None }
    }

    /// `about` has the fields that name the sandbox in the server's log.
    pub fn follow(&mut self, counters: &Counters, about: impl Fn(Value) -> Value) {
        let mut log = self.log.by_ref().take(MAX_BYTES);
        while log.read_until(b'\n', &mut self.line).is_ok() && self.line.ends_with(b"\n") {
            let line = std::mem::take(&mut self.line);
            // These are most of the records, and the longest.
            let head = &line[..line.len().min(160)];
            if memchr::memmem::find(head, br#""kind":"api."#).is_none() {
                let record: Value = serde_json::from_slice(&line).unwrap_or_default();
                if record["kind"] == "sandbox.exit" {
                    self.reason = record["reason"].as_str().map(Into::into);
                }
                count(&record, counters, &about);
            }
        }
    }
}

fn count(record: &Value, counters: &Counters, about: impl Fn(Value) -> Value) {
    let text = |name: &str| record[name].as_str().unwrap_or_default();
    match text("kind") {
        "sandbox.start" if record["snapshot"].is_string() => counters.starts.add("snapshot", 1),
        "sandbox.start" => counters.starts.add(if record["warm"] == true { "boot-cache" } else { "boot" }, 1),
        "alert" => {
            counters.alerts.add(text("severity"), 1);
            let fields =
                json!({ "rule": text("rule"), "severity": text("severity"), "action": text("action") });
            log::warn("sandbox.alert", text("detail"), about(fields));
        }
        "limit.hit" => {
            counters.limits.add(text("limit"), 1);
            if text("limit") == "memory" {
                let message = format!("the sandbox ran out of its {} of memory", text("value"));
                log::warn("sandbox.out-of-memory", message, about(json!({})));
            }
        }
        kind => counters.denials.add(kind, record["count"].as_u64().unwrap_or(1)),
    }
}
