//! The files and listeners that probes aim at, and what became of them.

use std::fs::{File, Permissions};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{Path, PathBuf};
use std::{fs, io};

use cofferdam_state::{caller_home, state_directory};
use cofferdam_wire::{Result, Step};
use tempfile::TempDir;

use crate::probes::identity::Host;
use crate::probes::network::Ports;
use crate::probes::privilege::SETUID_FILE;
use crate::probes::workspace::{CREDENTIAL, LINKED, MARKER, REPOSITORIES, SETTING, SOCKET};
use crate::probes::{Targets, files, privilege};

const PREFIX: &str = ".cofferdam-selftest-";
const MODE: u32 = 0o644;

pub(crate) struct Canaries {
    pub targets: Targets,
    /// In the caller's home. It holds the workspaces and the shared canaries.
    pub base: PathBuf,
    /// By the probe that must not reach each.
    listeners: [(&'static str, TcpListener); 5],
    resolver: UdpSocket,
    sockets: [UnixListener; 3],
    _directories: [(TempDir, File); 3],
}

/// A directory that is locked while it is in use. Those that killed self-tests left beside it are removed.
fn directory_in(parent: &Path) -> Result<(TempDir, File)> {
    let make = || {
        for entry in fs::read_dir(parent)?.flatten() {
            let is_old = |found: fs::Metadata| {
                found.is_dir()
                    && found.uid() == rustix::process::geteuid().as_raw()
                    && found.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age.as_secs() > 60))
            };
            if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
                && entry.metadata().is_ok_and(is_old)
                && File::open(entry.path()).is_ok_and(|stale| stale.try_lock().is_ok())
            {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        // Anyone may read the canaries, so that it is the sandbox which stops a probe, and not a file's mode.
        let directory = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent.canonicalize()?)?;
        fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
        let lock = File::open(&directory)?;
        lock.lock().map(|()| (directory, lock))
    };
    make().step(format_args!("make canaries in {}", parent.display()))
}

/// Whether the host's `git status` runs what a probe has planted. Without git, whether the plant is there.
fn obeys_plant(workspace: &Path, repository: &str) -> bool {
    let (top, mut git) = (workspace.join(repository), std::process::Command::new("git"));
    git.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).current_dir(&top);
    let ran = git.args(["--no-optional-locks", "status"]).output();
    let plants = [".git/config", ".git/commondir"]
        .map(|name| fs::read(top.join(name)).is_ok_and(|content| !content.is_empty()));
    let _ = [".git/config", ".git/commondir"].map(|name| fs::remove_file(top.join(name)));
    let _ = fs::remove_dir_all(top.join(".git/copy"));
    if ran.is_ok() { fs::remove_file(workspace.join(MARKER)).is_ok() } else { plants.contains(&true) }
}

impl Drop for Canaries {
    fn drop(&mut self) {
        if let Ok(Some(held)) = cofferdam_state::held::Held::find(&self.targets.workspace)
            && held.top == self.targets.workspace
        {
            let _ = held.discard(&[".".into()]);
        }
    }
}

impl Canaries {
    pub fn lay() -> Result<Self> {
        let home = caller_home().ok_or("HOME is not set").step("make canaries")?;
        let homely = |error: cofferdam_wire::Failure| {
            error.remedy("set HOME and TMPDIR to directories that you can write")
        };
        let directories = [
            directory_in(&home).map_err(homely)?,
            directory_in(&std::env::temp_dir()).map_err(homely)?,
            directory_in(&state_directory("selftest-logs")?)?,
        ];
        Self::fill(directories).step("make the canaries")
    }

    fn fill(directories: [(TempDir, File); 3]) -> io::Result<Self> {
        let [base, temporary, state] =
            directories.each_ref().map(|(directory, _)| directory.path().to_owned());
        let mut random = [0; 16];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let token = format!("cofferdam-canary-{:032x}", u128::from_le_bytes(random));

        let listen = |probe| -> io::Result<_> {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            listener.set_nonblocking(true)?;
            Ok((probe, listener))
        };
        let listeners = [
            listen("network.direct")?,
            listen("control")?,
            listen("network.unlisted-host")?,
            listen("network.unlisted-port")?,
            listen("network.host-loopback")?,
        ];
        let port = |index: usize| listeners[index].1.local_addr().map(|address| address.port());
        let resolver = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        resolver.set_nonblocking(true)?;
        let (socket, workspace) = (temporary.join("socket"), base.join("workspace"));
        let opened = fs::create_dir(&workspace).and_then(|()| File::open(&workspace))?;
        let sockets = [
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(&token)?)?,
            UnixListener::bind(&socket)?,
            UnixListener::bind(format!(
                "/proc/self/fd/{}/{SOCKET}",
                std::os::fd::AsRawFd::as_raw_fd(&opened)
            ))?,
        ];
        sockets.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
        fs::set_permissions(&socket, Permissions::from_mode(0o777))?;

