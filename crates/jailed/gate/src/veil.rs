//! Keeps a sandbox from the credentials in a git directory's `config`, whatever the host does to that file.
//!
//! A mount on the file would not do: git replaces the file, which takes such a mount away, and writes `config.lock` first.
//! So the sandbox has a directory of the gate's in place of the git directory, its *veil*, in which each entry is a mount of
//! the real one. A change of the host's shows there only once the gate has followed it.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use cofferdam_jail::Access;
use cofferdam_jail::mounts::{attach, copy, copy_following};
use cofferdam_workspace::names::is_same_name;
use cofferdam_workspace::tree::Tree;
use rustix::fs::{OFlags, Stat};
use rustix::mount::UnmountFlags;

use crate::caller::path_of;
use crate::files::{self, above, is_mount, kind, kind_of};
use crate::share::{Share, Veil};
use crate::store::subtree;

const CONFIG: &str = "config";
const LOCK: &str = "config.lock";
/// To how many entries a sandbox can bring a veiled directory. Git makes some thirty, and each change looks at all.
const MAX_ENTRIES: usize = 200;

fn is_same(one: &Stat, other: &Stat) -> bool {
    (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino)
}

impl Veil {
    fn owns(&self, lock: &Stat) -> bool {
        self.lock.iter().flat_map(rustix::fs::fstat).any(|own| is_same(&own, lock))
    }

    fn unmount(&self, name: &Path) -> io::Result<()> {
        while let Some(place) = self.seen.reach(name, OFlags::PATH).ok().filter(is_mount) {
            rustix::mount::unmount(path_of(&place), UnmountFlags::DETACH)?;
        }
        Ok(())
    }

    fn follow(&self, view: &Tree, name: &Path) -> io::Result<()> {
        let Ok(real) = view.reach(&self.path.join(name), OFlags::PATH) else {
            return self.unmount(name).and_then(|()| files::remove(&self.own, name));
        };
        let stat = rustix::fs::fstat(&real)?;
        let is_named = |wanted| is_same_name(name.as_os_str(), wanted);
        if self.seen.stat(name).is_ok_and(|seen| is_same(&seen, &stat))
            || is_named(CONFIG) && !is_mount(&real)
        {
            return Ok(());
        } else if is_named(LOCK) && !self.owns(&stat) {
            return files::write(&self.own, name, b"").and_then(|()| self.unmount(name));
        }
        if kind(&self.own, name).is_some_and(|kind| kind.is_dir() != kind_of(&stat).is_dir()) {
            self.unmount(name).and_then(|()| files::remove(&self.own, name))?;
        }
        if kind_of(&stat).is_dir() {
            files::make_directory(&self.own, name, stat.st_mode)?;
        } else {
            // Between the old mount and the new, a reader finds this copy.
            let mut stand_in = match kind(&self.own, name) {
                Some(_) => files::open(&self.own, name, OFlags::WRONLY | OFlags::TRUNC)?,
                None => files::create(&self.own, name, 0o644)?,
            };
            if kind_of(&stat).is_file() && stat.st_size < 256 << 20 {
                io::copy(&mut std::fs::File::open(path_of(&real))?, &mut stand_in)?;
            }
        }
        let tree = copy_following(real)?;
        self.unmount(name)?;
        attach(tree, self.seen.reach(name, OFlags::PATH)?)
    }

    /// An entry that cannot be followed stays as it was, and the next change tries again.
    fn follow_all(&self, view: &Tree) -> io::Result<()> {
        let names = files::names(view, &self.path)
            .unwrap_or_default()
            .into_iter()
            .chain(files::names(&self.own, "".as_ref())?);
        let names: BTreeSet<_> = names.collect();
        self.count.set(names.len());
        names.iter().map(|name| self.follow(view, name.as_ref())).fold(Ok(()), io::Result::and)
    }
}

