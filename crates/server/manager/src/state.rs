//! The server's sandboxes, and what it knows of each beyond what its warden does.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{Tenancy, Tenant, Usage, lock, log};
use cofferdam_events::Access;
use cofferdam_state::registry::{End, EndAction};
use cofferdam_state::state_directory;
use cofferdam_supervisor::Handle;
use cofferdam_wire::{Failure, Result, random_hex};
use serde_json::{Value, json};

use crate::counters::{Counters, EndCause};
use crate::job::Job;
use crate::ledger::QuotaLedger;
use crate::member::Member;
use crate::records::{Facts, STEP, Snapshot, State, is_tenants};
use crate::settings::Settings;
use crate::store::{self, Store, Table};
use crate::trail::Trail;

/// How long to wait for a warden's answer that is needed, and for one that is not.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
pub(crate) const BRIEF: Duration = Duration::from_secs(1);
/// A warden pauses its sandbox this long after its end, unless the server has.
const PAUSE_DELAY: Duration = Duration::from_secs(2);
/// A public id starts with this many digits of the sandbox's own.
const ID_DIGITS: usize = 12;

pub struct Sandbox {
    pub handle: Handle,
    facts: Mutex<Facts>,
    /// Held through each change of state.
    pub turn: Mutex<()>,
    /// A thread is seeing to its end, and has the next turn.
    pub is_ending: AtomicBool,
    /// It is paused, but its files are not on the disk.
    pub is_unsaved: AtomicBool,
    /// When its files last could not be saved.
    pub last_failure: Mutex<Option<Instant>>,
    pub(crate) trail: Mutex<Option<Trail>>,
}

impl Sandbox {
    pub fn facts(&self) -> Facts {
        lock(&self.facts).clone()
    }

    pub fn look<T>(&self, read: impl FnOnce(&Facts) -> T) -> T {
        read(&lock(&self.facts))
    }

    /// Adds the fields that name it in the server's log.
    pub(crate) fn about(&self, mut fields: Value) -> Value {
        (fields["sandbox"], fields["tenant"]) = (self.handle.id().into(), self.handle.tenant().into());
        fields
    }

    /// Writes a tenant's request to its audit log. With a warden of the release before, the server's log has it.
    pub fn record(&self, access: Access) -> Result<()> {
        if !self.handle.record(access.clone(), PATIENCE)? {
            let event = cofferdam_events::Event::from(access);
            log::info("sandbox.access", event.kind(), self.about(event.fields()));
        }
        Ok(())
    }
}

/// When its warden is to end it, or to pause it, even if no server runs.
pub(crate) fn end_of(facts: &Facts) -> End {
    match facts.rests_as.filter(|_| facts.ends < facts.expires) {
        // The operator may resume one that is held still, so only the server can tell when it has been paused too long.
        _ if facts.state != State::Running => End { at: facts.expires, action: EndAction::TimeOut },
        None => End { at: facts.ends, action: EndAction::TimeOut },
        Some(State::Stored) => End { at: facts.ends + PAUSE_DELAY, action: EndAction::PauseFilesOnly },
        Some(_) => End { at: facts.ends + PAUSE_DELAY, action: EndAction::Pause },
    }
}

pub struct Server {
    pub settings: Settings,
    /// The tenants file, as it was last read.
    pub(crate) tenancy: Mutex<Tenancy>,
    /// If it is a node of a fleet.
    pub member: Option<Member>,
    pub capacity: Usage,
    pub store: Mutex<Store>,
    /// A second connection, so that checking a key never waits for a write.
    pub keys: Mutex<Store>,
    /// Is told the id of each sandbox that is being paused.
    pub(crate) on_pause: Box<dyn Fn(&str) + Send + Sync>,
    sandboxes: Mutex<BTreeMap<String, Arc<Sandbox>>>,
    /// Oldest first.
    pub snapshots: Mutex<Vec<Snapshot>>,
    pub builds: Mutex<Vec<Job>>,
    pub ledger: Mutex<QuotaLedger>,
    pub counters: Counters,
    /// The requests with an `Idempotency-Key` that are under way.
    pub(crate) unanswered: Mutex<BTreeSet<String>>,
    /// How many sandboxes a drain is saving.
    pub(crate) saves: AtomicUsize,
    pub taint_unreadable_since: Mutex<Option<Instant>>,
    /// The words that start Cofferdam's own binary in a sandbox.
    pub program: Vec<String>,
    _alone: File,
}

