//! Each path as it was on both sides when they last agreed. Its file is a log, which is whole up to any point that it is cut at.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use cofferdam_tree::framing;
use serde::{Deserialize, Serialize};

use crate::files::Name;
use crate::stamp::{SECOND, Stamp, Time};

pub const FILE: &str = "index";
const VERSION: u32 = 1;
/// How long a removal is remembered. A guest's disk lags by seconds, and may not have it after a crash.
const REMOVAL_TIME: Time = 600 * SECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Host = 0,
    Guest = 1,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Host { Self::Guest } else { Self::Host }
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Agreed {
    /// By side.
    pub stamps: [Option<Stamp>; 2],
    /// When, by the guest's clock.
    pub at: Time,
    /// Of the host's file.
    pub gist: Option<u64>,
}

pub(crate) struct Index {
    pub entries: BTreeMap<Name, Agreed>,
    /// About what the entries take in memory.
    pub bytes: usize,
    directory: PathBuf,
    log: Option<BufWriter<File>>,
    /// How many records the file has, and how many it had when it was last written anew.
    records: usize,
    kept: usize,
}

pub(crate) fn weight(name: &[u8]) -> usize {
    name.len() + 256
}

impl Index {
    pub fn new(directory: &Path) -> Self {
        Self {
            entries: BTreeMap::new(),
            bytes: 0,
            directory: directory.into(),
            log: None,
            records: 0,
            kept: 0,
        }
    }

    /// With `is_whole`, the file ends with a whole record, and so can be added to.
    pub fn load(directory: &Path, is_whole: bool) -> io::Result<Self> {
        let file = File::options().read(true).append(true).open(directory.join(FILE))?;
        let (mut input, mut index) = (BufReader::with_capacity(128 << 10, &file), Self::new(directory));
        if framing::read(&mut input)? != Some(VERSION) {
            return Err(io::Error::other("its index is damaged, or of a later release"));
        }
        while let Some((name, agreed)) = framing::read(&mut input)? {
            index.set(name, agreed)?;
        }
        (index.log, index.kept) = (is_whole.then(|| BufWriter::new(file)), index.entries.len());
        Ok(index)
    }

    pub fn get(&self, name: &[u8]) -> Agreed {
        self.entries.get(name).copied().unwrap_or_default()
    }

    pub fn set(&mut self, name: Name, agreed: Agreed) -> io::Result<()> {
        if let Some(log) = &mut self.log {
            framing::write(log, &(&name, agreed))?;
        }
        let bytes = weight(&name);
        if self.entries.insert(name, agreed).is_none() {
            self.bytes += bytes;
        }
        self.records += 1;
        Ok(())
    }

    /// What has been agreed then outlasts a kill. `now` is the guest's time.
    pub fn save(&mut self, now: Time) -> io::Result<()> {
        if let Some(log) = self.log.as_mut().filter(|_| self.records < 2 * self.kept + 10_000) {
            return log.flush();
        }
        self.entries
            .retain(|_, agreed| agreed.stamps != [None; 2] || agreed.at > now.saturating_sub(REMOVAL_TIME));
        let draft = self.directory.join("draft");
        let mut log = BufWriter::new(File::create(&draft)?);
        framing::write(&mut log, &VERSION)?;
        self.entries.iter().try_for_each(|entry| framing::write(&mut log, &entry))?;
        log.flush()?;
        rustix::fs::renameat(rustix::fs::CWD, &draft, rustix::fs::CWD, self.directory.join(FILE))?;
        (self.log, self.records, self.kept) = (Some(log), self.entries.len(), self.entries.len());
        self.bytes = self.entries.keys().map(|name| weight(name)).sum();
        Ok(())
    }

    /// What has been saved then outlasts a crash of the host.
    pub fn sync(&self) -> io::Result<()> {
        self.log.iter().try_for_each(|log| log.get_ref().sync_all())
    }
}
