//! Seccomp allowlists: the rules in `seccomp/`, compiled and installed.

mod bpf;
mod rules;
#[cfg(test)]
mod tests;

use cofferdam_wire::{Result, Step};

use crate::plan::Filter;

fn sources(filter: Filter, refuse_set_id: bool) -> [&'static str; 2] {
    let own = match filter {
        Filter::Workload => include_str!("../../seccomp/workload.rules"),
        Filter::Proxy => include_str!("../../seccomp/proxy.rules"),
        Filter::Unpacker => include_str!("../../seccomp/unpacker.rules"),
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
    [if refuse_set_id { include_str!("../../seccomp/no-set-id.rules") } else { "" }, own]
}

/// Confines the calling thread, and all that it starts.
pub fn enforce(filter: Filter, refuse_set_id: bool) -> Result<()> {
    let rules = rules::Rules::parse(&sources(filter, refuse_set_id)).step("read the seccomp rules")?;
    let program = bpf::compile(&rules).step("compile the seccomp rules")?;
    let installed = cofferdam_sys::confine::install_seccomp(&program).step("install the seccomp filter");
    installed.map_err(|error| error.remedy("Cofferdam needs a kernel with CONFIG_SECCOMP_FILTER"))
}
