//! The one way in. Each request from the front end has its credential checked here, before anything is done for it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use cofferdam_api::operation::{OnSandbox, Operation};
use cofferdam_api::protocol::{Caller, Request, Response, Status};
use cofferdam_api::reply::{self, Answer, Refusal};
use cofferdam_api::{TALLY, Tally, lock};
use cofferdam_manager::{Account, Sandbox, Server, Settings, State, own};
use cofferdam_wire::{Channel, Step};
use serde_json::json;

use crate::access::{admit_ticket, find_signer, identify};
use crate::streams::Streams;

/// How soon a stream is cut after its key is revoked.
const SWEEP_TIME: std::time::Duration = std::time::Duration::from_millis(200);

#[derive(Clone)]
pub(crate) struct Broker {
    pub server: Arc<Server>,
    streams: Arc<Streams>,
}

impl Broker {
    pub fn open(settings: Settings) -> cofferdam_wire::Result<Self> {
        let streams = Arc::<Streams>::default();
        let told = Arc::clone(&streams);
        let broker =
            Self { server: Server::open(settings, move |id| told.tell_of_pause(id))?.into(), streams };
        let Self { server, streams } = broker.clone();
        let sweep = move || loop {
            streams.sweep(&server);
            std::thread::sleep(SWEEP_TIME);
        };
        std::thread::Builder::new().spawn(sweep).step("watch the streams").map(|_| broker)
    }

    pub fn serve(&self, session: Channel<Response, Request>) {
        let Ok((request, fds)) = session.receive_with() else { return };
        let response = match request {
            // Its answers are sent under a lock, so they must not wait for a front end that has filled the socket.
            Request::Dial(ticket) => {
                let session = Arc::new(session.with_patience(std::time::Duration::ZERO));
                return self.streams.dial(&self.server, admit_ticket(&self.server, &ticket), &session);
            }
            request => respond(&self.server, request, fds),
        };
        let _ = session.send(&response.unwrap_or_else(Response::Refused));
    }
}

fn respond(server: &Arc<Server>, request: Request, mut fds: Vec<OwnedFd>) -> Answer<Response> {
    let tenant = |name: String| Response::Tenant {
        requests_per_minute: server.terms(&name).requests_per_minute,
        name,
    };
    Ok(match request {
        Request::Status => Response::Status(status(server)),
        Request::Identify(key) => tenant(identify(server, &key)?),
        Request::Control(Caller { key, origin, elsewhere, isolation }, operation) => {
            let account = Account { tenant: identify(server, &key)?, key, elsewhere, isolation };
            Response::Reply(control(server, &account, &origin, *operation))
        }
        Request::Admit(ticket) | Request::Dial(ticket) => tenant(admit_ticket(server, &ticket)?.tenant),
        Request::Explain(ticket) => {
            let reason = admit_ticket(server, &ticket)?.sandbox.handle.await_end_reason();
            Response::Ended { is_out_of_memory: reason.as_deref() == Some("memory") }
        }
        Request::FindSigner(signed) => Response::Signature(find_signer(server, &signed)?.1),
        Request::Upload { build, token, bytes } => {
            let socket = fds.pop().ok_or_else(|| Refusal::bad("the upload has no content"))?;
            Response::Reply(server.receive_upload(&build, &token, bytes, socket.into())?)
        }
    })
}

fn status(server: &Server) -> Status {
    let (all, is_draining) = (server.all(), lock(&server.ledger).is_draining());
    let running = all.iter().filter(|sandbox| sandbox.look(|facts| facts.state == State::Running)).count();
    Status { running, paused: all.len() - running, is_tainted: server.is_tainted(), is_draining }
}

/// A node adds its tally, even to a refusal.
fn control(server: &Arc<Server>, account: &Account, origin: &str, operation: Operation) -> reply::Reply {
    let terms = server.member.as_ref().map(|member| member.rely_on_terms(&account.tenant));
    let mut reply = operate(server, account, origin, operation).unwrap_or_else(Refusal::into_reply);
    drop(terms);
    if let Some(member) = &server.member {
        let ledger = lock(&server.ledger);
        let usage = server.usage(&ledger).remove(&account.tenant).unwrap_or_default();
        reply
            .headers
            .push((TALLY.into(), json!(Tally { sequence: member.next_in_sequence(), usage }).to_string()));
    }
    reply
}

fn operate(server: &Arc<Server>, account: &Account, origin: &str, operation: Operation) -> Answer {
    match operation {
        Operation::Create(new, sizing) => server.create(account, new, sizing),
        Operation::List(filter, paging) => Ok(server.list(account, &filter, &paging)),
        // Every operation on one sandbox passes this check.
        Operation::OnSandbox(id, operation) => {
            operate_on(server, account, &*server.owned(&account.tenant, &id)?, operation)
        }
        Operation::ListSnapshots { sandbox, name, paging } => {
            Ok(server.list_snapshots(account, sandbox, name, &paging))
        }
        Operation::DeleteTemplate(id) => server.delete_template(account, &id),
        Operation::FindAlias(name) => server.find_alias(account, &name),
        Operation::RequestBuild(new, sizing) => server.request_build(account, new, sizing),
        Operation::OfferUpload { build, hash } => server.offer_upload(account, origin, &build, &hash),
        Operation::StartBuild(id, recipe) => server.start_build(account, &id, recipe),
        Operation::BuildStatus { build, from_line } => server.build_status(account, &build, from_line),
    }
}

fn operate_on(server: &Server, account: &Account, sandbox: &Sandbox, operation: OnSandbox) -> Answer {
    match operation {
        OnSandbox::Describe => Ok(reply::json(200, &server.detail(&sandbox.facts()))),
        OnSandbox::Kill => server.kill(sandbox),
        OnSandbox::SetTimeout(seconds) => server.set_timeout(sandbox, seconds),
        OnSandbox::SetRetention(seconds) => server.set_retention(sandbox, seconds),
        OnSandbox::Pause { keeps_memory } => server.pause(sandbox, keeps_memory),
        OnSandbox::Connect { seconds, keeps_memory, sizing } => {
            server.connect(account, sandbox, seconds, keeps_memory, sizing)
        }
        OnSandbox::Metrics { start, end } => Server::metrics(sandbox, start, end),
        OnSandbox::Fork(forks) => server.fork(account, sandbox, &forks),
        OnSandbox::Snapshot { name, keeps_memory } => {
            server.take_snapshot(account, sandbox, name, keeps_memory)
        }
        OnSandbox::SetNetwork(request) => server.set_network(account, sandbox, request),
        OnSandbox::Log { from, only_alerts } => {
            own::log(account, sandbox, from, only_alerts.then_some("alert"))
        }
        OnSandbox::Grants => own::grants(sandbox),
        OnSandbox::Grant { host, seconds } => {
            server.grant(sandbox, &host.parse().map_err(Refusal::bad)?, seconds)
        }
        OnSandbox::Revoke(host) => own::revoke(sandbox, &host),
    }
}
