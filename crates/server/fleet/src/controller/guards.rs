//! A guard is an idle Pod that its disruption budget never lets go. `kubectl drain` ignores a DaemonSet, and so the
//! sandboxes, but waits for the guard. It is there from the start, since a drain looks for Pods only once.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use cofferdam_api::lock;
use cofferdam_wire::Result;
use kube::ResourceExt;
use kube::api::DeleteParams;
use kube::runtime::watcher::Config;
use serde_json::json;

use super::plan::is_emptied;
use crate::cluster::{Cluster, Kind, ask};
use crate::view::View;

/// Of the budget, of the service account, and before a node's tag, of each Pod.
const NAME: &str = "cofferdam-guard";

pub(super) struct Guards {
    cluster: Cluster,
    image: String,
    /// By name, whether each has ended, as it may at a reboot.
    pods: Arc<Mutex<BTreeMap<String, bool>>>,
}

impl Guards {
    pub async fn follow(cluster: &Cluster, image: String) -> Result<Self> {
        let guards = Self { cluster: cluster.clone(), image, pods: Arc::default() };
        let (ours, pods) =
            (Config::default().labels(&format!("app.kubernetes.io/name={NAME}")), Arc::clone(&guards.pods));
        cluster
            .follow(Kind::Pod, ours, move |name, pod| match pod.map(|pod| &pod.data["status"]["phase"]) {
                Some(phase) => _ = lock(&pods).insert(name.into(), phase == "Failed" || phase == "Succeeded"),
                None => _ = lock(&pods).remove(name),
            })
            .await
            .map(|()| guards)
    }

    /// Takes a few steps at a time, so that a rotation does not wait for a large fleet's guards.
    pub async fn mend(&self, view: &Mutex<View>) -> Result<()> {
        let mut spare = lock(&self.pods).clone();
        let mut missing = Vec::new();
        for node in lock(view).nodes().filter(|node| !is_emptied(node, SystemTime::now())) {
            let name = format!("{NAME}-{}", node.tag);
            match spare.get(&name) {
                Some(false) => _ = spare.remove(&name),
                None if !node.is_silent => missing.push((name, node.name.to_owned())),
                _ => {}
            }
        }
        let mut result = Ok(());
        for name in spare.keys().take(50) {
            let (pods, at_once) = (self.cluster.api(Kind::Pod), DeleteParams::default().grace_period(0));
            result = result.and(ask("remove a guard", pods.delete(name, &at_once)).await.map(drop));
        }
        fastrand::shuffle(&mut missing);
        for (name, node) in missing.into_iter().take(50) {
            self.add(&name, &node).await?;
        }
        result
    }

    /// The chart's admission policy allows the controller no other kind of Pod.
    async fn add(&self, name: &str, node: &str) -> Result<()> {
        let budget = ask("find the guards' budget", self.cluster.api(Kind::Budget).get(NAME)).await?;
        // `kubectl drain` refuses a Pod that has no controller. This one also takes the guards along at an uninstall.
        let owner = Kind::Budget.object(json!({ "name": NAME, "uid": budget.uid(), "controller": true }));
        let container = json!({
            "name": "guard",
            "image": self.image,
            "command": ["sleep", "infinity"],
            "resources": { "requests": { "cpu": "1m", "memory": "16Mi" }, "limits": { "memory": "16Mi" } },
            "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] }, "runAsUser": 65534 },
        });
        let pod = json!({
            "metadata": { "name": name, "labels": { "app.kubernetes.io/name": NAME }, "ownerReferences": [owner] },
            "spec": {
                "nodeName": node,
                "serviceAccountName": NAME,
                "automountServiceAccountToken": false,
                "terminationGracePeriodSeconds": 0,
                "tolerations": [{ "operator": "Exists" }],
                "containers": [container],
            },
        });
        ask("add a guard", self.cluster.create(Kind::Pod, pod)).await.map(drop)
    }
}
