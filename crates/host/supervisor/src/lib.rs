//! The supervisor: it turns a policy into a running sandbox, watches it, and writes its audit log.

mod egress;
mod handle;
mod hints;
mod journal;
mod launch;
mod protocol;
mod supervise;
mod warden;
mod watch;

use cofferdam_jail::{KEEPER_ARGUMENT, Role};
pub use handle::{Answer, Exec, Finished, Handle, Output, can_share_memory};
pub use journal::{Outcome, status};
pub use launch::{Observer, Oversight};
pub use warden::Sandbox;
pub use watch::effective_rules;

/// If this process was started to play an internal role, plays it and returns its exit status.
///
/// Call it first in `main`: a keeper forks, so it must have no threads and no secrets.
pub fn play_internal_role() -> Option<u8> {
    let roles: [(&str, Role); 6] = [
        (cofferdam_gate::IDLE_ROLE, cofferdam_gate::idle),
        (cofferdam_link::shim::ROLE, cofferdam_link::shim::main),
        (cofferdam_tiers::program::ROLE, cofferdam_tiers::program::main),
        (cofferdam_init::ROLE, cofferdam_init::main),
        (cofferdam_proxy::ROLE, cofferdam_proxy::main),
        (cofferdam_unpacker::ROLE, cofferdam_unpacker::main),
    ];
    if std::env::args_os().nth(1)? == cofferdam_relay::ARGUMENT {
        let _ = cofferdam_relay::main(std::env::args_os().nth(2))
            .inspect_err(|failure| eprintln!("cofferdam: {failure}"));
        return Some(status::NEVER_STARTED);
    }
    let argument = std::env::args_os().nth(1).filter(|word| {
        [
            KEEPER_ARGUMENT,
            cofferdam_stdio::GUARD_ARGUMENT,
            protocol::WARDEN_ARGUMENT,
            cofferdam_tree::job::ARGUMENT,
        ]
        .iter()
        .any(|role| word == role)
    })?;
    // Started through /proc/self/exe, it would be listed as "exe".
    let _ = rustix::thread::set_name(c"cofferdam");
    let result = match argument.to_str() {
        Some(KEEPER_ARGUMENT) => cofferdam_jail::keep(&roles, Some(cofferdam_gate::main)),
        Some(cofferdam_tree::job::ARGUMENT) => cofferdam_tree::job::main(),
        Some(protocol::WARDEN_ARGUMENT) => warden::daemon::main(),
        _ => cofferdam_stdio::guard_terminal(),
    };
    Some(result.map_or(status::NEVER_STARTED, |()| 0))
}

/// At most once a day, that the host is unpatched or tainted.
pub fn host_warning() -> Option<String> {
    cofferdam_advisory::daily_warning(&cofferdam_state::state_path().ok()?)
}
