//! Sealing records into a hash chain, and checking one.

use std::fmt::Write;
use std::io;
use std::io::{BufRead, Read};
use std::time::SystemTime;

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

const VERSION: u64 = 1;
/// How every log starts.
pub(super) const FIRST_BYTES: &[u8] = b"{\"version\":";
const HASH_KEY: &str = ",\"hash\":\"";
const MAX_RECORD_BYTES: u64 = 32 << 20;

fn link(previous: &str, body: &str) -> String {
    cofferdam_wire::hex(&Sha256::new().chain_update(previous).chain_update(body).finalize())
}

pub(super) struct Chain {
    sandbox: String,
    seq: u64,
    hash: String,
}

impl Chain {
    pub fn new(sandbox: &str) -> Self {
        Self { sandbox: sandbox.into(), seq: 0, hash: String::new() }
    }

    /// The next line of the log.
    pub fn seal(&mut self, kind: &str, fields: Value) -> String {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let mut record = json!({ "version": VERSION, "seq": self.seq, "time": time, "sandbox": self.sandbox, "kind": kind });
        if let (Some(record), Value::Object(fields)) = (record.as_object_mut(), fields) {
            record.extend(fields);
        }
        let mut body = escape_non_ascii(&record.to_string());
        body.pop();
        (self.seq, self.hash) = (self.seq + 1, link(&self.hash, &body));
        format!("{body}{HASH_KEY}{}\"}}\n", self.hash)
    }
}

/// JSON escapes only the C0 controls. With the rest escaped too, `cat` of a log cannot drive a terminal.
pub fn escape_non_ascii(json: &str) -> String {
    json.chars().fold(String::with_capacity(json.len()), |mut text, character| {
        if character < '\x7f' {
            text.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(text, "\\u{unit:04x}");
            }
        }
        text
    })
}

/// The lines of a log, each with its newline if it has one. An endless line comes in pieces.
pub fn records(mut log: impl BufRead) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        log.by_ref()
            .take(MAX_RECORD_BYTES)
            .read_until(b'\n', &mut line)
            .map(|count| (count > 0).then_some(line))
            .transpose()
    })
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Every link holds, and the last record is `sandbox.exit`.
    Intact {
        records: u64,
        hash: String,
    },
    /// Every link holds, but the sandbox still runs, was killed, or the log's end was cut off.
    Incomplete {
        records: u64,
    },
    Broken {
        line: u64,
        problem: String,
    },
}

pub fn verify(log: impl BufRead) -> io::Result<Verdict> {
    let (mut count, mut hash, mut closed) = (0, String::new(), false);
    for line in records(log) {
        let line = line?;
        let checked =
            if closed { Err("a record follows sandbox.exit".into()) } else { check(&line, count, &hash) };
        match checked {
            Ok((next, is_exit)) => (count, hash, closed) = (count + 1, next, is_exit),
            Err(_) if !closed && is_cut_short(&line) => break,
            Err(problem) => return Ok(Verdict::Broken { line: count + 1, problem }),
        }
    }
    Ok(if closed { Verdict::Intact { records: count, hash } } else { Verdict::Incomplete { records: count } })
}

/// A writer that died, or a full disk, can leave half a record.
fn is_cut_short(line: &[u8]) -> bool {
    let is_last = !line.ends_with(b"\n") && (line.len() as u64) < MAX_RECORD_BYTES;
    is_last && serde_json::from_slice::<Value>(line).is_err_and(|error| error.is_eof())
}

/// Returns the record's hash, and whether it closes the log.
fn check(line: &[u8], seq: u64, previous: &str) -> Result<(String, bool), String> {
    let line = str::from_utf8(line).map_err(|_| "it is not text")?.trim_end_matches(['\r', '\n']);
    let record: Map<String, Value> = serde_json::from_str(line).map_err(|_| "it is not a JSON object")?;
    match record.get("version").and_then(Value::as_u64) {
        Some(VERSION) => {}
        Some(other) => return Err(format!("it has version {other}, which this Cofferdam does not read")),
        None => return Err("it is not an audit record".into()),
    }
    if record.get("seq").and_then(Value::as_u64) != Some(seq) {
        return Err(format!("record {seq} should be here, so one is missing or out of order"));
    }
    let (body, hash) = line
        .strip_suffix("\"}")
        .and_then(|rest| rest.rsplit_once(HASH_KEY))
        .ok_or("it does not end with its hash")?;
    if link(previous, body) != hash {
        return Err("it does not match its hash".into());
    }
    let kind = record.get("kind").and_then(Value::as_str);
    if (seq == 0) != (kind == Some("sandbox.start")) {
        return Err("a log starts with its only sandbox.start".into());
    }
    Ok((hash.into(), kind == Some("sandbox.exit")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(sandbox: &str) -> Vec<String> {
        let mut chain = Chain::new(sandbox);
        let tricky = json!({ "path": "é\u{9b}\x1b\n😀,\"hash\":\"x\"}" });
        ["sandbox.start", "egress.deny", "egress.allow", "sandbox.exit"]
            .map(|kind| chain.seal(kind, tricky.clone()))
            .into()
    }

    fn verdict(lines: &[&str]) -> Verdict {
        verify(lines.concat().as_bytes()).unwrap()
    }

    #[test]
    fn a_whole_log_is_intact_and_plain_ascii() {
        let log = sample("a").concat();
        assert!(matches!(verdict(&[&log]), Verdict::Intact { records: 4, .. }));
        assert!(log.bytes().all(|byte| byte == b'\n' || (b' '..=b'~').contains(&byte)));
        let first: Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
        assert_eq!(first["path"], "é\u{9b}\x1b\n😀,\"hash\":\"x\"}");
    }

    #[test]
    fn any_flipped_bit_is_noticed() {
        let log = sample("a").concat().into_bytes();
        for index in 0..log.len() {
            let mut damaged = log.clone();
            damaged[index] ^= 1;
            assert!(!matches!(verify(damaged.as_slice()).unwrap(), Verdict::Intact { .. }), "byte {index}");
        }
    }

    #[test]
    fn missing_moved_and_foreign_records_are_noticed() {
        let (ours, theirs) = (sample("a"), sample("b"));
        let [start, deny, allow, exit] = [0, 1, 2, 3].map(|index| ours[index].as_str());
        assert!(matches!(verdict(&[start, allow, exit]), Verdict::Broken { line: 2, .. }));
        assert!(matches!(verdict(&[start, allow, deny, exit]), Verdict::Broken { line: 2, .. }));
        assert!(matches!(verdict(&[start, &theirs[1], allow, exit]), Verdict::Broken { line: 2, .. }));
        assert!(matches!(verdict(&[start, deny, allow, exit, exit]), Verdict::Broken { line: 5, .. }));
        assert_eq!(verdict(&[start, deny, allow]), Verdict::Incomplete { records: 3 });
        assert_eq!(verdict(&[start, deny, allow, &exit[..40]]), Verdict::Incomplete { records: 3 });
        assert_eq!(verdict(&[]), Verdict::Incomplete { records: 0 });
    }
}
