//! The first record of a sandbox's log.

use cofferdam_blueprint::Blueprint;
use cofferdam_events::Event as LogEvent;
use cofferdam_policy::{Policy, UpstreamProxy};
use cofferdam_tiers::Guest;
use serde_json::json;

use crate::watch::Coverage;

/// A policy with its limits filled in, and without what may be secret.
pub(crate) fn shown_policy(policy: &Policy) -> Policy {
    let mut policy = Policy { limits: policy.effective_limits(), ..policy.clone() };
    policy.env.set.iter_mut().for_each(|variable| variable.value = None);
    if let Some(UpstreamProxy::At { credentials, .. }) = &mut policy.network.upstream_proxy {
        *credentials = None;
    }
    policy.watch.webhook = None;
    policy.network.secret_from.clear();
    policy.home.defaults.values_mut().chain(policy.home.files.values_mut()).for_each(String::clear);
    policy
}

pub(super) fn build(
    Blueprint { spec, image, view, origin, .. }: &Blueprint,
    walls: Option<(&Guest, Coverage)>,
) -> LogEvent {
    let (guest, coverage) = walls.unzip();
    let (policy, webhook) =
        (shown_policy(&spec.policy), spec.policy.watch.webhook.as_ref().map(|webhook| webhook.host()));
    LogEvent::SandboxStart {
        name: spec.name.clone(),
        command: spec.command.iter().map(|word| word.to_string_lossy().into()).collect(),
        workspace: view.workspace.as_ref().map(|path| path.to_string_lossy().into()),
        image: image.as_ref().map(|image| image.digest.clone()),
        emulated: spec.emulate.then_some(true),
        snapshot: origin.snapshot().map(|snapshot| snapshot.title.clone()),
        warm: guest.and_then(|guest| guest.is_warm.then_some(true)),
        tenant: spec.tenant.clone(),
        policy: Box::new(policy),
        layers: json!(guest.map(|guest| guest.jail.layers())),
        sees: json!(coverage),
        webhook: webhook.map(|host| host.to_string()),
    }
}
