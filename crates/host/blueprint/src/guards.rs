//! The protected paths in a sandbox's writable shares, and the gate that guards them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use cofferdam_gate::store::HELD;
use cofferdam_gate::{Briefing, Debriefing};
use cofferdam_jail::{Access, Deferred, Entry, Gated, Gating, Jail, Kind};
use cofferdam_policy::WorkspacePath;
use cofferdam_state::held::Held;
use cofferdam_state::{State, quoted};
use cofferdam_wire::{Channel, Result, Step};
use cofferdam_workspace::names::{IN_GIT_DIRECTORY, in_packages, is_dot_git};
use cofferdam_workspace::{
    IN_HOME, Protection, Survey, Time, git_directory, is_setting, last_change, resolve,
};

use crate::blueprint::Blueprint;
use crate::program::Program;
use crate::spec::Spec;
use crate::view::View;

/// The lasting home, as a gate has it for a guest that works on a copy. Nothing in it is protected.
pub fn home_gate(blueprint: &Blueprint) -> Result<Option<Entry>> {
    let Some(home) = blueprint.home.as_ref().filter(|_| blueprint.tier.copies_shares) else {
        return Ok(None);
    };
    let held = Held::prepare(&blueprint.state, &home.files())?;
    let gate = Gated { released: vec!["".into()], ..gate(blueprint, &held) };
    Ok(Some(Entry::new(home.files(), Kind::Gated(gate.into()))))
}

/// What became of a protected path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// The caller shared it writable by name.
    Changed,
    /// The gate has kept the change from the host.
    Held,
    /// The sandbox saw a held change, where the host has a newer file.
    Stale,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Finding {
    pub path: PathBuf,
    pub change: Change,
}

