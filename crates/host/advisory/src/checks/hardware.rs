//! What the CPU and memory share between sandboxes, and whether they can run a virtual machine.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use super::{Outcome, ok, only_live, unreadable, warning};
use crate::{Root, shown, some_of};

const FLAWS: &str = "sys/devices/system/cpu/vulnerabilities";
const SMT: &str = "sys/devices/system/cpu/smt/active";
const KSM: &str = "sys/kernel/mm/ksm/run";
const CPUS: &str = "proc/cpuinfo";

pub(super) fn mitigations(root: &Root) -> Outcome {
    let command_line = root.read("proc/cmdline").unwrap_or_default();
    if command_line.split_whitespace().any(|word| word == "mitigations=off") {
        return warning("mitigations=off is on the kernel's command line", "remove it, and reboot");
    }
    let names = root.names(FLAWS);
    // A line can also read "Mitigation: ...; BHI: Vulnerable". Threads have a check of their own.
    let is_open = |name: &&String| {
        let text = root.read(&format!("{FLAWS}/{name}")).map(|text| text.to_lowercase());
        text.is_none_or(|text| {
            text.starts_with("unknown") || text.replace("smt vulnerable", "").contains("vulnerable")
        })
    };
    let open: Vec<_> = names.iter().filter(is_open).map(|name| shown(name)).collect();
    match (names.len(), open.len()) {
        (0, _) => unreadable(FLAWS),
        (known, 0) => ok(format!("none of {known} known CPU flaws is open")),
        _ => warning(
            format!("not fully mitigated: {}", some_of(open.iter().map(String::as_str))),
            "update the CPU's microcode and the kernel; in a virtual machine, ask its provider",
        ),
    }
}

pub(super) fn smt(root: &Root) -> Outcome {
    match root.read(SMT).as_deref() {
        Some("0") => ok("off"),
        Some("1") => warning(
            "on, so a sandbox can share a core, and its side channels, with other work",
            "where tenants distrust each other, boot with `nosmt`",
        ),
        _ => unreadable(SMT),
    }
}

pub(super) fn ksm(root: &Root) -> Outcome {
    let is_sharing = root.read("sys/kernel/mm/ksm/pages_shared").is_some_and(|count| count != "0");
    let remedy = "run `echo 2 | sudo tee /sys/kernel/mm/ksm/run`, and disable ksmtuned";
    match root.read(KSM).as_deref() {
        Some("1") => warning("on, so timing can reveal what another sandbox has in memory", remedy),
        Some("0") if is_sharing => warning("stopped, but pages are still merged", remedy),
        Some("0" | "2") => ok("off"),
        None if root.is_live() && root.has("sys/kernel/mm") && !root.has(KSM) => ok("not in this kernel"),
        _ => unreadable(KSM),
    }
}

/// That /dev/kvm opens proves nothing: without the CPU's support, a guest may never finish booting.
pub(super) fn kvm(root: &Root) -> Outcome {
    let facts = root.read(CPUS).unwrap_or_default();
    let Some(flags) = facts.lines().find(|line| line.starts_with("flags")) else { return unreadable(CPUS) };
    let Some(flag) = flags.split_whitespace().find(|flag| matches!(*flag, "vmx" | "svm")) else {
        return warning(
            "the CPU offers neither vmx nor svm, so the microvm tier is unavailable",
            "turn on virtualisation, or in a VM nested virtualisation",
        );
    };
    if !root.is_live() {
        return only_live(&format!("the CPU has {flag}, but files do not tell whether /dev/kvm opens"));
    }
    match File::options().read(true).write(true).open("/dev/kvm").and_then(|device| device.metadata()) {
        Err(error) => warning(
            format!("/dev/kvm: {error}"),
            "load the kvm_intel or kvm_amd module, and join the kvm group",
        ),
        Ok(node) if rustix::process::geteuid().is_root() && node.mode() & 0o066 == 0 => warning(
            "only root may open /dev/kvm, and the VMM is not root",
            "give it to the kvm group, with mode 0660",
        ),
        Ok(_) => ok(format!("the CPU has {flag}, and /dev/kvm opens")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Health::{Ok, Unknown, Warning};
    use crate::checks::health;

    #[test]
    fn a_partial_mitigation_is_open() {
        let path = format!("{FLAWS}/spectre_v2");
        for (text, expected) in [
            ("Not affected", Ok),
            ("Mitigation: Clear CPU buffers; SMT vulnerable", Ok),
            ("Mitigation: Retpolines; BHI: Vulnerable", Warning),
            ("Unknown: Dependent on hypervisor status", Warning),
        ] {
            assert_eq!(health(mitigations, &[(&path, text)]), expected, "{text}");
        }
        assert_eq!(health(mitigations, &[("proc/cmdline", "ro mitigations=off")]), Warning);
    }

    #[test]
    fn sharing_is_a_warning() {
        assert_eq!(["0", "1", "x"].map(|text| health(smt, &[(SMT, text)])), [Ok, Warning, Unknown]);
        assert_eq!(["0", "1", "2"].map(|text| health(ksm, &[(KSM, text)])), [Ok, Warning, Ok]);
        assert_eq!(health(ksm, &[(KSM, "0"), ("sys/kernel/mm/ksm/pages_shared", "9")]), Warning);
    }

    #[test]
    fn a_device_without_the_cpu_flag_is_not_kvm() {
        assert_eq!(health(kvm, &[(CPUS, "flags\t: fpu svm_lock"), ("dev/kvm", "")]), Warning);
        assert_eq!(health(kvm, &[(CPUS, "flags\t: fpu svm")]), Unknown);
    }
}
