//! Snapshots, which E2B treats as templates. Each stays in the folder of the sandbox that it was taken of.

use std::time::{SystemTime, UNIX_EPOCH};

use cofferdam_api::page::Paging;
use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{Usage, lock, reply};
use cofferdam_state::{Depth, state_directory};
use cofferdam_supervisor::Handle;
use serde_json::{Value, json};

use crate::lifecycle::check_not_frozen;
use crate::quota::Account;
use crate::records::{Build, Snapshot};
use crate::state::{Sandbox, Server};
use crate::store::Table;

/// What one counts for at least, so that their number is bounded too.
pub(crate) const MIN_BYTES: u64 = 16 << 20;

impl Snapshot {
    fn new(handle: &Handle, id: &str, names: Vec<String>, build: Build) -> Self {
        let bytes = handle
            .snapshots()
            .iter()
            .find(|listed| listed.name == id)
            .map_or(0, |listed| listed.bytes)
            .max(MIN_BYTES);
        Self {
            id: id.into(),
            sandbox: handle.id().into(),
            names,
            build,
            bytes,
            created: SystemTime::now(),
            is_built: false,
            template: None,
            public_sandbox: None,
        }
    }

    /// Its sandbox's id, and its name there.
    pub(crate) fn place(&self) -> (&str, &str) {
        (&self.sandbox, &self.id)
    }

    fn describe(&self) -> Value {
        json!({ "snapshotID": self.id, "names": self.names })
    }
}

impl Server {
    /// By its id, or the newest of that name. A template with no default build stands for its newest.
    pub fn find_snapshot(&self, tenant: &str, wanted: &str) -> Option<Snapshot> {
        let wanted = wanted.strip_suffix(":default").unwrap_or(wanted);
        let is_wanted = |snapshot: &&Snapshot| {
            snapshot.build.tenant == tenant
                && (snapshot.id == wanted || snapshot.names.iter().any(|name| name == wanted))
        };
        let found = lock(&self.snapshots).iter().rfind(is_wanted).cloned();
        found.filter(|found| self.still_has(found)).or_else(|| self.builds_of(tenant, wanted).pop())
    }

    /// Drops the row of one that the operator has removed.
    pub(crate) fn still_has(&self, snapshot: &Snapshot) -> bool {
        let is_gone = state_directory("sandboxes")
            .is_ok_and(|folders| folders.join(&snapshot.sandbox).try_exists().is_ok_and(|exists| !exists));
        !is_gone || self.drop_snapshot(snapshot).is_err()
    }

    pub fn take_snapshot(
        &self,
        account: &Account,
        sandbox: &Sandbox,
        name: Option<String>,
        keeps_memory: bool,
    ) -> Answer {
        let _turn = self.take_turn(sandbox)?;
        let (facts, id) = (sandbox.facts(), self.new_id("snapshot")?);
        facts.check_running()?;
        check_not_frozen(&sandbox.handle)?;
        self.check_trusted(&self.public_id(&facts), &facts.build)?;
        drop(self.promise(account, Usage { disk: MIN_BYTES, ..Usage::default() })?);
        name.iter().try_for_each(|name| self.check_free_name(&account.tenant, name))?;
        let names = name.into_iter().collect();
        sandbox.handle.snapshot(&id, if keeps_memory { Depth::Whole } else { Depth::FilesOnly })?;
        let snapshot = Snapshot {
            public_sandbox: facts.public_id,
            ..Snapshot::new(&sandbox.handle, &id, names, facts.build)
        };
        self.keep(account, &snapshot).map(|()| reply::json(201, &snapshot.describe()))
    }

    fn keep(&self, account: &Account, snapshot: &Snapshot) -> Answer<()> {
        let keep = || {
            let _room = self.promise(account, Usage { disk: snapshot.bytes, ..Usage::default() })?;
            lock(&self.store).put(Table::Snapshots, &snapshot.id, snapshot)?;
            lock(&self.snapshots).push(snapshot.clone());
            Ok(())
        };
        keep().inspect_err(|_| drop(self.drop_snapshot(snapshot)))
    }

