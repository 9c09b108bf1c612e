//! Reads the start of a tunnel, to learn whether it is TLS and for which host.

use std::io;

use cofferdam_policy::Host;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::PATIENCE;
use crate::gate::within;

const MAX_HELLO_BYTES: usize = 64 << 10;
const RECORD_TYPES: std::ops::RangeInclusive<u8> = 20..=24;
const HANDSHAKE: u8 = 22;
const MAX_RECORD_BYTES: usize = (16 << 10) + 2048;
/// A longer run of records is taken for TLS.
const MAX_RECORDS: usize = 64;

pub(crate) enum Opening {
    /// The client closed without a word.
    Nothing,
    NotTls,
    /// A ClientHello with this server name, or with none.
    Tls(Option<Host>),
    /// TLS records that do not make one valid ClientHello.
    BrokenTls,
}

/// What the start of a stream is, where any protocol may be spoken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Start {
    /// It could yet become a ClientHello, and no server could take it for one so far.
    Undecided,
    Hello,
    Other,
}

/// Goes by the records' structure, and not by their version, which some servers ignore. Records of other types are
/// stepped over, as some servers do.
pub(crate) fn classify(seen: &[u8]) -> Start {
    let (mut rest, mut header) = (seen, Vec::new());
    for _ in 0..MAX_RECORDS {
        if rest.first().is_some_and(|kind| !RECORD_TYPES.contains(kind)) {
            return Start::Other;
        }
        let Some((&[kind, _, _, high, low], body)) = rest.split_first_chunk() else {
            return Start::Undecided;
        };
        let length = usize::from(u16::from_be_bytes([high, low]));
        if length > MAX_RECORD_BYTES {
            return Start::Other;
        }
        if kind == HANDSHAKE {
            header.extend(body.iter().take(length.min(4 - header.len())));
        }
        // A ClientHello's type, and a length under 256 KiB.
        match header[..] {
            [1, 0..4, _, _] => return Start::Hello,
            [] | [1] | [1, 0..4, ..] => {}
            _ => return Start::Other,
        }
        match body.get(length..) {
            _ if seen.len() - body.len() + length > MAX_HELLO_BYTES => break,
            Some(next) => rest = next,
            None => return Start::Undecided,
        }
    }
    Start::Hello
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
        Some(kind) if RECORD_TYPES.contains(kind) => {
            Ok(within(PATIENCE, read_hello(client, seen)).await.unwrap_or(Opening::BrokenTls))
        }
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
