//! The protected paths in a sandbox's writable shares, and the gate that guards them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use cofferdam_jail::{Access, Entry, Gated, Kind};
use cofferdam_policy::WorkspacePath;
use cofferdam_state::held::Held;
use cofferdam_state::{State, quoted};
use cofferdam_wire::{Result, Step};
use cofferdam_workspace::names::{IN_GIT_DIRECTORY, in_packages, is_dot_git};
use cofferdam_workspace::{
    Change, Finding, IN_HOME, Protection, Survey, Time, is_setting, last_change, resolve,
};

use crate::blueprint::Blueprint;
use crate::program::Program;
use crate::spec::Spec;
use crate::view::View;

pub struct Guards {
    /// Of the shares that no gate guards, to compare with at the end.
    surveys: Vec<Survey>,
    /// Protected paths that the caller shared writable by name, and when each last changed.
    opened: Vec<(PathBuf, Option<Time>)>,
    /// What a guest that works on a copy may not change.
    pub locks: BTreeSet<PathBuf>,
    /// What it may not rename or remove.
    pub pins: BTreeSet<PathBuf>,
    /// What no sandbox may change, whatever its tier.
    pub fixed: BTreeSet<PathBuf>,
    gates: BTreeMap<PathBuf, Gated>,
    /// What was held for each gated share at the start.
    held: Vec<(Held, BTreeMap<PathBuf, Time>)>,
}

pub fn protection(spec: &Spec, view: &View) -> Protection {
    let in_workspace = |paths: &[WorkspacePath]| -> Vec<_> {
        paths.iter().filter_map(|path| Some(view.workspace.as_ref()?.join(&path.0))).collect()
    };
    let asked = &spec.policy.workspace;
    let in_home = view.caller_home.iter().flat_map(|home| IN_HOME.iter().map(|name| home.join(name)));
    // Root runs it, and it need not exist yet.
    let server = Program::own().ok().map(|own| own.server());
    Protection {
        add: in_workspace(&asked.protect).into_iter().chain(in_home).chain(server).collect(),
        release: in_workspace(&asked.unprotect),
    }
}

/// What the next launch depends on, and other worktrees' own state. No policy releases these.
pub fn fixed_paths(spec: &Spec, view: &View, state: &State) -> Result<Vec<PathBuf>> {
    let state_of =
        |(own, _): &(PathBuf, PathBuf)| ["HEAD", "index", "gitdir", "commondir"].map(|name| own.join(name));
    let mut fixed: Vec<_> = view.unseen_worktrees.iter().flat_map(state_of).collect();
    let program = Program::own().ok().map(|own| own.path);
    let authorities = spec.policy.network.upstream_ca.iter().map(|path| &path.0);
    for path in spec.policy_files.iter().chain(authorities).chain(&spec.log_copy).chain(&program) {
        let found = resolve(path).step(format_args!("protect {}", quoted(path)))?;
        fixed.extend(found.links.into_iter().chain([found.path]));
    }
    for path in spec.policy.files.hide.iter().map(|path| &path.0).chain([&state.path]) {
        fixed.extend(resolve(path).step(format_args!("protect {}", quoted(path)))?.links);
    }
    Ok(fixed)
}

fn beneath<P: AsRef<Path>>(top: &Path, paths: impl IntoIterator<Item = P>) -> Vec<OsString> {
    paths.into_iter().filter_map(|path| Some(path.as_ref().strip_prefix(top).ok()?.into())).collect()
}

impl Guards {
    pub fn survey(blueprint: &Blueprint) -> Result<Self> {
        let Blueprint { spec, view, state, .. } = blueprint;
        let protection = protection(spec, view);
        protection.add.iter().try_for_each(|path| crate::view::refuse_pattern("protect", path))?;

        let writable: Vec<_> =
            view.shares.iter().filter(|(_, writable)| **writable).map(|(path, _)| path).collect();
        let take = |top: &&PathBuf| {
            Survey::take(top, protection.clone()).step(format_args!("look through {}", quoted(top)))
        };
        let mut surveys = writable.iter().filter(|top| top.is_dir()).map(take).collect::<Result<Vec<_>>>()?;
        let by_name =
            writable.iter().filter(|top| !view.workspace.iter().any(|workspace| workspace.starts_with(top)));
        let opened = by_name.filter(|top| {
            top.iter().any(is_setting) || protection.add.iter().any(|added| top.starts_with(added))
        });
        let opened = opened.map(|top| (top.to_path_buf(), last_change(top))).collect();
        // A hook in one share may lead into another.
        let elsewhere: Vec<_> = surveys.iter().flat_map(Survey::elsewhere).cloned().collect();
        surveys.iter_mut().for_each(|survey| survey.protect(&elsewhere));

        let is_writable = |path: &Path| writable.iter().any(|top| path.starts_with(top));
        let mut fixed: BTreeSet<_> =
            fixed_paths(spec, view, state)?.into_iter().filter(|path| is_writable(path)).collect();
        fixed.extend(
            elsewhere.into_iter().filter(|path| writable.contains(&path) && !protection.add.contains(path)),
        );
        let mut guards = Self {
            surveys,
            opened,
            locks: BTreeSet::new(),
            pins: BTreeSet::new(),
            fixed,
            gates: BTreeMap::new(),
            held: Vec::new(),
        };
        if blueprint.tier.copies_shares {
            guards.lock(view, is_writable);
        } else {
            for survey in std::mem::take(&mut guards.surveys) {
                guards.add_gate(blueprint, &survey, &protection)?;
            }
        }
        Ok(guards)
    }

