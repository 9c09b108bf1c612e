//! Takes over what the last server left, however it ended.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use cofferdam_api::{lock, log};
use cofferdam_state::state_directory;
use cofferdam_supervisor::Handle;
use cofferdam_wire::{Failure, Result};
use serde_json::json;

use crate::counters::EndCause;
use crate::records::{Facts, State};
use crate::state::{BRIEF, Sandbox, Server, end_of};
use crate::store::Table;
use crate::trail::Trail;

impl Server {
    /// What has no row is kept, since the database may be a new one or an old copy.
    pub fn adopt(&self) -> Result<()> {
        self.adopt_builds()?;
        let mut strays = Vec::new();
        let rows: Vec<Facts> = lock(&self.store).all(Table::Sandboxes)?;
        let mut rows: BTreeMap<_, _> = rows.into_iter().map(|facts| (facts.id.clone(), facts)).collect();
        for handle in Handle::list()?.0.into_iter().filter(|handle| handle.tenant().is_some()) {
            let facts = rows.remove(handle.id());
            if facts.is_none() && handle.is_unclaimed() {
                handle.remove(true)?;
                continue;
            }
            strays.extend(self.unlisted(&handle, facts.is_some()));
            if let Some(facts) = facts {
                let sandbox = self.insert(handle, facts);
                self.bind_tokens(&sandbox).and_then(|()| self.settle(&sandbox))?;
            }
        }
        if !strays.is_empty() {
            let database = lock(&self.store).path().display().to_string();
            for stray in strays {
                let message = format_args!(
                    "{stray}. It has no row in {database}, so it is kept but no tenant can reach it; stop the server and \
                     restore the database that has it, or remove it with `cofferdam rm` or `cofferdam snapshot rm`"
                );
                log::warn("stray", message, json!({}));
            }
        }
        rows.values().try_for_each(|facts| self.drop_row(facts))
    }

    /// For a sandbox that has no folder any more.
    fn drop_row(&self, facts: &Facts) -> Result<()> {
        let (id, found) = (&facts.id, Handle::find(&facts.id));
        let has_ended = matches!(found.as_ref().map(Handle::is_alive), Ok(Ok(false)));
        // It would run on, outside every quota.
        if !has_ended && state_directory("sandboxes")?.join(id).exists() {
            return Err(Failure::new(format_args!("adopt the sandbox {id}"), "its record cannot be read")
                .remedy(format!("see `cofferdam ls`, or remove it with `cofferdam rm --force {id}`")));
        }
        let cause = match found.ok().and_then(|handle| handle.folder().read().ok()?.ended) {
            None if facts.ends <= std::time::SystemTime::now() && facts.state == State::Running => {
                EndCause::Timeout
            }
            reason => EndCause::of_reason(reason.as_deref()),
        };
        self.counters.ends.add(cause.name(), 1);
        let fields = json!({ "sandbox": id, "tenant": facts.build.tenant, "cause": cause.name() });
        log::info("sandbox.end", "the sandbox ended while no server ran", fields);
        lock(&self.store).delete(Table::Sandboxes, id)
    }

    /// A line for the sandbox and for each of its snapshots that the database lacks.
    fn unlisted(&self, handle: &Handle, has_row: bool) -> Vec<String> {
        let (id, tenant) = (handle.id(), handle.tenant().unwrap_or_default());
        let mut names: Vec<_> = handle.snapshots().into_iter().map(|listed| listed.name).collect();
        let is_stray = !has_row && (handle.is_alive().unwrap_or(true) || handle.paused_snapshot().is_some());
        names.retain(|name| {
            crate::records::is_tenants(name) && lock(&self.snapshots).iter().all(|known| known.id != *name)
        });
        let sandbox = is_stray.then(|| format!("found the sandbox {id} of the tenant {tenant}"));
        let snapshot = |name| format!("found the snapshot {name} in the sandbox {id} of the tenant {tenant}");
        sandbox.into_iter().chain(names.into_iter().map(snapshot)).collect()
    }

    /// The last server may have died between the warden and the database, or the database may be an old copy.
    /// Nothing is resumed here.
    fn settle(&self, sandbox: &Sandbox) -> Result<()> {
        let (handle, is_saved) = (&sandbox.handle, sandbox.handle.paused_snapshot().is_some());
        let hold = || handle.set_paused(true).unwrap_or_else(log::error);
        let state = match (sandbox.look(|facts| facts.state), handle.inspect()?["state"].as_str()) {
            (State::Stored, Some("stopped")) if !is_saved => return self.forget(sandbox, EndCause::Lost),
            (_, Some("stopped")) => return Ok(_ = self.is_there(sandbox)),
            (State::Stored, _) if is_saved => return handle.kill(),
            (State::Stored, _) | (State::Paused, Some("running")) => {
                hold();
                State::Paused
            }
            (State::Running, Some("paused")) => State::Paused,
            (State::Running, Some("running")) => handle.remove_paused_snapshots().map(|()| State::Running)?,
            (state, _) => state,
        };
        if sandbox.look(|facts| facts.state != state) {
            self.change(sandbox, |facts| facts.state = state).unwrap_or_else(log::error);
        }
        sandbox.is_unsaved.store(state == State::Paused && !is_saved, Ordering::Relaxed);
        // One that is ending refuses, and one that is busy hears it later.
        let _ = handle.set_end(sandbox.look(end_of), BRIEF);
        let log = handle.open_log().and_then(|mut log| log.skip_to_end().is_ok().then_some(log));
        *lock(&sandbox.trail) = log.map(Trail::new);
        self.enforce_ceiling_or_end(sandbox);
        Ok(())
    }
}
