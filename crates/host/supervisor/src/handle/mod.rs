//! A long-lived sandbox, or the remains of one, as any process of its owner's can reach it.

mod copy;
mod end;
mod job;
mod review;
mod served;
mod snapshots;

use std::ffi::{OsStr, OsString};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use cofferdam_blueprint::Spec;
use cofferdam_policy::{Isolation, Network, Rule};
use cofferdam_state::registry::{Folder, Record};
use cofferdam_state::{State, registry};
use cofferdam_wire::{Channel, ChannelError, ErrorKind, Failure, Result, Step};
pub use job::{Finished, Output};
use serde_json::{Value, json};
pub use snapshots::can_share_memory;

pub use crate::protocol::{Answer, Exec};
use crate::protocol::{ControlRequest, ControlResponse, StartRequest};

/// How long to wait for an answer that a warden gives at once.
const BRIEF: Duration = Duration::from_secs(2);

type ControlChannel = Channel<ControlRequest, ControlResponse>;
type Environment = Vec<(OsString, OsString)>;

pub struct Handle {
    folder: Folder,
    record: Record,
    is_delegated: bool,
}

/// Starts a warden, and returns its first answer. It has the caller's environment unless it is given another.
fn start_warden(
    request: &StartRequest,
    directory: Option<&OsStr>,
    environment: Option<&Environment>,
) -> Result<ControlResponse> {
    let step = "start the sandbox's warden";
    let (channel, socket) = Channel::<StartRequest, ControlResponse>::pair().step(step)?;
    let mut command = Command::new(cofferdam_blueprint::Program::role_executable());
    command
        .arg0("cofferdam")
        .args([crate::protocol::WARDEN_ARGUMENT, &crate::protocol::VERSION.to_string()])
        .stdin(socket)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    if let Some(environment) = environment {
        command.env_clear().envs(environment.iter().cloned());
    }
    command.env("COFFERDAM_HOME", State::locate()?.path);
    if let Some(directory) = directory {
        command.current_dir(if Path::new(directory).is_dir() { directory } else { "/".as_ref() });
    }
    let mut process = { command }.spawn().step(step)?;
    // A caller that lives on must not gather zombies.
    let _ = std::thread::Builder::new()
        .stack_size(64 << 10)
        .spawn(move || cofferdam_sys::signal::block_all().and_then(|()| process.wait()));
    // A warden that refuses this version has answered without reading.
    let sent = channel.send(request);
    match channel.receive().or_else(|error| sent.and(Err(error))).step(step)? {
        ControlResponse::Failed(failure) => Err(failure),
        ControlResponse::Refused(kind, failure) => Err(failure.of_kind(kind)),
        answer => Ok(answer),
    }
}

/// A warden that lives has the record in its memory, and writes it again if it has been damaged.
fn read_or_mend(folder: &Folder) -> Result<Record> {
    folder.read().or_else(|failure| {
        let line = ControlChannel::new(folder.at_control(UnixStream::connect).map_err(|_| failure)?.into())
            .with_patience(BRIEF);
        let _ = line.send(&ControlRequest::MendRecord).and_then(|()| line.receive());
        folder.read()
    })
}

fn out_of_turn() -> Failure {
    Failure::new("hear from the sandbox's warden", "it answered out of turn")
}

impl Handle {
    /// Returns notices for the caller too. The spec has no command.
    pub fn create(spec: &Spec) -> Result<(Self, Vec<String>)> {
        let text = serde_json::to_string(spec)
            .ok()
            .filter(|text| serde_json::from_str::<Spec>(text).is_ok_and(|read| read.policy == spec.policy));
        let text = text.ok_or("a path or a value in it is not UTF-8").step("store the sandbox's policy")?;
        Self::started(start_warden(&StartRequest::Create(text), None, None)?)
    }

