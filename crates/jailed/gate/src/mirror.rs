//! The host's files, as a microVM's mirror has them: it reads what a sandbox would see, and changes it as a sandbox would.

use std::collections::HashSet;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cofferdam_mirror::{Files, HostFiles, Mirror, Name, Refusal, Scope, as_path};
use cofferdam_workspace::git_config::Config;
use cofferdam_workspace::git_credential;
use cofferdam_workspace::names::is_dot_git;
use cofferdam_workspace::tree::Tree;
use rustix::fs::{Mode, OFlags, RenameFlags};
use rustix::io::Errno;

pub use crate::briefing::MirrorOrder as Order;
use crate::briefing::Report;
use crate::caller::{Caller, Process};
use crate::calls::{Change, New};
use crate::files::{self, above, kind_of};
use crate::kept::Kept;
use crate::replay::MAX_LISTED;
use crate::share::Share;
use crate::zone::{Zone, is_among};

/// A share that is one file has no directory to stage it in, so this is in that of the index.
const STAGING: &str = "staging";

struct Place {
    /// The host's path.
    path: PathBuf,
    is_writable: bool,
    /// Its gate, by index.
    share: Option<usize>,
    /// Relative to it.
    hidden: Vec<std::ffi::OsString>,
}

struct Shares<'a> {
    shares: &'a mut [Share],
    caller: Caller<'a>,
    places: Vec<Place>,
    tree: Tree,
    state: Tree,
    kept: Kept,
    /// How much more may be kept.
    room: u64,
    report: Report,
    listed: HashSet<Name>,
    tell: &'a dyn Fn(Report),
}

/// Returns once the host has all of the guest's changes, with whether the guest's disk can be used again.
pub(crate) fn run(
    shares: &mut [Share],
    process: &Process,
    order: Order,
    stream: OwnedFd,
    tell: &dyn Fn(Report),
) -> io::Result<bool> {
    let (tree, state) = (Tree::open(order.tree.as_ref())?, Tree::open(order.state.as_ref())?);
    // The gate of a sandbox that was killed may still be at work.
    let turn = File::open(&order.state)?;
    turn.lock()?;
    let place = |(number, (path, is_writable)): (usize, (std::ffi::OsString, bool))| {
        let within = order.hidden.iter().flat_map(|hidden| Path::new(hidden).strip_prefix(&path));
        Place {
            share: shares.iter().position(|share| share.path == tree.top.join(number.to_string())),
            hidden: within.filter(|rest| !rest.as_os_str().is_empty()).map(Into::into).collect(),
            path: path.into(),
            is_writable,
        }
    };
    let places = order.shares.into_iter().enumerate().map(place).collect();
    let (caller, kept, room) = (Caller::own(process), Kept::new(order.kept), order.disk_bytes);
    let (report, listed) = Default::default();
    let mut files = Shares { shares, caller, places, tree, state, kept, room, report, listed, tell };
    let ended = Mirror::new(&mut files, stream, (order.state.as_ref(), order.begin), order.disk_bytes)
        .and_then(Mirror::run);
    tell(files.report);
    ended
}

/// Mirrors the directory `0` in `tree`, with no jail, for the tests and the fuzzer.
#[cfg(any(test, feature = "fuzz"))]
pub fn into_directory(store: &Path, order: Order, stream: OwnedFd) -> (io::Result<bool>, Report) {
    let (top, all) = (Path::new(&order.tree).join("0"), std::cell::RefCell::<Report>::default());
    let tell = |report| all.borrow_mut().add(report);
    (
        crate::replay::unjailed(&top, store, |shares, process| run(shares, process, order, stream, &tell)),
        all.take(),
    )
}

impl<'a> Shares<'a> {
    fn split<'n>(&self, name: &'n [u8]) -> Option<(&Place, &'n Path)> {
        let mut parts = name.splitn(2, |byte| *byte == b'/');
        let number = parts.next().filter(|number| matches!(number, [b'0'] | [b'1'..=b'9', ..]))?;
        let place = self.places.get(str::from_utf8(number).ok()?.parse::<usize>().ok()?)?;
        Some((place, as_path(parts.next().unwrap_or_default())))
    }

    fn gate<'n>(&self, name: &'n [u8]) -> Option<(&Share, &'n Path)> {
        self.split(name).and_then(|(place, path)| Some((&self.shares[place.share?], path)))
    }

    /// The gate through which to change a name.
    fn writable<'n>(&mut self, name: &'n [u8]) -> io::Result<(&mut Share, &Caller<'a>, &'n Path)> {
        let place =
            self.split(name).filter(|(place, _)| place.is_writable && self.scope(name) == Scope::Shared);
        let (share, path) = place.and_then(|(place, path)| Some((place.share?, path))).ok_or(Errno::ROFS)?;
        Ok((&mut self.shares[share], &self.caller, path))
    }

    fn is_in_git(&self, name: &[u8]) -> bool {
        self.split(name)
            .is_some_and(|(place, path)| above(path).iter().chain(place.path.file_name()).any(is_dot_git))
    }

    fn is_writable_file(&self, name: &[u8]) -> bool {
        self.split(name).is_some_and(|(place, path)| place.is_writable && place.share.is_none() && path == "")
    }
}