    fn lock(&mut self, view: &View, is_writable: impl Fn(&Path) -> bool) {
        self.locks = self
            .surveys
            .iter()
            .flat_map(|survey| survey.locks().chain(survey.sought().filter(|path| !in_packages(path))))
            .chain(self.fixed.iter().cloned())
            .collect();
        self.pins = self.surveys.iter().flat_map(Survey::pins).collect();
        let hidden = view.hidden.iter().filter(|path| path.exists());
        for path in self.fixed.iter().chain(hidden).chain(view.shares.keys()) {
            self.pins.extend(path.ancestors().skip(1).filter(|above| is_writable(above)).map(PathBuf::from));
        }
    }

    fn add_gate(
        &mut self,
        Blueprint { view, state, masks, .. }: &Blueprint,
        survey: &Survey,
        protection: &Protection,
    ) -> Result<()> {
        let (top, repositories) = (survey.top(), survey.repositories().collect::<BTreeSet<_>>());
        let is_known_by_name = |path: &Path| {
            let (above, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
            is_dot_git(name)
                || is_setting(name) && !in_packages(above)
                || repositories.contains(above) && IN_GIT_DIRECTORY.iter().any(|known| name == *known)
        };
        let others = view.shares.keys().filter(|share| *share != top);
        let held = Held::prepare(state, top)?;
        let gate = Gated {
            source: top.into(),
            store: held.store.clone(),
            fixed: beneath(
                top,
                self.fixed.iter().chain(view.hidden.iter().filter(|path| path.exists())).chain(others),
            ),
            protected: beneath(top, survey.sought().filter(|path| !is_known_by_name(path))),
            released: beneath(top, &protection.release),
            masked: beneath(top, masks.files.iter().map(|(path, _)| path)),
            masks: masks.values.clone(),
        };
        self.gates.insert(top.into(), gate);
        let before = held.roots();
        self.held.push((held, before));
        Ok(())
    }

    /// The gated shares, and where the changes that are held for each are.
    pub fn gated(&self) -> impl Iterator<Item = &Held> {
        self.held.iter().map(|(held, _)| held)
    }

    /// Puts the gate before the shares among `entries`, and covers what the sandbox must not see. It is for a tier
    /// whose sandbox has the host's own files.
    pub fn guard(&self, entries: &mut Vec<Entry>, Blueprint { view, masks, .. }: &Blueprint) {
        for entry in
            entries.iter_mut().filter(|entry| matches!(entry.kind, Kind::Host { access: Access::Write, .. }))
        {
            if let Some(gate) = self.gates.get(&entry.path) {
                entry.kind = Kind::Gated(gate.clone().into());
            }
        }
        let files = self
            .fixed
            .iter()
            .filter(|path| view.shares.contains_key(*path) && !self.gates.contains_key(*path));
        entries.extend(files.map(|path| Entry::new(path, Kind::Lock)));
        let ungated = masks.files.iter().filter(|(path, _)| !view.is_writable(path));
        entries.extend(ungated.map(|(path, content)| Entry::new(path, Kind::Cover(content.clone()))));
        entries
            .extend(view.hidden.iter().filter(|path| path.exists()).map(|path| Entry::new(path, Kind::Hide)));
    }

    /// Call it once the sandbox is gone.
    pub fn review(&mut self) -> Vec<Finding> {
        let changed = self.opened.drain(..).filter(|(path, before)| last_change(path) != *before);
        let changed = changed.map(|(path, _)| Finding { path, change: Change::Changed });
        let held = self.held.iter().flat_map(|(held, before)| {
            held.roots().into_iter().filter_map(|(root, time)| {
                // A sandbox sees the host's changes to git's config.
                let is_stale =
                    || !root.ends_with("config") && held.find_conflict(std::slice::from_ref(&root)).is_some();
                let change = if before.get(&root) == Some(&time) {
                    is_stale().then_some(Change::Stale)?
                } else {
                    Change::Held
                };
                Some(Finding { path: held.top.join(root), change })
            })
        });
        self.surveys.drain(..).flat_map(Survey::review).chain(changed).chain(held).collect()
    }
}
