//! Records each path before it changes. A failure here never stops the change: the journal then says what it lacks.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use cofferdam_workspace::tree::{Time, Tree, changed_at, link_target};
use rustix::fs::{Mode, OFlags, Stat};

use super::retention::{self, MAX_BYTES, MAX_IGNORED_BYTES};
use super::{Header, LOG, MAX_LOG_BYTES, MAX_PATHS, PACKS, Record, Shortfall, Stamp, VERSION, append_to};
use crate::contents::has_room;
use crate::framing;
use crate::ignore::Rules;
use crate::version::open_file;

/// Exists if the journal lacks anything that matters. It is made before it is filled, which takes no room.
pub(super) const SHORTFALL: &str = "shortfall";

/// A file that stays open is looked at less and less often.
const SHORT_PAUSE: Duration = Duration::from_millis(1);
const LONG_PAUSE: Duration = Duration::from_secs(2);
/// The sandbox's next change waits for these.
const PATHS_PER_LOOK: usize = 64;

struct Entry {
    was: Option<Stamp>,
    /// The change time of a file whose content was about to be written. A sandbox can put all else back.
    changed: Option<Time>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The sandbox may still be writing it. The inode is known from the first look on.
    Changing(Option<u64>),
    Left(Option<Stamp>),
}

struct Files {
    name: PathBuf,
    log: BufWriter<File>,
    packs: [Option<File>; 2],
    sizes: [u64; 2],
    /// What the directory's other journals take, once that has been asked.
    others: Option<u64>,
    drops_ignored: bool,
}

pub struct Writer {
    journals: Tree,
    header: Header,
    /// Made at the first change.
    files: Option<Files>,
    /// Nothing more is recorded, so what changes from now on will count as someone else's work.
    has_stopped: bool,
    is_wanted: bool,
    log_bytes: u64,
    entries: HashMap<PathBuf, Entry>,
    /// The paths that are changing, and are to be looked at as soon as there is time.
    changing: VecDeque<PathBuf>,
    /// Those that were still open for writing at the last look.
    busy: Vec<PathBuf>,
    /// Since when no path has joined those, and when they are looked at next.
    busy_times: (Instant, Instant),
    /// The content that was the host's, and that is still only in its file.
    uncopied: HashSet<Stamp>,
    rules: Rules,
    lost: Shortfall,
}

/// Nothing can open the file for writing while the result lives. `None` if something has.
fn lease(tree: &Tree, path: &Path) -> Option<File> {
    open_file(tree, path)
        .ok()
        .map(|(file, _)| file)
        .filter(|file| cofferdam_sys::lease::take_shared(file.as_fd()).is_ok())
}

impl Writer {
    pub fn new(journals: Tree, header: Header) -> Self {
        let (files, has_stopped, log_bytes, entries, changing, busy, uncopied, rules, lost) =
            Default::default();
        let busy_times = (Instant::now(), Instant::now());
        Self {
            journals,
            header,
            files,
            has_stopped,
            is_wanted: false,
            log_bytes,
            entries,
            changing,
            busy,
            busy_times,
            uncopied,
            rules,
            lost,
        }
    }

    fn start(&self) -> io::Result<Files> {
        retention::prune(&self.journals);
        let (name, top) =
            (retention::new_name(&self.header.id), self.journals.reach("".as_ref(), OFlags::PATH)?);
        let umask = rustix::process::umask(Mode::empty());
        let made = rustix::fs::mkdirat(top, &name, Mode::RWXU);
        rustix::process::umask(umask);
        let mut log = BufWriter::with_capacity(
            64 << 10,
            made.map_err(Into::into).and_then(|()| append_to(&self.journals, &name, LOG))?,
        );
        log.get_ref().lock()?;
        framing::write(&mut log, &VERSION)
            .and_then(|()| framing::write(&mut log, &self.header))
            .and_then(|()| log.flush())?;
        Ok(Files { name, log, packs: [None, None], sizes: [0, 0], others: None, drops_ignored: false })
    }

