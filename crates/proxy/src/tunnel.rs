//! A CONNECT tunnel. No byte of the client's goes upstream until its opening has been checked.

use std::io;

use cofferdam_policy::{Destination, Host, LOOPBACK_NAME, Permit, Refusal};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::hello::{self, Opening};
use crate::meter::Upstream;

/// A relay's buffer starts small, and grows for a stream that fills it.
const BUFFER_BYTES: std::ops::RangeInclusive<usize> = 8 << 10..=128 << 10;

pub(crate) struct Tunnel {
    pub destination: Destination,
    pub permit: Permit,
    pub upstream: Upstream,
}

impl Tunnel {
    /// Carries both directions to their end. `seen` is what the client sent along with its request.
    pub async fn run(
        self,
        mut client: TcpStream,
        mut seen: Vec<u8>,
        refuse: impl FnOnce(Refusal),
    ) -> io::Result<()> {
        let (mut from_client, to_client) = client.split();
        let (from_upstream, mut to_upstream) = tokio::io::split(self.upstream);
        // Runs from the start, for protocols in which the server speaks first.
        let mut download = std::pin::pin!(relay(from_upstream, to_client));
        let opening = tokio::select! {
            biased;
            opening = hello::read(&mut from_client, &mut seen) => opening?,
            ended = &mut download => return ended,
        };
        if let Err(refusal) = check(opening, &self.destination.host, &self.permit) {
            refuse(refusal);
            return Ok(());
        }
        let upload = async {
            to_upstream.write_all(&std::mem::take(&mut seen)).await?;
            relay(from_client, to_upstream).await
        };
        tokio::try_join!(upload, download).map(drop)
    }
}

fn check(opening: Opening, host: &Host, permit: &Permit) -> Result<(), Refusal> {
    // TLS cannot name an address, so a client that connects to one sends no name.
    let is_address =
        matches!(host, Host::Address(_)) || matches!(host, Host::Name(name) if name == LOOPBACK_NAME);
    match opening {
        Opening::Nothing => Ok(()),
        Opening::NotTls if permit.allows_raw_tcp() => Ok(()),
        Opening::NotTls => Err(Refusal::NotTls),
        Opening::Tls(Some(name)) if name == *host => Ok(()),
        Opening::Tls(None) if is_address => Ok(()),
        Opening::Tls(name) => Err(Refusal::TlsName(name)),
        Opening::BrokenTls => Err(Refusal::TlsName(None)),
    }
}

async fn relay(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(*BUFFER_BYTES.start());
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        if buffer.len() == buffer.capacity() && buffer.len() < *BUFFER_BYTES.end() {
            buffer = Vec::with_capacity(buffer.len() * 2);
        }
        buffer.clear();
    }
    to.shutdown().await
}
