//! Calls to one node.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use cofferdam_api::{TALLY, lock};
use cofferdam_frontend::gateways::{VOUCHED, Vouched};
use cofferdam_frontend::observe::REQUEST_ID;
use cofferdam_frontend::reply::{Answer, Body, Refusal, Reply};
use cofferdam_frontend::{listen, reply, traffic};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::{HeaderMap, Method, Request, Response, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::ClientConfig;
use serde_json::json;

use super::Gateway;
use super::pinning::{Resolver, name_for};
use crate::cluster::root_cause;
use crate::copies::SavedCopy;
use crate::objects::{tag_in, tag_of};
use crate::protocol::PREFIX;
use crate::view::Node;

const CONNECT_TIME: Duration = Duration::from_secs(2);
/// A host that acknowledges nothing for this long is taken to be down.
const SILENCE: Duration = Duration::from_secs(10);
/// More than a page of a log.
const MAX_ANSWER_BYTES: usize = 16 << 20;

type Pool = Client<TimeoutConnector<HttpsConnector<HttpConnector<Resolver>>>, Body>;

#[derive(Clone)]
pub(super) struct Link {
    control: Pool,
    /// Its writes may wait, for a sandbox that is slow to read.
    streams: Pool,
}

impl Link {
    pub fn new(tls: &ClientConfig) -> Self {
        let pool = |write_time| {
            let mut tcp = HttpConnector::new_with_resolver(Resolver);
            tcp.enforce_http(false);
            tcp.set_nodelay(true);
            tcp.set_connect_timeout(Some(CONNECT_TIME));
            tcp.set_tcp_user_timeout(write_time);
            tcp.set_keepalive(Some(SILENCE / 2));
            tcp.set_keepalive_interval(Some(SILENCE / 5));
            tcp.set_keepalive_retries(Some(3));
            let connector = HttpsConnectorBuilder::new()
                .with_tls_config(tls.clone())
                .https_only()
                .enable_http1()
                .wrap_connector(tcp);
            let mut connector = TimeoutConnector::new(connector);
            // This one covers the handshake too.
            connector.set_connect_timeout(Some(2 * CONNECT_TIME));
            // It lets go of an idle connection before the node does.
            Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(listen::PATIENCE / 2)
                .build(connector)
        };
        Self { control: pool(Some(SILENCE)), streams: pool(None) }
    }
}

#[derive(Clone)]
pub(super) struct Target {
    pub tag: String,
    name: String,
    address: SocketAddr,
    /// What is dialled, which says both where the node is and which certificate it must show.
    host: String,
}

impl Target {
    pub fn of(node: Node<'_>) -> Option<Self> {
        let address = SocketAddr::new(node.machine.address.filter(|_| !node.is_gone())?, node.report.port);
        let host = name_for(address.ip(), node.report.certificate.as_deref())?;
        Some(Self { tag: node.tag.into(), name: node.name.into(), address, host })
    }

    fn uri(&self, path: &str) -> Answer<Uri> {
        let path = Some(path)
            .filter(|path| path.starts_with('/'))
            .ok_or_else(|| Refusal::bad("that is not a path"))?;
        Uri::builder()
            .scheme("https")
            .authority(format!("{}:{}", self.host, self.address.port()))
            .path_and_query(path)
            .build()
            .map_err(Refusal::bad)
    }
}

/// A request to a node's control plane. Of the client's, it has no header.
pub(super) struct Question<'a> {
    pub vouched: Vouched,
    pub method: &'a Method,
    pub path: &'a str,
    pub body: Bytes,
    pub patience: Duration,
}

pub(super) fn path_of(uri: &Uri) -> &str {
    uri.path_and_query().map_or("", |path| path.as_str())
}

pub(super) fn remove_ours(headers: &mut HeaderMap) {
    let ours: Vec<_> = headers.keys().filter(|name| name.as_str().starts_with(PREFIX)).cloned().collect();
    ours.into_iter().for_each(|name| drop(headers.remove(name)));
}

impl Gateway {
    /// Of a sandbox, a snapshot or a build.
    pub(super) fn holder_of(&self, id: &str) -> Option<Target> {
        let tag = self.copy_of(id).map(|copy| tag_of(&copy.holder));
        Target::of(lock(&self.view).node(tag.as_deref().or(tag_in(id))?)?)
    }

    fn copy_of(&self, id: &str) -> Option<SavedCopy> {
        self.copies.get(id).filter(|copy| copy.is_genuine(id))
    }

    /// What to answer if the holder of `id` is gone. What is in the object store is not, if it is that tenant's.
    pub(super) fn absence_of(&self, id: &str, tenant: Option<&str>, missing: Refusal) -> Refusal {
        let is_kept =
            |copy: SavedCopy| copy.is_offered() && tenant.is_none_or(|tenant| tenant == copy.tenant);
        if self.copy_of(id).is_some_and(is_kept) { Refusal::moving() } else { missing }
    }

