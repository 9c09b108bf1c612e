//! The server's sandboxes, and what it knows of each beyond what its warden does.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{NetworkRequest, Tenant, Usage, lock};
use cofferdam_state::state_directory;
use cofferdam_supervisor::Handle;
use cofferdam_wire::{Failure, Result, Step, random_hex};
use serde::{Deserialize, Serialize};

use crate::access::Tokens;
use crate::builds::Job;
use crate::member::Member;
use crate::quota::QuotaLedger;
use crate::settings::Settings;
use crate::snapshots;
use crate::snapshots::Snapshot;
use crate::store::{Store, Table};
use crate::streams::Streams;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum State {
    Running,
    /// Its processes are held still.
    Paused,
    /// Only a snapshot of its files is left.
    Stored,
}

/// What a sandbox passes on to its forks and snapshots. This and [`Facts`] are stored, so fields are only added.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Build {
    pub tenant: String,
    /// The template whose policy is its ceiling.
    pub origin: String,
    pub variables: BTreeMap<String, String>,
    pub cpus: u64,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub has_sudo: bool,
    /// These four come from a template's build.
    pub user: Option<String>,
    pub directory: Option<String>,
    pub start_command: Option<String>,
    pub ready_command: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Facts {
    pub id: String,
    pub build: Build,
    /// As it was asked for.
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    #[serde(rename = "wishes")]
    pub network: NetworkRequest,
    pub tokens: Vec<Tokens>,
    pub started: SystemTime,
    pub ends: SystemTime,
    /// By the policy's timeout. No pause puts it off.
    pub expires: SystemTime,
    pub state: State,
    /// The state that it takes at its end, if it is not to be killed.
    pub rests_as: Option<State>,
    pub resumes_on_traffic: bool,
    /// How long it is kept once it is paused, if not until it expires.
    pub retention_seconds: Option<u32>,
    /// When that time began.
    pub retained_since: Option<SystemTime>,
}

pub(crate) struct Sandbox {
    pub handle: Handle,
    facts: Mutex<Facts>,
    /// Held through each change of state.
    pub turn: Mutex<()>,
    /// A thread is seeing to its end, and has the next turn.
    pub is_ending: std::sync::atomic::AtomicBool,
    /// When its files last could not be saved.
    pub last_failure: Mutex<Option<Instant>>,
}

impl Sandbox {
    pub fn facts(&self) -> Facts {
        lock(&self.facts).clone()
    }

    pub fn look<T>(&self, read: impl FnOnce(&Facts) -> T) -> T {
        read(&lock(&self.facts))
    }
}

pub(crate) struct Server {
    pub settings: Settings,
    /// If it is a node of a fleet.
    pub member: Option<Member>,
    pub capacity: Usage,
    pub store: Mutex<Store>,
    /// A second connection, so that checking a key never waits for a write.
    pub keys: Mutex<Store>,
    pub streams: Streams,
    sandboxes: Mutex<BTreeMap<String, Arc<Sandbox>>>,
    pub snapshots: Mutex<Vec<Snapshot>>,
    pub builds: Mutex<Vec<Job>>,
    pub ledger: Mutex<QuotaLedger>,
    pub taint_unreadable_since: Mutex<Option<Instant>>,
    /// The words that start Cofferdam's own binary in a sandbox.
    pub program: Vec<String>,
    _alone: File,
}

impl Server {
    pub fn open(settings: Settings) -> Result<Self> {
        let alone = File::open(state_directory("server")?).step("open the server's directory")?;
        alone.try_lock().map_err(|_| {
            Failure::new("serve", "another server has this state directory").remedy("set COFFERDAM_HOME")
        })?;
        let store = Store::open_to_serve()?;
        Ok(Self {
            member: settings.fleet.as_ref().map(Member::new),
            capacity: settings.capacity(),
            settings,
            snapshots: Mutex::new(store.all(Table::Snapshots)?),
            store: Mutex::new(store),
            keys: Mutex::new(Store::open()?),
            streams: Streams::default(),
            sandboxes: Mutex::default(),
            builds: Mutex::default(),
            ledger: Mutex::default(),
            taint_unreadable_since: Mutex::default(),
            program: cofferdam_blueprint::portable_program(cofferdam_blueprint::served::PROGRAM)?.1,
            _alone: alone,
        })
    }

