//! Which changes make a symbolic link lead out of the tree.
//!
//! Any of the changes may be applied without the others, so a link is followed along every route that some
//! mix of old and new would give it.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

use cofferdam_workspace::tree::{Tree, link_target};
use rustix::fs::OFlags;

use crate::difference::{Difference, find};
use crate::paths::parent;
use crate::version::Version;

/// As in the kernel.
const MAX_HOPS: usize = 40;
/// In parts of paths. A link that takes more to follow counts as leaving.
const MAX_STEPS: usize = 10_000;
const MAX_TOTAL_STEPS: usize = 10_000_000;

pub fn leaving(
    host: &Tree,
    host_links: impl Iterator<Item = PathBuf>,
    all: &[Difference],
) -> BTreeSet<PathBuf> {
    let mut held = BTreeSet::new();
    let rerouting = || all.iter().filter(|change| change.new.is_symlink() || change.old.version.is_symlink());
    if rerouting().next().is_none() {
        return held;
    }
    let mut search = Search { host, changes: all, steps_left: MAX_TOTAL_STEPS };
    // A link that the host has and that stays inside now must go on doing so. Only one that climbs after it
    // descends can be led out by a link that itself stays inside.
    for link in host_links {
        let Ok(link) = link.strip_prefix(&host.top) else { continue };
        let Some(target) = search.host_target(link).filter(|target| climbs_late(target)) else { continue };
        if (Search { changes: &[], steps_left: MAX_STEPS, host }).exits(link, &target, false)
            != Some(Vec::new())
        {
            continue;
        }
        match search.exits(link, &target, false) {
            Some(exits) => held.extend(exits.into_iter().flatten().map(PathBuf::from)),
            None => held.extend(rerouting().map(|change| change.path.clone())),
        }
    }
    for change in all {
        if let Version::Symlink(target) = &change.new
            && search.exits(&change.path, target, true).is_none_or(|exits| !exits.is_empty())
        {
            held.insert(change.path.clone());
        }
    }
    held
}

fn climbs_late(target: &OsStr) -> bool {
    let parts = Path::new(target).components();
    parts.skip_while(|part| !matches!(part, Component::Normal(_))).any(|part| part == Component::ParentDir)
}

struct Search<'a> {
    host: &'a Tree,
    changes: &'a [Difference],
    steps_left: usize,
}

#[derive(Clone, Default)]
struct Route<'a> {
    place: PathBuf,
    /// Last first.
    rest: Vec<OsString>,
    hops: usize,
    /// The changes that it takes to be applied.
    needs: Vec<&'a Path>,
}

impl Route<'_> {
    /// Goes on from the link at `place`. A target outside the tree becomes a step up from its top.
    fn follow(mut self, target: &OsStr, top: &Path) -> Self {
        let mut target = Path::new(target);
        self.place = if target.is_absolute() { PathBuf::new() } else { parent(&self.place).into() };
        if target.is_absolute() {
            target = target.strip_prefix(top).unwrap_or(Path::new(".."));
        }
        self.rest.extend(target.iter().rev().filter(|name| *name != ".").map(OsString::from));
        self.hops += 1;
        self
    }
}

impl<'a> Search<'a> {
    fn host_target(&self, path: &Path) -> Option<OsString> {
        self.host.reach(path, OFlags::PATH).and_then(link_target).ok()
    }

    /// For each route out of the tree, the changes that it needs. Nothing if there are too many to try.
    /// A new link must not rely on any other staying a link.
    fn exits(&mut self, link: &Path, target: &OsStr, is_new: bool) -> Option<Vec<Vec<&'a Path>>> {
        let top = &self.host.top;
        let floor = self.steps_left.saturating_sub(MAX_STEPS);
        let mut exits = Vec::new();
        let mut routes = vec![Route { place: link.into(), ..Route::default() }.follow(target, top)];
        while let Some(mut route) = routes.pop() {
            let Some(name) = route.rest.pop().filter(|_| route.hops <= MAX_HOPS) else { continue };
            self.spend(1, floor)?;
            if name == ".." {
                if route.place.pop() {
                    routes.push(route)
                } else {
                    exits.push(route.needs)
                }
                continue;
            }
            route.place.push(name);
            let old = self.host_target(&route.place);
            let change =
                find(self.changes, &route.place).filter(|change| old.is_some() || change.new.is_symlink());
            if let Some(change) = change {
                let mut changed = route.clone();
                changed.needs.push(&change.path);
                if let Version::Symlink(target) = &change.new {
                    changed = changed.follow(target, top);
                }
                self.spend(changed.rest.len(), floor)?;
                routes.push(changed);
            }
            if let Some(target) = old {
                routes.extend(is_new.then(|| route.clone()));
                route = route.follow(&target, top);
                self.spend(route.rest.len(), floor)?;
            }
            routes.push(route);
        }
        Some(exits)
    }

    fn spend(&mut self, steps: usize, floor: usize) -> Option<()> {
        self.steps_left = self.steps_left.saturating_sub(steps);
        (self.steps_left > floor).then_some(())
    }
}
