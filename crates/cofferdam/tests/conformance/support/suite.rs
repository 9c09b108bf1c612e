//! The matrix of tiers and callers, and what a case may need from the machine.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fmt};

use rustix::process::geteuid;
use tempfile::TempDir;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    Container,
}

impl Tier {
    pub const ALL: [Self; 1] = [Self::Container];

    pub fn flags(self) -> Vec<String> {
        vec!["--isolation".into(), self.to_string()]
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Container => "container",
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    Root,
    User,
}

impl Caller {
    pub const ALL: [Self; 2] = [Self::Root, Self::User];
}

impl fmt::Display for Caller {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Root { "root" } else { "user" })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// The case is about the container tier alone.
    Container,
    /// The case is about one caller alone.
    RootCaller,
    UserCaller,
    /// The suite itself must be root, to arrange or inspect the host.
    Privilege,
    /// The caller must be able to get cgroups.
    Cgroups,
    /// The kernel's Landlock must control connections to Unix sockets.
    SocketLandlock,
    /// The host must run systemd on cgroup v2.
    Systemd,
}

impl Need {
    pub fn applies_to(self, tier: Tier, caller: Caller) -> bool {
        match self {
            Self::Container => tier == Tier::Container,
            Self::RootCaller => caller == Caller::Root,
            Self::UserCaller => caller == Caller::User,
            _ => true,
        }
    }
}

#[derive(Clone)]
pub struct Suite {
    pub directory: Arc<TempDir>,
    /// The ordinary user. By default it has no account.
    pub uid: u32,
}

impl Suite {
    pub fn prepare(only_listing: bool) -> Self {
        let interfaces = fs::read_to_string("/proc/net/dev").unwrap();
        let routes = fs::read_to_string("/proc/net/route").unwrap();
        assert!(
            only_listing || routes.lines().count() <= 1 && interfaces.contains("lo:"),
            "these tests need a network namespace with only loopback: run them through scripts/test"
        );
        let directory = tempfile::Builder::new().prefix("cofferdam-test-").tempdir().unwrap();
        fs::set_permissions(directory.path(), Permissions::from_mode(0o755)).unwrap();
        let built =
            env::var_os("COFFERDAM_TEST_BINARY").unwrap_or_else(|| env!("CARGO_BIN_EXE_cofferdam").into());
        fs::copy(built, directory.path().join("cofferdam")).unwrap();
        let chosen = env::var("COFFERDAM_TEST_UID").map_or(54321, |uid| uid.parse().unwrap());
        Self {
            directory: Arc::new(directory),
            uid: if geteuid().is_root() { chosen } else { geteuid().as_raw() },
        }
    }

    /// What `scripts/test` has downloaded.
    pub fn fixtures() -> PathBuf {
        env::var_os("COFFERDAM_TEST_FIXTURES").expect("run the tests through scripts/test").into()
    }

    pub fn reason_to_skip(&self, caller: Caller, needs: &[Need]) -> Option<&'static str> {
        let unified = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
        let has_manager = unified && Path::new(&format!("/run/user/{}/systemd/private", self.uid)).exists();
        if !geteuid().is_root() && (caller == Caller::Root || needs.contains(&Need::Privilege)) {
            return Some("the suite is not running as root");
        }
        needs.iter().find_map(|need| match need {
            Need::Cgroups if caller == Caller::User && !has_manager => {
                Some("no systemd delegates cgroups to this user")
            }
            Need::Systemd if !has_manager => Some("no systemd delegates cgroups to this user"),
            Need::SocketLandlock if cofferdam_sys::confine::landlock_abi().unwrap() < 9 => {
                Some("Landlock is older than ABI 9")
            }
            _ => None,
        })
    }
}
