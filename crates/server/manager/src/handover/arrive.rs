//! Takes a saved thing over from another node. That node may have been taken over itself, and not been found out. So
//! the thing gets this node's own policy, and nothing that came with it names a path on this host.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::SystemTime;

use cofferdam_api::{NetworkRequest, lock, log};
use cofferdam_fleet::copies::SavedCopy;
use cofferdam_policy::{Policy, defaults};
use cofferdam_state::registry::{Folder, Record, is_id, remove_tree};
use cofferdam_state::snapshot::PAUSED;
use cofferdam_state::{check_name, state_directory};
use cofferdam_supervisor::{Handle, can_share_memory};
use cofferdam_wire::{ErrorKind, Failure, Result, Step};
use serde_json::json;

use super::bundle::{Bundle, Item};
use super::{UNCERTAIN, failure};
use crate::published::{Published, Publisher, tenant_prefix};
use crate::records::{State, is_tenants};
use crate::snapshots::MIN_BYTES;
use crate::state::Server;
use crate::store::Table;

const STEP: &str = "take it over";
/// For a guest's kernel and a VMM's state, beyond twice the sandbox's own limits.
const SLACK_BYTES: u64 = 2 << 30;

/// Whether the bundle is of the thing that the SavedCopy names.
fn is_of(Bundle { item, name, .. }: &Bundle, id: &str, tenant: &str) -> bool {
    let is_it = match item {
        Item::Sandbox(facts) => {
            facts.public_id.as_deref() == Some(id) && id.starts_with(&facts.id) && name.starts_with(PAUSED)
        }
        Item::Snapshot(snapshot) => snapshot.id == id && name == id && is_tenants(id),
    };
    is_it && is_id(item.folder()) && check_name(name).is_ok() && item.build().tenant == tenant
}

