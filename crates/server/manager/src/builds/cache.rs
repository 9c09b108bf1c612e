//! The build cache: a tenant's files after each step, by a hash of all that led to them.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use cofferdam_api::operation::Recipe;
use cofferdam_api::{hash, lock};
use cofferdam_policy::Policy;
use cofferdam_state::{Depth, state_directory};
use cofferdam_supervisor::Handle;
use cofferdam_wire::Result;
use serde_json::json;

use crate::records::{Build, CachedStep, STEP, Snapshot};
use crate::state::Server;
use crate::store::Table;

/// A step that no build has used for this long is dropped.
const MAX_AGE: Duration = Duration::from_hours(7 * 24);
/// These two are for each tenant. Its cache also stays within a quarter of its disk quota.
const MAX_BYTES: u64 = 20 << 30;
const MAX_STEPS: usize = 200;

/// For each step, the id that its result has in the cache. Another tenant's, or another image's, has another.
pub(super) fn step_ids(
    recipe: &Recipe,
    build: &Build,
    source: Option<&Snapshot>,
    policy: &Policy,
) -> Result<Vec<String>> {
    let image = policy
        .image
        .as_ref()
        .map(|name| cofferdam_image::Store::open(&state_directory("images")?)?.get(name));
    let (image, source) = (image.transpose()?.map(|image| image.digest), source.map(|snapshot| &snapshot.id));
    let mut chain =
        hash(json!([build, source, image, policy.isolation, policy.env, policy.files]).to_string());
    let id = |step: &cofferdam_api::operation::Instruction| {
        chain = hash(json!([chain, step.kind, step.args, step.files_hash]).to_string());
        format!("{STEP}{}", &chain[..48])
    };
    Ok(recipe.steps.iter().map(id).collect())
}

fn holder(step: &CachedStep) -> Option<Handle> {
    Handle::find(&step.sandbox)
        .ok()
        .filter(|handle| handle.snapshots().iter().any(|listed| listed.name == step.id))
}

impl Server {
    /// The last of these steps that is cached, and its index.
    pub(super) fn find_step(&self, ids: &[String]) -> Result<Option<(usize, CachedStep)>> {
        let mut found: Option<(usize, CachedStep)> = None;
        for (index, id) in ids.iter().enumerate() {
            let step: Option<CachedStep> = lock(&self.store).get(Table::Steps, id)?;
            let parent = found.as_ref().map(|(_, step)| &step.sandbox);
            if let Some(step) = step.filter(|step| step.parent.as_ref() == parent && holder(step).is_some()) {
                let step = CachedStep { used: SystemTime::now(), ..step };
                lock(&self.store).put_lightly(Table::Steps, id, &step)?;
                found = Some((index, step));
            }
        }
        Ok(found)
    }

    /// It takes the place of an earlier result of the same step.
    pub(super) fn keep_step(
        &self,
        handle: &Handle,
        id: &str,
        template: &str,
        build: &Build,
        parent: Option<String>,
    ) -> Result<()> {
        self.prune_steps(|step| step.id == id)?;
        let mut step = CachedStep {
            id: id.into(),
            sandbox: handle.id().into(),
            template: template.into(),
            build: build.clone(),
            bytes: 0,
            parent,
            used: SystemTime::now(),
        };
        // A row with no snapshot is harmless, but a snapshot with no row would stay for ever.
        lock(&self.store).put(Table::Steps, id, &step)?;
        handle.snapshot(id, Depth::FilesOnly)?;
        step.bytes =
            handle.snapshots().iter().find(|listed| listed.name == id).map_or(0, |listed| listed.bytes);
        lock(&self.store).put_lightly(Table::Steps, id, &step)?;
        self.prune_steps(|_| false)
    }

    /// Drops the steps that are `unwanted` or old, and each tenant's least recently used until the rest fit.
    pub(crate) fn prune_steps(&self, is_unwanted: impl Fn(&CachedStep) -> bool) -> Result<()> {
        let (mut steps, mut kept): (Vec<CachedStep>, _) =
            (lock(&self.store).all(Table::Steps)?, BTreeMap::new());
        steps.sort_by_key(|step| std::cmp::Reverse(step.used));
        for step in steps {
            let (count, bytes) = kept.entry(step.build.tenant.clone()).or_insert((0, 0));
            let fits = *count < MAX_STEPS
                && *bytes + step.bytes <= MAX_BYTES.min(self.terms(&step.build.tenant).quota.disk / 4);
            if fits && !is_unwanted(&step) && step.used.elapsed().unwrap_or_default() < MAX_AGE {
                (*count, *bytes) = (*count + 1, *bytes + step.bytes);
                continue;
            }
            holder(&step).map_or(Ok(()), |handle| handle.remove_snapshot(&step.id))?;
            lock(&self.store).delete(Table::Steps, &step.id)?;
        }
        Ok(())
    }
}
