//! Which node takes over each thing in the object store whose holder is going or gone. This has no I/O.

use std::time::{Duration, SystemTime};

use cofferdam_api::hash;

use crate::copies::{SavedCopy, TAINTED};
use crate::objects::tag_of;
use crate::view::{Node, View};

/// How long the object of a deleted thing stays, for an earlier holder that has been away.
const TOMBSTONE_TIME: Duration = Duration::from_hours(30 * 24);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Change {
    Distrust,
    Assign(Option<String>),
    Delete,
    /// It is gone, and an earlier holder that comes back must learn of that.
    Retire,
    /// It should move, and no node can take it.
    Strand,
}

fn can_take(node: &Node<'_>, copy: &SavedCopy, view: &View) -> bool {
    let (report, holder) = (node.report, view.machines().find(|(name, _)| **name == copy.holder));
    // A shared node passes nothing to a tenant's own.
    let is_from_alike = holder.is_none_or(|(_, machine)| machine.tenant == node.machine.tenant);
    node.is_serving()
        && node.entry.was_renewed
        && report.has_store
        && node.name != copy.holder
        && report.isolation == copy.isolation
        && node.machine.tenant.as_ref().map_or(!copy.dedicated, |own| *own == copy.tenant && is_from_alike)
        && node.has_template(&copy.template)
        && copy.image.as_ref().is_none_or(|digest| report.images.contains(digest))
}

/// The uids of the Nodes that are tainted.
pub(super) fn tainted(view: &View) -> Vec<String> {
    let labelled = view.machines().map(|(_, machine)| machine).filter(|machine| machine.is_tainted());
    let reported = view.nodes().filter(Node::is_tainted).map(|node| node.machine);
    labelled.chain(reported).map(|machine| machine.uid.clone()).collect()
}

pub(super) fn plan(
    id: &str,
    copy: &SavedCopy,
    view: &View,
    tainted: &[String],
    now: SystemTime,
) -> Option<Change> {
    if id.starts_with(TAINTED) {
        return None;
    } else if !copy.is_genuine(id) {
        return Some(Change::Delete);
    } else if let Some(deleted) = &copy.deleted {
        let age =
            humantime::parse_rfc3339(deleted).ok().map(|time| now.duration_since(time).unwrap_or_default());
        return age.is_none_or(|age| age > TOMBSTONE_TIME).then_some(Change::Delete);
    } else if copy.distrusted {
        return None;
    } else if tainted.iter().any(|uid| copy.hosts.contains(uid)) {
        return Some(Change::Distrust);
    }
    let holder = view.node(&tag_of(&copy.holder));
    if copy.index.is_none() {
        // It was running on a host that is no more.
        let is_gone = holder.is_none() && view.machines().all(|(name, _)| name != copy.holder);
        return is_gone.then_some(if copy.hosts.len() > 1 { Change::Retire } else { Change::Delete });
    }
    if holder.is_some_and(|node| !node.is_silent && !node.machine.is_closed()) {
        return copy.successor.is_some().then_some(Change::Assign(None));
    }
    if copy
        .successor
        .as_ref()
        .and_then(|name| view.node(&tag_of(name)))
        .is_some_and(|node| can_take(&node, copy, view))
    {
        return None;
    }
    // A tenant's templates go where its next build will, and the rest are spread.
    let seed = if id.starts_with("template-") { &copy.tenant } else { id };
    let chosen = view
        .nodes()
        .filter(|node| can_take(node, copy, view))
        .min_by_key(|node| hash(format!("{seed}/{}", node.name)));
    Some(match chosen {
        Some(node) => Change::Assign(Some(node.name.into())),
        None if copy.successor.is_some() => Change::Assign(None),
        None => Change::Strand,
    })
}

#[cfg(test)]
mod tests {
    use cofferdam_policy::Isolation;
    use serde_json::json;

    use super::*;
    use crate::objects::Machine;
    use crate::view::tests::fleet;

    #[test]
    fn a_copy_moves_only_from_a_holder_that_is_going_to_a_node_that_can_run_it() {
        let machine = |uid: &str| Machine { uid: uid.into(), ..Machine::default() };
        let view = fleet(vec![
            ("open", machine("1"), json!({ "images": ["sha256:a"] })),
            ("closed", Machine { is_cordoned: true, ..machine("2") }, json!({})),
            ("tainted", machine("3"), json!({ "tainted": true })),
            ("bare", machine("4"), json!({ "hasStore": false })),
            ("anothers", Machine { tenant: Some("other".into()), ..machine("5") }, json!({})),
        ]);
        let on = |holder: &str| SavedCopy {
            index: Some(String::new()),
            template: "base".into(),
            origin: "first".into(),
            ..SavedCopy::new("acme", "", holder, Isolation::Container)
        };
        let (to_open, long_ago) = (|| Some(Change::Assign(Some("open".into()))), "2001-01-01T00:00:00Z");
        for (copy, expected) in [
            (on("open"), None),
            (on("closed"), to_open()),
            (on("deleted"), to_open()),
            (SavedCopy { image: Some("sha256:a".into()), ..on("closed") }, to_open()),
            (SavedCopy { successor: Some("open".into()), ..on("closed") }, None),
            (SavedCopy { successor: Some("closed".into()), ..on("open") }, Some(Change::Assign(None))),
            (SavedCopy { image: Some("sha256:b".into()), ..on("closed") }, Some(Change::Strand)),
            (SavedCopy { dedicated: true, ..on("closed") }, Some(Change::Strand)),
            (SavedCopy { isolation: Isolation::Gvisor, ..on("closed") }, Some(Change::Strand)),
            (SavedCopy { hosts: ["3".into(), "1".into()].into(), ..on("open") }, Some(Change::Distrust)),
            (SavedCopy { distrusted: true, ..on("deleted") }, None),
            (SavedCopy { index: None, ..on("closed") }, None),
            (SavedCopy { index: None, ..on("deleted") }, Some(Change::Delete)),
            (
                SavedCopy { index: None, hosts: ["1".into(), "9".into()].into(), ..on("deleted") },
                Some(Change::Retire),
            ),
            (SavedCopy { origin: "open".into(), ..on("open") }, Some(Change::Delete)),
            (SavedCopy { tenant: "other".into(), dedicated: true, ..on("closed") }, Some(Change::Strand)),
            (SavedCopy { deleted: Some(long_ago.into()), ..on("open") }, Some(Change::Delete)),
            (SavedCopy { deleted: Some(cofferdam_api::date(SystemTime::now())), ..on("deleted") }, None),
        ] {
            assert_eq!(
                plan(&tag_of("first"), &copy, &view, &tainted(&view), SystemTime::now()),
                expected,
                "{copy:?}"
            );
        }
    }
}
