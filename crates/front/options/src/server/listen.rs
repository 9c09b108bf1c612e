//! Where a server or a gateway listens.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use cofferdam_policy::Timeout;

use crate::paths::path;

#[derive(Args)]
pub struct ListenOptions {
    /// An IP address and a port; any but loopback needs TLS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    pub listen: SocketAddr,
    /// The certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key", value_parser = path())]
    pub tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "tls_cert", value_parser = path())]
    pub tls_key: Option<PathBuf>,
    /// Listen beyond loopback without TLS
    #[arg(long)]
    pub allow_plain_http: bool,
    /// Also reach ports inside at PORT-ID.DOMAIN
    #[arg(long)]
    pub domain: Option<String>,
    /// Close a connection on which nothing has moved for this long
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    pub idle_timeout: Timeout,
}
