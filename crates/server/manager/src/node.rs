//! A server as a node: it follows its Node and the Tenants, drains when told, and publishes its report.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use cofferdam_advisory::{Standing, Status};
use cofferdam_api::{RepeatedError, date, lock};
use cofferdam_fleet::cluster::{Cluster, Kind, ask};
use cofferdam_fleet::objects;
use cofferdam_fleet::objects::{LEASE, Machine, REPORT, Report, VERSION};
use cofferdam_wire::{Failure, Result, Step};
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::Config;
use serde_json::json;

use crate::ledger::Drain;
use crate::member::{Member, Membership};
use crate::state::Server;

/// A report that has changed is published at most this often.
const TICK: Duration = Duration::from_secs(1);

pub struct Joined {
    server: Arc<Server>,
    cluster: Cluster,
}

fn membership(server: &Server) -> Option<(&Member, &Membership)> {
    server.member.as_ref().zip(server.settings.fleet.as_ref())
}

/// Returns once the Node, the Tenants and the keys are known, if the server is to be in a fleet.
pub async fn join(server: &Arc<Server>) -> Result<Option<Joined>> {
    let Some((_, Membership { node, .. })) = membership(server) else { return Ok(None) };
    let cluster = Cluster::connect().await?;
    let one = kube::api::ListParams::default().fields(&format!("metadata.name={node}"));
    // If Kubernetes is down, the watch waits for it.
    if ask("find the Node", cluster.api(Kind::Node).list(&one))
        .await
        .is_ok_and(|found| found.items.is_empty())
    {
        return Err(Failure::new(format_args!("serve as the node {node}"), "there is no such Node")
            .remedy("see `kubectl get nodes`"));
    }
    let (own, shared) = (Config::default().fields(&format!("metadata.name={node}")), Arc::clone(server));
    cluster
        .follow(Kind::Node, own, move |_, node| {
            shared.member.iter().for_each(|member| *lock(&member.machine) = node.map(Machine::of));
        })
        .await?;
    let shared = Arc::clone(server);
    cluster
        .follow(Kind::Tenant, Config::default(), move |name, tenant| {
            if let Some(member) = &shared.member {
                member.set_identity(name, tenant.map(objects::Identity::of));
                member.set_terms(name, objects::tenant(name, tenant));
            }
        })
        .await?;
    server.note_deleted_tenants()?;
    let shared = Arc::clone(server);
    let set_key = move |name: &str, key: Option<&_>| {
        shared.member.iter().for_each(|member| lock(&member.keys).set(name, key))
    };
    cluster.follow(Kind::Key, Config::default(), set_key).await?;
    if let Some(publisher) = server.publisher() {
        publisher.join(&cluster).await?;
    }
    Ok(Some(Joined { server: Arc::clone(server), cluster }))
}

impl Joined {
    /// Goes on in the background. Obeying never waits for publishing.
    pub fn report(self, port: u16) -> Result<()> {
        let Self { server, cluster } = self;
        let mut watch = Watch {
            host: server.settings.upkeep.standing()?,
            templates: server.templates(),
            images: image_digests(),
            looked: Instant::now(),
            complaints: Default::default(),
            server: Arc::clone(&server),
            port,
        };
        let (reports, mut latest) = tokio::sync::watch::channel(watch.tick());
        let obey = move || {
            loop {
                std::thread::sleep(TICK);
                reports.send_replace(watch.tick());
            }
        };
        std::thread::Builder::new().spawn(obey).step("watch the host")?;
        tokio::spawn(async move {
            let (mut published, mut complaint) = (None::<(Report, Instant)>, RepeatedError::default());
            while let Some((member, membership)) = membership(&server) {
                let (report, began) = (latest.borrow_and_update().clone(), Instant::now());
                let is_current = |(last, time): &(Report, Instant)| {
                    time.elapsed() + TICK / 2 < membership.lease_time / 4 && report.as_ref() == Some(last)
                };
                if !published.as_ref().is_some_and(is_current)
                    && let Some(report) = report
                    && complaint.of(publish(&cluster, member, membership, &report).await).is_some()
                {
                    published = Some((report, began));
                }
                if latest.changed().await.is_err() {
                    return;
                }
            }
        });
        Ok(())
    }
}