impl Files for Shares<'_> {
    fn reach(&self, name: &[u8], flags: OFlags) -> rustix::io::Result<OwnedFd> {
        match self.gate(name) {
            _ if name == STAGING.as_bytes() => self.state.reach(as_path(name), flags),
            _ if self.scope(name) != Scope::Shared => Err(Errno::NOENT),
            // The host can take the mount of a view away at any moment, and its own file has the credential.
            Some((share, path)) if is_among(&share.plan.masked, path) => {
                share.host.stat(path)?;
                share.masked_view(path).ok().flatten().ok_or(Errno::IO)?.reach(path, flags)
            }
            Some((share, path)) => share.view.reach(path, flags),
            None => self.tree.reach(as_path(name), flags),
        }
    }

    fn staging(&self, name: &[u8]) -> io::Result<Name> {
        let place = match as_path(name).parent().filter(|above| *above != "") {
            Some(above) => above.join(files::temporary_name()?),
            None => STAGING.into(),
        };
        Ok(place.into_os_string().into_encoded_bytes())
    }

    fn open(&mut self, name: &[u8], is_new: bool) -> io::Result<File> {
        let flags = if is_new { OFlags::RDWR | OFlags::CREATE | OFlags::EXCL } else { OFlags::RDWR };
        if name == STAGING.as_bytes() {
            files::remove(&self.state, as_path(name))?;
            let directory = self.state.reach("".as_ref(), OFlags::PATH)?;
            return Ok(rustix::fs::openat(directory, STAGING, flags | OFlags::CLOEXEC, Mode::RUSR)?.into());
        } else if self.is_writable_file(name) {
            // Once the host has replaced it, the mount has a file that nobody will see again.
            let file = files::open(&self.tree, as_path(name), flags)?;
            return if rustix::fs::fstat(&file)?.st_nlink == 0 { Err(Errno::STALE.into()) } else { Ok(file) };
        }
        let (share, caller, path) = self.writable(name)?;
        Ok(share.open_file(caller, path, !is_new, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    fn directory(&mut self, name: &[u8], mode: u32) -> io::Result<()> {
        let (share, caller, path) = self.writable(name)?;
        match share.view.stat(path) {
            Ok(seen) if kind_of(&seen).is_dir() => {
                let mode = Mode::from_raw_mode(mode & 0o1777 | seen.st_mode & mode & 0o2000);
                share.change(caller, path, &seen, &Change::Mode(mode))
            }
            _ => share.make(caller, path, &New::Directory(Mode::from_raw_mode(mode & 0o1777))),
        }
    }

    fn symlink(&mut self, name: &[u8], target: &[u8]) -> io::Result<()> {
        let (share, caller, path) = self.writable(name)?;
        share.make(caller, path, &New::Symlink(target.into()))
    }

    fn link(&mut self, existing: &[u8], name: &[u8]) -> io::Result<()> {
        let (_, _, source) = self.writable(existing)?;
        let (share, caller, path) = self.writable(name)?;
        let file = share.view.reach(source, OFlags::PATH)?;
        let stat = rustix::fs::fstat(&file)?;
        share.link(caller, (file, stat), Some(source.into()), path)
    }

    fn rename(&mut self, from: &[u8], to: &[u8]) -> io::Result<()> {
        let (_, _, from) = self.writable(from)?;
        let (share, caller, to) = self.writable(to)?;
        crate::rename::rename(share, caller, from, to, RenameFlags::empty())
    }

    fn remove(&mut self, name: &[u8], is_directory: bool) -> io::Result<()> {
        if name == STAGING.as_bytes() {
            return files::remove(&self.state, as_path(name));
        }
        let (share, caller, path) = self.writable(name)?;
        share.remove(caller, path, is_directory)
    }

    fn path_of(&self, file: &OwnedFd) -> String {
        crate::caller::path_of(file)
    }

    fn scope(&self, name: &[u8]) -> Scope {
        match self.split(name) {
            None if name.is_empty() => Scope::Shared,
            Some((place, path)) if !is_among(&place.hidden, path) => {
                // A lock that came late would stop the other side's git, and `config.lock` may have a credential.
                if name.ends_with(b".lock") && self.is_in_git(name) { Scope::Local } else { Scope::Shared }
            }
            _ => Scope::Hidden,
        }
    }

    fn is_rewritten(&self, name: &[u8]) -> bool {
        self.gate(name).is_some_and(|(share, path)| share.zone(path) != Zone::Ordinary)
    }
}

impl HostFiles for Shares<'_> {
    fn is_known(&self, name: &[u8]) -> bool {
        self.split(name).is_some()
    }

    fn is_git_index(&self, name: &[u8]) -> bool {
        name.ends_with(b"/index") && self.is_in_git(name)
    }

    /// A configuration of git's, if it has a credential for which there is no placeholder.
    fn withholds(&self, name: &[u8], file: &File) -> bool {
        let (gate, own) = (self.gate(name), as_path(name).file_name().unwrap_or_default());
        let is_released = gate.is_some_and(|(share, path)| is_among(&share.plan.released, path));
        if own != "config" && own != "config.worktree" || !self.is_in_git(name) || is_released {
            return false;
        }
        let Ok(Some(content)) = cofferdam_wire::read_within(file, 4 << 20) else { return true };
        // A branch may have this name too.
        let Some(config) = Config::parse(&content) else { return content.contains(&b'=') };
        let masks = gate.map_or(&[][..], |(share, _)| &share.plan.masks);
        let is_real = |key, value: &Vec<u8>| {
            git_credential::find(key, value).is_some() && masks.iter().all(|(.., shown)| shown != value)
        };
        config.settings().iter().any(|(key, values)| values.iter().any(|value| is_real(key, value)))
    }

    fn is_held(&self, name: &[u8]) -> bool {
        self.gate(name).is_some_and(|(share, path)| matches!(share.zone(path), Zone::Root | Zone::Within(_)))
    }

    /// A ref comes after the objects that it names. A submodule's configuration is judged by whether its directory exists.
    fn rank(&self, name: &[u8]) -> u8 {
        match as_path(name) {
            path if !self.is_in_git(name) || path.iter().any(|part| part == "objects") => 0,
            path => 1 + u8::from(path.ends_with("config")),
        }
    }

    fn gist(&self, name: &[u8]) -> Option<u64> {
        // Its directory may become a repository later, and the gate then rewrites it.
        let is_config = name.ends_with(b"/config");
        let (share, path) = (is_config || self.is_git_index(name)).then(|| self.gate(name))??;
        let mut hasher = DefaultHasher::new();
        if is_config {
            let content =
                cofferdam_wire::read_within(File::from(self.reach(name, OFlags::NONBLOCK).ok()?), 4 << 20);
            let settings = Config::parse(&content.ok()??)?.settings();
            settings.iter().for_each(|(key, values)| {
                (&key.section, &key.subsection, &key.name, values).hash(&mut hasher)
            });
        } else {
            cofferdam_tree::staged(&share.view, path, &mut hasher)?;
        }
        Some(hasher.finish())
    }

    fn set_aside(&mut self) -> io::Result<File> {
        self.caller.process.act_as_self();
        if self.room == 0 { Err(io::Error::other("too much was held back")) } else { self.kept.begin() }
    }

    fn refuse(&mut self, name: &[u8], refusal: Refusal, is_set_aside: bool) -> io::Result<()> {
        let (place, rest) = self.split(name).ok_or(Errno::INVAL)?;
        let path: PathBuf = place.path.iter().chain(rest).collect();
        if is_set_aside {
            self.room = self.room.saturating_sub(self.kept.keep(&path)?);
            self.report.kept_any = true;
        }
        self.report.has_failures |= refusal != Refusal::Protected;
        if !self.listed.contains(name) {
            self.report.refused_count += 1;
            if self.listed.len() < MAX_LISTED {
                self.listed.insert(name.into());
                self.report.refused.push((path.into(), refusal));
            }
        }
        Ok(())
    }

    fn tend(&mut self) -> Option<Duration> {
        self.caller.process.act_as_self();
        if !self.report.refused.is_empty() {
            (self.tell)(std::mem::take(&mut self.report));
        }
        for share in self.shares.iter_mut() {
            share.follow_veiled();
            share.vet_views();
            share.look(false);
        }
        self.shares.iter().filter_map(|share| share.journal.next_look()).min()
    }
}
