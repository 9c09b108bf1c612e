//! What a folder knows of its sandbox. This is a stored format.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::time::SystemTime;
use std::{fs, io};

use cofferdam_policy::Policy;
use cofferdam_tree::Scope;
use cofferdam_wire::{Failure, Result, Step};
use serde::{Deserialize, Serialize};

use super::Folder;
use crate::marks::Marks;

const FILE: &str = "record.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub id: String,
    pub name: Option<String>,
    /// The sandbox that it was forked from.
    pub parent: Option<String>,
    pub created: SystemTime,
    pub expires: SystemTime,
    pub policy: Policy,
    pub policy_files: Vec<OsString>,
    pub workspace: Option<OsString>,
    /// Where it was started.
    pub directory: OsString,
    pub emulate: bool,
    pub is_cold: bool,
    pub tenant: Option<String>,
    pub is_served: bool,
    /// The image's digest.
    pub image: Option<String>,
    pub marks: Marks,
    pub review: Option<Scope>,
    /// The same for the workspace's repository, if that lies outside it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<Scope>,
    /// The name of the layer that is in use.
    pub layer: Option<String>,
    /// The process that supervises it, while it lives.
    pub pid: u32,
    /// The version of the control protocol that that process speaks.
    #[serde(default = "first_protocol")]
    pub protocol: u32,
    /// As in the log, unless it was killed.
    pub ended: Option<String>,
    /// The end that its server has set, within `expires`. It has none until the server has taken it on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end: Option<End>,
    /// The first segment of its latest log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<OsString>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub at: SystemTime,
    pub action: EndAction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EndAction {
    TimeOut,
    Pause,
    PauseFilesOnly,
}

fn first_protocol() -> u32 {
    1
}

impl Record {
    pub const VERSION: u32 = 1;

    pub fn times_out_at(&self) -> SystemTime {
        self.end
            .filter(|end| end.action == EndAction::TimeOut)
            .map_or(self.expires, |end| end.at.min(self.expires))
    }

    pub fn time_left(&self) -> std::time::Duration {
        self.times_out_at().duration_since(SystemTime::now()).unwrap_or_default()
    }

    /// What the user calls it.
    pub fn title(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.id)
    }
}

impl Folder {
    pub fn has_record(&self) -> bool {
        self.path.join(FILE).try_exists().unwrap_or(true)
    }

    pub fn read(&self) -> Result<Record> {
        let (id, path) = (self.id(), self.path.join(FILE));
        let step = format_args!("read {}, the record of the sandbox {id}", crate::quoted(&path));
        let damaged = |error: &dyn std::fmt::Display| {
            Failure::new(step, format_args!("it is damaged ({error})")).remedy(format!(
                "put it back from a backup, or copy what you need from {}, where `layer-*/upper` has any \
                 unapplied files, and run `cofferdam rm --force {id}`",
                crate::quoted(&self.path)
            ))
        };
        let bytes = match fs::read(&path) {
            Err(_) if !self.path.exists() => return Err(super::not_found(&id)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(damaged(&"it is missing")),
            read => read.step(step)?,
        };
        let value: serde_json::Value = serde_json::from_slice(&bytes).map_err(|error| damaged(&error))?;
        if value["version"].as_u64().is_some_and(|version| version > Record::VERSION.into()) {
            return Err(Failure::new(step, "a later release wrote it").remedy("upgrade Cofferdam"));
        }
        serde_json::from_value(value).map_err(|error| damaged(&error))
    }

    /// With `is_durable`, waits for the disk.
    pub fn write(&self, record: &Record, is_durable: bool) -> Result<()> {
        let write = || -> io::Result<()> {
            let partial = self.path.join("record.partial");
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
            file.write_all(&serde_json::to_vec(record)?)?;
            is_durable.then(|| file.sync_data()).transpose()?;
            fs::rename(partial, self.path.join(FILE))?;
            is_durable.then(|| File::open(&self.path)?.sync_all()).transpose().map(drop)
        };
        write().step("write the sandbox's record").map_err(crate::name_full_disk)
    }
}
