//! One shared directory, as the gate has it.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use cofferdam_jail::{Gated, GatedMounts};
use cofferdam_tree::journal;
use cofferdam_workspace::tree::{Time, Tree};
use rustix::fs::Stat;

use crate::briefing::Owner;
use crate::files;
use crate::store::{Store, subtree};

/// Of the paths that a gate mounts over in one share. Each costs the kernel memory that no limit of the sandbox's counts.
pub(crate) const MAX_SHOWN: usize = 2000;

/// A directory of the gate's that the sandbox has in place of a git directory.
pub(crate) struct Veil {
    /// The git directory.
    pub path: PathBuf,
    /// The veil's own entries, writable, and the veil as the sandbox sees it.
    pub own: Tree,
    pub seen: Tree,
    pub watched: OwnedFd,
    /// How many entries it has.
    pub count: std::cell::Cell<usize>,
    /// The lock file that the sandbox has made. While it is open, no other file can have its inode.
    pub lock: Option<OwnedFd>,
}

/// A file of git's whose content decides whether the host may have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GitFile {
    Config,
    /// A `.git` file, which names a git directory.
    Pointer,
    /// `commondir`.
    Common,
    RebasePlan,
    /// The name of a merge strategy, which git makes into that of a program.
    Strategy,
}

pub(crate) struct Share {
    /// Where it is in the jail.
    pub path: PathBuf,
    pub plan: Gated,
    /// The host's files, writable.
    pub host: Tree,
    /// What the sandbox sees.
    pub view: Tree,
    pub store: Store,
    /// This gate's directory in the store, by its path there.
    run: PathBuf,
    /// The paths that this gate has mounted over.
    pub shown: BTreeMap<PathBuf, Option<GitFile>>,
    /// What each view held when it was last vetted.
    pub vetted: BTreeMap<PathBuf, Vec<u8>>,
    /// Files that have several names only because this sandbox gave them those.
    pub linked_here: HashSet<(u64, u64)>,
    /// Files that a copy has replaced. A descriptor of one still stands for its path.
    pub unshared: HashSet<(u64, u64)>,
    /// The sockets that this sandbox has bound. An inode's number can come again, so each has its time too.
    pub bound: HashSet<(u64, u64, Time)>,
    pub veils: Vec<Veil>,
    pub closings: crate::closings::Closings,
    pub journal: journal::Writer,
    pub racy: crate::racy::RacyFiles,
    /// It has the rest of the protected paths.
    owner: Option<Rc<Owner>>,
}

impl Share {
    pub fn open(
        GatedMounts { path, plan, store, writable, view }: GatedMounts,
        owner: Option<Rc<Owner>>,
    ) -> io::Result<Self> {
        let (host, view) = (Tree::of(plan.source.clone(), writable), Tree::of(path.clone(), view));
        let store = Store::open(Tree::of(plan.store.clone(), store))?;
        // A gate that was killed leaves its stand-ins.
        if store.take_alone() {
            store.settle(&host)?;
        }
        store.share()?;
        let run = Path::new("runs").join(cofferdam_wire::random_hex(8).map_err(io::Error::other)?);
        let ((id, name), top) = (plan.sandbox.clone(), plan.source.clone().into());
        let journals = subtree(&store.top, journal::DIRECTORY.as_ref())?;
        let owner = owner.filter(|_| plan.awaits_survey);
        let mut share = Self {
            journal: journal::Writer::new(journals, journal::Header { id, name, top, is_undo: false }),
            bound: HashSet::new(),
            veils: Vec::new(),
            closings: Default::default(),
            racy: Default::default(),
            owner: None,
            path,
            plan,
            host,
            view,
            store,
            run,
            shown: BTreeMap::new(),
            vetted: BTreeMap::new(),
            linked_here: HashSet::new(),
            unshared: HashSet::new(),
        };
        // The owner can speak only once the gate is ready.
        share.show_all()?;
        Ok(Self { owner, ..share })
    }

    /// Whether `test` holds of the paths that are protected for another reason than their names. If the owner has gone, all are.
    pub fn protects(&self, test: impl Fn(&[OsString]) -> bool) -> bool {
        test(&self.plan.protected)
            || self.owner.as_ref().is_some_and(|owner| owner.surveyed(&self.plan.source).is_none_or(test))
    }

    pub fn has_bound(&self, socket: &Stat) -> bool {
        self.bound.contains(&(socket.st_dev, socket.st_ino, (socket.st_mtime, socket.st_mtime_nsec)))
    }

    /// A directory of this gate's own in the store.
    pub fn scratch(&self, name: &str) -> io::Result<Tree> {
        let path = self.run.join(name);
        for above in [files::above(&self.run), &self.run] {
            subtree(&self.store.top, above)?;
        }
        subtree(&self.store.top, &path)
    }

    /// Whether this file is the one at `path`, for the sandbox or beneath what is mounted there.
    pub fn has(&self, path: &Path, file: &Stat) -> bool {
        self.is_veil(path, file)
            || [&self.view, &self.host].iter().any(|tree| {
                tree.stat(path).is_ok_and(|stat| (stat.st_dev, stat.st_ino) == (file.st_dev, file.st_ino))
            })
    }

    pub fn has_views(&self) -> bool {
        self.shown.values().any(Option::is_some)
    }

    /// Call it once the sandbox is gone. An undo finds all its journals by any one, so each share gets one if any has.
    pub fn close_all(mut shares: Vec<Self>) -> io::Result<()> {
        let close = |share: &mut Self| {
            share.close().map_err(|error| io::Error::other(format!("{:?}: {error}", share.plan.source)))
        };
        let mut closed = shares.iter_mut().map(close).fold(Ok(()), io::Result::and);
        let has_changes =
            shares.iter_mut().map(|share| share.journal.settle(&share.host)).filter(|has| *has).count() > 0;
        for mut share in shares {
            if has_changes && share.plan.access == cofferdam_jail::Access::Write {
                share.journal.begin();
            }
            closed = closed.and(share.journal.finish());
        }
        closed
    }

    fn close(&mut self) -> io::Result<()> {
        self.racy.date(&self.host, &mut self.journal);
        self.vet_views();
        self.veiled().iter().try_for_each(|path| self.lift_veil(path))?;
        let roots: Vec<_> = std::mem::take(&mut self.shown).into_keys().rev().collect();
        let mut settle = || {
            roots.iter().try_for_each(|root| self.unmount(root))?;
            files::remove(&self.store.top, &self.run)?;
            if self.store.take_alone() { self.store.settle(&self.host) } else { Ok(()) }
        };
        let settled = settle();
        self.note_released(&roots);
        settled
    }
}
