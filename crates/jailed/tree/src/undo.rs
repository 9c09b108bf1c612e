//! Shows what a sandbox did to a directory that it wrote directly, and puts back what it replaced.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use cofferdam_workspace::names::is_dot_git;
use cofferdam_workspace::tree::Tree;

use crate::apply::Applier;
use crate::contents::{Contents, Location};
use crate::diff::Host;
use crate::difference::{Difference, at_or_beneath, find, mark_implied, spread};
use crate::journal::{Header, Journal, Stamp, Writer};
use crate::paths::{Selection, invalid, parent, within};
use crate::place::clear_leftovers;
use crate::text::cannot;
use crate::version::{Content, Found, Version, open_file};
use crate::{Applied, Diff, Hold, Request};

const TEMPORARY: &str = ".cofferdam-undo";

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
        }
        mark_implied(&mut list);
        Diff::new(self.host, self.contents, &list, request, Host::New)
    }

    /// `overwrite` takes the named paths even if they have changed since. What it replaces goes in a journal with this `id`.
    pub fn apply(mut self, paths: &[PathBuf], overwrite: bool, id: &str) -> io::Result<Applied> {
        if self.journal.is_live {
            return Err(io::Error::other("its sandbox is still running; stop that first"));
        } else if overwrite && paths.is_empty() {
            return Err(invalid("name the paths whose later changes may be overwritten; `.` is all".into()));
        }
        let selection = Selection::new(paths)?;
        clear_leftovers(&self.host, self.journal.entries.keys().map(|path| parent(path)), TEMPORARY)?;
        let mut list = self.differences(&selection)?;
        if overwrite {
            for change in &mut list {
                change.held.take_if(|(_, hold)| *hold == Hold::ChangedSince);
            }
        }
        self.spare_history(&mut list, overwrite);
        mark_implied(&mut list);
        spread(&mut list);

        let header = Header { id: id.into(), name: None, is_undo: true, ..self.journal.header.clone() };
        let mut redo = Writer::new(Tree::open(&self.journals.top)?, header);
        for change in list.iter().filter(|change| change.held.is_none()) {
            redo.keep(&self.host, &change.path);
        }
        let mut applier = Applier::new(&self.host, &self.contents, &list);
        let outcome = applier.run(TEMPORARY.as_ref());
        let restored: Vec<_> = applier
            .done
            .values()
            .filter_map(|change| self.finish(change))
            .chain(self.restored.clone())
            .collect();
        redo.finish(&self.host);
        // Without it, an earlier journal only spares more than it need.
        let _ = Journal::note_restored(&self.journals, &self.name, &restored);
        outcome?;
        let mut report = applier.report(0);
        for (_, hold) in report.held.iter_mut().filter(|(_, hold)| *hold == Hold::Conflict) {
            *hold = Hold::ChangedSince;
        }
        Ok(report)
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

    /// From what the host has to what it had, in path order.
    fn differences(&mut self, selection: &Selection) -> io::Result<Vec<Difference>> {
        let (journal, host) = (&self.journal, &self.host);
        selection.check(|path| within(&journal.entries, path).next().is_some())?;
        let present: Vec<_> = journal.entries.keys().map(|path| host.stat(path).ok()).collect();
        let files = journal
            .entries
            .keys()
            .zip(&present)
            .filter_map(|(path, now)| Some((journal.stamp(now.as_ref()?), path)));
        let holders: HashMap<_, _> = files
            .filter(|(stamp, _)| stamp.kind().is_file())
            .map(|(stamp, path)| (stamp.content(), path))
            .collect();
        // The files whose content the journal lacks, and the paths at which they were.
        let uncopied = journal.entries.iter().filter_map(|(path, entry)| Some((entry.was?.content(), path)));
        let uncopied: HashMap<_, _> =
            uncopied.filter(|(stamp, _)| !journal.kept.contains_key(stamp)).collect();

        let mut list = Vec::new();
        for ((path, entry), now) in journal.entries.iter().zip(&present) {
            // A named file needs the directories above it.
            let is_needed =
                entry.was.is_some() && now.is_none() && crate::paths::any_within(&selection.named, path);
            if !selection.covers(path) && !is_needed
                || entry.was == now.as_ref().map(|now| journal.stamp(now))
            {
                continue;
            }
            let new = match (entry.was, &entry.target) {
                (None, _) => Version::Absent,
                (Some(_), Some(target)) => Version::Symlink(target.clone()),
                (Some(was), _) if was.kind().is_dir() => Version::directory(was.mode),
                (Some(was), _) if was.kind().is_file() => {
                    let content = locate(
                        journal,
                        &mut self.contents,
                        was.content(),
                        holders.get(&was.content()).copied(),
                    )?;
                    content.map_or(Version::TooLarge, |content| Version::file(was.mode, content))
                }
                // A pipe or a socket has nothing to bring back.
                _ => continue,
            };
            let hold = if new == Version::TooLarge { Some(Hold::NotKept) } else { None };
            let is_as_left = journal.is_as_left(entry, now.as_ref()) || is_index(host, path);
            let Some(mut change) = Difference::between(path.clone(), Found::at(host, path), new) else {
                self.restored.extend(entry.was.zip(now.as_ref().map(Stamp::of)));
                continue;
            };
            change.held =
                hold.or((!is_as_left).then_some(Hold::ChangedSince)).map(|hold| (path.clone(), hold));
            list.push(change);
        }
        // A moved file that is the only copy goes only if it comes back at its old place.
        let is_only_copy = |change: &Difference| {
            let origin = change.old.stat.as_ref().and_then(|now| uncopied.get(&journal.stamp(now).content()));
            let is_back = |origin: &Path| match find(&list, origin) {
                Some(origin) => origin.held.is_none(),
                None => selection.covers(origin),
            };
            change.old.version.content().is_some()
                && origin.is_some_and(|origin| **origin != change.path && !is_back(origin))
        };
        for index in (0..list.len()).filter(|index| is_only_copy(&list[*index])).collect::<Vec<_>>() {
            list[index].held = Some((list[index].path.clone(), Hold::OnlyCopy));
        }
        Ok(list)
    }

    /// Later work may need the objects that the sandbox added, so they stay unless their whole repository goes. Where there
    /// is such work, half of the old state would unwind it, so that repository only gets its objects back.
    fn spare_history(&self, list: &mut Vec<Difference>, overwrite: bool) {
        let is_git = |path: &&Path| self.host.top.join(path).file_name().is_some_and(is_dot_git);
        let repository = |path: &Path| path.ancestors().filter(is_git).last().map(PathBuf::from);
        let is_object =
            |path: &Path| path.iter().any(|name| name == "objects") && !parent(path).ends_with("info");
        let repositories: BTreeSet<_> = list.iter().filter_map(|change| repository(&change.path)).collect();
        let (mut contested, mut going) = (BTreeSet::new(), BTreeSet::new());
        for top in repositories {
            let changes = at_or_beneath(list, &top);
            let mut has_later_work =
                changes.iter().any(|change| matches!(change.held, Some((_, Hold::ChangedSince))));
            if find(changes, &top).is_some_and(Difference::removes_directory) {
                self.host.walk(&top, |above, name, _| {
                    has_later_work |= name != "index" && find(changes, &above.join(name)).is_none()
                });
                going.insert(top.clone());
            }
            contested.extend((has_later_work && !overwrite).then_some(top));
        }
        list.retain_mut(|change| {
            let Some(top) = repository(&change.path) else { return true };
            if is_object(change.path.strip_prefix(&top).unwrap_or(&change.path))
                && (!going.contains(&top) || contested.contains(&top))
            {
                return !change.new.is_absent();
            }
            if contested.contains(&top) && !change.makes_directory() {
                change.held = Some((top, Hold::ChangedSince));
            }
            true
        });
    }
}

