//! Where a sandbox's held changes are, while it lives and after.

use std::fs::File;
use std::path::Path;

use cofferdam_review::{Review, Scope, Source};
use cofferdam_wire::{Result, Step};

use crate::registry::{CHANGES, Claim, DISK, Folder, Record, UPPER, may_hold_changes};

pub const AWAITING: &str = " review: see `cofferdam diff ";

/// The changes, unless they are still inside a microVM or its disk.
pub fn with_stored<T>(layer: &Path, is_alive: bool, act: impl FnOnce(Source<'_>) -> T) -> Option<T> {
    let upper = layer.join(UPPER);
    match File::open(layer.join(CHANGES)) {
        Ok(stream) => Some(act(Source::StoredStream(stream))),
        Err(_) if !upper.exists() => None,
        Err(_) => Some(act(if is_alive { Source::Layer(&upper) } else { Source::StoredLayer(&upper) })),
    }
}

pub fn open(folder: &Folder, mut scope: Scope, record: &Record) -> Result<Review> {
    // A guest sends at most its disk's size in data, and as much again in holes. A stored stream has passed that check.
    let size = |name| Some(folder.layer(record)?.join(name).metadata().ok()?.len());
    scope.max_bytes = size(CHANGES).or(size(DISK).map(|disk| 2 * disk)).unwrap_or(scope.max_bytes);
    let follow =
        |mut review: Review| review.follow(record.layer.as_deref().unwrap_or_default()).map(|()| review);
    Review::open(&folder.review(), scope).and_then(follow).step("open the sandbox's review")
}

/// Applies what is not held back of the changes of a sandbox that is gone.
pub fn apply_free(Claim { folder, record, .. }: &Claim) -> Result<()> {
    let Some((scope, layer)) = record.review.clone().zip(folder.layer(record)) else { return Ok(()) };
    let mut review = open(folder, scope, record)?;
    with_stored(&layer, false, |source| review.apply(source, &[], false))
        .transpose()
        .map(drop)
        .step("apply the sandbox's changes")
}

/// Once a sandbox is gone, drops a layer that holds nothing. Returns a line about one that does.
pub fn settle(Claim { folder, record, .. }: &mut Claim, is_discarded: bool) -> Option<String> {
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
