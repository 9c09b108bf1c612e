//! Starts the shim, which stands between the supervisor and a gVisor or microVM guest.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use cofferdam_blueprint::{Blueprint, HOSTNAME};
use cofferdam_jail::{Enforce, Enforcement, Entry, Filter, Jail, JailPlan, Launcher, Limit};
use cofferdam_link::Greeting;
use cofferdam_link::shim::{Configuration, ROLE};
use cofferdam_relay::{MirrorSetup, Setup};
use cofferdam_wire::init::{Event, Request};
use cofferdam_wire::{Channel, Result, Step};

use crate::resources::{Amounts, PATIENCE};

/// Twice what its streams' windows can hold.
const MEMORY_BYTES: u64 = 1 << 30;

/// How a guest stands when its shim starts.
pub(super) struct Link<'a> {
    /// The link, or a listener for it.
    pub fd: BorrowedFd<'a>,
    pub listens: bool,
    pub is_cold: bool,
    /// The stream to the gate, and what the guest mirrors over it.
    pub mirror: Option<(OwnedFd, MirrorSetup)>,
    /// The file for the changes that await review, and how large it may grow.
    pub changes: Option<(BorrowedFd<'a>, u64)>,
}

type Started = (Channel<Request, Event>, Jail);

/// `entries` are what a microVM puts over its image.
pub(super) fn start(
    blueprint: &Blueprint,
    jail: &Jail,
    entries: Vec<Entry>,
    link: Link<'_>,
) -> Result<Started> {
    let amounts = Amounts::of(&blueprint.spec);
    let setup = Setup {
        uid: blueprint.account.uid,
        gid: blueprint.account.gid,
        groups: blueprint.account.groups.clone(),
        system_owner: if blueprint.owners.is_sole() {
            (blueprint.account.uid, blueprint.account.gid)
        } else {
            (0, 0)
        },
        owners: cofferdam_blueprint::owners_in_guest(blueprint),
        hostname: HOSTNAME.into(),
        entries,
        decoys: blueprint.decoys.clone(),
        memory_bytes: amounts.memory,
        polls_memory: jail.layers().memory == Enforcement::Rlimit,
        pids: amounts.pids,
        debugging: blueprint.debugging(),
        is_long_lived: blueprint.spec.is_long_lived(),
        is_durable: blueprint.view.reviews,
        is_nested: blueprint.spec.policy.nested,
        mirror: link.mirror.as_ref().map(|(_, setup)| setup.clone()),
    };
    launch(
        Some(if blueprint.origin.memory().is_some() {
            Greeting::Restored
        } else {
            Greeting::Setup(setup.encode()?)
        }),
        link,
    )
}

/// With no greeting, the shim only reports that the guest has parked.
pub(super) fn launch(greeting: Option<Greeting>, link: Link<'_>) -> Result<Started> {
    let mut plan = JailPlan::closed(ROLE, Filter::Shim);
    plan.resources.memory_bytes = Some(Limit { value: MEMORY_BYTES, enforce: Enforce::Rlimit });
    plan.resources.file_bytes = link.changes.map_or(0, |(_, bytes)| bytes);

    let step = "start the shim";
    let (channel, socket) = Channel::<Configuration, Event>::pair().step(step)?;
    let jail = Launcher::new(&plan.resources)?.launch(plan, &[socket.as_fd()])?;
    let channel = channel.with_patience(PATIENCE);
    let mirror = link.mirror.as_ref().map(|(stream, _)| stream.as_fd());
    let fds: Vec<_> = [link.fd].into_iter().chain(mirror).chain(link.changes.map(|(file, _)| file)).collect();
    let configuration =
        Configuration { greeting, is_cold: link.is_cold, listens: link.listens, mirrors: mirror.is_some() };
    channel.send_with(&configuration, &fds).step(step)?;
    Ok((channel.retype(), jail))
}
