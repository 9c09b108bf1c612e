//! The jailed process, and what it does with each request.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use cofferdam_api::metrics::Page;
use cofferdam_api::operation::Operation;
use cofferdam_api::protocol::{
    Caller, Configuration, RefusedRequest, Request as Ask, Response, Session, Status,
};
use cofferdam_api::{hash, lock};
use cofferdam_wire::{Channel, Result, Step};
use http_body_util::BodyExt;
use hyper::Request;
use hyper::body::{Body, Incoming};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::io::unix::AsyncFd;

use crate::broker::{Broker, out_of_turn, watch};
use crate::gateways::{SIGNER, Vouched};
use crate::listen::{Acceptor, Listener, Peer, Service, origin};
use crate::observe::{Observer, Route, Trace};
use crate::pace::{Lane, RateLimiter};
use crate::reply::{self, Answer, Refusal};
use crate::{operations, relay, route, tls, traffic};

pub const ROLE: &str = "frontend";

struct Frontend {
    broker: Arc<Broker>,
    domain: Option<String>,
    has_tls: bool,
    is_node: bool,
    pace: RateLimiter,
    observer: Observer,
}

/// The role's entry point. Its descriptors are the channel to the broker, and the socket to accept on.
pub fn main(fds: Vec<OwnedFd>) -> i32 {
    let Ok([channel, socket]) = <[OwnedFd; 2]>::try_from(fds) else { return 1 };
    let broker = Arc::new(Broker(Mutex::new(Channel::new(channel))));
    let Err(failure) = run(&broker, socket) else { return 0 };
    let _ = cofferdam_api::lock(&broker.0).send(&Session::Failed(failure.to_string()));
    1
}

fn run(broker: &Arc<Broker>, socket: OwnedFd) -> Result<()> {
    let (step, channel) = ("start the front end", cofferdam_api::lock(&broker.0));
    let Configuration { tls, domain, idle_time, threads } = channel.receive().step(step)?;
    let (acceptor, lifeline) =
        (tls.as_ref().map(tls::acceptor).transpose()?, channel.as_fd().try_clone_to_owned().step(step)?);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_io()
        .enable_time()
        .build()
        .step(step)?;
    let _entered = runtime.enter();
    let acceptor = Arc::new(Mutex::new(acceptor));
    let listener = Listener::new(socket.into(), Arc::clone(&acceptor), idle_time)?;
    let lifeline = watch(lifeline).step(step)?;
    channel.send(&Session::Ready).step(step)?;
    drop(channel);
    let frontend = Frontend {
        broker: Arc::clone(broker),
        domain,
        has_tls: tls.is_some(),
        is_node: tls.is_some_and(|tls| tls.gateways.is_some()),
        pace: RateLimiter::default(),
        observer: Observer::default(),
    };
    runtime.block_on(listener.run(Arc::new(frontend), follow_broker(broker, &lifeline, &acceptor)));
    Ok(())
}

/// Takes new certificates until the broker shuts the channel down. It has checked that they can be used.
async fn follow_broker(broker: &Broker, channel: &AsyncFd<OwnedFd>, acceptor: &Acceptor) {
    let has_message = || {
        cofferdam_sys::wait::readable([Some(channel.as_fd())], Some(std::time::Duration::ZERO))
            .is_ok_and(|[has]| has)
    };
    while channel.readable().await.map(|mut ready| ready.clear_ready()).is_ok() {
        while has_message() {
            let Ok(Configuration { tls, .. }) = lock(&broker.0).receive() else { return };
            let Ok(fresh) = tls.as_ref().map(tls::acceptor).transpose() else { return };
            *lock(acceptor) = fresh;
        }
    }
}

