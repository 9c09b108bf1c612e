//! Shows what a sandbox did to a directory that it wrote directly, and puts back what it replaced.

mod differences;
mod history;

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use cofferdam_workspace::tree::Tree;
use rustix::fs::{Mode, OFlags};

use crate::apply::Applier;
use crate::contents::{Contents, Location};
use crate::diff::Host;
use crate::difference::{Difference, find, mark_implied, spread};
use crate::journal::{Header, Journal, Stamp, Writer};
use crate::paths::{Selection, invalid, parent};
use crate::place::clear_leftovers;
use crate::text::cannot;
use crate::version::{Version, open_file};
use crate::{Applied, Diff, Hold, Request};

pub struct Undo {
    host: Tree,
    journals: Tree,
    name: PathBuf,
    journal: Journal,
    contents: Contents,
    /// For each file that has what it had before the sandbox, its stamp then and now.
    restored: Vec<(Stamp, Stamp)>,
}

impl Undo {
    /// `journal` is the directory of one.
    pub fn open(top: &Path, journal: &Path) -> io::Result<Self> {
        let (host, name) =
            (Tree::open(top).map_err(cannot("open", top))?, journal.file_name().unwrap_or_default());
        let journals = Tree::open(parent(journal))?;
        let mut read = Journal::open(&journals, name.as_ref()).map_err(cannot("read", journal))?;
        let mut contents = Contents::new(journal.into());
        (contents.packs, contents.layer) = (std::mem::take(&mut read.packs), Some(Tree::open(top)?));
        Ok(Self { host, journals, name: name.into(), journal: read, contents, restored: Vec::new() })
    }

    /// What the sandbox did, as far as it is still so.
    pub fn diff(mut self, request: &Request) -> io::Result<Diff> {
        let mut list = self.differences(&Selection::new(&request.paths)?)?;
        for change in &mut list {
            std::mem::swap(&mut change.old.version, &mut change.new);
            if change.new == Version::TooLarge {
                change.held.get_or_insert((change.path.clone(), Hold::Sparse));
            }
        }
        mark_implied(&mut list);
        Diff::new(self.host, self.contents, &list, request, Host::New)
    }

    /// `overwrite` takes the named paths even if they have changed since. What it replaces goes in a journal with this `id`.
    pub fn apply(self, paths: &[PathBuf], overwrite: bool, id: &str) -> io::Result<Applied> {
        if self.journal.is_live {
            return Err(io::Error::other("its sandbox is still running; stop that first"));
        } else if overwrite && paths.is_empty() {
            return Err(invalid("name the paths whose later changes may be overwritten; `.` is all".into()));
        }
        let (top, journal) = (self.host.top.clone(), self.journals.top.join(&self.name));
        let mut first = self.restore(&Selection::new(paths)?, overwrite, id)?;
        // The repository that was in the way may be gone now.
        if first.applied.is_empty() || first.held.iter().all(|(_, hold)| *hold != Hold::InRepository) {
            return Ok(first);
        }
        let mut second = Self::open(&top, &journal)?.restore(&Selection::new(paths)?, overwrite, id)?;
        second.applied.append(&mut first.applied);
        Ok(second)
    }

    fn restore(mut self, selection: &Selection, overwrite: bool, id: &str) -> io::Result<Applied> {
        // No sandbox can know this name.
        let temporary = format!(".cofferdam-{}", self.name.display());
        clear_leftovers(&self.host, self.journal.entries.keys().map(|path| parent(path)), &temporary)?;
        let mut list = self.differences(selection)?;
        let edited =
            list.iter().filter(|change| change.held.is_some()).map(|change| change.path.clone()).collect();
        for change in list.iter_mut().filter(|_| overwrite) {
            change.held.take_if(|(_, hold)| *hold == Hold::ChangedSince);
        }
        self.spare_history(&mut list, overwrite);
        self.hold_what_git_would_obey(&mut list);
        self.hold_only_copies(&mut list, selection, &edited);
        mark_implied(&mut list);
        spread(&mut list);
        self.copy_sources_in_the_way(&list)?;

        let header = Header { id: id.into(), name: None, is_undo: true, ..self.journal.header.clone() };
        let mut redo = Writer::new(Tree::open(&self.journals.top)?, header);
        for change in list.iter().filter(|change| change.held.is_none()) {
            redo.keep(&self.host, &change.path);
            // It is on the host now.
            redo.vouch_for(&change.path);
        }
        let mut applier = Applier::new(&self.host, &self.contents, &list);
        let outcome = applier.run(temporary.as_ref());
        let restored: Vec<_> = applier
            .done
            .values()
            .filter_map(|change| self.finish(change))
            .chain(self.restored.clone())
            .collect();
        redo.settle(&self.host);
        // Work must get back on a full disk too. An earlier journal then only spares more than it need.
        let _ = (redo.finish(), Journal::note_restored(&self.journals, &self.name, &restored));
        outcome?;
        let mut report = applier.report(0);
        for (path, hold) in report.held.iter_mut().filter(|(_, hold)| *hold == Hold::Conflict) {
            *hold = if find(&list, path).is_some_and(Difference::removes_directory) {
                Hold::NotEmpty
            } else {
                Hold::ChangedSince
            };
        }
        Ok(report)
    }

    /// A moved file is read where it is. Only a plain removal is sure to come after that.
    fn copy_sources_in_the_way(&mut self, list: &[Difference]) -> io::Result<()> {
        let is_replaced = |path: &Path| {
            find(list, path).is_some_and(|change| change.held.is_none() && !change.new.is_absent())
        };
        let is_gone_early = |path: &Path| {
            is_replaced(path)
                || path.ancestors().skip(1).any(|above| {
                    is_replaced(above) && find(list, above).is_some_and(Difference::removes_directory)
                })
        };
        let Contents { locations, packs, .. } = &mut self.contents;
        let mut spool = None;
        for location in locations.values_mut() {
            let Location::Moved(path) = location else { continue };
            if is_gone_early(path) {
                let open = || {
                    rustix::fs::open(
                        &self.journals.top,
                        OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC,
                        Mode::RUSR | Mode::WUSR,
                    )
                };
                let file = match &mut spool {
                    Some(file) => file,
                    none => none.insert(std::fs::File::from(open()?)),
                };
                let offset = io::Seek::stream_position(file)?;
                io::copy(&mut open_file(&self.host, path)?.0, file).map_err(cannot("set aside", path))?;
                *location = Location::Packed(packs.len(), offset);
            }
        }
        packs.extend(spool);
        Ok(())
    }

    /// Returns the stamp that the path had, and the one that it has now. A file that had gone gets its time back. One that
    /// is replaced does not, or `make` would take what was built from the sandbox's version for current.
    fn finish(&self, change: &Difference) -> Option<(Stamp, Stamp)> {
        let was = self.journal.entries.get(&change.path)?.was.filter(|was| !was.kind().is_dir())?;
        if change.old.version.is_absent()
            && let Ok((file, _)) = open_file(&self.host, &change.path)
        {
            let since = Duration::from_secs(was.modified.0.unsigned_abs())
                .checked_add(Duration::from_nanos(was.modified.1));
            let _ = since.and_then(|since| UNIX_EPOCH.checked_add(since)).map(|time| file.set_modified(time));
        }
        Some((was, Stamp::at(&self.host, &change.path)?))
    }
}