    /// Whether the next record makes the journal's files.
    pub fn is_unstarted(&self) -> bool {
        self.files.is_none() && !self.has_stopped
    }

    /// Makes the journal's files, and keeps them even if they stay empty.
    pub fn begin(&mut self) {
        self.is_wanted = true;
        self.with_files(|_| Ok(()));
    }

    fn with_files(&mut self, act: impl FnOnce(&mut Files) -> io::Result<()>) {
        if self.is_unstarted() {
            self.files = self.start().ok();
        }
        if !self.has_stopped && self.files.as_mut().is_none_or(|files| act(files).is_err()) {
            self.stop();
        }
    }

    fn stop(&mut self) {
        self.has_stopped = true;
        (self.changing, self.busy) = Default::default();
        if let Some(files) = &mut self.files {
            let _ = files.log.flush();
            let _ = append_to(&self.journals, &files.name, SHORTFALL).and_then(|file| file.set_len(0));
        }
    }

    fn record(&mut self, path: &Path, record: &Record) {
        self.log_bytes += path.as_os_str().len() as u64 + 48;
        if self.entries.len() >= MAX_PATHS || self.log_bytes > MAX_LOG_BYTES {
            self.stop();
        }
        self.with_files(|files| framing::write(&mut files.log, record));
    }

    /// `now` is what is at `path`, which is about to change.
    fn note_as(&mut self, tree: &Tree, path: &Path, now: Option<Stamp>) {
        let was = match self.entries.get_mut(path) {
            _ if self.has_stopped => return,
            Some(Entry { state: state @ State::Changing(_), .. }) => return *state = State::Changing(None),
            Some(Entry { was, state, .. }) if *state == State::Left(now) => Some(*was),
            // If someone else has changed it since, that is the version to go back to.
            _ => None,
        };
        if was.is_some() {
            self.record(path, &Record::Touched(path.into()));
        } else {
            let link = now
                .filter(|now| now.kind().is_symlink())
                .and_then(|_| tree.reach(path, OFlags::PATH).and_then(link_target).ok());
            self.uncopied.extend(now.filter(|now| now.kind().is_file()).map(Stamp::content));
            self.record(path, &Record::Was(path.into(), now, link));
        }
        let changed = was.and_then(|_| self.entries.get(path)?.changed);
        self.entries
            .insert(path.into(), Entry { was: was.unwrap_or(now), changed, state: State::Changing(None) });
        self.changing.push_back(path.into());
    }

    /// For a path that has just been made, where there was nothing.
    pub fn made(&mut self, tree: &Tree, path: &Path) {
        self.note_as(tree, path, None);
    }

    /// Call it before a path changes in a way that loses no content, as by a rename or a new mode.
    pub fn note(&mut self, tree: &Tree, path: &Path) {
        self.note_as(tree, path, Stamp::at(tree, path));
    }

    /// Whether there was nothing at the path before.
    pub fn is_new(&self, path: &Path) -> bool {
        self.entries.get(path).is_some_and(|entry| entry.was.is_none())
    }

    /// Call it before a path is written, replaced or removed. `tree` has what was there.
    pub fn keep(&mut self, tree: &Tree, path: &Path) {
        let stat = tree.stat(path).ok();
        let now = stat.as_ref().map(Stamp::of);
        self.note_as(tree, path, now);
        if let Some(entry) =
            self.entries.get_mut(path).filter(|_| now.is_some_and(|now| now.kind().is_file()))
        {
            entry.changed = entry.changed.or(stat.as_ref().map(changed_at));
        }
        let Some(stamp) = now.map(Stamp::content).filter(|stamp| self.uncopied.remove(stamp)) else { return };
        let ignored = self.rules.ignored_above(tree, path).map(PathBuf::from);
        match (self.copy(tree, path, stamp.size, ignored.is_some()), ignored) {
            (Some(offset), ignored) => {
                self.record(path, &Record::Kept(stamp, ignored.is_some().into(), offset))
            }
            (None, Some(directory)) => drop(self.lost.ignored.get_or_insert_with(|| directory.into())),
            (None, None) => {
                self.lost.count += 1;
                self.lost.first.get_or_insert_with(|| path.into());
            }
        }
        self.flush();
    }

