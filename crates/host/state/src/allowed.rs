//! The hosts to which the user has answered "always". They are kept outside every workspace.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use cofferdam_policy::Rule;
use cofferdam_wire::{Result, Step};
use serde::{Deserialize, Serialize};

use crate::directory::state_directory;

pub const PARENT: &str = "allowed";
const FILE: &str = "rules.json";
const WATCHERS: &str = "watchers";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    Workspace(PathBuf),
    Profile(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowed {
    pub rule: Rule,
    #[serde(flatten)]
    pub scope: Scope,
}

/// This is a stored format.
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    rules: Vec<Allowed>,
}

pub fn list() -> Result<Vec<Allowed>> {
    let path = crate::state_path()?.join(PARENT).join(FILE);
    let read = || match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        bytes => match serde_json::from_slice(&bytes?)? {
            Stored { version: VERSION, rules } => Ok(rules),
            _ => Err(io::Error::other("a later release wrote it")),
        },
    };
    read()
        .step(format_args!("read {}", crate::quoted(&path)))
        .map_err(|failure| failure.remedy("remove it, and answer again"))
}

/// While this is held, a sandbox that starts knows at once that there is someone to ask.
pub fn announce_watcher() -> Result<File> {
    let lock = File::create(state_directory(PARENT)?.join(WATCHERS)).step("watch the sandboxes")?;
    lock.lock_shared().step("watch the sandboxes").map(|()| lock)
}

pub fn has_watcher() -> bool {
    let lock = crate::state_path().ok().and_then(|state| File::open(state.join(PARENT).join(WATCHERS)).ok());
    lock.is_some_and(|lock| lock.try_lock().is_err())
}

pub fn change<T>(change: impl FnOnce(&mut Vec<Allowed>) -> T) -> Result<T> {
    let (parent, step) = (state_directory(PARENT)?, "store what is always allowed");
    let turn = File::open(&parent).step(step)?;
    turn.lock().step(step)?;
    let mut rules = list()?;
    let outcome = change(&mut rules);
    let stored = Stored { version: VERSION, rules };
    let write = || crate::files::replace(&parent.join(FILE), &serde_json::to_vec_pretty(&stored)?);
    write().step(step).map(|()| outcome)
}
