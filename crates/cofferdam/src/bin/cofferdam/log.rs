//! `cofferdam log`.

use std::collections::BTreeMap;
use std::io::BufReader;
use std::path::Path;
use std::time::SystemTime;

use clap::Subcommand;
use cofferdam_options::print;
use cofferdam_policy::{Age, Size, printable};
use cofferdam_state::audit;
use cofferdam_state::audit::{Reader, Retention, Store, Verdict};
use cofferdam_wire::{Failure, Result, Step};
use serde_json::{Map, Value, json};

use crate::Status;

#[derive(Subcommand)]
pub enum Command {
    /// Print a sandbox's audit log, or search those of a server's tenant
    Show {
        /// An id, a name, or the path of a log [default: the newest sandbox]
        sandbox: Option<String>,
        /// Search all the logs of this tenant, or with SANDBOX, those of each of its starts
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        /// Only the records since then: an age such as 2h, or a date such as 2026-01-31 or 2026-01-31T12:00:00Z
        #[arg(long, value_name = "WHEN", value_parser = moment)]
        since: Option<SystemTime>,
        /// Print the records as they are stored, one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Check a log's hash chain; exits with 1 if it is broken or incomplete
    Verify {
        /// The path of a log, or a sandbox's id or name [default: the newest sandbox]
        file: Option<String>,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show or set how long your logs are kept, and how much of them
    Keep {
        /// Remove a log this long after its last record [at first: 90d]
        #[arg(long, value_name = "DURATION")]
        age: Option<Age>,
        /// Remove the oldest while all together are larger than this [at first: 10GiB]
        #[arg(long)]
        size: Option<Size>,
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(command: Command) -> Status {
    match command {
        Command::Show { sandbox, tenant: Some(tenant), since, json } => {
            search(&tenant, sandbox.as_deref(), &Showing { since, json, names_sandbox: true })
        }
        Command::Show { sandbox, tenant: None, since, json } => {
            show(open(sandbox.as_deref())?, &Showing { since, json, names_sandbox: false })
        }
        Command::Verify { file, json } => verify(open(file.as_deref())?, json),
        Command::Keep { age, size, json } => keep(age, size, json),
    }
}

fn keep(age: Option<Age>, size: Option<Size>, json: bool) -> Status {
    let store = Store::open(None)?;
    // With both, the stored setting is not needed, and may be damaged.
    let old = if age.is_some() && size.is_some() { Retention::default() } else { store.retention()? };
    let new = Retention { age: age.unwrap_or(old.age), size: size.unwrap_or(old.size) };
    let removed = if age.is_some() || size.is_some() { store.set_retention(new)? } else { 0 };
    let Retention { age, size } = new;
    print::line(match (json, removed) {
        (true, _) => {
            json!({ "age_seconds": age.duration().as_secs(), "size_bytes": size.bytes(), "removed": removed })
                .to_string()
        }
        (false, 0) => format!("logs are kept for {age}, up to {size} in all"),
        (false, _) => format!("logs are kept for {age}, up to {size} in all; removed {removed}"),
    })?;
    Ok(0)
}

/// A file of that name comes before a sandbox of that name.
pub fn open(wanted: Option<&str>) -> Result<Reader> {
    match wanted.filter(|wanted| wanted.contains('/') || Path::new(wanted).is_file()) {
        Some(path) => {
            let step = format!("open the log {path}");
            Reader::open(&cofferdam_options::paths::typed_path(path.into()).step(&step)?).step(step)
        }
        None => Store::open(None)?.find(wanted),
    }
}

fn moment(text: &str) -> std::result::Result<SystemTime, &'static str> {
    let age = text.parse::<Age>().ok().map(|age| SystemTime::now().checked_sub(age.duration()));
    let time = text.trim().trim_end_matches("+00:00").trim_end_matches('Z');
    let mut dates = ["", ":00", " 00:00:00"]
        .into_iter()
        .flat_map(|rest| humantime::parse_rfc3339_weak(&format!("{time}{rest}")));
    age.flatten()
        .or_else(|| dates.next())
        .map(|time| time.max(SystemTime::UNIX_EPOCH))
        .ok_or("write an age such as 2h, or a date in UTC such as 2026-01-31 or 2026-01-31T12:00:00Z")
}

struct Showing {
    since: Option<SystemTime>,
    json: bool,
    /// Each line has its sandbox's id, and not only a log's first.
    names_sandbox: bool,
}

/// The records of all the logs, in the order of their times.
fn search(tenant: &str, sandbox: Option<&str>, showing: &Showing) -> Status {
    let (all, step) =
        (Store::open(None)?.tenants(), format!("search the logs of {}", printable(tenant.as_bytes(), 100)));
    let Some((_, store)) = all.iter().find(|(name, _)| name == tenant) else {
        let removed = all.iter().map(|(name, _)| name.as_str());
        let removed: Vec<_> =
            removed.filter(|name| name.split(audit::RETIRED).next() == Some(tenant)).collect();
        return Err(Failure::new(step, "there are none")
            .remedy(match removed.is_empty() {
                true => "check the name with `cofferdam tenant ls`, and COFFERDAM_HOME".into(),
                false => format!("those of a removed tenant are under {}", removed.join(" and ")),
            })
            .into());
    };
    // In a fleet, the id that a tenant knows goes on with its node's tag.
    let id = sandbox.map(|id| id.get(..12).unwrap_or(id));
    if id.is_some() && store.search(id, None)?.is_empty() {
        return Err(Failure::new(step, "none is of that sandbox")
            .remedy("give its id, or leave it out")
            .into());
    }
    // By the time of its next record. A log is opened only once the one before it has begun, so few are open at once.
    let (mut open, mut status) = (BTreeMap::new(), 0);
    let paths = store.search(id, showing.since)?;
    let mut advance = |open: &mut BTreeMap<_, _>, index: usize, log: Result<Entries>| {
        match log.and_then(|mut log| Ok(log.next().transpose()?.map(|entry| (entry, log)))) {
            Ok(Some((entry, log))) => drop(open.insert((entry.time().to_owned(), index), (entry, log))),
            Ok(None) => {}
            // One damaged log must not hide the others.
            Err(failure) => {
                print::note(format_args!("{}: {failure}", cofferdam_state::quoted(&paths[index])));
                status = 1;
            }
        }
    };
    let (mut opened, mut has_latest) = (0, false);
    loop {
        let is_latest_next = open.first_key_value().is_none_or(|((_, index), _)| index + 1 == opened);
        if opened < paths.len() && (is_latest_next || !has_latest) {
            let before = open.len();
            advance(&mut open, opened, Reader::open(&paths[opened]).step("open the log").map(entries));
            (opened, has_latest) = (opened + 1, open.len() > before);
        } else if let Some(((_, index), (entry, log))) = open.pop_first() {
            entry.show(showing)?;
            advance(&mut open, index, Ok(log));
        } else {
            return Ok(status);
        }
    }
}

/// A record, and its line.
struct Entry(Map<String, Value>, Vec<u8>);

type Entries = Box<dyn Iterator<Item = Result<Entry>>>;

fn entries(log: Reader) -> Entries {
    Box::new(audit::records(BufReader::new(log)).enumerate().map(|(index, line)| {
        let line = line.step("read the log")?;
        let record = serde_json::from_slice(&line).map_err(|_| {
            Failure::new(format_args!("read line {} of the log", index + 1), "it is not a record")
                .remedy("run `cofferdam log verify` on it")
        })?;
        Ok(Entry(record, line))
    }))
}

impl Entry {
    fn time(&self) -> &str {
        self.0.get("time").and_then(Value::as_str).unwrap_or_default()
    }

    fn show(&self, &Showing { since, json, names_sandbox }: &Showing) -> Status {
        if since.is_none_or(|since| *self.time() >= *humantime::format_rfc3339_millis(since).to_string()) {
            let text = if json {
                self.1.trim_ascii_end().to_vec()
            } else {
                describe(&self.0, names_sandbox).into_bytes()
            };
            print::line(printable(&text, usize::MAX))?;
        }
        Ok(0)
    }
}

fn show(log: Reader, showing: &Showing) -> Status {
    for entry in entries(log) {
        entry?.show(showing)?;
    }
    Ok(0)
}

fn describe(record: &Map<String, Value>, names_sandbox: bool) -> String {
    let text = |key| record.get(key).and_then(Value::as_str).unwrap_or("?");
    let is_start = text("kind") == "sandbox.start";
    let is_shown = |key: &str| match key {
        "version" | "seq" | "time" | "kind" | "hash" | "policy" | "layers" | "sees" => false,
        key => is_start || names_sandbox || key != "sandbox",
    };
    let details = record.iter().filter(|(key, value)| is_shown(key) && !value.is_null()).map(
        |(key, value)| match value {
            Value::String(word) if !word.is_empty() && !word.contains([' ', '"']) => format!(" {key}={word}"),
            other => format!(" {key}={other}"),
        },
    );
    format!("{} {:<13}{}", text("time"), text("kind"), details.collect::<String>())
}

fn verify(log: Reader, json: bool) -> Status {
    let verdict = audit::verify(BufReader::new(log)).step("read the log")?;
    let (report, text) = describe_verdict(&verdict);
    print::line(if json { report.to_string() } else { text })?;
    Ok(u8::from(!matches!(verdict, Verdict::Intact { .. })))
}

/// As JSON, and as text.
pub fn describe_verdict(verdict: &Verdict) -> (Value, String) {
    match verdict {
        Verdict::Intact { records, hash } => (
            json!({ "status": "intact", "records": records, "hash": hash }),
            format!("intact: {records} records, ending in {hash}"),
        ),
        Verdict::Incomplete { records } => (
            json!({ "status": "incomplete", "records": records }),
            format!(
                "incomplete: {records} records hold, but sandbox.exit is missing; the sandbox is still running, was killed, or the log was cut"
            ),
        ),
        Verdict::Broken { line, problem } => (
            json!({ "status": "broken", "line": line, "problem": problem }),
            format!("broken at line {line}: {problem}"),
        ),
    }
}
