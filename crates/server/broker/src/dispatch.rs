//! The one way in. Each request from the front end has its credential checked here, before anything is done for it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use cofferdam_api::operation::{OnSandbox, Operation};
use cofferdam_api::protocol::{Caller, Cause, Request, Response, Status};
use cofferdam_api::reply::{self, Answer, Refusal};
use cofferdam_api::{INTERPRETER_PORT, KeyOwner, SERVICE_PORT, TALLY, Tally, lock, log};
use cofferdam_manager::{Account, Sandbox, Server, Settings, own};
use cofferdam_wire::{Channel, Step};
use serde_json::json;

use crate::access::{Right, admit_ticket, find_signer, identify};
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
            Request::Dial(ticket, visit) => {
                log::set_request(&visit.request);
                let session = Arc::new(session.with_patience(std::time::Duration::ZERO));
                return self.streams.dial(&self.server, admit_ticket(&self.server, &ticket), visit, &session);
            }
            request => respond(&self.server, request, fds),
        };
        let _ = session.send(&response.unwrap_or_else(Response::Refused));
    }
}

fn respond(server: &Arc<Server>, request: Request, mut fds: Vec<OwnedFd>) -> Answer<Response> {
    let tenant = |name: String, host| Response::Tenant {
        requests_per_minute: server.terms(&name).requests_per_minute,
        name,
        host,
    };
    Ok(match request {
        Request::Status => Response::Status(Status {
            is_tainted: server.is_tainted(),
            is_draining: lock(&server.ledger).is_draining(),
        }),
        Request::Metrics => Response::Metrics(server.metrics_page().0),
        Request::Identify(key) => tenant(identify(server, &key)?.tenant, None),
        Request::Control(caller, operation) => {
            log::set_request(&caller.request);
            let KeyOwner { tenant, id: key_id } = identify(server, &caller.key)?;
            let Caller { key, elsewhere, isolation, .. } = caller.clone();
            let account = Account { tenant, key, key_id, elsewhere, isolation };
            Response::Reply(control(server, &account, &caller, *operation))
        }
        Request::Admit(ticket) | Request::Dial(ticket, _) => {
            let Right { sandbox, port, tenant: name, .. } = admit_ticket(server, &ticket)?;
            let is_ours = [SERVICE_PORT, INTERPRETER_PORT].contains(&port);
            tenant(name, sandbox.look(|facts| facts.network.masked_host(port)).filter(|_| !is_ours))
        }
        Request::Record(ticket, visit) => {
            log::set_request(&visit.request);
            admit_ticket(server, &ticket)?.record(server, visit).map(|()| Response::Recorded)?
        }
        Request::Explain(ticket) => Response::Ended(explain(&admit_ticket(server, &ticket)?.sandbox)),
        Request::FindSigner(signed) => Response::Signature(find_signer(server, &signed)?.1),
        Request::Upload { build, token, bytes } => {
            let socket = fds.pop().ok_or_else(|| Refusal::bad("the upload has no content"))?;
            Response::Reply(server.receive_upload(&build, &token, bytes, socket.into())?)
        }
    })
}

fn explain(sandbox: &Sandbox) -> Cause {
    match sandbox.handle.await_end_reason().as_deref() {
        Some("memory") => Cause::OutOfMemory,
        _ if sandbox.handle.paused_snapshot().is_some() => Cause::Paused,
        _ => Cause::Ended,
    }
}

/// A node adds its tally, even to a refusal.
fn control(server: &Arc<Server>, account: &Account, caller: &Caller, operation: Operation) -> reply::Reply {
    let terms = server.member.as_ref().map(|member| member.rely_on_terms(&account.tenant));
    let (change, subject) = (operation.change(), operation.subject().map(String::from));
    let key = caller.idempotency_key.as_deref().filter(|_| change.is_some());
    let run = |operation| {
        let reply = operate(server, account, &caller.origin, operation)?;
        if let Some(call) = change {
            let fields =
                json!({ "tenant": account.tenant, "key": account.key_id, "call": call, "subject": subject });
            log::info("operation", call, fields);
        }
        Ok(reply)
    };
    let mut reply = server.once(account, key, operation, run).unwrap_or_else(Refusal::into_reply);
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
    let change = operation.change();
    match operation {
        Operation::Create(new, sizing) => server.create(account, new, sizing),
        Operation::List(filter, paging) => Ok(server.list(account, &filter, &paging)),
        // Every operation on one sandbox passes this check.
        Operation::OnSandbox(id, operation) => {
            let sandbox = server.owned(&account.tenant, &id)?;
            if let Some(call) = change {
                sandbox.record_call(account, call);
            }
            operate_on(server, account, &sandbox, operation)
        }
        Operation::ListSnapshots { sandbox, name, paging } => {
            Ok(server.list_snapshots(account, sandbox, name, &paging))
        }
        Operation::DeleteTemplate(id) => server.delete_template(account, &id),
        Operation::FindAlias(name) => server.find_alias(account, &name),
        Operation::ListTemplates(paging) => Ok(server.list_templates(account, &paging)),
        Operation::ShowTemplate(name, view) => server.show_template(account, &name, view),
        Operation::AssignTags(asked) => server.assign_tags(account, &asked),
        Operation::RemoveTags(asked) => server.remove_tags(account, &asked),
        Operation::RequestBuild(new, sizing) => server.request_build(account, new, sizing),
        Operation::OfferUpload { build, hash } => server.offer_upload(account, origin, &build, &hash),
        Operation::StartBuild(id, recipe) => server.start_build(account, &id, recipe),
        Operation::BuildStatus { build, from_line } => server.build_status(account, &build, from_line),
    }
}

fn operate_on(server: &Server, account: &Account, sandbox: &Sandbox, operation: OnSandbox) -> Answer {
    match operation {
        OnSandbox::Describe => Ok(reply::json(200, &server.detail(&server.settled_facts(sandbox)?))),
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
