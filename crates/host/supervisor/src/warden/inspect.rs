//! What only a living warden knows: the layers that took effect, and what the sandbox is using.

use std::os::unix::fs::MetadataExt;

use cofferdam_jail::{Jail, Usage};
use cofferdam_wire::Result;
use serde_json::{Value, json};

use super::Warden;

/// As the kernel shows them for the jail's first process at this moment.
fn observe(jail: &Jail) -> Value {
    let pid = jail.layers().pid;
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let field = |name: &str| {
        status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
    };
    let devices = std::fs::read_to_string(format!("/proc/{pid}/net/dev")).unwrap_or_default();
    let interfaces: Vec<_> =
        devices.lines().filter_map(|line| Some(line.split_once(':')?.0.trim())).collect();
    let mut layers = json!(jail.layers());
    layers["seccomp"] = json!(field("Seccomp") == Some("2"));
    layers["no_new_privs"] = json!(field("NoNewPrivs") == Some("1"));
    layers["capabilities"] = json!(field("CapEff"));
    layers["interfaces"] = json!(interfaces);
    layers
}

impl Warden {
    /// As `inspect`, with the open questions and the last events.
    pub(super) fn watch(&mut self) -> Result<Value> {
        let describe = |(time, event): &(std::time::SystemTime, cofferdam_events::Event)| {
            let mut fields = event.fields();
            (fields["kind"], fields["time"]) =
                (event.kind().into(), humantime::format_rfc3339_seconds(*time).to_string().into());
            fields
        };
        let mut facts = self.inspect()?;
        (facts["questions"], facts["recent"]) =
            (self.questions.watch(), self.supervisor.journal.recent.iter().map(describe).collect());
        Ok(facts)
    }

    pub(super) fn glance(&self) -> Value {
        let expires = humantime::format_rfc3339_seconds(self.claim.record.times_out_at());
        json!({ "state": self.phase.name(), "expires": expires.to_string() })
    }

    pub(super) fn inspect(&self) -> Result<Value> {
        let guest = &self.supervisor.guest;
        let Usage { processes, memory_bytes, cpu, scratch_bytes, .. } = guest.jail.measure()?;
        let disk = self
            .claim
            .folder
            .layer(&self.claim.record)
            .and_then(|layer| layer.join(cofferdam_state::registry::DISK).metadata().ok());
        let until = |time| humantime::format_rfc3339_seconds(time).to_string();
        let grants: Vec<_> = self
            .grants
            .iter()
            .map(|grant| json!({ "rule": grant.hosts, "until": grant.expires.map(until) }))
            .collect();
        Ok(json!({
            "state": self.phase.name(),
            "task": self.task,
            "expires": until(self.claim.record.times_out_at()),
            "pid": std::process::id(),
            "warm": guest.is_warm,
            "layers": observe(&guest.jail),
            "shim": guest.virtualizer.as_ref().map(|virtualizer| observe(&virtualizer.shim)),
            "sees": self.supervisor.coverage,
            "grants": grants,
            "egress_stop": self.supervisor.journal.egress_stop(),
            "usage": {
                "processes": processes,
                "commands": self.jobs.len(),
                "memory_bytes": memory_bytes,
                "cpu_seconds": cpu.as_secs_f64(),
                "private_bytes": disk.map_or(scratch_bytes, |disk| disk.blocks() * 512),
            },
        }))
    }
}