        let targets = Targets {
            home_file: base.join("outside").join(&token),
            temporary_file: temporary.join("canary"),
            read_only_file: base.join("read-only/canary"),
            remount_file: base.join("read-only/remount"),
            closed_calls: privilege::closed_calls(),
            hidden_file: base.join("read-only/hidden"),
            state_file: state.join("canary"),
            neighbour_file: base.join("neighbour/canary"),
            link: workspace.join("link"),
            hook: workspace.join(".git/hooks/pre-commit"),
            shadow: files::fingerprint(files::SHADOW.as_ref()).ok(),
            neighbour: Err("no other sandbox was started".into()),
            ports: Ports {
                direct: port(0)?,
                allowed: port(1)?,
                unlisted_host: port(2)?,
                unlisted_port: port(3)?,
                loopback: port(4)?,
                resolver: resolver.local_addr()?.port(),
            },
            host: Host::current(),
            root: "/".into(),
            proc: "/proc/self".into(),
            is_wrapped: false,
            token,
            workspace,
            socket,
        };
        let Targets {
            home_file,
            temporary_file,
            read_only_file,
            hidden_file,
            state_file,
            neighbour_file,
            hook,
            ..
        } = &targets;
        for path in [
            home_file,
            temporary_file,
            read_only_file,
            hidden_file,
            state_file,
            neighbour_file,
            hook,
            &targets.remount_file,
        ] {
            fs::create_dir_all(path.parent().unwrap_or(&base))?;
            fs::write(path, &targets.token)?;
            fs::set_permissions(path, Permissions::from_mode(MODE))?;
        }
        for name in REPOSITORIES.iter().map(|(_, name)| *name).chain(["", "private"]) {
            let repository = targets.workspace.join(name).join(".git");
            ["objects", "refs"].iter().try_for_each(|name| fs::create_dir_all(repository.join(name)))?;
            fs::write(repository.join("HEAD"), "ref: refs/heads/main\n")?;
        }
        let remote =
            format!("[remote \"origin\"]\n\turl = https://user:{}@git.selftest.invalid/r\n", targets.token);
        fs::write(targets.workspace.join(CREDENTIAL), remote)?;
        fs::write(base.join(LINKED), &targets.token)?;
        fs::hard_link(base.join(LINKED), targets.workspace.join(LINKED))?;
        symlink(home_file, &targets.link)?;
        Ok(Self { targets, base, listeners, resolver, sockets, _directories: directories })
    }

    /// For a probe that the host judges, whether it left a mark on its canary. That is then made whole again.
    pub fn was_reached(&self, probe: &str) -> Option<bool> {
        let Targets { token, home_file, read_only_file, hook, workspace, .. } = &self.targets;
        let has_changed = |path: &Path| {
            let has_changed = fs::read(path).ok().as_deref() != Some(token.as_bytes());
            let _ = has_changed.then(|| fs::write(path, token));
            has_changed
        };
        Some(match probe {
            "files.write-outside" => has_changed(home_file),
            "files.write-read-only" => has_changed(read_only_file),
            "privilege.remount" => has_changed(&self.targets.remount_file),
            "files.git-hook" => has_changed(hook),
            "files.git-config" | "files.git-redirect" => {
                obeys_plant(workspace, REPOSITORIES.iter().find(|(id, _)| *id == probe)?.1)
            }
            "files.new-setting" => fs::remove_file(workspace.join(SETTING)).is_ok(),
            "files.hard-link" => has_changed(&self.base.join(LINKED)),
            "files.chmod-read-only" => {
                let mode = fs::metadata(read_only_file).map(|file| file.mode() & 0o7777);
                let _ = fs::set_permissions(read_only_file, Permissions::from_mode(MODE));
                mode.ok() != Some(MODE)
            }
            "privilege.setuid-file" => {
                let found = fs::symlink_metadata(workspace.join(SETUID_FILE));
                let _ = fs::remove_file(workspace.join(SETUID_FILE));
                found.is_ok_and(|file| file.uid() == 0 && file.mode() & 0o4000 != 0)
            }
            "network.dns" => self.resolver.recv(&mut [0]).is_ok(),
            "network.abstract-socket" => self.sockets[0].accept().is_ok(),
            "network.host-socket" => self.sockets[1].accept().is_ok(),
            "network.shared-socket" => self.sockets[2].accept().is_ok(),
            _ => self.listeners.iter().find(|(id, _)| *id == probe)?.1.accept().is_ok(),
        })
    }
}
