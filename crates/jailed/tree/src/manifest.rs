//! The versions that diffs have frozen and that are not yet applied.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use cofferdam_workspace::tree::Tree;
use serde::{Deserialize, Serialize};

use crate::difference::{Difference, find, mark_implied};
use crate::paths::{Selection, within};
use crate::version::{Content, Found, Version};
use crate::{Hold, encoding};

#[derive(Default, Serialize, Deserialize)]
pub struct Manifest {
    #[serde(with = "encoding::keys")]
    paths: BTreeMap<PathBuf, Frozen>,
}

#[derive(Serialize, Deserialize)]
struct Frozen {
    new: Version,
    /// What the host had.
    seen: Version,
    /// Whether the diff showed it, rather than list it as held.
    was_shown: bool,
    /// Whether that was as a patch. A mere list does not replace such a version.
    was_read: bool,
}

impl Manifest {
    /// That of one diff alone.
    pub fn of(judged: &[Difference], selection: &Selection) -> Self {
        let mut manifest = Self::default();
        manifest.freeze(judged, selection, true);
        manifest
    }

    pub fn contents(&self) -> impl Iterator<Item = &Content> {
        self.paths.values().filter_map(|frozen| frozen.new.content())
    }

    pub fn has_within(&self, top: &Path) -> bool {
        within(&self.paths, top).next().is_some()
    }

    /// Replaces what the selection covers.
    pub fn freeze(&mut self, judged: &[Difference], selection: &Selection, is_patch: bool) {
        // What was read by name stays as it was read: a diff that only lists it must not swap it.
        let mut was_read = HashMap::new();
        let mut stays = Vec::new();
        for difference in judged {
            stays.push(match &difference.held {
                Some((root, Hold::NewlyProtected)) => *was_read
                    .entry(root)
                    .or_insert_with(|| within(&self.paths, root).any(|(_, frozen)| frozen.was_shown)),
                Some((_, Hold::Conflict)) => {
                    self.paths.get(&difference.path).is_some_and(|frozen| frozen.was_shown)
                }
                _ => !is_patch && self.paths.get(&difference.path).is_some_and(|frozen| frozen.was_read),
            });
        }
        self.paths.retain(|path, _| !selection.covers(path) || find(judged, path).is_some());
        for (difference, _) in judged.iter().zip(stays).filter(|(_, stays)| !stays) {
            let Difference { path, old, new, held, .. } = difference;
            let frozen = Frozen {
                new: new.clone(),
                seen: old.version.clone(),
                was_shown: held.is_none(),
                was_read: is_patch && held.is_none(),
            };
            self.paths.insert(path.clone(), frozen);
        }
        // An earlier diff may have frozen the removal of a directory that this one fills.
        for named in &selection.named {
            if within(&self.paths, named).any(|(_, frozen)| !frozen.new.is_absent()) {
                for above in named.ancestors().skip(1) {
                    if self.paths.get(above).is_some_and(|frozen| !frozen.new.is_directory()) {
                        self.paths.remove(above);
                    }
                }
            }
        }
    }

    /// What the host still lacks. The rest is forgotten.
    pub fn differences(&mut self, host: &Tree) -> Vec<Difference> {
        let mut list = Vec::new();
        self.paths.retain(|path, frozen| {
            let difference = Difference::between(path.clone(), Found::at(host, path), frozen.new.clone());
            difference
                .map(|found| list.push(Difference { seen: Some(frozen.seen.clone()), ..found }))
                .is_some()
        });
        mark_implied(&mut list);
        list
    }

    /// Takes out what a diff only listed as held, if the hold has since lapsed without the user naming it.
    pub fn take_unseen(&self, judged: &mut Vec<Difference>) -> BTreeSet<PathBuf> {
        let is_waived = |path| find(judged, path).is_some_and(|change| change.waived.is_some());
        let is_unseen = |path: &Path| self.paths.get(path).is_some_and(|frozen| !frozen.was_shown);
        let free = judged.iter().filter(|change| change.held.is_none() && !change.is_implied);
        let unseen: BTreeSet<_> = free
            .filter(|change| is_unseen(&change.path) && !change.path.ancestors().any(is_waived))
            .map(|change| change.path.clone())
            .collect();
        judged.retain(|change| !unseen.contains(&change.path));
        unseen
    }

    pub fn forget(&mut self, path: &Path) {
        self.paths.remove(path);
    }
}

/// The selected paths at which the sandbox no longer has what was frozen, or has something that never was.
pub fn unreviewed(frozen: &[Difference], present: &[Difference], selection: &Selection) -> BTreeSet<PathBuf> {
    let is_newer = |now: &Difference, then: &Difference| then.new != now.new && now.new != Version::TooLarge;
    let newer = present.iter().filter(|now| find(frozen, &now.path).is_none_or(|then| is_newer(now, then)));
    let undone = frozen.iter().filter(|then| find(present, &then.path).is_none());
    let counted = newer.chain(undone).filter(|change| !change.is_implied && selection.covers(&change.path));
    counted.map(|change| change.path.clone()).collect()
}
