//! Descriptions of files, and their metadata in extended attributes.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{FileType, XattrFlags, flistxattr, fremovexattr, fsetxattr, getxattr, listxattr};
use rustix::io::Errno;
use serde_json::{Map, Value, json};

use crate::accounts::Table;

const PREFIX: &str = "user.e2b.";
/// The kernel's limit on a value, and on a list of names.
const LARGEST_ATTRIBUTE: usize = 64 << 10;
/// The end of the year 9999, which is the last that RFC 3339 can write.
const LATEST: Duration = Duration::from_secs(253_402_300_799);

pub(super) struct Describer {
    users: Table,
    groups: Table,
}

impl Describer {
    pub fn new() -> Self {
        Self { users: Table::users(), groups: Table::groups() }
    }

    pub fn describe(&self, path: &Path) -> io::Result<Value> {
        let own = path.symlink_metadata()?;
        let target = own.is_symlink().then(|| path.metadata().ok()).flatten();
        let shown = target.as_ref().unwrap_or(&own);
        let modified = own.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default().min(LATEST);
        let mut entry = json!({
            "name": name_of(path),
            "path": path.to_string_lossy(),
            "type": match FileType::from_raw_mode(shown.mode()) {
                FileType::Directory => "FILE_TYPE_DIRECTORY",
                FileType::Symlink => "FILE_TYPE_SYMLINK",
                _ => "FILE_TYPE_FILE",
            },
            "size": own.len().to_string(),
            "mode": shown.mode() & 0o777,
            "permissions": permissions(own.mode()),
            "owner": self.users.name_of(own.uid()),
            "group": self.groups.name_of(own.gid()),
            "modifiedTime": humantime::format_rfc3339(UNIX_EPOCH + modified).to_string(),
        });
        if own.is_symlink() {
            entry["isSymlink"] = true.into();
            entry["symlinkTarget"] =
                path.canonicalize().or_else(|_| path.read_link())?.to_string_lossy().into();
        }
        add_metadata(&mut entry, path);
        Ok(entry)
    }
}

pub(super) fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into()
}

fn permissions(mode: u32) -> String {
    let kind = match FileType::from_raw_mode(mode) {
        FileType::Directory => 'd',
        FileType::Symlink => 'l',
        FileType::Fifo => 'p',
        FileType::Socket => 's',
        FileType::CharacterDevice => 'c',
        FileType::BlockDevice => 'b',
        _ => '-',
    };
    let bits =
        "rwxrwxrwx".chars().zip(0..).map(|(letter, n)| if mode & (0o400 >> n) == 0 { '-' } else { letter });
    std::iter::once(kind).chain(bits).collect()
}

/// What `get` puts in a buffer, or nothing if it fails.
fn fetch(get: impl Fn(&mut [u8]) -> rustix::io::Result<usize>) -> Vec<u8> {
    let attempt = |size| {
        let mut bytes = vec![0; size];
        let length = get(&mut bytes)?;
        bytes.truncate(length);
        Ok(bytes)
    };
    match attempt(1024) {
        Err(Errno::RANGE) => attempt(LARGEST_ATTRIBUTE).unwrap_or_default(),
        outcome => outcome.unwrap_or_default(),
    }
}

/// The metadata keys in a list of attribute names.
fn keys(names: &[u8]) -> impl Iterator<Item = &str> {
    names.split(|byte| *byte == 0).filter_map(|name| str::from_utf8(name).ok()?.strip_prefix(PREFIX))
}

pub(super) fn add_metadata(entry: &mut Value, path: &Path) {
    let value = |key| fetch(|buffer| getxattr(path, format!("{PREFIX}{key}"), buffer));
    let names = fetch(|buffer| listxattr(path, buffer));
    let metadata: Map<_, _> =
        keys(&names).map(|key| (key.to_owned(), String::from_utf8_lossy(&value(key)).into())).collect();
    if !metadata.is_empty() {
        entry["metadata"] = metadata.into();
    }
}

pub(super) fn replace_metadata(file: &File, metadata: &[(String, Vec<u8>)]) -> io::Result<()> {
    for key in keys(&fetch(|buffer| flistxattr(file, buffer))) {
        fremovexattr(file, format!("{PREFIX}{key}"))?;
    }
    for (key, value) in metadata {
        fsetxattr(file, format!("{PREFIX}{key}"), value, XattrFlags::empty())?;
    }
    Ok(())
}