    /// Earlier builds go, once later ones have taken all their names.
    pub fn keep_template(
        &self,
        account: &Account,
        handle: &Handle,
        id: &str,
        names: &[String],
        build: Build,
    ) -> Answer<()> {
        let template = Some(crate::templates::template_in(names).into());
        self.keep(
            account,
            &Snapshot { is_built: true, template, ..Snapshot::new(handle, id, names.into(), build) },
        )?;
        let (all, mut taken) = (lock(&self.snapshots).clone(), std::collections::BTreeSet::new());
        for template in
            all.iter().rev().filter(|other| other.is_built && other.build.tenant == account.tenant)
        {
            // One that has lost its tags to a move stays, to be tagged again or deleted.
            let own = template.names.iter().filter(|name| taken.insert(*name)).count();
            if own == 0 && template.names.iter().any(|name| names.contains(name)) {
                self.drop_snapshot(template)?;
            }
        }
        Ok(())
    }

    pub fn list_snapshots(
        &self,
        account: &Account,
        sandbox: Option<String>,
        name: Option<String>,
        paging: &Paging,
    ) -> reply::Reply {
        let is_wanted = |snapshot: &&Snapshot| {
            snapshot.build.tenant == account.tenant
                && !snapshot.is_built
                && sandbox.as_ref().is_none_or(|id| *id == self.public_sandbox_of(snapshot))
                && name.as_ref().is_none_or(|name| snapshot.names.contains(name))
        };
        let item = |snapshot: &Snapshot| {
            (snapshot.created.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos(), snapshot.describe())
        };
        let items = lock(&self.snapshots).iter().filter(is_wanted).map(item).collect();
        paging.reply(items)
    }

    pub(crate) fn public_sandbox_of(&self, snapshot: &Snapshot) -> String {
        snapshot.public_sandbox.clone().unwrap_or_else(|| self.tagged(&snapshot.sandbox))
    }

    /// A template's bare name stands for all its builds, and for its cached steps.
    pub fn delete_template(&self, account: &Account, wanted: &str) -> Answer {
        if self.cancel_build(account, wanted)? {
            return Ok(reply::done());
        }
        let found = self.find_snapshot(&account.tenant, wanted);
        if let Some(build) = found.as_ref().filter(|build| wanted.contains(':') && build.names.len() > 1) {
            // Its other tags still lead to it.
            let (template, name) =
                (build.template_name().unwrap_or_default(), wanted.trim_end_matches(":default"));
            return self.move_names(account, template, &[name.into()], None).map(|()| reply::done());
        }
        let all = match found {
            Some(one) if !one.is_built || one.template_name() != Some(wanted) => vec![one],
            _ => self.builds_of(&account.tenant, wanted),
        };
        if all.is_empty() {
            return Err(Refusal::missing("template"));
        }
        for snapshot in &all {
            self.withdraw(&snapshot.id).and_then(|()| self.drop_snapshot(snapshot))?;
        }
        if let Some(name) =
            all[0].template_name().filter(|name| self.builds_of(&account.tenant, name).is_empty())
        {
            self.prune_steps(|step| step.build.tenant == account.tenant && step.template == name)?;
        }
        Ok(reply::done())
    }

    pub(crate) fn drop_snapshot(&self, snapshot: &Snapshot) -> Answer<()> {
        // The operator may have removed it already. What is still on the disk must go on counting.
        if let Some(handle) = Handle::find(&snapshot.sandbox)
            .ok()
            .filter(|handle| handle.snapshots().iter().any(|listed| listed.name == snapshot.id))
        {
            handle.remove_snapshot(&snapshot.id)?;
        }
        lock(&self.snapshots).retain(|other| other.id != snapshot.id);
        Ok(lock(&self.store).delete(Table::Snapshots, &snapshot.id)?)
    }
}
