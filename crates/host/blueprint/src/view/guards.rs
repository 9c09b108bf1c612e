//! The protected paths in a sandbox's writable shares.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cofferdam_jail::{Entry, Kind};
use cofferdam_policy::WorkspacePath;
use cofferdam_state::{State, quoted};
use cofferdam_wire::{Failure, Result, Step};
use cofferdam_workspace::{
    Change, Finding, IN_HOME, Protection, Survey, Time, is_setting, last_change, resolve,
};

use super::View;
use crate::Program;
use crate::spec::Spec;

/// Each costs a mount or three.
const MAX_GUARDS: usize = 10_000;

pub struct Guards {
    surveys: Vec<Survey>,
    /// Protected paths that the caller shared writable by name, and when each last changed.
    opened: Vec<(PathBuf, Option<Time>)>,
    /// Read-only.
    pub locks: BTreeSet<PathBuf>,
    /// Not to be renamed or removed.
    pub pins: BTreeSet<PathBuf>,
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

/// What the next launch depends on. No policy releases these.
pub fn fixed_paths(spec: &Spec, state: &State) -> Result<Vec<PathBuf>> {
    let mut fixed = Vec::new();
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

impl Guards {
    pub fn survey(spec: &Spec, view: &View, state: &State) -> Result<Self> {
        let protection = protection(spec, view);
        protection.add.iter().try_for_each(|path| super::refuse_pattern("protect", path))?;

        let mut guards =
            Self { surveys: Vec::new(), opened: Vec::new(), locks: BTreeSet::new(), pins: BTreeSet::new() };
        let writable: Vec<_> =
            view.shares.iter().filter(|(_, writable)| **writable).map(|(path, _)| path).collect();
        for top in writable.iter().filter(|top| top.is_dir()) {
            let survey =
                Survey::take(top, protection.clone()).step(format_args!("look through {}", quoted(top)))?;
            guards.surveys.push(survey);
        }
        let by_name =
            writable.iter().filter(|top| !view.workspace.iter().any(|workspace| workspace.starts_with(top)));
        let opened = by_name.filter(|top| {
            top.iter().any(is_setting) || protection.add.iter().any(|added| top.starts_with(added))
        });
        guards.opened = opened.map(|top| (top.to_path_buf(), last_change(top))).collect();
        // A hook in one share may lead into another.
        let elsewhere: Vec<_> = guards.surveys.iter().flat_map(Survey::elsewhere).cloned().collect();
        for survey in &mut guards.surveys {
            survey.protect(&elsewhere);
            guards.locks.extend(survey.locks());
            guards.pins.extend(survey.pins());
        }
        guards.locks.extend(
            elsewhere.into_iter().filter(|path| writable.contains(&path) && !protection.add.contains(path)),
        );

        let is_writable = |path: &Path| writable.iter().any(|top| path.starts_with(top));
        let mut fixed = fixed_paths(spec, state)?;
        fixed.retain(|path| is_writable(path));
        let hidden = view.hidden.iter().filter(|path| path.exists());
        for path in fixed.iter().chain(hidden).chain(view.shares.keys()) {
            guards
                .pins
                .extend(path.ancestors().skip(1).filter(|above| is_writable(above)).map(PathBuf::from));
        }
        guards.locks.extend(fixed);
        // A share is a mount point already.
        guards.pins.retain(|pin| !view.shares.contains_key(pin));

        let count = guards.locks.len() + guards.pins.len();
        if count > MAX_GUARDS {
            let cause = format!("that takes {count} mounts, and the limit is {MAX_GUARDS}");
            return Err(Failure::new("protect the workspace", cause)
                .remedy("share less, or release a tree with `unprotect` in a policy"));
        }
        Ok(guards)
    }

    /// The mounts that guard the shares, where the sandbox has the host's own files.
    pub fn entries(&self, view: &View) -> impl Iterator<Item = Entry> {
        let hidden = view.hidden.iter().filter(|path| path.exists());
        (self.pins.iter().map(|path| Entry::new(path, Kind::Pin)))
            .chain(self.locks.iter().map(|path| Entry::new(path, Kind::Lock)))
            .chain(hidden.map(|path| Entry::new(path, Kind::Hide)))
    }

    /// Call it once the sandbox is gone.
    pub fn review(&mut self) -> Vec<Finding> {
        let changed = self.opened.drain(..).filter(|(path, before)| last_change(path) != *before);
        let changed = changed.map(|(path, _)| Finding { path, change: Change::Changed });
        self.surveys.drain(..).flat_map(Survey::review).chain(changed).collect()
    }
}
