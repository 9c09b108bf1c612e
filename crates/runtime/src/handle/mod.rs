//! A long-lived sandbox, or the remains of one, as any process of its owner's can reach it.

mod copy;
mod job;
mod review;

use std::ffi::{OsStr, OsString};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use cofferdam_policy::{Isolation, Network, Policy, Rule};
use cofferdam_wire::{Channel, ChannelError, Failure, Result, Step};
pub use job::{Finished, Job, Output};
use serde_json::{Value, json};

use crate::registry::{self, Folder, Record};
use crate::snapshot::{self, Depth, Listed};
use crate::state::State;
pub use crate::warden::orders::Exec;
use crate::warden::orders::{Answer, Charter, Order};
use crate::{Spec, warden};

/// For what a warden answers at once, unless it is busy with a snapshot.
const BRIEF: Duration = Duration::from_secs(2);

type Line = Channel<Order, Answer>;
type Environment = Vec<(OsString, OsString)>;

pub struct Handle {
    folder: Folder,
    record: Record,
    is_delegated: bool,
}

/// Starts a warden, and returns its first answer. It has the caller's environment unless it is given another.
fn charter(
    charter: &Charter,
    directory: Option<&OsStr>,
    environment: Option<&Environment>,
) -> Result<Answer> {
    let step = "start the sandbox's warden";
    let (channel, socket) = Channel::<Charter, Answer>::pair().step(step)?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("cofferdam").arg(warden::ARGUMENT).stdin(socket).stdout(Stdio::null()).stderr(Stdio::null());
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
        .spawn(move || crate::supervise::leave_signals().and_then(|()| process.wait()));
    match channel.send(charter).and_then(|()| channel.receive()).step(step)? {
        Answer::Failed(failure) => Err(failure),
        answer => Ok(answer),
    }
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
        Self::started(charter(&Charter::Create(text), None, None)?)
    }

    fn started(answer: Answer) -> Result<(Self, Vec<String>)> {
        let Answer::Ready(id, notices) = answer else { return Err(out_of_turn()) };
        Ok((Self::find(&id)?, notices))
    }

    /// By its name or its id.
    pub fn find(wanted: &str) -> Result<Self> {
        let folder = Folder::find(wanted)?;
        Ok(Self { record: folder.read()?, folder, is_delegated: false })
    }

    /// Oldest first, and then why any other cannot be read.
    pub fn list() -> Result<(Vec<Self>, Vec<Failure>)> {
        let (mut all, mut faults) = (Vec::new(), Vec::new());
        for folder in registry::sweep(&State::locate()?) {
            match folder.read() {
                Ok(record) => all.push(Self { folder, record, is_delegated: false }),
                Err(failure) => faults.extend(folder.has_record().then_some(failure)),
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

    fn guarded(&self, order: Order) -> Order {
        if self.is_delegated { Order::UnlessFrozen(Box::new(order)) } else { order }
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

    pub fn title(&self) -> &str {
        self.record.title()
    }

    /// Whether its snapshots hold its processes.
    pub fn keeps_memory(&self) -> bool {
        self.record.policy.isolation != Isolation::Container
    }

    fn connect(&self) -> Result<Line> {
        self.folder.at_control(UnixStream::connect).map(|socket| Channel::new(socket.into())).map_err(|_| {
            let (step, title) = (format!("reach the sandbox {}", self.title()), self.title());
            if self.folder.is_alive().unwrap_or(false) {
                return Failure::new(step, "it is starting, or belongs to a `cofferdam run`")
                    .remedy("wait for that");
            }
            let record = self.folder.read().unwrap_or_else(|_| self.record.clone());
            let cause = match record.ended.as_deref().unwrap_or("killed") {
                "stopped" | "exited" => "it has stopped".into(),
                reason => format!("it has stopped ({reason})"),
            };
            let changes = crate::reviewing::may_hold_changes(&self.folder, &record)
                .then(|| format!("`cofferdam diff {title}` shows its unapplied changes"));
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
            Failure::new(step, cause).remedy(remedies.join("; "))
        })
    }

    fn ask_on(line: &Line, order: &Order) -> Result<(Answer, Vec<std::os::fd::OwnedFd>)> {
        match line.send(order).and_then(|()| line.receive_with()) {
            Ok((Answer::Failed(failure), _)) => Err(failure),
            Ok((Answer::Over { lines, .. }, _)) if !matches!(order, Order::Stop) => Err(lines
                .iter()
                .fold(Failure::new("use the sandbox", "it ended meanwhile"), |failure, line| {
                    failure.detail(&format!("\ncofferdam: {line}"))
                })),
            Ok(answer) => Ok(answer),
            Err(ChannelError::Closed) => Err(Failure::new("hear from the sandbox's warden", "it hung up")
                .remedy(
                    "it was killed, or is of an older release, or this process is not in its user namespace",
                )),
            Err(error) => Err(Failure::new("hear from the sandbox's warden", error)),
        }
    }

    /// Returns lines for the caller.
    fn order(&self, order: &Order) -> Result<Vec<String>> {
        let (Answer::Done(lines), _) = Self::ask_on(&self.connect()?, order)? else {
            return Err(out_of_turn());
        };
        Ok(lines)
    }

    /// What `inspect --json` prints.
    pub fn inspect(&self) -> Result<Value> {
        let record = self.folder.read()?;
        let time = |time: SystemTime| humantime::format_rfc3339_seconds(time).to_string();
        let (is_alive, policy) = (self.folder.is_alive()?, crate::launch::shown_policy(&record.policy));
        let mut facts = json!({
            "id": record.id,
            "name": record.name,
            "state": if is_alive { "busy" } else { "stopped" },
            "ended": (!is_alive).then(|| record.ended.as_deref().unwrap_or("killed")),
            "isolation": policy.isolation,
            "image": policy.image,
            "workspace": record.workspace.as_deref().map(OsStr::to_string_lossy),
            "workspace_mode": policy.workspace.mode,
            "parent": record.parent,
            "created": time(record.created),
            "expires": is_alive.then(|| time(record.expires)),
            "snapshots": self.snapshots().into_iter().map(|snapshot| snapshot.name).collect::<Vec<_>>(),
            "policy": policy,
        });
        if let Ok((Answer::Text(text), _)) =
            self.connect().and_then(|line| Self::ask_on(&line.with_patience(BRIEF), &Order::Inspect))
        {
            let live: serde_json::Map<_, _> = serde_json::from_str(&text).step("read the warden's report")?;
            live.into_iter().for_each(|(key, value)| facts[key] = value);
        }
        Ok(facts)
    }

    pub fn set_paused(&self, is_paused: bool) -> Result<()> {
        self.order(&self.guarded(if is_paused { Order::Pause } else { Order::Resume })).map(drop)
    }

    pub fn grant(&self, rule: &Rule, time: Duration) -> Result<Vec<String>> {
        self.order(&Order::Grant(rule.to_string(), time))
    }

    pub fn revoke(&self, rule: &Rule) -> Result<Vec<String>> {
        self.order(&Order::Revoke(rule.to_string()))
    }

    /// Replaces the `allow` and `deny` lists with those of `network`.
    pub fn set_lists(&self, network: &Network) -> Result<()> {
        self.order(&Order::SetLists(json!([network.allow, network.deny]).to_string())).map(drop)
    }

    /// A connection to a port inside, unless nothing listens there.
    pub fn dial(&self, port: u16) -> Result<Option<std::os::fd::OwnedFd>> {
        Self::ask_on(&self.connect()?.with_patience(Duration::from_mins(2)), &Order::Dial(port))
            .map(|(_, mut fds)| fds.pop())
    }

    pub fn snapshot(&self, name: &str, depth: Depth) -> Result<()> {
        Self::ask_on(&self.connect()?, &self.guarded(Order::Snapshot(Some(name.into()), depth))).map(drop)
    }

    pub fn snapshots(&self) -> Vec<Listed> {
        snapshot::list(&self.folder)
    }

    pub fn remove_snapshot(&self, name: &str) -> Result<()> {
        snapshot::remove(&self.folder, &registry::check_name(name).step("remove the snapshot")?)
    }

    /// A stopped sandbox starts again, with the caller's environment.
    pub fn roll_back(&self, name: &str, depth: Depth) -> Result<()> {
        if self.folder.is_alive()? {
            return self.order(&self.guarded(Order::Rollback(name.into(), depth))).map(drop);
        }
        let revive = Charter::Revive { id: self.id().into(), snapshot: name.into(), depth };
        charter(&revive, Some(&self.record.directory), None).map(drop)
    }

    /// For a caller who may not start a sandbox that has stopped.
    pub fn roll_back_running(&self, name: &str) -> Result<()> {
        self.order(&self.guarded(Order::Rollback(name.into(), Depth::Whole))).map(drop)
    }

    /// Starts a fork for each name, all from one snapshot: the one that is named, or else one of this moment.
    /// Under a `policy` that differs from this one's in more than `allow` and `deny`, they get only the files.
    /// After an error there is none.
    pub fn fork(
        &self,
        snapshot: Option<&str>,
        depth: Depth,
        names: Vec<Option<String>>,
        policy: Option<&Policy>,
    ) -> Result<Vec<Self>> {
        let depth = policy.map_or(Ok(depth), |policy| self.depth_under(policy, depth))?;
        let policy = policy.map(serde_json::to_string).transpose().step("store the fork's policy")?;
        let line = (snapshot.is_none() || self.folder.is_alive()?).then(|| self.connect()).transpose()?;
        let environment =
            match line.as_ref().map(|line| Self::ask_on(line, &Order::Environment)).transpose()? {
                Some((Answer::Environment(environment), _)) => Some(environment),
                _ => None,
            };
        let snapshot = match (snapshot, &line) {
            (None, Some(line)) => match Self::ask_on(line, &self.guarded(Order::Snapshot(None, depth)))? {
                (Answer::Text(name), _) => name,
                _ => return Err(out_of_turn()),
            },
            (name, _) => name.unwrap_or_default().into(),
        };
        let mut forks = Vec::new();
        for name in names {
            let fork = Charter::Fork {
                parent: self.id().into(),
                name,
                snapshot: snapshot.clone(),
                depth,
                policy: policy.clone(),
            };
            let started =
                charter(&fork, Some(&self.record.directory), environment.as_ref()).and_then(Self::started);
            forks.push(
                started.inspect_err(|_| forks.iter().for_each(|fork: &Self| drop(fork.remove(true))))?.0,
            );
        }
        Ok(forks)
    }

    fn depth_under(&self, policy: &Policy, depth: Depth) -> Result<Depth> {
        let mut own = self.record.policy.clone();
        if own.isolation != policy.isolation {
            return Err(Failure::new("restore the snapshot", "it is of another tier")
                .remedy(format!("use --isolation {}", own.isolation)));
        }
        (own.network.allow, own.network.deny) = (policy.network.allow.clone(), policy.network.deny.clone());
        Ok(if own == *policy || depth != Depth::Whole { depth } else { Depth::FilesOnly })
    }

    /// Ends the sandbox, and keeps its snapshots and unapplied changes. Returns its status, and lines for the caller.
    pub fn stop(&self) -> Result<(u8, Vec<String>)> {
        if !self.folder.is_alive()? {
            return Ok((0, Vec::new()));
        }
        let (Answer::Over { status, lines }, _) = Self::ask_on(&self.connect()?, &Order::Stop)? else {
            return Err(out_of_turn());
        };
        Ok((status, lines))
    }

    /// Stops it, and removes all that is kept of it. With `force` it is killed, so a microVM copies nothing back.
    pub fn remove(&self, force: bool) -> Result<(u8, Vec<String>)> {
        let (status, mut lines) = if force { self.kill().map(|()| Default::default()) } else { self.stop() }
            .map_err(|failure| {
                failure.detail(&format!("\ncofferdam: `cofferdam rm --force {}` kills it", self.title()))
            })?;
        lines.retain(|line| !line.contains(crate::reviewing::AWAITING));
        lines.extend(
            self.may_hold_changes()
                .then(|| format!("{} had changes that were not applied, and they are gone", self.title())),
        );
        self.folder.remove().map(|()| (status, lines))
    }

    /// Ends it at once, and keeps what [`Self::stop`] keeps.
    pub fn kill(&self) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(30);
        while self.folder.kill_holder()? {
            if Instant::now() > deadline {
                return Err(Failure::new("kill the sandbox's warden", "it does not end"));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}
