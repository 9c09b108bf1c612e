//! What has changed on each side in one round, and what to do about it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::files::{HostFiles, Name, Refusal, Scope, beneath};
use crate::index::{Index, Side, weight};
use crate::protocol::Seen;
use crate::stamp::{Stamp, Time, is_directory, same};

/// For each name that has changed, and by side: how it is now, if it has changed on that side.
#[derive(Default)]
pub(crate) struct Changes {
    pub all: BTreeMap<Name, [Option<Option<Stamp>>; 2]>,
    pub bytes: usize,
}

impl Changes {
    pub fn note(&mut self, index: &Index, side: Side, seen: Seen) {
        match seen {
            Seen::At(name, stamp) => {
                let stamp = stamp.filter(|stamp| side == Side::Guest || !stamp.is_special());
                let before = index.get(&name).stamps[side as usize];
                if !is_directory(stamp) && before.is_some_and(|before| !before.kind().is_file()) {
                    self.take_for_gone(index, side, &name);
                }
                self.set(name, side, Some(stamp).filter(|stamp| !same(before, *stamp)));
            }
            Seen::Listing(name) => self.take_for_gone(index, side, &name),
            Seen::Unreadable(name) => {
                for (_, change) in self.all.range_mut(beneath(&name)) {
                    change[side as usize] = None;
                }
                self.set(name, side, None);
            }
        }
    }

    /// What is seen next takes that back.
    fn take_for_gone(&mut self, index: &Index, side: Side, directory: &[u8]) {
        for (name, agreed) in index.entries.range(beneath(directory)) {
            if agreed.stamps[side as usize].is_some() {
                self.set(name.clone(), side, Some(None));
            }
        }
    }

    fn set(&mut self, name: Name, side: Side, change: Option<Option<Stamp>>) {
        let bytes = weight(&name);
        let mut both = self.all.remove(&name).inspect(|_| self.bytes -= bytes).unwrap_or_default();
        both[side as usize] = change;
        if both != [None; 2] {
            self.all.insert(name, both);
            self.bytes += bytes;
        }
    }
}

/// A change to copy to the other side.
#[derive(Clone)]
pub(crate) struct Move {
    pub name: Name,
    pub source: Option<Stamp>,
    /// What the other side has.
    pub target: Option<Stamp>,
    /// The source is the file that was agreed on, and not a new one.
    pub is_in_place: bool,
    /// Another name of the source, with how the other side has that.
    pub twin: Option<(Name, Stamp)>,
}

/// A change of the guest's that is not to be made.
pub(crate) struct Refused {
    pub name: Name,
    pub stamps: [Option<Stamp>; 2],
    pub why: Refusal,
}

#[derive(Default)]
pub(crate) struct Plan {
    /// By the side that they come from, in the order to make them.
    pub moves: [Vec<Move>; 2],
    pub refused: Vec<Refused>,
    /// These need no copy, and are agreed on as they are.
    pub settled: Vec<(Name, [Option<Stamp>; 2])>,
    /// Each of these is a further name of a file that is about to be copied.
    pub postponed: Vec<Name>,
}

impl Plan {
    pub fn new(changes: Changes, index: &Index, files: &dyn HostFiles) -> Self {
        let mut plan = Self::default();
        for (name, [on_host, on_guest]) in changes.all {
            let agreed = index.get(&name);
            let stamps @ [host, guest] =
                [on_host.unwrap_or(agreed.stamps[0]), on_guest.unwrap_or(agreed.stamps[1])];
            let scope = files.scope(&name);
            let is_local = scope == Scope::Local || guest.is_some_and(Stamp::is_special);
            let is_gits = || files.is_git_index(&name) || files.is_rewritten(&name);
            let from = match (on_host, on_guest) {
                (None, None) => continue,
                (_, Some(_)) if scope == Scope::Hidden => {
                    plan.refused.push(Refused { name, stamps, why: Refusal::Protected });
                    continue;
                }
                _ if host.is_none() && (guest.is_none() || is_local && on_guest.is_some()) => {
                    plan.settled.push((name, stamps));
                    continue;
                }
                (None, _) => Side::Guest,
                (_, None) => Side::Host,
                // An edit outranks a removal.
                _ if guest.is_none() || is_local || is_directory(host) && is_directory(guest) => Side::Host,
                _ if host.is_none() || files.is_held(&name) => Side::Guest,
                _ if is_gits() && agreed.gist.is_some() && agreed.gist == files.gist(&name) => Side::Guest,
                _ => {
                    plan.refused.push(Refused { name, stamps, why: Refusal::Conflict });
                    continue;
                }
            };
            let source = stamps[from as usize].filter(|source| !source.is_special());
            let is_in_place = source
                .zip(agreed.stamps[from as usize])
                .is_some_and(|(now, before)| now.is_same_file(before));
            let target = stamps[from.other() as usize];
            plan.moves[from as usize].push(Move { name, source, target, is_in_place, twin: None });
        }
        for side in [Side::Host, Side::Guest] {
            plan.find_twins(side, index);
            plan.order(side, files);
        }
        plan
    }

