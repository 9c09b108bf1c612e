//! Runs a build's steps, in a sandbox like any other of its tenant's.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use cofferdam_api::operation::{Instruction, Recipe};
use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{BASE, NetworkRequest};
use cofferdam_blueprint::served;
use cofferdam_envd::login::shell;
use cofferdam_policy::printable;
use cofferdam_state::Depth;
use cofferdam_state::registry::{End, EndAction};
use cofferdam_supervisor::{Handle, Output};

use super::cache::step_ids;
use super::{Job, MAX_TIME};
use crate::create::{check_text, check_variable};
use crate::lifecycle::record_call;
use crate::quota::Account;
use crate::records::{Build, Snapshot};
use crate::service::{greet, last_words};
use crate::state::{PATIENCE, Server};
use crate::templates::template_in;

const COPY: &str = include_str!("copy.sh");
const ADD_USER: &str = r#"id "$0" >/dev/null 2>&1 || useradd -m "$0" || adduser -D "$0""#;
/// After its steps, for a build's start command and its snapshot.
const SAVING_TIME: Duration = Duration::from_mins(15);
const MAX_STEPS: usize = 200;
const MAX_OUTPUT_BYTES: usize = 4 << 20;
/// Of each of a step's streams.
const LOGGED_LINES: usize = 50;

fn archive<'a>(step: &Instruction, job: &'a Job) -> Option<&'a Path> {
    job.uploads.get(step.files_hash.as_ref()?)?.path()
}

pub(super) fn check(recipe: &Recipe, job: &Job) -> Answer<()> {
    let is_whole = |step: &Instruction| match (&*step.kind, step.args.len()) {
        ("COPY", 2..=4) => archive(step, job).is_some(),
        ("ENV", count) => count % 2 == 0,
        (kind, count) => matches!((kind, count), ("RUN", 1..=2) | ("WORKDIR" | "USER", 1)),
    };
    match recipe.steps.iter().position(|step| !is_whole(step)) {
        Some(index) => Err(Refusal::bad(format!(
            "step {} is of an unknown type, or lacks its arguments or its files",
            index + 1
        ))),
        None if recipe.steps.len() > MAX_STEPS => {
            Err(Refusal::bad(format!("a build may have {MAX_STEPS} steps")))
        }
        None => Ok(()),
    }
}

struct Builder<'a> {
    server: &'a Server,
    job: &'a Job,
    handle: &'a Handle,
    build: Build,
    deadline: Instant,
    /// The sandbox that holds the last step which was cached.
    parent: Option<String>,
}

impl Server {
    pub(super) fn run_build(&self, account: &Account, job: &Job, recipe: &Recipe) -> Answer<()> {
        let source = recipe.from_template.as_deref().or(recipe.from_image.as_deref()).unwrap_or(BASE);
        let (snapshot, mut build) = self.source(&job.tenant, source, job.sizing)?;
        let policy = self.policy_for(&mut build, &NetworkRequest::default())?;
        let _promise = self.promise(account, build.usage())?;
        let ids = step_ids(recipe, &build, snapshot.as_ref(), &policy)?;
        let is_forced = |step: &Instruction| recipe.force == Some(true) || step.force == Some(true);
        let cached = self.find_step(&ids[..recipe.steps.iter().position(is_forced).unwrap_or(ids.len())])?;
        // A step may leave the cache at any moment, and is then run again.
        let resumed = cached.and_then(|(index, step)| {
            Some((
                self.launch(&job.tenant, Some((&step.sandbox, &step.id)), policy.clone()).ok()?,
                step.build,
                index + 1,
                Some(step.sandbox),
            ))
        });
        let (handle, build, done, parent) = match resumed {
            Some(resumed) => resumed,
            None => {
                (self.launch(&job.tenant, snapshot.as_ref().map(Snapshot::place), policy)?, build, 0, None)
            }
        };
        let (handle, deadline) = (handle.delegated(), Instant::now() + MAX_TIME);
        record_call(&handle, account, "build");
        let builder = Builder { server: self, job, handle: &handle, build, deadline, parent };
        let end = End { at: SystemTime::now() + MAX_TIME + SAVING_TIME, action: EndAction::TimeOut };
        let built = self
            .record_sandbox(&job.id, &handle)
            .and_then(|()| Ok(handle.set_end(end, PATIENCE)?))
            .and_then(|()| builder.run(account, recipe, &ids, done));
        built.and(self.clear_build(&job.id, &handle).map_err(Refusal::from))
    }
}

