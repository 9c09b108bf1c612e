//! The front end's calls to the broker.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use cofferdam_api::lock;
use cofferdam_api::protocol::{Configuration, Request, Response, Session};
use cofferdam_wire::Channel;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::reply::{Answer, Refusal};

pub(crate) struct Broker(pub Mutex<Channel<Session, Configuration>>);

/// One request's channel.
pub(crate) struct Call {
    channel: Channel<Request, Response>,
    ready: AsyncFd<OwnedFd>,
}

#[expect(
    deprecated,
    reason = "the successor is unsafe only because the descriptor must stay open, as an owned one does"
)]
pub(crate) fn watch(descriptor: OwnedFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    AsyncFd::with_interest(descriptor, Interest::READABLE)
}

fn unreachable(error: impl std::fmt::Display) -> Refusal {
    Refusal(503, format!("the server is stopping or overloaded ({error}); try again"))
}

pub(crate) fn out_of_turn() -> Refusal {
    Refusal(500, "the server's broker answered out of turn".into())
}

impl Broker {
    pub fn send(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Answer<Call> {
        let (channel, theirs) = Channel::pair().map_err(unreachable)?;
        lock(&self.0).send_with(&Session::Open, &[{ theirs }.as_fd()]).map_err(unreachable)?;
        channel.send_with(request, fds).map_err(unreachable)?;
        let ready = channel.as_fd().try_clone_to_owned().and_then(watch);
        Ok(Call { ready: ready.map_err(unreachable)?, channel })
    }

    pub async fn ask(&self, request: &Request) -> Answer<Response> {
        Ok(self.send(request, &[])?.next().await?.0)
    }
}

impl Call {
    fn has_response(&self) -> bool {
        cofferdam_sys::wait::readable([Some(self.channel.as_fd())], Some(std::time::Duration::ZERO))
            .is_ok_and(|[ready]| ready)
    }

    /// The broker writes each response whole, so reading one that has begun does not wait.
    pub async fn next(&self) -> Answer<(Response, Vec<OwnedFd>)> {
        while !self.has_response() {
            self.ready.readable().await.map_err(unreachable)?.clear_ready();
        }
        match self.channel.receive_with().map_err(unreachable)? {
            (Response::Refused(refusal), _) => Err(refusal),
            response => Ok(response),
        }
    }

    /// The responses that have come already.
    pub fn pending(&self) -> impl Iterator<Item = Response> {
        std::iter::from_fn(|| self.has_response().then(|| self.channel.receive().ok())?)
    }
}
