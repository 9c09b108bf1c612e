//! Start-up and routing.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_sys::signal;
use cofferdam_sys::signal::{Signal, Signals};
use hyper::Method;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpListener;

use crate::body::{Request, Response, header};
use crate::error::{Code, Context, Error, Result};
use crate::options::Options;
use crate::service::{ACCEPT_PAUSE, Service, init};
use crate::{PORT, body, connect, files, process, sudo};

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
    let service = Arc::new(Service::new(options));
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
    let (processes, watchers) = (Arc::<process::Processes>::default(), Arc::<files::Watchers>::default());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let shared = (service.clone(), processes.clone(), watchers.clone());
        let answer = service_fn(move |request| {
            let (service, processes, watchers) = shared.clone();
            async move { Ok::<_, Infallible>(route(service, processes, watchers, request).await) }
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer));
    }
}

async fn route(
    service: Arc<Service>,
    processes: Arc<process::Processes>,
    watchers: Arc<files::Watchers>,
    request: Request,
) -> Response {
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
            Some(("/process.Process", name)) => {
                return rpc(process::call(service, processes, name, request).await);
            }
            Some(("/filesystem.Filesystem", name)) => {
                return rpc(files::call(service, &watchers, name, request).await);
            }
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