impl Builder<'_> {
    /// The first `done` steps have come from the cache. `ids` has each step's id there.
    fn run(mut self, account: &Account, recipe: &Recipe, ids: &[String], done: usize) -> Answer<()> {
        let Self { server, job, handle, .. } = self;
        server.start_service(handle, &self.build)?;
        for (index, step) in recipe.steps.iter().enumerate() {
            // A variable's value may be a secret.
            let title = printable(
                format!("step {}, {} {}", index + 1, step.kind, step.args.first().map_or("", String::as_str))
                    .as_bytes(),
                200,
            );
            if index < done {
                server.log_build(&job.id, format!("{title} (cached)"));
                continue;
            }
            server.log_build(&job.id, title.clone());
            self.take(step).map_err(|Refusal(code, cause)| Refusal(code, format!("{title}: {cause}")))?;
            if ["RUN", "COPY"].contains(&&*step.kind)
                && let Err(failure) = server.keep_step(
                    handle,
                    &ids[index],
                    template_in(&job.names),
                    &self.build,
                    self.parent.replace(handle.id().into()),
                )
            {
                cofferdam_api::log::error(failure);
                server.log_build(&job.id, "that step could not be cached".into());
            }
        }
        let has_commands = recipe.start_cmd.is_some() || recipe.ready_cmd.is_some();
        if has_commands {
            server.log_build(
                &job.id,
                "running the start command, and waiting up to a minute for the ready command".into(),
            );
            (self.build.start_command, self.build.ready_command) =
                (recipe.start_cmd.clone(), recipe.ready_cmd.clone());
            self.build.listeners = None;
        }
        greet(handle, &self.build)?;
        let start = || {
            let before = server.count_listeners(handle, &self.build);
            server.start_own_command(handle, &self.build)?;
            Answer::Ok(
                server
                    .count_listeners(handle, &self.build)
                    .zip(before)
                    .map(|(after, before)| after.saturating_sub(before)),
            )
        };
        // Without memory, each sandbox runs the start command itself, and must not find what an earlier run left.
        let has_memory = handle.tier().has_own_kernel;
        let early = (has_commands && has_memory).then(start).transpose()?;
        handle.snapshot(&job.id, Depth::Whole)?;
        let late = (has_commands && !has_memory).then(start).transpose()?;
        if let Some(listeners) = early.or(late) {
            self.build.listeners = listeners;
        }
        server.keep_template(account, handle, &job.id, &job.names, self.build)
    }

    fn output(&self, user: Option<&str>, words: &[&str]) -> Answer<Output> {
        let time = self.deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
        Ok(self.handle.output(
            self.server.act(&self.build, user, words, Some(time)),
            &[],
            MAX_OUTPUT_BYTES,
        )?)
    }

    /// Logs the end of what it prints.
    fn command(&self, user: Option<&str>, words: &[&str]) -> Answer<()> {
        let Output { finished, stdout, stderr, .. } = self.output(user, words)?;
        for stream in [&stdout, &stderr] {
            let last: Vec<_> = stream
                .rsplit(|byte| *byte == b'\n')
                .filter(|line| !line.is_empty())
                .take(LOGGED_LINES)
                .collect();
            last.iter().rev().for_each(|line| self.server.log_build(&self.job.id, printable(line, 300)));
        }
        finished.lines.iter().for_each(|line| self.server.log_build(&self.job.id, line.clone()));
        let causes = || {
            [last_words(&stderr)]
                .into_iter()
                .chain(finished.lines.iter().take(5).cloned())
                .collect::<Vec<_>>()
                .join("; ")
        };
        (finished.status == 0)
            .then_some(())
            .ok_or_else(|| Refusal::bad(format!("it exited with {}: {}", finished.status, causes())))
    }

    /// What it prints, if it succeeds.
    fn ask(&self, words: &[&str]) -> Answer<Option<String>> {
        let Output { finished, stdout, .. } = self.output(None, words)?;
        Ok(String::from_utf8(stdout)
            .ok()
            .filter(|_| finished.status == 0)
            .and_then(|text| Some(text.strip_suffix('\n')?.into())))
    }

    /// Fills in `$NAME` and `${NAME}`, where that is set.
    fn expand(&self, value: &str) -> Answer<String> {
        let mut parts = value.split('$');
        let mut text = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let braced = part.strip_prefix('{').and_then(|part| part.split_once('}'));
            let (name, rest) = braced.unwrap_or_else(|| {
                part.split_at(
                    part.find(|next: char| !next.is_ascii_alphanumeric() && next != '_')
                        .unwrap_or(part.len()),
                )
            });
            let known = self
                .ask(&["sh", "-c", r#"env | sed -n "s/^$0=//p""#, name])
                .ok()
                .flatten()
                .filter(|_| name.chars().all(|next| next.is_ascii_alphanumeric() || next == '_'));
            text += &known.map_or_else(|| format!("${part}"), |known| known + rest);
            if text.len() > 64 << 10 || Instant::now() > self.deadline {
                return Err(Refusal::bad("the value is too long"));
            }
        }
        Ok(text)
    }

    fn take(&mut self, step: &Instruction) -> Answer<()> {
        let argument = |index: usize| step.args.get(index).map_or("", String::as_str);
        // The SDKs start each Dockerfile with `USER root`. Where there is no root, the one user owns the image's files.
        let chief = Some(if self.build.has_sudo { "root" } else { served::USER });
        let named = |index: usize| {
            if argument(index) == "root" {
                chief
            } else {
                Some(argument(index)).filter(|user| !user.is_empty())
            }
        };
        match (&*step.kind, archive(step, self.job)) {
            ("RUN", _) => self.command(named(1), &shell(argument(0))),
            ("COPY", Some(archive)) => {
                let (inside, start) =
                    ("/tmp/.cofferdam-copy", self.ask(&["sh", "-c", "pwd"])?.unwrap_or_else(|| "/".into()));
                let owner = named(2).or(self.build.user.as_deref()).unwrap_or(served::USER);
                self.handle.copy_in(archive, inside.as_ref())?;
                self.command(
                    chief,
                    &["sh", "-c", COPY, "copy", inside, &start, argument(0), argument(1), owner, argument(3)],
                )
            }
            ("ENV", _) => step.args.as_chunks().0.iter().try_for_each(|[name, value]| {
                let value = self.expand(value)?;
                check_variable(name, &value)?;
                self.build.variables.insert(name.clone(), value);
                check_text(&self.build.variables)
            }),
            ("WORKDIR", _) => {
                let before = self.ask(&["sh", "-c", "pwd"])?.unwrap_or_else(|| "/".into());
                self.build.directory = Some(Path::new(&before).join(argument(0)).to_string_lossy().into());
                self.command(None, &["true"])
            }
            ("USER", _) => {
                let user = named(0).unwrap_or(served::USER);
                self.command(chief, &["sh", "-c", ADD_USER, user])?;
                self.build.user = Some(user.into());
                self.command(None, &["true"])
            }
            _ => Err(Refusal::bad("it is of an unknown type")),
        }
    }
}
