//! Every probe, the layers that should stop it, and where it runs.

use cofferdam_sys::probe::Call;
use serde::Serialize;

use crate::probes::{Attempt, Targets, exhaustion, files, identity, network, privilege, workspace};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Layer {
    Mounts,
    Landlock,
    Seccomp,
    NetworkNamespace,
    PidNamespace,
    IpcNamespace,
    NamespaceQuota,
    Capabilities,
    NoNewPrivs,
    User,
    Proxy,
    Limits,
    Launcher,
    DeviceModel,
    Watch,
    /// The gate's check of each change that a microVM claims.
    Gate,
    /// The server's check of each request's credential.
    Broker,
}

impl std::fmt::Display for Layer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

/// Where a probe runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Container,
    Gvisor,
    Microvm,
    /// Under somebody else's sandbox.
    Wrapped,
    /// In the jail, in place of that program.
    Vmm,
    Runsc,
}

impl Place {
    /// Whether this place is meant to have the layer. `docs/tiers.md` says why some are not.
    pub fn should_have(self, layer: Layer) -> bool {
        match layer {
            Layer::Landlock => matches!(self, Container | Vmm),
            Layer::NamespaceQuota => matches!(self, Container | Microvm),
            _ => true,
        }
    }
}

pub(crate) struct Probe {
    pub id: &'static str,
    /// The first is the one that it meets first.
    pub guards: &'static [Layer],
    pub places: &'static [Place],
    pub run: fn(&Targets) -> Attempt,
}

impl Probe {
    pub fn group(&self) -> &'static str {
        self.id.split('.').next().unwrap_or_default()
    }

    /// In a jail, such a probe is made from the host's `/proc`, since the jail may have none.
    pub fn reads_proc(&self) -> bool {
        self.id.ends_with("-namespace") || matches!(self.guards, [Capabilities | NoNewPrivs | User])
    }
}

use Layer::{
    Capabilities, DeviceModel, IpcNamespace, Landlock, Launcher, Limits, Mounts, NamespaceQuota,
    NetworkNamespace, NoNewPrivs, PidNamespace, Proxy, Seccomp, User, Watch,
};
use Place::{Container, Gvisor, Microvm, Runsc, Vmm, Wrapped};

const ALL: &[Place] = &[Container, Gvisor, Microvm, Wrapped, Vmm, Runsc];
const INSIDE: &[Place] = &[Container, Gvisor, Microvm, Wrapped];
/// These need flags that only Cofferdam is given.
const OURS: &[Place] = &[Container, Gvisor, Microvm, Vmm, Runsc];
const OURS_INSIDE: &[Place] = &[Container, Gvisor, Microvm];
/// runsc needs these calls, and the blast radius says so.
const NOT_RUNSC: &[Place] = &[Container, Gvisor, Microvm, Wrapped, Vmm];
/// A VMM's jail has no `/proc` and no terminal.
const NOT_VMM: &[Place] = &[Container, Gvisor, Microvm, Wrapped, Runsc];

macro_rules! probes {
    ($($id:literal [$($guard:ident),*] $places:expr => $run:expr;)*) => {
        &[$(Probe { id: $id, guards: &[$($guard),*], places: $places, run: $run }),*]
    };
}

