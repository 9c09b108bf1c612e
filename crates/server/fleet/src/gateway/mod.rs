//! `cofferdam gateway`: the same API as a server's, in front of the nodes. It keeps nothing.

mod admission;
mod confine;
mod control;
mod link;
mod place;
mod search;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use cofferdam_api::{SERVICE_PORT as SERVICE, Tenant, lock};
use cofferdam_frontend::listen::{ListenSettings, Listener, Peer, Service};
use cofferdam_frontend::metrics::{Page, Replies};
use cofferdam_frontend::pace::{Lane, RateLimiter};
use cofferdam_frontend::reply::{Answer, Refusal, Reply};
use cofferdam_frontend::tls::Tls;
use cofferdam_frontend::traffic::Address;
use cofferdam_frontend::{listen, reply, route, tls, traffic};
use cofferdam_policy::Isolation;
use cofferdam_wire::{Result, Step};
use hyper::Request;
use hyper::body::Incoming;
use kube::runtime::watcher::Config;
use serde_json::json;

use self::admission::Admission;
use self::control::ControlCall;
use self::link::Link;
use super::cluster::{Cluster, Kind};
use super::keys::Keyring;
use super::objects;
use super::view::{Node, View};

pub struct GatewaySettings {
    pub door: ListenSettings,
    /// What it shows to nodes.
    pub identity: Tls,
    /// The authority of the nodes' certificates.
    pub nodes: PathBuf,
    /// For a tenant that names none.
    pub isolation: Isolation,
}

struct Gateway {
    settings: GatewaySettings,
    view: Arc<Mutex<View>>,
    keys: Arc<Mutex<Keyring>>,
    tenants: Arc<Mutex<BTreeMap<String, Tenant>>>,
    link: Link,
    pace: RateLimiter,
    admission: Admission,
    replies: Replies,
    placements: AtomicU64,
    placement_nanoseconds: AtomicU64,
}

/// Runs until SIGTERM or SIGINT.
pub fn gateway(settings: GatewaySettings) -> Result<()> {
    settings.door.check()?;
    let link = Link::new(settings.identity.client(&settings.nodes)?)?;
    let acceptor = settings.door.tls.as_ref().map(|own| tls::acceptor(&own.read(None)?)).transpose()?;
    // The port may need a capability.
    let socket = settings.door.bind()?;
    let config = confine::confine()?;
    cofferdam_frontend::block_on(async {
        let cluster = Cluster::with(config)?;
        let gateway = Gateway {
            view: View::follow(&cluster).await?,
            settings,
            link,
            keys: Arc::default(),
            tenants: Arc::default(),
            pace: RateLimiter::default(),
            admission: Admission::default(),
            replies: Replies::default(),
            placements: 0.into(),
            placement_nanoseconds: 0.into(),
        };
        let (keys, tenants) = (Arc::clone(&gateway.keys), Arc::clone(&gateway.tenants));
        cluster.follow(Kind::Key, Config::default(), move |name, key| lock(&keys).set(name, key)).await?;
        cluster
            .follow(Kind::Tenant, Config::default(), move |name, tenant| {
                match objects::tenant(name, tenant) {
                    Some(terms) => drop(lock(&tenants).insert(name.into(), terms)),
                    None => drop(lock(&tenants).remove(name)),
                }
            })
            .await?;
        let (door, stop) = (&gateway.settings.door, listen::stop_signal()?);
        door.announce(socket.local_addr().step("listen")?);
        Listener::new(socket, acceptor, door.idle_time)?.run(Arc::new(gateway), stop).await;
        Ok(())
    })
}

impl Service for Gateway {
    async fn answer(self: Arc<Self>, request: Request<Incoming>, _: Peer) -> Answer {
        let inside = match traffic::address(self.settings.door.domain.as_deref(), &request)? {
            Some(Address::Port(id, port)) => Some((self.holder_of(id), port, Refusal::gone())),
            Some(Address::Signed(Some(id), _)) => {
                Some((self.holder_of(id), SERVICE, Refusal::bad_signature()))
            }
            Some(Address::Signed(None, url)) => {
                Some((self.find_signer(&url).await?, SERVICE, Refusal::bad_signature()))
            }
            None => None,
        };
        if let Some((node, port, missing)) = inside {
            return self.stream(node, request, port, missing).await;
        }
        match (request.method().as_str(), request.uri().path()) {
            ("GET", "/health") => return Ok(reply::json(200, &json!({ "status": "ok" }))),
            ("GET", "/metrics") => return Ok(self.prometheus()),
            ("GET", route::OPENAPI) => return Ok(reply::text(200, "application/json", route::DESCRIPTION)),
            ("PUT", path) if let Some((id, _)) = route::upload_of(path) => {
                return self.stream(self.holder_of(id), request, 0, Refusal::missing("build")).await;
            }
            _ => {}
        }
        let (head, body) = request.into_parts();
        let key = cofferdam_api::hash(head.headers.get("x-api-key").map_or(&[][..], |key| key.as_bytes()));
        let tenant =
            lock(&self.keys).tenant_of(&key).cloned().ok_or_else(|| Refusal::unknown_key(" --kubernetes"))?;
        let terms = lock(&self.tenants).get(&tenant).cloned();
        let terms = terms.ok_or_else(|| {
            Refusal(403, "that key's Tenant is missing or not valid; ask the operator".into())
        })?;
        self.pace.count_request(&tenant, terms.requests_per_minute)?;
        let turn = self.pace.enter(Lane::Control, &tenant).await?;
        let (origin, body) =
            (listen::origin(&head.headers, self.settings.door.tls.is_some()), reply::read(body).await?);
        let call = ControlCall { tenant, key, terms, origin, method: head.method, uri: head.uri, body };
        // A node goes on if the client hangs up, and so must the count of what it is starting.
        let work = tokio::spawn(async move { (self.control(&call).await, turn).0 });
        work.await.map_err(|error| Refusal(500, error.to_string()))?
    }

    fn replies(&self) -> &Replies {
        &self.replies
    }
}

impl Gateway {
    fn prometheus(&self) -> Reply {
        let state = |node: Node<'_>| match () {
            () if node.is_tainted() => "tainted",
            () if node.is_silent => "silent",
            () if node.has_failed() => "unreachable",
            () if node.is_serving() => "serving",
            () => "draining",
        };
        let states: Vec<_> = lock(&self.view).nodes().map(state).collect();
        let count = |wanted| (wanted, states.iter().filter(|state| **state == wanted).count());
        let placing = std::time::Duration::from_nanos(self.placement_nanoseconds.load(Ordering::Relaxed));
        Page::default()
            .each(
                ("gauge", "nodes", "state"),
                ["serving", "draining", "unreachable", "silent", "tainted"].map(count),
            )
            .one("counter", "placements_total", self.placements.load(Ordering::Relaxed))
            .one("counter", "placement_seconds_total", placing.as_secs_f64())
            .finish(&self.replies)
    }
}
