//! The Kubernetes API: its client, and watches that outlast its outages.

use std::collections::BTreeSet;
use std::error::Error;
use std::pin::pin;
use std::time::Duration;

use cofferdam_api::RepeatedError;
use cofferdam_wire::{Failure, Result, Step};
use futures_util::StreamExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use kube::core::Status;
use kube::runtime::watcher;
use kube::runtime::watcher::Event;
use kube::{Client, Config, ResourceExt};
use serde_json::Value;

const FINDING: &str = "find the Kubernetes cluster";
const PATIENCE: Duration = Duration::from_secs(10);
/// A watch that has been cut off in silence is noticed soon after this many seconds.
const WATCH_SECONDS: u32 = 60;

#[derive(Clone, Copy)]
pub enum Kind {
    Node,
    Lease,
    Pod,
    Budget,
    Tenant,
    Key,
    SavedCopy,
}

impl Kind {
    fn resource(self) -> ApiResource {
        let (group, kind, plural) = match self {
            Self::Node => ("", "Node", "nodes"),
            Self::Lease => ("coordination.k8s.io", "Lease", "leases"),
            Self::Pod => ("", "Pod", "pods"),
            Self::Budget => ("policy", "PodDisruptionBudget", "poddisruptionbudgets"),
            Self::Tenant => ("cofferdam.internal", "Tenant", "tenants"),
            Self::SavedCopy => ("cofferdam.internal", "SavedCopy", "savedcopies"),
            Self::Key => ("cofferdam.internal", "ApiKey", "apikeys"),
        };
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", kind), plural)
    }

    /// `fields`, with its kind and version.
    pub fn object(self, mut fields: Value) -> Value {
        let ApiResource { api_version, kind, .. } = self.resource();
        (fields["apiVersion"], fields["kind"]) = (api_version.into(), kind.into());
        fields
    }
}

#[derive(Clone)]
pub struct Cluster(pub Client);

/// Waits a bounded time for a call.
pub async fn ask<T>(step: impl std::fmt::Display, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(PATIENCE, call).await {
        Ok(answer) => answer.map_err(|error| explain(step, &error)),
        Err(_) => {
            Err(Failure::new(step, "Kubernetes does not answer").remedy("check that its API server is up"))
        }
    }
}

/// The last of the causes, which says the most.
pub fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error)
}

fn explain(step: impl std::fmt::Display, error: &(dyn Error + 'static)) -> Failure {
    let cause = root_cause(error);
    let status = cause.downcast_ref::<Box<Status>>().map(|status| &**status).or(cause.downcast_ref());
    let Some(Status { code, message, .. }) = status else {
        return Failure::new(step, cause).remedy("check KUBECONFIG, and that the API server is up");
    };
    match code {
        401 | 403 => Failure::new(step, message).remedy("check the namespace, and this account's roles"),
        404 => Failure::new(step, message).remedy("check that the chart is installed, with all its crds"),
        _ => Failure::new(step, message),
    }
}

impl Cluster {
    /// By `KUBECONFIG`, or a Pod's service account. Either also gives the namespace.
    pub async fn connect() -> Result<Self> {
        Self::with(Self::find().await?)
    }

    /// Reads the settings, and dials nothing.
    pub(crate) async fn find() -> Result<Config> {
        let _ = std::sync::Arc::unwrap_or_clone(cofferdam_https::provider()).install_default();
        let found = Config::infer().await.step(FINDING);
        let mut config = found.map_err(|failure| failure.remedy("set KUBECONFIG, or run it in a Pod"))?;
        (config.connect_timeout, config.default_retry) = (Some(PATIENCE), false);
        config.read_timeout = Some(Duration::from_secs(WATCH_SECONDS.into()) + PATIENCE);
        Ok(config)
    }

    pub(crate) fn with(config: Config) -> Result<Self> {
        Client::try_from(config).map(Self).step(FINDING)
    }

    pub fn api(&self, kind: Kind) -> Api<DynamicObject> {
        match kind {
            Kind::Node => Api::all_with(self.0.clone(), &kind.resource()),
            _ => Api::default_namespaced_with(self.0.clone(), &kind.resource()),
        }
    }

    pub async fn create(&self, kind: Kind, fields: Value) -> kube::Result<DynamicObject> {
        let object = serde_json::from_value(kind.object(fields)).map_err(kube::Error::SerdeError)?;
        self.api(kind).create(&Default::default(), &object).await
    }

    /// Calls `changed` with the name of each object that comes, changes or goes. It returns once all that exist have
    /// been told, and goes on in the background.
    pub async fn follow(
        &self,
        kind: Kind,
        which: watcher::Config,
        mut changed: impl FnMut(&str, Option<&DynamicObject>) + Send + 'static,
    ) -> Result<()> {
        let (events, step) = (
            watcher::watcher(self.api(kind), which.timeout(WATCH_SECONDS)),
            format!("watch the {}", kind.resource().plural),
        );
        let (listed, is_listed) = tokio::sync::oneshot::channel();
        tokio::spawn(async move {
            let (mut events, mut listed, mut complaint) =
                (pin!(events), Some(listed), RepeatedError::default());
            let (mut known, mut unlisted) = (BTreeSet::<String>::new(), BTreeSet::new());
            while let Some(event) = events.next().await {
                // This comes before each try at a list, and so is no sign of health.
                if let Ok(Event::Init) = event {
                    unlisted = known.clone();
                    continue;
                }
                match complaint.of(event.map_err(|error| explain(&step, &error))) {
                    Some(Event::Init) => {}
                    Some(Event::Apply(object) | Event::InitApply(object)) => {
                        let name = object.name_any();
                        changed(&name, Some(&object));
                        unlisted.remove(&name);
                        known.insert(name);
                    }
                    Some(Event::Delete(object)) => {
                        known.remove(&object.name_any());
                        changed(&object.name_any(), None);
                    }
                    Some(Event::InitDone) => {
                        for name in std::mem::take(&mut unlisted) {
                            known.remove(&name);
                            changed(&name, None);
                        }
                        listed.take().map(|listed| listed.send(()));
                    }
                    None => tokio::time::sleep(Duration::from_millis(fastrand::u64(500..1500))).await,
                }
            }
        });
        is_listed.await.step("watch Kubernetes")
    }
}
