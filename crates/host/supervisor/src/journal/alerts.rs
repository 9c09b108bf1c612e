//! Records a workload's attempts, and the alerts that they raise.

use std::time::Instant;

use cofferdam_events::Event as LogEvent;
use cofferdam_jail::call_name;
use cofferdam_policy::{Action, Severity, Trigger, printable};
use cofferdam_wire::Failure;
use cofferdam_wire::init::Call;

use super::Journal;
use crate::watch::{Alert, Attempt, Observation, trigger};

impl Journal {
    pub fn attempt(&mut self, attempt: Attempt) {
        match attempt {
            Attempt::Call(call @ Call { number, class }) => {
                self.explain_call(call);
                let name = call_name(number);
                self.record(LogEvent::SyscallDeny { syscall: name, class });
                self.observe(trigger(class), name, name, 1);
            }
            Attempt::Decoy(path) => {
                self.record(LogEvent::DecoyTouch { path: path.to_string() });
                self.observe(Trigger::Decoy, &path, &path, 1);
            }
            Attempt::File { path, access } => {
                self.record(LogEvent::FileDeny { path: path.to_string(), access: access.to_string() });
                self.observe(Trigger::File, &path, &path, 1);
            }
        }
    }

    /// The guest or its init broke the channel's protocol, which no workload can make them do by fair means.
    pub fn malformed(&mut self, cause: &str) {
        let cause = printable(cause.as_bytes(), 200);
        self.record(LogEvent::ChannelMalformed { cause: cause.clone() });
        self.observe(Trigger::MalformedChannel, "", &cause, 1);
        self.fail(Failure::new("hear from the guest", cause));
    }

    /// No rule can soften this.
    pub fn escape(&mut self, who: &str) {
        self.raise(Alert {
            rule: "escape".into(),
            severity: Severity::Critical,
            action: Action::Kill,
            subject: who.into(),
            detail: format!("{who} made a system call that its filter forbids, and may have been taken over"),
            count: 1,
        });
    }

    pub fn verdict(&self) -> Action {
        self.verdict
    }

    /// Ends a freeze or a rollback, with what is to become of the sandbox.
    pub fn settle(&mut self, action: Action) {
        self.verdict =
            if matches!(self.verdict, Action::Freeze | Action::Rollback) { action } else { self.verdict };
    }

    pub(super) fn observe(&mut self, trigger: Trigger, key: &str, subject: &str, amount: u64) {
        self.weigh(&Observation { trigger, key, subject, amount, is_expected: false });
    }

    pub(super) fn weigh(&mut self, observation: &Observation<'_>) {
        let (action, alerts) = self.rules.observe(observation, Instant::now());
        self.verdict = self.verdict.max(action);
        alerts.into_iter().for_each(|alert| self.raise(alert));
    }

    pub(super) fn raise_due(&mut self) {
        self.rules.take_due(Instant::now()).iter().for_each(|alert| self.announce(alert));
    }

    fn announce(&mut self, alert: &Alert) {
        let Alert { rule, severity, action, subject, detail, count } = alert.clone();
        self.record(LogEvent::Alert { rule, severity, action, subject, detail, count });
        self.news.iter_mut().for_each(|(_, lines)| lines.add(alert.line()));
        self.notifier.deliver(alert);
    }

    fn raise(&mut self, alert: Alert) {
        self.verdict = self.verdict.max(alert.action);
        self.announce(&alert);
    }

    /// Raises the repeats that were held back, and waits a bounded time for the webhook.
    pub(super) fn close_alerts(&mut self) {
        self.rules.take_repeats().iter().for_each(|alert| self.announce(alert));
        if let Some((count, cause)) = self.notifier.finish() {
            self.record(LogEvent::AlertUndelivered { count, cause: cause.clone() });
            self.warn(format!(
                "{count} of the alerts did not reach the webhook ({cause}); see `cofferdam log show`"
            ));
        }
    }
}
