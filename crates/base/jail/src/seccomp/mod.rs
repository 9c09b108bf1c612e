//! Seccomp allowlists: the rules in `seccomp/`, compiled and installed.

mod bpf;
mod listener;
mod narrow;
mod oci;
mod rules;
#[cfg(test)]
mod tests;

use std::os::fd::OwnedFd;

use cofferdam_sys::confine::{Instruction, install_seccomp, install_seccomp_with_listener};
use cofferdam_wire::{Failure, Result, Step};
pub use listener::{Listener, Refusals, Relayed, Sorter, Waiting, call_name, reported_as};
pub use narrow::{Narrowed, is_always_allowed, is_ever_allowed};
pub use oci::{Imported, import as import_oci};
use serde::{Deserialize, Serialize};

/// An allowlist, and the refusals that go before it.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub filter: Filter,
    pub refuse_set_id: bool,
    /// The user is not root, and may not try to be.
    pub refuse_root: bool,
    pub debugging: Debugging,
}

impl Profile {
    /// The allowlist alone.
    pub fn of(filter: Filter) -> Self {
        Self { filter, refuse_set_id: false, refuse_root: false, debugging: Debugging::Refused }
    }
}

/// Whether a workload may trace its own processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Debugging {
    Refused,
    Allowed,
    /// For a kernel that does not filter a call again once a tracer has changed it.
    ExceptCalls,
}

fn sources(Profile { filter, refuse_set_id, refuse_root, debugging }: Profile) -> [&'static str; 4] {
    let own = match filter {
        Filter::Workload => include_str!("../../seccomp/workload.rules"),
        Filter::Proxy => include_str!("../../seccomp/proxy.rules"),
        Filter::Unpacker => include_str!("../../seccomp/unpacker.rules"),
        Filter::FrontEnd => include_str!("../../seccomp/frontend.rules"),
        Filter::Gateway => include_str!("../../seccomp/gateway.rules"),
        Filter::Gate => include_str!("../../seccomp/gate.rules"),
        Filter::Tree => include_str!("../../seccomp/tree.rules"),
        Filter::Shim => include_str!("../../seccomp/shim.rules"),
        Filter::Qemu => {
            concat!(include_str!("../../seccomp/qemu.rules"), include_str!("../../seccomp/program.rules"))
        }
        Filter::Firecracker => concat!(
            include_str!("../../seccomp/firecracker.rules"),
            include_str!("../../seccomp/program.rules")
        ),
        Filter::Mke2fs => {
            concat!(include_str!("../../seccomp/mke2fs.rules"), include_str!("../../seccomp/program.rules"))
        }
        Filter::Runsc => {
            concat!(include_str!("../../seccomp/runsc.rules"), include_str!("../../seccomp/workload.rules"))
        }
    };
    let set_id = if refuse_set_id { include_str!("../../seccomp/no-set-id.rules") } else { "" };
    let tracing = match debugging {
        Debugging::Refused => "",
        Debugging::Allowed => include_str!("../../seccomp/debugger.rules"),
        Debugging::ExceptCalls => concat!(
            include_str!("../../seccomp/no-call-tracing.rules"),
            include_str!("../../seccomp/debugger.rules")
        ),
    };
    [set_id, if refuse_root { include_str!("../../seccomp/not-root.rules") } else { "" }, tracing, own]
}

/// Who hears of refused calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hearer {
    Nobody,
    Listener,
    /// It must cancel each call that it hears of. Without one, they fail with ENOSYS. Only for a gVisor guest.
    Tracer,
    /// Nobody does. The listener is that of a second filter, which refuses nothing and shows the other calls.
    Learner,
    /// The listener hears of each call that would kill, which fails instead. Where there can be no listener, it kills.
    Examiner,
}

