//! Choosing and downloading a cloud kernel on a host that has apt.

use std::fs;
use std::process::{Command, Stdio};

use cofferdam_wire::{Failure, Result, Step};

use crate::Prepared;
use crate::image::is_version;

const IMAGE: &str = "linux-image-";
const BY_HAND: &str = "pass a Debian or Ubuntu kernel package, or a kernel file with --modules DIR";

/// Finds one of apt's programs by its name.
pub type Find<'a> = &'a dyn Fn(&str) -> Option<Command>;

/// A kernel that apt can download.
pub struct Offer {
    pub version: String,
    /// No other branch is on offer, so one kernel bug may reach both guest and host.
    pub shares_host_branch: bool,
}

impl Offer {
    /// Picks among the maintained kernels: those that the distribution's metapackages depend on.
    pub fn choose(find: Find<'_>) -> Result<Self> {
        let host = fs::read_to_string("/proc/sys/kernel/osrelease").step("read the host's kernel version")?;
        let names = run(program(find, "apt-cache")?.args(["pkgnames", IMAGE]))?;
        let metapackages: Vec<_> = names.lines().filter(|name| is_metapackage(name)).collect();
        let packages = if metapackages.is_empty() { Vec::new() } else { dependencies(find, &metapackages)? };
        let versions = packages.iter().filter_map(|name| name.strip_prefix(IMAGE));
        Self::best(versions.filter(|version| is_version(version)), &host).ok_or_else(|| {
            Failure::new("find a kernel to download", "apt knows no cloud kernel")
                .remedy(format!("run `apt-get update`, or {BY_HAND}"))
        })
    }

    fn best<'a>(versions: impl Iterator<Item = &'a str>, host: &str) -> Option<Self> {
        let is_apart = |version| numbers(version).take(2).ne(numbers(host).take(2));
        let version =
            versions.max_by_key(|version| (is_apart(version), numbers(version).collect::<Vec<_>>()))?;
        Some(Self { version: version.into(), shares_host_branch: !is_apart(version) })
    }

    /// Downloads to a temporary directory. It installs nothing, and apt checks the archive's signature.
    /// `progress` hears now and then how many bytes have come.
    pub fn download(&self, find: Find<'_>, progress: impl Fn(u64)) -> Result<Prepared> {
        let image = format!("{IMAGE}{}", self.version);
        // Some distributions keep the modules, or the kernel itself, in a package of their own.
        let parts = ["modules", "binary"].map(|part| format!("linux-{part}-{}", self.version));
        let parts = dependencies(find, &[&image])?.into_iter().filter(|name| parts.contains(name));
        let directory = tempfile::tempdir().step("make a temporary directory")?;
        let mut command = program(find, "apt-get")?;
        command.args(["-qq", "download", &image]).args(parts).current_dir(directory.path());
        std::thread::scope(|scope| {
            let download = scope.spawn(|| run(&mut command));
            while !download.is_finished() {
                let files = fs::read_dir(directory.path()).into_iter().flatten().flatten();
                progress(files.flat_map(|file| file.metadata()).map(|file| file.len()).sum());
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
            download.join().unwrap_or(Ok(String::new()))
        })?;
        let packages: Vec<_> = fs::read_dir(directory.path())
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .step("read the downloaded kernel")?;
        Prepared::from_packages(&packages)
    }
}

/// Debian's `cloud-amd64` and `6.12-cloud-amd64`, and Ubuntu's `virtual` and `virtual-hwe-24.04`.
fn is_metapackage(name: &str) -> bool {
    let is_series = |text: &str| {
        text.split_once('.')
            .is_some_and(|(major, minor)| [major, minor].iter().all(|n| n.parse::<u8>().is_ok()))
    };
    name.strip_prefix(IMAGE).is_some_and(|flavour| {
        matches!(flavour, "cloud-amd64" | "virtual")
            || flavour.strip_suffix("-cloud-amd64").is_some_and(is_series)
            || flavour.strip_prefix("virtual-hwe-").is_some_and(is_series)
    })
}

fn numbers(version: &str) -> impl Iterator<Item = u64> {
    version.split(|character: char| !character.is_ascii_digit()).filter_map(|number| number.parse().ok())
}

/// What the versions that apt would install depend on.
fn dependencies(find: Find<'_>, packages: &[&str]) -> Result<Vec<String>> {
    let records = run(program(find, "apt-cache")?.args(["show", "--no-all-versions"]).args(packages))?;
    let lists = records.lines().filter_map(|line| line.strip_prefix("Depends:"));
    let names =
        lists.flat_map(|list| list.split([',', '|'])).filter_map(|item| item.split_whitespace().next());
    Ok(names.map(String::from).collect())
}

fn program(find: Find<'_>, name: &str) -> Result<Command> {
    find(name)
        .ok_or_else(|| Failure::new("download a kernel", format!("this host has no {name}")).remedy(BY_HAND))
}

fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output =
        command.env("LC_ALL", "C").stdin(Stdio::null()).output().step(format_args!("run {program}"))?;
    if !output.status.success() {
        let complaints = String::from_utf8_lossy(&output.stderr);
        let complaint = complaints.lines().find_map(|line| line.strip_prefix("E: "));
        let cause =
            format!("{program} failed: {}", complaint.map_or(output.status.to_string(), String::from));
        return Err(
            Failure::new("download a kernel", cause).remedy(format!("run `apt-get update`, or {BY_HAND}"))
        );
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_branch_that_is_not_the_hosts_wins() {
        let versions = ["6.1.0-9-cloud-amd64", "6.12.9+deb12-cloud-amd64", "6.1.0-59-cloud-amd64"];
        let best = |count, host| Offer::best(versions.into_iter().take(count), host).unwrap();
        assert_eq!(best(3, "7.0.1\n").version, versions[1]);
        assert_eq!(best(3, "6.1.0-3-amd64").version, versions[1]);
        assert_eq!(best(3, "6.12.1").version, versions[2]);
        assert!(best(1, "6.1.7").shares_host_branch && !best(1, "6.12.1").shares_host_branch);
    }

    #[test]
    fn only_metapackages_mark_a_branch_as_maintained() {
        let is = |flavour| is_metapackage(&format!("{IMAGE}{flavour}"));
        assert!(["cloud-amd64", "6.12-cloud-amd64", "virtual", "virtual-hwe-24.04"].into_iter().all(is));
        assert!(!["6.1.0-59-cloud-amd64", "cloud-amd64-dbg", "virtual-hwe-24.04-edge"].into_iter().any(is));
    }
}
