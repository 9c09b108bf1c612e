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

/// Reads the cluster's settings, and then leaves this process only the files that its client reads again, and the
/// `certificates` that a reload does. Call it before any thread starts.
pub(super) fn confine(certificates: &[&Path]) -> Result<Config> {
    let runtime = tokio::runtime::Builder::new_current_thread().build().step("confine the gateway")?;
    let config = { runtime }.block_on(Cluster::find())?;
    let own = &config.auth_info;
    let named =
        [&own.token_file, &own.client_certificate, &own.client_key].into_iter().flatten().map(Path::new);
    let named =
        named.chain(config.root_cert_file.as_deref()).chain(certificates.iter().copied()).map(|file| {
            // Kubernetes replaces the files in a volume of its own, so a rule for one of them would lapse.
            file.parent().filter(|volume| volume.join("..data").exists()).unwrap_or(file)
        });
    let mut readable: Vec<PathBuf> = named.chain(SYSTEM.map(Path::new)).map(Into::into).collect();
    for paths in ["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter().filter_map(std::env::var_os) {
        readable.extend(std::env::split_paths(&paths));
    }
    cofferdam_jail::confine_in_place(
        Filter::Gateway,
        &cofferdam_jail::Reach { readable, ..Default::default() },
    )
    .map(|()| config)
}