/// Whether this process could get a listener. Some container managers, and WSL2, have taken the only one.
pub fn can_listen() -> bool {
    let probe = || {
        let all = rules::Rules { default: rules::Action::Allow, rules: Vec::new() };
        let installed = bpf::compile(&all).ok().filter(|_| rustix::thread::set_no_new_privs(true).is_ok());
        installed.is_some_and(|program| install_seccomp_with_listener(&program).is_ok())
    };
    let is_unfiltered = rustix::thread::secure_computing_mode()
        .is_ok_and(|mode| mode == rustix::thread::SecureComputingMode::Disabled);
    // A filter stays with the thread that installed it.
    is_unfiltered
        || std::thread::Builder::new().spawn(probe).is_ok_and(|thread| thread.join().unwrap_or(false))
}

/// Which of a jail's calls go to its gate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gating {
    /// All that change a file, for a writable share.
    pub writes: bool,
    /// Renames, since a layer cannot move a directory of the host's by itself.
    pub renames: bool,
    /// Connections, where Landlock cannot keep them from the host's sockets.
    pub connects: bool,
}

impl Gating {
    pub(crate) fn is_any(self) -> bool {
        self != Self::default()
    }
}

fn parse(profile: Profile, gating: Gating) -> std::result::Result<rules::Rules, String> {
    let gated = [
        (gating.writes, include_str!("../../seccomp/gated.rules")),
        (gating.writes || gating.renames, "gate rename renameat renameat2"),
        (gating.connects, "gate connect"),
    ];
    let gated = gated.map(|(is_wanted, rules)| if is_wanted { rules } else { "" });
    Ok(rules::Rules::parse(&sources(profile))?.with_gate(rules::Rules::parse(&gated)?))
}

/// The filter of a jail that sends calls to its gate, and so cannot do without the listener.
pub(crate) struct GatedFilter(Vec<Instruction>);

impl GatedFilter {
    pub fn compile(profile: Profile, gating: Gating, hearer: Hearer) -> Result<Self> {
        let rules = parse(profile, gating).step("read the seccomp rules")?;
        let rules = if hearer == Hearer::Listener { rules } else { rules.unreported() };
        bpf::compile(&rules).map(Self).step("compile the seccomp rules")
    }

    /// Confines the calling thread, and returns the listener.
    pub fn install(self) -> Result<OwnedFd> {
        install_seccomp_with_listener(&self.0).step("install the gate's seccomp filter")
    }
}

/// Confines the calling thread, and all that it starts.
///
/// If asked, returns the descriptor for a [`Listener`], unless the kernel has none to give: it allows one
/// for each process, and some container managers have taken that. The verdicts are the same either way.
pub fn enforce(profile: Profile, hearer: Hearer) -> Result<Option<OwnedFd>> {
    let rules = rules::Rules::parse(&sources(profile)).step("read the seccomp rules")?;
    let compile = |rules: &rules::Rules| bpf::compile(rules).step("compile the seccomp rules");
    let failed = |error| {
        Failure::new("install the seccomp filter", error)
            .remedy("Cofferdam needs a kernel with CONFIG_SECCOMP_FILTER")
    };
    if hearer == Hearer::Learner {
        let program = compile(&rules.unreported())?;
        let listener = install_seccomp_with_listener(&compile(&narrow::watching())?).map_err(failed)?;
        return install_seccomp(&program).map(|()| Some(listener)).map_err(failed);
    }
    if matches!(hearer, Hearer::Listener | Hearer::Examiner) {
        let spared = (hearer == Hearer::Examiner).then(|| rules.sparing());
        match install_seccomp_with_listener(&compile(spared.as_ref().unwrap_or(&rules))?) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
            listener => return listener.map(Some).map_err(failed),
        }
    }
    let program = if hearer == Hearer::Tracer {
        bpf::for_tracer(compile(&rules)?)
    } else {
        compile(&rules.unreported())?
    };
    install_seccomp(&program).map(|()| None).map_err(failed)
}

/// A seccomp allowlist, from the files in `seccomp/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Filter {
    Workload,
    Proxy,
    Unpacker,
    Shim,
    Qemu,
    Firecracker,
    Runsc,
    Mke2fs,
    FrontEnd,
    Gateway,
    Gate,
    Tree,
}
