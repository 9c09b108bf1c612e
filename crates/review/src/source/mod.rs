//! Reads what a sandbox has, and compares it with the host. Every source is hostile.

mod layer;
mod stream;

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cofferdam_workspace::tree::{Tree, is_gone};

use crate::blobs::Blobs;
use crate::difference::{Difference, mark_implied};
use crate::ledger::Ledger;
use crate::paths::Selection;
use crate::version::{Content, Found, Version};

const MAX_PATHS: usize = 1_000_000;
const MAX_TOTAL_PATH_BYTES: usize = 128 << 20;
const MAX_PATH_BYTES: usize = 4000;
const MAX_DEPTH: usize = 128;

pub enum Source<'a> {
    /// The upper directory of an overlay that is mounted with `userxattr` on the workspace.
    Layer(&'a Path),
    /// What `cofferdam_workspace::changes::Writer` writes.
    Stream(Box<dyn Read + 'a>),
}

pub struct Collector<'a> {
    host: &'a Tree,
    ledger: &'a Ledger,
    /// Where to keep the content of which paths.
    keep: Option<(&'a Blobs, &'a Selection)>,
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
        keep: Option<(&'a Blobs, &'a Selection)>,
    ) -> Self {
        let (versions, opaque) = Default::default();
        Self { host, ledger, keep, max_bytes, bytes: 0, paths: 0, path_bytes: 0, versions, opaque }
    }

    /// In path order.
    pub fn differences(mut self, source: Source) -> io::Result<Vec<Difference>> {
        let mut list = match source {
            Source::Layer(top) => layer::differences(&mut self, top)?,
            Source::Stream(stream) => stream::differences(&mut self, stream)?,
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

    fn blobs_for(&self, path: &Path) -> Option<&'a Blobs> {
        self.keep.filter(|(_, selection)| selection.covers(path)).map(|(blobs, _)| blobs)
    }

    /// Reads at most `size` bytes.
    fn take(&mut self, from: impl Read, size: u64, blobs: Option<&Blobs>) -> io::Result<Content> {
        self.bytes = self.bytes.saturating_add(size);
        if self.bytes > self.max_bytes {
            let limit = self.max_bytes;
            return Err(io::Error::other(format!("with it, the changes pass the limit of {limit} bytes")));
        }
        match blobs {
            Some(blobs) => blobs.add(from.take(size)),
            None => Content::of(from.take(size)),
        }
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
