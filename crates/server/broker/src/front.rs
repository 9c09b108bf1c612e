//! The front end's process, as the broker sees it.

use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use cofferdam_api::protocol::{Configuration, Session};
use cofferdam_api::{lock, tell};
use cofferdam_frontend::listen::{LAST_WAIT, PATIENCE};
use cofferdam_jail::{Enforce, Filter, Jail, JailPlan, Launcher, Limit};
use cofferdam_policy::printable;
use cofferdam_wire::{Channel, Failure, Result, Step};
use tokio::sync::oneshot;

use crate::dispatch::Broker;

/// Each has a thread. An honest front end has far fewer at once.
const MAX_SESSIONS: usize = 8192;
/// Enough for every connection to hold a body and its buffers at once.
const MAX_MEMORY_BYTES: u64 = 8 << 30;
const RESTART_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct Front {
    jail: Jail,
    channel: OwnedFd,
    /// It closes once the front end has ended, or has broken the protocol.
    gone: oneshot::Receiver<()>,
}

impl Front {
    /// Returns once it accepts connections.
    pub fn start(broker: &Broker, socket: &TcpListener) -> Result<Self> {
        let (step, door) = ("start the front end", &broker.server.settings.door);
        let gateways = broker.server.settings.fleet.as_ref().map(|fleet| fleet.gateways.as_path());
        let configuration = Configuration {
            tls: door.tls.as_ref().map(|tls| tls.read(gateways)).transpose()?,
            domain: door.domain.clone(),
            idle_time: door.idle_time,
            threads: std::thread::available_parallelism().map_or(1, usize::from).min(64),
        };
        let plan = plan(cofferdam_frontend::ROLE);
        let (channel, theirs) = Channel::<Configuration, Session>::pair().step(step)?;
        let jail = Launcher::new(&plan.resources)?.launch(plan, &[{ theirs }.as_fd(), socket.as_fd()])?;
        channel.send(&configuration).step(step)?;
        match channel.receive().step(step)? {
            Session::Ready => {}
            Session::Failed(cause) => return Err(Failure::new(step, printable(cause.as_bytes(), 500))),
            Session::Open => return Err(Failure::new(step, "it spoke out of turn")),
        }
        let (copy, (alive, gone), broker) =
            (channel.as_fd().try_clone_to_owned().step(step)?, oneshot::channel(), broker.clone());
        std::thread::Builder::new()
            .spawn(move || (take_sessions(&broker, &channel), drop(alive)))
            .step(step)?;
        Ok(Self { jail, channel: copy, gone })
    }

    /// Replaces it whenever it ends, until `stop`. The requests that are under way then have a while to finish.
    pub async fn keep_up(
        mut self,
        broker: &Broker,
        socket: TcpListener,
        stop: impl Future<Output = ()>,
    ) -> Result<()> {
        let mut stop = std::pin::pin!(stop);
        loop {
            tokio::select! {
                () = &mut stop => break,
                _ = &mut self.gone => {}
            }
            let ending = self.jail.end().map_or("ended".into(), |ending| ending.to_string());
            tell(format_args!("the front end {ending}, and is started again"));
            tokio::time::sleep(RESTART_DELAY).await;
            self = Self::start(broker, &socket)?;
        }
        lock(&broker.server.ledger).is_closing = true;
        drop(socket);
        let _ = rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Write);
        let _ = tokio::time::timeout(LAST_WAIT + RESTART_DELAY, self.gone).await;
        self.jail.end();
        Ok(())
    }
}

pub(crate) fn plan(role: &str) -> JailPlan {
    let mut plan = JailPlan::closed(role, Filter::FrontEnd);
    plan.resources.memory_bytes = Some(Limit { value: MAX_MEMORY_BYTES, enforce: Enforce::Rlimit });
    plan
}

pub(crate) fn take_sessions(broker: &Broker, channel: &Channel<Configuration, Session>) {
    static OPEN: AtomicUsize = AtomicUsize::new(0);
    while let Ok((Session::Open, mut fds)) = channel.receive_with() {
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
