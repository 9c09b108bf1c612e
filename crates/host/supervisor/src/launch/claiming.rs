//! Gives a sandbox that is being launched its folder, its record and a layer.

use std::path::PathBuf;
use std::time::SystemTime;

use cofferdam_blueprint::{Blueprint, Origin, fixed_paths, protection};
use cofferdam_policy::defaults;
use cofferdam_state::registry::{CHANGES, Claim, Folder, Record};
use cofferdam_state::reviewing::directories;
use cofferdam_tree::{Review, Scope};
use cofferdam_wire::{Failure, Result, Step};

use crate::protocol;

/// What a sandbox takes over from an earlier self, or from the one that it is forked from.
pub(crate) struct RestoreSource {
    pub record: Record,
    pub origin: Origin,
    /// The sandbox's own folder. A fork has none yet.
    pub claim: Option<Claim>,
}

/// Also sets the blueprint's origin and layer.
pub(crate) fn claim(blueprint: &mut Blueprint, source: Option<RestoreSource>) -> Result<Claim> {
    let mut record = describe(blueprint)?;
    let claim = match source {
        None => Claim::create(record)?,
        Some(RestoreSource { record: earlier, .. }) if earlier.image != record.image => {
            let name = earlier.policy.image.unwrap_or_default();
            let cause = format!("the image {name} is no longer the one that it was made with");
            let remedy = format!("give that name to the image {} again", earlier.image.unwrap_or_default());
            return Err(Failure::new("restore the sandbox", cause).remedy(remedy));
        }
        Some(RestoreSource { claim: Some(mut claim), origin, .. }) => {
            (claim.record.expires, claim.record.ended, claim.record.end) = (record.expires, None, None);
            claim.record.repository = claim.record.repository.take().or(record.repository);
            (claim.record.protocol, blueprint.origin) = (protocol::VERSION, origin);
            claim
        }
        Some(RestoreSource { record: parent, origin, .. }) => {
            (record.parent, record.review, blueprint.origin) =
                (Some(parent.id.clone()), parent.review, origin);
            record.repository = parent.repository.or(record.repository);
            let claim = Claim::create(record)?;
            let earlier = directories(&Folder { path: claim.folder.path.with_file_name(parent.id) });
            for (from, to) in earlier.iter().zip(directories(&claim.folder)) {
                Review::copy_ledger(from, &to).step("copy what has been applied")?;
            }
            claim
        }
    };
    blueprint.layer = match blueprint.origin {
        Origin::KeptLayer => claim.folder.layer(&claim.record),
        _ => Some(new_layer(&claim, blueprint)?),
    };
    Ok(claim)
}

/// What a microVM saved when it stopped is about to be out of date. Until its next guest has booted, `diff` needs that.
pub(crate) fn forget_saved_changes(Blueprint { layer, .. }: &Blueprint) -> Result<()> {
    let Some(layer) = layer.as_ref().filter(|layer| layer.join(CHANGES).exists()) else { return Ok(()) };
    std::fs::remove_file(layer.join(CHANGES))
        .and_then(|()| std::fs::File::open(layer)?.sync_all())
        .step("start the sandbox again")
}

pub(crate) fn new_layer(claim: &Claim, Blueprint { view, tier, .. }: &Blueprint) -> Result<PathBuf> {
    claim.new_layer(view.workspace.as_deref().filter(|_| view.reviews && !tier.copies_shares))
}

pub(crate) fn describe(blueprint: &Blueprint) -> Result<Record> {
    let (Blueprint { id, spec, image, view, marks, .. }, now) = (blueprint, SystemTime::now());
    Ok(Record {
        version: Record::VERSION,
        id: id.clone(),
        name: spec.name.clone(),
        parent: None,
        created: now,
        expires: now + spec.policy.limits.timeout.unwrap_or(defaults::TIMEOUT).duration(),
        policy: spec.policy.clone(),
        policy_files: spec.policy_files.iter().map(Into::into).collect(),
        workspace: spec.workspace.clone().or_else(|| view.workspace.clone()).map(Into::into),
        directory: std::env::current_dir().unwrap_or_else(|_| "/".into()).into(),
        emulate: spec.emulate,
        is_cold: spec.is_cold,
        tenant: spec.tenant.clone(),
        is_served: spec.is_served,
        image: image.as_ref().map(|image| image.digest.clone()),
        marks: marks.clone(),
        review: scope(blueprint, view.workspace.as_ref(), now)?,
        repository: scope(blueprint, view.repository.as_ref(), now)?,
        layer: None,
        pid: std::process::id(),
        protocol: protocol::VERSION,
        ended: None,
        end: None,
        log: None,
    })
}

fn scope(
    Blueprint { spec, state, view, .. }: &Blueprint,
    top: Option<&PathBuf>,
    since: SystemTime,
) -> Result<Option<Scope>> {
    let Some(top) = top.filter(|top| view.is_reviewed(top)).cloned() else { return Ok(None) };
    let (protection, max_bytes) =
        (protection(spec, view), spec.policy.limits.disk.unwrap_or(defaults::DISK).bytes());
    let read_only =
        view.shares.iter().filter(|(path, writable)| !**writable && **path != top).map(|(path, _)| path);
    let mut fixed = fixed_paths(spec, view, state)?;
    fixed.extend(view.hidden.iter().chain(read_only).cloned());
    fixed.retain(|path| path.starts_with(&top));
    Ok(Some(Scope { top, since, protect: protection.add, release: protection.release, fixed, max_bytes }))
}
