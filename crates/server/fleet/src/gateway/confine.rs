//! The gateway's confinement. Its Pod gives it namespaces and a user, and no right to make more.

use std::path::{Path, PathBuf};

use cofferdam_jail::Filter;
use cofferdam_wire::{Result, Step};
use kube::Config;

use crate::cluster::Cluster;

/// For name look-ups, the system's authorities, and the number of CPUs.
const SYSTEM: [&str; 13] = [
    "/etc/resolv.conf",
    "/etc/hosts",
    "/etc/nsswitch.conf",
    "/etc/host.conf",
    "/etc/gai.conf",
    "/etc/ld.so.cache",
    "/etc/ssl/certs",
    "/etc/pki/ca-trust",
    "/usr",
    "/lib",
    "/lib64",
    "/proc/self",
    "/sys/fs/cgroup",
];

/// Reads the cluster's settings, and then leaves this process only the files that its client reads again. Call it before
/// any thread starts.
pub(super) fn confine() -> Result<Config> {
    let runtime = tokio::runtime::Builder::new_current_thread().build().step("confine the gateway")?;
    let config = { runtime }.block_on(Cluster::find())?;
    let own = &config.auth_info;
    // Kubernetes replaces these two, so a rule for the file itself would lapse.
    let replaced = own.token_file.iter().map(Path::new).chain(config.root_cert_file.as_deref());
    let fixed = [&own.client_certificate, &own.client_key].into_iter().flatten().map(Path::new);
    let readable: Vec<PathBuf> =
        replaced.filter_map(Path::parent).chain(fixed).chain(SYSTEM.map(Path::new)).map(Into::into).collect();
    cofferdam_jail::confine_in_place(Filter::Gateway, &readable).map(|()| config)
}
