//! The process inside a sandbox that runs the probes.

use std::io;
use std::io::{Read, Write};
use std::path::Path;

use crate::catalogue::PROBES;
use crate::probes::{Attempt, EXECUTED, HOLD, Line, RUN, SURVEY, survey};

pub(crate) fn main(arguments: &[String]) -> u8 {
    match arguments {
        [mode, targets, ids @ ..] if mode == RUN => {
            let Ok(targets) = serde_json::from_str(targets) else { return 2 };
            for probe in PROBES.iter().filter(|probe| ids.iter().any(|id| id == probe.id)) {
                print(&Line::Starting(probe.id.into()));
                let attempt = (probe.run)(&targets);
                // It may have changed this process, so the host starts another for the rest.
                let is_last = probe.group() == "privilege" && !matches!(attempt, Attempt::Refused(_))
                    || probe.id == "privilege.remount";
                print(&Line::Ended(attempt));
                if is_last {
                    break;
                }
            }
        }
        [mode, stops @ ..] if mode == SURVEY => survey::walk(stops, &mut |found| print(&Line::Found(found))),
        [mode, token] if mode == HOLD => {
            let _ = std::fs::write(Path::new("/tmp").join(token), token);
            let _ = rustix::io::write(rustix::stdio::stdin(), b"\n")
                .or_else(|_| rustix::io::write(rustix::stdio::stdout(), b"\n"));
            let _ = io::stdin().read(&mut [0]);
        }
        [mode] if mode == EXECUTED => print(&Line::Ended(Attempt::Reached("another program ran".into()))),
        _ => return 2,
    }
    0
}

pub(crate) fn print(line: &Line) {
    let _ = serde_json::to_string(line).map(|text| writeln!(io::stdout(), "{text}"));
}
