//! The server's sandboxes, and what it knows of each beyond what its warden does.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{Tenant, Usage, lock};
use cofferdam_state::state_directory;
use cofferdam_supervisor::Handle;
use cofferdam_wire::{Failure, Result, Step, random_hex};

use crate::job::Job;
use crate::ledger::QuotaLedger;
use crate::member::Member;
use crate::records::{Facts, Snapshot, State};
use crate::settings::Settings;
use crate::store::{Store, Table};

pub struct Sandbox {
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

pub struct Server {
    pub settings: Settings,
    /// If it is a node of a fleet.
    pub member: Option<Member>,
    pub capacity: Usage,
    pub store: Mutex<Store>,
    /// A second connection, so that checking a key never waits for a write.
    pub keys: Mutex<Store>,
    /// Is told the id of each sandbox that is paused.
    on_pause: Box<dyn Fn(&str) + Send + Sync>,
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
    pub fn open(settings: Settings, on_pause: impl Fn(&str) + Send + Sync + 'static) -> Result<Self> {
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
            on_pause: Box::new(on_pause),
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
            (self.on_pause)(sandbox.handle.id());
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
        if !is_listed && !handle.snapshots().iter().any(|listed| crate::records::is_tenants(&listed.name)) {
            return handle.remove(false).or_else(|_| handle.remove(true)).map(drop);
        }
        handle.stop().map(drop).or_else(|_| handle.kill())?;
        let _ = handle.remove_snapshot(crate::records::STORED);
        Ok(())
    }
}
