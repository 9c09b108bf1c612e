//! New sandboxes: from a template, from a snapshot, or as forks.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use cofferdam_api::operation::{Forks, MAX_FORKS, NewSandbox};
use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{BASE, INTERPRETER_TEMPLATE, NetworkRequest, Sizing, log, reply};
use cofferdam_blueprint::Spec;
use cofferdam_policy::{Network, Policy};
use cofferdam_state::Depth;
use cofferdam_supervisor::Handle;
use cofferdam_wire::Step;
use serde_json::{Value, json};

use crate::ceiling::check_same;
use crate::expiry::check_retention;
use crate::lifecycle::{check_not_frozen, record_call};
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
        self.check_trusted(&snapshot.id, &snapshot.build)?;
        let build = snapshot.build.clone();
        check_same(sizing, &build).map(|()| (Some(snapshot), build))
    }

    /// Hold a promise for it. A snapshot is given by its sandbox's id, and its name there.
    pub fn launch(&self, tenant: &str, snapshot: Option<(&str, &str)>, policy: Policy) -> Answer<Handle> {
        let Some((sandbox, name)) = snapshot else {
            let spec = Spec {
                policy,
                emulate: self.settings.emulate,
                tenant: Some(tenant.into()),
                is_served: true,
                ..Spec::default()
            };
            return Ok(Handle::create(&spec)?.0);
        };
        let parent = Handle::find(sandbox)?;
        if parent.isolation() != policy.isolation {
            return Err(Refusal(
                409,
                format!("that template was made on the tier {}; make it again", parent.isolation()),
            ));
        }
        let mut forks = parent.fork(Some(name), Depth::Whole, vec![None], Some(&policy))?;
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

        let promise = self.promise(account, build.usage()).map_err(|refusal| match &snapshot {
            Some(snapshot) => self.unless_moving(&snapshot.id, refusal),
            None => refusal,
        })?;
        let (lists, place) = (policy.network.clone(), snapshot.as_ref().map(Snapshot::place));
        let handle = self.launch(&account.tenant, place, policy)?;
        let rests_as = if new.auto_pause_memory == Some(false) { State::Stored } else { State::Paused };
        let facts = Facts {
            metadata: new.metadata.unwrap_or_default(),
            rests_as: new.auto_pause.unwrap_or(false).then_some(rests_as),
            resumes_on_traffic: new.auto_resume.is_some_and(|resume| resume.enabled == Some(true)),
            retention_seconds,
            ..describe(&handle, build, template, network)
        };
        let arrival =
            Arrival { call: "create", seconds: new.timeout.unwrap_or(300), lists: &lists, _room: promise };
        Ok(reply::json(201, &self.admit(account, handle, facts, arrival)?))
    }

    pub fn fork(&self, account: &Account, parent: &Sandbox, &Forks { count, timeout }: &Forks) -> Answer {
        let _turn = self.take_turn(parent)?;
        let (mut facts, count) = (parent.facts(), count.unwrap_or(1));
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Refusal::bad(format!("count is from 1 to {MAX_FORKS}")));
        }
        facts.check_running()?;
        check_not_frozen(&parent.handle)?;
        self.check_trusted(&self.public_id(&facts), &facts.build)?;
        let policy = self.policy_for(&mut facts.build, &facts.network)?;
        let promises =
            (0..count).map(|_| self.promise(account, facts.build.usage())).collect::<Answer<Vec<_>>>()?;
        let admit = |(handle, promise): (Handle, _)| {
            let own = describe(&handle, facts.build.clone(), facts.template.clone(), facts.network.clone());
            let arrival = Arrival {
                call: "fork",
                seconds: timeout.unwrap_or(15),
                lists: &policy.network,
                _room: promise,
            };
            self.admit(account, handle, Facts { metadata: facts.metadata.clone(), ..own }, arrival)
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

    fn admit(&self, account: &Account, handle: Handle, facts: Facts, arrival: Arrival<'_>) -> Answer<Value> {
        record_call(&handle, account, arrival.call);
        let started = self.start_service(&handle, &facts.build).and_then(|()| Ok(Tokens::new(&account.key)?));
        let tokens = started.inspect_err(|_| drop(handle.remove(true)))?;
        // E2B has it listening from the start. If the template cannot run it, the first cell says why.
        if facts.template == INTERPRETER_TEMPLATE {
            let _ = self.start_interpreter(&handle, &facts.build);
        }
        // Its time starts once its tenant can use it.
        let started = SystemTime::now();
        let ends = facts.expires.min(started + Duration::from_secs(arrival.seconds.into()));
        let told = self.brief(&facts, &tokens);
        let fields = json!({ "key": account.key_id, "template": facts.template });
        let sandbox = self.add(handle, Facts { tokens: vec![tokens], started, ends, ..facts })?;
        log::info("sandbox.start", "the sandbox has started", sandbox.about(fields));
        self.catch_up_with_terms(&sandbox, arrival.lists);
        Ok(told)
    }
}

/// How a sandbox has come to be.
struct Arrival<'a> {
    call: &'static str,
    /// Until its end.
    seconds: u32,
    /// The network that it was launched with.
    lists: &'a Network,
    _room: Reservation<'a>,
}

fn describe(handle: &Handle, build: Build, template: String, network: NetworkRequest) -> Facts {
    Facts {
        id: handle.id().into(),
        build,
        template,
        metadata: BTreeMap::new(),
        network,
        tokens: Vec::new(),
        started: SystemTime::now(),
        ends: handle.expires(),
        expires: handle.expires(),
        state: State::Running,
        rests_as: None,
        resumes_on_traffic: false,
        retention_seconds: None,
        retained_since: None,
        is_displaced: false,
        public_id: None,
    }
}