    /// Starts a stopped sandbox again, with the changes that await review and the caller's environment.
    pub fn start(&self) -> Result<(Self, Vec<String>)> {
        let _turn = self.folder.take_turn(registry::Use::Alone)?;
        if self.record.is_served {
            return Err(Failure::new("start the sandbox again", "it is a server's, which has ended it")
                .remedy("its tenant can create another"));
        }
        self.keep_reviewed()?;
        let request = StartRequest::Restart(self.id().into());
        let (sandbox, mut notices) =
            Self::started(start_warden(&request, Some(&self.record.directory), None)?)?;
        if self.workspace().is_none() || !self.tier().copies_shares {
            notices.push(
                "its home and /tmp start empty; to keep those, use `pause` or a snapshot in place of `stop`"
                    .into(),
            );
        }
        Ok((sandbox, notices))
    }

    fn started(answer: ControlResponse) -> Result<(Self, Vec<String>)> {
        let ControlResponse::Ready(id, notices) = answer else { return Err(out_of_turn()) };
        Ok((Self::find(&id)?, notices))
    }

    /// By its name or its id.
    pub fn find(wanted: &str) -> Result<Self> {
        let folder = Folder::find(wanted)?;
        Ok(Self { record: read_or_mend(&folder)?, folder, is_delegated: false })
    }

    /// Oldest first, and then why any other cannot be read.
    pub fn list() -> Result<(Vec<Self>, Vec<Failure>)> {
        let (mut all, mut faults) = (Vec::new(), Vec::new());
        for folder in registry::sweep(&State::locate()?) {
            match read_or_mend(&folder) {
                Ok(record) => all.push(Self { folder, record, is_delegated: false }),
                Err(failure) => faults.extend(folder.path.exists().then_some(failure)),
            }
        }
        all.sort_by_key(|handle| handle.record.created);
        Ok((all, faults))
    }

    /// For someone who acts for the workload. It cannot resume, save or roll back a sandbox that an alert has frozen.
    #[must_use]
    pub fn delegated(self) -> Self {
        Self { is_delegated: true, ..self }
    }

    fn guarded(&self, order: ControlRequest) -> ControlRequest {
        if self.is_delegated { ControlRequest::UnlessFrozen(Box::new(order)) } else { order }
    }

    pub fn id(&self) -> &str {
        &self.record.id
    }

    pub fn name(&self) -> Option<&str> {
        self.record.name.as_deref()
    }

    pub fn isolation(&self) -> Isolation {
        self.record.policy.isolation
    }

    pub fn tenant(&self) -> Option<&str> {
        self.record.tenant.as_deref()
    }

    /// As of when it was found.
    pub fn expires(&self) -> SystemTime {
        self.record.expires
    }

    pub fn is_alive(&self) -> Result<bool> {
        self.folder.is_alive()
    }

    /// Why it has ended, as in its log. One that is ending is given a moment to finish.
    pub fn await_end_reason(&self) -> Option<String> {
        self.explain_absence(BRIEF)?;
        self.folder.read().ok()?.ended
    }

    pub fn title(&self) -> &str {
        self.record.title()
    }

