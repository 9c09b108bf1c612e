//! Keys as ApiKey objects, which hold only their hashes.

use std::collections::BTreeMap;
use std::io::Write;

use cofferdam_api::{Key, KeyOwner, Keys, hash, new_key, no_such_key};
use cofferdam_wire::{Failure, Result, random_hex};
use kube::ResourceExt;
use kube::api::{DynamicObject, Patch};
use serde_json::json;

use super::cluster::{Cluster, Kind, ask};
use super::objects::{IDENTITY, Identity};

fn field<'a>(key: &'a DynamicObject, name: &str) -> &'a str {
    key.data["spec"][name].as_str().unwrap_or_default()
}

/// A gateway's or a node's copy of them.
#[derive(Default)]
pub struct Keyring {
    hashes: BTreeMap<String, String>,
    /// By hash and name, since two objects may have one hash.
    tenants: BTreeMap<(String, String), String>,
}

impl Keyring {
    pub fn set(&mut self, name: &str, key: Option<&DynamicObject>) {
        self.hashes.remove(name).map(|hash| self.tenants.remove(&(hash, name.into())));
        if let Some(key) = key.filter(|key| key.metadata.deletion_timestamp.is_none()) {
            self.hashes.insert(name.into(), field(key, "sha256").into());
            self.tenants.insert((field(key, "sha256").into(), name.into()), field(key, "tenant").into());
        }
    }

    pub fn owner_of(&self, wanted: &str) -> Option<KeyOwner> {
        let ((hash, id), tenant) = self.tenants.range((wanted.into(), String::new())..).next()?;
        (hash == wanted).then(|| KeyOwner { tenant: tenant.clone(), id: id.clone() })
    }

    pub fn hashes_of(&self, tenant: &str) -> Vec<String> {
        self.tenants.iter().filter(|(_, owner)| *owner == tenant).map(|((hash, _), _)| hash.clone()).collect()
    }
}

/// Those of the current namespace.
pub struct ClusterKeys;

async fn all(cluster: &Cluster) -> Result<Vec<DynamicObject>> {
    Ok(ask("list the keys", cluster.api(Kind::Key).list(&Default::default())).await?.items)
}

impl Keys for ClusterKeys {
    /// Makes the Tenant too, if there is none. Its keys go when it does.
    fn create_key(&self, tenant: &str) -> Result<String> {
        cofferdam_frontend::block_on(async {
            let (cluster, key) = (Cluster::connect().await?, new_key()?);
            let namespace = cluster.0.default_namespace();
            ask("find the chart", cluster.api(Kind::Budget).get_opt("cofferdam-gateway")).await?.ok_or_else(
                || {
                    Failure::new(
                        "make a key",
                        format_args!("the chart is not installed in the namespace {namespace}"),
                    )
                    .remedy("choose its namespace with `kubectl config set-context --current --namespace`")
                },
            )?;
            let owner = match ask("find the tenant", cluster.api(Kind::Tenant).get_opt(tenant)).await? {
                Some(owner) => owner,
                None => {
                    let fields = json!({ "metadata": { "name": tenant }, "spec": {} });
                    let made = ask("make the tenant", cluster.create(Kind::Tenant, fields)).await?;
                    let note = format!(
                        "made the Tenant {tenant} in the namespace {namespace}, with the default terms"
                    );
                    let _ = writeln!(std::io::stderr(), "cofferdam: {note}");
                    made
                }
            };
            let identity = Identity::of(&owner);
            if identity.is_removed {
                return Err(Failure::new("make a key", format_args!("the tenant {tenant} is being removed"))
                    .remedy(format!(
                        "run `cofferdam tenant rm {tenant} --kubernetes`, which waits for that"
                    )));
            } else if !owner.annotations().contains_key(IDENTITY) {
                let mark = Patch::Merge(json!({ "metadata": { "annotations": { IDENTITY: identity.id } } }));
                ask("mark the tenant", cluster.api(Kind::Tenant).patch(tenant, &Default::default(), &mark))
                    .await?;
            }
            let owner = Kind::Tenant.object(json!({ "name": tenant, "uid": owner.uid() }));
            let fields = json!({
                "metadata": { "name": random_hex(4)?, "ownerReferences": [owner] },
                "spec": { "tenant": tenant, "sha256": hash(&key) },
            });
            ask("store the key", cluster.create(Kind::Key, fields)).await.map(|_| key)
        })
    }

    fn keys(&self) -> Result<Vec<Key>> {
        let describe = |key: DynamicObject| Key {
            id: key.name_any(),
            tenant: field(&key, "tenant").into(),
            created: key.creation_timestamp().map(|time| time.0.to_string()).unwrap_or_default(),
        };
        cofferdam_frontend::block_on(async {
            Ok(all(&Cluster::connect().await?).await?.into_iter().map(describe).collect())
        })
    }

    fn revoke_key(&self, wanted: &str) -> Result<()> {
        cofferdam_frontend::block_on(async {
            let cluster = Cluster::connect().await?;
            let mut keys = all(&cluster).await?;
            keys.retain(|key| key.name_any() == wanted || field(key, "sha256") == hash(wanted));
            for key in &keys {
                ask("revoke the key", cluster.api(Kind::Key).delete(&key.name_any(), &Default::default()))
                    .await?;
            }
            keys.first().map(drop).ok_or_else(no_such_key)
        })
    }
}
