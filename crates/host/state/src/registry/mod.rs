//! The folders of long-lived sandboxes, and of changes that await review. `docs/sandboxes.md` gives the layout.
//!
//! No daemon keeps this list. A folder is alive while a process holds its lock, which the kernel frees on any
//! death or reboot, and whoever finds it free clears what is stale.

mod claim;
mod record;
mod remove;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use cofferdam_policy::printable;
use cofferdam_wire::{Failure, Result, Step};
use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

pub use self::claim::Claim;
pub use self::record::{End, EndAction, Record};
pub use self::remove::{remove_tree, remove_unused};
use crate::directory::State;
use crate::state_directory;

// In a layer. The container and gVisor tiers have the first. A microVM has the second, and the third once it has
// ended in order.
pub const UPPER: &str = "upper";
/// As [`UPPER`], for a repository outside the workspace.
pub const REPOSITORY: &str = "repository";
pub const DISK: &str = "disk";
pub const CHANGES: &str = "changes";

const PARENT: &str = "sandboxes";
const CONTROL: &str = "control";
const TURN: &str = "turn";
const SPENT: &str = "spent";
const SPENT_FOR: Duration = Duration::from_hours(1);
/// Every launch reads each spent folder. So beyond this many, the older stay only for a client that is on its way.
const MAX_SPENT: usize = 32;
const SPENT_AT_LEAST: Duration = Duration::from_secs(10);

/// In the state directory. Its time is when a launch is next to sweep.
const NEXT_SWEEP: &str = "sandboxes.next-sweep";
const ALWAYS_SWEPT: u32 = 32;
const SWEEP_PAUSE_EACH: Duration = Duration::from_millis(20);
const LONGEST_SWEEP_PAUSE: Duration = Duration::from_mins(1);

pub fn check_name(text: &str) -> std::result::Result<String, &'static str> {
    let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if plain && text.len() <= 64 && text.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        Ok(text.into())
    } else {
        Err("a name is up to 64 letters, digits, `.`, `_` and `-`, and starts with a letter or digit")
    }
}

pub fn is_id(text: &str) -> bool {
    text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn not_found(shown: &str) -> Failure {
    Failure::new(format_args!("find the sandbox `{shown}`"), "there is none of that name or id")
        .of_kind(cofferdam_wire::ErrorKind::NotFound)
        .remedy(format!("see `cofferdam ls`, or if it has ended, `cofferdam log show {shown}`"))
}

/// How a command uses a sandbox. Those that end or replace it wait for all others, and hold all others off.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Shared,
    Alone,
}

#[derive(Default, PartialEq, Eq)]
enum Standing {
    Listed,
    /// It has nothing left to keep. For a while commands still find it, and so can say what became of it.
    Spent,
    #[default]
    Gone,
}

/// Held while a folder is made, tested for life or removed, and never for long.
struct Turn {
    parent: PathBuf,
    _lock: File,
}

impl Turn {
    fn take() -> Result<Self> {
        let parent = state_directory(PARENT)?;
        let lock = File::open(&parent)
            .and_then(|lock| lock.lock().map(|()| lock))
            .step("lock the list of sandboxes")?;
        Ok(Self { parent, _lock: lock })
    }

    fn name_link(&self, name: &str) -> PathBuf {
        self.parent.join(format!("@{name}"))
    }

    fn named(&self, name: &str) -> Option<Folder> {
        self.with_id(fs::read_link(self.name_link(name)).ok()?.to_str()?)
    }

    fn with_id(&self, id: &str) -> Option<Folder> {
        let path = self.parent.join(id);
        (is_id(id) && path.symlink_metadata().is_ok_and(|found| found.is_dir())).then_some(Folder { path })
    }

    /// Takes the folder off the list at once, so that a kill cannot leave half of one there.
    fn retire(&self, folder: &Folder) -> io::Result<PathBuf> {
        let link = folder.read().ok().and_then(|record| record.name).map(|name| self.name_link(&name));
        let _ = link
            .filter(|link| fs::read_link(link).is_ok_and(|id| id == Path::new(&folder.id())))
            .map(fs::remove_file);
        let gone = self.parent.join(format!(".{}", folder.id()));
        fs::rename(&folder.path, &gone).map(|()| gone)
    }

