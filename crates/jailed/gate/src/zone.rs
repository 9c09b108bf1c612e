//! What becomes of a change to each path.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use cofferdam_workspace::names::{is_dot_git, is_same_name, is_setting};

use crate::files::{above, kind};
use crate::share::{GitFile, Share};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Zone {
    /// The host has the change at once.
    Ordinary,
    /// The change is refused.
    Fixed,
    /// The path is protected itself.
    Root,
    /// The path lies beneath this protected one.
    Within(PathBuf),
    /// As a regular file, the host gets what is inert of it. As anything else, it is a `Root`.
    Git(GitFile),
}

fn begins_with(path: &Path, start: &Path) -> bool {
    path.iter().count() >= start.iter().count()
        && path.iter().zip(start).all(|(ours, theirs)| is_same_name(ours, theirs))
}

/// Whether `path` is one of `list`, or lies beneath one.
pub(crate) fn is_among(list: &[OsString], path: &Path) -> bool {
    list.iter().any(|listed| begins_with(path, listed.as_ref()))
}

/// Whether `path` is one of `list`, or lies above one.
pub(crate) fn leads_to(list: &[OsString], path: &Path) -> bool {
    list.iter().any(|listed| begins_with(listed.as_ref(), path))
}

/// Git takes a directory for a repository if it has one name of each group. With `worktrees`, the `HEAD` may lie beneath.
const REPOSITORY_PARTS: [&[&str]; 3] = [&["objects"], &["refs"], &["HEAD", "worktrees"]];

/// Whether making `path` could make a repository of its directory.
pub(crate) fn is_repository_part(path: &Path) -> bool {
    let is_named = |part: &&str| path.file_name().is_some_and(|name| is_same_name(name, part));
    REPOSITORY_PARTS.into_iter().flatten().any(is_named)
}

/// The file in which git keeps its merge strategy, if `directory` is that of an unfinished rebase or cherry-pick.
pub(crate) fn strategy_file(directory: &Path) -> Option<&'static str> {
    let name = directory.file_name()?;
    [("rebase-merge", "strategy"), ("sequencer", "opts")]
        .into_iter()
        .find_map(|(own, file)| is_same_name(name, own).then_some(file))
}

impl Share {
    /// Whether `path` would be a git directory if it also had `added`.
    pub fn is_git_directory_with(&self, path: &Path, added: &OsStr) -> bool {
        let has = |part: &&str| is_same_name(added, part) || kind(&self.host, &path.join(part)).is_some();
        self.plan.source.join(path).file_name().is_some_and(is_dot_git)
            || REPOSITORY_PARTS.iter().all(|group| group.iter().any(has))
    }

    pub fn is_git_directory(&self, path: &Path) -> bool {
        self.is_git_directory_with(path, OsStr::new(""))
    }

    /// Whether `path` lies beneath a directory named `.git`.
    pub fn is_in_dot_git(&self, path: &Path) -> bool {
        above(path).iter().chain(self.plan.source.file_name()).any(is_dot_git)
    }

    fn git_file(&self, path: &Path) -> Option<GitFile> {
        let (name, directory) = (path.file_name()?, above(path));
        let is = |wanted| is_same_name(name, wanted);
        match () {
            () if is_dot_git(name) => Some(GitFile::Pointer),
            () if is("commondir") => Some(GitFile::Common),
            () if is("config.worktree") || is("config") && self.is_git_directory(directory) => {
                Some(GitFile::Config)
            }
            () if is("git-rebase-todo") => Some(GitFile::RebasePlan),
            () if strategy_file(directory).is_some_and(is) => Some(GitFile::Strategy),
            () => None,
        }
    }

    fn is_protected(&self, path: &Path, name: &OsStr) -> bool {
        is_setting(name) && !cofferdam_workspace::names::in_packages(above(path))
            || is_same_name(name, "hooks") && self.is_git_directory(above(path))
            || self.protects(|list| is_among(list, path))
    }

    pub fn zone(&self, path: &Path) -> Zone {
        // This waits for the survey, so no link or setting goes before that has followed it.
        let is_wholly_protected = self.protects(|list| list.iter().any(|listed| listed.is_empty()));
        if is_wholly_protected
            || is_among(&self.plan.fixed, path)
            || self.is_foreign_lock(path)
            || self.overfills_veil(path)
        {
            return Zone::Fixed;
        }
        let mut place = PathBuf::new();
        for name in path {
            place.push(name);
            let is_last = place.as_os_str().len() == path.as_os_str().len();
            let git_file = match self.shown.get(&place) {
                Some(shown) => *shown,
                None if is_among(&self.plan.released, &place) => return Zone::Ordinary,
                None => match self.git_file(&place) {
                    // A git directory is shared, and what it holds is judged name by name.
                    Some(GitFile::Pointer) if kind(&self.host, &place).is_some_and(|kind| kind.is_dir()) => {
                        continue;
                    }
                    None if !self.is_protected(&place, name) => continue,
                    git_file => git_file,
                },
            };
            return match git_file {
                // A mount here would uncover what is hidden beneath.
                _ if leads_to(&self.plan.fixed, &place) => Zone::Fixed,
                None if leads_to(&self.plan.masked, &place) => Zone::Fixed,
                _ if !is_last => Zone::Within(place),
                Some(git_file) => Zone::Git(git_file),
                None => Zone::Root,
            };
        }
        Zone::Ordinary
    }
}
