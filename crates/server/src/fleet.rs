//! The server's sandboxes, and what it knows of each beyond what its warden does.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use cofferdam_runtime::{Failure, Handle, Result, Step, random_hex, state_directory};
use serde::{Deserialize, Serialize};

use crate::builds::Job;
use crate::narrow::Wishes;
use crate::quota::Books;
use crate::reply::{Answer, Refusal};
use crate::settings::Settings;
use crate::snapshots::Snapshot;
use crate::store::{Store, Table};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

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
    pub wishes: Wishes,
    pub access_token: String,
    pub traffic_token: String,
    pub started: SystemTime,
    pub ends: SystemTime,
    pub state: State,
    /// The state that it takes at its end, if it is not to be killed.
    pub rests_as: Option<State>,
    pub resumes_on_traffic: bool,
}

pub(crate) struct Sandbox {
    pub handle: Handle,
    facts: Mutex<Facts>,
    /// Held through each change of state.
    pub turn: Mutex<()>,
}

impl Sandbox {
    pub fn facts(&self) -> Facts {
        lock(&self.facts).clone()
    }

    pub fn look<T>(&self, read: impl FnOnce(&Facts) -> T) -> T {
        read(&lock(&self.facts))
    }
}

pub(crate) struct Fleet {
    pub settings: Settings,
    pub store: Mutex<Store>,
    sandboxes: Mutex<BTreeMap<String, Arc<Sandbox>>>,
    pub snapshots: Mutex<Vec<Snapshot>>,
    pub builds: Mutex<Vec<Job>>,
    pub books: Mutex<Books>,
    /// The words that start Cofferdam's own binary in a sandbox.
    pub program: Vec<String>,
    pub is_closing: AtomicBool,
    /// By the first digit of their status.
    pub replies: [AtomicU64; 6],
    pub tell: fn(String),
    _alone: File,
}

impl Fleet {
    /// Adopts the sandboxes of the last server, and removes any that it had not yet acknowledged.
    pub fn open(settings: Settings, tell: fn(String)) -> Result<Self> {
        let alone = File::open(state_directory("server")?).step("open the server's directory")?;
        alone.try_lock().map_err(|_| {
            Failure::new("serve", "another server has this state directory").remedy("set COFFERDAM_HOME")
        })?;
        let store = Store::open()?;
        let (rows, snapshots) = (store.all::<Facts>(Table::Sandboxes)?, store.all(Table::Snapshots)?);
        let fleet = Self {
            settings,
            store: Mutex::new(store),
            sandboxes: Mutex::default(),
            snapshots: Mutex::new(snapshots),
            builds: Mutex::default(),
            books: Mutex::default(),
            program: cofferdam_runtime::portable_program(cofferdam_runtime::served::PROGRAM)?.1,
            is_closing: AtomicBool::new(false),
            replies: Default::default(),
            tell,
            _alone: alone,
        };
        let mut rows: BTreeMap<_, _> = rows.into_iter().map(|facts| (facts.id.clone(), facts)).collect();
        for handle in Handle::list()?.0.into_iter().filter(|handle| handle.tenant().is_some()) {
            match rows.remove(handle.id()) {
                Some(facts) => {
                    // The last server may have died between the warden and the database.
                    // An alert's freeze is not the server's to end.
                    let is_frozen = handle.inspect().is_ok_and(|live| live["state"] == "frozen");
                    let _ = (!is_frozen).then(|| handle.set_paused(facts.state != State::Running));
                    let sandbox = fleet.insert(handle, facts);
                    if sandbox.handle.is_alive()?
                        && let Err(Refusal(_, cause)) = fleet.enforce_ceiling(&sandbox)
                    {
                        tell(format!(
                            "ending {}, which did not take its rules: {cause}",
                            sandbox.handle.id()
                        ));
                        fleet.forget(&sandbox)?;
                    }
                }
                None => fleet.discard(&handle).unwrap_or_else(|failure| tell(failure.to_string())),
            }
        }
        rows.keys().try_for_each(|id| lock(&fleet.store).delete(Table::Sandboxes, id))?;
        fleet.adopt_builds().map(|()| fleet)
    }

    /// For a snapshot or a template.
    pub fn new_id(&self, kind: &str) -> Result<String> {
        Ok(self.public_id(&format!("{kind}-{}", random_hex(10)?)))
    }

    pub fn public_id(&self, id: &str) -> String {
        id.into()
    }

    fn insert(&self, handle: Handle, facts: Facts) -> Arc<Sandbox> {
        let sandbox = Arc::new(Sandbox { handle, facts: Mutex::new(facts), turn: Mutex::default() });
        lock(&self.sandboxes).insert(sandbox.handle.id().into(), Arc::clone(&sandbox));
        sandbox
    }

    pub fn add(&self, handle: Handle, facts: Facts) -> Result<Arc<Sandbox>> {
        let stored = lock(&self.store).put(Table::Sandboxes, &facts.id, &facts);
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
        let own = self.by_id(id).filter(|sandbox| sandbox.look(|facts| facts.build.tenant == tenant));
        own.filter(|sandbox| self.is_there(sandbox)).ok_or_else(|| Refusal::missing("sandbox"))
    }

    /// Forgets one that has ended by itself, as after an alert.
    pub fn is_there(&self, sandbox: &Sandbox) -> bool {
        let Ok(_turn) = sandbox.turn.try_lock() else { return true };
        let is_there =
            sandbox.look(|facts| facts.state == State::Stored) || sandbox.handle.is_alive().unwrap_or(true);
        if !is_there {
            self.forget(sandbox).unwrap_or_else(|failure| (self.tell)(failure.to_string()));
        }
        is_there
    }

    /// The database has the change before anything else does.
    pub fn change(&self, sandbox: &Sandbox, change: impl FnOnce(&mut Facts)) -> Result<()> {
        let mut facts = sandbox.facts();
        change(&mut facts);
        lock(&self.store).put(Table::Sandboxes, &facts.id, &facts)?;
        *lock(&sandbox.facts) = facts;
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
        if lock(&self.snapshots).iter().all(|snapshot| snapshot.sandbox != handle.id()) {
            return handle.remove(false).or_else(|_| handle.remove(true)).map(drop);
        }
        handle.stop().map(drop).or_else(|_| handle.kill())?;
        let _ = handle.remove_snapshot(crate::lifecycle::STORED);
        Ok(())
    }
}
