//! The look-ups and connections that pass through the supervisor.

use std::os::fd::OwnedFd;

use cofferdam_wire::Result;
use cofferdam_wire::agent::{Purpose, Request};

use super::Supervisor;

impl Supervisor {
    pub(super) fn on_look_up(&mut self, name: &str) {
        let ports = self.egress.as_mut().map(|egress| {
            egress.marks_in(name).iter().for_each(|mark| self.journal.leak(mark, name, 0));
            egress
                .look_up(name)
                .inspect_err(|refusal| self.journal.refused_look_up(name, refusal))
                .unwrap_or_default()
        });
        self.tell(&Request::Ports(ports.unwrap_or_default()));
    }

    pub(super) fn on_stream(&mut self, purpose: Purpose, stream: Option<OwnedFd>) -> Result<()> {
        self.egress.as_mut().zip(stream).map_or(Ok(()), |(egress, stream)| egress.carry(purpose, stream))
    }

    pub(super) fn on_published(&mut self) {
        if let Some((ticket, port)) = self.egress.as_mut().and_then(|egress| egress.published.accept()) {
            self.journal.inbound(port);
            self.tell(&Request::Dial { ticket, port: port.inside });
        }
    }
}
