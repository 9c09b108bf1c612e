//! Start-up, shared state and routing.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cofferdam_sys::signal;
use cofferdam_sys::signal::{Signal, Signals};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Method};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde_json::Value;
use tokio::net::TcpListener;

use crate::accounts::Account;
use crate::body::{Request, Response, header};
use crate::error::{Code, Context, Error, Result};
use crate::options::Options;
use crate::{PORT, body, connect, files, lock, process, sudo};

/// How long to wait when a connection cannot be accepted, as when descriptors run out.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(crate) const USUAL_USER: &str = "user";

/// For a request that names none.
#[derive(Default, Deserialize)]
struct Defaults {
    #[serde(rename = "defaultUser")]
    user: Option<String>,
    #[serde(rename = "defaultWorkdir")]
    directory: Option<PathBuf>,
}

#[derive(Default)]
pub(crate) struct Service {
    options: Options,
    defaults: Mutex<Defaults>,
    /// What `/init` has added to the environment.
    pub variables: Mutex<BTreeMap<String, String>>,
    pub children: process::Children,
    pub processes: process::Processes,
    pub watchers: files::Watchers,
}

impl Service {
    pub fn account(&self, name: Option<&str>) -> Result<Account> {
        let default = lock(&self.defaults).user.clone();
        Account::find(
            name.filter(|name| !name.is_empty()).or(default.as_deref()).unwrap_or(USUAL_USER),
            USUAL_USER,
        )
    }

    /// The account that a Connect request names.
    pub fn caller(&self, headers: &HeaderMap) -> Result<Account> {
        let basic = header(headers, "authorization").and_then(|value| value.strip_prefix("Basic "));
        let credentials = basic.map(connect::decode).transpose()?.unwrap_or_default();
        self.account(String::from_utf8_lossy(&credentials).split(':').next())
    }

    /// An empty path is the default directory.
    pub fn resolve(&self, account: &Account, path: &str) -> PathBuf {
        match &lock(&self.defaults).directory {
            Some(workdir) if path.is_empty() => account.home.join(workdir),
            _ => account.resolve(path),
        }
    }
}

pub(crate) fn run(options: Options) -> Result<()> {
    let listener = match std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => return Ok(()),
        bound => bound.cannot(format_args!("listen on port {PORT}"))?,
    };
    listener.set_nonblocking(true).cannot("configure the listener")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    signal::reset(Signal::CHILD);
    // With SIGXFSZ blocked, an upload beyond the file size limit only fails.
    let signals = Signals::watch(&[Signal::CHILD, Signal::XFSZ]).cannot("watch for ended processes")?;
    let service = Arc::new(Service { options, ..Service::default() });
    if let Ok(account) = service.account(None) {
        let _ = account.claim_home();
    }
    for path in &service.options.sudo {
        let _ = sudo::install(path, &service.options.launcher);
    }
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().thread_keep_alive(Duration::from_secs(2));
    runtime.build().cannot("start the event loop")?.block_on(async {
        let listener = TcpListener::from_std(listener).cannot("watch the listener")?;
        tokio::spawn(sudo::serve(service.clone()));
        tokio::select! {
            never = accept(&service, listener) => match never {},
            outcome = service.children.reap(&signals) => outcome.cannot("collect processes"),
        }
    })
}

async fn accept(service: &Arc<Service>, listener: TcpListener) -> Infallible {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let service = service.clone();
        let answer = service_fn(move |request| {
            let service = service.clone();
            async move { Ok::<_, Infallible>(route(service, request).await) }
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer));
    }
}

async fn route(service: Arc<Service>, request: Request) -> Response {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let streaming = header(request.headers(), "content-type").is_some_and(|kind| kind.contains("/connect+"));
    let rpc = |outcome: Result<Response>| match outcome {
        Ok(response) => response,
        Err(error) if streaming && error.code != Code::NoRoute => connect::refusal(error),
        Err(error) => failure(&error, &error.for_connect()),
    };
    let outcome = match (&method, uri.path()) {
        (&Method::GET, "/health") => Ok(body::no_content()),
        (&Method::POST, "/init") => init(&service, request).await,
        (&Method::GET, "/files") => files::download(service, request).await,
        (&Method::POST, "/files") => files::upload(service, request).await,
        (_, path) => match path.rsplit_once('/').filter(|_| method == Method::POST) {
            Some(("/process.Process", name)) => return rpc(process::call(service, name, request).await),
            Some(("/filesystem.Filesystem", name)) => return rpc(files::call(service, name, request).await),
            _ => Err(Code::NoRoute.because(format_args!("Cofferdam's envd does not serve {method} {path}"))),
        },
    };
    outcome.unwrap_or_else(|error| failure(&error, &error.for_http()))
}

fn failure(error: &Error, description: &Value) -> Response {
    let mut response = body::json(description);
    *response.status_mut() = error.status();
    response
}

async fn init(service: &Service, request: Request) -> Result<Response> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Init {
        env_vars: Option<BTreeMap<String, String>>,
        #[serde(flatten)]
        defaults: Defaults,
    }
    let Init { env_vars, defaults } = body::parse(&body::collect(request.into_body()).await?)?;
    let variables = env_vars.unwrap_or_default();
    // One such variable would make every later command fail.
    let unusable = |(name, value): &(&String, &String)| name.contains(['=', '\0']) || value.contains('\0');
    if let Some((name, _)) = variables.iter().find(unusable) {
        return Err(Code::Invalid.because(format_args!("{name:?} cannot be an environment variable")));
    }
    lock(&service.variables).extend(variables);
    *lock(&service.defaults) = defaults;
    Ok(body::no_content())
}