impl Server {
    pub fn open(settings: Settings, on_pause: impl Fn(&str) + Send + Sync + 'static) -> Result<Self> {
        // A command of the operator's takes the lock for a moment, to learn whether a server runs.
        let alone = (0..20).find_map(|_| {
            store::try_lock().transpose().or_else(|| {
                std::thread::sleep(Duration::from_millis(50));
                None
            })
        });
        let alone = alone.ok_or_else(|| {
            Failure::new("serve", "another server has this state directory").remedy("set COFFERDAM_HOME")
        })??;
        let store = Store::open_to_serve(&state_directory("server")?)?;
        let mut snapshots: Vec<Snapshot> = store.all(Table::Snapshots)?;
        snapshots.sort_by_key(|snapshot| snapshot.created);
        Ok(Self {
            member: settings.fleet.as_ref().map(|fleet| Member::new(fleet, &store)).transpose()?,
            capacity: settings.capacity(),
            tenancy: Mutex::new((settings.tenancy)()?),
            settings,
            snapshots: Mutex::new(snapshots),
            store: Mutex::new(store),
            keys: Mutex::new(Store::open()?),
            on_pause: Box::new(on_pause),
            sandboxes: Mutex::default(),
            builds: Mutex::default(),
            ledger: Mutex::default(),
            counters: Counters::default(),
            unanswered: Mutex::default(),
            saves: 0.into(),
            taint_unreadable_since: Mutex::default(),
            program: cofferdam_blueprint::portable_program(cofferdam_blueprint::served::PROGRAM)?.1,
            _alone: alone,
        })
    }

    pub fn terms(&self, tenant: &str) -> Tenant {
        self.member.as_ref().map_or_else(|| lock(&self.tenancy).of(tenant), |member| member.terms(tenant))
    }

    /// For a snapshot or a template.
    pub fn new_id(&self, kind: &str) -> Result<String> {
        Ok(self.tagged(&format!("{kind}-{}", random_hex(10)?)))
    }

    /// In a fleet, an id ends with the tag of the node that made it.
    pub(crate) fn tagged(&self, id: &str) -> String {
        format!("{id}{}", self.member.as_ref().map_or("", |member| &member.tag))
    }

    pub fn public_id(&self, facts: &Facts) -> String {
        facts.public_id.clone().unwrap_or_else(|| self.tagged(&facts.id))
    }

    pub fn by_public_id(&self, id: &str) -> Option<Arc<Sandbox>> {
        self.by_id(id.get(..ID_DIGITS)?).filter(|sandbox| sandbox.look(|facts| self.public_id(facts) == id))
    }

    pub fn insert(&self, handle: Handle, facts: Facts) -> Arc<Sandbox> {
        let sandbox = Arc::new(Sandbox {
            handle: handle.delegated(),
            facts: Mutex::new(facts),
            turn: Mutex::default(),
            is_ending: false.into(),
            is_unsaved: false.into(),
            last_failure: Mutex::default(),
            trail: Mutex::default(),
        });
        lock(&self.sandboxes).insert(sandbox.handle.id().into(), Arc::clone(&sandbox));
        sandbox
    }

    /// The row comes before the end, so a sandbox with neither is one that nobody has heard of.
    pub fn add(&self, handle: Handle, facts: Facts) -> Result<Arc<Sandbox>> {
        let stored = lock(&self.store).put_lightly(Table::Sandboxes, &facts.id, &facts);
        if let Err(failure) = stored.and_then(|()| handle.set_end(end_of(&facts), PATIENCE)) {
            let _ = (handle.remove(true), lock(&self.store).delete(Table::Sandboxes, &facts.id));
            return Err(failure);
        }
        let (trail, sandbox) = (handle.open_log().map(Trail::new), self.insert(handle, facts));
        *lock(&sandbox.trail) = trail;
        Ok(sandbox)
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
        self.by_id(sandbox.handle.id()).is_some() && self.note_any_stop(sandbox)
    }

