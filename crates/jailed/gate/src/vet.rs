//! The files of git's that can name a command, and that ordinary work writes too.
//!
//! The host gets what is inert of each. Where the sandbox has written more, or must see less, it has a *view* of its own
//! mounted there, and the store holds the whole file.

use std::io;
use std::path::{Component, Path};

use cofferdam_jail::Access;
use cofferdam_jail::mounts::copy;
use cofferdam_workspace::git_config::{Config, Key, is_inert, is_plain};
use cofferdam_workspace::names::is_dot_git;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use crate::caller::Process;
use crate::files::{self, above, kind};
use crate::share::{GitFile, MAX_SHOWN, Share};
use crate::zone::{Zone, is_among, is_repository_part, leads_to};

pub(crate) const VIEWS: &str = "views";
const MAX_TRIES: usize = 20;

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

    fn masked(&self, content: &[u8]) -> Vec<u8> {
        let Some(mut config) = Config::parse(content).filter(|_| !self.plan.masks.is_empty()) else {
            return content.into();
        };
        config.replace(self.plan.masks.iter().map(|(key, real, shown)| (&**key, &**real, &**shown)));
        config.to_bytes()
    }

    /// What the sandbox means by the config that it has written: with the credentials that this same file has on the host,
    /// and with the host's inert settings wherever the sandbox has changed nothing.
    fn meant(&self, path: &Path, seen: &[u8]) -> Option<Vec<u8>> {
        let (mut own, host) = (Config::parse(seen)?, Config::parse(&self.hosts(path)?)?);
        let (ours, theirs) = (own.settings(), host.settings());
        let masks =
            self.plan.masks.iter().filter(|(_, real, _)| theirs.values().flatten().any(|had| had == real));
        own.replace(masks.map(|(key, real, shown)| (&**key, &**shown, &**real)));
        if let Some(base) = self.vetted.get(path).and_then(|base| Some(Config::parse(base)?.settings())) {
            own.take_inert(&host, |key, value| {
                base.get(key) == ours.get(key) && self.is_inert_in(path, key, value)
            });
        }
        Some(if own.settings() == ours { seen.into() } else { own.to_bytes() })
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
                host.take_changes(&own, |key, value| self.is_inert_in(path, key, value));
                let is_whole = host.settings() == own.settings();
                // The sandbox's own text has its comments, but git must read it as the gate has.
                return (
                    if is_whole && is_plain(content, &before) { content.into() } else { host.to_bytes() },
                    is_whole,
                );
            }
            GitFile::Pointer => self.is_inert_pointer(content) == Some(true),
            GitFile::Common => {
                one_line(content) == Some(Path::new("../..")) && above(above(path)).ends_with("worktrees")
            }
            GitFile::RebasePlan => !cofferdam_workspace::runs_commands(content),
            GitFile::Strategy => !content.contains(&b'/'),
        };
        if is_inert || before == content { (content.into(), true) } else { (before, false) }
    }

    fn mount_view(&mut self, path: &Path, git_file: GitFile, content: &[u8]) -> io::Result<()> {
        if !self.shown.contains_key(path) && self.shown.len() >= MAX_SHOWN {
            return Err(Errno::NOSPC.into());
        }
        let views = self.scratch(VIEWS)?;
        // An earlier view may have been of a file where there is a directory now, or the other way round.
        for place in path
            .ancestors()
            .filter(|place| kind(&views, place).is_some_and(|kind| kind.is_dir() == (*place == path)))
        {
            files::remove(&views, place)?;
        }
        files::make_parents(&views, path, &views)?;
        files::write(&views, path, content)?;
        self.vetted.insert(path.into(), content.into());
        self.attach_view(path, git_file)
    }

    fn attach_view(&mut self, path: &Path, git_file: GitFile) -> io::Result<()> {
        let views = self.scratch(VIEWS)?;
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
        // The host may replace its file before the mount is on it, and nothing would then tell of that.
        for _ in 0..MAX_TRIES {
            let before = files::read(&self.host, path).ok();
            self.make_view(path, git_file)?;
            if files::read(&self.host, path).ok() == before || before.is_none() {
                break;
            }
        }
        Ok(())
    }

    fn make_view(&mut self, path: &Path, git_file: GitFile) -> io::Result<()> {
        let (host, held) = (files::read(&self.host, path).ok(), files::read(&self.store.held, path).ok());
        let mut content = held.clone().or(host.clone()).unwrap_or_default();
        if git_file == GitFile::Config {
            // The host's inert settings and credentials may have changed since the rest was held.
            if let Some((mut own, host)) =
                held.as_deref().and_then(Config::parse).zip(host.as_deref().and_then(Config::parse))
            {
                let has_mask = |key: &Key| self.plan.masks.iter().any(|(family, ..)| *family == key.family());
                own.take_inert(&host, |key, value| has_mask(key) || self.is_inert_in(path, key, value));
                content = own.to_bytes();
            }
            content = self.masked(&content);
        }
        self.mount_view(path, git_file, &content)
    }

    /// Replacing the host's file takes the view off it for a moment, in which the sandbox would read what the host had. Only
    /// a configuration is replaced nonetheless, since git on the host could take half a line of it for a setting.
    fn publish(&mut self, path: &Path, git_file: GitFile, content: &[u8]) -> io::Result<()> {
        let is_safe =
            |stat: rustix::fs::Stat| stat.st_nlink == 1 && (git_file != GitFile::Config || stat.st_size == 0);
        if self.is_mounted(path) && self.host.stat(path).is_ok_and(is_safe) {
            self.keep_original(path);
            return files::write(&self.host, path, content);
        }
        let (staged, name) = (self.scratch("staged")?, Path::new("file"));
        files::remove(&staged, name)?;
        let mode = self.host.stat(path).map_or(0o644, |stat| stat.st_mode);
        io::Write::write_all(&mut files::create(&staged, name, mode)?, content)?;
        self.unmount(path)?;
        self.keep_original(path);
        files::replace((&staged, name), (&self.host, path))
    }

    fn keep_original(&mut self, path: &Path) {
        if self.store.has_stand_in(&self.host, path) {
            self.journal.made(&self.host, path)
        } else {
            self.journal.keep(&self.host, path);
            self.journal.vouch_for(path);
        }
    }

    /// The tree that has the sandbox's version of `path`. The host can take the mount of a view away at any moment.
    pub fn masked_view(&self, path: &Path) -> io::Result<Option<cofferdam_workspace::tree::Tree>> {
        is_among(&self.plan.masked, path).then(|| self.scratch(VIEWS)).transpose()
    }

    /// Takes `seen` as the sandbox's new version of the file. A view that is `in_use` may be open, and so stays.
    pub fn vet(&mut self, path: &Path, git_file: GitFile, seen: &[u8], in_use: bool) -> io::Result<()> {
        let is_config = git_file == GitFile::Config;
        let content = is_config.then(|| self.meant(path, seen)).flatten().unwrap_or_else(|| seen.into());
        let (published, is_whole) = self.divide(path, git_file, &content);
        let (saw_held, has_secret) = (self.shown.contains_key(path), is_among(&self.plan.masked, path));
        let present = files::read(&self.host, path).ok();
        if present.as_ref() != Some(&published) && (is_whole || !published.is_empty() || present.is_some()) {
            self.publish(path, git_file, &published)?;
        }
        if is_whole && self.store.has_stand_in(&self.host, path) {
            self.journal.made(&self.host, path);
        }
        if in_use {
            self.attach_view(path, git_file)?;
            self.vetted.insert(path.into(), seen.into());
        } else if has_secret || !is_whole {
            self.mount_view(path, git_file, &if is_config { self.masked(&content) } else { seen.into() })?;
        } else {
            self.unmount(path)?;
        }
        files::remove(&self.store.aside, path)?;
        if is_whole {
            // What this sandbox was never shown is another's.
            if saw_held {
                files::remove(&self.store.held, path)?;
            }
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

    fn written_view(&self, path: &Path) -> Option<Vec<u8>> {
        files::read(&self.scratch(VIEWS).ok()?, path).ok().filter(|seen| self.vetted.get(path) != Some(seen))
    }

    /// Vets what has been written in place, and shows again what the host has replaced.
    pub fn vet_views(&mut self) {
        let views: Vec<_> =
            self.shown.iter().filter_map(|(path, git_file)| Some((path.clone(), (*git_file)?))).collect();
        for (path, git_file) in views {
            // A failure leaves the host with less than it could have had, and the next look tries again.
            let _ = match self.written_view(&path) {
                _ if kind(&self.host, &path).is_none() => self.unmount(&path),
                Some(seen) => self.vet(&path, git_file, &seen, true),
                None => self.show_view(&path, git_file),
            };
        }
    }

    pub fn remove_git_file(&mut self, path: &Path, git_file: GitFile) -> io::Result<()> {
        if git_file == GitFile::Config && self.store.original(&self.host, path).is_some() {
            self.store.mark(path, false)?;
            files::make_parents(&self.store.aside, path, &self.host)?;
            files::replace((&self.host, path), (&self.store.aside, path))?;
            rustix::fs::syncfs(self.store.aside.reach("".as_ref(), OFlags::RDONLY)?)?;
        }
        self.keep_original(path);
        self.unmount(path)?;
        files::remove(&self.store.held, path)?;
        files::remove(&self.host, path)?;
        if kind(&self.store.aside, path).is_none() { files::remove(&self.store.marks, path) } else { Ok(()) }
    }

    /// Call it before `path` is made. If that will make a repository of its directory, what git would then obey there
    /// is taken from the host, as if the sandbox wrote it now.
    pub fn adopt_repository(&mut self, path: &Path, process: &Process) -> io::Result<()> {
        let (directory, name) = (above(path), path.file_name().unwrap_or_default());
        if !is_repository_part(path)
            || self.is_git_directory(directory)
            || !self.is_git_directory_with(directory, name)
        {
            return Ok(());
        }
        process.act_as_self();
        let (config, hooks) = (directory.join("config"), directory.join("hooks"));
        if leads_to(&self.plan.fixed, &hooks) {
            return Err(Errno::PERM.into());
        }
        let is_free = |share: &Self, path: &Path| {
            kind(&share.host, path).filter(|_| share.zone(path) == Zone::Ordinary)
        };
        match is_free(self, &config) {
            Some(FileType::RegularFile) => {
                let content = files::read(&self.host, &config)?;
                self.journal.keep(&self.host, &config);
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
            let Self { journal, host, .. } = self;
            journal.keep(host, &hooks);
            host.walk(&hooks, |above, name, _| journal.keep(host, &above.join(name)));
            files::remove(&self.host, &hooks)?;
            self.hold(&hooks, process)?;
        }
        Ok(())
    }
}
