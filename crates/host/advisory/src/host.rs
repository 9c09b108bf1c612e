//! The kernel that a host runs, and the one that it would boot next.

use serde::Serialize;

use crate::judge::{judge, upgrade_commands};
use crate::kernel::{Kernel, Origin, System, split_banner};
use crate::list::{Advisory, List};
use crate::status::Status;
use crate::{Exposure, Reach, Root, dpkg, shown};

pub(crate) struct Host {
    pub running: Kernel,
    /// The newest installed kernel, if it is newer than the running one.
    waiting: Option<Kernel>,
}

impl Host {
    pub fn read(root: &Root) -> Self {
        let banner = root.read("proc/version").unwrap_or_default();
        let (release, build) = split_banner(&banner).unwrap_or_default();
        let release = root.read("proc/sys/kernel/osrelease").unwrap_or_else(|| release.into());
        let build = root.read("proc/sys/kernel/version").unwrap_or_else(|| build.into());
        let signature = root.read("proc/version_signature").unwrap_or_default();
        let os = root.read("etc/os-release").or_else(|| root.read("usr/lib/os-release")).unwrap_or_default();
        let field = |name| {
            let value = os.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
            value.unwrap_or_default().trim_matches(['"', '\'']).to_owned()
        };
        let images = dpkg::installed_images(&root.read("var/lib/dpkg/status").unwrap_or_default());
        let system = System { id: field("ID"), version: field("VERSION_ID"), images };

        let running = Kernel::identify(&release, &build, &signature, &system);
        let installed = system.images.iter().map(|image| Kernel::installed(image, &system));
        let waiting =
            installed.max_by(|a, b| a.rank().cmp(&b.rank())).filter(|it| it.rank() > running.rank());
        Self { running, waiting }
    }

    pub fn has_newer_kernel(&self) -> bool {
        self.waiting.is_some()
    }

    /// The most urgent first; among equals, the built-in ones.
    pub fn findings(&self, list: &List) -> Vec<Finding> {
        let advisories = list.advisories.iter().rev();
        let mut findings: Vec<_> = advisories.map(|(id, advisory)| self.finding(id, advisory)).collect();
        findings.sort_by_key(|finding| (finding.status, finding.tiers.container == Reach::Unknown));
        findings
    }

    fn finding(&self, id: &str, advisory: &Advisory) -> Finding {
        let mut verdict = judge(&self.running, advisory);
        let mended = self.waiting.as_ref().filter(|kernel| judge(kernel, advisory).status.is_safe());
        let remedy = match (verdict.status, mended, &self.running.origin) {
            (Status::Vulnerable, Some(kernel), _) => {
                verdict.status = Status::RebootNeeded;
                verdict.detail += &format!("; {kernel} is installed, but not booted");
                Some("run `sudo reboot`".into())
            }
            (Status::Vulnerable, ..) if !verdict.has_fix => Some(
                "keep hostile code off this host, and watch for a fix with `cofferdam doctor --update`"
                    .into(),
            ),
            (Status::Vulnerable, ..) => Some(upgrade_commands(&self.running).map_or_else(
                || "install the latest kernel of a maintained branch, then run `sudo reboot`".into(),
                |commands| format!("run `{commands}`"),
            )),
            (Status::Unknown, _, origin) => Some(String::from(match origin {
                Origin::Vendor => "check the vendor's advisories, and boot its latest kernel",
                Origin::Unreadable => "make /proc/version readable",
                Origin::Ubuntu(_) => "pass Ubuntu's OSV record of each CVE to `cofferdam doctor --update`",
                _ => "pass the kernel's own record of each CVE to `cofferdam doctor --update`",
            })),
            _ => None,
        };
        let tiers = advisory.exposure.clone().unwrap_or_default();
        Finding {
            id: shown(id),
            status: verdict.status,
            title: Some(shown(&advisory.title)).filter(|title| !title.is_empty()),
            detail: verdict.detail,
            exposure: tiers.to_string(),
            tiers,
            remedy,
        }
    }
}

/// How the running kernel stands on one advisory.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub id: String,
    pub status: Status,
    pub title: Option<String>,
    pub detail: String,
    /// `tiers` as a sentence.
    pub exposure: String,
    pub tiers: Exposure,
    pub remedy: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::fixture;

    fn status(banner: &str, images: &[(&str, &str)]) -> Status {
        let stanzas = images.iter().map(|(release, version)| {
            format!("Package: linux-image-{release}\nStatus: install ok installed\nVersion: {version}\n\n")
        });
        let files = [("proc/version", banner), ("var/lib/dpkg/status", &stanzas.collect::<String>())];
        let advisory = &List::built_in().unwrap().advisories["CVE-2026-99999"];
        Host::read(&fixture(&files).1).finding("", advisory).status
    }

    #[test]
    fn a_reboot_helps_only_if_the_kernel_that_would_boot_is_fixed() {
        let old = "Linux version 6.1.0-50-amd64 (a@b) #1 SMP Debian 6.1.176-1 (2026-07-02)";
        let fixed = ("6.1.0-55-amd64", "6.1.190-1");
        assert_eq!(status(old, &[fixed]), Status::RebootNeeded);
        assert_eq!(status(old, &[("6.1.0-50-amd64", "6.1.190-1")]), Status::RebootNeeded);
        assert_eq!(status(old, &[("6.12.113-custom", "6.12.113-1")]), Status::RebootNeeded);
        assert_eq!(status(old, &[("6.1.0-52-amd64", "6.1.180-1")]), Status::Vulnerable);
        assert_eq!(status(old, &[fixed, ("6.12.9+bpo-amd64", "6.12.9-1~bpo12+1")]), Status::Vulnerable);
        assert_eq!(status("Linux version 7.2.1 (a@b) #1", &[fixed]), Status::Vulnerable);
        assert_eq!(status("", &[fixed]), Status::Unknown);
    }
}
