//! Where a sandbox's held changes are, while it lives and after.

use std::fs::{self, File};
use std::path::Path;
use std::time::SystemTime;

use cofferdam_policy::defaults;
use cofferdam_review::{Review, Scope, Source};
use cofferdam_wire::{Result, Step};

use crate::blueprint::Blueprint;
use crate::registry::{Claim, Folder, Record};
use crate::view::{fixed_paths, protection};

// In a layer. The container and gVisor tiers have the first. A microVM has the second, and the third once it has
// ended in order.
pub(crate) const UPPER: &str = "upper";
pub(crate) const DISK: &str = "disk";
pub(crate) const CHANGES: &str = "changes";

pub(crate) const AWAITING: &str = " review: see `cofferdam diff ";

pub(crate) fn scope(
    Blueprint { spec, state, view, .. }: &Blueprint,
    since: SystemTime,
) -> Result<Option<Scope>> {
    let Some(top) = view.workspace.clone().filter(|_| view.reviews) else { return Ok(None) };
    let (protection, max_bytes) =
        (protection(spec, view), spec.policy.limits.disk.unwrap_or(defaults::DISK).bytes());
    let read_only =
        view.shares.iter().filter(|(path, writable)| !**writable && **path != top).map(|(path, _)| path);
    let mut fixed = fixed_paths(spec, state)?;
    fixed.extend(view.hidden.iter().chain(read_only).cloned());
    fixed.retain(|path| path.starts_with(&top));
    Ok(Some(Scope { top, since, protect: protection.add, release: protection.release, fixed, max_bytes }))
}

/// Quick, and errs towards yes.
pub(crate) fn may_hold_changes(folder: &Folder, record: &Record) -> bool {
    let is_empty = |path: &Path| fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none());
    record.review.is_some()
        && folder.layer(record).is_some_and(|layer| layer.exists() && !is_empty(&layer.join(UPPER)))
}

/// The changes, unless they are still inside a microVM or its disk.
pub(crate) fn with_stored<T>(layer: &Path, is_alive: bool, act: impl FnOnce(Source<'_>) -> T) -> Option<T> {
    let upper = layer.join(UPPER);
    match File::open(layer.join(CHANGES)) {
        Ok(stream) => Some(act(Source::StoredStream(stream))),
        Err(_) if !upper.exists() => None,
        Err(_) => Some(act(if is_alive { Source::Layer(&upper) } else { Source::StoredLayer(&upper) })),
    }
}

pub(crate) fn open(folder: &Folder, mut scope: Scope, record: &Record) -> Result<Review> {
    // A guest sends at most its disk's size in data, and as much again in holes. A stored stream has passed that check.
    let size = |name| Some(folder.layer(record)?.join(name).metadata().ok()?.len());
    scope.max_bytes = size(CHANGES).or(size(DISK).map(|disk| 2 * disk)).unwrap_or(scope.max_bytes);
    let follow =
        |mut review: Review| review.follow(record.layer.as_deref().unwrap_or_default()).map(|()| review);
    Review::open(&folder.review(), scope).and_then(follow).step("open the sandbox's review")
}

/// Once a sandbox is gone, drops a layer that holds nothing. Returns a line about one that does.
pub(crate) fn settle(Claim { folder, record, .. }: &mut Claim, is_discarded: bool) -> Option<String> {
    let (scope, layer) = record.review.clone().zip(folder.layer(record))?;
    if is_discarded {
        // A `diff` may have the layer locked against removal.
        record.layer = None;
        let written = folder.write(record, true);
        folder.spend(&layer);
        return written
            .err()
            .filter(|_| layer.exists())
            .map(|failure| format!("{failure}; do not apply its changes"));
    }
    let count = || {
        with_stored(&layer, false, |source| open(folder, scope, record).ok()?.pending(source).ok()).flatten()
    };
    // A `diff` may hold the review while it waits for this process.
    let count =
        || File::open(folder.review()).map_or(true, |lock| lock.try_lock().is_ok()).then(count).flatten();
    let count = match may_hold_changes(folder, record).then(count) {
        None | Some(Some(0)) => {
            folder.spend(&layer);
            return None;
        }
        Some(Some(1)) => "1 change awaits".into(),
        Some(Some(count)) => format!("{count} changes await"),
        Some(None) => "changes await".into(),
    };
    let title = record.title();
    Some(format!("{count}{AWAITING}{title}`, then `cofferdam apply {title}` or `cofferdam rm {title}`"))
}