    pub fn tier(&self) -> &'static cofferdam_blueprint::Capabilities {
        cofferdam_tiers::capabilities(self.isolation())
    }

    fn connect(&self) -> Result<ControlChannel> {
        let socket = self.folder.at_control(UnixStream::connect).map_err(|_| {
            self.explain_absence(Duration::ZERO).unwrap_or_else(|| {
                Failure::new(format_args!("reach the sandbox {}", self.title()), "it is starting")
                    .remedy("wait for that")
            })
        })?;
        Ok(Channel::new(socket.into()))
    }

    /// Why the sandbox is no more, unless it still lives after this `patience`.
    fn explain_absence(&self, patience: Duration) -> Option<Failure> {
        let (deadline, title) = (Instant::now() + patience, self.title());
        while self.folder.is_alive().unwrap_or(false) {
            if Instant::now() >= deadline {
                return None;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        let step = format!("reach the sandbox {title}");
        if !self.folder.path.exists() {
            return Some(
                Failure::new(step, "it has been removed")
                    .of_kind(ErrorKind::Stopped)
                    .remedy(format!("see `cofferdam log show {title}`")),
            );
        }
        let record = self.folder.read().unwrap_or_else(|_| self.record.clone());
        let cause = match record.ended.as_deref().unwrap_or("killed") {
            "stopped" | "exited" => "it has stopped".into(),
            reason => format!("it has stopped ({reason})"),
        };
        let changes = cofferdam_state::registry::may_hold_changes(&self.folder, &record)
            .then(|| format!("`cofferdam diff {title}` shows its unapplied changes, and `cofferdam start {title}` goes on with them"));
        let snapshots = self.snapshots().pop().map(|last| {
            format!(
                "`cofferdam rollback {title} {}` starts it from a snapshot, and drops what came after",
                last.name
            )
        });
        let remedies: Vec<_> = changes
            .into_iter()
            .chain(snapshots)
            .chain([format!("`cofferdam log show {title}` tells what happened")])
            .collect();
        Some(Failure::new(step, cause).of_kind(ErrorKind::Stopped).remedy(remedies.join("; ")))
    }

    /// A sandbox that was found with an older release's warden may have been started again since.
    fn understands(&self, order: &ControlRequest) -> bool {
        order.since() <= self.record.protocol
            || self.folder.read().is_ok_and(|now| order.since() <= now.protocol)
    }

    fn ask_on(
        &self,
        line: &ControlChannel,
        order: &ControlRequest,
    ) -> Result<(ControlResponse, Vec<std::os::fd::OwnedFd>)> {
        if !self.understands(order) {
            let title = self.title();
            return Err(Failure::new(
                format_args!("ask that of {title}"),
                "its warden is of an older release",
            )
            .remedy(format!(
                "run `cofferdam stop {title}` and `cofferdam start {title}`, which keep its unapplied changes"
            )));
        }
        match line.send(order).and_then(|()| line.receive_with()) {
            Ok((ControlResponse::Failed(failure), _)) => Err(failure),
            Ok((ControlResponse::Refused(kind, failure), _)) => Err(failure.of_kind(kind)),
            Ok((ControlResponse::Over { lines, .. }, _))
                if !matches!(
                    order,
                    ControlRequest::Stop
                        | ControlRequest::TimeOut
                        | ControlRequest::Suspend(_)
                        | ControlRequest::Exec(..)
                        | ControlRequest::ExecWithPipes(..)
                ) =>
            {
                Err(lines.iter().fold(
                    Failure::new("use the sandbox", "it ended meanwhile").of_kind(ErrorKind::Stopped),
                    |failure, line| failure.detail(&format!("\ncofferdam: {line}")),
                ))
            }
            Ok(answer) => Ok(answer),
            Err(ChannelError::Closed) => Err(self.explain_absence(BRIEF).unwrap_or_else(|| {
                Failure::new("hear from the sandbox's warden", "it hung up")
                    .remedy("run this command as its owner, and in its user namespace")
            })),
            Err(error) => Err(Failure::new("hear from the sandbox's warden", error)),
        }
    }

    /// Returns lines for the caller.
    fn order(&self, order: &ControlRequest) -> Result<Vec<String>> {
        let (ControlResponse::Done(lines), _) = self.ask_on(&self.connect()?, order)? else {
            return Err(out_of_turn());
        };
        Ok(lines)
    }

    /// What `inspect --json` prints.
    pub fn inspect(&self) -> Result<Value> {
        self.describe(&ControlRequest::Inspect)
    }

    /// What `ls` shows, which costs the sandbox no measuring. All but the state and the timeout is as of when it was found.
    pub fn glance(&self) -> Result<Value> {
        self.add_live(self.outline(&self.record)?, &ControlRequest::Glance)
    }

    /// As [`Self::inspect`], with `questions` and `recent` events. For a few seconds the sandbox then takes it that someone can answer.
    pub fn watch(&self) -> Result<Value> {
        self.describe(&ControlRequest::Watch)
    }

    pub fn answer(&self, question: u64, answer: Answer) -> Result<()> {
        self.order(&ControlRequest::Answer(question, answer)).map(drop)
    }

    fn describe(&self, request: &ControlRequest) -> Result<Value> {
        let record = read_or_mend(&self.folder)?;
        let mut facts = self.outline(&record)?;
        facts["policy"] = json!(crate::launch::shown_policy(&record.policy));
        self.add_live(facts, request)
    }

    fn outline(&self, record: &Record) -> Result<Value> {
        let time = |time: SystemTime| humantime::format_rfc3339_seconds(time).to_string();
        let (is_alive, policy) = (self.folder.is_alive()?, &record.policy);
        Ok(json!({
            "id": record.id,
            "name": record.name,
            "tenant": record.tenant,
            "state": if is_alive { "busy" } else { "stopped" },
            "ended": (!is_alive).then(|| record.ended.as_deref().unwrap_or("killed")),
            "isolation": policy.isolation,
            "image": policy.image,
            "workspace": record.workspace.as_deref().map(OsStr::to_string_lossy),
            "workspace_mode": policy.workspace.mode,
            "parent": record.parent,
            "created": time(record.created),
            "expires": is_alive.then(|| time(record.times_out_at())),
            "snapshots": self.snapshots().into_iter().map(|snapshot| snapshot.name).collect::<Vec<_>>(),
        }))
    }

    /// Adds what the warden says, if it answers. One that is too old for the request is asked to `Inspect`.
    fn add_live(&self, mut facts: Value, request: &ControlRequest) -> Result<Value> {
        let request = if self.understands(request) { request } else { &ControlRequest::Inspect };
        if let Ok((ControlResponse::Text(text), _)) =
            self.connect().and_then(|line| self.ask_on(&line.with_patience(BRIEF), request))
        {
            let live: serde_json::Map<_, _> = serde_json::from_str(&text).step("read the warden's report")?;
            live.into_iter().for_each(|(key, value)| facts[key] = value);
        }
        Ok(facts)
    }

    pub fn set_paused(&self, is_paused: bool) -> Result<()> {
        self.order(&self.guarded(if is_paused { ControlRequest::Pause } else { ControlRequest::Resume }))
            .map(drop)
    }

    pub fn grant(&self, rule: &Rule, time: Duration) -> Result<Vec<String>> {
        self.order(&ControlRequest::Grant(rule.to_string(), time))
    }

    pub fn revoke(&self, rule: &Rule) -> Result<Vec<String>> {
        self.order(&ControlRequest::Revoke(rule.to_string()))
    }

    /// Replaces the `allow` and `deny` lists with those of `network`.
    pub fn set_lists(&self, network: &Network) -> Result<()> {
        self.order(&ControlRequest::SetLists(json!([network.allow, network.deny]).to_string())).map(drop)
    }

    /// A connection to a port inside, unless nothing listens there.
    pub fn dial(&self, port: u16) -> Result<Option<std::os::fd::OwnedFd>> {
        self.ask_on(&self.connect()?.with_patience(Duration::from_mins(2)), &ControlRequest::Dial(port))
            .map(|(_, mut fds)| fds.pop())
    }

    /// Puts off the timeout, and returns when it now falls.
    pub fn extend(&self, by: Duration) -> Result<SystemTime> {
        if self.record.is_served {
            return Err(Failure::new(
                "put off the timeout",
                "the server's policy sets the longest that this sandbox lives",
            )
            .remedy("its tenant can move its end within that, with `set_timeout`"));
        }
        let (ControlResponse::Expires(expires), _) =
            self.ask_on(&self.connect()?, &ControlRequest::Extend(by))?
        else {
            return Err(out_of_turn());
        };
        Ok(expires)
    }
}
