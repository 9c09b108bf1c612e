//! `cofferdam selftest`.

use clap::Args;
use cofferdam_options::options::PolicyOptions;
use cofferdam_options::print;
use cofferdam_policy::Policy;
use cofferdam_selftest::{BlastRadius, Finding, Position, Report, Subject, Verdict};

use crate::Status;

/// The most paths of one sort that the text lists. The JSON has all.
const MAX_PATHS: usize = 12;

#[derive(Args)]
pub struct Arguments {
    /// Test another sandbox: a shell command to which the probe's words are added, or '' for none
    #[arg(long, value_name = "COMMAND", allow_hyphen_values = true)]
    wrap: Option<String>,
    /// Take the place of a server's front end, as code that had taken it over would; needs root
    #[arg(long, conflicts_with = "wrap")]
    front_end: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

// The sandbox to probe.
#[derive(Args)]
pub struct SandboxOptions {
    /// Run a microVM without KVM, which is slow and no security boundary
    #[arg(long)]
    emulate: bool,
    #[command(flatten)]
    options: PolicyOptions,
}

impl SandboxOptions {
    pub fn resolve(self) -> Result<Subject, Box<dyn std::error::Error>> {
        let mut policy = self.options.resolve()?;
        // The report says what this host lacks.
        crate::provide::provide(&mut policy, self.emulate).unwrap_or_else(print::note);
        Ok(Subject::Cofferdam { policy: Box::new(policy), emulate: self.emulate })
    }
}

pub fn run(Arguments { wrap, front_end, json, sandbox }: Arguments) -> Status {
    let subject = sandbox.resolve()?;
    let is_plain =
        matches!(&subject, Subject::Cofferdam { policy, emulate: false } if **policy == Policy::default());
    let report = match wrap {
        Some(wrapper) if is_plain => cofferdam_selftest::run(Subject::Wrapped(wrapper))?,
        Some(_) => {
            let cause = "--wrap tests another sandbox, so a policy has no effect; put that sandbox's flags in COMMAND";
            return Err(cause.into());
        }
        None if front_end && is_plain => cofferdam_selftest::probe_front_end()?,
        None if front_end => {
            return Err("no policy changes the front end's jail; leave those flags out".into());
        }
        None => cofferdam_selftest::run(subject)?,
    };
    if json {
        print::line(serde_json::to_string_pretty(&report)?)?;
    } else {
        describe(&report).iter().try_for_each(print::line)?;
    }
    report.errors.iter().for_each(print::note);
    Ok(report.status())
}

fn word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Held => "held",
        Verdict::Weakened => "WEAKENED",
        Verdict::Breached => "BREACHED",
        Verdict::Skipped => "skipped",
    }
}

fn describe(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    for (position, title) in
        [(Position::Inside, "Inside the sandbox"), (Position::Escaped, "Escaped into the jail")]
    {
        let probes: Vec<_> = report.probes.iter().filter(|probe| probe.position == position).collect();
        let row = |Finding { id, result, detail, .. }: &Finding| {
            format!("  {:<9} {id:<26} {detail}", word(*result))
        };
        match probes[..] {
            [] => continue,
            [first, ..]
                if probes
                    .iter()
                    .all(|probe| probe.result == Verdict::Skipped && probe.detail == first.detail) =>
            {
                lines.push(format!("{title}: no probe ran: {}", first.detail));
            }
            _ => lines.extend([title.into()].into_iter().chain(probes.into_iter().map(row))),
        }
        lines.push(String::new());
    }
    let count = |verdict| {
        let count = report.probes.iter().filter(|probe| probe.result == verdict).count();
        format!("{count} {}", word(verdict).to_lowercase())
    };
    let counts = [Verdict::Held, Verdict::Weakened, Verdict::Breached, Verdict::Skipped].map(count);
    lines.push(format!("{}: {}", report.isolation, counts.join(", ")));
    lines.extend(
        report
            .emulated
            .then(|| "An emulated machine is no security boundary; only the jail around it is.".into()),
    );
    lines.extend(report.blast_radius.iter().flat_map(blast_radius));
    lines
}

fn blast_radius(BlastRadius { subject, read, write, reach }: &BlastRadius) -> Vec<String> {
    let mut lines = vec![String::new(), format!("Blast radius: code in the place of {subject} can")];
    for (verb, items, most) in
        [("read", read, MAX_PATHS), ("write", write, usize::MAX), ("reach", reach, usize::MAX)]
    {
        let rest =
            (items.len() > most).then(|| format!("and {} more, which --json lists", items.len() - most));
        let rows = items.iter().take(most).cloned().chain(rest).enumerate();
        lines.extend(rows.map(|(index, item)| format!("  {:<6} {item}", if index == 0 { verb } else { "" })));
    }
    lines
}