    /// Says that a path which has just been kept was a protected one.
    pub fn vouch_for(&mut self, path: &Path) {
        if !self.is_new(path) {
            self.record(path, &Record::Vouched(path.into()));
        }
    }

    /// What has been recorded then outlasts a kill.
    pub fn flush(&mut self) {
        if self.files.is_some() {
            self.with_files(|files| files.log.flush());
        }
    }

    /// Returns the offset.
    fn copy(&mut self, tree: &Tree, path: &Path, size: u64, is_ignored: bool) -> Option<u64> {
        let (journals, pack) = (&self.journals, usize::from(is_ignored));
        let files = self.files.as_mut().filter(|_| !self.has_stopped)?;
        if files.sizes[pack].saturating_add(size) > [MAX_BYTES, MAX_IGNORED_BYTES][pack]
            || is_ignored && files.drops_ignored
        {
            return None;
        }
        let fits = |files: &Files| {
            files.others.is_some_and(|others| others + files.sizes[0] + files.sizes[1] + size <= MAX_BYTES)
        };
        for drops_all in [false, true].into_iter().take(2 - pack) {
            if !fits(files) && drops_all {
                // The pack cannot be started again, since the log has offsets in it.
                files.packs[1].take().iter().try_for_each(|pack| pack.set_len(0)).ok()?;
                (files.sizes[1], files.drops_ignored) = (0, true);
            }
            if !fits(files) {
                let limit = MAX_BYTES.saturating_sub(files.sizes[0] + files.sizes[1] + size);
                files.others = Some(retention::make_room(journals, &files.name, limit, drops_all));
            }
        }
        if !fits(files) || !has_room(rustix::fs::fstatvfs(files.log.get_ref()), size) {
            return None;
        }
        let (file, _) = open_file(tree, path).ok()?;
        let out = match &mut files.packs[pack] {
            Some(out) => out,
            none => none.insert(append_to(journals, &files.name, PACKS[pack]).ok()?),
        };
        let offset = files.sizes[pack];
        if io::copy(&mut file.take(size), out).ok() != Some(size) {
            let _ = out.set_len(offset).and_then(|()| out.seek(io::SeekFrom::Start(offset)));
            return None;
        }
        files.sizes[pack] += size;
        Some(offset)
    }

    /// Whether it records nothing more.
    pub fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// After how long a pause in the sandbox's changes to call [`Self::look`].
    pub fn next_look(&self) -> Option<Duration> {
        match (self.changing.is_empty(), self.busy.is_empty()) {
            (true, true) => None,
            (true, false) => {
                Some(self.busy_times.1.saturating_duration_since(Instant::now()).max(SHORT_PAUSE))
            }
            (false, _) => Some(SHORT_PAUSE),
        }
    }

    /// Records how some of the changed paths are left, if nothing can write to them any more. A later change to one is then
    /// known to be someone else's. `has_other_names` says of a file that the sandbox can write it by another path.
    /// Returns the paths that are still open, as is new to it.
    pub fn look(&mut self, tree: &Tree, has_other_names: impl Fn(&Stat) -> bool) -> Vec<PathBuf> {
        let mut open = Vec::new();
        if self.changing.is_empty() && Instant::now() >= self.busy_times.1 {
            self.changing.extend(self.busy.drain(..));
            self.busy_times.1 = Instant::now() + self.busy_times.0.elapsed().min(LONG_PAUSE);
        }
        for _ in 0..PATHS_PER_LOOK {
            let Some(path) = self.changing.pop_front() else { break };
            let mut now = tree.stat(&path).ok();
            let mut is_busy = false;
            if now.is_some_and(|now| Stamp::of(&now).kind().is_file()) {
                let unwritten = lease(tree, &path);
                is_busy = unwritten.is_none() || now.as_ref().is_some_and(&has_other_names);
                now = unwritten.and_then(|file| rustix::fs::fstat(file).ok()).or(now);
            }
            if is_busy && self.entries.get(&path).is_some_and(|entry| entry.state == State::Changing(None)) {
                open.push(path.clone());
            }
            self.leave(path, now.as_ref().map(Stamp::of), is_busy);
        }
        self.flush();
        // After a kill, what changed up to this time counts as the sandbox's.
        let _ = self
            .files
            .iter()
            .filter(|_| !self.has_stopped)
            .try_for_each(|files| files.log.get_ref().set_modified(SystemTime::now()));
        open
    }

