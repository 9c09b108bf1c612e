//! Starts the shim, which stands between the supervisor and a gVisor or microVM guest.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{SystemTime, UNIX_EPOCH};

use cofferdam_guest::Setup;
use cofferdam_jail::{Enforce, Enforcement, Entry, Filter, Jail, JailPlan, Launcher, Limit};
use cofferdam_link::shim::{Configuration, ROLE};
use cofferdam_wire::agent::{Event, Request};
use cofferdam_wire::{Channel, Result, Step};

use super::{Amounts, PATIENCE};
use crate::blueprint::{Blueprint, HOSTNAME};

/// Twice what its streams' windows can hold.
const MEMORY_BYTES: u64 = 1 << 30;

/// `fds` are the link, or a listener for it, and then the file for the guest's changes if it will send any.
pub(super) fn start(
    blueprint: &Blueprint,
    jail: &Jail,
    entries: Vec<Entry>,
    listens: bool,
    fds: &[BorrowedFd<'_>],
    change_bytes: u64,
) -> Result<(Channel<Request, Event>, Jail)> {
    let amounts = Amounts::of(&blueprint.spec);
    let setup = Setup {
        uid: blueprint.account.uid,
        gid: blueprint.account.gid,
        hostname: HOSTNAME.into(),
        entries,
        decoys: blueprint.decoys.clone(),
        memory_bytes: amounts.memory,
        polls_memory: jail.layers().memory == Enforcement::Rlimit,
        pids: amounts.pids,
        file_bytes: amounts.disk,
        time: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default(),
    };
    let mut plan = JailPlan::closed(ROLE, Filter::Shim);
    plan.resources.memory_bytes = Some(Limit { value: MEMORY_BYTES, enforce: Enforce::Rlimit });
    plan.resources.file_bytes = change_bytes;

    let step = "start the shim";
    let (channel, socket) = Channel::<Configuration, Event>::pair().step(step)?;
    let jail = Launcher::new(&plan.resources)?.launch(plan, &[socket.as_fd()])?;
    let channel = channel.with_patience(PATIENCE);
    channel.send_with(&Configuration { setup: setup.encode()?, listens }, fds).step(step)?;
    Ok((channel.retype(), jail))
}