impl Service for Frontend {
    async fn answer(self: Arc<Self>, request: Request<Incoming>, peer: Peer, trace: Arc<Trace>) -> Answer {
        if peer == Peer::Gateway
            && let Some(vouched) = Vouched::read(request.headers())?
        {
            return self.serve_gateway(vouched, request, &trace).await;
        }
        // A node serves the rest only through a gateway.
        let is_open = !self.is_node || peer == Peer::Gateway;
        if is_open && let Some(ticket) = traffic::ticket(self.domain.as_deref(), &request)? {
            let _ = trace.route.set(Route::Traffic);
            return relay::pass(Arc::clone(&self.broker), &self.pace, ticket, request, &trace).await;
        }
        match (request.method().as_str(), request.uri().path()) {
            ("GET", "/health") => return Ok(health(self.status().await?)),
            ("GET", "/metrics") => return self.metrics().await,
            ("GET", route::OPENAPI) => return Ok(reply::text(200, "application/json", route::DESCRIPTION)),
            ("PUT", path) if is_open && let Some((build, token)) = route::upload_of(path) => {
                let (build, token) = (build.into(), token.into());
                return self.upload(build, token, request.into_body(), &trace).await;
            }
            _ if self.is_node => {
                return Err(Refusal(401, "this is a node of a fleet; call its gateway".into()));
            }
            _ => {}
        }
        let key = hash(request.headers().get("x-api-key").map_or(&[][..], |key| key.as_bytes()));
        let Response::Tenant { name, requests_per_minute, .. } =
            self.broker.ask(&Ask::Identify(key.clone())).await?
        else {
            return Err(out_of_turn());
        };
        self.pace.count_request(trace.tenant.get_or_init(|| name.clone()), requests_per_minute)?;
        let caller = Caller {
            key,
            origin: origin(request.headers(), self.has_tls),
            request: trace.id.clone(),
            idempotency_key: reply::idempotency_key(request.headers())?,
            ..Caller::default()
        };
        self.control(Vouched { tenant: name, caller }, request, &trace).await
    }

    fn observer(&self) -> &Observer {
        &self.observer
    }

    fn log(&self, refused: RefusedRequest) {
        let _ = lock(&self.broker.0).send(&Session::Refused(refused));
    }
}

fn health(status: Status) -> reply::Reply {
    let (code, word) = match status {
        Status { is_tainted: true, .. } => (503, "tainted"),
        Status { is_draining: true, .. } => (503, "draining"),
        _ => (200, "ok"),
    };
    reply::json(code, &json!({ "status": word }))
}

fn rendered(response: Response, trace: &Trace) -> Answer {
    let Response::Reply(reply) = response else { return Err(out_of_turn()) };
    trace.note(reply.status, reply.body.as_bytes());
    Ok(reply::render(reply))
}

impl Frontend {
    async fn status(&self) -> Answer<Status> {
        if let Response::Status(status) = self.broker.ask(&Ask::Status).await? {
            Ok(status)
        } else {
            Err(out_of_turn())
        }
    }

    async fn metrics(&self) -> Answer {
        let Response::Metrics(page) = self.broker.ask(&Ask::Metrics).await? else {
            return Err(out_of_turn());
        };
        Ok(self.observer.finish(Page(page)))
    }

    async fn serve_gateway(&self, vouched: Vouched, request: Request<Incoming>, trace: &Trace) -> Answer {
        if request.uri().path() != SIGNER {
            let _ = trace.tenant.set(vouched.tenant.clone());
            return self.control(vouched, request, trace).await;
        }
        let signed =
            serde_json::from_slice(&reply::read(request.into_body()).await?).map_err(Refusal::bad)?;
        match self.broker.ask(&Ask::FindSigner(signed)).await? {
            Response::Signature(signature) => Ok(reply::json(200, &json!(signature))),
            _ => Err(out_of_turn()),
        }
    }

    async fn control(
        &self,
        Vouched { tenant, caller }: Vouched,
        request: Request<Incoming>,
        trace: &Trace,
    ) -> Answer {
        let (head, body) = request.into_parts();
        let operation = operations::parse(&head, &reply::read(body).await?)?;
        if matches!(operation, Operation::Create(..)) {
            let _ = trace.route.set(Route::Create);
        }
        let (broker, request) = (Arc::clone(&self.broker), Ask::Control(caller, operation.into()));
        rendered(
            self.pace.run(Lane::Control, &tenant, async move { broker.ask(&request).await }).await?,
            trace,
        )
    }

    /// The token in the URL is the only credential that the SDKs send.
    async fn upload(&self, build: String, token: String, mut body: Incoming, trace: &Trace) -> Answer {
        let broken = |error| Refusal::bad(format!("the upload broke off: {error}"));
        let (mut ours, theirs) = tokio::net::UnixStream::pair().map_err(broken)?;
        let theirs = theirs
            .into_std()
            .and_then(|theirs| theirs.set_nonblocking(false).map(|()| theirs))
            .map_err(broken)?;
        let bytes = body.size_hint().exact().unwrap_or(u64::MAX);
        let call = self.broker.send(&Ask::Upload { build, token, bytes }, &[{ theirs }.as_fd()])?;
        while let Some(frame) = body.frame().await {
            // If the broker has refused it, its answer says why.
            if ours.write_all(&frame.map_err(Refusal::bad)?.into_data().unwrap_or_default()).await.is_err() {
                break;
            }
        }
        drop(ours);
        rendered(call.next().await?.0, trace)
    }
}