    /// For a file that the sandbox had open once, and that a writer has closed. If it is open still, that was someone else.
    pub fn closed(&mut self, tree: &Tree, path: &Path) {
        let is_watched = |entry: &&mut Entry| matches!(entry.state, State::Changing(Some(_)));
        if let Some(entry) = self.entries.get_mut(path).filter(is_watched)
            && lease(tree, path).is_none()
        {
            entry.state = State::Left(Some(Stamp::default()));
            self.record(path, &Record::Left(path.into(), Some(Stamp::default())));
            self.flush();
        }
    }

    fn leave(&mut self, path: PathBuf, now: Option<Stamp>, is_busy: bool) {
        let Some(entry) =
            self.entries.get_mut(&path).filter(|entry| matches!(entry.state, State::Changing(_)))
        else {
            return;
        };
        let inode = now.map(|now| now.inode);
        let is_replaced = matches!(entry.state, State::Changing(seen @ Some(_)) if seen != inode);
        if is_busy && !is_replaced {
            if std::mem::replace(&mut entry.state, State::Changing(inode)) == State::Changing(None) {
                self.busy_times = (Instant::now(), Instant::now() + 4 * SHORT_PAUSE);
            }
            return self.busy.push(path);
        }
        // No file has the default stamp.
        let left = if is_replaced { Some(Stamp::default()) } else { now };
        entry.state = State::Left(left);
        self.record(&path, &Record::Left(path.as_os_str().into(), left));
    }

    /// Call it once nothing of the sandbox is left. Returns whether there is anything to undo.
    pub fn settle(&mut self, tree: &Tree) -> bool {
        while let Some(path) = self.changing.pop_front().or_else(|| self.busy.pop()) {
            let now = Stamp::at(tree, &path);
            self.leave(path, now, false);
        }
        // Even `git status` writes the index, by way of a lock file.
        let is_trivial = |(path, entry): (&PathBuf, &Entry)| {
            let is_unwritten = || {
                entry.was.is_none()
                    || entry
                        .changed
                        .is_none_or(|changed| tree.stat(path).is_ok_and(|now| changed_at(&now) == changed))
            };
            entry.state == State::Left(entry.was) && is_unwritten()
                || path.ends_with("index") && tree.stat(&path.with_file_name("HEAD")).is_ok()
        };
        self.is_wanted |= self.has_stopped || !self.entries.iter().all(is_trivial);
        self.is_wanted
    }

    /// Call [`Self::settle`] first. It fails if there were changes, and not even their lack could be recorded.
    pub fn finish(mut self) -> io::Result<()> {
        let Some(name) = self.files.as_ref().map(|files| files.name.clone()) else {
            let lack = || {
                io::Error::other(
                    "none of the changes could be recorded for `undo`; free space for the state directory",
                )
            };
            return if self.has_stopped { Err(lack()) } else { Ok(()) };
        };
        if !self.is_wanted {
            retention::remove(&self.journals, &name);
            return Ok(());
        }
        self.record("".as_ref(), &Record::End);
        self.flush();
        if self.lost != Shortfall::default() && !self.has_stopped {
            let _ = append_to(&self.journals, &name, SHORTFALL)
                .and_then(|mut file| framing::write(&mut file, &self.lost));
        }
        Ok(())
    }
}
