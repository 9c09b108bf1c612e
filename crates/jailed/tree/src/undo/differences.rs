//! Compares what the host has with what a journal says that it had.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use rustix::fs::Stat;

use super::Undo;
use crate::Hold;
use crate::contents::{Contents, Location};
use crate::difference::{Difference, find};
use crate::journal::{Journal, Stamp};
use crate::paths::{Selection, any_within, within};
use crate::version::{Content, Found, Version, open_file};

/// Of the holes that are read. They cost a sandbox nothing.
const MAX_HOLE_BYTES: u64 = 256 << 20;

impl Undo {
    /// From what the host has to what it had, in path order.
    pub(super) fn differences(&mut self, selection: &Selection) -> io::Result<Vec<Difference>> {
        let (journal, host) = (&self.journal, &self.host);
        selection.check(|path| within(&journal.entries, path).next().is_some())?;
        let present: Vec<_> = journal.entries.keys().map(|path| host.stat(path).ok()).collect();
        let mut holders = HashMap::new();
        for (path, now) in journal.entries.keys().zip(&present) {
            let files = now.iter().flat_map(|now| journal.stamps(now)).filter(|stamp| stamp.kind().is_file());
            holders.extend(files.map(|stamp| (stamp.content(), path)));
        }

        let (mut list, mut hole_bytes) = (Vec::new(), 0);
        for ((path, entry), now) in journal.entries.iter().zip(&present) {
            // A named file needs the directories above it.
            let is_needed = entry.was.is_some() && now.is_none() && any_within(&selection.named, path);
            // A sandbox can give a file that it has written its old time back.
            let was_written = entry.was.is_some_and(|was| journal.kept.contains_key(&was.content()));
            if !selection.covers(path) && !is_needed || !was_written && journal.is(entry.was, now.as_ref()) {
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
            let holes = |now: &Stat| {
                now.st_size.unsigned_abs().saturating_sub(now.st_blocks.unsigned_abs() * 512 + 4096)
            };
            let is_other_size =
                |now: &Stat| new.content().is_none_or(|content| content.size != now.st_size.unsigned_abs());
            let old = match now {
                Some(now) if holes(now) > MAX_HOLE_BYTES - hole_bytes && is_other_size(now) => {
                    Found { version: Version::TooLarge, stat: Some(*now) }
                }
                _ => {
                    hole_bytes = hole_bytes.saturating_add(now.as_ref().map_or(0, holes)).min(MAX_HOLE_BYTES);
                    Found::at(host, path)
                }
            };
            let is_as_left = journal.is_as_left(entry, now.as_ref()) || self.is_refreshed_index(path);
            let hold = if new == Version::TooLarge {
                Some(Hold::NotKept)
            } else {
                (!is_as_left).then_some(Hold::ChangedSince)
            };
            match Difference::between(path.clone(), old, new) {
                Some(change) => {
                    list.push(Difference { held: hold.map(|hold| (path.clone(), hold)), ..change })
                }
                None => self.restored.extend(
                    entry
                        .was
                        .zip(now.as_ref().map(Stamp::of))
                        .filter(|(was, _)| !journal.is(Some(*was), now.as_ref())),
                ),
            }
        }
        Ok(list)
    }

    /// A moved file that is the only copy goes only if it comes back at its old place.
    pub(super) fn hold_only_copies(
        &self,
        list: &mut [Difference],
        selection: &Selection,
        edited: &BTreeSet<PathBuf>,
    ) {
        let journal = &self.journal;
        let files = journal
            .entries
            .iter()
            .filter_map(|(path, entry)| Some((entry.was.filter(|was| was.kind().is_file())?, path)));
        let uncopied = files.filter(|(was, _)| !journal.kept.contains_key(&was.content()) && was.size > 0);
        let uncopied: HashMap<_, _> = uncopied.map(|(was, path)| (was.inode, (was, path))).collect();
        let is_only_copy = |change: &Difference| {
            // The inode of a file that was removed may be another's by now.
            let find_origin = |now: Stamp| {
                uncopied
                    .get(&now.inode)
                    .filter(|(was, _)| edited.contains(&change.path) || was.content() == now.content())
            };
            let is_back = |origin: &Path| {
                find(list, origin).map_or(selection.covers(origin), |origin| origin.held.is_none())
            };
            let origin = change.old.stat.iter().flat_map(|now| journal.stamps(now)).find_map(find_origin);
            origin.is_some_and(|(_, origin)| **origin != change.path && !is_back(origin))
        };
        for index in (0..list.len()).filter(|index| is_only_copy(&list[*index])).collect::<Vec<_>>() {
            list[index].held = Some((list[index].path.clone(), Hold::OnlyCopy));
        }
    }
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
        (None, _) if stamp.size == 0 => return Content::of(io::empty()).map(Some),
        (None, Some(path)) => {
            let Some((file, _)) = contents.layer.as_ref().and_then(|host| open_file(host, path).ok()) else {
                return Ok(None);
            };
            (Content::of(file)?, Location::Moved(path.clone()))
        }
        (None, None) => return Ok(None),
    };
    // A pack outlasts the undo's own changes.
    if !matches!(contents.locations.get(&content.digest), Some(Location::Packed(..))) {
        contents.locations.insert(content.digest.clone(), location);
    }
    Ok(Some(content))
}
