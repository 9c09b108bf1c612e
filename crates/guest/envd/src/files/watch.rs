//! Watching a directory, or a tree, with inotify.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::{MaybeUninit, take};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustix::fs::inotify;
use rustix::fs::inotify::{CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use serde_json::{Value, json};
use tokio::io::unix::AsyncFd;

use super::entry::Describer;
use crate::accounts::Account;
use crate::error::{Code, Context, Result};
use crate::{blocking, lock, register};

const MOST_EVENTS: usize = 16384;
const CREATE: &str = "EVENT_TYPE_CREATE";
const WRITE: &str = "EVENT_TYPE_WRITE";
const KINDS: [(ReadFlags, &str); 6] = [
    (ReadFlags::CREATE, CREATE),
    (ReadFlags::MOVED_TO, CREATE),
    (ReadFlags::MODIFY, WRITE),
    (ReadFlags::DELETE, "EVENT_TYPE_REMOVE"),
    (ReadFlags::MOVED_FROM, "EVENT_TYPE_RENAME"),
    (ReadFlags::ATTRIB, "EVENT_TYPE_CHMOD"),
];

pub(super) struct Watcher {
    inotify: AsyncFd<OwnedFd>,
    account: Account,
    root: PathBuf,
    recursive: bool,
    include_entry: bool,
    state: Mutex<State>,
}

/// Paths are relative to the root.
#[derive(Default)]
struct State {
    directories: HashMap<i32, PathBuf>,
    events: Vec<(PathBuf, &'static str)>,
    lost: bool,
}

impl State {
    fn record(&mut self, name: PathBuf, kind: &'static str) {
        if self.events.len() < MOST_EVENTS {
            self.events.push((name, kind));
        } else {
            self.lost = true;
        }
    }
}

impl Watcher {
    pub fn new(account: Account, root: PathBuf, recursive: bool, include_entry: bool) -> Result<Arc<Self>> {
        let inotify =
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).cannot("start a watcher")?;
        let inotify = register(inotify).cannot("start a watcher")?;
        let watcher = Self { inotify, account, root, recursive, include_entry, state: Mutex::default() };
        let added = watcher.add(&mut lock(&watcher.state), Path::new(""), false);
        added.cannot(format_args!("watch '{}'", watcher.root.display()))?;
        Ok(Arc::new(watcher))
    }

    /// Waits for the kernel to have events, and queues them.
    pub async fn advance(self: &Arc<Self>) -> Result<()> {
        self.inotify.readable().await.cannot("wait for events")?.clear_ready();
        let this = self.clone();
        blocking(move || this.account.with_rights(|| this.gather())).await
    }

    /// The events so far. A loss is reported once, after the events that were kept.
    pub async fn take(self: &Arc<Self>) -> Result<Vec<Value>> {
        let this = self.clone();
        blocking(move || {
            this.account.with_rights(|| {
                this.gather()?;
                let mut state = lock(&this.state);
                if state.events.is_empty() && take(&mut state.lost) {
                    return Err(
                        Code::Exhausted.because("the watcher lost events: too many changes or directories")
                    );
                }
                let describer = this.include_entry.then(Describer::new);
                let describe = |(name, kind): (PathBuf, &str)| {
                    let mut event = json!({"name": name.to_string_lossy(), "type": kind});
                    if let Some(describer) = describer.as_ref().filter(|_| !kind.starts_with("EVENT_TYPE_RE"))
                        && let Ok(entry) = describer.describe(&this.root.join(name))
                    {
                        event["entry"] = entry;
                    }
                    event
                };
                Ok(take(&mut state.events).into_iter().map(describe).collect())
            })
        })
        .await
    }

    /// Watches `top`, and in a tree what is below it. What a new directory already holds is new too.
    fn add(&self, state: &mut State, top: &Path, is_new: bool) -> rustix::io::Result<()> {
        let mask = KINDS.iter().fold(0, |mask, (flag, _)| mask | flag.bits());
        let flags = WatchFlags::from_bits_retain(mask) | WatchFlags::ONLYDIR;
        let mut pending = vec![top.to_owned()];
        while let Some(directory) = pending.pop() {
            let path = self.root.join(&directory);
            match inotify::add_watch(&self.inotify, &path, flags) {
                Ok(id) => drop(state.directories.insert(id, directory.clone())),
                Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) if directory != Path::new("") => continue,
                Err(error) => return Err(error),
            }
            for child in
                self.recursive.then(|| path.read_dir().ok()).flatten().into_iter().flatten().flatten()
            {
                let name = directory.join(child.file_name());
                if is_new {
                    state.record(name.clone(), CREATE);
                }
                match child.metadata() {
                    Ok(metadata) if metadata.is_dir() => pending.push(name),
                    Ok(metadata) if is_new && metadata.is_file() && metadata.len() > 0 => {
                        state.record(name, WRITE)
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn forget(&self, state: &mut State, top: &Path) {
        for (id, _) in state.directories.extract_if(|_, directory| directory.starts_with(top)) {
            let _ = inotify::remove_watch(&self.inotify, id);
        }
    }

    fn gather(&self) -> Result<()> {
        let state = &mut *lock(&self.state);
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        loop {
            let event = match reader.next() {
                Err(Errno::AGAIN) => return Ok(()),
                event => event.cannot("read events")?,
            };
            let flags = event.events();
            state.lost |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            if flags.contains(ReadFlags::IGNORED) {
                state.directories.remove(&event.wd());
            }
            let kind = KINDS.iter().find(|(flag, _)| flags.contains(*flag));
            let (Some(directory), Some(name), Some(&(_, kind))) =
                (state.directories.get(&event.wd()), event.file_name(), kind)
            else {
                continue;
            };
            if name.to_bytes().starts_with(super::stage::PREFIX.as_bytes()) {
                continue;
            }
            let name = directory.join(OsStr::from_bytes(name.to_bytes()));
            state.record(name.clone(), kind);
            if self.recursive && flags.contains(ReadFlags::ISDIR) {
                if kind == CREATE {
                    state.lost |= self.add(state, &name, flags.contains(ReadFlags::CREATE)).is_err();
                } else if flags.contains(ReadFlags::MOVED_FROM) {
                    self.forget(state, &name);
                }
            }
        }
    }
}
