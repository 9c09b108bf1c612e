//! What only gateways need to know of nodes. `cofferdam_frontend::gateways` has what both know.

/// The name in every node's certificate.
pub const NODE_NAME: &str = "node.cofferdam.internal";
/// No header that starts so is passed on from a client, or back to one.
pub const PREFIX: &str = "x-cofferdam-";