impl Server {
    pub(super) fn take_over(&self, publisher: &Publisher, id: &str, mut copy: SavedCopy) -> Result<()> {
        let Some((member, index)) = self.member.as_ref().zip(copy.index.clone()) else { return Ok(()) };
        let is_current = || self.identity_of(&copy.tenant).as_ref() == Some(&copy.identity);
        let (Some(uid), true) = (member.uid(), is_current()) else { return Ok(()) };
        if !member.is_for(&copy.tenant) || copy.isolation != self.settings.policy.isolation {
            return Err(Failure::new(STEP, "this node is not for its tenant, or not of its tier"));
        }
        let prefix = format!("{}{id}/", tenant_prefix(&copy.tenant, &copy.identity));
        let mut bundle = Bundle::download_index(&publisher.bucket, &prefix, &index)?;
        if !is_of(&bundle, id, &copy.tenant) {
            return Err(Failure::new(STEP, "its index is of something else"));
        }
        let uploaded = Some((bundle.name.clone(), bundle.chunks.clone()));
        // A removal of the tenant waits for this, as it does for a sandbox that is starting.
        let _arriving = self.hold_off_removal(&copy.tenant);
        let policy = self.adapt(&mut bundle.item, &copy)?;
        let (existing, earlier) = (Self::existing_folder(&bundle)?, bundle.record.policy.clone());
        bundle.record = match &existing {
            Some(handle) => handle.folder().read()?,
            None => self.own_record(&bundle, policy)?,
        };
        if !can_share_memory(&earlier, &bundle.record.policy) {
            bundle.manifest.drop_memory();
        }

        let work = state_directory("server")?.join("arriving");
        let staged = Folder { path: work.join(bundle.item.folder()) };
        let snapshot = staged.snapshots().join(&bundle.name);
        remove_tree(&work)
            .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&snapshot))
            .step(STEP)?;
        let build = bundle.item.build();
        let room =
            build.disk_bytes.saturating_add(build.memory_bytes).saturating_mul(2).saturating_add(SLACK_BYTES);
        let fetched = bundle.download(&publisher.bucket, &prefix, &snapshot, room).and_then(|()| {
            staged.write(&bundle.record, true)?;
            let note = Published {
                id: id.into(),
                prefix,
                offered: Some(UNCERTAIN.into()),
                uploaded,
                is_arriving: true,
            };
            if !is_current() {
                return Err(Failure::new(STEP, "its tenant has been removed"));
            }
            publisher.keep(&self.store, &note)?;
            self.install(bundle, &staged, existing.as_ref()).map(|()| note)
        });
        let _ = remove_tree(&work);
        let note = fetched?;

        // It is here before the gateways hear so. If this write fails, the next round lets it go again.
        let from = std::mem::replace(&mut copy.holder, publisher.node.clone());
        copy.hosts.insert(uid);
        publisher.write(id, &SavedCopy { successor: None, ..copy.clone() })?;
        if let Some(note) = publisher.note(&note.id) {
            publisher.keep(&self.store, &Published { is_arriving: false, ..note })?;
        }
        log::info(
            "take-over",
            format_args!("took over {id} from {from}"),
            json!({ "tenant": copy.tenant, "subject": id }),
        );
        Ok(())
    }

    /// Holds the item to this node's ceiling, and returns its policy here.
    fn adapt(&self, item: &mut Item, copy: &SavedCopy) -> Result<Policy> {
        let (build, network) = match item {
            Item::Sandbox(facts) => (&mut facts.build, facts.network.clone()),
            Item::Snapshot(snapshot) => (&mut snapshot.build, NetworkRequest::default()),
        };
        build.hosts.extend(copy.hosts.iter().cloned());
        self.check_trusted("", build).map_err(failure)?;
        let policy = self.policy_for(build, &network).map_err(failure)?;
        let (now, lifetime) =
            (SystemTime::now(), policy.limits.timeout.unwrap_or(defaults::TIMEOUT).duration());
        // A date that cannot be written in RFC 3339 would fail every list.
        match item {
            Item::Sandbox(facts) => {
                (facts.state, facts.expires) = (State::Stored, facts.expires.min(now + lifetime));
                (facts.started, facts.ends) = (facts.started.min(now), facts.ends.min(facts.expires));
                facts.retained_since = facts.retained_since.map(|since| since.min(now));
            }
            Item::Snapshot(snapshot) => snapshot.created = snapshot.created.min(now),
        }
        Ok(policy)
    }

    /// Another snapshot of the same sandbox may be here already.
    fn existing_folder(bundle: &Bundle) -> Result<Option<Handle>> {
        match Handle::find(bundle.item.folder()) {
            Err(failure) if failure.kind() == ErrorKind::NotFound => Ok(None),
            Ok(handle) if handle.tenant() != Some(&bundle.item.build().tenant) => {
                Err(Failure::new(STEP, "another tenant's sandbox has its id"))
            }
            found => found.map(Some),
        }
    }

    fn own_record(&self, Bundle { item, record, .. }: &Bundle, policy: Policy) -> Result<Record> {
        let images = cofferdam_image::Store::open(&state_directory("images")?)?;
        if let Some(digest) = record.image.as_ref().filter(|digest| images.by_digest(digest).is_none()) {
            let digest = cofferdam_policy::printable(digest.as_bytes(), 80);
            return Err(Failure::new(STEP, format_args!("this node lacks its image, {digest}"))
                .remedy("pull that here"));
        }
        let now = SystemTime::now();
        Ok(Record {
            version: Record::VERSION,
            id: item.folder().into(),
            name: None,
            parent: None,
            created: record.created.min(now),
            expires: now,
            policy,
            policy_files: Vec::new(),
            workspace: None,
            directory: "/".into(),
            emulate: self.settings.emulate,
            is_cold: false,
            tenant: Some(item.build().tenant.clone()),
            is_served: true,
            image: record.image.clone(),
            marks: record.marks.clone(),
            review: None,
            repository: None,
            layer: None,
            pid: 0,
            protocol: 1,
            ended: Some("stopped".into()),
            end: None,
            log: None,
        })
    }

    /// Moves the snapshot into place, and adds its row.
    fn install(
        &self,
        Bundle { item, name, .. }: Bundle,
        staged: &Folder,
        existing: Option<&Handle>,
    ) -> Result<()> {
        let place = |from: &Path, to: &Path| {
            let parent = to.parent().unwrap_or(to);
            fs::rename(from, to).and_then(|()| File::open(parent)?.sync_all()).step(STEP)
        };
        if matches!(item, Item::Sandbox(_))
            && (self.by_id(item.folder()).is_some()
                || existing.is_some_and(|handle| handle.is_alive() != Ok(false)))
        {
            return Err(Failure::new(STEP, "a sandbox here has its id"));
        }
        match existing {
            None => place(&staged.path, &state_directory("sandboxes")?.join(item.folder()))?,
            Some(handle) => {
                // An earlier try may have left these.
                let _ = match item {
                    Item::Sandbox(_) => handle.remove_paused_snapshots(),
                    Item::Snapshot(_) => handle.remove_snapshot(&name),
                };
                let _ = fs::create_dir(handle.folder().snapshots());
                place(&staged.snapshots().join(&name), &handle.folder().snapshots().join(&name))?;
            }
        }
        // A folder that had nothing else may have been swept away meanwhile.
        let handle = Handle::find(item.folder())?;
        let listed = handle
            .snapshots()
            .into_iter()
            .find(|listed| listed.name == name)
            .ok_or("it has gone")
            .step(STEP)?;
        match item {
            Item::Sandbox(facts) => {
                lock(&self.store).put(Table::Sandboxes, &facts.id, &facts)?;
                self.insert(handle, *facts);
            }
            Item::Snapshot(mut snapshot) => {
                snapshot.bytes = listed.bytes.max(MIN_BYTES);
                lock(&self.store).put(Table::Snapshots, &snapshot.id, &snapshot)?;
                let mut all = lock(&self.snapshots);
                let index = all.partition_point(|other| other.created <= snapshot.created);
                all.insert(index, *snapshot);
            }
        }
        Ok(())
    }
}
