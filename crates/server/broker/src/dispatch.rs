//! The one way in. Each request from the front end has its credential checked here, before anything is done for it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use cofferdam_api::operation::{OnSandbox, Operation};
use cofferdam_api::protocol::{Caller, Request, Response, Status};
use cofferdam_api::reply::{self, Answer, Refusal};
use cofferdam_api::{TALLY, Tally, lock};
use cofferdam_wire::Channel;
use serde_json::json;

use crate::own;
use crate::quota::Account;
use crate::state::{Sandbox, Server, State};

impl Server {
    pub fn serve(self: &Arc<Self>, session: Channel<Response, Request>) {
        let Ok((request, fds)) = session.receive_with() else { return };
        let response = match request {
            // Its answers are sent under a lock, so they must not wait for a front end that has filled the socket.
            Request::Dial(ticket) => {
                let session = Arc::new(session.with_patience(std::time::Duration::ZERO));
                return self.dial(self.admit_ticket(&ticket), &session);
            }
            request => self.respond(request, fds),
        };
        let _ = session.send(&response.unwrap_or_else(Response::Refused));
    }

    fn respond(self: &Arc<Self>, request: Request, mut fds: Vec<OwnedFd>) -> Answer<Response> {
        let tenant = |name: String| Response::Tenant {
            requests_per_minute: self.terms(&name).requests_per_minute,
            name,
        };
        Ok(match request {
            Request::Status => Response::Status(self.status()),
            Request::Identify(key) => tenant(self.identify(&key)?),
            Request::Control(Caller { key, origin, elsewhere, isolation }, operation) => {
                let account = Account { tenant: self.identify(&key)?, key, elsewhere, isolation };
                Response::Reply(self.control(&account, &origin, *operation))
            }
            Request::Admit(ticket) | Request::Dial(ticket) => tenant(self.admit_ticket(&ticket)?.tenant),
            Request::Explain(ticket) => {
                let reason = self.admit_ticket(&ticket)?.sandbox.handle.await_end_reason();
                Response::Ended { is_out_of_memory: reason.as_deref() == Some("memory") }
            }
            Request::FindSigner(signed) => Response::Signature(self.find_signer(&signed)?.1),
            Request::Upload { build, token, bytes } => {
                let socket = fds.pop().ok_or_else(|| Refusal::bad("the upload has no content"))?;
                Response::Reply(self.receive_upload(&build, &token, bytes, socket.into())?)
            }
        })
    }

    fn status(&self) -> Status {
        let (all, is_draining) = (self.all(), lock(&self.ledger).is_draining());
        let running =
            all.iter().filter(|sandbox| sandbox.look(|facts| facts.state == State::Running)).count();
        Status { running, paused: all.len() - running, is_tainted: self.is_tainted(), is_draining }
    }

    /// A node adds its tally, even to a refusal.
    fn control(self: &Arc<Self>, account: &Account, origin: &str, operation: Operation) -> reply::Reply {
        let terms = self.member.as_ref().map(|member| member.rely_on_terms(&account.tenant));
        let mut reply = self.operate(account, origin, operation).unwrap_or_else(Refusal::into_reply);
        drop(terms);
        if let Some(member) = &self.member {
            let ledger = lock(&self.ledger);
            let usage = self.usage(&ledger).remove(&account.tenant).unwrap_or_default();
            reply.headers.push((
                TALLY.into(),
                json!(Tally { sequence: member.next_in_sequence(), usage }).to_string(),
            ));
        }
        reply
    }

    fn operate(self: &Arc<Self>, account: &Account, origin: &str, operation: Operation) -> Answer {
        match operation {
            Operation::Create(new, sizing) => self.create(account, new, sizing),
            Operation::List(filter, paging) => Ok(self.list(account, &filter, &paging)),
            // Every operation on one sandbox passes this check.
            Operation::OnSandbox(id, operation) => {
                self.operate_on(account, &*self.owned(&account.tenant, &id)?, operation)
            }
            Operation::ListSnapshots { sandbox, name, paging } => {
                Ok(self.list_snapshots(account, sandbox, name, &paging))
            }
            Operation::DeleteTemplate(id) => self.delete_template(account, &id),
            Operation::FindAlias(name) => self.find_alias(account, &name),
            Operation::RequestBuild(new, sizing) => self.request_build(account, new, sizing),
            Operation::OfferUpload { build, hash } => self.offer_upload(account, origin, &build, &hash),
            Operation::StartBuild(id, recipe) => self.start_build(account, &id, recipe),
            Operation::BuildStatus { build, from_line } => self.build_status(account, &build, from_line),
        }
    }

    fn operate_on(&self, account: &Account, sandbox: &Sandbox, operation: OnSandbox) -> Answer {
        match operation {
            OnSandbox::Describe => Ok(reply::json(200, &self.detail(&sandbox.facts()))),
            OnSandbox::Kill => self.kill(sandbox),
            OnSandbox::SetTimeout(seconds) => self.set_timeout(sandbox, seconds),
            OnSandbox::SetRetention(seconds) => self.set_retention(sandbox, seconds),
            OnSandbox::Pause { keeps_memory } => self.pause(sandbox, keeps_memory),
            OnSandbox::Connect { seconds, keeps_memory, sizing } => {
                self.connect(account, sandbox, seconds, keeps_memory, sizing)
            }
            OnSandbox::Metrics { start, end } => Self::metrics(sandbox, start, end),
            OnSandbox::Fork(forks) => self.fork(account, sandbox, &forks),
            OnSandbox::Snapshot { name, keeps_memory } => {
                self.take_snapshot(account, sandbox, name, keeps_memory)
            }
            OnSandbox::SetNetwork(request) => self.set_network(account, sandbox, request),
            OnSandbox::Log { from, only_alerts } => {
                own::log(account, sandbox, from, only_alerts.then_some("alert"))
            }
            OnSandbox::Grants => own::grants(sandbox),
            OnSandbox::Grant { host, seconds } => {
                self.grant(sandbox, &host.parse().map_err(Refusal::bad)?, seconds)
            }
            OnSandbox::Revoke(host) => own::revoke(sandbox, &host),
        }
    }
}
