//! The owner's requests. Those that need the guest wait in a queue, and the rest are answered at any time, even while a
//! VMM is busy with a snapshot or a rollback.

use std::os::fd::AsFd;

use cofferdam_state::name_full_disk;
use cofferdam_sys::wait::readable;
use cofferdam_wire::job::JobRequest;
use cofferdam_wire::{Failure, Result, Step};

use super::clients::ClientId;
use super::lifecycle::{Phase, Trigger};
use super::{Warden, transitions};
use crate::launch::Launch;
use crate::protocol::{ControlRequest, ControlResponse};

/// Past this many queued requests, the rest stay in their sockets.
const MAX_QUEUED: usize = 1024;

/// A client's request, or with none, its leaving.
pub(super) type Queued = (ClientId, Option<ControlRequest>);

fn silent((): ()) -> Option<ControlResponse> {
    Some(ControlResponse::Done(Vec::new()))
}

impl Warden {
    pub(super) fn has_room_in_queue(&self) -> bool {
        self.queue.len() < MAX_QUEUED
    }

    /// Reads one request, and answers or queues it.
    pub(super) fn take_request(&mut self) {
        use ControlRequest as Asked;
        let Some((client, request)) = self.clients.next() else { return };
        let done = |lines| Some(ControlResponse::Done(lines));
        let response = match request {
            Some(Asked::Inspect) => {
                self.inspect().map(|facts| Some(ControlResponse::Text(facts.to_string())))
            }
            Some(Asked::Glance) => Ok(Some(ControlResponse::Text(self.glance().to_string()))),
            Some(Asked::Watch) => self.watch().map(|facts| Some(ControlResponse::Text(facts.to_string()))),
            Some(Asked::MendRecord) => self.claim.folder.write(&self.claim.record, true).map(silent),
            Some(Asked::Discard) => Ok(None),
            _ if self.phase.is_ending() => return self.queue.push_back((client, request)),
            Some(Asked::Extend(by)) => self.extend(by).map(|end| Some(ControlResponse::Expires(end))),
            Some(Asked::Record(access)) => self.supervisor.journal.record_order(access.into()).map(silent),
            Some(Asked::SetEnd(end)) => self.set_end(end).map(silent),
            Some(Asked::SetLists(lists)) => self.set_lists(&lists).map(silent),
            Some(Asked::Grant(rule, time)) => self.grant(&rule, time).map(done),
            Some(Asked::Answer(id, answer)) => self.answer(id, answer, "watch").map(silent),
            Some(Asked::Revoke(rule)) => self.revoke(&rule).map(done),
            Some(Asked::Environment) => Ok(Some(ControlResponse::Environment(std::env::vars_os().collect()))),
            _ => return self.queue.push_back((client, request)),
        };
        self.respond(client, response);
    }

    pub(super) fn serve_queued(&mut self, launch: &mut Launch, (client, request): Queued) {
        let Some(request) = request else { return self.abandon(client) };
        let response = self.obey(launch, client, request);
        self.respond(client, response);
    }

    /// With no response, one follows later.
    fn respond(&self, client: ClientId, response: Result<Option<ControlResponse>>) {
        if let Some(response) =
            response.unwrap_or_else(|failure| Some(ControlResponse::refusal(name_full_disk(failure))))
        {
            self.clients.answer(client, &response, &[]);
        }
    }

    fn obey(
        &mut self,
        launch: &mut Launch,
        client: ClientId,
        request: ControlRequest,
    ) -> Result<Option<ControlResponse>> {
        use ControlRequest as Asked;
        let later = |()| None;
        match request {
            Asked::Stop => self.stop().map(later),
            Asked::TimeOut => self.apply(Trigger::TimeUp).map(later),
            Asked::UnlessFrozen(_) if self.phase == Phase::Frozen => {
                Err(Failure::new("use the sandbox", "an alert has frozen it")
                    .of_kind(cofferdam_wire::ErrorKind::Paused)
                    .remedy("ask its owner"))
            }
            Asked::UnlessFrozen(request) => self.obey(launch, client, *request),
            Asked::Pause => self.apply(Trigger::Pause).and_then(|()| self.await_keeper()).map(silent),
            Asked::Resume => self.apply(Trigger::Resume).and_then(|()| self.await_keeper()).map(silent),
            Asked::Signal(_) | Asked::Resize(_) if self.phase.is_ending() => Ok(None),
            _ if self.phase.is_ending() => Err(transitions::stopping()),
            Asked::Exec(exec, streams) => self.exec(launch, client, exec, streams, Vec::new()).map(later),
            Asked::ExecWithPipes(exec, streams, pipes) => {
                self.exec(launch, client, exec, streams, pipes).map(later)
            }
            Asked::Transfer(transfer) => self.start_transfer(launch, client, transfer).map(later),
            Asked::Dial(port) => self.dial(client, port).map(later),
            Asked::Signal(number) => Ok(self.steer(client, JobRequest::Signal(number))),
            Asked::Resize(size) => Ok(self.steer(client, JobRequest::Resize(size))),
            Asked::Snapshot(name, depth) => {
                Ok(Some(ControlResponse::Text(self.snapshot(launch, client, name, depth)?)))
            }
            Asked::Suspend(depth) => {
                self.suspend(launch, depth).map(|()| (!self.phase.is_ending()).then(|| silent(())).flatten())
            }
            Asked::Rollback(name, depth) => self.roll_back(launch, &name, depth, "asked").map(silent),
            _ => Err(Failure::new("use the sandbox", "that request cannot be made for its workload")),
        }
    }

    /// The keeper takes its requests in order, so its answer shows that a freeze or a thaw is done.
    pub(super) fn await_keeper(&self) -> Result<()> {
        self.supervisor.guest.jail.measure().map(drop)
    }

    /// Does slow `work` on another thread, and takes requests until it is done. The guest must be held still.
    pub(super) fn meanwhile<T: Send>(&mut self, work: impl FnOnce() -> T + Send) -> Result<T> {
        let step = "work beside the warden";
        let (is_done, working) = std::io::pipe().step(step)?;
        std::thread::scope(|scope| {
            let worker =
                std::thread::Builder::new().spawn_scoped(scope, move || (work(), working).0).step(step)?;
            loop {
                let clients = self.clients.source().filter(|_| self.has_room_in_queue());
                match readable([Some(is_done.as_fd()), clients], None) {
                    Ok([false, true]) => self.take_request(),
                    Ok([false, false]) => {}
                    _ => return worker.join().map_err(|_| Failure::new(step, "it panicked")),
                }
            }
        })
    }
}
