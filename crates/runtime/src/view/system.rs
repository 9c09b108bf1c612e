//! A root filesystem made of the host's system directories, and what a view shares.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cofferdam_jail::{Access, Entry, Kind};
use rustix::process::{getegid, geteuid};

use super::{Guards, View};

pub(crate) const USER_NAME: &str = "sandbox";

const PROGRAMS: &[&str] = &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store"];

/// What programs need from /etc. Nothing here holds credentials or names the machine, as `gitconfig`,
/// `pip.conf`, `npmrc` and `machine-id` may. A final `*` matches the rest of a name.
const ETC: &[&str] = &[
    // The loader, and Debian's choice among programs.
    "ld.so.cache",
    "alternatives",
    // Certificate authorities and TLS settings, but not the private keys beside them.
    "ssl/certs",
    "ssl/cert.pem",
    "ssl/openssl.cnf",
    "ca-certificates/extracted",
    "pki/ca-trust",
    "pki/tls/certs",
    "pki/tls/cert.pem",
    "pki/tls/openssl.cnf",
    "pki/java",
    "crypto-policies",
    // Facts about the system.
    "os-release",
    "debian_version",
    "localtime",
    "timezone",
    "locale.alias",
    "protocols",
    "services",
    "mime.types",
    "terminfo",
    "fonts",
    "inputrc",
    "manpath.config",
    "groff",
    // Runtimes whose packages keep part of themselves here.
    "python3*",
    "perl",
    "java*",
    "php",
    "R",
    "maven/m2.conf",
    "maven/logging",
];

const DEVICES: &[&str] = &["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

/// Whether `path` is in a directory of programs that every sandbox sees.
pub(crate) fn is_program_path(path: &Path) -> bool {
    PROGRAMS.iter().any(|top| path.starts_with(top))
}

/// Whether the operating system, and not a person, owns what is at `path`.
pub(super) fn is_system_path(path: &Path) -> bool {
    let others = ["/etc", "/var", "/run", "/boot", "/sys"];
    let is_personal = ["/var/tmp", "/var/home", "/run/media"].iter().any(|top| path.starts_with(top));
    path.parent().is_none()
        || is_program_path(path)
        || !is_personal && others.iter().any(|top| path.starts_with(top))
}

/// The user inside: the caller's own numbers, or an ordinary user's in place of root's.
#[derive(Clone, Copy)]
pub(crate) struct Account {
    pub uid: u32,
    pub gid: u32,
}

impl Account {
    pub fn of_caller() -> Self {
        if geteuid().is_root() {
            return Self { uid: 1000, gid: 1000 };
        }
        Self { uid: geteuid().as_raw(), gid: getegid().as_raw() }
    }
}

/// The whole filesystem, in the order that a jail builds it.
pub(crate) fn host_entries(view: &View, guards: &Guards, account: Account, hostname: &str) -> Vec<Entry> {
    let mut tree: BTreeMap<_, _> =
        system().chain(identity(view, account, hostname)).chain(private(view)).collect();
    tree.retain(|path, _| !view.hides(path) && !view.shows(path));
    for (path, &writable) in &view.shares {
        // Root's sandbox reads the system's files as any user would, which keeps `--read /etc` from its secrets.
        let as_owner = writable || !is_system_path(path) || view.workspace.as_ref() == Some(path);
        let access = if writable { Access::Write } else { Access::Read };
        tree.insert(path.clone(), Kind::Host { source: path.clone(), access, as_owner });
    }
    for (link, target) in
        view.links.iter().map(|(link, target)| (link.clone(), target)).chain(home_links(view))
    {
        let above = link.ancestors().find_map(|above| tree.get(above));
        let is_free = matches!(above, None | Some(Kind::Scratch { .. }));
        if is_free && !tree.keys().any(|path| path.starts_with(&link)) {
            tree.insert(link, Kind::Symlink(target.clone()));
        }
    }

    let covered = ["/proc/keys", "/proc/cmdline"].map(PathBuf::from);
    let hidden = view.hidden.iter().filter(|path| path.exists()).chain(&covered);
    let guarded = (guards.pins.iter().map(|path| Entry::new(path, Kind::Pin)))
        .chain(guards.locks.iter().map(|path| Entry::new(path, Kind::Lock)))
        .chain(hidden.map(|path| Entry::new(path, Kind::Hide)));
    tree.into_iter().map(|(path, kind)| Entry { path, kind }).chain(guarded).collect()
}

/// So that `~/.pyenv` inside is the caller's, once that is shared.
fn home_links(view: &View) -> impl Iterator<Item = (PathBuf, &PathBuf)> {
    let shown = view.links.keys().chain(view.shares.keys());
    shown.filter_map(|path| Some((view.home.join(path.strip_prefix(view.caller_home.as_ref()?).ok()?), path)))
}

fn system() -> impl Iterator<Item = (PathBuf, Kind)> {
    let in_etc: Vec<_> =
        std::fs::read_dir("/etc").into_iter().flatten().flatten().map(|entry| entry.file_name()).collect();
    let settings = ETC.iter().flat_map(move |pattern| match pattern.strip_suffix('*') {
        Some(prefix) => {
            let matching =
                in_etc.iter().filter(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()));
            matching.map(|name| Path::new("/etc").join(name)).collect()
        }
        None => vec![Path::new("/etc").join(pattern)],
    });
    PROGRAMS.iter().map(PathBuf::from).chain(settings).filter_map(|path| {
        let source = path.canonicalize().ok()?;
        let kind = if source != path && source.starts_with("/usr") {
            Kind::Symlink(source)
        } else {
            Kind::Host { source, access: Access::Read, as_owner: false }
        };
        Some((path, kind))
    })
}

fn identity(
    view: &View,
    Account { uid, gid }: Account,
    hostname: &str,
) -> impl Iterator<Item = (PathBuf, Kind)> {
    let home = view.home.display();
    let files = [
        (
            "passwd",
            format!(
                "root:x:0:0:root:/root:/bin/sh\n{USER_NAME}:x:{uid}:{gid}:Cofferdam sandbox:{home}:/bin/sh\n\
                 nobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"
            ),
        ),
        ("group", format!("{USER_NAME}:x:{gid}:\nroot:x:0:\nnogroup:x:65534:\n")),
        ("hostname", format!("{hostname}\n")),
        ("hosts", format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {hostname}.invalid {hostname}\n")),
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n".into()),
        // So that a commit works where neither the repository nor a shared ~/.gitconfig names an author.
        (
            "gitconfig",
            format!("[user]\n\tname = Cofferdam sandbox\n\temail = {USER_NAME}@{hostname}.invalid\n"),
        ),
    ];
    files.into_iter().map(|(name, content)| (Path::new("/etc").join(name), Kind::File(content.into_bytes())))
}

fn private(view: &View) -> impl Iterator<Item = (PathBuf, Kind)> {
    let links = [
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
        ("/dev/ptmx", "pts/ptmx"),
        ("/etc/mtab", "/proc/self/mounts"),
    ];
    let device = |path: &&'static str| {
        (*path, Kind::Host { source: path.into(), access: Access::Device, as_owner: false })
    };
    (DEVICES.iter().map(device))
        .chain(links.map(|(path, target)| (path, Kind::Symlink(target.into()))))
        .chain(["/tmp", "/var/tmp", "/dev/shm"].map(|path| (path, Kind::Scratch { mode: 0o1777 })))
        .chain([("/proc", Kind::Proc), ("/dev/pts", Kind::Terminals)])
        .map(|(path, kind)| (PathBuf::from(path), kind))
        .chain([(view.home.clone(), Kind::Scratch { mode: 0o700 })])
}
