//! Both ends keep a job's last event back until its output has gone before it.

use std::collections::BTreeMap;
use std::ops::Range;

use cofferdam_wire::init::{Event, Pipe, Request};
use cofferdam_wire::job::{JobEvent, JobId, JobRequest};

use crate::{CHANGES, FIRST_CONNECTION, Flow, flows};

enum Stage {
    Asked { flows: Vec<Flow>, is_detached: bool },
    Running(Range<u32>),
    Over(Range<u32>, JobEvent),
}

/// It holds only jobs that the supervisor asked for, so a guest cannot make it grow.
#[derive(Default)]
pub(crate) struct Jobs {
    stages: BTreeMap<JobId, Stage>,
    /// For the next command.
    pipes: Vec<Pipe>,
    /// The streams of the sandbox's one command, if it has one.
    pub main: Vec<(u32, Flow)>,
}

impl Jobs {
    pub fn note(&mut self, request: &Request) {
        let pipes = std::mem::take(&mut self.pipes);
        match request {
            Request::Pipes(pipes) => self.pipes.clone_from(pipes),
            Request::Start(command) => {
                self.main = (0..FIRST_CONNECTION)
                    .filter(|id| *id != CHANGES)
                    .zip(flows(&command.streams, &pipes))
                    .collect();
            }
            Request::Job(id, JobRequest::Start(command)) => {
                self.stages
                    .insert(*id, Stage::Asked { flows: flows(&command.streams, &pipes), is_detached: false });
            }
            Request::Job(id, JobRequest::Detach(_)) => {
                self.stages.insert(*id, Stage::Asked { flows: Vec::new(), is_detached: true });
            }
            _ => {}
        }
    }

    /// The streams that the job has from now on, unless it was not due to start.
    pub fn start(&mut self, id: JobId, first: u32) -> Option<Vec<(u32, Flow)>> {
        let Stage::Asked { flows, is_detached } = self.stages.remove(&id)? else { return None };
        let ids = first..first.checked_add(flows.len().try_into().ok()?)?;
        self.stages.extend((!is_detached).then(|| (id, Stage::Running(ids.clone()))));
        Some(ids.zip(flows).collect())
    }

    /// Returns the job's streams, if the job is known.
    pub fn end(&mut self, id: JobId, last: JobEvent) -> Option<Range<u32>> {
        let stage = self.stages.get_mut(&id)?;
        let ids = if let Stage::Running(ids) | Stage::Over(ids, _) = stage { ids.clone() } else { 0..0 };
        *stage = Stage::Over(ids.clone(), last);
        Some(ids)
    }

    pub fn take_due(&mut self, is_quiet: impl Fn(Range<u32>) -> bool) -> Vec<Event> {
        let due = self
            .stages
            .extract_if(.., |_, stage| matches!(stage, Stage::Over(ids, _) if is_quiet(ids.clone())));
        due.filter_map(
            |(id, stage)| if let Stage::Over(_, last) = stage { Some(Event::Job(id, last)) } else { None },
        )
        .collect()
    }
}
