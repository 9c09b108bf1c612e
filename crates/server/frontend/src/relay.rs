//! Passes a request on to a port inside a sandbox, once the broker has recorded it. The answer streams back unread.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use cofferdam_api::SERVICE_PORT;
use cofferdam_api::protocol::{Cause, Request as Ask, Response, Ticket, Visit};
use hyper::Request;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tokio::sync::OwnedSemaphorePermit;

use crate::broker::{Broker, Call, out_of_turn};
use crate::observe::Trace;
use crate::pace::{Lane, RateLimiter};
use crate::reply::{self, Answer, Refusal};
use crate::traffic::{self, ACCESS, TRAFFIC};

pub(crate) async fn pass(
    broker: Arc<Broker>,
    pace: &RateLimiter,
    ticket: Ticket,
    mut request: Request<Incoming>,
    trace: &Trace,
) -> Answer {
    let port = if let Ticket::Port { port, .. } = ticket { port } else { SERVICE_PORT };
    let Response::Tenant { name, host, .. } = broker.ask(&Ask::Admit(ticket.clone())).await? else {
        return Err(out_of_turn());
    };
    let tenant = trace.tenant.get_or_init(|| name);
    let lane = pace.enter(Lane::Traffic, tenant).await?;
    let outer = hyper::upgrade::on(&mut request);
    let (mut head, body) = request.into_parts();
    let record = {
        let (broker, ticket, id) = (Arc::clone(&broker), ticket.clone(), trace.id.clone());
        move |activities| {
            let (broker, ask) =
                (Arc::clone(&broker), Ask::Record(ticket.clone(), Visit { request: id.clone(), activities }));
            async move { broker.ask(&ask).await.map(drop) }
        }
    };
    let (activity, body) = crate::activity::read(port, &head, body, pace.room_of(tenant), record).await?;
    let visit = Visit { request: trace.id.clone(), activities: vec![activity] };
    let call = Arc::new(broker.send(&Ask::Dial(ticket.clone(), visit), &[])?);
    let socket = connection(Arc::clone(&call), lane).await?;

    let broken = |error: &dyn std::fmt::Display| {
        Refusal(502, format!("the port {port} gave no valid answer: {error}"))
    };
    let stream = Inner::new(socket, Arc::clone(&call)).map_err(|error| broken(&error))?;
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .title_case_headers(true)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(|error| broken(&error))?;
    tokio::spawn(connection.with_upgrades());
    // The sandbox is hostile, and gets no credential.
    for name in ["x-api-key", ACCESS, TRAFFIC] {
        head.headers.remove(name);
    }
    if let Some(host) = host {
        if let Some(asked) = head.headers.remove(hyper::header::HOST) {
            head.headers.insert("x-forwarded-host", asked);
        }
        reply::put(&mut head.headers, "host", host);
    }
    let response = tokio::select! {
        biased;
        response = sender.send_request(Request::from_parts(head, body)) => response.map_err(|error| {
            if call.pending().any(|notice| matches!(notice, Response::Paused)) { Refusal::paused() } else { broken(&error) }
        })?,
        // Nothing inside would answer until the sandbox is resumed.
        Ok((Response::Paused, _)) = call.next() => return Err(Refusal::paused()),
    };
    Ok(traffic::relay(outer, response, port, find_cause(broker, call, ticket)))
}

/// The lane is held for as long as the broker has a thread waiting, even if the client has had its answer or has gone.
async fn connection(call: Arc<Call>, lane: OwnedSemaphorePermit) -> Answer<OwnedFd> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        let first = call.next().await;
        let is_waiting = matches!(first, Ok((Response::Paused, _)));
        let _ = sender.send(first);
        if is_waiting {
            let _ = call.next().await;
        }
        drop(lane);
    });
    match receiver.await.map_err(|_| out_of_turn())?? {
        (Response::Connected, mut fds) => fds.pop().ok_or_else(out_of_turn),
        (Response::Paused, _) => Err(Refusal::paused()),
        _ => Err(out_of_turn()),
    }
}

async fn find_cause(broker: Arc<Broker>, call: Arc<Call>, ticket: Ticket) -> Cause {
    if call.pending().any(|notice| matches!(notice, Response::Revoked)) {
        return Cause::Revoked;
    }
    match broker.ask(&Ask::Explain(ticket)).await {
        Ok(Response::Ended(cause)) => cause,
        _ => Cause::Ended,
    }
}

/// A connection into a sandbox. The broker keeps a copy of it, to cut it if its key is revoked, until the call ends.
struct Inner {
    stream: UnixStream,
    _call: Arc<Call>,
}

impl Inner {
    /// It is a TCP socket on the container tier, which reads and writes alike.
    fn new(socket: OwnedFd, call: Arc<Call>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self { stream: UnixStream::from_std(socket.into())?, _call: call })
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.stream, rustix::net::Shutdown::Both);
    }
}

impl AsyncRead for Inner {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Inner {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
