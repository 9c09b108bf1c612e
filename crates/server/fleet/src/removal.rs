//! `cofferdam tenant rm --kubernetes`. It marks the Tenant, and deletes it only once every node has purged it. So a node
//! that is down finds the mark when it comes back, and a Tenant that is deleted by mistake destroys nothing.

use std::time::{Duration, Instant};

use cofferdam_wire::{ErrorKind, Failure, Result};
use kube::ResourceExt;
use kube::api::{DynamicObject, Patch};
use serde_json::json;

use crate::cluster::{Cluster, Kind, ask};
use crate::objects::{LEASE, REMOVED, Report};

const POLL_TIME: Duration = Duration::from_millis(250);

pub fn remove_tenant(tenant: &str, patience: Duration) -> Result<()> {
    cofferdam_frontend::block_on(async {
        let (cluster, step) = (Cluster::connect().await?, format!("remove the tenant {tenant}"));
        let tenants = cluster.api(Kind::Tenant);
        if ask(&step, tenants.get_opt(tenant)).await?.is_none() {
            let cause = format!("the namespace {} has no Tenant of that name", cluster.0.default_namespace());
            return Err(Failure::new(step, cause).of_kind(ErrorKind::NotFound).remedy(
                "see `kubectl get tenants`; to remove what a deleted one has left, make a key for it first",
            ));
        }
        let mark = Patch::Merge(json!({ "metadata": { "annotations": { REMOVED: "true" } } }));
        ask(&step, tenants.patch(tenant, &Default::default(), &mark)).await?;
        delete_all(&cluster, Kind::Key, tenant).await?;

        let deadline = Instant::now() + patience;
        loop {
            let leases = ask(&step, cluster.api(Kind::Lease).list(&Default::default())).await?;
            let is_behind = |lease: &&DynamicObject| {
                Report::of(lease).is_none_or(|report| !report.purged.contains(tenant))
            };
            let names = leases.iter().filter(is_behind).map(ResourceExt::name_any);
            let behind: Vec<_> =
                names.filter_map(|name| Some(name.strip_prefix(LEASE)?.to_owned())).collect();
            if behind.is_empty() {
                break;
            } else if Instant::now() > deadline {
                let cause = format!(
                    "it is shut out, but these nodes have not said that they have purged it: {}",
                    behind.join(", ")
                );
                return Err(Failure::new(step, cause)
                    .remedy("run this again once each is back and upgraded, or its Node is deleted"));
            }
            tokio::time::sleep(POLL_TIME).await;
        }
        delete_all(&cluster, Kind::SavedCopy, tenant).await?;
        ask(&step, tenants.delete(tenant, &Default::default())).await.map(drop)
    })
}

async fn delete_all(cluster: &Cluster, kind: Kind, tenant: &str) -> Result<()> {
    // A fleet with no object store may lack the kind, and a node may have deleted an object first.
    fn unless_missing<T>(result: kube::Result<T>) -> kube::Result<Option<T>> {
        match result {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            other => other.map(Some),
        }
    }
    let (api, step) = (cluster.api(kind), "delete what the tenant had");
    let all = ask(step, async { unless_missing(api.list(&Default::default()).await) }).await?;
    for object in all.iter().flatten().filter(|object| object.data["spec"]["tenant"] == tenant) {
        ask(step, async { unless_missing(api.delete(&object.name_any(), &Default::default()).await) })
            .await?;
    }
    Ok(())
}
