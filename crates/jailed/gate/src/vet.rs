//! The files of git's that can name a command, and that ordinary work writes too.
//!
//! The host gets what is inert of each. Where the sandbox has written more, or must see less, it has a *view* of its own
//! mounted there, and the store holds the whole file.

use std::io;
use std::path::{Component, Path};

use cofferdam_jail::Access;
use cofferdam_jail::mounts::copy;
use cofferdam_workspace::git_config::{Config, Key, is_inert};
use cofferdam_workspace::names::is_dot_git;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use crate::caller::Process;
use crate::files::{self, above, kind};
use crate::share::{GitFile, Share};
use crate::zone::{Zone, other_half};

pub(crate) const VIEWS: &str = "views";

/// The rest of a path, after the `..`s that it starts with, if it has no other.
fn after_parents(path: &Path) -> Option<(usize, std::path::PathBuf)> {
    let depth = path.components().take_while(|part| *part == Component::ParentDir).count();
    let rest = path.components().skip(depth);
    rest.clone().all(|part| matches!(part, Component::Normal(_))).then(|| (depth, rest.collect()))
}

fn one_line(content: &[u8]) -> Option<&Path> {
    let text = str::from_utf8(content).ok()?;
    Some(text.strip_suffix('\n').unwrap_or(text))
        .filter(|line| !line.contains(char::is_control))
        .map(Path::new)
}

impl Share {
    /// A submodule's repository names its own directory in the share. Any other `core.worktree` would let a checkout
    /// write outside.
    fn is_inert_in(&self, config: &Path, key: &Key, value: &[u8]) -> bool {
        let worktree = || {
            let (depth, rest) = after_parents(one_line(value)?)?;
            let place = above(config).ancestors().nth(depth)?.join(rest);
            let is_module = self.is_in_dot_git(above(config)) && !self.is_in_dot_git(&place.join("any"));
            Some(
                is_module
                    && kind(&self.host, &place) == Some(FileType::Directory)
                    && self.zone(&place) == Zone::Ordinary,
            )
        };
        is_inert(key, value)
            || key.family() == "core.worktree" && key.subsection.is_none() && worktree() == Some(true)
    }

    /// Whether a `.git` file leads into a `.git` directory by a way that the sandbox cannot turn elsewhere.
    fn is_inert_pointer(&self, content: &[u8]) -> Option<bool> {
        let target = one_line(content.strip_prefix(b"gitdir: ")?)?;
        let rest = if target.is_absolute() {
            let top = &self.plan.source;
            let (depth, rest) = after_parents(
                target.strip_prefix(if top.ends_with(".git") { above(top) } else { top }).ok()?,
            )?;
            (depth == 0).then_some(rest)?
        } else {
            after_parents(target)?.1
        };
        Some(rest.iter().next().is_some_and(is_dot_git))
    }

    fn masked(&self, content: &[u8], is_reversed: bool) -> Vec<u8> {
        let Some(mut config) = Config::parse(content).filter(|_| !self.plan.masks.is_empty()) else {
            return content.into();
        };
        config.replace(self.plan.masks.iter().map(|(key, real, shown)| match is_reversed {
            true => (key.as_str(), shown.as_slice(), real.as_slice()),
            false => (key.as_str(), real.as_slice(), shown.as_slice()),
        }));
        config.to_bytes()
    }

    /// What the host has, or had until the sandbox removed it.
    fn hosts(&self, path: &Path) -> Option<Vec<u8>> {
        files::read(&self.store.aside, path).or_else(|_| files::read(&self.host, path)).ok()
    }

    /// What the host is to have if the sandbox has `content`, and whether that is all of it.
    fn divide(&self, path: &Path, git_file: GitFile, content: &[u8]) -> (Vec<u8>, bool) {
        let before = self.hosts(path).unwrap_or_default();
        let is_inert = match git_file {
            GitFile::Config => {
                let Some((mut host, own)) = Config::parse(&before).zip(Config::parse(content)) else {
                    let is_same = before == content;
                    return (before, is_same);
                };
                host.take_inert(&own, |key, value| self.is_inert_in(path, key, value));
                return (host.to_bytes(), host.settings() == own.settings());
            }
            GitFile::Pointer => self.is_inert_pointer(content) == Some(true),
            GitFile::Common => {
                one_line(content) == Some(Path::new("../..")) && above(above(path)).ends_with("worktrees")
            }
            GitFile::RebasePlan => !cofferdam_workspace::runs_commands(content),
        };
        if is_inert || before == content { (content.into(), true) } else { (before, false) }
    }

    fn mount_view(&mut self, path: &Path, git_file: GitFile, content: &[u8]) -> io::Result<()> {
        let views = self.scratch(VIEWS)?;
        files::make_parents(&views, path, &views)?;
        files::write(&views, path, content)?;
        if kind(&self.host, path).is_none() {
            self.store.mark(path, true)?;
            files::create(&self.host, path, 0o644)?;
        }
        if !self.is_mounted(path) {
            self.mount(copy(views.reach(path, OFlags::PATH)?, Access::Write)?, path)?;
        }
        self.shown.insert(path.into(), Some(git_file));
        Ok(())
    }

