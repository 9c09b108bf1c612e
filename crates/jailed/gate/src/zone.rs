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

/// The name that a directory must have beside this one, for git to take it for a repository.
pub(crate) fn other_half(name: &OsStr) -> Option<&'static str> {
    [("objects", "refs"), ("refs", "objects")]
        .into_iter()
        .find(|(own, _)| is_same_name(name, own))
        .map(|(_, other)| other)
}

impl Share {
    /// Git takes any directory with these two for a repository, once it has a `HEAD` or another names it.
    pub fn is_git_directory(&self, path: &Path) -> bool {
        self.plan.source.join(path).file_name().is_some_and(is_dot_git)
            || ["objects", "refs"].iter().all(|name| kind(&self.host, &path.join(name)).is_some())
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
            () => None,
        }
    }

    fn is_protected(&self, path: &Path, name: &OsStr) -> bool {
        is_setting(name) && !cofferdam_workspace::names::in_packages(above(path))
            || is_same_name(name, "hooks") && self.is_git_directory(above(path))
            || is_among(&self.plan.protected, path)
    }

    pub fn zone(&self, path: &Path) -> Zone {
        if is_among(&self.plan.fixed, path) {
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
                _ if !is_last => Zone::Within(place),
                Some(git_file) => Zone::Git(git_file),
                None => Zone::Root,
            };
        }
        Zone::Ordinary
    }
}
