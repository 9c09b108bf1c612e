//! Makes the changes on the host, each whole or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use crate::place::Place;
use cofferdam_workspace::tree::{Tree, is_gone};
use rustix::fs::OFlags;

use crate::contents::Contents;
use crate::difference::{Difference, at_or_beneath, find};
use crate::paths::parent;
use crate::text::cannot;
use crate::version::Version;
use crate::{Hold, durable};

/// How many files share one wait for the disk.
const BATCH: usize = 20_000;

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// Paths are relative to the top, and in order. A directory that came or went with its contents is left out.
#[derive(Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Applied {
    #[serde(with = "crate::encoding::list")]
    pub applied: Vec<PathBuf>,
    /// A tree is one entry. A file that lost a setuid or setgid bit is in both lists.
    #[serde(with = "crate::encoding::pairs")]
    pub held: Vec<(PathBuf, Hold)>,
    /// How many of the chosen paths the sandbox has changed since a diff covered them.
    pub unreviewed: usize,
}

pub struct Applier<'a> {
    host: &'a Tree,
    contents: &'a Contents,
    judged: &'a [Difference],
    pub done: BTreeMap<&'a Path, &'a Difference>,
    failed: BTreeMap<&'a Path, Hold>,
    /// Files that are written beside their places, by these names, and are not yet on the disk.
    staged: Vec<(&'a Difference, OsString)>,
}

impl<'a> Applier<'a> {
    pub fn new(host: &'a Tree, contents: &'a Contents, judged: &'a [Difference]) -> Self {
        Self { host, contents, judged, done: BTreeMap::new(), failed: BTreeMap::new(), staged: Vec::new() }
    }

    /// Additions come first, then what has to empty a directory, then removals. A full disk stops it.
    pub fn run(&mut self, temporary: &OsStr) -> io::Result<()> {
        let all = self.judged;
        let replaces_directory = |change: &Difference| change.removes_directory() && !change.new.is_absent();
        let removes = |change: &&Difference| change.new.is_absent() || change.removes_directory();
        let makes_way = |change: &&Difference| {
            change.path.ancestors().any(|above| find(all, above).is_some_and(replaces_directory))
        };
        let (removals, additions): (Vec<_>, Vec<_>) =
            all.iter().filter(|change| change.held.is_none()).partition(removes);
        let (replacements, removals): (Vec<_>, Vec<_>) = removals.into_iter().rev().partition(makes_way);
        [additions, replacements, removals].iter().try_for_each(|changes| self.phase(changes, temporary))
    }

    fn phase(&mut self, changes: &[&'a Difference], temporary: &OsStr) -> io::Result<()> {
        // A move whose first half failed keeps its source.
        let failed = self.failed.keys().flat_map(|path| at_or_beneath(self.judged, path));
        let unwritten: BTreeSet<_> =
            failed.filter_map(|change| Some(&change.new.content()?.digest)).collect();
        for change in changes {
            let lacks = |above| {
                self.failed.contains_key(above)
                    && find(self.judged, above).is_some_and(Difference::makes_directory)
            };
            if change.path.ancestors().any(lacks) {
                continue;
            }
            let is_source = change.new.is_absent()
                && change
                    .old
                    .version
                    .content()
                    .is_some_and(|old| old.size > 0 && unwritten.contains(&old.digest));
            if is_source {
                self.note(
                    change,
                    Err(io::Error::other("its content could not be written to its new place")),
                )?;
            } else if let Version::File { .. } = change.new {
                self.stage(change, temporary)?;
            } else {
                self.note(change, self.change(change, temporary))?;
            }
        }
        self.put_in_place()?;
        // Nothing is removed, or recorded as done, until what came before is on the disk.
        let parents: BTreeSet<_> = changes.iter().map(|change| parent(&change.path)).collect();
        durable::sync(&Vec::from_iter(parents), |above| {
            self.host.reach(above, OFlags::RDONLY | OFlags::DIRECTORY).ok()
        })
        .map_err(cannot("write", &self.host.top))
    }

    /// Records how a change went. A full disk is the only error.
    fn note(&mut self, change: &'a Difference, outcome: io::Result<()>) -> io::Result<()> {
        match outcome {
            Ok(()) => drop(self.done.insert(&change.path, change)),
            Err(error) if is_full(&error) => {
                return Err(cannot("write", &self.host.top.join(&change.path))(error));
            }
            Err(error) if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty) => {
                self.failed.insert(&change.path, Hold::Conflict);
            }
            Err(error) => drop(self.failed.insert(&change.path, Hold::Failed(error.to_string()))),
        }
        Ok(())
    }

