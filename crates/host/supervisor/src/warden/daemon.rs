//! The warden of a long-lived sandbox, which is a process of its own.

use std::io;

use cofferdam_blueprint::{Origin, Spec};
use cofferdam_state::name_full_disk;
use cofferdam_state::registry::{Claim, DISK, Folder, may_hold_changes};
use cofferdam_state::snapshot::Restoring;
use cofferdam_sys::signal::Signal;
use cofferdam_wire::{Channel, Failure, Result, Step};

use super::Warden;
use super::lifecycle::Trigger;
use crate::launch::{Launch, Oversight, RestoreSource};
use crate::protocol::{ControlResponse, StartRequest};

/// Standard input is the channel to whoever started it. The second argument is the version that the starter speaks, since a
/// server may be of another release.
pub(crate) fn main() -> io::Result<()> {
    cofferdam_sys::process::close_inherited()?;
    rustix::process::setsid()?;
    cofferdam_sys::signal::reset_all()?;
    cofferdam_sys::signal::block(&[Signal::PIPE])?;
    let starter = Channel::<ControlResponse, StartRequest>::new(rustix::io::fcntl_dupfd_cloexec(
        rustix::stdio::stdin(),
        3,
    )?);
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    if std::env::args_os().nth(2).is_none_or(|version| version != *crate::protocol::VERSION.to_string()) {
        let failure = Failure::new("start the sandbox's warden", "it is of another release than its starter")
            .remedy("install `cofferdam` and `cofferdam-server` from one release, and restart the server");
        return starter.send(&ControlResponse::Failed(failure)).map_err(io::Error::other);
    }
    let request = starter.receive().map_err(io::Error::other)?;
    let is_recovering = matches!(request, StartRequest::Recover(_));
    let (mut warden, mut launch) = match start(request) {
        Ok(started) => started,
        Err(failure) => {
            return starter
                .send(&ControlResponse::refusal(name_full_disk(failure)))
                .map_err(io::Error::other);
        }
    };
    // The warden must not keep a filesystem of the caller's busy.
    let _ = std::env::set_current_dir("/");
    let ready =
        ControlResponse::Ready(warden.claim.record.id.clone(), launch.notices(&warden.supervisor.guest));
    // Nobody would know of a sandbox whose id was never heard.
    let is_unwanted = is_recovering || starter.send(&ready).is_err();
    let starter = is_recovering.then_some(starter);
    let stopped = if is_unwanted { warden.apply(Trigger::Stop) } else { Ok(()) };
    launch.do_chores(&mut warden.supervisor.journal);
    let attended = stopped.and_then(|()| warden.attend(&mut launch));
    let (_, last) = warden.conclude(launch, attended);
    starter.map_or(Ok(()), |starter| starter.send(&last)).map_err(io::Error::other)
}

fn start(request: StartRequest) -> Result<(Warden, Launch)> {
    let (spec, source) = read_request(request)?;
    let (mut launch, mut supervisor, _) = Launch::start(
        spec,
        (cofferdam_wire::init::Streams::PIPES, Vec::new()),
        source,
        Oversight::default(),
    )?;
    let claim = launch.claim.take().ok_or("it has a command").step("keep the sandbox")?;
    launch.blueprint.origin.release();
    supervisor.journal.keep_news(claim.record.title());
    let mut warden = Warden::new(supervisor, &launch, claim);
    warden.clients.listen(&warden.claim.folder)?;
    Ok((warden, launch))
}

fn read_request(request: StartRequest) -> Result<(Spec, Option<RestoreSource>)> {
    let own = |id: &str| Claim::revive(Folder::find(id)?).map(|claim| (claim.record.clone(), claim));
    let (record, origin, claim) = match request {
        StartRequest::Create(spec) => {
            return Ok((serde_json::from_str(&spec).step("read the sandbox's policy")?, None));
        }
        StartRequest::Fork { parent, name, snapshot, depth, policy } => {
            let folder = Folder::find(&parent)?;
            let mut record = folder.read()?;
            if let Some(policy) = policy {
                record.policy = serde_json::from_str(&policy).step("read the fork's policy")?;
            }
            // The parent has those ports.
            record.policy.network.publish.clear();
            record.name = name;
            (record, Origin::Snapshot(Restoring::open(&folder, &snapshot, depth)?), None)
        }
        StartRequest::Revive { id, snapshot, depth } => {
            let (record, claim) = own(&id)?;
            (record, Origin::Snapshot(Restoring::open(&claim.folder, &snapshot, depth)?), Some(claim))
        }
        StartRequest::Recover(id) => {
            let (mut record, claim) = own(&id)?;
            // No workload runs.
            (record.policy.network, record.policy.watch, record.policy.host) = Default::default();
            record.policy.limits.timeout = None;
            (record, Origin::KeptLayer, Some(claim))
        }
        StartRequest::Restart(id) => {
            let (record, claim) = own(&id)?;
            (record, reopen_layer(&claim)?, Some(claim))
        }
    };
    Ok((Spec::from_record(&record), Some(RestoreSource { record, origin, claim })))
}

/// Where a stopped sandbox that starts again gets its files from.
fn reopen_layer(Claim { folder, record, .. }: &Claim) -> Result<Origin> {
    let Some(layer) = folder.layer(record).filter(|_| may_hold_changes(folder, record)) else {
        return Ok(Origin::Fresh);
    };
    if cofferdam_tiers::capabilities(record.policy.isolation).copies_shares && !layer.join(DISK).exists() {
        return Err(Failure::new("start the sandbox again", "its disk is gone")
            .remedy(format!("run `cofferdam apply {}` first", record.title())));
    }
    Ok(Origin::KeptLayer)
}
