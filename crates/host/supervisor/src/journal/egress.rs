//! Records what the proxy and the resolver decide.

use cofferdam_events::Event as LogEvent;
use cofferdam_policy::{Destination, Host, Publish, Refusal, Trigger, defaults, printable};
use cofferdam_proxy::Event;
use cofferdam_state::audit::Shortage;
use cofferdam_state::full_disk_remedy;

use super::Journal;
use crate::watch::Observation;

impl Journal {
    pub fn egress(&mut self, event: Event) {
        if let Event::Closed { destination, .. }
        | Event::Unreachable { destination, .. }
        | Event::Denied { destination, .. } = &event
            && let Some(left) = self.let_through.get_mut(destination)
        {
            *left = left.saturating_sub(1);
        }
        match event {
            Event::LookingUp(host) => self.record(LogEvent::EgressLookup { host: host.to_string() }),
            Event::Allowed { destination, rule, address } => {
                let (host, port, reason) =
                    (destination.host.to_string(), destination.port, "allowed-by-rule");
                self.record(LogEvent::EgressAllow { host, port, reason, rule: rule.to_string(), address });
                self.reached
                    .iter_mut()
                    .for_each(|reached| *reached.entry(destination.clone()).or_default() += 1);
            }
            Event::Denied { destination, refusal } => {
                let (host, port, reason) = (destination.host.to_string(), destination.port, refusal.code());
                self.record(match &refusal {
                    Refusal::Request(method, path) => LogEvent::RequestDeny {
                        host,
                        port,
                        reason,
                        method: method.to_string(),
                        path: path.to_string(),
                    },
                    _ => LogEvent::ConnectionDeny { host, port, reason },
                });
                let remedy = refusal.remedy(&destination).map(|flag| self.advise(&flag)).unwrap_or_default();
                let (host, subject) = (destination.host.to_string(), destination.to_string());
                self.deny(&host, &subject, &refusal, format!("blocked {destination}: {refusal}{remedy}"));
            }
            Event::Unreachable { destination, cause } => {
                let cause = printable(cause.as_bytes(), 200);
                self.record(LogEvent::EgressFail {
                    host: destination.host.to_string(),
                    port: destination.port,
                    reason: cause.clone(),
                });
                self.denials.add(format!("could not reach {destination}: {cause}"));
            }
            Event::Malformed => {
                self.record(LogEvent::ConnectionDeny {
                    host: "".to_string(),
                    port: 0,
                    reason: "malformed-request",
                });
                self.denials.add("blocked a request to the proxy: it named no valid host".into());
                self.observe(Trigger::MalformedRequest, "", "", 1);
            }
            Event::Request { destination: Destination { host, port }, method, path, secrets } => {
                self.record(LogEvent::EgressRequest {
                    host: host.to_string(),
                    port,
                    method: method.to_string(),
                    path: path.to_string(),
                    secrets,
                });
            }
            Event::Closed { destination: Destination { host, port }, sent, received } => {
                self.record(LogEvent::EgressClose { host: host.to_string(), port, sent, received });
            }
            Event::Leak { destination, mark } => {
                self.leak(&mark, &destination.host.to_string(), destination.port)
            }
            Event::Updated | Event::Refreshing(_) | Event::Refreshed(_) => {}
            Event::Asking(destination) => self.asked.push(destination),
            Event::Signing { host, is_allowed } => {
                let host = host.map(|host| host.to_string()).unwrap_or_default();
                self.record(LogEvent::SshSign { host, allowed: is_allowed });
                if !is_allowed {
                    self.denials.add(
                        "blocked a use of the SSH agent: it only logs in to a host of --ssh, with OpenSSH 8.9 or later, and signs no commit".into(),
                    );
                }
            }
            Event::Uploaded { destination, bytes } => {
                self.observe(Trigger::Upload, &destination.host.to_string(), &destination.to_string(), bytes);
            }
        }
    }

    fn deny(&mut self, host: &str, subject: &str, refusal: &Refusal, line: String) {
        let is_expected = matches!(refusal, Refusal::Denied(_));
        self.weigh(&Observation { trigger: Trigger::Denial, key: host, subject, amount: 1, is_expected });
        if !is_expected {
            self.denials.add(line);
        }
    }

    fn advise(&self, flag: &str) -> String {
        match self.news.as_ref().zip(flag.strip_prefix("--allow ").filter(|rule| !rule.contains(' '))) {
            Some(((sandbox, _), rule)) => {
                format!("; to permit it, run `cofferdam grant {sandbox} {rule} --for 10m`")
            }
            None => format!("; to permit it, add {flag}"),
        }
    }

    /// A name that is no valid host is shown escaped, and gets no remedy.
    pub fn refused_look_up(&mut self, name: &str, refusal: &Refusal) {
        let destination = name
            .parse()
            .ok()
            .filter(|host| matches!(host, Host::Name(_)))
            .map(|host| Destination { host, port: 443 });
        let name =
            destination.as_ref().map_or_else(|| printable(name.as_bytes(), 260), |to| to.host.to_string());
        self.record(LogEvent::LookupDeny {
            host: name.to_string(),
            port: 0,
            reason: refusal.code(),
            lookup: true,
        });
        let remedy = destination.and_then(|destination| refusal.remedy(&destination));
        let remedy = remedy.map(|flag| self.advise(&flag) + ", with :PORT if it is not 80 or 443");
        self.deny(
            &name,
            &name,
            refusal,
            format!("blocked a look-up of {name}: {refusal}{}", remedy.unwrap_or_default()),
        );
    }

    pub fn leak(&mut self, mark: &str, host: &str, port: u16) {
        let (mark, host) = (printable(mark.as_bytes(), 100), printable(host.as_bytes(), 260));
        self.record(LogEvent::SecretLeak { what: mark.clone(), host: host.to_string(), port });
        self.observe(Trigger::Leak, &host, &format!("{mark} was on its way to {host}"), 1);
    }

    /// Egress has stopped for this shortage, or with none, goes on again.
    pub fn egress_stopped(&mut self, shortage: Option<Shortage>) {
        let Some((cause, story)) = shortage.map(|shortage| self.describe_stop(shortage)) else {
            return self.record(LogEvent::EgressResume {});
        };
        self.record(LogEvent::EgressStop { cause });
        self.tell(story);
    }

    /// Why egress is stopped, for as long as it is.
    pub fn egress_stop(&self) -> Option<String> {
        self.log_shortage().map(|shortage| self.describe_stop(shortage).1)
    }

    fn describe_stop(&self, shortage: Shortage) -> (&'static str, String) {
        let limit = self.limits.log.unwrap_or(defaults::LOG);
        let (cause, story) = match shortage {
            Shortage::Limit => {
                ("log-limit", format!("has reached its limit of {limit}; raise it with --log-limit"))
            }
            Shortage::Disk => ("disk-full", format!("has no room; {}", full_disk_remedy())),
        };
        (cause, format!("egress was stopped: the audit log {story}"))
    }

    pub fn inbound(&mut self, Publish { outside, inside }: Publish) {
        self.record(LogEvent::IngressOpen { host_port: outside, port: inside });
    }
}
