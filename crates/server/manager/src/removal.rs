//! `cofferdam tenant`: what each tenant has, and the removal of all of it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cofferdam_api::reply::Refusal;
use cofferdam_api::{Keys, lock, log};
use cofferdam_fleet::objects::IDENTITY;
use cofferdam_state::{audit, state_directory};
use cofferdam_supervisor::Handle;
use cofferdam_wire::{ErrorKind, Failure, Result};
use serde::Serialize;
use serde_json::{Value, json};

use crate::counters::EndCause;
use crate::records::Snapshot;
use crate::state::Server;
use crate::store::{self, Store, Table};

/// How long the server waits for what a tenant was starting, before it logs that and tries again.
const SETTLING_TIME: Duration = Duration::from_mins(3);
/// How long the command waits for the server.
const REMOVAL_TIME: Duration = Duration::from_mins(10);
const POLL_TIME: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Default, Serialize)]
pub struct Holdings {
    pub keys: usize,
    pub sandboxes: usize,
    pub snapshots: usize,
    pub templates: usize,
}

/// The rows of any version name their tenant in this way.
fn tenant_in(row: &Value) -> &str {
    row["build"]["tenant"].as_str().or(row["tenant"].as_str()).unwrap_or_default()
}

fn holdings(store: &Store) -> Result<BTreeMap<String, Holdings>> {
    let mut all = BTreeMap::<String, Holdings>::new();
    for key in store.keys()? {
        all.entry(key.tenant).or_default().keys += 1;
    }
    for row in store.all::<Value>(Table::Sandboxes)? {
        all.entry(tenant_in(&row).into()).or_default().sandboxes += 1;
    }
    for snapshot in store.all::<Snapshot>(Table::Snapshots)? {
        let own = all.entry(snapshot.build.tenant).or_default();
        *(if snapshot.is_built { &mut own.templates } else { &mut own.snapshots }) += 1;
    }
    let logged = audit::Store::open(None)?.tenants().into_iter().map(|(name, _)| name);
    let removing = if store.is_current()? { store.removals()? } else { Vec::new() };
    for name in logged.filter(|name| !name.contains(audit::RETIRED)).chain(removing) {
        all.entry(name).or_default();
    }
    Ok(all)
}

pub fn list_tenants() -> Result<BTreeMap<String, Holdings>> {
    holdings(&Store::open_existing("list the tenants")?)
}

/// Returns what it had, once none of that is left. A server that is running does the work, and otherwise this does.
pub fn remove_tenant(tenant: &str) -> Result<Holdings> {
    let step = format!("remove the tenant {tenant}");
    let mut store = Store::open_existing(&step)?;
    let had = holdings(&store)?.remove(tenant).ok_or_else(|| {
        Failure::new(&step, "there is none of that name")
            .of_kind(ErrorKind::NotFound)
            .remedy("see `cofferdam tenant ls`")
    })?;
    if !store.is_current()? {
        let _alone = store::try_lock()?.ok_or_else(|| {
            Failure::new(&step, "the server is of an older release")
                .remedy("restart it, which keeps its sandboxes")
        })?;
        store = Store::open_to_serve(&state_directory("server")?)?;
    }
    if store.get::<String>(Table::Identities, tenant)?.is_some() {
        return Err(Failure::new(&step, "this is a node of a fleet").remedy("add --kubernetes"));
    }
    store.begin_removal(tenant)?;
    let deadline = Instant::now() + REMOVAL_TIME;
    while store.removals()?.iter().any(|name| name == tenant) {
        if let Some(_alone) = store::try_lock()? {
            erase(&std::sync::Mutex::new(Store::open()?), tenant)?;
            store.finish_removal(tenant)?;
        } else if Instant::now() > deadline {
            return Err(Failure::new(
                &step,
                "its keys are revoked, but the server has not finished with the rest",
            )
            .remedy("see the server's log; it goes on trying"));
        } else {
            std::thread::sleep(POLL_TIME);
        }
    }
    Ok(had)
}

fn handles_of(tenant: &str) -> Result<Vec<Handle>> {
    Ok(Handle::list()?.0.into_iter().filter(|handle| handle.tenant() == Some(tenant)).collect())
}

