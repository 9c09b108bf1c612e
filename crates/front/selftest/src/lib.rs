//! Probes each layer of a sandbox with ordinary calls, aimed only at canaries that the self-test made itself.
//!
//! `probes` holds what runs in the sandbox. The rest runs on the host: it lays the canaries, launches the
//! probes from each position, and judges what they report by what became of the canaries.

mod blast_radius;
mod canaries;
mod catalogue;
mod front_end;
mod launch;
mod mirror;
mod positions;
mod prober;
mod probes;
mod verdict;

pub use blast_radius::BlastRadius;
pub use catalogue::Layer;
pub use front_end::probe_front_end;
pub use positions::{Subject, run};
pub use verdict::{Finding, Position, Report, Verdict};

/// If this process was started as a probe or as a probe's supervisor, plays that role and returns its status.
pub fn play_internal_role() -> Option<u8> {
    let mut arguments = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    match arguments.next()?.as_str() {
        probes::ARGUMENT => Some(prober::main(&arguments.collect::<Vec<_>>())),
        launch::ARGUMENT => Some(launch::supervise(&arguments.next()?)),
        _ => None,
    }
}