    /// Writes a file beside its place.
    fn stage(&mut self, change: &'a Difference, temporary: &OsStr) -> io::Result<()> {
        let Version::File { mode, content } = &change.new else { return Ok(()) };
        let name = OsString::from(format!("{}-{}", temporary.display(), self.staged.len()));
        let written = self.directory_of(change).and_then(|directory| {
            let beside = Place { parent: &directory, name: &name, old: None };
            beside
                .create(*mode, |file| self.contents.copy(&change.path, content, file))
                .inspect_err(|_| drop(beside.clear()))
        });
        match written {
            Ok(_) => self.staged.push((change, name)),
            // The files that the batch replaces take room too.
            Err(error) if is_full(&error) && !self.staged.is_empty() => {
                return self.put_in_place().and_then(|()| self.stage(change, temporary));
            }
            Err(error) => self.note(change, Err(error))?,
        }
        if self.staged.len() >= BATCH { self.put_in_place() } else { Ok(()) }
    }

    fn put_in_place(&mut self) -> io::Result<()> {
        let staged = std::mem::take(&mut self.staged);
        // A file's mode may not let it be opened again.
        let open = |(change, name): &(&Difference, OsString)| {
            let above = parent(&change.path);
            self.host
                .reach(&above.join(name), OFlags::RDONLY)
                .or_else(|_| self.host.reach(above, OFlags::RDONLY))
                .ok()
        };
        durable::sync(&staged, open).map_err(cannot("write", &self.host.top))?;
        staged.into_iter().try_for_each(|(change, name)| self.note(change, self.change(change, &name)))
    }

    fn directory_of(&self, change: &Difference) -> io::Result<OwnedFd> {
        match self.host.reach(parent(&change.path), OFlags::PATH | OFlags::DIRECTORY) {
            // The host has put something else in the directory's place.
            Err(errno) if is_gone(errno) => Err(ErrorKind::AlreadyExists.into()),
            reached => Ok(reached?),
        }
    }

    /// A file must be staged as `temporary` already.
    fn change(&self, change: &Difference, temporary: &OsStr) -> io::Result<()> {
        // Only an undo changes the top, and only its mode.
        let (directory, name) = (self.directory_of(change)?, change.path.file_name().unwrap_or(".".as_ref()));
        let place = Place { parent: &directory, name, old: change.old.stat.as_ref() };
        match &change.new {
            Version::Absent => place.remove(),
            Version::Directory { mode } if change.old.version.is_directory() => place.set_directory(*mode),
            Version::Directory { mode } => place.replace(temporary, |new| new.set_directory(*mode)),
            Version::Symlink(target) => {
                place.replace(temporary, |new| Ok(rustix::fs::symlinkat(target, new.parent, new.name)?))
            }
            Version::File { .. } => place.replace(temporary, |_| Ok(())),
            Version::Special | Version::Unreadable | Version::TooLarge => Err(ErrorKind::InvalidInput.into()),
        }
    }

    pub fn report(self, unreviewed: usize) -> Applied {
        let listed = self.done.values().filter(|change| !change.is_implied);
        let set_id = listed.clone().filter(|change| change.new.is_set_id());
        let mut held: BTreeMap<_, _> = self.judged.iter().filter_map(|change| change.held.clone()).collect();
        held.extend(set_id.map(|change| (change.path.clone(), Hold::SetId)));
        held.extend(self.failed.into_iter().map(|(path, hold)| (path.into(), hold)));
        let applied = listed.map(|change| change.path.clone()).collect();
        Applied { applied, held: held.into_iter().collect(), unreviewed }
    }
}
