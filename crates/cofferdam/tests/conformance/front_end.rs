//! The server's front end: its jail, and what the broker does for one that has been taken over.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Stdio};

use cofferdam_api::operation::{OnSandbox, Operation};
use cofferdam_api::protocol::{Caller, Configuration, Request, Response, Session, Ticket};
use cofferdam_api::{SERVICE_PORT, hash};
use cofferdam_wire::Channel;
use rustix::net::{AddressFamily, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open};
use serde_json::Value;

use crate::support::{Case, Ran, children, eventually, kill, status_field, unused_address};

crate::cases![
    a_warden_refuses_a_starter_of_another_release[Container, RootCaller],
    the_front_end_is_jailed_and_is_replaced[Container, RootCaller],
    the_broker_checks_every_credential_itself[Container, RootCaller],
    requests_with_no_credential_are_limited[Container, RootCaller],
    only_the_server_starts_its_sandboxes[Container, RootCaller],
    the_selftest_takes_its_place[Container],
];

struct Server<'a> {
    case: &'a Case,
    broker: Child,
    address: String,
    key: String,
}

impl<'a> Server<'a> {
    fn start(case: &'a Case) -> Self {
        let address = format!("{}:3000", unused_address());
        let mut command = case.command(&[], &case.binary);
        command.args(["serve", "--allow-unpatched-host", "--listen", &address]).args(case.tier.flags());
        let mut broker = command.stderr(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(broker.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        assert!(line.contains("listening"), "{line}");
        Self { case, broker, address, key: case.order("key create acme").succeeds().out.trim().into() }
    }

    fn curl(&self, key: &str, path: &str, flags: &str) -> Ran {
        self.case.host(&format!("curl -sS -H X-API-Key:{key} '{}{path}' {flags}", self.address)).succeeds()
    }

    fn create(&self) -> Value {
        serde_json::from_str(&self.curl(&self.key, "/sandboxes", "-d {}").out).unwrap()
    }

    /// It is the child of a keeper, which is the broker's.
    fn front_end(&self) -> u32 {
        let is_server = |pid: &u32| {
            fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|path| path.ends_with("cofferdam-server"))
        };
        eventually("a front end", || {
            children(self.broker.id()).into_iter().flat_map(children).find(is_server)
        })
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        let _ = (self.broker.kill(), self.broker.wait());
    }
}

fn open_files(pid: u32) -> Vec<String> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flat_map(|fd| fs::read_link(fd?.path()));
    links
        .map(|link| link.display().to_string())
        .filter(|link| link.starts_with('/') && link != "/dev/null")
        .collect()
}

fn the_front_end_is_jailed_and_is_replaced(case: &Case) {
    let server = Server::start(case);
    let (id, front, broker) =
        (server.create()["sandboxID"].to_string(), server.front_end(), server.broker.id());
    for (field, value) in [("Seccomp", "2"), ("NoNewPrivs", "1"), ("CapEff", "0000000000000000")] {
        assert_eq!(status_field(front, field).unwrap(), value);
    }
    assert!(status_field(front, "Uid").unwrap().split('\t').all(|uid| uid != "0"));
    for kind in ["mnt", "net", "pid", "user", "ipc"] {
        let namespace = |pid| fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
        assert_ne!(namespace(front), namespace(broker));
    }
    let descriptors = |pid| case.host(&format!("prlimit -p {pid} -n --noheadings -o SOFT")).succeeds().out;
    assert_eq!(descriptors(front), descriptors(broker));
    let files = |pid| case.host(&format!("find /proc/{pid}/root/{} -type f", case.state().display())).out;
    assert!(files(broker).contains("server.db") && open_files(broker).concat().contains("server.db"));
    assert_eq!((files(front), open_files(front)), Default::default());

    kill(front, Signal::KILL);
    eventually("it to end", || status_field(front, "Pid").is_none().then_some(()));
    assert!(server.curl(&server.key, "/sandboxes", "").out.contains(&id));
}

