//! Makes the changes on the host, each whole or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use cofferdam_workspace::place::Place;
use cofferdam_workspace::tree::{Tree, is_gone};
use rustix::fs::OFlags;

use crate::Hold;
use crate::contents::Contents;
use crate::difference::{Difference, at_or_beneath, find};
use crate::paths::parent;
use crate::text::cannot;
use crate::version::Version;

/// Paths are relative to the top, and in order. A directory that came or went with its contents is left out.
#[derive(Debug, Default)]
pub struct Applied {
    pub applied: Vec<PathBuf>,
    /// A tree is one entry. A file that lost a setuid or setgid bit is in both lists.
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
}

impl<'a> Applier<'a> {
    pub fn new(host: &'a Tree, contents: &'a Contents, judged: &'a [Difference]) -> Self {
        Self { host, contents, judged, done: BTreeMap::new(), failed: BTreeMap::new() }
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
            let outcome = match is_source {
                true => Err(io::Error::other("its content could not be written to its new place")),
                false => self.change(change, temporary),
            };
            let Err(error) = outcome else {
                self.done.insert(&change.path, change);
                continue;
            };
            let hold = match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                    return Err(cannot("write", &self.host.top.join(&change.path))(error));
                }
                ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty => Hold::Conflict,
                _ => Hold::Failed(error.to_string()),
            };
            self.failed.insert(&change.path, hold);
        }
        // Nothing is removed, or recorded as done, until what came before is on the disk.
        for above in changes.iter().map(|change| parent(&change.path)).collect::<BTreeSet<_>>() {
            if let Ok(directory) = self.host.reach(above, OFlags::RDONLY | OFlags::DIRECTORY) {
                rustix::fs::fsync(directory).map_err(cannot("write", &self.host.top.join(above)))?;
            }
        }
        Ok(())
    }

    fn change(&self, change: &Difference, temporary: &OsStr) -> io::Result<()> {
        let directory = match self.host.reach(parent(&change.path), OFlags::PATH | OFlags::DIRECTORY) {
            // The host has put something else in the directory's place.
            Err(errno) if is_gone(errno) => return Err(ErrorKind::AlreadyExists.into()),
            reached => reached?,
        };
        let name = change.path.file_name().ok_or(ErrorKind::InvalidInput)?;
        let place = Place { parent: &directory, name, old: change.old.stat.as_ref() };
        match &change.new {
            Version::Absent => place.remove(),
            Version::Directory { mode } if change.old.version.is_directory() => place.set_directory(*mode),
            Version::Directory { mode } => place.replace(temporary, |new| new.set_directory(*mode)),
            Version::Symlink(target) => {
                place.replace(temporary, |new| Ok(rustix::fs::symlinkat(target, new.parent, new.name)?))
            }
            Version::File { mode, content } => place.replace(temporary, |new| {
                new.create(*mode, |file| self.contents.copy(&change.path, content, file))?.sync_all()
            }),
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
