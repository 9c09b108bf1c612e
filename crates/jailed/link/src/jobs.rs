//! Both ends keep a job's last event back until its output has gone before it.

use std::collections::BTreeMap;
use std::ops::Range;

use cofferdam_wire::init::{Event, Request};
use cofferdam_wire::job::{JobEvent, JobId, JobRequest};

use crate::{Flow, flows};

enum Stage {
    Asked { flows: Vec<Flow>, is_detached: bool },
    Running(Range<u32>),
    Over(Range<u32>, JobEvent),
}

/// It holds only jobs that the supervisor asked for, so a guest cannot make it grow.
#[derive(Default)]
pub(crate) struct Jobs(BTreeMap<JobId, Stage>);

impl Jobs {
    pub fn note(&mut self, request: &Request) {
        let (id, flows, is_detached) = match request {
            Request::Job(id, JobRequest::Start(command)) => {
                (id, flows(&command.streams).map(|(_, flow)| flow).collect(), false)
            }
            Request::Job(id, JobRequest::Detach(_)) => (id, Vec::new(), true),
            _ => return,
        };
        self.0.insert(*id, Stage::Asked { flows, is_detached });
    }

    /// The streams that the job has from now on, unless it was not due to start.
    pub fn start(&mut self, id: JobId, first: u32) -> Option<Vec<(u32, Flow)>> {
        let Stage::Asked { flows, is_detached } = self.0.remove(&id)? else { return None };
        let ids = first..first.checked_add(flows.len().try_into().ok()?)?;
        self.0.extend((!is_detached).then(|| (id, Stage::Running(ids.clone()))));
        Some(ids.zip(flows).collect())
    }

    /// Returns the job's streams, if the job is known.
    pub fn end(&mut self, id: JobId, last: JobEvent) -> Option<Range<u32>> {
        let stage = self.0.get_mut(&id)?;
        let ids = if let Stage::Running(ids) | Stage::Over(ids, _) = stage { ids.clone() } else { 0..0 };
        *stage = Stage::Over(ids.clone(), last);
        Some(ids)
    }

    pub fn take_due(&mut self, is_quiet: impl Fn(Range<u32>) -> bool) -> Vec<Event> {
        let due =
            self.0.extract_if(.., |_, stage| matches!(stage, Stage::Over(ids, _) if is_quiet(ids.clone())));
        due.filter_map(
            |(id, stage)| if let Stage::Over(_, last) = stage { Some(Event::Job(id, last)) } else { None },
        )
        .collect()
    }
}
