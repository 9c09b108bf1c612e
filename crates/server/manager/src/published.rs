//! A node's ties to the object store and to the SavedCopy objects, and its own notes of what it has put there.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};

use cofferdam_api::{hash, lock};
use cofferdam_fleet::cluster::Cluster;
use cofferdam_fleet::copies::{Copies, SavedCopy};
use cofferdam_wire::{Result, Step};
use serde::{Deserialize, Serialize};

use crate::bucket::Bucket;
use crate::store::{Store, Table};

/// A piece of one of a snapshot's parts.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Chunk {
    pub part: String,
    pub offset: u64,
    /// Of the object, which is named for it.
    pub sha256: String,
}

/// A node's note of a paused sandbox, a snapshot or a template. It is stored, so fields are only added.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Published {
    /// The public id, and the SavedCopy's name.
    pub id: String,
    /// What the keys of its objects start with.
    pub prefix: String,
    /// The hash of its row, as that was last offered to other nodes. With none, no other node can take it over.
    pub offered: Option<String>,
    /// The snapshot whose chunks are in the store, and those.
    pub uploaded: Option<(String, Vec<Chunk>)>,
    /// It has been fetched, and is not yet known to be this node's.
    pub is_arriving: bool,
}

pub(crate) struct Publisher {
    pub node: String,
    pub bucket: Arc<Bucket>,
    pub copies: Copies,
    /// Set once the node has joined.
    cluster: OnceLock<(Cluster, tokio::runtime::Handle)>,
    notes: Mutex<BTreeMap<String, Published>>,
    /// How many saved things the store lacked when that was last counted.
    pub backlog: AtomicUsize,
}

/// What the keys of all of one Tenant's objects start with.
pub(crate) fn tenant_prefix(tenant: &str, identity: &str) -> String {
    format!("{tenant}/{}/", &hash(identity)[..16])
}

impl Publisher {
    pub fn new(node: &str, bucket: Arc<Bucket>, store: &Store) -> Result<Self> {
        let notes = store.all(Table::Published)?.into_iter().map(|note: Published| (note.id.clone(), note));
        Ok(Self {
            node: node.into(),
            bucket,
            copies: Copies::default(),
            cluster: OnceLock::new(),
            notes: Mutex::new(notes.collect()),
            backlog: 0.into(),
        })
    }

    pub async fn join(&self, cluster: &Cluster) -> Result<()> {
        let _ = self.cluster.set((cluster.clone(), tokio::runtime::Handle::current()));
        self.copies.follow(cluster).await
    }

    fn call<T>(&self, call: impl AsyncFnOnce(&Cluster) -> Result<T>) -> Result<T> {
        let (cluster, runtime) =
            self.cluster.get().ok_or("the node has not joined yet").step("ask Kubernetes")?;
        runtime.block_on(call(cluster))
    }

    /// As it is now, and not as the watch last saw it.
    pub fn read(&self, id: &str) -> Result<Option<SavedCopy>> {
        self.call(async |cluster| SavedCopy::read(cluster, id).await)
    }

    /// It fails if the object has changed since it was read.
    pub fn write(&self, id: &str, copy: &SavedCopy) -> Result<()> {
        self.call(async |cluster| copy.write(cluster, id).await)
    }

    pub fn delete(&self, id: &str, copy: &SavedCopy) -> Result<()> {
        self.call(async |cluster| copy.delete(cluster, id).await)
    }

    pub fn note(&self, id: &str) -> Option<Published> {
        lock(&self.notes).get(id).cloned()
    }

    /// By id, what was last offered, and whether any chunks are in the store.
    pub fn summaries(&self) -> BTreeMap<String, (Option<String>, bool)> {
        let summarize =
            |note: &Published| (note.offered.clone(), note.uploaded.is_some() || note.is_arriving);
        lock(&self.notes).iter().map(|(id, note)| (id.clone(), summarize(note))).collect()
    }

    pub fn keep(&self, store: &Mutex<Store>, note: &Published) -> Result<()> {
        let mut notes = lock(&self.notes);
        lock(store).put(Table::Published, &note.id, note)?;
        notes.insert(note.id.clone(), note.clone());
        Ok(())
    }

    pub fn forget(&self, store: &Mutex<Store>, id: &str) -> Result<()> {
        let mut notes = lock(&self.notes);
        lock(store).delete(Table::Published, id)?;
        notes.remove(id);
        Ok(())
    }

    /// With what earlier Tenants of that name have left.
    pub fn clear_tenant(&self, tenant: &str) -> Result<()> {
        self.bucket.clear(&format!("{tenant}/"), |_| false)
    }
}
