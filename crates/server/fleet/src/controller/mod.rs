//! `cofferdam controller`: rotates the hosts. All its state is on the Nodes, so any replica can take over.

mod guards;
mod plan;
mod successors;

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use cofferdam_api::{RepeatedError, lock, log};
use cofferdam_frontend::listen::{reload_signal, stop_signal};
use cofferdam_wire::{Result, Step as _, random_hex};
use kube::ResourceExt;
use kube::api::Patch;
use kube_lease_manager::LeaseManagerBuilder;
use serde_json::json;

use self::guards::Guards;
use self::plan::Step;
pub use self::plan::{Action, Rules};
use self::successors::Change;
use super::cluster::{Cluster, Kind, ask};
use super::copies::{Copies, SavedCopy, TAINTED};
use super::objects::{Machine, ORDER, REPLACE, ROTATION, tag_of};
use super::view::View;

const TICK: Duration = Duration::from_millis(500);

pub struct ControllerSettings {
    pub rules: Rules,
    /// It needs only `sleep`.
    pub guard_image: String,
    /// Of the leader's Lease. At least four seconds.
    pub lease_time: Duration,
    /// The nodes keep what is saved in an object store.
    pub has_store: bool,
}

/// Runs until SIGTERM or SIGINT.
pub fn controller(
    ControllerSettings { rules, guard_image, lease_time, has_store }: ControllerSettings,
) -> Result<()> {
    cofferdam_frontend::block_on(async {
        let cluster = Cluster::connect().await?;
        let (view, guards) = (View::follow(&cluster).await?, Guards::follow(&cluster, guard_image).await?);
        let (copies, _unheeded) = (Copies::default(), reload_signal()?);
        if has_store {
            copies.follow(&cluster).await?;
        }
        let name = format!("{}-{}", rustix::system::uname().nodename().to_string_lossy(), random_hex(4)?);
        let seconds = lease_time.as_secs().max(4);
        let election = LeaseManagerBuilder::new(cluster.0.clone(), "controller")
            .with_namespace(cluster.0.default_namespace())
            .with_parameters(kube_lease_manager::LeaseParams::new(&name, seconds, seconds - seconds / 4));
        let (is_leader, election) = election.build().await.step("stand for election")?.watch().await;
        log::info("election", format_args!("standing for election as {name}"), json!({}));
        let rule = async {
            let (mut was_leader, mut spared, mut stranded, mut complaints) =
                (false, BTreeSet::new(), BTreeSet::new(), <[RepeatedError; 3]>::default());
            loop {
                let leads = *is_leader.borrow();
                if std::mem::replace(&mut was_leader, leads) != leads {
                    log::info("election", if leads { "leading" } else { "no longer leading" }, json!({}));
                }
                if leads {
                    // A tainted Node is not given up until it is marked, since until then only it says that it was.
                    let is_marked = match has_store {
                        true => complaints[2].of(place_copies(&cluster, &view, &copies, &mut stranded).await),
                        false => Some(true),
                    };
                    complaints[0]
                        .of(rotate(&cluster, &view, &rules, &mut spared, is_marked == Some(true)).await);
                    complaints[1].of(guards.mend(&view).await);
                }
                tokio::time::sleep(TICK).await;
            }
        };
        let stop = stop_signal()?;
        tokio::select! {
            () = rule => {}
            () = stop => {}
        }
        // This gives up the Lease, so that the next leader need not wait.
        drop(is_leader);
        let _ = tokio::time::timeout(Duration::from_secs(2), election).await;
        Ok(())
    })
}

