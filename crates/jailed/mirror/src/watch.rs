//! Finds what has changed on one side. Each directory is watched before it is listed, so no change falls between the two.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use cofferdam_workspace::tree::{is_gone, list};
use rustix::fs::OFlags;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::files::{Files, MAX_NAME_BYTES, Name, Scope, beneath, join, stamp_of};
use crate::protocol::Seen;
use crate::stamp::{Stamp, is_directory};

const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::ATTRIB);
/// How often everything is looked through, at most, where the kernel has refused a watch.
const POLL_TIME: Duration = Duration::from_millis(700);

type Report<'a> = &'a mut dyn FnMut(Seen) -> io::Result<()>;

pub(crate) struct Watcher {
    inotify: Option<OwnedFd>,
    watched: HashMap<i32, Name>,
    /// The names to look at, and whether to look beneath each too.
    doubts: BTreeMap<Name, bool>,
    /// When to look through everything next, if some directory has no watch.
    next_poll: Option<Instant>,
}

impl Watcher {
    pub fn new() -> Self {
        let inotify = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok();
        Self { inotify, watched: HashMap::new(), doubts: BTreeMap::new(), next_poll: None }
    }

    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    pub fn next_poll(&self) -> Option<Instant> {
        self.next_poll
    }

    pub fn doubt(&mut self, name: Name) {
        self.doubts.entry(name).or_default();
    }

    pub fn doubt_everything(&mut self) {
        self.doubts.insert(Name::new(), true);
    }

    /// For a look that must miss nothing.
    pub fn poll_now(&mut self) {
        self.next_poll = self.next_poll.map(|_| Instant::now());
    }

    /// Takes the events that have come. Returns whether there is anything to look at.
    pub fn hear(&mut self) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut events = self.inotify.as_ref().map(|inotify| inotify::Reader::new(inotify, &mut buffer));
        let mut is_blind = self.next_poll.is_some_and(|time| time <= Instant::now());
        // A writer that never rests must not keep the round from starting.
        for _ in 0..1 << 20 {
            let Some(Ok(event)) = events.as_mut().map(inotify::Reader::next) else { break };
            is_blind |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            if event.events().contains(ReadFlags::IGNORED) {
                self.watched.remove(&event.wd());
            } else if let Some(directory) = self.watched.get(&event.wd()) {
                let name = event
                    .file_name()
                    .map_or_else(|| directory.clone(), |name| join(directory, name.to_bytes()));
                let is_new = event.events().intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO);
                *self.doubts.entry(name).or_default() |= is_new;
            }
        }
        if is_blind {
            self.doubt_everything();
        }
        !self.doubts.is_empty()
    }

    /// Reports on all that is in doubt.
    pub fn look(&mut self, files: &dyn Files, report: Report<'_>) -> io::Result<()> {
        self.hear();
        let (mut doubts, start) = (std::mem::take(&mut self.doubts), Instant::now());
        if doubts.contains_key(&Name::new()) {
            self.next_poll = None;
            report(Seen::Listing(Name::new()))?;
            self.walk(files, Name::new(), Some(report))?;
            self.next_poll = self.next_poll.map(|_| Instant::now() + POLL_TIME.max(4 * start.elapsed()));
            return Ok(());
        }
        while let Some((name, is_deep)) = doubts.pop_first() {
            if name.len() > MAX_NAME_BYTES {
                report(Seen::Unreadable(name))?;
            } else if files.scope(&name) == Scope::Shared {
                let Ok(stamp) = stamp_of(files, &name) else {
                    report(Seen::Unreadable(name))?;
                    continue;
                };
                report(Seen::At(name.clone(), stamp))?;
                if is_deep && is_directory(stamp) {
                    doubts.extract_if(beneath(&name), |_, _| true).for_each(drop);
                    report(Seen::Listing(name.clone()))?;
                    self.walk(files, name, Some(report))?;
                }
            }
        }
        Ok(())
    }

    /// Watches each directory from `top` down, and reports what they hold if there is anyone to report to.
    pub fn walk(&mut self, files: &dyn Files, top: Name, mut report: Option<Report<'_>>) -> io::Result<()> {
        let mut pending = vec![top];
        while let Some(directory) = pending.pop() {
            let opened = files.reach(&directory, OFlags::RDONLY | OFlags::DIRECTORY);
            if let Some(opened) = opened.as_ref().ok().filter(|_| !directory.is_empty()) {
                self.watch(files, &directory, opened);
            }
            let listing = match (opened.and_then(list), &mut report) {
                (Ok(listing), _) => listing,
                (Err(errno), Some(report)) if !is_gone(errno) => {
                    report(Seen::Unreadable(directory))?;
                    continue;
                }
                (Err(_), _) => continue,
            };
            for (own, kind) in listing.entries {
                let name = join(&directory, own.as_encoded_bytes());
                let is_shown = files.scope(&name) == Scope::Shared;
                let mut is_directory = kind.is_dir();
                if let Some(report) = report.as_mut().filter(|_| is_shown) {
                    // The path of a share, or of a file that is shown in another's place, may lead elsewhere.
                    let stamp = match directory.is_empty() || own == "config" {
                        true => files.reach(&name, OFlags::PATH).and_then(|file| Stamp::read(file, "")),
                        false => Stamp::read(&listing.directory, &own),
                    };
                    is_directory = stamp.is_ok_and(|stamp| stamp.kind().is_dir());
                    match stamp {
                        Ok(stamp) if name.len() <= MAX_NAME_BYTES => {
                            report(Seen::At(name.clone(), Some(stamp)))?
                        }
                        Err(errno) if is_gone(errno) => {}
                        _ => report(Seen::Unreadable(name.clone()))?,
                    }
                }
                if is_directory && is_shown && name.len() <= MAX_NAME_BYTES {
                    pending.push(name);
                } else if let Some(Ok(file)) = directory.is_empty().then(|| files.reach(&name, OFlags::PATH))
                {
                    self.watch(files, &name, &file);
                }
            }
        }
        Ok(())
    }

    fn watch(&mut self, files: &dyn Files, name: &Name, file: &OwnedFd) {
        match self.inotify.as_ref().map(|inotify| inotify::add_watch(inotify, files.path_of(file), EVENTS)) {
            Some(Ok(watch)) => drop(self.watched.insert(watch, name.clone())),
            _ => self.next_poll = self.next_poll.or(Some(Instant::now() + POLL_TIME)),
        }
    }
}
