//! What gateways and nodes add to the API between them. A node believes it only from a gateway's certificate.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::{HeaderMap, Method, Request};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::quota::{Account, Usage};
use crate::reply::{Answer, Refusal};
use crate::signed::Signed;
use crate::state::{Server, lock};
use crate::{reply, route};

/// The name in every node's certificate.
pub(super) const NODE_NAME: &str = "node.cofferdam.internal";
/// No header that starts so is passed on from a client, or back to one.
pub(super) const PREFIX: &str = "x-cofferdam-";
pub(super) const VOUCHED: &str = "x-cofferdam-vouched";
pub(super) const TALLY: &str = "x-cofferdam-tally";
/// It takes a [`Signed`], and gives the signature if a sandbox here made it.
pub(super) const SIGNER: &str = "/cofferdam/v1/signer";

/// Who is calling the control plane.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Vouched {
    #[serde(flatten)]
    pub account: Account,
    /// The server's URL, as the caller knows it.
    pub origin: String,
}

impl Vouched {
    pub fn read(headers: &HeaderMap) -> Answer<Option<Self>> {
        headers
            .get(VOUCHED)
            .map(|value| serde_json::from_slice(value.as_bytes()))
            .transpose()
            .map_err(Refusal::bad)
    }
}

/// What the tenant has on a node after a request, so that a gateway need not wait for the next report.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Tally {
    pub sequence: u64,
    pub usage: Usage,
}

/// Such a request never reaches a sandbox, so a tally cannot come from one.
pub(crate) async fn answer(server: Arc<Server>, vouched: Vouched, request: Request<Incoming>) -> Answer {
    let (head, body) = request.into_parts();
    if vouched.account.tenant.is_empty() {
        (head.uri.path() == SIGNER).then_some(()).ok_or_else(|| Refusal::bad("no tenant is named"))?;
        let signed: Signed = serde_json::from_slice(&reply::read(body).await?).map_err(Refusal::bad)?;
        return Ok(reply::json(200, &json!(signed.signer(&server)?.2)));
    }
    let (tenant, is_change) = (vouched.account.tenant.clone(), head.method != Method::GET);
    let mut reply =
        route::control(Arc::clone(&server), vouched, head, body).await.unwrap_or_else(Refusal::into_reply);
    if let Some(member) = server.member.as_ref().filter(|_| is_change) {
        let ledger = lock(&server.ledger);
        let usage = server.usage(&ledger).remove(&tenant).unwrap_or_default();
        reply::put(reply.headers_mut(), TALLY, json!(Tally { sequence: member.next_in_sequence(), usage }));
    }
    Ok(reply)
}
