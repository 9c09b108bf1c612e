//! The store of one shared directory, which outlasts its sandboxes.
//!
//! | Path | Holds |
//! |---|---|
//! | `version` | The format's number. Each running gate has a shared lock on it. |
//! | `held/` | The held changes, as the upper directory of an overlay |
//! | `marks/` | A file for each held path. It says whether the host has a stand-in there, to mount on. |
//! | `aside/` | The host's own protected paths, while a running sandbox has removed them |
//! | `pending/TIME-ID/` | The layer of a sandbox that has no gate, which it has locked |
//! | `failed/TIME-ID/` | Such a layer that could not be replayed. It stays until the user removes it. |
//! | `undo/` | The [journals](cofferdam_tree::journal) of its sandboxes |
//! | `runs/ID/` | One gate's work directories, and its views of git's files |

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cofferdam_workspace::git_config::{Config, is_inert};
use cofferdam_workspace::tree::{Tree, changed_at, link_target};
use rustix::fs::{FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use crate::files::{self, kind, kind_of};

pub const VERSION_FILE: &str = "version";
pub const HELD: &str = "held";
pub const PENDING: &str = "pending";
pub(crate) const FAILED: &str = "failed";
const MARKS: &str = "marks";
const VERSION: &[u8] = b"1\n";
const STAND_IN: &[u8] = b"stand-in\n";
const OPAQUE: &str = "user.overlay.opaque";

pub(crate) fn is_whiteout(stat: &Stat) -> bool {
    kind_of(stat).is_char_device() && stat.st_rdev == 0
}

pub(crate) fn is_opaque(layer: &Tree, path: &Path) -> bool {
    let (directory, mut value) = (layer.reach(path, OFlags::RDONLY | OFlags::DIRECTORY), [0]);
    directory.and_then(|directory| rustix::fs::fgetxattr(directory, OPAQUE, &mut value)).is_ok()
        && value == *b"y"
}

fn marked(store: &Tree) -> Vec<PathBuf> {
    let mut all = Vec::new();
    store.walk(MARKS.as_ref(), |above, name, stat| {
        all.extend(
            above.strip_prefix(MARKS).ok().filter(|_| kind_of(stat).is_file()).map(|above| above.join(name)),
        );
    });
    all.sort();
    all
}

/// As [`Store::roots`], with no lock.
pub fn roots_in(store: &Tree) -> Vec<PathBuf> {
    marked(store).into_iter().filter(|root| kind(store, &Path::new(HELD).join(root)).is_some()).collect()
}

/// Whether the store has nothing that is held, and nothing of the host's.
pub fn is_empty(store: &Tree) -> bool {
    let has_none = |name: &&str| files::names(store, name.as_ref()).unwrap_or_default().is_empty();
    marked(store).is_empty() && [cofferdam_tree::journal::DIRECTORY, PENDING, FAILED].iter().all(has_none)
}

pub struct Store {
    pub(crate) top: Tree,
    pub(crate) held: Tree,
    pub(crate) marks: Tree,
    pub(crate) aside: Tree,
    lock: File,
}

impl Store {
    /// Makes what is missing, and takes a shared lock.
    pub fn open(top: Tree) -> io::Result<Self> {
        let version = Path::new(VERSION_FILE);
        if kind(&top, version).is_none() {
            // Another may be making it too.
            let _ = files::write(&top, version, VERSION);
        }
        let lock = files::open(&top, version, OFlags::RDONLY)?;
        lock.lock_shared()?;
        if !VERSION.starts_with(&files::read(&top, version)?) {
            return Err(io::Error::other("their store has another version; use the Cofferdam that wrote it"));
        }
        let [held, marks, aside] = [HELD, MARKS, "aside"].map(|name| subtree(&top, name.as_ref()));
        Ok(Self { held: held?, marks: marks?, aside: aside?, top, lock })
    }

    /// Whether no gate but the caller's has it. If so, none can until this is dropped or [`Self::share`] is called.
    pub fn take_alone(&self) -> bool {
        self.lock.try_lock().is_ok()
    }

    pub(crate) fn share(&self) -> io::Result<()> {
        self.lock.lock_shared()
    }

    /// The paths at which something is held.
    pub fn roots(&self) -> Vec<PathBuf> {
        roots_in(&self.top)
    }

    pub(crate) fn mark(&self, root: &Path, has_stand_in: bool) -> io::Result<()> {
        files::make_parents(&self.marks, root, &self.marks)?;
        files::write(&self.marks, root, if has_stand_in { STAND_IN } else { b"" })
    }

    pub(crate) fn has_stand_in(&self, host: &Tree, root: &Path) -> bool {
        let is_empty = |stat: Stat| match kind_of(&stat) {
            FileType::Directory => files::names(host, root).is_ok_and(|names| names.is_empty()),
            kind => kind.is_file() && stat.st_size == 0,
        };
        files::read(&self.marks, root).is_ok_and(|mark| mark == STAND_IN)
            && host.stat(root).is_ok_and(is_empty)
    }

    /// What the host has of its own at a protected path.
    pub(crate) fn original(&self, host: &Tree, root: &Path) -> Option<Stat> {
        host.stat(root).ok().filter(|_| !self.has_stand_in(host, root))
    }

    /// Leaves the host with nothing at `root`. What it had of its own is kept, to be put back.
    pub(crate) fn withdraw(&self, host: &Tree, root: &Path) -> io::Result<()> {
        if self.original(host, root).is_some() {
            self.put_back(host, root)?;
            self.mark(root, false)?;
            files::make_parents(&self.aside, root, host)?;
            files::replace((host, root), (&self.aside, root))?;
            rustix::fs::syncfs(&self.lock)?;
        }
        files::remove(host, root)
    }

    /// Undoes [`Self::withdraw`], if the directory above is still there. What the host has made there since stays.
    pub(crate) fn put_back(&self, host: &Tree, root: &Path) -> io::Result<()> {
        if kind(&self.aside, root).is_none() || kind(host, files::above(root)).is_none() {
            return Ok(());
        }
        if self.has_stand_in(host, root) {
            files::remove(host, root)?;
        }
        self.mark(root, false)?;
        files::fill_in(&self.aside, host, root)?;
        rustix::fs::syncfs(host.reach(files::above(root), OFlags::RDONLY)?)?;
        files::remove(&self.aside, root)
    }

    pub(crate) fn white_out(&self, path: &Path) -> io::Result<()> {
        let (directory, name) = files::parent(&self.held, path)?;
        Ok(rustix::fs::mknodat(directory, name, FileType::CharacterDevice, Mode::empty(), 0)?)
    }

    pub(crate) fn is_opaque(&self, path: &Path) -> bool {
        is_opaque(&self.held, path)
    }

    pub(crate) fn make_opaque(&self, path: &Path) -> io::Result<()> {
        let directory = self.held.reach(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        Ok(rustix::fs::fsetxattr(directory, OPAQUE, b"y", rustix::fs::XattrFlags::empty())?)
    }

    /// Drops all that is known at and beneath `path`.
    pub(crate) fn forget(&self, path: &Path) -> io::Result<()> {
        [&self.held, &self.aside, &self.marks].into_iter().try_for_each(|tree| files::remove(tree, path))
    }

    /// Drops a held change. Call [`Self::take_alone`] first.
    pub fn discard(&self, path: &Path) -> io::Result<()> {
        files::remove(&self.held, path)
    }

    /// Leaves the host with only its own files, and the store with only what differs from those. Call [`Self::take_alone`]
    /// first.
    pub fn settle(&self, host: &Tree) -> io::Result<()> {
        for root in marked(&self.top) {
            if self.has_stand_in(host, &root) {
                files::remove(host, &root)?;
            }
            self.mark(&root, false)?;
            self.put_back(host, &root)?;
            self.release_samples(host, &root)?;
            self.catch_up(host, &root)?;
            self.prune(host, &root, false)?;
            if kind(&self.held, &root).is_none() && kind(&self.aside, &root).is_none() {
                for tree in [&self.marks, &self.held, &self.aside] {
                    files::remove(tree, &root)?;
                    let is_empty = |above: &&Path| {
                        above.parent().is_some()
                            && files::names(tree, above).is_ok_and(|names| names.is_empty())
                    };
                    root.ancestors()
                        .skip(1)
                        .take_while(is_empty)
                        .try_for_each(|above| files::remove(tree, above))?;
                }
            }
        }
        files::remove(&self.top, "runs".as_ref())
    }

    /// Gives a held git config what the host has set since, so that applying it takes none of that away.
    fn catch_up(&self, host: &Tree, root: &Path) -> io::Result<()> {
        let read = |tree: &Tree| {
            Some((Config::parse(&files::read(tree, root).ok()?)?, changed_at(&tree.stat(root).ok()?)))
        };
        let is_config = root.ends_with("config") && kind(host, &files::above(root).join("objects")).is_some();
        if is_config
            && let Some(((mut ours, held_at), (theirs, written_at))) = read(&self.held).zip(read(host))
            && written_at > held_at
        {
            let (held, hosts) = (ours.settings(), theirs.settings());
            ours.take_inert(&theirs, |key, value| {
                hosts.contains_key(key) && (is_inert(key, value) || !held.contains_key(key))
            });
            files::write(&self.held, root, &ours.to_bytes())?;
            files::open(&self.held, root, OFlags::WRONLY)?.set_modified(SystemTime::now())?;
        }
        Ok(())
    }

    /// Git runs no hook whose name ends in `.sample`, and `git init` makes a dozen.
    fn release_samples(&self, host: &Tree, root: &Path) -> io::Result<()> {
        let Ok(listing) = self.held.list(root) else { return Ok(()) };
        let is_sample = |(name, kind): &(std::ffi::OsString, FileType)| {
            kind.is_file() && name.as_encoded_bytes().ends_with(b".sample")
        };
        let is_new = kind(host, root).is_none() && kind(host, &files::above(root).join("objects")).is_some();
        if root.ends_with("hooks") && is_new && listing.entries.iter().all(is_sample) {
            files::replace((&self.held, root), (host, root))?;
        }
        Ok(())
    }

    fn prune(&self, host: &Tree, path: &Path, in_opaque: bool) -> io::Result<()> {
        let (Ok(ours), theirs) = (self.held.stat(path), host.stat(path).ok()) else { return Ok(()) };
        let is_same = match theirs {
            None => is_whiteout(&ours),
            Some(theirs) if kind_of(&ours) != kind_of(&theirs) => false,
            Some(_) if kind_of(&ours).is_dir() => {
                let is_opaque = in_opaque || self.is_opaque(path);
                for name in if is_opaque { files::names(host, path)? } else { Vec::new() } {
                    if kind(&self.held, &path.join(&name)).is_none() {
                        self.white_out(&path.join(name))?;
                    }
                }
                for name in files::names(&self.held, path)? {
                    self.prune(host, &path.join(name), is_opaque)?;
                }
                let _ = rustix::fs::fremovexattr(self.held.reach(path, OFlags::RDONLY)?, OPAQUE);
                files::names(&self.held, path)?.is_empty()
            }
            Some(_) if kind_of(&ours).is_symlink() => {
                let target = |tree: &Tree| tree.reach(path, OFlags::PATH).and_then(link_target);
                target(&self.held)? == target(host)?
            }
            // Git keeps only this bit of a mode.
            Some(theirs) => {
                (ours.st_size, ours.st_mode & 0o100) == (theirs.st_size, theirs.st_mode & 0o100)
                    && files::read(&self.held, path)
                        .ok()
                        .is_some_and(|content| files::read(host, path).ok() == Some(content))
            }
        };
        if is_same { files::remove(&self.held, path) } else { Ok(()) }
    }
}

/// Opens a directory, which is made if need be.
pub(crate) fn subtree(tree: &Tree, path: &Path) -> io::Result<Tree> {
    match files::make_directory(tree, path, 0o700) {
        Err(error) if Errno::from_io_error(&error) != Some(Errno::EXIST) => Err(error),
        _ => Ok(Tree::of(tree.top.join(path), tree.reach(path, OFlags::PATH | OFlags::DIRECTORY)?)),
    }
}
