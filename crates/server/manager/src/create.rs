//! New sandboxes: from a template, from a snapshot, or as forks.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use cofferdam_api::operation::{Forks, MAX_FORKS, NewSandbox};
use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{BASE, NetworkRequest, Sizing, reply};
use cofferdam_blueprint::Spec;
use cofferdam_policy::Policy;
use cofferdam_state::Depth;
use cofferdam_supervisor::Handle;
use cofferdam_wire::Step;
use serde_json::{Value, json};

use crate::ceiling::check_same;
use crate::expiry::check_retention;
use crate::lifecycle::check_not_frozen;
use crate::quota::{Account, Reservation};
use crate::records::{Build, Facts, Snapshot, State, Tokens};
use crate::state::{Sandbox, Server};
const MAX_TEXT_BYTES: usize = 64 << 10;

/// Of metadata or of variables.
pub(crate) fn check_text(pairs: &BTreeMap<String, String>) -> Answer<()> {
    let bytes: usize = pairs.iter().map(|(name, value)| name.len() + value.len()).sum();
    (bytes <= MAX_TEXT_BYTES)
        .then_some(())
        .ok_or_else(|| Refusal::bad("metadata and variables may each have 64 KiB at most"))
}

pub(crate) fn check_variable(name: &str, value: &str) -> Answer<()> {
    let is_fit = !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0');
    is_fit.then_some(()).ok_or_else(|| Refusal::bad("a variable has no name, or has NUL, or `=` in its name"))
}

impl Server {
    /// Where a sandbox of this template comes from.
    pub fn source(&self, tenant: &str, template: &str, sizing: Sizing) -> Answer<(Option<Snapshot>, Build)> {
        let Some(snapshot) = self.find_snapshot(tenant, template) else {
            return Ok((None, self.new_build(tenant, template, sizing)?));
        };
        let build = snapshot.build.clone();
        check_same(sizing, &build).map(|()| (Some(snapshot), build))
    }

    /// Hold a promise for it.
    pub fn launch(&self, tenant: &str, snapshot: Option<&Snapshot>, policy: Policy) -> Answer<Handle> {
        let Some(snapshot) = snapshot else {
            let spec = Spec {
                policy,
                emulate: self.settings.emulate,
                tenant: Some(tenant.into()),
                is_served: true,
                ..Spec::default()
            };
            return Ok(Handle::create(&spec)?.0);
        };
        let parent = Handle::find(&snapshot.sandbox)?;
        if parent.isolation() != policy.isolation {
            return Err(Refusal(
                409,
                format!("that template was made on the tier {}; make it again", parent.isolation()),
            ));
        }
        let mut forks = parent.fork(Some(&snapshot.id), Depth::Whole, vec![None], Some(&policy))?;
        Ok(forks.pop().ok_or("none started").step("fork")?)
    }

    pub fn create(&self, account: &Account, new: NewSandbox, sizing: Sizing) -> Answer {
        new.metadata.iter().try_for_each(check_text)?;
        new.env_vars.iter().flatten().try_for_each(|(name, value)| check_variable(name, value))?;
        let retention_seconds = check_retention(new.paused_retention_seconds)?;
        let template = new.template.clone().unwrap_or_else(|| BASE.into());
        let mut network = new.network.clone().unwrap_or_default();
        network.allow_internet_access = new.allow_internet_access.or(network.allow_internet_access);
        let (snapshot, mut build) = self.source(&account.tenant, &template, sizing)?;
        let policy = self.policy_for(&mut build, &network)?;
        build.variables.extend(new.env_vars.clone().unwrap_or_default());
        check_text(&build.variables)?;

        let promise = self.promise(account, build.usage())?;
        let handle = self.launch(&account.tenant, snapshot.as_ref(), policy)?;
        let rests_as = if new.auto_pause_memory == Some(false) { State::Stored } else { State::Paused };
        let facts = Facts {
            metadata: new.metadata.unwrap_or_default(),
            rests_as: new.auto_pause.unwrap_or(false).then_some(rests_as),
            resumes_on_traffic: new.auto_resume.is_some_and(|resume| resume.enabled == Some(true)),
            retention_seconds,
            ..describe(&handle, build, template, network, new.timeout.unwrap_or(300))
        };
        Ok(reply::json(201, &self.admit(account, handle, facts, promise)?))
    }

    pub fn fork(&self, account: &Account, parent: &Sandbox, &Forks { count, timeout }: &Forks) -> Answer {
        let _turn = self.take_turn(parent)?;
        let (mut facts, count) = (parent.facts(), count.unwrap_or(1));
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Refusal::bad(format!("count is from 1 to {MAX_FORKS}")));
        }
        facts.check_running()?;
        check_not_frozen(&parent.handle)?;
        let policy = self.policy_for(&mut facts.build, &facts.network)?;
        let promises =
            (0..count).map(|_| self.promise(account, facts.build.usage())).collect::<Answer<Vec<_>>>()?;
        let admit = |(handle, promise): (Handle, _)| {
            let own = describe(
                &handle,
                facts.build.clone(),
                facts.template.clone(),
                facts.network.clone(),
                timeout.unwrap_or(15),
            );
            self.admit(account, handle, Facts { metadata: facts.metadata.clone(), ..own }, promise)
        };
        let forks = parent
            .handle
            .fork(None, Depth::Whole, vec![None; count], Some(&policy))?
            .into_iter()
            .zip(promises)
            .map(admit);
        let told = forks.map(|fork| {
            fork.map_or_else(
                |Refusal(code, message)| json!({ "error": { "code": code, "message": message } }),
                |fork| json!({ "sandbox": fork }),
            )
        });
        Ok(reply::json(201, &told.collect()))
    }

    fn admit(
        &self,
        account: &Account,
        handle: Handle,
        facts: Facts,
        _room: Reservation<'_>,
    ) -> Answer<Value> {
        let started = self.start_service(&handle, &facts.build).and_then(|()| Ok(Tokens::new(&account.key)?));
        let tokens = started.inspect_err(|_| drop(handle.remove(true)))?;
        let told = self.brief(&facts, &tokens);
        Ok(self.add(handle, Facts { tokens: vec![tokens], ..facts }).map(|_| told)?)
    }
}

fn describe(handle: &Handle, build: Build, template: String, network: NetworkRequest, seconds: u32) -> Facts {
    let started = SystemTime::now();
    Facts {
        id: handle.id().into(),
        build,
        template,
        metadata: BTreeMap::new(),
        network,
        tokens: Vec::new(),
        started,
        ends: handle.expires().min(started + Duration::from_secs(seconds.into())),
        expires: handle.expires(),
        state: State::Running,
        rests_as: None,
        resumes_on_traffic: false,
        retention_seconds: None,
        retained_since: None,
    }
}
