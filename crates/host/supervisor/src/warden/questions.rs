//! `--on-deny ask`: connections that wait while the user decides, outside the sandbox's terminal.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use cofferdam_blueprint::Program;
use cofferdam_events::Event as LogEvent;
use cofferdam_policy::{Destination, Entry, OnDeny};
use cofferdam_proxy::ProxyRequest;
use cofferdam_state::allowed::{self, Allowed, Scope};
use cofferdam_wire::{Failure, Result};
use serde_json::{Value, json};

use super::Warden;
use super::desktop::Notification;
use crate::protocol::Answer;

/// How long a connection waits.
const QUESTION_TIME: Duration = Duration::from_mins(2);
/// A connection to any further destination is refused at once, so a flood can only queue behind the question that is shown.
const MAX_QUESTIONS: usize = 8;
const MAX_DECLINED: usize = 1024;
/// `cofferdam watch` asks for news several times in this time.
const WATCHER_TIME: Duration = Duration::from_secs(3);
/// The longest that "once" lasts.
const ONCE_TIME: Duration = Duration::from_hours(1);

struct Question {
    id: u64,
    destination: Destination,
    connections: u32,
    since: Instant,
}

#[derive(Default)]
pub(super) struct Questions {
    waiting: VecDeque<Question>,
    count: u64,
    /// These are not asked about again.
    declined: BTreeSet<Destination>,
    pub watched: Option<Instant>,
    pub desktop: Option<Program>,
    shown: Option<(u64, Notification)>,
}

impl Questions {
    fn is_watched(&self) -> bool {
        self.watched.is_some_and(|time| time.elapsed() < WATCHER_TIME)
    }

    /// Whether a question, or a watcher's presence, can run out.
    pub fn are_live(&self) -> bool {
        self.is_watched() || !self.waiting.is_empty()
    }

    /// For `cofferdam watch`, which thereby says that it is there. The oldest is first.
    pub fn watch(&mut self) -> Value {
        self.watched = Some(Instant::now());
        let describe = |Question { id, destination, since, .. }: &Question| {
            let left = QUESTION_TIME.saturating_sub(since.elapsed());
            json!({ "id": id, "destination": destination.to_string(), "rule": destination.rule(), "seconds_left": left.as_secs() })
        };
        self.waiting.iter().map(describe).collect()
    }
}

impl Warden {
    /// Takes new questions, and settles those that need no more waiting.
    pub(super) fn attend_questions(&mut self) -> Result<()> {
        if self.claim.record.policy.network.on_deny != OnDeny::Ask {
            return Ok(());
        }
        let can_ask = self.questions.is_watched() || self.questions.desktop.is_some();
        self.supervisor.egress.iter_mut().for_each(|egress| egress.can_ask = can_ask);
        for destination in std::mem::take(&mut self.supervisor.journal.asked) {
            self.take_question(destination, can_ask)?;
        }
        self.hear_desktop()?;
        while let Some(index) = self.find_settled(can_ask) {
            let question = self.questions.waiting.remove(index).map(|question| question.destination);
            question.map_or(Ok(()), |destination| self.settle(destination, "none".into(), "nobody"))?;
        }
        let ended: Vec<_> =
            self.supervisor.journal.let_through.extract_if(.., |_, left| *left == 0).collect();
        ended.into_iter().try_for_each(|(destination, _)| self.end_grant(&destination.rule()))
    }

    fn take_question(&mut self, destination: Destination, can_ask: bool) -> Result<()> {
        let Questions { waiting, count, declined, .. } = &mut self.questions;
        if let Some(question) = waiting.iter_mut().find(|question| question.destination == destination) {
            question.connections = question.connections.saturating_add(1);
            return Ok(());
        }
        // The proxy is not trusted to word a question.
        let is_open =
            self.supervisor.egress.as_mut().is_some_and(|egress| egress.rules().may_ask(&destination));
        if !can_ask || !is_open || waiting.len() >= MAX_QUESTIONS || declined.contains(&destination) {
            return self.stop_waiting(destination);
        }
        *count += 1;
        self.supervisor
            .journal
            .record(LogEvent::EgressAsk { host: destination.host.to_string(), port: destination.port });
        waiting.push_back(Question { id: *count, destination, connections: 1, since: Instant::now() });
        Ok(())
    }