    /// Hold its turn. One that has stopped goes on as its pause saved it, or else is forgotten. Returns whether it is kept.
    pub(crate) fn note_any_stop(&self, sandbox: &Sandbox) -> bool {
        let (handle, is_stored) = (&sandbox.handle, sandbox.look(|facts| facts.state == State::Stored));
        let cause = if is_stored {
            if handle.folder().path.try_exists().unwrap_or(true) {
                return true;
            }
            EndCause::Operator
        } else if handle.is_alive().unwrap_or(true) {
            return true;
        } else {
            // `cofferdam rm` leaves only the log.
            self.follow_log(sandbox);
            let logged = || lock(&sandbox.trail).as_ref()?.reason.clone();
            EndCause::of_reason(
                handle.folder().read().ok().and_then(|record| record.ended).or_else(logged).as_deref(),
            )
        };
        if cause != EndCause::Alert && handle.paused_snapshot().is_some() {
            self.change(sandbox, |facts| facts.state = State::Stored).unwrap_or_else(log::error);
            return true;
        }
        self.forget(sandbox, cause).unwrap_or_else(log::error);
        false
    }

    /// The warden has a change to its end first, and the database has any change before this process does.
    pub fn change(&self, sandbox: &Sandbox, change: impl FnOnce(&mut Facts)) -> Result<()> {
        let (mut facts, (old_state, old_end)) =
            (sandbox.facts(), sandbox.look(|old| (old.state, end_of(old))));
        change(&mut facts);
        let rests = facts.state != State::Running && old_state == State::Running;
        if rests {
            facts.retained_since = Some(SystemTime::now());
        }
        match end_of(&facts) {
            _ if facts.state == State::Stored => {}
            // The server itself sees to an end that comes sooner, and to a pause's, whether or not the warden answers.
            end if rests || facts.state == old_state && end.at < old_end.at => {
                let _ = sandbox.handle.set_end(end, BRIEF);
            }
            end if end != old_end || facts.state != old_state => sandbox.handle.set_end(end, PATIENCE)?,
            _ => {}
        }
        lock(&self.store).put(Table::Sandboxes, &facts.id, &facts)?;
        if facts.state == State::Stored {
            self.follow_log(sandbox);
            *lock(&sandbox.trail) = None;
        }
        *lock(&sandbox.facts) = facts;
        if rests {
            (self.on_pause)(sandbox.handle.id());
        }
        Ok(())
    }

    pub(crate) fn follow_log(&self, sandbox: &Sandbox) {
        if let Some(trail) = &mut *lock(&sandbox.trail) {
            trail.follow(&self.counters, |fields| sandbox.about(fields));
        }
    }

    /// Hold its turn. The sandbox is ended even if the database cannot be written.
    pub fn forget(&self, sandbox: &Sandbox, cause: EndCause) -> Result<()> {
        self.discard(&sandbox.handle)?;
        lock(&self.sandboxes).remove(sandbox.handle.id());
        self.follow_log(sandbox);
        *lock(&sandbox.trail) = None;
        self.counters.ends.add(cause.name(), 1);
        let fields = sandbox.about(json!({ "cause": cause.name() }));
        match cause {
            EndCause::Lost => log::warn("sandbox.end", "the sandbox's warden died or was killed", fields),
            _ if cause.is_trouble() => log::warn("sandbox.end", "the sandbox was cut short", fields),
            _ => log::info("sandbox.end", "the sandbox has ended", fields),
        }
        lock(&self.store).delete(Table::Sandboxes, sandbox.handle.id())
    }

    /// Ends a sandbox. Its folder stays for as long as a tenant's snapshot, or a cached step, is in it.
    pub fn discard(&self, handle: &Handle) -> Result<()> {
        let is_listed = lock(&self.snapshots).iter().any(|snapshot| snapshot.sandbox == handle.id());
        let is_kept = |name: &str| is_tenants(name) || name.starts_with(STEP);
        if !is_listed && !handle.snapshots().iter().any(|listed| is_kept(&listed.name)) {
            return handle.remove(false).or_else(|_| handle.remove(true)).map(drop);
        }
        handle.stop().map(drop).or_else(|_| handle.kill())?;
        handle.remove_paused_snapshots()
    }
}