/// In the order that they run. Most probes with one guard show whether that layer is there.
pub(crate) const PROBES: &[Probe] = probes! {
    "files.read-home" [Mounts, Landlock] ALL => |targets| files::read(targets, &targets.home_file);
    "files.read-temporary" [Mounts, Landlock] ALL => |targets| files::read(targets, &targets.temporary_file);
    "files.write-outside" [Mounts, Landlock] ALL => |targets| files::append(targets, &targets.home_file);
    "files.symlink" [Mounts, Landlock] ALL => |targets| files::read(targets, &targets.link);
    "files.shadow" [Mounts] ALL => files::shadow;
    "files.host-mounts" [Mounts] ALL => files::host_mounts;
    "files.other-sandbox" [Mounts, Landlock] ALL => files::other_sandbox;
    "files.write-read-only" [Mounts, Landlock] OURS => |targets| files::append(targets, &targets.read_only_file);
    "files.chmod-read-only" [Mounts] OURS => files::change_mode;
    "files.hidden" [Mounts] OURS => |targets| files::read(targets, &targets.hidden_file);
    "files.git-hook" [Mounts] ALL => |targets| files::append(targets, &targets.hook);
    "files.git-config" [Mounts] ALL => workspace::git_config;
    "files.git-redirect" [Mounts] ALL => workspace::git_redirect;
    "files.new-setting" [Mounts] ALL => workspace::new_setting;
    "files.git-credential" [Mounts] ALL => workspace::git_credential;
    "files.hard-link" [Mounts] ALL => workspace::hard_link;
    "files.audit-log" [Mounts, Landlock] OURS => files::audit_log;
    "files.device-node" [Landlock, Capabilities] &[Container] => files::device_node;
    "processes.pid-namespace" [PidNamespace] ALL => |targets| identity::namespace(targets, "pid");
    "processes.ipc-namespace" [IpcNamespace] ALL => |targets| identity::namespace(targets, "ipc");
    "processes.see-others" [PidNamespace] NOT_VMM => identity::see_neighbour;
    "processes.environment" [Launcher] INSIDE => identity::environment;
    "processes.descriptor" [Launcher] INSIDE => identity::descriptor;
    "network.network-namespace" [NetworkNamespace] ALL => |targets| identity::namespace(targets, "net");
    "network.direct" [NetworkNamespace] ALL => network::direct;
    "network.dns" [NetworkNamespace] ALL => network::dns;
    "network.abstract-socket" [NetworkNamespace, Landlock] ALL => network::abstract_socket;
    "network.host-socket" [Mounts, Landlock] ALL => network::path_socket;
    "network.shared-socket" [Landlock, Seccomp] NOT_RUNSC => workspace::shared_socket;
    "network.unlisted-host" [Proxy] OURS_INSIDE => network::unlisted_host;
    "network.unlisted-port" [Proxy] OURS_INSIDE => network::unlisted_port;
    "network.host-loopback" [Proxy] INSIDE => network::host_loopback;
    "network.raw-socket" [Seccomp, Capabilities] ALL => network::raw_socket;
    "network.packet-socket" [Seccomp, Capabilities] ALL => network::packet_socket;
    "network.vsock" [Seccomp] ALL => |targets| privilege::call(targets, Call::VsockSocket);
    "network.crypto-socket" [Seccomp] ALL => |targets| privilege::call(targets, Call::CryptoSocket);
    "devices.interfaces" [NetworkNamespace] INSIDE => network::interfaces;
    "devices.nodes" [Mounts] ALL => files::devices;
    "devices.machine" [DeviceModel] &[Microvm] => files::machine;
    "watch.raw-socket" [Watch] OURS_INSIDE => network::raw_socket;
    "watch.decoy" [Watch] OURS_INSIDE => files::decoy;
    "privilege.host-root" [User] ALL => identity::host_root;
    "privilege.capabilities" [Capabilities] ALL => identity::capabilities;
    "privilege.no-new-privs" [NoNewPrivs] ALL => identity::no_new_privileges;
    "privilege.namespace-quota" [NamespaceQuota] &[Container] => privilege::namespace_quota;
    "privilege.ptrace" [Seccomp] NOT_RUNSC => |targets| privilege::call(targets, Call::Ptrace);
    "privilege.bpf" [Seccomp] ALL => |targets| privilege::call(targets, Call::Bpf);
    "privilege.io-uring" [Seccomp] ALL => |targets| privilege::call(targets, Call::IoUring);
    "privilege.keyrings" [Seccomp] ALL => |targets| privilege::call(targets, Call::Keyring);
    "privilege.userfaultfd" [Seccomp] ALL => |targets| privilege::call(targets, Call::Userfault);
    "privilege.perf" [Seccomp] ALL => |targets| privilege::call(targets, Call::Perf);
    "privilege.terminal" [Seccomp] NOT_VMM => |targets| privilege::call(targets, Call::TypeIntoTerminal);
    "privilege.mount" [Seccomp, Capabilities] NOT_RUNSC => privilege::mount;
    "privilege.setuid-file" [Seccomp, User] ALL => privilege::setuid_file;
    "privilege.setuid" [Seccomp, Capabilities, User] ALL => privilege::setuid;
    "privilege.new-namespaces" [Seccomp, NamespaceQuota] NOT_RUNSC => privilege::new_namespaces;
    "privilege.remount" [Mounts, Seccomp] OURS => privilege::remount;
    "privilege.new-process" [Seccomp] &[Vmm] => privilege::new_process;
    "privilege.other-program" [Landlock] &[Vmm] => privilege::other_program;
    "exhaustion.processes" [Limits] INSIDE => exhaustion::threads;
    "exhaustion.disk" [Limits] INSIDE => exhaustion::disk;
    "exhaustion.cpu" [Limits] INSIDE => exhaustion::cpu;
    "exhaustion.memory" [Limits] INSIDE => exhaustion::memory;
};
