//! What is left after an escape: the evidence, and a mark on the host.

use std::fs;
use std::fs::File;
use std::path::{Path, PathBuf};

use cofferdam_blueprint::Blueprint;
use cofferdam_state::audit::Store;
use cofferdam_state::{quoted, state_directory};
use cofferdam_tiers::Escape;
use cofferdam_wire::{Result, Step};

/// Marks the host. Call it before anything that could wait. Returns a line for the caller.
pub fn taint(escape: &Escape, Blueprint { id, state, .. }: &Blueprint) -> String {
    let cause = format!("{} broke its system call filter", escape.who);
    match cofferdam_advisory::taint::mark(&state.path, id, &cause, &state.path.join("evidence").join(id)) {
        Ok(()) => {
            "the host is marked as tainted; once you trust it again, run `cofferdam doctor --clear-taint`"
                .into()
        }
        Err(failure) => format!("{failure}; treat the host as tainted"),
    }
}

/// Copies the log and the console. Call it at once, and again when the log is closed. The copy is safe from the logs' retention.
pub fn keep_evidence(escape: &Escape, id: &str, logs: &Store) -> String {
    let keep = || -> Result<PathBuf> {
        let (directory, mut log) = (state_directory("evidence")?.join(id), logs.find(Some(id))?);
        write(escape, &directory, &mut log).step("keep the evidence").map(|()| directory)
    };
    keep().map_or_else(|failure| failure.to_string(), |path| format!("the evidence is in {}", quoted(&path)))
}

fn write(escape: &Escape, directory: &Path, log: &mut impl std::io::Read) -> std::io::Result<()> {
    fs::create_dir_all(directory)?;
    std::io::copy(log, &mut File::create(directory.join("log.jsonl"))?)?;
    let lines = escape.console.split(|byte| *byte == b'\n');
    let text: String =
        lines.map(|line| cofferdam_policy::printable(line.trim_ascii_end(), usize::MAX) + "\n").collect();
    fs::write(directory.join("console.txt"), text)
}