    /// One whose time is up, that nobody is left to answer, or that a grant has covered.
    fn find_settled(&mut self, can_ask: bool) -> Option<usize> {
        let mut egress = self.supervisor.egress.as_mut();
        self.questions.waiting.iter().position(|question| {
            !can_ask
                || question.since.elapsed() > QUESTION_TIME
                || egress.as_mut().is_none_or(|egress| !egress.rules().may_ask(&question.destination))
        })
    }

    fn hear_desktop(&mut self) -> Result<()> {
        let is_watched = self.questions.is_watched();
        let Questions { waiting, desktop, shown, .. } = &mut self.questions;
        shown.take_if(|(id, _)| waiting.front().is_none_or(|question| question.id != *id));
        let Some((question, program)) = waiting.front().zip(desktop.as_ref()) else { return Ok(()) };
        let Some((id, notification)) = shown else {
            if !is_watched {
                let text = format!(
                    "May the sandbox {} connect to {}?",
                    self.claim.record.title(),
                    question.destination
                );
                let left = QUESTION_TIME.saturating_sub(question.since.elapsed());
                *shown =
                    Notification::show(program, &text, left).map(|notification| (question.id, notification));
                desktop.take_if(|_| shown.is_none());
            }
            return Ok(());
        };
        match (*id, notification.poll()) {
            (_, None) => {}
            (_, Some(Err(()))) => (*desktop, *shown) = (None, None),
            (id, Some(Ok(answer))) => {
                if let Err(failure) = self.answer(id, answer.unwrap_or(Answer::No), "desktop") {
                    self.supervisor.journal.tell(failure.to_string());
                    self.answer(id, Answer::No, "desktop").unwrap_or_default();
                }
            }
        }
        Ok(())
    }

    /// The id makes sure that the answer is to the question that the user saw.
    pub(super) fn answer(&mut self, id: u64, answer: Answer, by: &'static str) -> Result<()> {
        let index = self.questions.waiting.iter().position(|question| question.id == id);
        let index = index.ok_or_else(|| Failure::new("answer", "that question is no longer open"))?;
        let Question { destination, connections, .. } = &self.questions.waiting[index];
        let (destination, connections, rule) = (destination.clone(), *connections, destination.rule());
        let record = &self.claim.record;
        match answer {
            Answer::No => self
                .questions
                .declined
                .extend((self.questions.declined.len() < MAX_DECLINED).then(|| destination.clone())),
            Answer::Once => {
                self.grant(&rule.to_string(), ONCE_TIME)?;
                self.supervisor.journal.let_through.insert(destination.clone(), connections);
            }
            Answer::For(time) => drop(self.grant(&rule.to_string(), time)?),
            Answer::Workspace | Answer::Profile => {
                let scope = match answer {
                    Answer::Workspace => record
                        .workspace
                        .as_ref()
                        .and_then(|path| std::fs::canonicalize(path).ok())
                        .map(Scope::Workspace),
                    _ => record.policy.profiles.first().cloned().map(Scope::Profile),
                };
                let scope = scope
                    .ok_or_else(|| Failure::new("answer", format_args!("the sandbox has no {answer}")))?;
                let new = Allowed { rule: rule.clone(), scope };
                allowed::change(|all| all.extend((!all.contains(&new)).then_some(new)))?;
                self.claim.record.policy.network.allow.push(Entry {
                    hosts: rule,
                    requests: None,
                    expires: None,
                });
                self.update()?;
            }
        }
        self.questions.waiting.remove(index);
        self.settle(destination, answer.to_string(), by)
    }

    fn settle(&mut self, destination: Destination, answer: String, by: &'static str) -> Result<()> {
        self.supervisor.journal.record(LogEvent::EgressAnswer {
            host: destination.host.to_string(),
            port: destination.port,
            answer,
            by,
        });
        self.stop_waiting(destination)
    }

    fn stop_waiting(&self, destination: Destination) -> Result<()> {
        self.supervisor
            .egress
            .iter()
            .try_for_each(|egress| egress.tell([ProxyRequest::Answered(destination.clone())]))
    }
}