async fn publish(cluster: &Cluster, member: &Member, membership: &Membership, report: &Report) -> Result<()> {
    let (step, Membership { node, lease_time, .. }) = ("publish the node's report", membership);
    let uid = member.uid().ok_or("its Node is gone").step(step)?;
    let (name, owner) = (format!("{LEASE}{node}"), Kind::Node.object(json!({ "name": node, "uid": uid })));
    let lease = Patch::Apply(Kind::Lease.object(json!({
        "metadata": { "name": name, "ownerReferences": [owner], "annotations": { REPORT: json!(report).to_string() } },
        "spec": { "holderIdentity": node, "leaseDurationSeconds": lease_time.as_secs(), "renewTime": date(SystemTime::now()) },
    })));
    ask(step, cluster.api(Kind::Lease).patch(&name, &PatchParams::apply("cofferdam").force(), &lease))
        .await
        .map(drop)
}

fn image_digests() -> BTreeSet<String> {
    let images = cofferdam_state::state_directory("images")
        .and_then(|images| cofferdam_image::Store::open(&images)?.list());
    images.into_iter().flatten().map(|image| image.digest).collect()
}

struct Watch {
    server: Arc<Server>,
    port: u16,
    /// These three take longer to find out.
    host: Standing,
    templates: Vec<String>,
    images: BTreeSet<String>,
    looked: Instant,
    complaints: [RepeatedError; 2],
}

impl Watch {
    fn tick(&mut self) -> Option<Report> {
        let server = &self.server;
        let (member, membership) = membership(server)?;
        if self.looked.elapsed() >= membership.lease_time / 2 {
            let unknown = Standing { verdict: Status::Unknown, ..self.host.clone() };
            self.host = self.complaints[0].of(server.settings.upkeep.standing()).unwrap_or(unknown);
            (self.templates, self.images, self.looked) =
                (server.templates(), image_digests(), Instant::now());
        }
        let (machine, tainted) = (lock(&member.machine).clone(), server.is_surely_tainted());
        let order = machine.as_ref().and_then(|machine| machine.order.as_ref());
        let order = order.filter(|order| order.boot_id == self.host.boot_id);
        let drain = match &machine {
            _ if tainted => Some(Drain::AtOnce),
            Some(machine) if machine.is_tainted() => Some(Drain::AtOnce),
            Some(machine) if !machine.is_closed() => None,
            _ => Some(order.and_then(objects::RotationOrder::deadline).map_or(Drain::Patient, Drain::Until)),
        };
        server.set_drain(drain);
        let drained = server.is_drained();
        let is_to_reboot = drained && drain != Some(Drain::AtOnce) && order.is_some_and(|order| order.reboot);
        self.complaints[1].of(server.settings.upkeep.ask_for_reboot(is_to_reboot));
        let outdated = member.take_outdated();
        server.enforce_new_terms(|tenant| outdated.contains(tenant));

        let (is_doubtful, ledger) = (server.is_tainted(), lock(&server.ledger));
        Some(Report {
            version: VERSION,
            sequence: member.sequence.load(Ordering::Relaxed),
            port: self.port,
            isolation: server.settings.policy.isolation,
            templates: self.templates.iter().cloned().collect(),
            capacity: server.capacity,
            largest: server.largest(),
            usage: server.usage(&ledger),
            host: self.host.clone(),
            tainted,
            accepting: !ledger.is_draining() && !is_doubtful,
            drained,
            certificate: lock(&member.certificate).clone(),
            has_store: member.publisher.is_some(),
            images: self.images.clone(),
            purged: member.purged(),
        })
    }
}
