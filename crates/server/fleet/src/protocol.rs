//! What only gateways need to know of nodes. `cofferdam_frontend::gateways` has what both know.

/// What a node's report has of its certificate, which is given in DER. It fits in a label of a DNS name.
pub fn fingerprint(certificate: &[u8]) -> String {
    cofferdam_api::hash(certificate)[..56].into()
}

/// The name in every node's certificate.
pub const NODE_NAME: &str = "node.cofferdam.internal";
/// No header that starts so is passed on from a client, or back to one.
pub const PREFIX: &str = "x-cofferdam-";
