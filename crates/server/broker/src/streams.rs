//! Connections to ports inside sandboxes. The broker reads none, but keeps a copy of each, so that it can cut one
//! whose key is revoked whatever the front end does.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cofferdam_api::protocol::{Request, Response, Visit};
use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{INTERPRETER_PORT, lock};
use cofferdam_manager::{Server, State};
use cofferdam_sys::wait::readable;
use cofferdam_wire::Channel;

use crate::access::Right;

/// Four times the front end's connections, since one that has closed stays here until the next tick.
const MAX_STREAMS: usize = 16_384;

type Session = Arc<Channel<Response, Request>>;

struct Stream {
    right: Right,
    /// Sending on it never waits.
    session: Session,
    /// `None` until the dial has succeeded.
    socket: Option<OwnedFd>,
    has_heard_of_pause: bool,
}

#[derive(Default)]
pub(crate) struct Streams(Mutex<(u64, BTreeMap<u64, Stream>)>);

impl Streams {
    /// Requests that still wait for this sandbox would get no answer.
    pub fn tell_of_pause(&self, id: &str) {
        for stream in lock(&self.0).1.values_mut().filter(|stream| stream.right.sandbox.handle.id() == id) {
            if !std::mem::replace(&mut stream.has_heard_of_pause, true) {
                let _ = stream.session.send(&Response::Paused);
            }
        }
    }

    pub fn dial(&self, server: &Server, right: Answer<Right>, visit: Visit, session: &Session) {
        let number = right.and_then(|right| Ok((self.register(server, &right, session)?, right)));
        let (number, socket) = match number {
            Ok((number, right)) => (number, Self::connect_to(server, &right, visit)),
            Err(refusal) => return drop(session.send(&Response::Refused(refusal))),
        };
        let mut streams = lock(&self.0);
        match (socket, streams.1.get_mut(&number)) {
            (Ok(socket), Some(stream)) => {
                let _ = session.send_with(&Response::Connected, &[socket.as_fd()]);
                stream.socket = Some(socket);
            }
            (socket, _) => {
                streams.1.remove(&number);
                let _ = session.send(&Response::Refused(socket.err().unwrap_or_else(Refusal::gone)));
            }
        }
    }

    /// Until a stream is registered a pause is no refusal, since the request may wake its sandbox.
    fn register(&self, server: &Server, right: &Right, session: &Session) -> Answer<u64> {
        if right.sandbox.look(|facts| facts.wakes_for_traffic()) {
            server.wake_for_traffic(&right.sandbox)?;
        }
        if lock(&self.0).1.len() >= MAX_STREAMS {
            self.sweep(server);
        }
        let (last, streams) = &mut *lock(&self.0);
        if streams.len() >= MAX_STREAMS {
            return Err(Refusal(503, "this host has too many streams open".into()));
        }
        *last += 1;
        let stream = Stream {
            right: right.clone(),
            session: Arc::clone(session),
            socket: None,
            has_heard_of_pause: false,
        };
        streams.insert(*last, stream);
        Ok(*last)
    }

    fn connect_to(server: &Server, right: &Right, visit: Visit) -> Answer<OwnedFd> {
        let Right { sandbox, port, .. } = right;
        if sandbox.look(|facts| facts.state != State::Running) {
            return Err(Refusal::paused());
        }
        right.record(server, visit)?;
        let dial = || sandbox.handle.dial(*port).map_err(|_| Refusal::gone());
        let mut socket = dial()?;
        if socket.is_none() && *port == INTERPRETER_PORT {
            let _turn = server.take_turn(sandbox).map_err(|_| Refusal::gone())?;
            if dial()?.is_none() {
                server.start_interpreter(&sandbox.handle, &sandbox.facts().build)?;
            }
            socket = dial()?;
        }
        socket.ok_or_else(|| Refusal(502, format!("the sandbox is running, but its port {port} is not open")))
    }

    /// Cuts the streams whose session has closed, or whose key has been revoked.
    pub fn sweep(&self, server: &Server) {
        let mut verdicts = BTreeMap::new();
        lock(&self.0).1.retain(|_, Stream { right, session, socket, .. }| {
            let Some(socket) = socket else { return true };
            let is_valid = right.keys.as_ref().is_none_or(|keys| {
                *verdicts
                    .entry((right.tenant.clone(), keys.clone()))
                    .or_insert_with(|| server.has_keys(&right.tenant, keys))
            });
            if !is_valid {
                let _ = session.send(&Response::Revoked);
            }
            let stays = is_valid
                && readable([Some(session.as_fd())], Some(Duration::ZERO)).is_ok_and(|[closed]| !closed);
            if !stays {
                let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
            }
            stays
        });
    }
}
