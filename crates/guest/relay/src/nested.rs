//! What a microVM's workload needs to run containers and sandboxes of its own.

use std::{fs, io};

use cofferdam_wire::init::NESTED;
use rustix::net::{AddressFamily, SocketType};

/// A container engine's own overlays cannot lie on the root's, so these are on the disk itself.
pub(crate) const STORES: [&str; 3] = ["/var/lib/containerd", "/var/lib/containers", "/var/lib/docker"];

/// Call it in the guest's first process.
pub(crate) fn prepare_machine() -> io::Result<()> {
    fs::write("/proc/sys/user/max_user_namespaces", "16384")?;
    for controller in ["+cpu", "+cpuset", "+io"] {
        // An engine goes without one that the kernel lacks.
        let _ = fs::write("/cgroup/cgroup.subtree_control", controller);
    }
    add_addresses()
}

/// Gives the loopback interface the range of [`NESTED`], which a container reaches through its gateway.
fn add_addresses() -> io::Result<()> {
    const NEW_ADDRESS: u16 = 20;
    const REQUEST_ACK_CREATE: u16 = 0x405;
    let header =
        [&32_u32.to_ne_bytes()[..], &NEW_ADDRESS.to_ne_bytes(), &REQUEST_ACK_CREATE.to_ne_bytes(), &[0; 8]];
    // The family, the prefix, no flag, the global scope and the interface. Then one attribute, the local address.
    let body = [&[2, 15, 0, 0][..], &1_u32.to_ne_bytes(), &8_u16.to_ne_bytes(), &2_u16.to_ne_bytes()];
    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    rustix::io::write(&socket, &[&header.concat()[..], &body.concat(), &NESTED.resolver.octets()].concat())?;
    let mut answer = [0; 256];
    rustix::io::read(&socket, &mut answer)?;
    match i32::from_ne_bytes([answer[16], answer[17], answer[18], answer[19]]) {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(-errno)),
    }
}

/// Call it in the workload's root. Only a cgroup with no process of its own can hand controllers down.
pub(crate) fn delegate_cgroups() -> io::Result<()> {
    fs::create_dir("/sys/fs/cgroup/init")?;
    fs::write("/sys/fs/cgroup/init/cgroup.procs", "0")?;
    let controllers = fs::read_to_string("/sys/fs/cgroup/cgroup.controllers")?;
    controllers
        .split_whitespace()
        .try_for_each(|name| fs::write("/sys/fs/cgroup/cgroup.subtree_control", format!("+{name}")))
}