    /// A new name of a file that the other side has, as after a link or a rename, becomes a link there.
    fn find_twins(&mut self, side: Side, index: &Index) {
        let moves = &mut self.moves[side as usize];
        let files =
            || moves.iter().filter_map(|each| each.source.filter(|source| source.is_same_file(*source)));
        let has_removals = moves.iter().any(|each| each.source.is_none());
        let mut names: HashMap<(u64, Time), Vec<_>> = files()
            .filter(|source| has_removals || source.links > 1)
            .map(|source| (source.identity, Vec::new()))
            .collect();
        for (name, agreed) in index.entries.iter().take(if names.is_empty() { 0 } else { usize::MAX }) {
            if let (Some(own), Some(other)) =
                (agreed.stamps[side as usize], agreed.stamps[side.other() as usize])
                && let Some(names) = names.get_mut(&own.identity)
            {
                names.push((name, own, other));
            }
        }
        let share = |name: &[u8]| name.split(|byte| *byte == b'/').next().map(Vec::from);
        let (mut copied, postponed) = (BTreeSet::new(), &mut self.postponed);
        moves.retain_mut(|each| {
            let Some((source, names)) =
                each.source.and_then(|source| Some((source, names.get(&source.identity)?)))
            else {
                return true;
            };
            let others =
                || names.iter().filter(|(name, ..)| **name != each.name && share(name) == share(&each.name));
            each.twin = others()
                .find(|(_, own, _)| own.is_twin(source))
                .map(|(name, _, other)| ((*name).clone(), *other));
            if each.twin.is_some() || source.links == 1 {
                return true;
            }
            let is_first = copied.insert((source.identity, share(&each.name)));
            // Nothing tells of a change to a file's other names.
            postponed.extend(others().filter(|_| is_first).map(|(name, ..)| (*name).clone()));
            postponed.extend((!is_first).then(|| each.name.clone()));
            is_first
        });
    }

    /// Removals come last, so that nothing is ever on neither of its names, unless they make way for another kind of file.
    fn order(&mut self, side: Side, files: &dyn HostFiles) {
        let (mut removals, mut copies) = (BTreeMap::new(), Vec::new());
        let mut replaced = Vec::new();
        for mut each in std::mem::take(&mut self.moves[side as usize]) {
            if each.source.is_none() {
                removals.insert(each.name.clone(), each);
                continue;
            }
            if each.target.is_some() && is_directory(each.source) != is_directory(each.target) {
                replaced.push(Move { source: None, twin: None, ..each.clone() });
                each.target = None;
            }
            copies.push(each);
        }
        let moves = &mut self.moves[side as usize];
        for each in replaced {
            let held: Vec<_> = removals.extract_if(beneath(&each.name), |_, _| true).collect();
            moves.extend(held.into_iter().rev().map(|(_, removal)| removal).chain([each]));
        }
        copies.sort_by_cached_key(|each| {
            let file = each.source.filter(|source| !source.kind().is_dir());
            file.map(|file| (files.rank(&each.name), file.size >> 20))
        });
        moves.extend(copies.into_iter().chain(removals.into_values().rev()));
    }
}
