//! `cofferdam gateway`: the same API as a server's, in front of the nodes. It keeps nothing.

mod admission;
mod confine;
mod control;
mod link;
mod pinning;
mod place;
mod search;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use cofferdam_api::metrics::Family::{Counter, Gauge};
use cofferdam_api::metrics::Page;
use cofferdam_api::protocol::RefusedRequest;
use cofferdam_api::{SERVICE_PORT as SERVICE, Tenant, lock, log};
use cofferdam_frontend::listen::{Acceptor, ListenSettings, Listener, Peer, Service};
use cofferdam_frontend::observe::{Observer, Route, Trace};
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
use super::copies::Copies;
use super::keys::Keyring;
use super::objects;
use super::view::{Node, View};

pub struct GatewaySettings {
    pub door: ListenSettings,
    /// What it shows to nodes.
    pub identity: Tls,
    /// The authority of those nodes' certificates that are not of their own making.
    pub nodes: Option<PathBuf>,
    /// The nodes keep what is saved in an object store.
    pub has_store: bool,
    /// For a tenant that names none.
    pub isolation: Isolation,
}

struct Gateway {
    settings: GatewaySettings,
    view: Arc<Mutex<View>>,
    keys: Arc<Mutex<Keyring>>,
    tenants: Arc<Mutex<BTreeMap<String, Tenant>>>,
    copies: Copies,
    link: Mutex<Link>,
    acceptor: Acceptor,
    pace: RateLimiter,
    admission: Admission,
    observer: Observer,
    placements: AtomicU64,
    placement_nanoseconds: AtomicU64,
}

impl GatewaySettings {
    fn read_certificates(&self) -> Result<(Link, Option<tokio_rustls::TlsAcceptor>)> {
        let link = Link::new(&self.identity.client(pinning::Verifier::new(self.nodes.as_deref())?)?);
        Ok((link, self.door.tls.as_ref().map(|own| tls::acceptor(&own.read(None)?)).transpose()?))
    }

    fn certificate_files(&self) -> Vec<&std::path::Path> {
        let pairs =
            self.door.tls.iter().chain([&self.identity]).flat_map(|tls| [&*tls.certificates, &*tls.key]);
        pairs.chain(self.nodes.as_deref()).collect()
    }
}

/// Runs until SIGTERM or SIGINT. SIGHUP reloads the certificates.
pub fn gateway(settings: GatewaySettings) -> Result<()> {
    settings.door.check()?;
    let (link, acceptor) = settings.read_certificates()?;
    // The port may need a capability.
    let socket = settings.door.bind()?;
    let config = confine::confine(&settings.certificate_files())?;
    cofferdam_frontend::block_on(async {
        let (cluster, mut reload) = (Cluster::with(config)?, listen::reload_signal()?);
        let gateway = Gateway {
            view: View::follow(&cluster).await?,
            settings,
            copies: Copies::default(),
            link: Mutex::new(link),
            acceptor: Arc::new(Mutex::new(acceptor)),
            keys: Arc::default(),
            tenants: Arc::default(),
            pace: RateLimiter::default(),
            admission: Admission::default(),
            observer: Observer::default(),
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
        if gateway.settings.has_store {
            gateway.copies.follow(&cluster).await?;
        }
        let (gateway, stop) = (Arc::new(gateway), listen::stop_signal()?);
        let (door, reloaded) = (&gateway.settings.door, Arc::clone(&gateway));
        tokio::spawn(async move {
            while reload.recv().await.is_some() {
                reloaded.reload();
            }
        });
        listen::announce(socket.local_addr().step("listen")?, door.tls.is_some());
        Listener::new(socket, Arc::clone(&gateway.acceptor), door.idle_time)?
            .run(Arc::clone(&gateway), stop)
            .await;
        Ok(())
    })
}

impl Service for Gateway {
    async fn answer(self: Arc<Self>, request: Request<Incoming>, _: Peer, trace: Arc<Trace>) -> Answer {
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
            let _ = trace.route.set(Route::Traffic);
            return self.stream(node, request, (port, &trace.id), missing).await;
        }
        match (request.method().as_str(), request.uri().path()) {
            ("GET", "/health") => return Ok(reply::json(200, &json!({ "status": "ok" }))),
            ("GET", "/metrics") => return Ok(self.prometheus()),
            ("GET", route::OPENAPI) => return Ok(reply::text(200, "application/json", route::DESCRIPTION)),
            ("PUT", path) if let Some((id, _)) = route::upload_of(path) => {
                return self
                    .stream(self.holder_of(id), request, (0, &trace.id), Refusal::missing("build"))
                    .await;
            }
            _ => {}
        }
        let (head, body) = request.into_parts();
        let key = cofferdam_api::hash(head.headers.get("x-api-key").map_or(&[][..], |key| key.as_bytes()));
        let tenant =
            lock(&self.keys).owner_of(&key).ok_or_else(|| Refusal::unknown_key(" --kubernetes"))?.tenant;
        let _ = trace.tenant.set(tenant.clone());
        let terms = lock(&self.tenants).get(&tenant).cloned();
        let terms = terms.ok_or_else(|| {
            Refusal(403, "that key's Tenant is missing or not valid; ask the operator".into())
        })?;
        self.pace.count_request(&tenant, terms.requests_per_minute)?;
        let turn = self.pace.enter(Lane::Control, &tenant).await?;
        let (origin, body) =
            (listen::origin(&head.headers, self.settings.door.tls.is_some()), reply::read(body).await?);
        let (idempotency_key, method, uri) = (reply::idempotency_key(&head.headers)?, head.method, head.uri);
        let call = ControlCall { tenant, key, terms, origin, method, uri, body, idempotency_key, trace };
        // A node goes on if the client hangs up, and so must the count of what it is starting.
        let work = tokio::spawn(async move { (self.control(&call).await, turn).0 });
        work.await.map_err(|error| Refusal(500, error.to_string()))?
    }

    fn observer(&self) -> &Observer {
        &self.observer
    }

    fn log(&self, refused: RefusedRequest) {
        refused.log();
    }
}

impl Gateway {
    fn reload(&self) {
        match self.settings.read_certificates() {
            Ok((link, acceptor)) => {
                (*lock(&self.link), *lock(&self.acceptor)) = (link, acceptor);
                log::info("reload", "reloaded the certificates", json!({ "what": "certificates" }));
            }
            Err(failure) => log::error(format_args!("the old certificates stay: {failure}")),
        }
    }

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
        let page = Page::default()
            .each(
                Gauge("nodes", "The fleet's nodes."),
                "state",
                ["serving", "draining", "unreachable", "silent", "tainted"].map(count),
            )
            .one(Counter("placements_total", "Choices of a node."), self.placements.load(Ordering::Relaxed))
            .one(Counter("placement_seconds_total", "The time that they took."), placing.as_secs_f64());
        self.observer.finish(page)
    }
}
