//! What an undo leaves alone in a git directory.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use cofferdam_workspace::names::{has_repository_shape, is_dot_git};

use super::Undo;
use crate::Hold;
use crate::difference::{Difference, at_or_beneath, find};
use crate::judge::guarded_in_git;
use crate::paths::parent;

impl Undo {
    fn has_shape(&self, directory: &Path) -> bool {
        has_repository_shape(|name| self.host.stat(&directory.join(name)).is_ok())
    }

    /// For each directory that has a change, the outermost git directory at or above it.
    fn repositories<'a>(&self, list: &'a [Difference]) -> HashMap<&'a Path, Option<&'a Path>> {
        let mut found = HashMap::new();
        for change in list {
            let is_directory = change.old.version.is_directory() || change.new.is_directory();
            let unknown = change
                .path
                .ancestors()
                .skip((!is_directory).into())
                .take_while(|above| !found.contains_key(above));
            for directory in unknown.collect::<Vec<_>>().into_iter().rev() {
                let is_git = || {
                    self.host.top.join(directory).file_name().is_some_and(is_dot_git)
                        || self.has_shape(directory)
                };
                let above = directory.parent().and_then(|above| *found.get(above)?);
                found.insert(directory, above.or_else(|| is_git().then_some(directory)));
            }
        }
        found
    }

    /// Whether someone has changed this file since, of which the sandbox changed nothing.
    fn is_later_work(&self, path: &Path) -> bool {
        let is_restored = |stat: &rustix::fs::Stat| self.journal.stamps(stat).nth(1).is_some();
        !self.journal.entries.contains_key(path)
            && self.host.stat(path).is_ok_and(|stat| self.journal.is_later(&stat) && !is_restored(&stat))
    }

    /// Later work may need the objects that the sandbox added, so they stay unless their whole repository goes. Where there
    /// is such work, half of the old state would unwind it, so that repository only gets its objects back.
    pub(super) fn spare_history(&self, list: &mut Vec<Difference>, overwrite: bool) {
        let repositories = self.repositories(list);
        let of = |change: &Difference| {
            repositories
                .get(&*change.path)
                .or(repositories.get(parent(&change.path)))
                .copied()
                .flatten()
                .map(PathBuf::from)
        };
        let owners: Vec<_> = list.iter().map(of).collect();
        let (mut contested, mut going) = (BTreeSet::new(), BTreeSet::new());
        for top in owners.iter().flatten().collect::<BTreeSet<_>>() {
            let changes = at_or_beneath(list, top);
            let mut has_later_work =
                changes.iter().any(|change| matches!(change.held, Some((_, Hold::ChangedSince))));
            // A linked worktree has a `HEAD` of its own, and the others' work is no concern of its.
            let worktrees = at_or_beneath(changes, &top.join("worktrees")).iter();
            let mut heads: BTreeSet<PathBuf> =
                worktrees.map(|change| change.path.iter().take(top.iter().count() + 2).collect()).collect();
            heads.extend(heads.is_empty().then(|| top.clone()));
            has_later_work |= heads
                .iter()
                .any(|own| ["HEAD", "logs/HEAD"].iter().any(|name| self.is_later_work(&own.join(name))));
            if find(changes, &top.join("objects")).is_some_and(Difference::removes_directory) {
                self.host.walk(top, |above, name, _| {
                    has_later_work |= name != "index" && !self.journal.entries.contains_key(&above.join(name))
                });
                going.insert(top);
            }
            contested.extend((has_later_work && !overwrite).then_some(top));
        }
        let mut owners = owners.iter();
        list.retain_mut(|change| {
            let Some(top) = owners.next().and_then(Option::as_ref) else { return true };
            let inside = change.path.strip_prefix(top).unwrap_or(&change.path);
            let is_object = inside.iter().any(|name| name == "objects") && !parent(inside).ends_with("info");
            if is_object && (!going.contains(top) || contested.contains(top)) {
                return !change.new.is_absent();
            }
            if contested.contains(top) && !change.makes_directory() {
                change.held = Some((top.clone(), Hold::ChangedSince));
            }
            true
        });
    }

    /// An ordinary file that a sandbox once wrote as `hooks/pre-receive` must not come back into what is a repository by now.
    pub(super) fn hold_what_git_would_obey(&self, list: &mut [Difference]) {
        for change in list
            .iter_mut()
            .filter(|change| change.new.is_leaf() && !self.journal.vouched.contains(&change.path))
        {
            let is_obeyed = |above: &Path| {
                change.path.strip_prefix(above).ok().and_then(guarded_in_git).is_some()
                    && self.has_shape(above)
            };
            // Nothing but the gate's own rules ever wrote such a path beneath `.git`.
            if !self.host.top.join(&change.path).iter().any(is_dot_git)
                && change.path.ancestors().skip(1).any(is_obeyed)
            {
                change.held = Some((change.path.clone(), Hold::InRepository));
            }
        }
    }

    /// Even `git status` writes the index, and an editor runs that. Staging anything new adds an object too.
    pub(super) fn is_refreshed_index(&self, path: &Path) -> bool {
        let has_new_objects = || {
            let mut places = path.ancestors().skip(1).map(|above| above.join("objects"));
            places.find_map(|objects| Some((self.host.list(&objects).ok()?, objects))).is_some_and(
                |(listing, objects)| {
                    listing.entries.iter().any(|(name, _)| {
                        self.host.stat(&objects.join(name)).is_ok_and(|stat| self.journal.is_later(&stat))
                    })
                },
            )
        };
        path.ends_with("index") && self.has_shape(parent(path)) && !has_new_objects()
    }
}
