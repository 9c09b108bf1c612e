//! Decides which changes are held back.

mod links;
mod protection;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use cofferdam_workspace::git_config::is_inert_change;
use cofferdam_workspace::names::is_dot_git;
use cofferdam_workspace::tree::Tree;
use cofferdam_workspace::{Protection, Survey};
use protection::Guards;
pub use protection::guarded_in_git;

use crate::contents::Contents;
use crate::difference::{Difference, position, spread};
use crate::ledger::Ledger;
use crate::paths::{Selection, outermost, parent};
use crate::text::cannot;
use crate::version::{Content, Version, open_file};
use crate::{Hold, Scope};

pub struct Judge<'a> {
    pub scope: &'a Scope,
    pub host: &'a Tree,
    pub contents: &'a Contents,
    pub ledger: &'a Ledger,
    pub selection: &'a Selection,
    /// Whether naming a path lifts a conflict.
    pub overwrite: bool,
}

impl Judge<'_> {
    /// Returns what is selected, with its holds. The rest counts too, since it may be applied later.
    pub fn rule(&self, mut all: Vec<Difference>) -> io::Result<Vec<Difference>> {
        if all.is_empty() {
            return Ok(all);
        }
        let Scope { top, protect, release, .. } = self.scope;
        let survey = Survey::take(top, Protection { add: protect.clone(), release: release.clone() })
            .map_err(cannot("look through", top))?;
        let guards = Guards::new(self, &survey, &all);
        let leaving = links::leaving(self.host, survey.links(), &all);
        self.select(&mut all);
        let moved = self.moved_directories(&all);
        for change in &mut all {
            match guards.hold(change) {
                Some((root, Hold::NewlyProtected)) if guards.is_named(&root, &change.path) => {
                    change.waived = Some(Hold::NewlyProtected);
                }
                Some((root, _)) if guards.is_config(&root, &change.path) && self.is_inert(change) => {}
                held => change.held = held,
            }
            if change.held.is_none() {
                let hold = self.own_hold(change, leaving.contains(&change.path), &moved);
                change.held = hold.map(|hold| (change.path.clone(), hold));
            }
        }
        hold_git_together(&mut all, survey.repositories().any(|repository| repository == *top));
        spread(&mut all);
        Ok(all)
    }

    /// Whether a change to git's configuration is only to keys that run nothing, such as a branch's upstream.
    fn is_inert(&self, Difference { path, old, new, .. }: &Difference) -> bool {
        let is_small = |content: &&Content| content.size < 1 << 20;
        let Some((was, is)) = old.version.content().filter(is_small).zip(new.content().filter(is_small))
        else {
            return false;
        };
        let (mut before, mut after) = (Vec::new(), Vec::new());
        open_file(self.host, path).is_ok_and(|(file, _)| was.copy_checked(file, &mut before).is_ok())
            && self.contents.copy(path, is, &mut after).is_ok()
            && old.version.mode() == new.mode()
            && is_inert_change(&before, &after)
    }

    /// Keeps what is covered, and the new directories that it needs.
    fn select(&self, all: &mut Vec<Difference>) {
        let mut chosen: Vec<_> = all.iter().map(|change| self.selection.covers(&change.path)).collect();
        for (index, change) in all.iter().enumerate().rev() {
            if chosen[index]
                && !change.new.is_absent()
                && let Some(above) = position(all, parent(&change.path))
            {
                chosen[above] |= all[above].makes_directory();
            }
        }
        let mut chosen = chosen.into_iter();
        all.retain(|_| chosen.next() == Some(true));
    }

    fn moved_directories(&self, all: &[Difference]) -> BTreeSet<PathBuf> {
        let parents: BTreeSet<_> = all.iter().map(|change| parent(&change.path)).collect();
        let above: BTreeSet<_> = parents.into_iter().flat_map(Path::ancestors).collect();
        let is_moved = |path: &&Path| self.ledger.is_moved_in(path, self.host, self.scope.since);
        above.into_iter().filter(is_moved).map(PathBuf::from).collect()
    }

    fn own_hold(&self, change: &mut Difference, leaves: bool, moved: &BTreeSet<PathBuf>) -> Option<Hold> {
        let Difference { path, old, new, seen, .. } = &*change;
        let is_another =
            seen.as_ref().is_some_and(|seen| *seen != old.version) || outermost(moved, path).is_some();
        let has_moved_on = is_another && !self.ledger.knows(path, &old.version);
        // A directory that the host lacks can come back with what is named in it.
        let may_overwrite = self.overwrite
            && (self.selection.names(path) || !self.selection.covers(path) && old.version.is_absent());
        match new {
            _ if *new == Version::Unreadable || old.version == Version::Unreadable => Some(Hold::Unreadable),
            Version::Special => Some(Hold::Special),
            Version::TooLarge => Some(Hold::TooLarge),
            _ if leaves => Some(Hold::LeavesTree),
            _ if !has_moved_on && !self.ledger.is_edited(path, old, self.scope.since) => None,
            _ if may_overwrite => {
                change.waived = Some(Hold::Conflict);
                None
            }
            _ => Some(Hold::Conflict),
        }
    }
}

/// Where the host has worked in a repository too, half of the sandbox's state would switch its branch or unwind its
/// commits. Objects do no harm, and even `git status` changes the index.
fn hold_git_together(list: &mut [Difference], is_top_one: bool) {
    let repository = |path: &Path| {
        path.ancestors()
            .skip(1)
            .find(|above| above.file_name().map_or(is_top_one, is_dot_git))
            .map(PathBuf::from)
    };
    let is_conflict = |change: &&Difference| {
        matches!(change.held, Some((_, Hold::Conflict))) && !change.path.ends_with("index")
    };
    let contested: BTreeSet<_> =
        list.iter().filter(is_conflict).filter_map(|change| repository(&change.path)).collect();
    for change in list.iter_mut().filter(|change| matches!(change.held, None | Some((_, Hold::Conflict)))) {
        let root = repository(&change.path)
            .filter(|root| contested.contains(root) && !change.path.starts_with(root.join("objects")));
        change.held = root.map(|root| (root, Hold::Conflict)).or(change.held.take());
    }
}
