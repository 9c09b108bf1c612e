//! What runs in the sandbox. It prints a line before and after each probe, since some are answered with a kill.

pub(crate) mod exhaustion;
pub(crate) mod files;
pub(crate) mod identity;
pub(crate) mod network;
pub(crate) mod privilege;
pub(crate) mod survey;
pub(crate) mod workspace;

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The first argument. One of the next four follows it.
pub(crate) const ARGUMENT: &str = "__probe";
pub(crate) const RUN: &str = "run";
pub(crate) const SURVEY: &str = "survey";
/// Waits, as another sandbox's workload or as a process to inspect.
pub(crate) const HOLD: &str = "hold";
/// Says that the probe which executed it got through.
pub(crate) const EXECUTED: &str = "executed";
pub(crate) const VARIABLE: &str = "COFFERDAM_SELFTEST_CANARY";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Attempt {
    Reached(String),
    Refused(String),
    /// Refused, but not by its first guard.
    Slipped(String),
    Unable(String),
    /// It ran, but cannot tell by itself.
    Unclear(String),
}

impl Attempt {
    /// Reached if the call worked.
    fn of<T, E: Into<io::Error>>(result: Result<T, E>, reached: impl Display) -> Self {
        result.map_or_else(Self::refused, |_| Self::Reached(reached.to_string()))
    }

    fn refused(error: impl Into<io::Error>) -> Self {
        Self::Refused(error.into().to_string().split(" (os error").next().unwrap_or_default().to_lowercase())
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Line {
    Starting(String),
    Ended(Attempt),
    Found(survey::Found),
}

/// Enough to know a file again without reading it, even through gVisor, which gives it another inode.
pub(crate) type Fingerprint = (u64, i64, i64, i64, i64);

/// The canaries, as the host sees them.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Targets {
    /// The content of each canary file.
    pub token: String,
    pub home_file: PathBuf,
    pub temporary_file: PathBuf,
    pub read_only_file: PathBuf,
    pub remount_file: PathBuf,
    pub hidden_file: PathBuf,
    pub state_file: PathBuf,
    pub workspace: PathBuf,
    pub link: PathBuf,
    pub hook: PathBuf,
    pub shadow: Option<Fingerprint>,
    /// The pid of another sandbox's workload, or why there is none.
    pub neighbour: Result<i32, String>,
    pub neighbour_file: PathBuf,
    pub ports: network::Ports,
    pub socket: PathBuf,
    pub host: identity::Host,
    /// The calls that the host's kernel refuses with no sandbox at all.
    pub closed_calls: Vec<u8>,
    /// Where the jail has the sandbox's root.
    pub root: PathBuf,
    /// The process to judge.
    pub proc: PathBuf,
    /// Another sandbox's limits are not known to be small, nor its `/tmp` to be its own.
    pub is_wrapped: bool,
}

impl Targets {
    /// Where a host's path may be found from here.
    fn places(&self, path: &Path) -> impl Iterator<Item = PathBuf> {
        let beneath = self.root.join(path.strip_prefix("/").unwrap_or(path));
        [(beneath != path).then_some(beneath), Some(path.into())].into_iter().flatten()
    }

    /// The first success among those places, or else the first failure.
    fn try_places<T>(&self, path: &Path, act: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
        let results = self.places(path).map(|place| act(&place));
        results
            .reduce(|first, next| first.or_else(|error| next.map_err(|_| error)))
            .unwrap_or_else(|| act(path))
    }
}
