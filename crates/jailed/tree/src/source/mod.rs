//! Reads what a sandbox has, and compares it with the host. Every source is hostile.

mod layer;
mod stream;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::io::Read;
use std::path::{Path, PathBuf};

use cofferdam_workspace::tree::{Tree, is_gone};

use crate::contents::Contents;
use crate::difference::{Difference, mark_implied};
use crate::ledger::Ledger;
use crate::paths::Selection;
use crate::version::{Found, Version};

const MAX_PATHS: usize = 1_000_000;
const MAX_TOTAL_PATH_BYTES: usize = 128 << 20;
const MAX_PATH_BYTES: usize = 4000;
const MAX_DEPTH: usize = 128;

pub enum Source<'a> {
    /// The upper directory of an overlay that is mounted with `userxattr` on the workspace.
    Layer(&'a Path),
    /// What `crate::changes::Writer` writes.
    /// The file, if any, is a nameless one for content that the state directory has no room for.
    Stream(Box<dyn Read + 'a>, Option<File>),
    /// There is no layer, or none any more.
    Nothing,
    /// A layer that nothing writes any more.
    StoredLayer(&'a Path),
    /// A stream that nothing writes any more.
    StoredStream(File),
}

/// What a collector does beyond comparing.
#[derive(Clone, Copy, Default)]
pub struct Wanted<'a> {
    /// The paths whose content must be readable later.
    pub kept: Option<&'a Selection>,
    /// The paths that this names are read whatever their size.
    pub unlimited: Option<&'a Selection>,
}

pub struct Collector<'a> {
    host: &'a Tree,
    ledger: &'a Ledger,
    contents: &'a mut Contents,
    wanted: Wanted<'a>,
    max_bytes: u64,
    bytes: u64,
    paths: usize,
    path_bytes: usize,
    versions: BTreeMap<PathBuf, Version>,
    /// Directories that hold nothing but what the source names.
    opaque: Vec<PathBuf>,
}

impl<'a> Collector<'a> {
    pub fn new(
        host: &'a Tree,
        ledger: &'a Ledger,
        max_bytes: u64,
        contents: &'a mut Contents,
        wanted: Wanted<'a>,
    ) -> Self {
        let (versions, opaque) = Default::default();
        Self {
            host,
            ledger,
            contents,
            wanted,
            max_bytes,
            bytes: 0,
            paths: 0,
            path_bytes: 0,
            versions,
            opaque,
        }
    }

    /// In path order.
    pub fn differences(mut self, source: Source) -> io::Result<Vec<Difference>> {
        self.wanted.kept.take_if(|_| matches!(source, Source::StoredLayer(_) | Source::StoredStream(_)));
        let mut list = match source {
            Source::Nothing => Vec::new(),
            Source::Layer(top) | Source::StoredLayer(top) => layer::differences(&mut self, top)?,
            Source::Stream(stream, spool) => {
                self.contents.packs.extend(spool);
                stream::differences(&mut self, stream, false)?
            }
            Source::StoredStream(file) => {
                let list = stream::differences(&mut self, &file, true)?;
                self.contents.packs.push(file);
                list
            }
        };
        mark_implied(&mut list);
        Ok(list)
    }

    fn count(&mut self, path: &Path) -> io::Result<()> {
        (self.paths, self.path_bytes) = (self.paths + 1, self.path_bytes + path.as_os_str().len());
        if self.paths > MAX_PATHS || self.path_bytes > MAX_TOTAL_PATH_BYTES {
            return Err(io::Error::other("the sandbox changed too many paths to review; remove some in it"));
        }
        Ok(())
    }

    fn insert(&mut self, path: &Path, version: Version) -> io::Result<()> {
        self.count(path)?;
        if let Version::Symlink(target) = &version {
            self.path_bytes += target.len();
        }
        self.versions.insert(path.into(), version);
        Ok(())
    }

    fn keeps(&self, path: &Path) -> bool {
        self.wanted.kept.is_some_and(|selection| selection.covers(path))
    }

    /// Compares with the host, and turns the removal of a directory into that of each thing in it.
    fn compare(&mut self) -> io::Result<Vec<Difference>> {
        let mut leaf: Option<PathBuf> = None;
        self.versions.retain(|path, version| {
            let is_reachable = leaf.as_ref().is_none_or(|leaf| !path.starts_with(leaf));
            if is_reachable && !version.is_directory() {
                leaf = Some(path.clone());
            }
            is_reachable
        });
        let mut emptied = std::mem::take(&mut self.opaque);
        let replaced = self.versions.iter().filter(|(_, version)| version.is_absent() || version.is_leaf());
        emptied.extend(replaced.map(|(path, _)| path.clone()));
        while let Some(path) = emptied.pop() {
            match self.host.list(&path) {
                Err(errno) if is_gone(errno) => {}
                Err(_) => drop(self.versions.insert(path, Version::Unreadable)),
                Ok(listing) => {
                    for child in listing.entries.iter().map(|(name, _)| path.join(name)) {
                        if !self.versions.contains_key(&child) {
                            self.insert(&child, Version::Absent)?;
                            emptied.push(child);
                        }
                    }
                }
            }
        }
        let differ = |(path, new): (PathBuf, Version)| {
            let old = Found::at(self.host, &path);
            Difference::between(path, old, new)
        };
        Ok(std::mem::take(&mut self.versions).into_iter().filter_map(differ).collect())
    }
}

fn is_too_deep(path: &Path) -> bool {
    path.as_os_str().len() > MAX_PATH_BYTES || path.components().nth(MAX_DEPTH).is_some()
}
