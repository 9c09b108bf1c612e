//! SavedCopy objects. Each stands for a paused sandbox, a snapshot or a template in the object store, and is named by
//! its id. The chart's admission policy lets only its holder change one, and only its successor take it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use cofferdam_api::lock;
use cofferdam_policy::Isolation;
use cofferdam_wire::{Result, Step};
use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject, Preconditions};
use kube::runtime::watcher::Config;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cluster::{Cluster, Kind, ask};
use crate::objects::{tag_in, tag_of};

/// Before a Node's uid, the name of an object that says only that the Node was tainted. It outlasts the Node.
pub(crate) const TAINTED: &str = "tainted-";

/// Other releases read it, so fields are only added.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedCopy {
    pub tenant: String,
    /// Which Tenant of that name.
    pub identity: String,
    /// The node that made it, whose tag ends its id.
    pub origin: String,
    /// The node that has it, and answers for it.
    pub holder: String,
    /// The node that the controller has chosen to take it over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub successor: Option<String>,
    /// The uids of all the Nodes that its files have been on.
    pub hosts: BTreeSet<String>,
    /// The SHA-256 of its index in the store. A sandbox that runs has none, and cannot be taken over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<String>,
    /// These four say which nodes could take it.
    pub isolation: Isolation,
    pub template: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    pub dedicated: bool,
    /// One of its hosts was found tainted.
    pub distrusted: bool,
    /// When it was deleted, in RFC 3339. The object stays for a while, for an earlier holder that has been away.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted: Option<String>,
    /// The object's, as it was read. One that is yet to be made has none.
    #[serde(skip)]
    pub version: Option<String>,
    /// When this process read it.
    #[serde(skip)]
    pub seen: Option<Instant>,
}

impl SavedCopy {
    pub fn new(tenant: &str, identity: &str, node: &str, isolation: Isolation) -> Self {
        let (tenant, identity) = (tenant.into(), identity.into());
        Self { tenant, identity, origin: node.into(), holder: node.into(), isolation, ..Self::default() }
    }

    pub(crate) fn of(object: &DynamicObject) -> serde_json::Result<Self> {
        let (version, seen) = (object.resource_version(), Some(Instant::now()));
        Ok(Self { version, seen, ..Self::deserialize(&object.data["spec"])? })
    }

    /// Any node can make an object of any name, but only the one that made an id can say where that has gone.
    pub fn is_genuine(&self, id: &str) -> bool {
        Some(&*tag_of(&self.origin)) == tag_in(id)
    }

    /// Whether another node could take it over.
    pub fn is_offered(&self) -> bool {
        self.index.is_some() && !self.distrusted
    }

    pub async fn read(cluster: &Cluster, id: &str) -> Result<Option<Self>> {
        let step = format!("read the SavedCopy {id}");
        ask(&step, cluster.api(Kind::SavedCopy).get_opt(id))
            .await?
            .as_ref()
            .map(Self::of)
            .transpose()
            .step(step)
    }

    /// It fails if the object has changed since it was read.
    pub async fn write(&self, cluster: &Cluster, id: &str) -> Result<()> {
        let (step, api) = (format!("write the SavedCopy {id}"), cluster.api(Kind::SavedCopy));
        let fields = json!({ "metadata": { "name": id, "resourceVersion": self.version }, "spec": self });
        let object = serde_json::from_value(Kind::SavedCopy.object(fields)).step(&step)?;
        match self.version {
            Some(_) => ask(step, api.replace(id, &Default::default(), &object)).await.map(drop),
            None => ask(step, api.create(&Default::default(), &object)).await.map(drop),
        }
    }

    /// As with a write, it fails if the object has changed.
    pub async fn delete(&self, cluster: &Cluster, id: &str) -> Result<()> {
        let unchanged = DeleteParams::default()
            .preconditions(Preconditions { resource_version: self.version.clone(), uid: None });
        ask(format!("delete the SavedCopy {id}"), cluster.api(Kind::SavedCopy).delete(id, &unchanged))
            .await
            .map(drop)
    }
}

/// All of them, by id, as a watch has last seen them.
#[derive(Default)]
pub struct Copies(Arc<Mutex<BTreeMap<String, SavedCopy>>>);

impl Copies {
    pub async fn follow(&self, cluster: &Cluster) -> Result<()> {
        let all = Arc::clone(&self.0);
        let set = move |id: &str, object: Option<&DynamicObject>| match object
            .and_then(|object| SavedCopy::of(object).ok())
        {
            Some(copy) => drop(lock(&all).insert(id.into(), copy)),
            None => drop(lock(&all).remove(id)),
        };
        cluster.follow(Kind::SavedCopy, Config::default(), set).await
    }

    pub fn get(&self, id: &str) -> Option<SavedCopy> {
        lock(&self.0).get(id).cloned()
    }

    /// Whether the Node of this uid has ever been found tainted.
    pub fn is_tainted(&self, uid: &str) -> bool {
        lock(&self.0).contains_key(&format!("{TAINTED}{uid}"))
    }

    pub fn matching(&self, is_wanted: impl Fn(&str, &SavedCopy) -> bool) -> BTreeMap<String, SavedCopy> {
        let all = lock(&self.0);
        all.iter()
            .filter(|(id, copy)| is_wanted(id, copy))
            .map(|(id, copy)| (id.clone(), copy.clone()))
            .collect()
    }
}