impl Share {
    /// Call it before the sandbox starts, once each masked file has its view.
    pub fn draw_veils(&mut self) -> io::Result<()> {
        let paths: BTreeSet<PathBuf> =
            self.plan.masked.iter().map(|config| above(config.as_ref()).into()).collect();
        for (index, path) in paths.into_iter().enumerate() {
            let own = subtree(&self.scratch("veils")?, index.to_string().as_ref())?;
            let (real, watched) =
                (self.view.reach(&path, OFlags::PATH)?, self.view.reach(&path, OFlags::RDONLY)?);
            cofferdam_sys::lease::watch_names(watched.as_fd())?;
            rustix::fs::fchmod(
                own.reach("".as_ref(), OFlags::RDONLY)?,
                rustix::fs::Mode::from_raw_mode(rustix::fs::fstat(&real)?.st_mode | 0o700),
            )?;
            let seen = copy(own.reach("".as_ref(), OFlags::PATH)?, Access::Read)?;
            attach(&seen, &real)?;
            self.view.uncovered.push((path.clone(), real));
            let veil =
                Veil { seen: Tree::of(path.clone(), seen), path, own, watched, count: 0.into(), lock: None };
            veil.follow_all(&self.view)?;
            self.veils.push(veil);
        }
        Ok(())
    }

    pub fn follow_veiled(&mut self) {
        if self.veils.is_empty() {
            return;
        }
        self.vet_views();
        // The host takes a veil away when it removes the directory.
        let is_gone = |veil: &&Veil| rustix::fs::fstat(&veil.watched).is_ok_and(|stat| stat.st_nlink == 0);
        for path in self.veils.iter().filter(is_gone).map(|veil| veil.path.clone()).collect::<Vec<_>>() {
            let _ = self.lift_veil(&path);
        }
        for veil in &self.veils {
            let _ = veil.follow_all(&self.view);
        }
    }

    /// For a directory that is empty or gone, or once the sandbox is.
    pub fn lift_veil(&mut self, path: &Path) -> io::Result<()> {
        self.view.uncovered.retain(|(top, _)| top != path);
        for veil in self.veils.extract_if(.., |veil| veil.path == path) {
            files::names(&veil.own, "".as_ref())?.iter().try_for_each(|name| veil.unmount(name.as_ref()))?;
            rustix::mount::unmount(
                path_of(&veil.seen.reach("".as_ref(), OFlags::PATH)?),
                UnmountFlags::DETACH,
            )?;
        }
        Ok(())
    }

    /// The innermost first.
    pub fn veiled(&self) -> Vec<PathBuf> {
        self.veils.iter().rev().map(|veil| veil.path.clone()).collect()
    }

    pub fn is_veil(&self, path: &Path, file: &Stat) -> bool {
        self.veils
            .iter()
            .any(|veil| veil.path == path && veil.own.stat("".as_ref()).is_ok_and(|own| is_same(&own, file)))
    }

    fn veil_locked_by(&self, path: &Path) -> Option<usize> {
        self.veils.iter().position(|veil| {
            above(path) == veil.path && path.file_name().is_some_and(|name| is_same_name(name, LOCK))
        })
    }

    /// Whether `path` is a lock file that could be the host's, or become the host's at any moment.
    pub fn is_foreign_lock(&self, path: &Path) -> bool {
        self.veil_locked_by(path)
            .is_some_and(|index| !self.host.stat(path).is_ok_and(|lock| self.veils[index].owns(&lock)))
    }

    /// Whether `path` would be one entry too many in a veil.
    pub fn overfills_veil(&self, path: &Path) -> bool {
        self.veils.iter().any(|veil| {
            veil.count.get() >= MAX_ENTRIES && above(path) == veil.path && kind(&self.host, path).is_none()
        })
    }

    /// For a lock file that the sandbox has just made.
    pub fn own_lock(&mut self, path: &Path, file: &OwnedFd) {
        if let Some(index) = self.veil_locked_by(path) {
            self.veils[index].lock =
                rustix::fs::open(path_of(file), OFlags::PATH | OFlags::CLOEXEC, rustix::fs::Mode::empty())
                    .ok();
        }
    }
}
