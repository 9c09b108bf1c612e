//! Takes over what the last server left, however it ended.

use std::collections::BTreeMap;

use cofferdam_runtime::{Failure, Handle, Result, state_directory};

use crate::lifecycle::STORED;
use crate::state::{Facts, Sandbox, Server, State, lock};
use crate::store::Table;
use crate::tell;

impl Server {
    /// Removes what had not been acknowledged.
    pub fn adopt(&self) -> Result<()> {
        let rows: Vec<Facts> = lock(&self.store).all(Table::Sandboxes)?;
        let mut rows: BTreeMap<_, _> = rows.into_iter().map(|facts| (facts.id.clone(), facts)).collect();
        for handle in Handle::list()?.0.into_iter().filter(|handle| handle.tenant().is_some()) {
            self.remove_unlisted_snapshots(&handle);
            match rows.remove(handle.id()) {
                Some(facts) => self.settle(&self.insert(handle, facts))?,
                None => self.discard(&handle).unwrap_or_else(tell),
            }
        }
        for id in rows.keys() {
            let has_ended = matches!(Handle::find(id).and_then(|handle| handle.is_alive()), Ok(false));
            // It would run on, outside every quota.
            if !has_ended && state_directory("sandboxes")?.join(id).exists() {
                return Err(Failure::new(
                    format_args!("adopt the sandbox {id}"),
                    "its record cannot be read",
                )
                .remedy("see `cofferdam ls`"));
            }
            lock(&self.store).delete(Table::Sandboxes, id)?;
        }
        self.adopt_builds()
    }

    fn remove_unlisted_snapshots(&self, handle: &Handle) {
        let is_ours = |name: &str| name.starts_with("snapshot-") || name.starts_with("template-");
        for name in handle.snapshots().into_iter().map(|listed| listed.name).filter(|name| is_ours(name)) {
            if lock(&self.snapshots).iter().all(|snapshot| snapshot.id != name) {
                handle.remove_snapshot(&name).unwrap_or_else(tell);
            }
        }
    }

    /// The last server may have died between the warden and the database. Nothing is resumed here.
    fn settle(&self, sandbox: &Sandbox) -> Result<()> {
        let handle = &sandbox.handle;
        match (sandbox.look(|facts| facts.state), handle.inspect()?["state"].as_str()) {
            (_, Some("stopped")) => return Ok(()),
            (State::Stored, _) if handle.snapshots().iter().any(|listed| listed.name == STORED) => {
                return handle.kill();
            }
            (State::Paused, Some("running")) => handle.set_paused(true).unwrap_or_else(tell),
            (State::Running, Some("paused")) => self.change(sandbox, |facts| facts.state = State::Paused)?,
            _ => {}
        }
        self.enforce_ceiling_or_end(sandbox);
        Ok(())
    }
}
