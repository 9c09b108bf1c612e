//! The supervisor: it turns a policy into a running sandbox, watches it, and writes its audit log.

mod account;
pub mod audit;
mod backend;
mod blueprint;
mod egress;
mod environment;
mod handle;
mod handshake;
mod hints;
mod journal;
mod launch;
mod learn;
mod narrowing;
mod registry;
mod reviewing;
mod sandbox;
pub mod served;
mod snapshot;
mod spec;
mod stand_in;
mod state;
mod stdio;
mod supervise;
mod view;
mod warden;
mod watch;

pub use backend::check_tier;
pub use backend::program::portable_program;
use cofferdam_jail::{KEEPER_ARGUMENT, Role};
pub use cofferdam_wire::{Failure, Result, Step, hex};
pub use handle::{Exec, Finished, Handle, Job, Output};
pub use journal::{Outcome, status};
pub use learn::Lessons;
pub use narrowing::check as check_narrowing;
pub use registry::check_name;
pub use sandbox::{Sandbox, host_warning};
pub use snapshot::{Depth, Listed};
pub use spec::{Spec, Trial, caller_home};
pub use stand_in::StandIn;
pub use state::{name_full_disk, state_directory, state_path};
pub use view::check_hidden;
pub use watch::decoys::all_paths as decoy_paths;
pub use watch::effective_rules;

/// If this process was started to play an internal role, plays it and returns its exit status.
///
/// Call it first in `main`: a keeper forks, so it must have no threads and no secrets.
pub fn play_internal_role() -> Option<u8> {
    let roles: [(&str, Role); 5] = [
        (cofferdam_link::shim::ROLE, cofferdam_link::shim::main),
        (backend::program::ROLE, backend::program::main),
        (cofferdam_init::ROLE, cofferdam_init::main),
        (cofferdam_proxy::ROLE, cofferdam_proxy::main),
        (cofferdam_image::ROLE, cofferdam_image::main),
    ];
    if std::env::args_os().nth(1)? == cofferdam_relay::ARGUMENT {
        let _ = cofferdam_relay::main(std::env::args_os().nth(2))
            .inspect_err(|failure| eprintln!("cofferdam: {failure}"));
        return Some(status::NEVER_STARTED);
    }
    let argument = std::env::args_os().nth(1).filter(|word| {
        [KEEPER_ARGUMENT, stdio::GUARD_ARGUMENT, warden::ARGUMENT].iter().any(|role| word == role)
    })?;
    // Started through /proc/self/exe, it would be listed as "exe".
    let _ = rustix::thread::set_name(c"cofferdam");
    let result = match argument.to_str() {
        Some(KEEPER_ARGUMENT) => cofferdam_jail::keep(&roles),
        Some(warden::ARGUMENT) => warden::main(),
        _ => stdio::guard_terminal(),
    };
    Some(result.map_or(status::NEVER_STARTED, |()| 0))
}

/// A path as it may be shown on a terminal, and pasted into a shell.
fn quoted(path: &std::path::Path) -> String {
    let text = cofferdam_policy::printable(path.as_os_str().as_encoded_bytes(), 300);
    shlex::try_quote(&text).map_or_else(|_| text.clone(), Into::into)
}

/// Twice as many digits as `bytes`, which is at most 16.
pub fn random_hex(bytes: usize) -> Result<String> {
    let mut random = [0; 16];
    rustix::rand::getrandom(&mut random[..bytes], rustix::rand::GetRandomFlags::empty())
        .step("get random bytes")?;
    Ok(format!("{:01$x}", u128::from_le_bytes(random), 2 * bytes))
}
