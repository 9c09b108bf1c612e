//! Keeps a change to a protected path in the store, and mounts it where the sandbox expects it.
//!
//! A mount needs something to stand on. Where the host has nothing, it gets an empty *stand-in* for as long as the sandbox
//! runs. That of a file is a regular file, since a listing inside gives the stand-in's type, and git goes by that.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use cofferdam_jail::Access;
use cofferdam_jail::mounts::{attach, copy, flags, new_filesystem};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use crate::caller::{Process, path_of};
use crate::files::{self, kind, kind_of};
use crate::share::{GitFile, MAX_SHOWN, Share};
use crate::store::{is_whiteout, subtree};
use crate::zone::{Zone, is_among};

impl Share {
    /// The host takes a mount away when it replaces what that stands on.
    pub fn is_mounted(&self, root: &Path) -> bool {
        self.view.reach(root, OFlags::PATH).is_ok_and(|place| files::is_mount(&place))
    }

    pub fn mount(&self, tree: OwnedFd, root: &Path) -> io::Result<()> {
        attach(tree, self.view.reach(root, OFlags::PATH)?)
    }

    pub fn unmount(&mut self, root: &Path) -> io::Result<()> {
        self.shown.remove(root);
        self.vetted.remove(root);
        if self.is_mounted(root) {
            let place = self.view.reach(root, OFlags::PATH)?;
            rustix::mount::unmount(path_of(&place), UnmountFlags::DETACH)?;
        }
        Ok(())
    }

    /// Shows what earlier sandboxes left held, and hides git's credentials.
    pub fn show_all(&mut self) -> io::Result<()> {
        for root in self.store.roots() {
            let is_file = kind(&self.store.held, &root).is_none_or(|kind| kind.is_file());
            match self.zone(&root) {
                _ if kind(&self.host, files::above(&root)).is_none() => {}
                Zone::Git(git_file) if is_file => self.show_view(&root, git_file)?,
                Zone::Root | Zone::Git(_) => self.show(&root)?,
                _ => {}
            }
        }
        for config in self.plan.masked.clone() {
            self.show_view(config.as_ref(), GitFile::Config)?;
        }
        self.draw_veils()
    }

    /// Makes the sandbox's view of `root` follow the store.
    fn show(&mut self, root: &Path) -> io::Result<()> {
        let Ok(held) = self.store.held.stat(root) else { return Ok(()) };
        if is_whiteout(&held) {
            self.unmount(root)?;
            return self.store.withdraw(&self.host, root);
        }
        if self.is_mounted(root) {
            return Ok(());
        }
        let is_directory = kind_of(&held).is_dir();
        let fits = |kind: FileType| kind.is_dir() == is_directory;
        if kind(&self.store.aside, root).is_some_and(fits) {
            self.store.put_back(&self.host, root)?;
        }
        if !kind(&self.host, root).is_some_and(fits) {
            self.store.withdraw(&self.host, root)?;
            self.store.mark(root, true)?;
            match is_directory {
                true => files::make_directory(&self.host, root, 0o755)?,
                false => drop(files::create(&self.host, root, 0o644)?),
            }
        }
        let upper = self.store.held.reach(root, OFlags::PATH)?;
        let is_over_host =
            is_directory && self.store.original(&self.host, root).is_some() && !self.store.is_opaque(root);
        self.mount(
            if is_over_host { self.overlay(root, &upper)? } else { copy(upper, Access::Write)? },
            root,
        )?;
        self.shown.insert(root.into(), None);
        Ok(())
    }

    fn overlay(&self, root: &Path, upper: &OwnedFd) -> io::Result<OwnedFd> {
        let name = cofferdam_wire::random_hex(8).map_err(io::Error::other)?;
        let work = subtree(&self.scratch("work")?, name.as_ref())?.reach("".as_ref(), OFlags::PATH)?;
        let lower = self.host.reach(root, OFlags::PATH)?;
        let paths = [&lower, upper, &work].map(path_of);
        let options =
            [("lowerdir", &*paths[0]), ("upperdir", &paths[1]), ("workdir", &paths[2]), ("userxattr", "")];
        // The state directory may be on a filesystem that cannot take an overlay's changes.
        new_filesystem("overlay", &options, flags(Access::Write)).map_err(|_| Errno::ROFS.into())
    }

    /// Gives the store what the sandbox sees at `root`. Returns whether the sandbox has removed that.
    fn copy_up(&self, root: &Path) -> io::Result<bool> {
        let store = &self.store;
        if kind(&store.marks, root).is_none() {
            store.mark(root, false)?;
        }
        files::make_parents(&store.held, root, &self.host)?;
        match (store.held.stat(root), store.original(&self.host, root)) {
            (Ok(held), _) if is_whiteout(&held) => return files::remove(&store.held, root).map(|()| true),
            (Ok(_), _) | (_, None) => {}
            (_, Some(original)) if kind_of(&original).is_dir() => {
                files::make_directory(&store.held, root, original.st_mode)?
            }
            (_, Some(_)) => files::replace((&self.host, root), (&store.held, root))?,
        }
        Ok(false)
    }

    /// Has `change` work on the store's copy of a protected path, and then shows the result.
    pub fn change_root<T>(
        &mut self,
        root: &Path,
        process: &Process,
        change: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        process.act_as_self();
        // Its veil shows only a view of it.
        if is_among(&self.plan.masked, root) {
            return Err(Errno::PERM.into());
        }
        if !self.shown.contains_key(root) && self.shown.len() >= MAX_SHOWN {
            return Err(Errno::NOSPC.into());
        }
        let was_removed = self.copy_up(root)?;
        let changed = change(self);
        match kind(&self.store.held, root) {
            Some(FileType::Directory) if was_removed => self.store.make_opaque(root)?,
            Some(_) => {}
            None if self.store.original(&self.host, root).is_some()
                || kind(&self.store.aside, root).is_some() =>
            {
                // An undo drops the removal, and needs a journal to be found by.
                self.journal.begin();
                self.store.white_out(root)?
            }
            None => {
                self.unmount(root)?;
                self.store.withdraw(&self.host, root)?;
            }
        }
        self.show(root).and(changed)
    }

    /// Makes sure that `root`, if there is one, is the store's.
    pub fn hold(&mut self, root: &Path, process: &Process) -> io::Result<()> {
        if self.shown.contains_key(root) && self.is_mounted(root) {
            Ok(())
        } else {
            self.change_root(root, process, |_| Ok(()))
        }
    }
}
