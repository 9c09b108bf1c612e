//! `cofferdam report`.

use std::error::Error;
use std::io::{BufReader, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use clap::Args;
use cofferdam_options::paths::path;
use cofferdam_options::print;
use cofferdam_policy::{Limits, Policy};
use cofferdam_report::{Inputs, Log};
use cofferdam_selftest::Subject;
use cofferdam_state::audit;
use cofferdam_state::audit::Verdict;
use cofferdam_wire::{Failure, Step};
use serde_json::{Value, json};

use crate::Status;
use crate::selftest::SandboxOptions;

const PAGE_START: &[u8] = b"<!DOCTYPE html>";

#[derive(Args)]
pub struct Arguments {
    /// The sandbox whose timeline to show: an id, a name, or the path of a log [default: the newest]
    sandbox: Option<String>,
    /// Where to write the page, or - for standard output
    #[arg(long, short, value_name = "FILE", default_value = "cofferdam-report.html")]
    #[arg(value_parser = path())]
    output: PathBuf,
    /// Print the page's data as JSON instead
    #[arg(long, conflicts_with = "output")]
    json: bool,
    #[command(flatten)]
    probed: SandboxOptions,
}

pub fn run(Arguments { sandbox, output, json, probed }: Arguments) -> Status {
    let mut subject = probed.resolve()?;
    let log = match read_log(sandbox.as_deref()) {
        Err(error) if sandbox.is_some() => return Err(error),
        log => log.map_err(|error| error.to_string()),
    };
    let followed = follow_policy(&mut subject, log.iter().flat_map(|(records, _)| records.first()).next());
    let selftest = followed
        .and_then(|()| cofferdam_selftest::run(subject))
        .map(|report| json!(report))
        .map_err(|error| error.to_string());
    let doctor = crate::doctor::examine_host().map_err(|error| error.to_string());
    if json {
        let or_error = |part: Result<Value, String>| part.unwrap_or_else(|error| json!({ "error": error }));
        let log = log.map(|(records, verdict)| json!({ "verdict": crate::log::describe_verdict(&verdict).0, "records": records }));
        print::line(
            json!({ "selftest": or_error(selftest), "doctor": or_error(doctor), "log": or_error(log) }),
        )?;
        return Ok(0);
    }
    let verdict =
        log.as_ref().map(|(_, verdict)| crate::log::describe_verdict(verdict).1).unwrap_or_default();
    let log = log.as_ref().map(|(records, found)| Log {
        records,
        is_intact: matches!(found, Verdict::Intact { .. }),
        verdict: &verdict,
    });
    let page = cofferdam_report::render(&Inputs {
        generated: &humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        selftest: selftest.as_ref().map_err(String::as_str),
        doctor: doctor.as_ref().map_err(String::as_str),
        log: log.map_err(String::as_str),
    });
    if output.as_os_str() == "-" {
        print::line(page)?;
    } else {
        save(&output, &page)?;
        print::note(format_args!("wrote {}", output.display()));
    }
    Ok(0)
}

/// A broken log is shown as far as it can be read, beside its verdict.
fn read_log(sandbox: Option<&str>) -> Result<(Vec<Value>, Verdict), Box<dyn Error>> {
    let file = crate::log::open(sandbox)?;
    let verdict = file.reopen().and_then(|again| audit::verify(BufReader::new(again)));
    let records = audit::records(BufReader::new(file)).map_while(Result::ok);
    Ok((records.flat_map(|line| serde_json::from_slice(&line)).collect(), verdict.step("read the log")?))
}

/// Given no flags, the probes run under the policy that the sandbox had. They touch only their own canaries.
fn follow_policy(subject: &mut Subject, start: Option<&Value>) -> Result<(), Failure> {
    if let (Subject::Cofferdam { policy, emulate: emulate @ false }, Some(start)) = (subject, start)
        && **policy == Policy::default()
    {
        let logged: Policy =
            serde_json::from_value(start["policy"].clone()).step("read the sandbox's policy from its log")?;
        // The log has the default limits too, which the host need not enforce.
        (**policy, *emulate) = (Policy { limits: Limits::default(), ..logged }, start["emulated"] == true);
    }
    Ok(())
}

/// Replaces an earlier page, but no other file, and writes through no link that a sandbox could have left.
fn save(path: &std::path::Path, page: &str) -> Result<(), Failure> {
    let step = format_args!("write {}", path.display());
    if let Ok(found) = path.symlink_metadata() {
        let is_page = |text: Vec<u8>| {
            text.is_empty()
                || text.starts_with(PAGE_START) && String::from_utf8_lossy(&text).contains("<title>Cofferdam")
        };
        if !found.is_file() || !std::fs::read(path).is_ok_and(is_page) {
            return Err(Failure::new(step, "something that is not a report is there")
                .remedy("give --output another path"));
        }
        std::fs::remove_file(path).step(step)?;
    }
    std::fs::File::create_new(path).and_then(|mut file| file.write_all(page.as_bytes())).step(step)
}