pub struct Guards {
    /// Protected paths that the caller shared writable by name, and when each last changed.
    opened: Vec<(PathBuf, Option<Time>)>,
    /// What no sandbox may change, whatever its tier.
    pub fixed: BTreeSet<PathBuf>,
    gates: BTreeMap<PathBuf, Gated>,
    pub gating: Gating,
    /// What was held for each writable directory at the start.
    held: Vec<(Held, BTreeMap<PathBuf, Time>)>,
    /// Where there is no listener: the layer of each writable directory, and its lock until the sandbox has ended.
    pending: BTreeMap<PathBuf, (Deferred, Option<std::fs::File>)>,
    /// Takes the gate's socket to a survey that is still under way.
    surveyor: Option<mpsc::Sender<OwnedFd>>,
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
    // From a linked worktree, the main one is such another.
    let is_linked = |repository: &&PathBuf| {
        view.workspace
            .iter()
            .any(|top| git_directory(top).canonicalize().is_ok_and(|own| own != **repository))
            && !repository.parent().is_some_and(|main| view.shows(main))
    };
    fixed.extend(
        view.repository
            .iter()
            .filter(is_linked)
            .flat_map(|main| ["HEAD", "index"].map(|name| main.join(name))),
    );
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

/// A hook in one share may lead into another. Returns the protected paths that lie outside some share.
fn cross(surveys: &mut [Survey]) -> Vec<PathBuf> {
    let elsewhere: Vec<_> = surveys.iter().flat_map(Survey::elsewhere).cloned().collect();
    surveys.iter_mut().for_each(|survey| survey.protect(&elsewhere));
    elsewhere
}

/// The paths that the gate would not know for protected by itself.
fn unnamed(survey: &Survey) -> Vec<OsString> {
    let is_known_by_name = |path: &Path| {
        let (above, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
        is_dot_git(name)
            || is_setting(name) && !in_packages(above)
            || IN_GIT_DIRECTORY.iter().any(|known| name == *known)
                && (above.file_name().is_some_and(is_dot_git) || above.join("HEAD").exists())
    };
    beneath(survey.top(), survey.sought().filter(|path| !is_known_by_name(path)))
}

/// `added` are the paths that the policy protects, which the caller may share writable by name.
fn survey_meanwhile(surveys: Vec<Survey>, added: Vec<PathBuf>) -> std::io::Result<mpsc::Sender<OwnedFd>> {
    let (sender, sockets) = mpsc::channel();
    let survey = move || {
        // They are for the supervisor's own thread.
        let _ = cofferdam_sys::signal::block_all();
        let mut surveys: Vec<_> = surveys.into_iter().map(Survey::complete).collect();
        let elsewhere = cross(&mut surveys);
        let protected = |survey: &Survey| {
            let is_whole = elsewhere.iter().any(|path| path == survey.top() && !added.contains(path));
            (survey.top().into(), if is_whole { vec![OsString::new()] } else { unnamed(survey) })
        };
        let found = Briefing::Surveyed(surveys.iter().map(protected).collect());
        // A gate that hears nothing takes every path for protected.
        let _ = sockets.recv().map(|socket| Channel::<Briefing, Debriefing>::new(socket).send(&found));
    };
    std::thread::Builder::new().spawn(survey).map(|_| sender)
}

impl Guards {
    /// With `will_brief`, the walk of the shares need not be over. Call [`Self::brief`] then.
    pub fn survey(blueprint: &Blueprint, will_brief: bool) -> Result<Self> {
        let Blueprint { spec, view, state, tier, masks, .. } = blueprint;
        let protection = protection(spec, view);
        protection.add.iter().try_for_each(|path| crate::view::refuse_pattern("protect", path))?;

        let writable: Vec<_> =
            view.shares.iter().filter(|(_, writable)| **writable).map(|(path, _)| path).collect();
        let (mut held, mut surveys) = (Vec::new(), Vec::new());
        for top in writable.iter().filter(|top| top.is_dir()) {
            let store = Held::prepare(state, top)?;
            let (roots, mut protection) = (store.roots(), protection.clone());
            // The gate may take these from the host before a walk comes to them.
            protection.add.extend(roots.keys().map(|root| top.join(root)));
            surveys.push(Survey::start(top, protection).step(format_args!("look through {}", quoted(top)))?);
            held.push((store, roots));
        }
        let may_show_sockets = !view.shares.is_empty() || !view.installed.is_empty();
        let connects = !tier.has_own_kernel && may_show_sockets && !cofferdam_jail::landlock_guards_sockets();
        let can_listen = !tier.copies_shares
            && (view.reviews || connects || !held.is_empty())
            && cofferdam_jail::can_listen();
        // Whether a single file is shared writable has to be known from the start.
        let is_deferred = will_brief
            && can_listen
            && !surveys.is_empty()
            && surveys.len() == writable.len()
            && !held.iter().any(|(held, _)| held.has_pending());
        if !is_deferred {
            surveys = surveys.into_iter().map(Survey::complete).collect();
        }
        let elsewhere = cross(&mut surveys);

        let by_name =
            writable.iter().filter(|top| !view.workspace.iter().any(|workspace| workspace.starts_with(top)));
        let opened = by_name.filter(|top| {
            top.iter().any(is_setting) || protection.add.iter().any(|added| top.starts_with(added))
        });
        let opened = opened.map(|top| (top.to_path_buf(), last_change(top))).collect();
        let is_writable = |path: &Path| writable.iter().any(|top| path.starts_with(top));
        let mut fixed: BTreeSet<_> =
            fixed_paths(spec, view, state)?.into_iter().filter(|path| is_writable(path)).collect();
        fixed.extend(
            elsewhere.into_iter().filter(|path| writable.contains(&path) && !protection.add.contains(path)),
        );

        let mut gates = BTreeMap::new();
        for (survey, (held, _)) in surveys.iter().zip(&held) {
            let (top, mut gate) = (survey.top(), gate(blueprint, held));
            let others = view.shares.keys().filter(|share| *share != top);
            gate.fixed = beneath(
                top,
                fixed.iter().chain(view.hidden.iter().filter(|path| path.exists())).chain(others),
            );
            (gate.protected, gate.released, gate.awaits_survey) =
                (unnamed(survey), beneath(top, &protection.release), is_deferred);
            gate.masked
                .retain(|path| !gate.released.iter().any(|released| Path::new(path).starts_with(released)));
            gates.insert(top.to_path_buf(), gate);
        }
        let read_only = masks.files.iter().filter_map(|(path, _)| view.share_of(path));
        for top in read_only.filter(|top| !view.is_writable(top) && !view.is_reviewed(top)) {
            let gate = Gated {
                access: Access::Read,
                fixed: vec![OsString::new()],
                ..gate(blueprint, &Held::prepare_read_only(state, top)?)
            };
            gates.insert(top.into(), gate);
        }
        let gating = Gating {
            writes: !held.is_empty() && can_listen,
            renames: view.reviews && can_listen,
            connects: connects && can_listen,
        };
        let surveyor = is_deferred
            .then(|| survey_meanwhile(surveys, protection.add))
            .transpose()
            .step("look through the shares")?;
        Ok(Self { opened, fixed, gates, gating, held, pending: BTreeMap::new(), surveyor })
    }

    /// Whether the sandbox has the host's own directories, and yet can have no gate before them.
    pub fn needs_layers(&self, blueprint: &Blueprint) -> bool {
        !self.held.is_empty() && !self.gating.writes && !blueprint.tier.copies_shares
    }

    /// Gives it a layer over each in place of the gate.
    pub fn add_layers(&mut self, blueprint: &Blueprint) -> Result<()> {
        for (held, _) in &self.held {
            let ((layer, lock), masks) = (held.add_pending(&blueprint.id)?, blueprint.masks_in(&held.top));
            let deferred = Deferred {
                source: held.top.clone(),
                store: held.store.clone(),
                held: HELD.into(),
                layer,
                masks,
            };
            self.pending.insert(held.top.clone(), (deferred, Some(lock)));
        }
        Ok(())
    }

    /// Whether a layer waits, and all is known that a gate needs to replay it.
    pub fn can_replay(&self) -> bool {
        self.gates.values().all(|gate| !gate.awaits_survey) && self.gated().any(Held::has_pending)
    }

    pub fn has_layers(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Call it once the sandbox is gone. A gate can then replay the layers.
    pub fn release_layers(&mut self) {
        self.pending.values_mut().for_each(|(_, lock)| *lock = None);
    }

    /// Has the jail's gate told of the survey, once that is over.
    pub fn brief(&mut self, jail: &mut Jail) {
        if let Some((surveyor, socket)) =
            self.surveyor.take().and_then(|surveyor| Some((surveyor, jail.gate.take()?)))
        {
            let _ = surveyor.send(socket);
        }
    }

    /// The writable directories, and where the changes that are held for each are.
    pub fn gated(&self) -> impl Iterator<Item = &Held> {
        self.held.iter().map(|(held, _)| held)
    }

    pub fn gate_of(&self, share: &Path) -> Option<Kind> {
        self.gates.get(share).map(|gate| Kind::Gated(gate.clone().into()))
    }

    /// Puts the gate before the shares among `entries`, and covers what the sandbox must not see.
    pub fn guard(&self, entries: &mut Vec<Entry>, Blueprint { view, .. }: &Blueprint) {
        for entry in entries.iter_mut().filter(|entry| matches!(entry.kind, Kind::Host { .. })) {
            let layer = self.pending.get(&entry.path).map(|(layer, _)| Kind::Deferred(layer.clone()));
            if let Some(gate) = layer.or_else(|| self.gate_of(&entry.path)) {
                entry.kind = gate;
            }
        }
        let files = self
            .fixed
            .iter()
            .filter(|path| view.shares.contains_key(*path) && !self.gates.contains_key(*path));
        entries.extend(files.map(|path| Entry::new(path, Kind::Lock)));
        let sockets = self
            .gating
            .connects
            .then(datagram_sockets)
            .into_iter()
            .flatten()
            .filter(|path| view.shows(path) || view.is_installed(path));
        let hidden = view.hidden.iter().filter(|path| path.exists()).cloned();
        entries.extend(sockets.chain(hidden).map(|path| Entry::new(path, Kind::Hide)));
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
        changed.chain(held).collect()
    }
}

/// A gate that protects only by name.
pub(crate) fn gate(Blueprint { id, spec, view, masks, .. }: &Blueprint, Held { top, store }: &Held) -> Gated {
    let masked = masks.files.iter().map(|(path, _)| path).filter(|path| view.share_of(path) == Some(top));
    Gated {
        source: top.clone(),
        store: store.clone(),
        access: Access::Write,
        sandbox: (id.clone(), spec.name.clone()),
        awaits_survey: false,
        fixed: Vec::new(),
        protected: Vec::new(),
        released: Vec::new(),
        masked: beneath(top, masked),
        masks: masks.values.clone(),
    }
}

/// The host's Unix sockets that take a message with no connection, which the gate therefore never hears of.
fn datagram_sockets() -> Vec<PathBuf> {
    let table = std::fs::read("/proc/net/unix").unwrap_or_default();
    let path = |line: &[u8]| {
        let mut fields = line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty());
        let start = line.iter().position(|byte| *byte == b'/').filter(|_| fields.nth(4) == Some(b"0002"))?;
        Path::new(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(&line[start..]))
            .canonicalize()
            .ok()
    };
    let is_socket = |path: &PathBuf| {
        path.metadata().is_ok_and(|found| std::os::unix::fs::FileTypeExt::is_socket(&found.file_type()))
    };
    table.split(|byte| *byte == b'\n').filter_map(path).filter(is_socket).collect()
}