    /// Returns what is now to be removed, and what is left.
    fn tidy(&self, folder: &Folder) -> (Vec<PathBuf>, Standing) {
        if folder.lock().is_none() {
            return (Vec::new(), Standing::Listed);
        }
        let _ = fs::remove_file(folder.path.join(CONTROL));
        let layer = match folder.read() {
            Ok(record) => may_hold_changes(folder, &record).then(|| folder.layer(&record)).flatten(),
            // It may be a later release's, or be damaged beside work that is not.
            Err(_)
                if folder.has_record() || children(&folder.path).any(|path| starts_with(&path, "layer-")) =>
            {
                return (Vec::new(), Standing::Listed);
            }
            Err(_) => None,
        };
        let (drafts, snapshots): (Vec<_>, Vec<_>) =
            children(&folder.snapshots()).partition(|path| starts_with(path, "."));
        let standing = match layer.is_some() || !snapshots.is_empty() {
            true => Standing::Listed,
            false if folder.spent_for().is_some_and(|age| age < SPENT_FOR) => Standing::Spent,
            false => return (self.retire(folder).into_iter().collect(), Standing::Gone),
        };
        let layers = children(&folder.path).filter(|path| {
            starts_with(path, ".") || starts_with(path, "layer-") && Some(path) != layer.as_ref()
        });
        (layers.chain(drafts).collect(), standing)
    }
}

/// Whether changes may await review. It is quick, and errs towards yes.
pub fn may_hold_changes(folder: &Folder, record: &Record) -> bool {
    let is_empty = |path: &Path| fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none());
    record.review.is_some()
        && folder.layer(record).is_some_and(|layer| {
            let has_commits = layer.join(REPOSITORY).exists() && !is_empty(&layer.join(REPOSITORY));
            layer.exists() && !is_empty(&layer.join(UPPER)) || has_commits
        })
}

fn children(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn starts_with(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

/// The digests of the images that sandboxes, stopped ones too, and their snapshots were made with.
pub fn images_in_use() -> Option<Vec<String>> {
    let folders = children(&crate::state_path().ok()?.join(PARENT)).map(|path| Folder { path });
    Some(folders.filter_map(|folder| folder.read().ok()?.image).collect())
}

/// Clears what dead sandboxes have left, except snapshots and unapplied changes. Returns the folders that remain.
pub fn sweep(state: &State) -> Vec<Folder> {
    let Some(turn) = state.path.join(PARENT).exists().then(Turn::take).and_then(Result::ok) else {
        return Vec::new();
    };
    let (mut stale, mut folders, mut spent) = (Vec::new(), Vec::new(), Vec::new());
    for path in children(&turn.parent) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if let Some(folder) = turn.with_id(&name) {
            let (more, standing) = turn.tidy(&folder);
            stale.extend(more);
            match standing {
                Standing::Listed => folders.push(folder),
                Standing::Spent => spent.extend(folder.spent_for().map(|age| (age, folder))),
                Standing::Gone => {}
            }
        } else if name.starts_with('.') {
            stale.push(path);
        } else if name.strip_prefix('@').is_some_and(|name| turn.named(name).is_none()) {
            let _ = fs::remove_file(path);
        }
    }
    spent.sort_by_key(|(age, _)| *age);
    let surplus = spent.iter().skip(MAX_SPENT).filter(|(age, _)| *age >= SPENT_AT_LEAST);
    stale.extend(surplus.filter_map(|(_, folder)| turn.retire(folder).ok()));
    drop(turn);
    stale.iter().for_each(|path| remove_unused(path));
    folders
}

/// For a launch, which must not cost more for each sandbox that there is. Among many, it sweeps only now and then.
pub fn sweep_if_due(state: &State) {
    let (mark, now) = (state.path.join(NEXT_SWEEP), SystemTime::now());
    let due = mark.metadata().and_then(|mark| mark.modified()).ok();
    // A time that is further off than any pause is from before the clock was set.
    if due.and_then(|due| due.duration_since(now).ok()).is_some_and(|left| left <= LONGEST_SWEEP_PAUSE) {
        return;
    }
    let many = u32::try_from(sweep(state).len()).ok().filter(|count| *count > ALWAYS_SWEPT);
    if let Some(pause) = many.map(|count| (SWEEP_PAUSE_EACH * count).min(LONGEST_SWEEP_PAUSE)) {
        let _ = File::create(mark).and_then(|mark| mark.set_modified(now + pause));
    }
}

#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
}

