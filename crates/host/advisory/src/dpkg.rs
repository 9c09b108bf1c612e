//! Package versions, and the kernels that dpkg has installed.

use std::cmp::Ordering;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::shown;
use crate::version::{Branch, Version};

/// A well-formed version, in dpkg's order. It is plain ASCII, so it is safe to print.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct PackageVersion(String);

impl PackageVersion {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (epoch, rest) = text.split_once(':').unwrap_or(("0", text));
        let is_valid = text.len() <= 100
            && !epoch.is_empty()
            && epoch.bytes().all(|byte| byte.is_ascii_digit())
            && rest.starts_with(|first: char| first.is_ascii_digit())
            && !rest.ends_with('-')
            && rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".+-~".contains(&byte));
        is_valid
            .then(|| Self(text.into()))
            .ok_or_else(|| format!("`{}` is not a package version", shown(text)))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn branch(&self) -> Option<Branch> {
        Version::leading(&self.0).map(|version| version.branch)
    }
}

impl TryFrom<String> for PackageVersion {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text)
    }
}

impl Ord for PackageVersion {
    fn cmp(&self, other: &Self) -> Ordering {
        deb_version::compare_versions(&self.0, &other.0)
    }
}

impl PartialOrd for PackageVersion {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for PackageVersion {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for PackageVersion {}

impl fmt::Display for PackageVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A package that holds a bootable kernel.
#[derive(Debug)]
pub(crate) struct Image {
    /// What `uname -r` prints once it is booted.
    pub release: String,
    pub version: PackageVersion,
    /// The source package that advisories name, which for a signed image is the one that was signed.
    pub source: Option<String>,
}

pub(crate) fn installed_images(status: &str) -> Vec<Image> {
    status.split("\n\n").filter_map(image).collect()
}

fn image(stanza: &str) -> Option<Image> {
    let field =
        |name| stanza.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()));
    let name = field("Package")?.strip_prefix("linux-image-")?;
    let release = name.trim_start_matches("unsigned-").trim_end_matches("-unsigned");
    // A metapackage such as linux-image-6.12-amd64 names only a branch.
    let after_branch = release.strip_prefix(&Version::leading(release)?.branch.to_string())?;
    let is_image = after_branch.starts_with(['.', '+']) || after_branch.starts_with("-rc");
    let is_extra = ["-dbg", "-dbgsym"].iter().any(|suffix| release.ends_with(suffix));
    // Until it is configured, it has no initramfs and the boot loader does not list it.
    if !is_image || is_extra || !field("Status")?.ends_with(" ok installed") {
        return None;
    }
    let source = field("Source").and_then(|source| source.split(' ').next());
    Some(Image {
        release: release.into(),
        version: PackageVersion::parse(field("Version")?).ok()?,
        source: source.map(|source| source.replacen("-signed", "", 1)),
    })
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    // Few distinct characters, so that pairs often differ only late.
    const PART: &str = "[019ab.+~]{0,3}(-[01a.+~]{1,3}){0,2}";

    proptest! {
        #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn the_order_is_dpkgs(epochs in ["(0:|1:|00:){0,1}", "(0:|1:){0,1}"], start in "[01][01.~]{0,2}", ends in [PART, PART]) {
            let [a, b] = [0, 1].map(|side| format!("{}{start}{}", epochs[side], ends[side]));
            let relation = match PackageVersion::parse(&a).unwrap().cmp(&PackageVersion::parse(&b).unwrap()) {
                Ordering::Less => "lt",
                Ordering::Equal => "eq",
                Ordering::Greater => "gt",
            };
            let dpkg = Command::new("dpkg").args(["--compare-versions", &a, relation, &b]).status().unwrap();
            prop_assert!(dpkg.success(), "dpkg denies {a} {relation} {b}");
        }
    }

    #[test]
    fn malformed_versions_are_refused() {
        for text in ["", "a1", ":1", "x:1", "1-", "1 2", "1é2", "1\x1b", "<unfixed>"] {
            assert!(PackageVersion::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_configured_images_count() {
        let status = [
            ("linux-image-6.1.0-50-amd64", "hold ok installed"),
            ("linux-image-6.12.9+deb13-amd64-unsigned", "install ok installed"),
            ("linux-image-unsigned-6.8.0-45-generic", "install ok installed"),
            ("linux-image-6.1.0-51-amd64", "deinstall ok config-files"),
            ("linux-image-6.1.0-52-amd64", "install ok unpacked"),
            ("linux-image-6.1.0-53-amd64", "install reinstreq half-installed"),
            ("linux-image-6.1.0-54-amd64-dbg", "install ok installed"),
            ("linux-image-6.12-amd64", "install ok installed"),
            ("linux-image-amd64", "install ok installed"),
            ("linux-headers-6.1.0-55-amd64", "install ok installed"),
        ]
        .map(|(name, status)| format!("Package: {name}\nStatus: {status}\nVersion: 1\n"));
        let releases: Vec<_> =
            installed_images(&status.join("\n")).into_iter().map(|it| it.release).collect();
        assert_eq!(releases, ["6.1.0-50-amd64", "6.12.9+deb13-amd64", "6.8.0-45-generic"]);
    }
}