    /// Whether a node is about to take over something of the tenant's whose holder is gone. No list is whole till then.
    pub(super) fn awaits_take_over(&self, tenant: &str) -> bool {
        // One that keeps failing must not hide all the rest.
        let is_recent =
            |copy: &SavedCopy| copy.seen.is_some_and(|time| time.elapsed() < Duration::from_mins(2));
        let moving = self.copies.matching(|id, copy| {
            copy.tenant == tenant
                && copy.successor.is_some()
                && copy.is_offered()
                && is_recent(copy)
                && copy.is_genuine(id)
        });
        let view = lock(&self.view);
        moving.values().any(|copy| view.node(&tag_of(&copy.holder)).is_none_or(|node| node.is_gone()))
    }

    /// `None` if the node did not answer.
    pub(super) async fn ask(&self, node: &Target, question: Question<'_>) -> Answer<Option<Response<Bytes>>> {
        let request = Request::builder().method(question.method).uri(node.uri(question.path)?);
        let request = request.header(VOUCHED, json!(question.vouched).to_string());
        let request = request.header(REQUEST_ID, &question.vouched.caller.request);
        let link = lock(&self.link).clone();
        let request = request.body(reply::whole(question.body)).map_err(Refusal::bad)?;
        let exchange = async {
            let (head, body) = link.control.request(request).await?.into_parts();
            Ok(Response::from_parts(head, Limited::new(body, MAX_ANSWER_BYTES).collect().await?.to_bytes()))
        };
        let answer =
            tokio::time::timeout(question.patience, exchange).await.unwrap_or_else(|late| Err(late.into()));
        let answer = self.heard(node, answer);
        let tally = answer
            .as_ref()
            .and_then(|answer| serde_json::from_str(reply::header(answer.headers(), TALLY)?).ok());
        if let Some(tally) = tally {
            lock(&self.view).update(&node.tag, |entry| entry.take_tally(&question.vouched.tenant, tally));
        }
        Ok(answer)
    }

    /// Passes on a request that carries its own token. Neither body is held or read.
    pub(super) async fn stream(
        &self,
        node: Option<Target>,
        mut request: Request<Incoming>,
        (port, id): (u16, &str),
        missing: Refusal,
    ) -> Answer<Reply> {
        let Some(node) = node else { return Err(missing) };
        if request.method() == Method::CONNECT {
            return Err(Refusal::bad("a gateway takes no CONNECT"));
        }
        let outer = hyper::upgrade::on(&mut request);
        *request.uri_mut() = node.uri(path_of(request.uri()))?;
        *request.version_mut() = hyper::Version::HTTP_11;
        request.headers_mut().remove("x-api-key");
        remove_ours(request.headers_mut());
        reply::put(request.headers_mut(), REQUEST_ID, id);
        let link = lock(&self.link).clone();
        match link.streams.request(request.map(BodyExt::boxed_unsync)).await {
            Ok(response) => {
                Ok(traffic::relay(outer, response, port, async { cofferdam_api::protocol::Cause::Ended }))
            }
            // Any other failure may be the client's own doing, and says nothing of the node.
            Err(error) if !error.is_connect() => Err(Refusal(502, "the request broke off on its way".into())),
            Err(error) => {
                self.heard::<()>(&node, Err(error.into()));
                Err(self.unreachable(&node, missing))
            }
        }
    }

    fn heard<T>(
        &self,
        node: &Target,
        result: std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>,
    ) -> Option<T> {
        let mut view = lock(&self.view);
        let had_failed = view.node(&node.tag).is_some_and(|node| node.has_failed());
        view.update(&node.tag, |entry| entry.failed = result.is_err().then(Instant::now));
        drop(view);
        if let (Err(error), false) = (&result, had_failed) {
            let cause = root_cause(&**error).to_string();
            let is_distrust = cause.contains("certificate") || cause.contains("alert");
            let remedy = if is_distrust {
                "; it must show the certificate that its Lease names, or else one from --node-ca, and its --gateway-ca must \
                 have issued this gateway's"
            } else {
                ""
            };
            cofferdam_api::log::error(format_args!(
                "cannot reach the node {} at {}: {cause}{remedy}",
                node.name, node.address
            ));
        }
        result.ok()
    }

    pub(super) fn is_gone(&self, node: &Target) -> bool {
        lock(&self.view).node(&node.tag).is_none_or(|node| node.is_gone())
    }

    /// What it has is `missing` only once its Lease has run out. Until then it may be restarting.
    pub(super) fn unreachable(&self, node: &Target, missing: Refusal) -> Refusal {
        if self.is_gone(node) { missing } else { unanswered() }
    }
}

pub(super) fn unanswered() -> Refusal {
    Refusal(503, "a node does not answer; try again in a moment".into())
}
