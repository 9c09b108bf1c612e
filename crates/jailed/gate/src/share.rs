//! One shared directory, as the gate has it.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use cofferdam_jail::{Gated, GatedMounts};
use cofferdam_workspace::tree::Tree;
use rustix::fs::Stat;

use crate::files;
use crate::store::{Store, subtree};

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
}

impl Share {
    pub fn open(GatedMounts { path, plan, store, writable, view }: GatedMounts) -> io::Result<Self> {
        let (host, view) = (Tree::of(plan.source.clone(), writable), Tree::of(path.clone(), view));
        let store = Store::open(Tree::of(plan.store.clone(), store))?;
        // A gate that was killed leaves its stand-ins.
        if store.take_alone() {
            store.settle(&host)?;
        }
        store.share()?;
        let run = Path::new("runs").join(cofferdam_wire::random_hex(8).map_err(io::Error::other)?);
        let mut share = Self {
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
        share.show_all()?;
        Ok(share)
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
        [&self.view, &self.host].iter().any(|tree| {
            tree.stat(path).is_ok_and(|stat| (stat.st_dev, stat.st_ino) == (file.st_dev, file.st_ino))
        })
    }

    pub fn has_views(&self) -> bool {
        self.shown.values().any(Option::is_some)
    }

    /// Call it once the sandbox is gone.
    pub fn close(mut self) -> io::Result<()> {
        self.vet_views();
        for root in std::mem::take(&mut self.shown).into_keys().rev() {
            self.unmount(&root)?;
        }
        files::remove(&self.store.top, &self.run)?;
        if self.store.take_alone() { self.store.settle(&self.host) } else { Ok(()) }
    }
}
