//! Reads the start of a tunnel, to learn whether it is TLS and for which host.

use std::io;

use cofferdam_policy::Host;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::PATIENCE;
use crate::gate::within;

const MAX_HELLO_BYTES: usize = 64 << 10;

pub(crate) enum Opening {
    /// The client closed without a word.
    Nothing,
    NotTls,
    /// A ClientHello with this server name, or with none.
    Tls(Option<Host>),
    /// TLS records that do not make one valid ClientHello.
    BrokenTls,
}

/// Reads into `seen` until the opening is known. The wait for the first byte is not limited here.
pub(crate) async fn read(client: &mut (impl AsyncRead + Unpin), seen: &mut Vec<u8>) -> io::Result<Opening> {
    seen.reserve(4096);
    if seen.is_empty() {
        client.read_buf(seen).await?;
    }
    // Any TLS record type counts, since some servers skip an alert that comes before the hello.
    match seen.first() {
        None => Ok(Opening::Nothing),
        Some(20..=24) => Ok(within(PATIENCE, read_hello(client, seen)).await.unwrap_or(Opening::BrokenTls)),
        Some(_) => Ok(Opening::NotTls),
    }
}

async fn read_hello(client: &mut (impl AsyncRead + Unpin), seen: &mut Vec<u8>) -> io::Result<Opening> {
    let mut acceptor = Acceptor::default();
    let mut fed = 0;
    while fed <= MAX_HELLO_BYTES && (fed < seen.len() || client.read_buf(seen).await? > 0) {
        fed += acceptor.read_tls(&mut &seen[fed..])?;
        if let Some(accepted) = acceptor.accept().map_err(|(error, _)| io::Error::other(error))? {
            let name = accepted.client_hello().server_name().map(str::parse).transpose();
            return name.map(Opening::Tls).map_err(io::Error::other);
        }
    }
    Ok(Opening::BrokenTls)
}
