//! SOCKS5, without authentication, and only its CONNECT (RFC 1928).

use std::io;
use std::net::IpAddr;

use cofferdam_policy::Destination;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub(crate) const VERSION: u8 = 5;
pub(crate) const SUCCEEDED: u8 = 0;
pub(crate) const NOT_ALLOWED: u8 = 2;
pub(crate) const UNREACHABLE: u8 = 4;
pub(crate) const NOT_SUPPORTED: u8 = 7;
const NO_AUTHENTICATION: u8 = 0;
const NO_METHOD: u8 = 0xff;
const CONNECT: u8 = 1;

async fn array<const N: usize>(client: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    client.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn counted(client: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await.map(|_| bytes)
}

/// `None` for another command, or for no valid destination.
pub(crate) async fn read_request(
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<Option<Destination>> {
    client.read_u8().await?;
    if !counted(client).await?.contains(&NO_AUTHENTICATION) {
        client.write_all(&[VERSION, NO_METHOD]).await?;
        return Err(io::ErrorKind::Unsupported.into());
    }
    client.write_all(&[VERSION, NO_AUTHENTICATION]).await?;
    let [version, command, _, kind] = array(client).await?;
    let host = match kind {
        1 => IpAddr::from(array::<4>(client).await?).to_string(),
        3 => String::from_utf8_lossy(&counted(client).await?).into(),
        4 => IpAddr::from(array::<16>(client).await?).to_string(),
        _ => return Ok(None),
    };
    let port = client.read_u16().await?;
    Ok(host
        .parse()
        .ok()
        .filter(|_| (version, command) == (VERSION, CONNECT) && port != 0)
        .map(|host| Destination { host, port }))
}

pub(crate) async fn reply(client: &mut (impl AsyncWrite + Unpin), code: u8) -> io::Result<()> {
    client.write_all(&[VERSION, code, 0, 1, 0, 0, 0, 0, 0, 0]).await
}
