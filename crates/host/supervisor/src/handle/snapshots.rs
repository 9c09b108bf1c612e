//! Snapshots, rollbacks and forks.

use cofferdam_policy::Policy;
use cofferdam_state::registry::Use;
use cofferdam_state::snapshot::{Depth, Listed};
use cofferdam_state::{registry, snapshot};
use cofferdam_wire::{Failure, Result, Step};

use super::{Handle, out_of_turn, start_warden};
use crate::protocol::{ControlRequest, ControlResponse, StartRequest};

impl Handle {
    pub fn snapshot(&self, name: &str, depth: Depth) -> Result<()> {
        let _turn = self.folder.take_turn(Use::Shared)?;
        self.save(name, depth)
    }

    fn save(&self, name: &str, depth: Depth) -> Result<()> {
        self.ask_on(&self.connect()?, &self.guarded(ControlRequest::Snapshot(Some(name.into()), depth)))
            .map(drop)
    }

    pub fn snapshots(&self) -> Vec<Listed> {
        snapshot::list(&self.folder)
    }

    pub fn remove_snapshot(&self, name: &str) -> Result<()> {
        snapshot::remove(&self.folder, &registry::check_name(name).step("remove the snapshot")?)
    }

    /// What a salvage would get of a snapshot's files, in words, unless they are intact.
    pub fn assess_damage(&self, name: &str) -> Result<Option<String>> {
        snapshot::assess_damage(&self.folder, name, self.tier().copies_shares)
    }

    /// A stopped sandbox starts again, with the caller's environment. Returns lines for the caller.
    pub fn roll_back(&self, name: &str, depth: Depth) -> Result<Vec<String>> {
        let _turn = self.folder.take_turn(Use::Alone)?;
        let lines = if depth == Depth::Salvage { self.prepare_salvage(name)? } else { Vec::new() };
        if self.folder.is_alive()? {
            self.order(&self.guarded(ControlRequest::Rollback(name.into(), depth)))?;
        } else {
            let revive = StartRequest::Revive { id: self.id().into(), snapshot: name.into(), depth };
            start_warden(&revive, Some(&self.record.directory), None)?;
        }
        Ok(lines)
    }

    /// Part of a snapshot must not take the place of work that is whole.
    fn prepare_salvage(&self, name: &str) -> Result<Vec<String>> {
        let (Some(damage), title) = (self.assess_damage(name)?, self.title()) else { return Ok(Vec::new()) };
        let fork = format!(
            "`cofferdam fork {title} --snapshot {name} --salvage` gets what is left in another sandbox"
        );
        if self.may_hold_changes() && self.count_changes() != Ok(0) {
            return Err(Failure::new(
                "roll back",
                format_args!("{damage}, and {title} has unapplied changes that are whole"),
            )
            .remedy(fork));
        }
        if !self.folder.is_alive()? {
            return Ok(vec![damage]);
        }
        let taken = self.snapshots();
        let mut names = (1..).map(|number| format!("before-salvage-{number}"));
        let kept = names.find(|name| taken.iter().all(|listed| listed.name != *name)).unwrap_or_default();
        self.save(&kept, Depth::FilesOnly)
            .map_err(|failure| failure.detail(&format!("\ncofferdam: {fork}")))?;
        Ok(vec![damage, format!("the files that {title} had are in the snapshot {kept}")])
    }

    /// For a caller who may not start a sandbox that has stopped.
    pub fn roll_back_running(&self, name: &str) -> Result<()> {
        let _turn = self.folder.take_turn(Use::Alone)?;
        self.order(&self.guarded(ControlRequest::Rollback(name.into(), Depth::Whole))).map(drop)
    }

    /// Starts a fork for each name, all from one snapshot: the one that is named, or else one of this moment.
    /// Under a `policy` that differs from this one's in more than `allow` and `deny`, they get only the files.
    /// After an error there is none.
    pub fn fork(
        &self,
        snapshot: Option<&str>,
        depth: Depth,
        names: Vec<Option<String>>,
        policy: Option<&Policy>,
    ) -> Result<Vec<Self>> {
        let _turn = self.folder.take_turn(Use::Shared)?;
        let depth = policy.map_or(Ok(depth), |policy| self.depth_under(policy, depth))?;
        let policy = policy.map(serde_json::to_string).transpose().step("store the fork's policy")?;
        let line = (snapshot.is_none() || self.folder.is_alive()?).then(|| self.connect()).transpose()?;
        let environment =
            match line.as_ref().map(|line| self.ask_on(line, &ControlRequest::Environment)).transpose()? {
                Some((ControlResponse::Environment(environment), _)) => Some(environment),
                _ => None,
            };
        let snapshot = match (snapshot, &line) {
            (None, Some(line)) => {
                match self.ask_on(line, &self.guarded(ControlRequest::Snapshot(None, depth)))? {
                    (ControlResponse::Text(name), _) => name,
                    _ => return Err(out_of_turn()),
                }
            }
            (name, _) => name.unwrap_or_default().into(),
        };
        let mut forks = Vec::new();
        for name in names {
            let fork = StartRequest::Fork {
                parent: self.id().into(),
                name,
                snapshot: snapshot.clone(),
                depth,
                policy: policy.clone(),
            };
            let started = start_warden(&fork, Some(&self.record.directory), environment.as_ref())
                .and_then(Self::started);
            forks.push(
                started.inspect_err(|_| forks.iter().for_each(|fork: &Self| drop(fork.remove(true))))?.0,
            );
        }
        Ok(forks)
    }

    fn depth_under(&self, policy: &Policy, depth: Depth) -> Result<Depth> {
        let own = &self.record.policy;
        if own.isolation != policy.isolation {
            return Err(Failure::new("restore the snapshot", "it is of another tier")
                .remedy(format!("use --isolation {}", own.isolation)));
        }
        Ok(if depth != Depth::Whole || can_share_memory(own, policy) { depth } else { Depth::FilesOnly })
    }
}

/// Whether processes that ran under one policy may go on under the other.
pub fn can_share_memory(earlier: &Policy, later: &Policy) -> bool {
    let mut earlier = earlier.clone();
    (earlier.network.allow, earlier.network.deny) = (later.network.allow.clone(), later.network.deny.clone());
    earlier.limits.log = later.limits.log;
    earlier == *later
}
