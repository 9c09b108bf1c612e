//! The front end's process, as the broker sees it.

use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use cofferdam_api::protocol::{Configuration, Session};
use cofferdam_api::{lock, log};
use cofferdam_frontend::listen::{LAST_WAIT, PATIENCE};
use cofferdam_jail::{Enforce, Filter, Jail, JailPlan, Launcher, Limit};
use cofferdam_manager::Server;
use cofferdam_policy::printable;
use cofferdam_wire::{Channel, Failure, Result, Step};
use serde_json::json;
use tokio::sync::oneshot;

use crate::dispatch::Broker;

/// Each has a thread. An honest front end has far fewer at once.
const MAX_SESSIONS: usize = 8192;
/// Enough for every connection to hold a body and its buffers at once.
const MAX_MEMORY_BYTES: u64 = 8 << 30;
const RESTART_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct Front {
    jail: Jail,
    /// Only for sending. Another thread reads it.
    channel: Channel<Configuration, Session>,
    /// The last that could be used.
    configuration: Configuration,
    /// It closes once the front end has ended, or has broken the protocol.
    gone: oneshot::Receiver<()>,
}

impl Front {
    /// Returns once it accepts connections.
    pub fn start(broker: &Broker, socket: &TcpListener, configuration: Configuration) -> Result<Self> {
        let step = "start the front end";
        let plan = plan(cofferdam_frontend::ROLE);
        let (channel, theirs) = Channel::<Configuration, Session>::pair().step(step)?;
        let jail = Launcher::new(&plan.resources)?.launch(plan, &[{ theirs }.as_fd(), socket.as_fd()])?;
        channel.send(&configuration).step(step)?;
        match channel.receive().step(step)? {
            Session::Ready => {}
            Session::Failed(cause) => return Err(Failure::new(step, printable(cause.as_bytes(), 500))),
            Session::Open | Session::Refused(_) => return Err(Failure::new(step, "it spoke out of turn")),
        }
        let (copy, (alive, gone), broker) =
            (channel.as_fd().try_clone_to_owned().step(step)?, oneshot::channel(), broker.clone());
        std::thread::Builder::new()
            .spawn(move || (take_sessions(&broker, &channel), drop(alive)))
            .step(step)?;
        Ok(Self { jail, channel: Channel::new(copy).with_patience(RESTART_DELAY), configuration, gone })
    }

    /// What cannot be read or used leaves the old in place.
    fn reload(&mut self, server: &Arc<Server>) {
        let certificates = configure(server).map(|fresh| {
            // If this fails the front end is gone, and the next gets them.
            let _ = self.channel.send(&fresh);
            self.configuration = fresh;
        });
        let results = [("certificates", certificates), ("tenants", server.reload_tenants())];
        server.counters.set_reload_failed(results.iter().any(|(_, result)| result.is_err()));
        for (what, result) in results {
            match result {
                Ok(())
                    if what == "certificates"
                        && server.settings.door.tls.is_none()
                        && server.member.is_none() => {}
                Ok(()) => log::info("reload", format_args!("reloaded the {what}"), json!({ "what": what })),
                Err(failure) => log::error(format_args!("the old {what} stay: {failure}")),
            }
        }
    }

    /// Replaces it whenever it ends, and reloads at SIGHUP, until `stop`. The requests that are under way then have a while to finish.
    pub async fn keep_up(
        mut self,
        broker: &Broker,
        socket: TcpListener,
        mut reload: tokio::signal::unix::Signal,
        stop: impl Future<Output = ()>,
    ) -> Result<()> {
        let mut stop = std::pin::pin!(stop);
        loop {
            tokio::select! {
                () = &mut stop => break,
                _ = reload.recv() => {
                    self.reload(&broker.server);
                    continue;
                }
                _ = &mut self.gone => {}
            }
            let ending = self.jail.end().map_or("ended".into(), |ending| ending.to_string());
            log::warn(
                "front-end.restart",
                format_args!("the front end {ending}, and is started again"),
                json!({}),
            );
            broker.server.counters.count_restart();
            self = loop {
                tokio::time::sleep(RESTART_DELAY).await;
                match Self::start(broker, &socket, self.configuration.clone()) {
                    Ok(next) => break next,
                    Err(failure) => log::error(failure),
                }
                if tokio::time::timeout(Duration::ZERO, &mut stop).await.is_ok() {
                    return Ok(());
                }
            };
        }
        log::info("stop", "stopping; the sandboxes go on", json!({}));
        lock(&broker.server.ledger).is_closing = true;
        drop(socket);
        let _ = rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Write);
        let _ = tokio::time::timeout(LAST_WAIT + RESTART_DELAY, self.gone).await;
        self.jail.end();
        Ok(())
    }
}

/// Reads the certificates, and checks that they can be used. They are the operator's own files.
pub(crate) fn configure(server: &Server) -> Result<Configuration> {
    let (door, tls) = (&server.settings.door, server.certificates()?);
    tls.as_ref().map(cofferdam_frontend::tls::acceptor).transpose()?;
    Ok(Configuration {
        tls,
        domain: door.domain.clone(),
        idle_time: door.idle_time,
        threads: std::thread::available_parallelism().map_or(1, usize::from).min(64),
    })
}

pub(crate) fn plan(role: &str) -> JailPlan {
    let mut plan = JailPlan::closed(role, Filter::FrontEnd);
    plan.resources.memory_bytes = Some(Limit { value: MAX_MEMORY_BYTES, enforce: Enforce::Rlimit });
    plan
}

pub(crate) fn take_sessions(broker: &Broker, channel: &Channel<Configuration, Session>) {
    static OPEN: AtomicUsize = AtomicUsize::new(0);
    loop {
        let mut fds = match channel.receive_with() {
            Ok((Session::Open, fds)) => fds,
            Ok((Session::Refused(refused), _)) => {
                refused.log();
                continue;
            }
            _ => return,
        };
        let (Some(socket), broker) = (fds.pop(), broker.clone()) else { return };
        let serve = move || {
            broker.serve(Channel::new(socket).with_patience(PATIENCE));
            OPEN.fetch_sub(1, Ordering::Relaxed);
        };
        if OPEN.fetch_add(1, Ordering::Relaxed) >= MAX_SESSIONS
            || std::thread::Builder::new().spawn(serve).is_err()
        {
            OPEN.fetch_sub(1, Ordering::Relaxed);
        }
    }
}
