//! What gateways and nodes add to the API between them. A node believes it only from a gateway's certificate.

use cofferdam_api::protocol::Caller;
use hyper::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::reply::{Answer, Refusal};

pub const VOUCHED: &str = "x-cofferdam-vouched";
/// The route that takes a signed URL, and gives its signature if a sandbox here made it.
pub const SIGNER: &str = "/cofferdam/v1/signer";

/// Who is calling the control plane. The broker goes by the key, and the tenant's name only chooses a lane.
#[derive(Default, Serialize, Deserialize)]
pub struct Vouched {
    pub tenant: String,
    #[serde(flatten)]
    pub caller: Caller,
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
