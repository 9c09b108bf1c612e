//! The mark that a suspected escape leaves on the host, until an operator clears it.
//!
//! Each mark is a file of its own, and any file is a mark. So marking waits for no lock, and holds even if a
//! crash or a full disk leaves the file empty.

use std::ffi::OsStr;
use std::io;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use cofferdam_policy::printable;
use cofferdam_wire::{Result, Step};
use serde::{Deserialize, Serialize};

use crate::private::{Private, decode};
use crate::{MIB, shown, shown_path};

const DIRECTORY: &str = "taint";
const FORMAT: u32 = 1;

/// One mark. Its text is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taint {
    /// RFC 3339.
    pub time: String,
    pub sandbox: String,
    pub cause: String,
    /// The path at which the evidence is kept.
    pub evidence: String,
}

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    #[serde(flatten)]
    taint: Taint,
}

impl std::fmt::Display for Taint {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { time, sandbox, cause, evidence } = self;
        write!(formatter, "{cause} (sandbox {sandbox}, time {time}, evidence in {evidence})")
    }
}

/// Marks the host as tainted, and makes the next run warn of it.
pub fn mark(state: &Path, sandbox: &str, cause: &str, evidence: &Path) -> Result<()> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let now = SystemTime::now().max(SystemTime::UNIX_EPOCH);
    let (time, exact) = (humantime::format_rfc3339_seconds(now), humantime::format_rfc3339_nanos(now));
    let name = format!("{exact}-{}-{}.json", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
    let taint = Taint {
        time: time.to_string(),
        sandbox: shown(sandbox),
        cause: printable(cause.as_bytes(), 1000),
        evidence: shown_path(evidence),
    };
    let directory = Private::make(state, DIRECTORY)?;
    let written = directory.create(&name).and_then(|mut file| {
        file.write_all(&serde_json::to_vec(&Record { format: FORMAT, taint })?)?;
        file.sync_all()?;
        directory.handle.sync_all()
    });
    crate::stamp::rearm(state);
    written.step("mark the host as tainted").map_err(|failure| failure.remedy("take the host out of service"))
}

/// Every mark, oldest first.
pub fn list(state: &Path) -> Result<Vec<Taint>> {
    each(state, "read", |_, _| Ok(()))
}

/// Removes the marks, and returns them. The evidence stays.
pub fn clear(state: &Path) -> Result<Vec<Taint>> {
    each(state, "clear", Private::remove)
}

fn each(state: &Path, verb: &str, then: impl Fn(&Private, &OsStr) -> io::Result<()>) -> Result<Vec<Taint>> {
    let Some(directory) = Private::existing(state, DIRECTORY)? else { return Ok(Vec::new()) };
    let visit = || -> io::Result<_> {
        let mut marks = Vec::new();
        for name in directory.names()? {
            marks.extend(read(&directory, &name));
            then(&directory, &name)?;
        }
        Ok(marks)
    };
    visit()
        .step(format_args!("{verb} the taint in {}", shown_path(&directory.path)))
        .map_err(|failure| failure.remedy("inspect that directory, then delete it"))
}

fn read(directory: &Private, name: &OsStr) -> Option<Taint> {
    let bytes = directory.read(name, MIB).transpose()?;
    let safe = |text: String| printable(text.as_bytes(), 10_000);
    Some(match bytes.and_then(|bytes| decode(&bytes, FORMAT)) {
        Ok(Record { taint, .. }) => Taint {
            time: safe(taint.time),
            sandbox: safe(taint.sandbox),
            cause: safe(taint.cause),
            evidence: safe(taint.evidence),
        },
        Err(error) => Taint {
            time: "unknown".into(),
            sandbox: "unknown".into(),
            cause: format!("a mark cannot be read: {error}"),
            evidence: shown_path(&directory.path.join(name)),
        },
    })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn concurrent_marks_all_stay_until_cleared_and_the_evidence_outlasts_them() {
        let top = tempfile::tempdir().unwrap();
        let (state, evidence) = (top.path().join("state"), top.path().join("evidence"));
        fs::write(&evidence, "").unwrap();
        assert_eq!(list(&state).unwrap(), []);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| mark(&state, "box", "broke\x1b[2J out", &evidence).unwrap());
            }
        });
        let marks = list(&state).unwrap();
        assert_eq!((marks.len(), marks[0].cause.as_str()), (8, r"broke\u{1b}[2J out"));
        assert_eq!(fs::metadata(state.join(DIRECTORY)).unwrap().permissions().mode() & 0o777, 0o700);
        assert_eq!(clear(&state).unwrap(), marks);
        assert!(list(&state).unwrap().is_empty() && evidence.exists());
    }

    #[test]
    fn a_mark_that_cannot_be_read_is_still_a_mark() {
        let state = tempfile::tempdir().unwrap();
        let directory = Private::make(state.path(), DIRECTORY).unwrap().path;
        fs::write(directory.join("empty"), "").unwrap();
        fs::write(directory.join("future"), r#"{"format": 2}"#).unwrap();
        symlink("missing", directory.join("link")).unwrap();
        assert_eq!(list(state.path()).unwrap().len(), 3);
        assert!(clear(state.path()).unwrap()[1].cause.contains("format 2"));
        assert_eq!(list(state.path()).unwrap(), []);
    }

    #[test]
    fn a_planted_link_is_not_followed() {
        let [state, elsewhere] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::write(elsewhere.path().join("canary"), "").unwrap();
        symlink(elsewhere.path(), state.path().join(DIRECTORY)).unwrap();
        assert!(mark(state.path(), "box", "cause", "/e".as_ref()).is_err());
        assert!(list(state.path()).is_err() && clear(state.path()).is_err());
        assert_eq!(fs::read_dir(elsewhere.path()).unwrap().count(), 1);
    }
}