    /// Gives the sandbox a view that it can write to in place, unless it has one.
    pub fn show_view(&mut self, path: &Path, git_file: GitFile) -> io::Result<()> {
        if self.shown.contains_key(path) && self.is_mounted(path) {
            return Ok(());
        }
        let (host, held) = (files::read(&self.host, path).ok(), files::read(&self.store.held, path).ok());
        let mut content = held.clone().or(host.clone()).unwrap_or_default();
        if git_file == GitFile::Config {
            // The host's inert settings may have changed since the rest was held.
            if let Some((mut own, host)) =
                held.as_deref().and_then(Config::parse).zip(host.as_deref().and_then(Config::parse))
            {
                own.take_inert(&host, |key, value| self.is_inert_in(path, key, value));
                content = own.to_bytes();
            }
            content = self.masked(&content, false);
        }
        self.mount_view(path, git_file, &content)
    }

    /// Takes `seen` as the sandbox's new version of the file. A view that is `in_use` may be open, and so stays.
    pub fn vet(&mut self, path: &Path, git_file: GitFile, seen: &[u8], in_use: bool) -> io::Result<()> {
        let content = if git_file == GitFile::Config { self.masked(seen, true) } else { seen.into() };
        let (published, is_whole) = self.divide(path, git_file, &content);
        let has_secret = git_file == GitFile::Config && self.masked(&published, false) != published;
        if in_use || !is_whole || has_secret {
            if !in_use {
                self.mount_view(path, git_file, seen)?;
            }
            // Another name may lead to this file, and a file that is mounted on cannot be replaced.
            if self.host.stat(path).is_ok_and(|stat| stat.st_nlink == 1) {
                files::write(&self.host, path, &published)?;
            }
        } else {
            self.unmount(path)?;
            let staged = self.scratch("staged")?;
            files::remove(&staged, "file".as_ref())?;
            let mode = self.host.stat(path).map_or(0o644, |stat| stat.st_mode);
            io::Write::write_all(&mut files::create(&staged, "file".as_ref(), mode)?, &published)?;
            files::replace((&staged, "file".as_ref()), (&self.host, path))?;
        }
        files::remove(&self.store.aside, path)?;
        if is_whole {
            files::remove(&self.store.held, path)?;
            return if kind(&self.store.marks, path).is_some() {
                self.store.mark(path, false)
            } else {
                Ok(())
            };
        }
        if kind(&self.store.marks, path).is_none() {
            self.store.mark(path, false)?;
        }
        if kind(&self.store.held, path).is_some_and(|kind| !kind.is_file()) {
            files::remove(&self.store.held, path)?;
        }
        files::make_parents(&self.store.held, path, &self.host)?;
        files::write(&self.store.held, path, &content)
    }

    /// Vets what has been written in place, and shows again what the host has replaced.
    pub fn vet_views(&mut self) {
        let views: Vec<_> =
            self.shown.iter().filter_map(|(path, git_file)| Some((path.clone(), (*git_file)?))).collect();
        for (path, git_file) in views {
            // A failure leaves the host with less than it could have had, and the next call tries again.
            let _ = match self.is_mounted(&path) {
                true => {
                    files::read(&self.view, &path).and_then(|seen| self.vet(&path, git_file, &seen, true))
                }
                false if kind(&self.host, &path).is_some() => self.show_view(&path, git_file),
                false => self.unmount(&path),
            };
        }
    }

    pub fn remove_git_file(&mut self, path: &Path, git_file: GitFile) -> io::Result<()> {
        if git_file == GitFile::Config && self.store.original(&self.host, path).is_some() {
            self.store.mark(path, false)?;
            files::make_parents(&self.store.aside, path, &self.host)?;
            files::replace((&self.host, path), (&self.store.aside, path))?;
            rustix::fs::syncfs(self.store.aside.reach("".as_ref(), OFlags::RDONLY)?)?;
            // Its credentials must not show between the next two steps.
            if self.is_mounted(path) {
                files::write(&self.host, path, b"")?;
            }
        }
        self.unmount(path)?;
        files::remove(&self.store.held, path)?;
        files::remove(&self.host, path)
    }

    /// Call it before `path` is made. If that will make a repository of its directory, what git would then obey there
    /// is taken from the host, as if the sandbox wrote it now.
    pub fn adopt_repository(&mut self, path: &Path, process: &Process) -> io::Result<()> {
        let (directory, other) = (above(path), path.file_name().and_then(other_half));
        if other.is_none_or(|other| kind(&self.host, &directory.join(other)).is_none())
            || self.is_git_directory(directory)
        {
            return Ok(());
        }
        process.act_as_self();
        let (config, hooks) = (directory.join("config"), directory.join("hooks"));
        let is_free = |share: &Self, path: &Path| {
            kind(&share.host, path).filter(|_| share.zone(path) == Zone::Ordinary)
        };
        match is_free(self, &config) {
            Some(FileType::RegularFile) => {
                let content = files::read(&self.host, &config)?;
                files::remove(&self.host, &config)?;
                self.vet(&config, GitFile::Config, &content, false)?;
            }
            Some(FileType::Directory) | None => {}
            Some(_) => return Err(Errno::PERM.into()),
        }
        if is_free(self, &hooks).is_some() {
            self.store.mark(&hooks, false)?;
            files::make_parents(&self.store.held, &hooks, &self.host)?;
            files::replace((&self.host, &hooks), (&self.store.held, &hooks))?;
            files::remove(&self.host, &hooks)?;
            self.hold(&hooks, process)?;
        }
        Ok(())
    }
}
