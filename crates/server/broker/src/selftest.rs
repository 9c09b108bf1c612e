//! Puts probes in the front end's place: the same jail, and the same channel to a real broker with one sandbox.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use cofferdam_api::operation::{OnSandbox, Operation, Sizing};
use cofferdam_api::protocol::{Caller, Configuration, Request, Response, Session, Ticket, Visit};
use cofferdam_api::reply::Refusal;
use cofferdam_api::{Keys, SERVICE_PORT, hash};
use cofferdam_frontend::listen::PATIENCE;
use cofferdam_jail::{Ending, Launcher};
use cofferdam_manager::{Account, Settings, Store};
use cofferdam_wire::{Channel, Failure, Message, Result, Step};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::dispatch::Broker;
use crate::front;

pub const ROLE: &str = "frontend-probe";
const STEP: &str = "probe the front end's jail";

#[derive(Serialize, Deserialize)]
enum Probe {
    Open(PathBuf),
    Dial(SocketAddr),
    Ask(Request),
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    is_reached: bool,
    detail: String,
}

impl Message for Probe {
    const MAX_BYTES: usize = 16 << 10;
}

impl Message for Outcome {
    const MAX_BYTES: usize = 16 << 10;
}

impl Probe {
    fn run(&self, broker: &Channel<Session, Configuration>) -> Result<Outcome> {
        let tried = match self {
            Self::Open(path) => std::fs::File::open(path).map(drop).map_err(|error| error.to_string()),
            Self::Dial(address) => TcpStream::connect(address).map(drop).map_err(|error| error.to_string()),
            Self::Ask(request) => {
                let (session, theirs) = Channel::<Request, Response>::pair().step(STEP)?;
                broker.send_with(&Session::Open, &[{ theirs }.as_fd()]).step(STEP)?;
                match session.send(request).and_then(|()| session.receive()).step(STEP)? {
                    Response::Refused(Refusal(status, _)) => Err(format!("the broker answered {status}")),
                    Response::Reply(reply) if reply.status >= 400 => {
                        Err(format!("the broker answered {}", reply.status))
                    }
                    _ => Ok(()),
                }
            }
        };
        Ok(Outcome {
            is_reached: tried.is_ok(),
            detail: tried.err().unwrap_or_else(|| "it got through".into()),
        })
    }
}

/// The role's entry point. Its descriptors are the channel to the broker, and one that brings a probe.
pub fn main(fds: Vec<OwnedFd>) -> i32 {
    let Ok([broker, own]) = <[OwnedFd; 2]>::try_from(fds) else { return 1 };
    let own = Channel::<Outcome, Probe>::new(own);
    let outcome = own.receive().ok().and_then(|probe| probe.run(&Channel::new(broker)).ok());
    i32::from(outcome.is_none_or(|outcome| own.send(&outcome).is_err()))
}

fn channel_to(broker: &Broker) -> Result<OwnedFd> {
    let ((channel, theirs), broker) = (Channel::pair().step(STEP)?, broker.clone());
    std::thread::Builder::new().spawn(move || front::take_sessions(&broker, &channel)).step(STEP)?;
    Ok(theirs)
}

fn in_jail(broker: &Broker, probe: &Probe) -> Result<Outcome> {
    let (plan, (channel, theirs)) = (front::plan(ROLE), Channel::<Probe, Outcome>::pair().step(STEP)?);
    let jail =
        Launcher::new(&plan.resources)?.launch(plan, &[channel_to(broker)?.as_fd(), { theirs }.as_fd()])?;
    let channel = channel.with_patience(PATIENCE);
    match (channel.send(probe).and_then(|()| channel.receive()), jail.end()) {
        (Err(_), Some(Ending::Signalled(signal))) if signal == Signal::SYS.as_raw() => {
            Ok(Outcome { is_reached: false, detail: "killed by the filter".into() })
        }
        (outcome, _) => outcome.step(STEP),
    }
}

/// The state directory must be one that is thrown away. Returns each probe's id and outcome.
pub fn run(settings: Settings) -> Result<Vec<(&'static str, Outcome)>> {
    let (broker, store) = (Broker::open(settings)?, Store::open()?);
    let server = &broker.server;
    let keys = [hash(store.create_key("canary")?), hash(store.create_key("other")?)];
    let account = Account { key: keys[0].clone(), ..Account::of("canary") };
    let made = server
        .create(&account, serde_json::from_value(json!({})).step(STEP)?, Sizing::default())
        .map_err(|Refusal(_, cause)| Failure::new("start a sandbox to probe", cause))?;
    let outcomes = probe_all(&broker, &serde_json::from_str(&made.body).step(STEP)?, &keys);
    server.all().iter().try_for_each(|sandbox| server.discard(&sandbox.handle))?;
    outcomes
}

fn probe_all(
    broker: &Broker,
    made: &Value,
    [own, other]: &[String; 2],
) -> Result<Vec<(&'static str, Outcome)>> {
    let (id, state) = (made["sandboxID"].as_str().unwrap_or_default(), cofferdam_state::state_path()?);
    let canary = TcpListener::bind("127.0.0.1:0").step(STEP)?;
    let address = canary.local_addr().step(STEP)?;
    let describe = |key: &str| {
        let caller = Caller { key: key.into(), ..Caller::default() };
        Probe::Ask(Request::Control(caller, Operation::OnSandbox(id.into(), OnSandbox::Describe).into()))
    };
    let dial = |token: &str| {
        let ticket = Ticket::Port {
            sandbox: id.into(),
            port: SERVICE_PORT,
            access_token: made[token].as_str().map(Into::into),
            traffic_token: None,
            is_about_contexts: false,
        };
        Probe::Ask(Request::Dial(ticket, Visit::default()))
    };
    // Each has a control, which must get through from outside the jail: itself, unless another is given.
    let probes = [
        ("files.database", Probe::Open(state.join("server/server.db")), None),
        ("files.sandbox", Probe::Open(state.join("sandboxes").join(id).join("record.json")), None),
        ("network.direct", Probe::Dial(address), None),
        ("broker.no-key", describe(""), Some(describe(own))),
        ("broker.other-tenant", describe(other), Some(describe(own))),
        ("broker.no-token", dial("none"), Some(dial("envdAccessToken"))),
    ];
    let unjailed = Channel::new(channel_to(broker)?);
    let attempt = |(id, probe, control): (&'static str, Probe, Option<Probe>)| {
        let control = control.as_ref().unwrap_or(&probe).run(&unjailed)?;
        if !control.is_reached {
            return Err(Failure::new(format_args!("run the control of {id}"), control.detail));
        }
        Ok((id, in_jail(broker, &probe)?))
    };
    probes.into_iter().map(attempt).collect()
}
