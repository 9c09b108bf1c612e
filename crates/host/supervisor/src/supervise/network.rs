//! The look-ups and connections that pass through the supervisor.

use std::os::fd::OwnedFd;

use cofferdam_tiers::Escape;
use cofferdam_wire::Result;
use cofferdam_wire::init::{Purpose, Request, is_local_name};

use super::Supervisor;
use crate::egress::{Egress, Stored};

impl Supervisor {
    pub(super) fn on_egress(&mut self) -> Result<()> {
        let event = self.egress.as_mut().map(Egress::advance).transpose()?.flatten();
        event.into_iter().for_each(|event| self.journal.egress(event));
        Ok(())
    }

    pub(super) fn record_logins(&mut self) {
        for Stored(file, new, fault) in
            self.egress.iter_mut().flat_map(|egress| egress.logins.stored.drain(..))
        {
            if let Some(fault) = fault {
                self.journal.tell(format!(
                    "the new tokens of {file} could not be stored ({fault}), so you may have to log in again"
                ));
            }
            self.journal.record(cofferdam_events::Event::LoginRefresh { file, new });
        }
    }

    /// Closes every connection.
    pub fn stop_proxy(&mut self) {
        if self.egress.as_mut().is_some_and(|egress| egress.stop_proxy(|event| self.journal.egress(event))) {
            self.escape = Some(Escape { who: "the proxy", console: Vec::new() });
        }
        self.record_logins();
    }

    pub fn close_egress(&mut self) {
        self.stop_proxy();
        self.egress = None;
    }

    /// Egress stops while the log has no room, so that nothing leaves unrecorded.
    pub(super) fn follow_log(&mut self) {
        let shortage = self.journal.log_shortage();
        let Some(egress) = self.egress.as_mut().filter(|egress| egress.is_stopped != shortage.is_some())
        else {
            return;
        };
        egress.is_stopped = shortage.is_some();
        if shortage.is_some() {
            self.stop_proxy();
        }
        self.journal.egress_stopped(shortage);
    }

    pub(super) fn on_look_up(&mut self, name: &str) {
        let ports = self.egress.as_mut().filter(|egress| !egress.is_stopped).map(|egress| {
            egress.marks_in(name).iter().for_each(|mark| self.journal.leak(mark, name, 0));
            egress.look_up(name).unwrap_or_else(|refusal| {
                if !is_local_name(name) {
                    self.journal.refused_look_up(name, &refusal);
                }
                Vec::new()
            })
        });
        self.tell(&Request::Ports(ports.unwrap_or_default()));
    }

    pub(super) fn on_stream(&mut self, purpose: Purpose, stream: Option<OwnedFd>) -> Result<()> {
        self.egress.as_mut().zip(stream).map_or(Ok(()), |(egress, stream)| egress.carry(purpose, stream))
    }

    pub(super) fn on_published(&mut self) {
        let Some(egress) = &mut self.egress else { return };
        let Some((ticket, port)) = egress.published.accept() else { return };
        if egress.is_stopped {
            egress.published.take(ticket);
        } else {
            self.journal.inbound(port);
            self.tell(&Request::Dial { ticket, port: port.inside });
        }
    }
}
