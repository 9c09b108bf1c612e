//! Stands between the sandbox and the caller's SSH agent, which then signs only for a session with a listed host.
//!
//! OpenSSH tells its agent of each session: the host's key, the session's id, and the host's signature of that id. See
//! `session-bind@openssh.com` in its `PROTOCOL.agent`.

use std::io;

use cofferdam_policy::Host;
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::Event;
use crate::gate::{Gate, Internet};

const MAX_MESSAGE_BYTES: u32 = 256 << 10;
const FAILURE: u8 = 5;
const SUCCESS: u8 = 6;
const REQUEST_IDENTITIES: u8 = 11;
const SIGN_REQUEST: u8 = 13;
const EXTENSION: u8 = 27;
const USERAUTH_REQUEST: u8 = 50;

/// The rest of a message in SSH's encoding.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let length = u32::from_be_bytes(self.0.split_off(..4)?.try_into().ok()?);
        self.0.split_off(..usize::try_from(length).ok()?)
    }

    fn number(&mut self) -> Option<&'a [u8]> {
        self.string().map(|digits| digits.strip_prefix(&[0]).unwrap_or(digits))
    }
}

fn verify(key: &[u8], message: &[u8], signed: &[u8]) -> Option<()> {
    let (mut key, mut signed) = (Reader(key), Reader(signed));
    let (kind, algorithm, signed) = (key.string()?, signed.string()?, signed.string()?);
    let mut ecdsa = |curve, bytes: usize| {
        let (point, mut numbers) = (key.string().and(key.string())?, Reader(signed));
        let mut padded = || {
            numbers
                .number()
                .and_then(|number| Some([&vec![0; bytes.checked_sub(number.len())?], number].concat()))
        };
        UnparsedPublicKey::new(curve, point).verify(message, &[padded()?, padded()?].concat()).ok()
    };
    match (kind, algorithm) {
        (b"ecdsa-sha2-nistp256", _) => ecdsa(&signature::ECDSA_P256_SHA256_FIXED, 32),
        (b"ecdsa-sha2-nistp384", _) => ecdsa(&signature::ECDSA_P384_SHA384_FIXED, 48),
        (b"ssh-ed25519", _) => {
            UnparsedPublicKey::new(&signature::ED25519, key.string()?).verify(message, signed).ok()
        }
        (b"ssh-rsa", b"rsa-sha2-256" | b"rsa-sha2-512") => {
            let hash = if algorithm.ends_with(b"256") {
                &signature::RSA_PKCS1_2048_8192_SHA256
            } else {
                &signature::RSA_PKCS1_2048_8192_SHA512
            };
            RsaPublicKeyComponents { e: key.number()?, n: key.number()? }.verify(hash, message, signed).ok()
        }
        _ => None,
    }
}

/// A session that a listed host has proved to be its own.
struct Session {
    host: Host,
    id: Vec<u8>,
}

impl Session {
    fn bind(message: &[u8], hosts: &[(Host, Vec<u8>)]) -> Option<Self> {
        let mut message = Reader(message);
        message.string().filter(|name| *name == b"session-bind@openssh.com")?;
        let (key, id, signed) = (message.string()?, message.string()?, message.string()?);
        // With forwarding, that host would have the agent.
        message.byte().filter(|is_forwarded| *is_forwarded == 0)?;
        let (host, _) = hosts.iter().find(|(_, known)| known == key)?;
        verify(key, id, signed).map(|()| Self { host: host.clone(), id: id.into() })
    }

    /// Whether the request is to sign a login to this session, which is good for no other.
    fn covers(&self, request: &[u8]) -> Option<()> {
        let mut request = Reader(request);
        let mut data = Reader(request.string().and(request.string())?);
        (data.string()? == self.id && data.byte()? == USERAUTH_REQUEST).then_some(())
    }
}

async fn receive(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let length = Some(stream.read_u32().await?).filter(|length| *length <= MAX_MESSAGE_BYTES);
    let mut message = vec![0; length.ok_or(io::ErrorKind::InvalidData)? as usize];
    stream.read_exact(&mut message).await.map(|_| message)
}

async fn send(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u32::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

pub(crate) async fn serve(
    mut client: TcpStream,
    mut agent: TcpStream,
    gate: &Gate<impl Internet>,
) -> io::Result<()> {
    let mut session = None::<Session>;
    loop {
        let message = receive(&mut client).await?;
        let is_allowed = match (message.split_first(), &session) {
            (Some((&EXTENSION, rest)), None) => {
                session = Session::bind(rest, &gate.ssh_hosts);
                session.is_some()
            }
            (Some((&REQUEST_IDENTITIES, _)), Some(_)) => true,
            (Some((&kind @ (REQUEST_IDENTITIES | SIGN_REQUEST), rest)), _) => {
                let is_allowed = kind == SIGN_REQUEST
                    && session.as_ref().is_some_and(|session| session.covers(rest).is_some());
                gate.record(Event::Signing {
                    host: session.as_ref().map(|session| session.host.clone()),
                    is_allowed,
                });
                is_allowed
            }
            _ => false,
        };
        let mut answer = vec![FAILURE];
        if is_allowed {
            send(&mut agent, &message).await?;
            answer = receive(&mut agent).await?;
            // Not every agent knows of sessions, and none has to.
            if message[0] == EXTENSION {
                answer = vec![SUCCESS];
            }
        }
        send(&mut client, &answer).await?;
    }
}