/// Takes a few steps at a time, the distrust first. Returns whether no distrust is left to mark.
async fn place_copies(
    cluster: &Cluster,
    view: &Mutex<View>,
    copies: &Copies,
    stranded: &mut BTreeSet<String>,
) -> Result<bool> {
    let (view, now) = (lock(view).clone(), SystemTime::now());
    if let Some(uid) = successors::tainted(&view).into_iter().find(|uid| !copies.is_tainted(uid)) {
        let mark = SavedCopy { hosts: [uid.clone()].into(), distrusted: true, ..SavedCopy::default() };
        return mark.write(cluster, &format!("{TAINTED}{uid}")).await.map(|()| false);
    }
    let marks = copies.matching(|id, _| id.starts_with(TAINTED));
    let tainted: Vec<_> = marks.into_values().flat_map(|mark| mark.hosts).collect();
    let plan = |id: &str, copy: &SavedCopy| successors::plan(id, copy, &view, &tainted, now);
    let due = copies.matching(|id, copy| plan(id, copy).is_some());
    let (stuck, mut changes): (Vec<_>, Vec<_>) = due
        .into_iter()
        .filter_map(|(id, copy)| Some((plan(&id, &copy)?, id, copy)))
        .partition(|(change, ..)| *change == Change::Strand);
    let earlier = std::mem::replace(stranded, stuck.iter().map(|(_, id, _)| id.clone()).collect());
    for (_, id, copy) in stuck.iter().filter(|(_, id, _)| !earlier.contains(id)) {
        let message = format_args!(
            "{id} waits in the object store: no serving node has its tier, its template and its image"
        );
        log::warn(
            "stranded",
            message,
            json!({ "tenant": copy.tenant, "template": copy.template, "image": copy.image }),
        );
    }
    changes.sort_by_key(|(change, ..)| *change != Change::Distrust);
    let (is_marked, mut result) =
        (changes.first().is_none_or(|(change, ..)| *change != Change::Distrust), Ok(()));
    for (change, id, copy) in changes.into_iter().take(100) {
        result = result.and(match change {
            Change::Distrust => {
                let message = format_args!("{id} has been on a tainted host, and is not started again");
                log::warn("distrust", message, json!({ "tenant": copy.tenant }));
                SavedCopy { distrusted: true, successor: None, ..copy }.write(cluster, &id).await
            }
            Change::Assign(successor) => SavedCopy { successor, ..copy }.write(cluster, &id).await,
            Change::Delete => copy.delete(cluster, &id).await,
            Change::Retire => {
                SavedCopy { deleted: Some(cofferdam_api::date(now)), ..copy }.write(cluster, &id).await
            }
            Change::Strand => Ok(()),
        });
    }
    result.map(|()| is_marked)
}

async fn rotate(
    cluster: &Cluster,
    view: &Mutex<View>,
    rules: &Rules,
    spared: &mut BTreeSet<String>,
    may_replace: bool,
) -> Result<()> {
    let (last, steps): (Vec<_>, Vec<_>) =
        rules.plan(&lock(view), SystemTime::now()).into_iter().partition(|(_, step)| *step == Step::Spare);
    let earlier = std::mem::replace(spared, last.into_iter().map(|(name, _)| name).collect());
    for name in spared.difference(&earlier) {
        let message =
            format_args!("{name} is due, but serves on: no other node of its tier and tenant is serving");
        log::warn("rotation", message, json!({ "node": name }));
    }
    if steps.is_empty() {
        return Ok(());
    }
    // The watch may lag behind our own last change, or another leader's, and so show a place that is not free.
    let (api, mut fresh) = (cluster.api(Kind::Node), lock(view).without_machines());
    for node in ask("list the nodes", api.list(&Default::default())).await? {
        fresh.set_machine(&node.name_any(), Some(Machine::of(&node)));
    }
    let mut result = Ok(());
    for (name, step) in rules.plan(&fresh, SystemTime::now()) {
        let (mut patch, told) = match step {
            Step::Cordon(reason, order) => (
                json!({
                    "metadata": { "labels": { ROTATION: reason }, "annotations": { ORDER: json!(order).to_string() } },
                    "spec": { "unschedulable": true },
                }),
                format!("is cordoned, as {reason}; its sandboxes have until {}", order.deadline),
            ),
            Step::Replace if !may_replace => continue,
            Step::Replace => {
                (json!({ "metadata": { "labels": { REPLACE: "true" } } }), "is ready to be replaced".into())
            }
            Step::Release => (
                json!({
                    "metadata": { "labels": { ROTATION: null, REPLACE: null }, "annotations": { ORDER: null } },
                    "spec": { "unschedulable": null },
                }),
                "has been rebooted, and serves again".into(),
            ),
            Step::Tidy => (
                json!({ "metadata": { "labels": { REPLACE: null }, "annotations": { ORDER: null } } }),
                "is no longer being rotated".into(),
            ),
            Step::Spare => continue,
        };
        patch["metadata"]["resourceVersion"] =
            json!(fresh.node(&tag_of(&name)).map(|node| &node.machine.version));
        let patched =
            ask(format!("rotate {name}"), api.patch(&name, &Default::default(), &Patch::Merge(patch))).await;
        result = result.and(
            patched.map(|_| log::info("rotation", format_args!("{name} {told}"), json!({ "node": name }))),
        );
    }
    result
}
