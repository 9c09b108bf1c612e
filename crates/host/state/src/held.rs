//! The changes to protected paths that the gate holds for a shared directory. They belong to that directory, and not to
//! the sandbox that made them.

use std::collections::BTreeMap;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fs, io};

use cofferdam_gate::store::{self, HELD, PENDING, Store};
use cofferdam_tree::job::{Changes, Origin, Shown, Subject};
use cofferdam_tree::{Applied, Request, Scope, journal};
use cofferdam_wire::{Failure, Result, Step};
use cofferdam_workspace::tree::{Time, Tree, changed_at};
use rustix::fs::FileType;

use crate::directory::State;
use crate::text::quoted;

pub(crate) const PARENT: &str = "workspaces";
/// How long a store that holds nothing is kept after it was last used.
const IDLE_TIME: Duration = Duration::from_hours(24);

pub struct Held {
    /// The shared directory.
    pub top: PathBuf,
    pub store: PathBuf,
}

/// It follows a directory that is renamed, and not a new one at the same path.
fn key(top: &Path) -> io::Result<String> {
    let found = top.metadata()?;
    let born = found
        .created()
        .ok()
        .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
        .filter(|born| !born.is_zero());
    let identity = born.map_or_else(
        || top.as_os_str().as_encoded_bytes().into(),
        |born| format!("{} {}", found.ino(), born.as_nanos()).into_bytes(),
    );
    Ok(crate::digest(&identity, 16))
}

/// Once a day, removes old journals, and the stores that have nothing left.
pub fn sweep(state: &State) {
    let (parent, swept) = (state.path.join(PARENT), state.path.join(PARENT).join("last.swept"));
    let since = swept.metadata().and_then(|mark| mark.modified()).ok().and_then(|time| time.elapsed().ok());
    if since.is_some_and(|since| since < IDLE_TIME) || fs::write(swept, "\n").is_err() {
        return;
    }
    for path in fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path()) {
        Tree::open(&path.join(journal::DIRECTORY)).iter().for_each(journal::prune);
        let age =
            path.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
        let is_idle = path.extension().is_none() && age.is_some_and(|age| age > IDLE_TIME);
        let empty = is_idle.then(|| Tree::open(&path).ok()).flatten().filter(store::is_empty);
        if let Some(_alone) = empty.and_then(|tree| Store::open(tree).ok()).filter(Store::take_alone) {
            let _ = (fs::remove_dir_all(path.with_extension("review")), fs::remove_dir_all(path));
        }
    }
}

impl Held {
    pub(crate) fn at(state: &State, top: &Path) -> Result<Self> {
        let key = key(top).step(format_args!("look at {}", quoted(top)))?;
        Ok(Self { top: top.into(), store: state.path.join(PARENT).join(key) })
    }

    /// Makes the store if need be.
    pub fn prepare(state: &State, top: &Path) -> Result<Self> {
        Self::at(state, top)?.make(state)
    }

    /// A store in which nothing is ever held, for a gate that only masks credentials.
    pub fn prepare_read_only(state: &State, top: &Path) -> Result<Self> {
        Self { top: top.into(), store: state.path.join(PARENT).join("read-only") }.make(state)
    }