impl Folder {
    /// By its name, its id, or the start of only one id.
    pub fn find(wanted: &str) -> Result<Self> {
        let (turn, shown) = (Turn::take()?, printable(wanted.as_bytes(), 80));
        let by_start = || {
            let mut found =
                children(&turn.parent).filter(|path| wanted.len() >= 4 && starts_with(path, wanted));
            turn.with_id(found.next().filter(|_| found.next().is_none())?.file_name()?.to_str()?)
        };
        let folder = check_name(wanted)
            .ok()
            .and_then(|_| turn.with_id(wanted).or_else(|| turn.named(wanted)).or_else(by_start));
        let (stale, standing) = folder.as_ref().map(|folder| turn.tidy(folder)).unwrap_or_default();
        drop(turn);
        stale.iter().for_each(|path| remove_unused(path));
        folder.filter(|_| standing != Standing::Gone).ok_or_else(|| not_found(&shown))
    }

    pub fn id(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into()
    }

    /// `None` while its sandbox lives.
    fn lock(&self) -> Option<File> {
        File::open(&self.path).ok().filter(|lock| lock.try_lock().is_ok())
    }

    pub fn is_alive(&self) -> Result<bool> {
        let _turn = Turn::take()?;
        Ok(self.path.exists() && self.lock().is_none())
    }

    fn turn_file(&self) -> io::Result<File> {
        File::options().write(true).create(true).truncate(false).mode(0o600).open(self.path.join(TURN))
    }

    /// Waits for other commands. By then the folder may be gone, and then there is no turn to hold.
    pub fn take_turn(&self, how: Use) -> Result<Option<File>> {
        let take =
            |file: File| if how == Use::Alone { file.lock() } else { file.lock_shared() }.map(|()| file);
        match self.turn_file().and_then(take) {
            Err(_) if !self.path.exists() => Ok(None),
            taken => {
                taken.map(Some).step("wait for the sandbox's other commands").map_err(crate::name_full_disk)
            }
        }
    }

    pub fn is_in_use(&self) -> bool {
        self.turn_file().is_ok_and(|file| file.try_lock().is_err())
    }

    /// The process that supervises it: by the record, or if that cannot be read, by who made the control socket.
    fn holder(&self) -> Option<Pid> {
        match self.read() {
            Ok(record) => Pid::from_raw(record.pid.cast_signed()),
            Err(_) => Some(socket_peercred(self.at_control(UnixStream::connect).ok()?).ok()?.pid),
        }
    }

    /// Kills the process that holds the folder, if any, and says whether there was one.
    pub fn kill_holder(&self) -> Result<bool> {
        // While the list is locked, the folder cannot pass to another process.
        let _turn = Turn::take()?;
        let holder = self.holder().and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        let is_held = self.path.exists() && self.lock().is_none();
        let _ = holder.filter(|_| is_held).map(|holder| pidfd_send_signal(holder, Signal::KILL));
        Ok(is_held)
    }

    /// Removes the folder of a sandbox that is not alive, with all that it holds.
    pub fn remove(&self) -> Result<()> {
        let (step, turn) = (format_args!("remove the sandbox {}", self.id()), Turn::take()?);
        if !self.path.exists() {
            return Ok(());
        }
        let _lock = self.lock().ok_or("it is still running").step(step)?;
        let gone = turn.retire(self).step(step)?;
        drop(turn);
        remove_tree(&gone).step(step)
    }

    /// For a layer that holds no change.
    pub fn spend(&self, layer: &Path) {
        self.linger();
        remove_unused(layer);
    }

    pub fn linger(&self) {
        let _ = File::create(self.path.join(SPENT));
    }

    fn spent_for(&self) -> Option<Duration> {
        let since = self.path.join(SPENT).metadata().and_then(|mark| mark.modified());
        since.ok().map(|time| time.elapsed().unwrap_or_default())
    }

    pub fn snapshots(&self) -> PathBuf {
        self.path.join("snapshots")
    }

    pub fn review(&self) -> PathBuf {
        self.path.join("review")
    }

    pub fn layer(&self, record: &Record) -> Option<PathBuf> {
        record.layer.as_ref().map(|name| self.path.join(name))
    }

    /// Calls `act` with a path to the control socket that is short enough to be a socket's.
    pub fn at_control<T>(&self, act: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
        let directory = File::open(&self.path)?;
        act(format!("/proc/self/fd/{}/{CONTROL}", directory.as_raw_fd()))
    }
}