    pub fn terms(&self, tenant: &str) -> Tenant {
        self.member.as_ref().map_or_else(|| self.settings.tenancy.of(tenant), |member| member.terms(tenant))
    }

    /// For a snapshot or a template.
    pub fn new_id(&self, kind: &str) -> Result<String> {
        Ok(self.public_id(&format!("{kind}-{}", random_hex(10)?)))
    }

    /// In a fleet, it ends with the node's tag.
    pub fn public_id(&self, id: &str) -> String {
        format!("{id}{}", self.tag())
    }

    fn tag(&self) -> &str {
        self.member.as_ref().map_or("", |member| &member.tag)
    }

    pub fn by_public_id(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.by_id(id.strip_suffix(self.tag())?)
    }

    pub fn insert(&self, handle: Handle, facts: Facts) -> Arc<Sandbox> {
        let sandbox = Arc::new(Sandbox {
            handle: handle.delegated(),
            facts: Mutex::new(facts),
            turn: Mutex::default(),
            is_ending: false.into(),
            last_failure: Mutex::default(),
        });
        lock(&self.sandboxes).insert(sandbox.handle.id().into(), Arc::clone(&sandbox));
        sandbox
    }

    pub fn add(&self, handle: Handle, facts: Facts) -> Result<Arc<Sandbox>> {
        let stored = lock(&self.store).put_lightly(Table::Sandboxes, &facts.id, &facts);
        stored.inspect_err(|_| drop(handle.remove(true))).map(|()| self.insert(handle, facts))
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.sandboxes).values().cloned().collect()
    }

    /// Whoever's it is.
    pub fn by_id(&self, id: &str) -> Option<Arc<Sandbox>> {
        lock(&self.sandboxes).get(id).cloned()
    }

    pub fn owned(&self, tenant: &str, id: &str) -> Answer<Arc<Sandbox>> {
        let own = self.by_public_id(id).filter(|sandbox| sandbox.look(|facts| facts.build.tenant == tenant));
        own.filter(|sandbox| self.is_there(sandbox)).ok_or_else(|| Refusal::missing("sandbox"))
    }

    /// Forgets one that has ended by itself, as after an alert.
    pub fn is_there(&self, sandbox: &Sandbox) -> bool {
        let Ok(_turn) = sandbox.turn.try_lock() else { return true };
        let is_there =
            sandbox.look(|facts| facts.state == State::Stored) || sandbox.handle.is_alive().unwrap_or(true);
        if !is_there {
            self.forget(sandbox).unwrap_or_else(cofferdam_api::tell);
        }
        is_there
    }

    /// The database has the change before anything else does.
    pub fn change(&self, sandbox: &Sandbox, change: impl FnOnce(&mut Facts)) -> Result<()> {
        let mut facts = sandbox.facts();
        change(&mut facts);
        let rests = facts.state != State::Running && sandbox.look(|old| old.state == State::Running);
        if rests {
            facts.retained_since = Some(SystemTime::now());
        }
        lock(&self.store).put(Table::Sandboxes, &facts.id, &facts)?;
        *lock(&sandbox.facts) = facts;
        if rests {
            self.streams.tell_of_pause(sandbox.handle.id());
        }
        Ok(())
    }

    /// Hold its turn. The sandbox is ended even if the database cannot be written.
    pub fn forget(&self, sandbox: &Sandbox) -> Result<()> {
        self.discard(&sandbox.handle)?;
        lock(&self.sandboxes).remove(sandbox.handle.id());
        lock(&self.store).delete(Table::Sandboxes, sandbox.handle.id())
    }

    /// Ends a sandbox. Its folder stays for as long as a tenant's snapshot is in it.
    pub fn discard(&self, handle: &Handle) -> Result<()> {
        let is_listed = lock(&self.snapshots).iter().any(|snapshot| snapshot.sandbox == handle.id());
        if !is_listed && !handle.snapshots().iter().any(|listed| snapshots::is_tenants(&listed.name)) {
            return handle.remove(false).or_else(|_| handle.remove(true)).map(drop);
        }
        handle.stop().map(drop).or_else(|_| handle.kill())?;
        let _ = handle.remove_snapshot(crate::lifecycle::STORED);
        Ok(())
    }
}
