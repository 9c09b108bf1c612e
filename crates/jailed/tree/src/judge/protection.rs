//! Which changes touch a protected path, or make one.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use cofferdam_workspace::Survey;
use cofferdam_workspace::names::{
    IN_GIT_DIRECTORY, REBASE_PLAN, REPOSITORY_SHAPE, has_repository_shape, in_packages, is_dot_git,
    is_setting,
};
use rustix::fs::OFlags;

use super::Judge;
use crate::Hold;
use crate::difference::{Difference, find};
use crate::paths::{any_within, outermost, parent};
use crate::version::Version;

type Paths = BTreeSet<PathBuf>;

pub struct Guards<'a> {
    judge: &'a Judge<'a>,
    fixed: Paths,
    released: Paths,
    /// Protected on the host. This includes a git directory that would go whole, history and all.
    locks: Paths,
    pins: Paths,
    /// Protected once they exist.
    sought: Paths,
    repositories: Paths,
    /// Directories that the changes give the shape of a repository.
    shaped: Paths,
}

impl<'a> Guards<'a> {
    pub fn new(judge: &'a Judge, survey: &Survey, all: &[Difference]) -> Self {
        let inside = |paths: &mut dyn Iterator<Item = PathBuf>| -> Paths {
            paths.filter_map(|path| Some(path.strip_prefix(&judge.scope.top).ok()?.into())).collect()
        };
        let (repositories, pins) = (inside(&mut survey.repositories()), inside(&mut survey.pins()));
        let mut locks = inside(&mut survey.locks());
        let goes = |path: &&PathBuf| find(all, path).is_some_and(Difference::removes_directory);
        locks.extend(repositories.intersection(&pins).filter(goes).cloned());
        Self {
            fixed: inside(&mut judge.scope.fixed.iter().cloned()),
            released: inside(&mut judge.scope.release.iter().cloned()),
            sought: inside(&mut survey.sought()),
            shaped: &shaped(judge, all) - &repositories,
            judge,
            locks,
            pins,
            repositories,
        }
    }

    /// The hold, and the top of the tree that it is reported for.
    pub fn hold(&self, change: &Difference) -> Option<(PathBuf, Hold)> {
        let (path, ledger) = (change.path.as_path(), self.judge.ledger);
        if let Some(root) = outermost(&self.fixed, path) {
            return Some((root.into(), Hold::Protected));
        }
        if let Some(root) = outermost(&self.locks, path) {
            // What an apply made stays the sandbox's, or an apply that was cut short could never finish.
            let is_own = path.ancestors().all(|above| !self.locks.contains(above) || ledger.created(above))
                && (change.old.version.is_absent() || ledger.created(path));
            return Some((root.into(), if is_own { Hold::NewlyProtected } else { Hold::Protected }));
        }
        let redirects = change.new.is_symlink() || change.old.version.is_symlink();
        if change.removes_directory() && self.pins.contains(path) && !ledger.created(path)
            || redirects && any_within(&self.fixed, path)
        {
            return Some((path.into(), Hold::Protected));
        }
        if outermost(&self.released, path).is_some() {
            return None;
        } else if let Some(root) = self.history(change) {
            return Some((root, Hold::Protected));
        } else if change.new.is_absent() {
            return None;
        }
        let in_git = outermost(&self.repositories, parent(path)).is_some();
        // Settings among packages are not protected, so a link must not bring them out.
        let unpacks = matches!(&change.new, Version::Symlink(target) if in_packages(target.as_ref()) && !in_packages(path));
        let link = (unpacks || change.new.is_symlink() && (in_git || any_within(&self.sought, path)))
            .then(|| path.into());
        self.new_root(path).or(link).map(|root| (root, Hold::NewlyProtected))
    }

