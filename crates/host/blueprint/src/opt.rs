//! The software in `/opt`. People also keep projects, data and services' secrets there, which stay out.

use std::collections::{BTreeMap, VecDeque};
use std::fs::DirEntry;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cofferdam_jail::{Access, Kind};

const TOP: &str = "/opt";
/// These bound the search. A program that it misses is still found if it is on `PATH`.
const MAX_DIRECTORIES: usize = 64;
const MAX_ENTRIES: usize = 256;
const MAX_DEPTH: usize = 4;

const SETTINGS_DIRECTORIES: [&str; 3] = ["etc", "conf", "config"];
const SECRET_WORDS: [&str; 4] = ["credential", "passw", "secret", "token"];
const SECRET_ENDINGS: [&str; 8] = [".env", ".key", ".pem", ".p12", ".pfx", ".jks", ".keystore", "_rsa"];
const SECRET_DIRECTORIES: [&str; 6] = [".aws", ".config", ".docker", ".gnupg", ".kube", ".ssh"];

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

/// Whether an account other than root and the caller owns it, as a service's does.
fn is_anothers(directory: &Path) -> bool {
    let owner = directory.metadata().map_or(0, |directory| directory.uid());
    let has_account =
        |users: String| users.lines().any(|line| line.split(':').nth(2) == Some(&owner.to_string()));
    ![0, rustix::process::geteuid().as_raw()].contains(&owner)
        && std::fs::read_to_string("/etc/passwd").is_ok_and(has_account)
}

/// Each installed package's directory, the links to those, and covers for what in them is named like a secret.
pub(crate) fn entries(home: Option<&Path>) -> BTreeMap<PathBuf, Kind> {
    let (mut packages, mut links) = (on_path(), Vec::new());
    let mut pending = VecDeque::from([(PathBuf::from(TOP), 0)]);
    for _ in 0..MAX_DIRECTORIES {
        let Some((directory, depth)) = pending.pop_front() else { break };
        let found: Vec<_> = list(&directory).take(MAX_ENTRIES).collect();
        let is_program = |entry: &DirEntry| {
            !is_directory(entry)
                && entry.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o001 != 0)
        };
        let has = |name: &str| found.iter().any(|entry| entry.file_name() == name);
        if depth > 0 && (has(".git") || is_anothers(&directory)) {
            continue;
        }
        if depth > 0 && (has("bin") || has("sbin") || found.iter().any(is_program)) {
            packages.push(directory);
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
                .filter(|target| is_shown(target))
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

fn secrets(package: &Path) -> impl Iterator<Item = (PathBuf, Kind)> {
    let places = SETTINGS_DIRECTORIES
        .map(|name| package.join(name))
        .into_iter()
        .filter(|path| is_open(path))
        .chain([package.into()]);
    places.flat_map(|place| list(&place)).filter_map(|entry| {
        let (name, kind) = (entry.file_name().to_string_lossy().to_lowercase(), entry.file_type().ok()?);
        if name == "settings.xml" && kind.is_file() {
            // Maven keeps passwords in it, and refuses an empty one.
            return Some((entry.path(), Kind::Cover("<settings/>\n".into())));
        }
        let is_secret = SECRET_WORDS.iter().any(|word| name.contains(word))
            || SECRET_ENDINGS.iter().any(|ending| name.ends_with(ending))
            || SECRET_DIRECTORIES.contains(&name.as_str())
            || name.starts_with('.') && kind.is_file();
        (is_secret && !kind.is_symlink()).then(|| (entry.path(), Kind::Hide))
    })
}
