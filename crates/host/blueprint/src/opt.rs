//! The software in `/opt`. People also keep projects, data and services' secrets there, which stay out.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, DirEntry};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cofferdam_jail::{Access, Kind};

const TOP: &str = "/opt";
/// These bound the search. A program that it misses is still found if it is on `PATH`.
const MAX_DIRECTORIES: usize = 64;
const MAX_ENTRIES: usize = 256;
const MAX_DEPTH: usize = 4;

/// How many directories of a package's settings are looked through. Any further ones are hidden.
const MAX_SETTINGS_DIRECTORIES: usize = 32;

const SETTINGS_DIRECTORIES: [&str; 3] = ["etc", "conf", "config"];
/// All that is shown of a package that is only scripts, and so may as well be a deployment.
const SCRIPT_DIRECTORIES: [&str; 4] = ["bin", "sbin", "libexec", "share"];
const SECRET_WORDS: &str = "credential passw secret token docker-compose";
const SECRET_ENDINGS: &str =
    ".env .key .pem .p12 .pfx .jks .keystore .db .sqlite .sqlite3 .sql _rsa _ecdsa _ed25519";
const SECRET_DIRECTORIES: &str =
    ".aws .config .docker .gnupg .kube .ssh backup backups certs keys log logs private";

fn list(directory: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    directory.read_dir().into_iter().flatten().flatten()
}

fn is_directory(entry: &DirEntry) -> bool {
    entry.file_type().is_ok_and(|kind| kind.is_dir())
}

/// Whether it is a directory that any user may enter.
fn is_open(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir() && found.mode() & 0o001 != 0)
}

/// Whether an account other than root owns it, so that it is a person's work or a service's. An archive that root has
/// unpacked may keep an owner that is nobody here.
fn is_an_accounts(directory: &Path) -> bool {
    let owner = directory.metadata().map_or(0, |directory| directory.uid());
    let has_account =
        |users: String| users.lines().any(|line| line.split(':').nth(2) == Some(&owner.to_string()));
    owner != 0
        && (owner == rustix::process::geteuid().as_raw()
            || fs::read_to_string("/etc/passwd").is_ok_and(has_account))
}

fn is_compiled(entry: &DirEntry) -> bool {
    let mut magic = [0; 4];
    !is_directory(entry)
        && entry.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o001 != 0)
        && fs::File::open(entry.path()).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"\x7fELF"
}

/// Each installed package's directory, the links to those, and covers for what in them is named like a secret.
pub(crate) fn entries(home: Option<&Path>) -> BTreeMap<PathBuf, Kind> {
    let (mut packages, mut links) = (on_path(), Vec::new());
    let mut pending = VecDeque::from([(PathBuf::from(TOP), 0)]);
    for _ in 0..MAX_DIRECTORIES {
        let Some((directory, depth)) = pending.pop_front() else { break };
        let found: Vec<_> = list(&directory).take(MAX_ENTRIES).collect();
        let has = |name: &str| found.iter().any(|entry| entry.file_name() == name);
        if depth > 0 && (has(".git") || is_an_accounts(&directory)) {
            continue;
        }
        let has_programs = depth > 0 && (has("bin") || has("sbin"));
        if has_programs
            && (has("lib")
                || has("lib64")
                || list(&directory.join("bin")).take(MAX_ENTRIES).any(|entry| is_compiled(&entry)))
            || depth > 0 && (has("lib") && has("include") || found.iter().any(is_compiled))
        {
            packages.push(directory);
            continue;
        } else if has_programs {
            packages.extend(SCRIPT_DIRECTORIES.map(|name| directory.join(name)));
            continue;
        }
        for entry in found.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
            if is_directory(entry) && depth < MAX_DEPTH {
                pending.push_back((entry.path(), depth + 1));
            } else if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
                links.push(entry.path());
            }
        }
    }

    packages.retain(|package| {
        package.ancestors().all(is_open) && home.is_none_or(|home| !home.starts_with(package))
    });
    packages.sort();
    packages.dedup_by(|inner, outer| inner.starts_with(outer));
    let is_shown = |path: &Path| packages.iter().any(|package| path.starts_with(package));
    let mut entries = BTreeMap::new();
    for link in links.into_iter().filter(|link| !is_shown(link)) {
        entries.extend(
            link.canonicalize()
                .ok()
                .filter(|target| is_shown(target) || is_shown(&target.join("bin")))
                .map(|target| (link, Kind::Symlink(target))),
        );
    }
    for package in &packages {
        entries.insert(
            package.clone(),
            Kind::Host { source: package.clone(), access: Access::Read, as_owner: false },
        );
        entries.extend(secrets(package));
    }
    entries
}

fn on_path() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let package = |directory: PathBuf| {
        let directory = directory.canonicalize().ok()?;
        let is_part = ["bin", "sbin", "shims"].iter().any(|name| directory.ends_with(name));
        let package =
            directory.parent().filter(|parent| is_part && *parent != Path::new(TOP)).unwrap_or(&directory);
        package.parent()?.starts_with(TOP).then(|| package.to_owned())
    };
    std::env::split_paths(&path).filter(|directory| directory.starts_with(TOP)).filter_map(package).collect()
}

/// Covers for what is private, or named like a secret, at a package's top and among its settings.
fn secrets(package: &Path) -> Vec<(PathBuf, Kind)> {
    let (mut covers, mut pending) = (Vec::new(), VecDeque::from([package.to_owned()]));
    let is_git =
        ["", "config"].map(|name| package.join(".git").join(name)).iter().all(|path| !path.is_symlink());
    covers.extend(
        (is_git && is_open(&package.join(".git"))).then(|| (package.join(".git/config"), Kind::Hide)),
    );
    for _ in 0..MAX_SETTINGS_DIRECTORIES {
        let Some(directory) = pending.pop_front() else { break };
        for entry in list(&directory) {
            let (name, path) = (entry.file_name().to_string_lossy().to_lowercase(), entry.path());
            let Ok(found) = entry.metadata() else { continue };
            let is_secret = SECRET_WORDS.split(' ').any(|word| name.replace("tokeniz", "").contains(word))
                || SECRET_ENDINGS.split(' ').any(|ending| name.ends_with(ending))
                || SECRET_DIRECTORIES.split(' ').any(|known| name == known)
                || name.starts_with('.') && !found.is_dir()
                || found.mode() & 0o004 == 0
                || found.is_dir() && !is_open(&path);
            if is_secret {
                let target = path
                    .canonicalize()
                    .ok()
                    .filter(|target| target.starts_with(package) && target != package);
                covers.extend(
                    target
                        .filter(|target| target.ancestors().skip(1).all(is_open))
                        .map(|target| (target, Kind::Hide)),
                );
            } else if name == "settings.xml" && found.is_file() {
                // Maven keeps passwords in it, and refuses an empty one.
                covers.push((path, Kind::Cover("<settings/>\n".into())));
            } else if found.is_dir()
                && (directory != package || SETTINGS_DIRECTORIES.contains(&name.as_str()))
            {
                pending.push_back(path);
            }
        }
    }
    covers.extend(pending.into_iter().map(|directory| (directory, Kind::Hide)));
    covers
}
