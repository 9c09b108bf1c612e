//! What a microVM needs of the host, and how to get all that is missing.

use cofferdam_blueprint::{Program, Spec};
use cofferdam_wire::{Failure, Result};

use super::vmm::{Monitor, check_kvm};

/// By a name in `/etc/os-release`: the command that installs packages, and the one that has QEMU.
const DISTRIBUTIONS: [(&str, &str, &str); 6] = [
    ("debian", "apt install", "qemu-system-x86"),
    ("fedora", "dnf install", "qemu-system-x86-core"),
    ("arch", "pacman -S", "qemu-system-x86"),
    ("suse", "zypper install", "qemu-x86 qemu-microvm"),
    ("alpine", "apk add", "qemu-system-x86_64"),
    ("nixos", "nix-env -f '<nixpkgs>' -iA", "qemu_kvm"),
];

/// The command that installs what is missing, on the distribution that `release` describes.
fn command(release: &str, lacks_vmm: bool, lacks_e2fsprogs: bool) -> String {
    let lines = release.lines().filter_map(|line| line.strip_prefix("ID=").or(line.strip_prefix("ID_LIKE=")));
    let names: Vec<_> = lines.flat_map(|names| names.trim_matches(['"', '\'']).split(' ')).collect();
    let known = names.iter().find_map(|name| DISTRIBUTIONS.iter().find(|(known, ..)| known == name));
    // RHEL's and Amazon's QEMU has no `microvm` machine.
    let has_qemu = !names.iter().any(|name| ["rhel", "amzn"].contains(name));
    let qemu = known.map_or("QEMU", |(.., package)| package);
    let e2fsprogs = if names.contains(&"alpine") { "e2fsprogs e2fsprogs-extra" } else { "e2fsprogs" };
    let packages: Vec<_> = [(lacks_vmm && has_qemu, qemu), (lacks_e2fsprogs, e2fsprogs)]
        .iter()
        .filter(|(lacks, _)| *lacks)
        .map(|(_, name)| *name)
        .collect();
    let install = (!packages.is_empty()).then(|| match known {
        Some((_, install, _)) => format!("run `{install} {}` as root", packages.join(" ")),
        None => format!("install {}", packages.join(" and ")),
    });
    let firecracker = (lacks_vmm && !has_qemu).then(|| "put a release of Firecracker on PATH".to_owned());
    install.into_iter().chain(firecracker).collect::<Vec<_>>().join(", and ")
}

/// One message names everything that is missing.
pub(super) fn check_host(spec: &Spec) -> Result<()> {
    let untrusted = cofferdam_blueprint::untrusted(&spec.policy, spec.workspace.as_deref());
    let (vmm, kvm) = (Monitor::find(spec, &untrusted)?, if spec.emulate { Ok(()) } else { check_kvm() });
    let tools = ["mke2fs", "debugfs"].into_iter().filter(|name| Program::find(name, &untrusted).is_none());
    let absent: Vec<_> = vmm.as_ref().err().copied().into_iter().chain(tools).collect();
    if absent.is_empty() {
        return kvm;
    }
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let lacks_e2fsprogs = absent.len() > usize::from(vmm.is_err());
    let remedy = match spec.policy.vmm == Some(cofferdam_policy::Vmm::Firecracker) && vmm.is_err() {
        true => command(&format!("{release}\nID_LIKE=rhel"), true, lacks_e2fsprogs),
        false => command(&release, vmm.is_err(), lacks_e2fsprogs),
    };
    let failure = Failure::new("start a microVM", format_args!("PATH has no {}", absent.join(", and no ")))
        .remedy(remedy);
    Err(match kvm {
        Ok(()) => failure,
        Err(kvm) => failure.detail(&format!("\ncofferdam: {kvm}")),
    })
}

#[cfg(test)]
mod tests {
    use super::command;

    #[test]
    fn each_distribution_gets_its_own_packages() {
        let both = |release| command(release, true, true);
        assert_eq!(both("ID=ubuntu\nID_LIKE=debian"), "run `apt install qemu-system-x86 e2fsprogs` as root");
        assert_eq!(command("ID=fedora", true, false), "run `dnf install qemu-system-x86-core` as root");
        assert_eq!(
            both("ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\""),
            "run `dnf install e2fsprogs` as root, and put a release of Firecracker on PATH"
        );
        assert_eq!(both("ID=other"), "install QEMU and e2fsprogs");
    }
}
