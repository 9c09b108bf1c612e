//! Takes over what the last server left, however it ended.

use std::collections::BTreeMap;

use cofferdam_api::{lock, tell};
use cofferdam_state::state_directory;
use cofferdam_supervisor::Handle;
use cofferdam_wire::{Failure, Result};

use crate::records::{Facts, STORED, State};
use crate::state::{Sandbox, Server};
use crate::store::Table;

impl Server {
    /// What has no row is kept, since the database may be a new one or an old copy.
    pub fn adopt(&self) -> Result<()> {
        self.adopt_builds()?;
        let mut strays = Vec::new();
        let rows: Vec<Facts> = lock(&self.store).all(Table::Sandboxes)?;
        let mut rows: BTreeMap<_, _> = rows.into_iter().map(|facts| (facts.id.clone(), facts)).collect();
        for handle in Handle::list()?.0.into_iter().filter(|handle| handle.tenant().is_some()) {
            let facts = rows.remove(handle.id());
            strays.extend(self.unlisted(&handle, facts.is_some()));
            if let Some(facts) = facts {
                let sandbox = self.insert(handle, facts);
                self.bind_tokens(&sandbox).and_then(|()| self.settle(&sandbox))?;
            }
        }
        if !strays.is_empty() {
            strays.into_iter().for_each(tell);
            tell(format_args!(
                "those have no row in {}, so they are kept but no tenant can reach them; stop the server and restore \
                 the database that has them, or remove them with `cofferdam rm` and `cofferdam snapshot rm`",
                lock(&self.store).path().display()
            ));
        }
        for id in rows.keys() {
            let has_ended = matches!(Handle::find(id).and_then(|handle| handle.is_alive()), Ok(false));
            // It would run on, outside every quota.
            if !has_ended && state_directory("sandboxes")?.join(id).exists() {
                return Err(Failure::new(
                    format_args!("adopt the sandbox {id}"),
                    "its record cannot be read",
                )
                .remedy(format!("see `cofferdam ls`, or remove it with `cofferdam rm --force {id}`")));
            }
            lock(&self.store).delete(Table::Sandboxes, id)?;
        }
        Ok(())
    }

    /// A line for the sandbox and for each of its snapshots that the database lacks.
    fn unlisted(&self, handle: &Handle, has_row: bool) -> Vec<String> {
        let (id, tenant) = (handle.id(), handle.tenant().unwrap_or_default());
        let mut names: Vec<_> = handle.snapshots().into_iter().map(|listed| listed.name).collect();
        let is_stray =
            !has_row && (handle.is_alive().unwrap_or(true) || names.iter().any(|name| name == STORED));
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
        let handle = &sandbox.handle;
        let is_stored = handle.snapshots().iter().any(|listed| listed.name == STORED);
        match (sandbox.look(|facts| facts.state), handle.inspect()?["state"].as_str()) {
            (State::Running | State::Paused, Some("stopped")) if is_stored => {
                return self.change(sandbox, |facts| facts.state = State::Stored);
            }
            (_, Some("stopped")) => return Ok(()),
            (State::Stored, _) if is_stored => return handle.kill(),
            (State::Stored, _) => {
                handle.set_paused(true).unwrap_or_else(tell);
                self.change(sandbox, |facts| facts.state = State::Paused)?;
            }
            (State::Paused, Some("running")) => handle.set_paused(true).unwrap_or_else(tell),
            (State::Running, Some("paused")) => self.change(sandbox, |facts| facts.state = State::Paused)?,
            _ => {}
        }
        self.enforce_ceiling_or_end(sandbox);
        Ok(())
    }
}