/// Removes all that is on the disk, with a row or without. Its audit logs are the operator's, and are only set aside.
fn erase(store: &std::sync::Mutex<Store>, tenant: &str) -> Result<()> {
    for handle in handles_of(tenant)? {
        handle.remove(true)?;
    }
    // A folder whose record is damaged is known only by its rows.
    for (table, field) in [(Table::Sandboxes, "id"), (Table::Snapshots, "sandbox"), (Table::Steps, "sandbox")]
    {
        let rows: Vec<Value> = lock(store).all(table)?;
        for id in rows.iter().filter(|row| tenant_in(row) == tenant).filter_map(|row| row[field].as_str()) {
            match Handle::remove_unreadable(id) {
                Err(failure) if failure.kind() == ErrorKind::NotFound => {}
                removed => removed?,
            }
        }
    }
    cofferdam_tiers::remove_cached_boots(tenant)?;
    crate::backup::sweep()?;
    audit::Store::open(None)?.retire(tenant)?;
    let store = lock(store);
    store.delete_rows_of(tenant).and_then(|()| store.checkpoint())
}

impl Server {
    pub(crate) fn carry_out_removals(&self) -> Result<()> {
        let mut result = self.follow_identities();
        let removals = lock(&self.keys).removals()?;
        for tenant in removals {
            result = result.and(self.purge(&tenant).and_then(|()| lock(&self.store).finish_removal(&tenant)));
        }
        result
    }

    /// A Tenant that was deleted under 0.1.0 has left no identity, and the next of its name must not get what it had.
    pub(crate) fn note_deleted_tenants(&self) -> Result<()> {
        let store = lock(&self.store);
        for tenant in holdings(&store)?.into_keys() {
            let is_deleted = self.member.as_ref().is_some_and(|member| !member.has_identity(&tenant));
            if is_deleted && store.get::<String>(Table::Identities, &tenant)?.is_none() {
                store.put(Table::Identities, &tenant, &"earlier")?;
            }
        }
        Ok(())
    }

    fn has_anything_of(&self, tenant: &str) -> bool {
        lock(&self.snapshots).iter().any(|snapshot| snapshot.build.tenant == tenant)
            || self.all().iter().any(|sandbox| sandbox.look(|facts| facts.build.tenant == tenant))
    }

    /// In a fleet, purges a Tenant that is marked as removed. One that has an earlier Tenant's name is shut out for as
    /// long as that one has anything here, since it may be the same customer, deleted by mistake.
    fn follow_identities(&self) -> Result<()> {
        let Some(member) = &self.member else { return Ok(()) };
        let mut result = Ok(());
        for (tenant, identity) in member.unsettled() {
            let settle = || {
                let earlier: Option<String> = lock(&self.store).get(Table::Identities, &tenant)?;
                match earlier.filter(|earlier| *earlier != identity.id) {
                    _ if identity.is_removed => {
                        self.purge(&tenant)?;
                        self.publisher().map_or(Ok(()), |publisher| publisher.clear_tenant(&tenant))?;
                    }
                    Some(earlier) if self.has_anything_of(&tenant) => {
                        let remedy = format!(
                            "to give it those, run `kubectl annotate --overwrite tenant {tenant} {IDENTITY}={earlier}`; \
                             to delete them, `cofferdam tenant rm {tenant} --kubernetes`"
                        );
                        let cause = "an earlier Tenant of that name has sandboxes or snapshots here";
                        return Err(
                            Failure::new(format_args!("serve the Tenant {tenant}"), cause).remedy(remedy)
                        );
                    }
                    Some(_) => self.purge(&tenant)?,
                    None => {}
                }
                lock(&self.store).put(Table::Identities, &tenant, &identity.id)
            };
            result = result.and(settle().map(|()| member.settle(&tenant, identity.clone())));
        }
        result
    }

    /// No key of the tenant's may be valid any more.
    fn purge(&self, tenant: &str) -> Result<()> {
        let (step, deadline) = (format!("remove the tenant {tenant}"), Instant::now() + SETTLING_TIME);
        loop {
            let is_busy = lock(&self.ledger).promised.values().any(|(own, _)| own == tenant);
            for sandbox in
                self.all().iter().filter(|sandbox| sandbox.look(|facts| facts.build.tenant == tenant))
            {
                match self.seize_turn(sandbox, Duration::ZERO) {
                    Ok(_turn) => self.forget(sandbox, EndCause::Operator)?,
                    Err(Refusal(404, _)) => {}
                    Err(Refusal(_, cause)) => return Err(Failure::new(step, cause)),
                }
            }
            // This ends its builds, and what is still starting.
            handles_of(tenant)?.iter().try_for_each(Handle::kill)?;
            if !is_busy {
                break;
            } else if Instant::now() > deadline {
                return Err(Failure::new(step, "one of its sandboxes or builds is still starting"));
            }
            std::thread::sleep(POLL_TIME);
        }
        lock(&self.builds).retain(|job| job.tenant != tenant);
        lock(&self.snapshots).retain(|snapshot| snapshot.build.tenant != tenant);
        erase(&self.store, tenant)?;
        log::info("tenant.remove", "all that the tenant had is gone", json!({ "tenant": tenant }));
        Ok(())
    }
}