/// A copy of the front end's own channel to the broker. It is the first of its local sockets.
fn channel_of(front: u32) -> Channel<Session, Configuration> {
    let process = pidfd_open(Pid::from_raw(front.cast_signed()).unwrap(), PidfdFlags::empty()).unwrap();
    let is_local = |fd: &OwnedFd| sockopt::socket_domain(fd) == Ok(AddressFamily::UNIX);
    Channel::new(
        (3..32).flat_map(|fd| pidfd_getfd(&process, fd, PidfdGetfdFlags::empty())).find(is_local).unwrap(),
    )
}

fn the_broker_checks_every_credential_itself(case: &Case) {
    let server = Server::start(case);
    let (made, other) = (server.create(), case.order("key create other").succeeds().out);
    let (id, channel) = (made["sandboxID"].as_str().unwrap(), channel_of(server.front_end()));
    // The status of the answer, and how many connections came with it.
    let ask = |request: Request| {
        let (session, theirs) = Channel::<Request, Response>::pair().unwrap();
        channel.send_with(&Session::Open, &[theirs.as_fd()]).unwrap();
        session.send(&request).unwrap();
        match session.receive_with().unwrap() {
            (Response::Refused(refusal), fds) => (refusal.0, fds.len()),
            (Response::Reply(reply), fds) => (reply.status, fds.len()),
            (_, fds) => (200, fds.len()),
        }
    };
    let dial = |token: Option<&str>| {
        let ticket = Ticket::Port {
            sandbox: id.into(),
            port: SERVICE_PORT,
            access_token: token.map(Into::into),
            traffic_token: None,
            is_about_contexts: false,
        };
        ask(Request::Dial(ticket, Default::default()))
    };
    let end = |key: &str| {
        let caller = Caller { key: hash(key), ..Caller::default() };
        ask(Request::Control(caller, Operation::OnSandbox(id.into(), OnSandbox::Kill).into())).0
    };
    for token in [None, Some(""), Some("0123"), made["trafficAccessToken"].as_str()] {
        assert_eq!(dial(token), (502, 0));
    }
    assert_eq!([end(""), end("acme"), end(other.trim())], [401, 401, 404]);
    assert_eq!(dial(made["envdAccessToken"].as_str()), (200, 1));
    // It said nothing of what it would do there.
    assert!(case.order(&format!("log show {id}")).succeeds().out.contains("api.port"));
    assert_eq!(end(&server.key), 204);
}

fn requests_with_no_credential_are_limited(case: &Case) {
    let server = Server::start(case);
    let statuses = |key, path| server.curl(key, path, "-o /dev/null -w '%{http_code} '").out;
    assert_eq!(statuses("wrong", "/sandboxes?[1-150]"), "401 ".repeat(150));
    assert_eq!(
        statuses("none", "/files?path=a&username=user&signature=v1_[1-151]"),
        "401 ".repeat(150) + "429 "
    );
    assert_eq!(statuses("wrong", "/sandboxes"), "429 ");
    assert_eq!(statuses(&server.key, "/sandboxes"), "200 ");
}

fn only_the_server_starts_its_sandboxes(case: &Case) {
    let server = Server::start(case);
    server.create();
    case.host("id=$($CD ls -q); $CD snapshot create $id kept; $CD stop $id; $CD start $id")
        .exits(125)
        .says("a server's");
    case.host("$CD completions bash | grep -q -e --tls-cert; $CD help key create").succeeds();
}

fn the_selftest_takes_its_place(case: &Case) {
    let ran = case.host("mkdir tmp; TMPDIR=$PWD/tmp $CD selftest --front-end");
    if case.uid != 0 {
        ran.exits(125).says("run it as root");
        return;
    }
    let out = ran.succeeds().out;
    for part in ["6 held, 0 weakened, 0 breached", "killed by the filter", "answered 401", "answered 404"] {
        assert!(out.contains(part), "{out}");
    }
    case.host("rmdir tmp").succeeds();
}

fn a_warden_refuses_a_starter_of_another_release(case: &Case) {
    use std::io::Read;

    use crate::support::Finish;
    let answer = |version: &str| {
        let (mut ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        ours.shutdown(std::net::Shutdown::Write).unwrap();
        case.command(&[], &case.binary)
            .args(["__warden", version])
            .stdin(std::os::fd::OwnedFd::from(theirs))
            .finish();
        let mut bytes = Vec::new();
        ours.read_to_end(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    };
    assert!(answer("1").contains("from one release"));
    assert_eq!(answer("3"), "");
}
