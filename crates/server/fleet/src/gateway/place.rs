//! Which node gets a new sandbox, or a build.

use cofferdam_api::{Tenant, USUAL_MEMORY_BYTES, hash};
use cofferdam_policy::Isolation;

use super::link::Target;
use crate::view::{Node, View};

#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub tenant: &'a str,
    pub terms: &'a Tenant,
    pub isolation: Isolation,
}

/// In millionths, of whichever is the scarcer.
fn load(node: &Node<'_>) -> u128 {
    let (used, pending, capacity) = (node.entry.used, node.entry.pending, node.report.capacity);
    let share = |used: u64, starting: u64, all: u64| {
        (u128::from(used) + u128::from(starting)) * 1_000_000 / u128::from(all.max(1))
    };
    share(used.sandboxes, pending, capacity.sandboxes).max(share(
        used.memory,
        pending * USUAL_MEMORY_BYTES,
        capacity.memory,
    ))
}

impl Wanted<'_> {
    /// Whether or not it takes sandboxes now.
    pub fn suits(&self, node: &Node<'_>) -> bool {
        node.report.isolation == self.isolation && node.machine.is_for(self.tenant, self.terms)
    }

    fn open<'a>(&self, view: &'a View, tried: &[Target]) -> impl Iterator<Item = Node<'a>> {
        view.nodes().filter(move |node| {
            node.is_serving()
                && node.machine.address.is_some()
                && self.suits(node)
                && tried.iter().all(|other| other.tag != node.tag)
        })
    }

    /// The least loaded. Chance settles a tie, so that gateways do not all pick one node.
    pub fn for_sandbox(&self, view: &View, template: &str, tried: &[Target]) -> Option<Target> {
        let fit = self.open(view, tried).filter(|node| node.has_template(template));
        Target::of(fit.min_by_key(|node| (node.has_failed(), load(node), fastrand::u32(..)))?)
    }

    /// The same node for each repeat of a request, through any gateway, so that it is answered and not done again.
    pub fn for_repeatable(&self, view: &View, template: &str, key: &str, tried: &[Target]) -> Option<Target> {
        let fit = self.open(view, tried).filter(|node| node.has_template(template));
        Target::of(fit.min_by_key(|node| hash(format!("{}/{key}/{}", self.tenant, node.name)))?)
    }

    /// Always the same for one tenant, so that a build finds the templates that it starts from or replaces.
    pub fn for_build(&self, view: &View, tried: &[Target]) -> Option<Target> {
        Target::of(self.open(view, tried).min_by_key(|node| hash(format!("{}/{}", self.tenant, node.name)))?)
    }
}

#[cfg(test)]
mod tests {
    use cofferdam_api::BASE;
    use serde_json::json;

    use super::*;
    use crate::objects::{Machine, tag_of};
    use crate::view::tests::fleet;

    #[test]
    fn nodes_are_tried_from_the_emptiest_and_only_if_they_suit() {
        let open = Machine::default;
        let with = |sandboxes: u64, memory: u64| json!({ "usage": { "x": { "sandboxes": sandboxes, "memory": memory, "disk": 0 } } });
        let view = fleet(vec![
            ("few", open(), with(2, 0)),
            ("many", open(), with(5, 0)),
            ("heavy", open(), with(1, 1 << 40)),
            ("own", Machine { tenant: Some("acme".into()), ..open() }, with(3, 0)),
            ("anothers", Machine { tenant: Some("other".into()), ..open() }, json!({})),
            ("cordoned", Machine { is_cordoned: true, ..open() }, json!({})),
            ("rotating", Machine { rotation: Some("too-old".into()), ..open() }, json!({})),
            ("tainted", open(), json!({ "tainted": true })),
            ("closing", open(), json!({ "accepting": false })),
            ("guests", open(), json!({ "isolation": "gvisor" })),
            ("bare", open(), json!({ "templates": [] })),
            ("later", open(), json!({ "version": 2 })),
        ]);
        let order = |is_dedicated, isolation| {
            let (terms, mut tried) = (Tenant { is_dedicated, ..Tenant::nobody() }, Vec::new());
            while let Some(node) =
                (Wanted { tenant: "acme", terms: &terms, isolation }).for_sandbox(&view, BASE, &tried)
            {
                tried.push(node);
            }
            tried.into_iter().map(|node| node.tag).collect::<Vec<_>>()
        };
        assert_eq!(order(false, Isolation::Container), ["few", "own", "many", "heavy"].map(tag_of));
        assert_eq!(order(true, Isolation::Container), [tag_of("own")]);
        assert_eq!(order(false, Isolation::Gvisor), [tag_of("guests")]);
        assert!(order(false, Isolation::Microvm).is_empty());
    }
}