    /// Git never rewrites an object, and a repository of the host's must stay one, and as private as it is.
    fn history(&self, change: &Difference) -> Option<PathBuf> {
        let Difference { path, old, new, .. } = change;
        let repository = path.ancestors().find(|above| {
            self.repositories.contains(*above) && (self.pins.contains(*above) || above.parent().is_none())
        })?;
        let inside = path
            .strip_prefix(repository)
            .ok()
            .filter(|_| !old.version.is_absent() && !self.judge.ledger.created(path))?;
        if inside.starts_with("objects") && !inside.starts_with("objects/info") {
            return Some(repository.join("objects"));
        }
        let loses_shape = !new.is_leaf()
            && inside.file_name() == Some(inside.as_os_str())
            && gives_shape(inside.as_os_str());
        (path == repository || loses_shape).then(|| path.clone())
    }

    /// The outermost protected place at or above `path`.
    fn new_root(&self, path: &Path) -> Option<PathBuf> {
        let mut place = PathBuf::new();
        let mut rest = path.iter();
        loop {
            let is_shaped = self.shaped.contains(&place);
            if is_shaped && self.is_new(&place) {
                return Some(place);
            }
            if (is_shaped || self.repositories.contains(&place))
                && let Some(guarded) = guarded_in_git(rest.as_path())
            {
                return Some(place.join(guarded));
            }
            let name = rest.next()?;
            let is_protected = is_setting(name) && !in_packages(&place) || is_shaped && gives_shape(name);
            place.push(name);
            let is_new_git = is_dot_git(name) && !self.repositories.contains(&place);
            if is_protected || is_new_git || self.sought.contains(&place) {
                return Some(place);
            }
        }
    }

    /// A directory of the host's is not held whole, or naming anything in it would let a repository through.
    fn is_new(&self, directory: &Path) -> bool {
        let is_there = self.judge.host.reach(directory, OFlags::PATH | OFlags::DIRECTORY);
        self.judge.ledger.created(directory) || is_there.is_err()
    }

    /// Whether `path` is held as `root` only for being a repository's configuration.
    pub fn is_config(&self, root: &Path, path: &Path) -> bool {
        let is_added = self.judge.scope.protect.contains(&self.judge.scope.top.join(path));
        root == path
            && path.ends_with("config")
            && self.repositories.contains(parent(path))
            && !self.fixed.contains(path)
            && !is_added
    }

    /// Whether the user asked for `path` by a name that is itself protected.
    pub fn is_named(&self, root: &Path, path: &Path) -> bool {
        let named = &self.judge.selection.named;
        let is_own_repository =
            |path: &Path| self.repositories.contains(path) && self.judge.ledger.created(path);
        any_within(named, path)
            || path
                .ancestors()
                .any(|above| named.contains(above) && (above.starts_with(root) || is_own_repository(above)))
    }
}

/// The start of a path within a git directory, if git takes commands from that.
pub fn guarded_in_git(path: &Path) -> Option<PathBuf> {
    IN_GIT_DIRECTORY.iter().chain([&REBASE_PLAN]).find_map(|guarded| {
        let start: PathBuf = path.iter().take(Path::new(guarded).iter().count()).collect();
        start.as_os_str().eq_ignore_ascii_case(guarded).then_some(start)
    })
}

fn gives_shape(name: &OsStr) -> bool {
    REPOSITORY_SHAPE.iter().any(|part| name.eq_ignore_ascii_case(part))
}

/// What the host has counts even if it is to go, since its removal may be left out.
fn shaped(judge: &Judge, all: &[Difference]) -> Paths {
    let mut added: BTreeMap<&Path, Vec<&OsStr>> = BTreeMap::new();
    for change in all.iter().filter(|change| !change.new.is_absent()) {
        if let Some(name) = change.path.file_name().filter(|name| gives_shape(name)) {
            added.entry(parent(&change.path)).or_default().push(name);
        }
    }
    added.retain(|directory, added| {
        let present = judge.host.list(directory).map(|listing| listing.entries).unwrap_or_default();
        let names = || present.iter().map(|(name, _)| name.as_os_str()).chain(added.iter().copied());
        has_repository_shape(|wanted| names().any(|name| name.eq_ignore_ascii_case(wanted)))
    });
    added.into_keys().map(PathBuf::from).collect()
}
