//! Reads a journal. One that was cut short by a kill is read as far as it goes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use cofferdam_workspace::tree::{Time, Tree, changed_at};
use rustix::fs::Stat;

use super::{Header, MAX_LOG_BYTES, MAX_PATHS, PACKS, RESTORED, Record, Stamp, append_to, list, open_log};
use crate::framing;
use crate::version::open_file;

pub(crate) struct Entry {
    pub was: Option<Stamp>,
    pub target: Option<OsString>,
    /// Unknown while the sandbox may be writing it, and after a kill.
    left: Option<Option<Stamp>>,
}

pub(crate) struct Journal {
    pub header: Header,
    pub entries: BTreeMap<PathBuf, Entry>,
    pub vouched: HashSet<PathBuf>,
    /// The pack and offset of each content.
    pub kept: HashMap<Stamp, (usize, u64)>,
    pub packs: Vec<File>,
    /// Its sandbox still runs.
    pub is_live: bool,
    last_written: Time,
    /// For a file that the undoing of this journal or a later one has put back, the stamp of the file that it stands for.
    originals: HashMap<Stamp, Stamp>,
    /// Its lock keeps the journal from being removed.
    _log: File,
}

fn is_within(path: &Path) -> bool {
    path.components().all(|part| matches!(part, std::path::Component::Normal(_)))
}

impl Journal {
    pub fn open(journals: &Tree, name: &Path) -> io::Result<Self> {
        let (header, log) = open_log(journals, name)?;
        let (is_live, stat) = (log.get_ref().try_lock_shared().is_err(), rustix::fs::fstat(log.get_ref())?);
        let (mut log, mut entries, mut kept) = (log.take(2 * MAX_LOG_BYTES), BTreeMap::new(), HashMap::new());
        let mut vouched = HashSet::new();
        while let Some(record) = framing::read(&mut log)?.filter(|_| entries.len() <= MAX_PATHS) {
            let (path, left) = match record {
                Record::Was(path, was, target) if is_within(path.as_ref()) => {
                    entries.insert(PathBuf::from(path), Entry { was, target, left: None });
                    continue;
                }
                Record::Kept(stamp, pack, offset) => {
                    kept.insert(stamp, (usize::from(pack), offset));
                    continue;
                }
                Record::Vouched(path) => {
                    vouched.insert(path.into());
                    continue;
                }
                Record::Touched(path) => (path, None),
                Record::Left(path, left) => (path, Some(left)),
                Record::Was(..) | Record::End => break,
            };
            entries.get_mut(Path::new(&path)).into_iter().for_each(|entry| entry.left = left);
        }
        let log = log.into_inner().into_inner();
        // A pack may have been dropped. Nothing is then read from the file that stands in for it.
        let opened = PACKS.map(|pack| open_file(journals, &name.join(pack)).ok());
        let has = |pack: usize, end: u64| {
            opened
                .get(pack)
                .is_some_and(|pack| pack.as_ref().is_some_and(|(_, stat)| stat.st_size.unsigned_abs() >= end))
        };
        kept.retain(|stamp: &Stamp, (pack, offset)| has(*pack, offset.saturating_add(stamp.size)));
        let packs = opened
            .into_iter()
            .map(|pack| pack.map_or_else(|| log.try_clone(), |(file, _)| Ok(file)))
            .collect::<io::Result<_>>()?;

        let mut originals = HashMap::new();
        for later in list(journals).iter().filter(|other| other.as_path() >= name) {
            let Ok((file, _)) = open_file(journals, &later.join(RESTORED)) else { continue };
            let mut file = BufReader::new(file.take(MAX_LOG_BYTES));
            while let Some((was, now)) = framing::read(&mut file)? {
                originals.insert(now, was);
            }
        }
        Ok(Self {
            header,
            entries,
            vouched,
            kept,
            packs,
            is_live,
            last_written: (stat.st_mtime, stat.st_mtime_nsec),
            originals,
            _log: log,
        })
    }

    /// The stamps by which this journal may know a file: its own, and those of the files that it stands for.
    pub fn stamps(&self, stat: &Stat) -> impl Iterator<Item = Stamp> {
        let next = |stamp: &Stamp| self.originals.get(stamp).copied().filter(|original| original != stamp);
        std::iter::successors(Some(Stamp::of(stat)), next).take(100)
    }

    pub fn is(&self, known: Option<Stamp>, now: Option<&Stat>) -> bool {
        now.map_or(known.is_none(), |now| self.stamps(now).any(|stamp| Some(stamp) == known))
    }

    /// Whether a file has changed since the sandbox last did anything.
    pub fn is_later(&self, stat: &Stat) -> bool {
        changed_at(stat) > self.last_written
    }

    /// Whether what is at the entry's path now is the sandbox's work.
    pub fn is_as_left(&self, entry: &Entry, now: Option<&Stat>) -> bool {
        match entry.left {
            Some(left) => self.is(left, now),
            None => {
                self.is_live || now.is_none_or(|now| Stamp::of(now).kind().is_dir() || !self.is_later(now))
            }
        }
    }

    /// Records, for earlier journals, which files an undo has put in the place of which.
    pub fn note_restored(journals: &Tree, name: &Path, pairs: &[(Stamp, Stamp)]) -> io::Result<()> {
        let mut file = BufWriter::new(append_to(journals, name, RESTORED)?);
        pairs.iter().try_for_each(|pair| framing::write(&mut file, pair)).and_then(|()| file.flush())
    }
}