    fn make(self, state: &State) -> Result<Self> {
        if fs::File::open(&self.store).and_then(|store| store.set_modified(SystemTime::now())).is_err() {
            state.directory(PARENT)?;
            fs::DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&self.store)
                .step("make a place for held changes")?;
        }
        Ok(self)
    }

    /// Makes a layer for a sandbox that has no gate. Returns its path in the store, and a lock that keeps it from being replayed.
    pub fn add_pending(&self, id: &str) -> Result<(String, fs::File)> {
        // A file's time comes from this clock.
        let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
        let layer = format!("{PENDING}/{:011}{:09}-{id}", now.tv_sec, now.tv_nsec + 1);
        let make = || {
            // It has its name only once it is locked.
            let unnamed = self.store.join(format!("new-{id}"));
            [HELD, PENDING].iter().try_for_each(|name| fs::create_dir_all(self.store.join(name)))?;
            fs::create_dir_all(unnamed.join("upper"))?;
            fs::set_permissions(unnamed.join("upper"), self.top.metadata()?.permissions())?;
            let lock = fs::File::open(&unnamed)?;
            lock.lock().and_then(|()| fs::rename(unnamed, self.store.join(&layer))).map(|()| lock)
        };
        make().step(format_args!("make a layer for {}", quoted(&self.top))).map(|lock| (layer, lock))
    }

    /// Whether a layer waits that no sandbox is using.
    pub fn has_pending(&self) -> bool {
        let mut layers = fs::read_dir(self.store.join(PENDING)).into_iter().flatten().flatten();
        layers.any(|layer| fs::File::open(layer.path()).is_ok_and(|layer| layer.try_lock().is_ok()))
    }

    /// Of `directory`, or of the nearest one above it for which anything is held.
    pub fn find(directory: &Path) -> Result<Option<Self>> {
        let state = State::locate()?;
        Ok(directory.ancestors().flat_map(|top| Self::at(&state, top)).find(|held| !held.roots().is_empty()))
    }

    /// The held paths, relative to the top, and when a file in each last changed.
    pub fn roots(&self) -> BTreeMap<PathBuf, Time> {
        let Ok(tree) = Tree::open(&self.store) else { return BTreeMap::new() };
        let newest = |root: PathBuf| {
            let (path, mut newest) = (Path::new(HELD).join(&root), (0, 0));
            let mut note = |stat: &rustix::fs::Stat| {
                if !FileType::from_raw_mode(stat.st_mode).is_dir() {
                    newest = newest.max(changed_at(stat));
                }
            };
            tree.stat(&path).iter().for_each(&mut note);
            tree.walk(&path, |_, _, stat| note(stat));
            (root, newest)
        };
        store::roots_in(&tree).into_iter().map(newest).collect()
    }

    /// Runs `act` on the store and then tidies it, unless a running sandbox has it.
    fn alone(&self, act: impl FnOnce(&Store) -> io::Result<()>) -> io::Result<bool> {
        let store = Store::open(Tree::open(&self.store)?)?;
        if !store.take_alone() {
            return Ok(false);
        }
        act(&store).and_then(|()| store.settle(&Tree::open(&self.top)?)).map(|()| true)
    }

    fn review<T>(&self, step: &str, act: impl FnOnce(Changes) -> io::Result<T>) -> Result<T> {
        // Everything here is protected, and only what is named is applied.
        let scope = Scope {
            top: self.top.clone(),
            since: SystemTime::now(),
            protect: Vec::new(),
            release: vec![self.top.clone()],
            fixed: Vec::new(),
            max_bytes: 1 << 40,
        };
        let (directory, origin) = (self.store.with_extension("review"), Origin::Layer(self.store.join(HELD)));
        let subject = Subject::Review { directory, scope, layer: None, origin, is_live: true };
        let acted = self.alone(|_| Ok(())).and_then(|_| act(Changes { subject, stream: None }));
        acted.map_err(|error| cofferdam_policy::printable(error.to_string().as_bytes(), 500)).step(step)
    }

    /// With no paths, of all that is held.
    pub fn diff(&self, mut request: Request) -> Result<Shown> {
        if request.paths.is_empty() {
            request.paths = self.roots().into_keys().collect();
        }
        self.review("show the held changes", |changes| {
            changes.diff(Request { shows_ignored: true, ..request }, true)
        })
    }

    /// A file that the host has changed since the sandbox last did.
    pub fn find_conflict(&self, paths: &[PathBuf]) -> Option<PathBuf> {
        let (held, host) = Tree::open(&self.store.join(HELD)).ok().zip(Tree::open(&self.top).ok())?;
        let mut conflict = None;
        let mut compare = |path: PathBuf, ours: &rustix::fs::Stat| {
            let is_later = |theirs: rustix::fs::Stat| {
                FileType::from_raw_mode(theirs.st_mode).is_file()
                    && (theirs.st_mtime, theirs.st_mtime_nsec) > changed_at(ours)
            };
            if host.stat(&path).is_ok_and(is_later) {
                conflict.get_or_insert(path);
            }
        };
        for path in paths {
            held.stat(path).iter().for_each(|stat| compare(path.clone(), stat));
            held.walk(path, |above, name, stat| compare(above.join(name), stat));
        }
        conflict
    }

    pub fn apply(&self, paths: &[PathBuf], overwrite: bool) -> Result<Applied> {
        let step = "apply the held changes";
        self.alone(|_| Ok(())).step(step)?;
        if let Some(path) = self.find_conflict(paths).filter(|_| !overwrite) {
            return Err(Failure::new(step, format_args!("the host has changed {} since", quoted(&path)))
                .remedy("compare them with `cofferdam diff`, and pass --overwrite to replace the host's"));
        }
        let applied = self.review(step, |changes| changes.apply(paths, overwrite))?;
        let tidy = |store: &Store| {
            applied
                .applied
                .iter()
                .filter(|path| !self.top.join(path).is_dir() && applied.unreviewed == 0)
                .try_for_each(|path| store.discard(path))
        };
        if self.alone(tidy).step(step)? && self.roots().is_empty() {
            let _ = fs::remove_dir_all(self.store.with_extension("review"));
        }
        Ok(applied)
    }

    /// Drops the removals that were held from `since` on, at and beneath `paths`. Nothing is lost by that.
    pub(crate) fn cancel_removals(&self, since: Time, paths: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
        let (held, mut removals) = (Tree::open(&self.store.join(HELD))?, Vec::new());
        held.walk("".as_ref(), |above, name, stat| {
            let (path, is_whiteout) =
                (above.join(name), FileType::from_raw_mode(stat.st_mode).is_char_device());
            let is_chosen = paths.is_empty()
                || paths.iter().any(|chosen| chosen == Path::new(".") || path.starts_with(chosen));
            removals.extend((is_whiteout && is_chosen && changed_at(stat) >= since).then_some(path));
        });
        let is_done = self.alone(|store| removals.iter().try_for_each(|path| store.discard(path)))?;
        Ok(if is_done { removals } else { Vec::new() })
    }

    pub fn discard(&self, paths: &[PathBuf]) -> Result<()> {
        let (step, roots) = ("discard the held changes", self.roots());
        let is_held = |path: &&PathBuf| self.store.join(HELD).join(path).symlink_metadata().is_ok();
        if let Some(path) = paths.iter().find(|path| !is_held(path)) {
            return Err(Failure::new(step, format_args!("nothing is held at {}", quoted(path)))
                .remedy("see `cofferdam diff --stat`"));
        }
        let chosen = roots
            .keys()
            .filter(|root| paths.iter().any(|path| path == Path::new(".") || root.starts_with(path)));
        let within = paths.iter().filter(|path| roots.keys().any(|root| path.starts_with(root)));
        if !self.alone(|store| chosen.chain(within).try_for_each(|path| store.discard(path))).step(step)? {
            return Err(Failure::new(step, "a running sandbox is using them")
                .remedy("stop it first; `cofferdam ls` shows it"));
        }
        let _ = fs::remove_dir_all(self.store.with_extension("review"));
        Ok(())
    }
}
