//! A connection to one destination. No byte of the client's goes upstream that could be part of a TLS hello, beyond
//! its first header, until the hello has been checked.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cofferdam_policy::{Destination, Host, LOOPBACK_NAME, Permit, Refusal};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::client::Client;
use crate::forward::Origin;
use crate::gate::{Closed, Gate, Internet, Use, within};
use crate::hello::{Opening, Start};
use crate::meter::Upstream;
use crate::relay::Relay;
use crate::{PATIENCE, hello, http, tls};

const HALF_CLOSED_TIME: Duration = if cfg!(test) { PATIENCE } else { Duration::from_mins(5) };

pub(crate) struct Tunnel {
    destination: Destination,
    permit: Permit,
    /// `None` where HTTP is expected, and each request is judged before anything is dialled.
    upstream: Option<Upstream>,
}

impl Tunnel {
    pub async fn open(destination: Destination, gate: &Gate<impl Internet>) -> Result<Self, Closed> {
        gate.secrets.scanner(&destination, false).scan(destination.host.to_string().as_bytes());
        gate.ask(&destination).await;
        let permit =
            gate.egress().decide(&destination).map_err(|refusal| gate.close(&destination, refusal))?;
        let expects_http = permit.inspects || destination.port == 80 && !permit.allows_raw_tcp();
        let upstream = if expects_http { None } else { Some(dial(&destination, gate).await?) };
        Ok(Self { destination, permit, upstream })
    }

    /// Carries both directions to their end. `seen` is what the client has sent already.
    pub async fn run(mut self, client: TcpStream, seen: Vec<u8>, gate: Arc<Gate<impl Internet>>) {
        // Either side may hang up at any time, and there is nobody left to tell.
        let _ = match self.upstream.take() {
            Some(upstream) => self.splice(client, seen, upstream, &gate).await,
            None => self.read_requests(client, seen, gate).await,
        };
    }

    async fn splice(
        &self,
        mut client: TcpStream,
        mut seen: Vec<u8>,
        upstream: Upstream,
        gate: &Gate<impl Internet>,
    ) -> io::Result<()> {
        let (mut from_client, to_client) = client.split();
        let relay = Relay::new(upstream);
        // Runs from the start, for protocols in which the server speaks first.
        let mut download = std::pin::pin!(relay.download(to_client));
        let (mut scanner, mut sent) = (gate.secrets.scanner(&self.destination, false), 0);
        let read_opening = async {
            if !self.permit.allows_raw_tcp() {
                return within(2 * PATIENCE, hello::read(&mut from_client, &mut seen)).await;
            }
            // A short message of another protocol may wait for its answer, so it cannot be held back.
            while hello::classify(&seen) == Start::Undecided {
                scanner.scan(&seen[sent..]);
                relay.send(&seen[sent..]).await?;
                sent = seen.len();
                seen.reserve(4096);
                if from_client.read_buf(&mut seen).await? == 0 {
                    break;
                }
            }
            match hello::classify(&seen) {
                Start::Hello => hello::read(&mut from_client, &mut seen).await,
                _ => Ok(Opening::NotTls),
            }
        };
        let opening = tokio::select! {
            biased;
            opening = read_opening => opening?,
            ended = &mut download => return ended,
        };
        seen.drain(..sent);
        let scanner = matches!(opening, Opening::NotTls).then_some(scanner);
        if let Err(refusal) = check(opening, &self.destination.host, &self.permit) {
            gate.close(&self.destination, refusal);
            return Ok(());
        }
        let mut upload = std::pin::pin!(relay.upload(from_client, seen, scanner));
        let rest: Pin<&mut (dyn Future<Output = io::Result<()>> + Send)> = tokio::select! {
            ended = &mut upload => { ended?; download }
            ended = &mut download => { ended?; upload }
        };
        // One side has closed, so the other may not rest for ever.
        let stall = async {
            while relay.has_moved.swap(false, Ordering::Relaxed) {
                tokio::time::sleep(HALF_CLOSED_TIME).await;
            }
        };
        relay.has_moved.store(true, Ordering::Relaxed);
        tokio::select! {
            ended = rest => ended,
            () = stall => Ok(()),
        }
    }

    async fn read_requests(
        self,
        mut client: TcpStream,
        mut seen: Vec<u8>,
        gate: Arc<Gate<impl Internet>>,
    ) -> io::Result<()> {
        let opening = within(2 * PATIENCE, hello::read(&mut client, &mut seen)).await?;
        let (destination, is_tls) = (&self.destination, matches!(opening, Opening::Tls(_)));
        if matches!(opening, Opening::NotTls) {
            http::serve_origin(Client::new(client, seen), Origin::new(self.destination, false), false, gate)
                .await;
            return Ok(());
        }
        match (check(opening, &destination.host, &self.permit), &gate.tls) {
            (Err(refusal), _) => drop(gate.close(destination, refusal)),
            (Ok(()), _) if !is_tls => {}
            (Ok(()), _) if !self.permit.inspects => {
                if let Ok(upstream) = dial(destination, &gate).await {
                    self.splice(client, seen, upstream, &gate).await?;
                }
            }
            (Ok(()), None) => {
                drop(gate.close(destination, io::Error::other("the proxy has no certificate authority")))
            }
            (Ok(()), Some(tls)) => {
                match within(PATIENCE, tls.accept(&destination.host, Client::new(client, seen))).await {
                    Ok(stream) => {
                        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(tls::HTTP2);
                        http::serve_origin(
                            Client::new(stream, Vec::new()),
                            Origin::new(self.destination, true),
                            is_http2,
                            gate,
                        )
                        .await;
                    }
                    Err(error) if tls::is_rejection(&error) => {
                        drop(gate.close(destination, Refusal::Distrusted))
                    }
                    Err(_) => {}
                }
            }
        }
        Ok(())
    }
}

async fn dial(destination: &Destination, gate: &Gate<impl Internet>) -> Result<Upstream, Closed> {
    gate.meter.count_request().map_err(|refusal| gate.close(destination, refusal))?;
    gate.open(destination, Use::Stream).await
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
        Opening::Tls(None) if is_address || permit.allows_raw_tcp() => Ok(()),
        Opening::Tls(name) => Err(Refusal::TlsName(name)),
        Opening::BrokenTls => Err(Refusal::TlsName(None)),
    }
}
