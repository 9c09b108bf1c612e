//! What a process in the jail can read, write and reach.

use std::path::Path;

use cofferdam_jail::{Ending, Kind};
use cofferdam_policy::{Policy, printable};
use cofferdam_tiers::StandIn;
use cofferdam_wire::{Failure, Result};
use serde::Serialize;

use crate::launch::lines;
use crate::probes::survey::{Found, Use};
use crate::probes::{ARGUMENT, Line, SURVEY};

/// What is writable is also readable, and is listed once.
#[derive(Serialize)]
pub struct BlastRadius {
    pub subject: &'static str,
    pub read: Vec<String>,
    pub write: Vec<String>,
    pub reach: Vec<String>,
}

impl BlastRadius {
    /// The files are measured in the jail. What it can reach follows from the plan and the policy.
    pub(crate) fn measure(stand_in: &StandIn, policy: &Policy, workspace: &Path) -> Result<Self> {
        let mounts =
            stand_in.contents().filter(|entry| !matches!(entry.kind, Kind::File(_) | Kind::Symlink(_)));
        let stops = mounts.map(|entry| entry.path.to_string_lossy().into_owned());
        let (ending, output) = stand_in
            .run(&[ARGUMENT, SURVEY].map(String::from).into_iter().chain(stops).collect::<Vec<_>>())?;
        // The console keeps only an end, whose first line would be cut.
        if ending != Ending::Exited(0)
            || lines(&output).count() != output.split_inclusive(|byte| *byte == b'\n').count()
        {
            return Err(Failure::new(
                "survey the jail",
                format_args!("the probe {ending}, and its list is not whole"),
            ));
        }
        let subject = cofferdam_tiers::capabilities(policy.isolation).outer_process;
        let mut radius =
            Self { subject, read: Vec::new(), write: Vec::new(), reach: reach(stand_in, policy) };
        for line in lines(&output) {
            let Line::Found(Found(path, strongest @ (Use::Read | Use::Write))) = line else { continue };
            let list = if strongest == Use::Write { &mut radius.write } else { &mut radius.read };
            let path = Path::new(&path);
            list.extend((!stand_in.brought(path)).then(|| describe(stand_in, path, workspace)));
        }
        for list in [&mut radius.read, &mut radius.write] {
            list.sort_by_key(|name| {
                (name.contains(".so"), name.contains(" ("), name.starts_with("/etc"), name.clone())
            });
            list.dedup();
        }
        Ok(radius)
    }
}

fn describe(stand_in: &StandIn, path: &Path, workspace: &Path) -> String {
    let show = |path: &Path| printable(path.as_os_str().as_encoded_bytes(), 300);
    let inside = show(&Path::new("/").join(path.strip_prefix(stand_in.root()).unwrap_or(path)));
    match stand_in.contents().find(|entry| entry.path == path).map(|entry| &entry.kind) {
        Some(Kind::Host { source, .. }) if source == workspace => "the workspace".into(),
        Some(Kind::Host { .. }) if path.starts_with("/guest") => {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            format!(
                "this guest's {name}{}",
                if ["image", "work", "shares"].contains(&&*name) { " disk" } else { "" }
            )
        }
        Some(Kind::Host { source, .. }) => show(source),
        Some(Kind::Gated(share)) if share.source == workspace => "the workspace".into(),
        Some(Kind::Gated(share)) => show(&share.source),
        Some(Kind::Image(_)) => "the image (under a private layer)".into(),
        Some(_) => format!("{inside} (the jail's own)"),
        None => format!("{inside} (NOT IN THE PLAN)"),
    }
}

fn reach(stand_in: &StandIn, policy: &Policy) -> Vec<String> {
    let has_kvm = stand_in.contents().any(|entry| entry.path == Path::new("/dev/kvm"));
    let tier = cofferdam_tiers::capabilities(policy.isolation);
    let kernel = &*format!("the host's kernel, through {}", tier.outer_filter);
    let guards_sockets = tier.copies_shares || tier.has_landlock && cofferdam_jail::landlock_guards_sockets();
    let guards_streams = guards_sockets || tier.has_landlock && cofferdam_jail::can_listen();
    let fixed = [
        (true, kernel),
        (has_kvm, "KVM"),
        (tier.has_own_kernel, "the shim, which is jailed, through the guest's channel"),
        (tier.copies_shares, "the writable shares, through changes that pass the gate"),
        (!guards_streams, "any Unix socket in a shared directory"),
        (
            guards_streams && !guards_sockets,
            "a datagram socket that the host binds in a shared directory meanwhile",
        ),
        (policy.network.allow.is_empty(), "the proxy, which allows no host"),
    ];
    let hosts = policy.network.allow.iter().map(|rule| format!("{rule}, through the proxy"));
    fixed.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.into()).chain(hosts).collect()
}