/// Even `git status` writes the index, and an editor runs that.
fn is_index(host: &Tree, path: &Path) -> bool {
    path.ends_with("index") && host.top.join(path).iter().any(is_dot_git)
}

/// Finds the content that had this stamp, in a pack or in the file that `holder` names.
fn locate(
    journal: &Journal,
    contents: &mut Contents,
    stamp: Stamp,
    holder: Option<&PathBuf>,
) -> io::Result<Option<Content>> {
    let (content, location) = match (journal.kept.get(&stamp), holder) {
        (Some((index, offset)), _) => {
            let mut pack = contents.packs.get(*index).ok_or(io::ErrorKind::InvalidData)?;
            pack.seek(SeekFrom::Start(*offset))?;
            (Content::of(pack.take(stamp.size))?, Location::Packed(*index, *offset))
        }
        (None, Some(path)) => {
            let Some((file, _)) = contents.layer.as_ref().and_then(|host| open_file(host, path).ok()) else {
                return Ok(None);
            };
            (Content::of(file)?, Location::Moved(path.clone()))
        }
        (None, None) if stamp.size == 0 => return Content::of(io::empty()).map(Some),
        (None, None) => return Ok(None),
    };
    // A pack outlasts the undo's own changes.
    if !matches!(contents.locations.get(&content.digest), Some(Location::Packed(..))) {
        contents.locations.insert(content.digest.clone(), location);
    }
    Ok(Some(content))
}
