//! What a new lasting home gets from the caller's: settings, instructions and skills, and no credential.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use cofferdam_policy::{HomePath, decode};
use serde_json::Value;

const MAX_BYTES: u64 = 256 << 20;
const MAX_FILES: usize = 20_000;

/// Settings of these names go whole. They hold credentials under any name, or tell of other projects.
const DROPPED: [&str; 9] = [
    "env",
    "environment",
    "headers",
    "httpheaders",
    "queryparams",
    "mcp",
    "mcpservers",
    "projects",
    "shellenvironmentpolicy",
];
/// A text goes if its name has one of these in it.
const SECRET_WORDS: [&str; 6] = ["apikey", "token", "secret", "password", "credential", "authorization"];

fn scrub(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, value| {
                let name = name.to_lowercase().replace(['_', '-'], "");
                let is_secret = value.is_string() && SECRET_WORDS.iter().any(|word| name.contains(word));
                !is_secret && !DROPPED.contains(&name.as_str())
            });
            fields.values_mut().for_each(scrub);
        }
        Value::Array(items) => items.iter_mut().for_each(scrub),
        _ => {}
    }
}

/// `None` for a file that may not come in. Settings that cannot be read cannot be cleaned.
fn clean(path: &Path, is_named: bool) -> Option<Vec<u8>> {
    let (name, bytes) = (path.file_name()?.to_string_lossy(), fs::read(path).ok()?);
    let scrubbed = |mut settings: Value| {
        scrub(&mut settings);
        settings
    };
    match path.extension().and_then(|ending| ending.to_str()) {
        Some("json" | "jsonc") if is_named => {
            serde_json::to_vec_pretty(&scrubbed(serde_json::from_str(&decode(&bytes)).ok()?)).ok()
        }
        Some("toml") if is_named => {
            toml::to_string(&scrubbed(toml::from_str(&decode(&bytes)).ok()?)).ok().map(Into::into)
        }
        Some("env" | "key" | "pem") => None,
        _ => (is_named || !name.starts_with('.') && !name.contains("credential")).then_some(bytes),
    }
}

/// A link is followed, as for dotfiles kept elsewhere, unless it leads through a directory that sandboxes write.
pub(crate) fn copy(from: &Path, paths: &[HomePath], untrusted: &[PathBuf], to: &Path) -> io::Result<()> {
    let mut pending: Vec<_> = paths.iter().map(|path| (path.0.clone(), true)).collect();
    let mut bytes = 0;
    for _ in 0..MAX_FILES {
        let Some((path, is_named)) = pending.pop() else { return Ok(()) };
        let (Ok(source), Ok(found)) =
            (cofferdam_workspace::resolve(&from.join(&path)), from.join(&path).metadata())
        else {
            continue;
        };
        if source.links.iter().any(|link| untrusted.iter().any(|top| link.starts_with(top))) {
            continue;
        }
        if found.is_dir() {
            let names = source.path.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
            pending.extend(names.filter(|name| name != ".git").map(|name| (path.join(name), false)));
            continue;
        }
        bytes += found.len();
        if bytes > MAX_BYTES {
            break;
        }
        if let Some(content) = found.is_file().then(|| clean(&from.join(&path), is_named)).flatten() {
            let place = to.join(&path);
            place.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(&place, content)?;
            fs::set_permissions(place, fs::Permissions::from_mode(found.mode() & 0o700 | 0o600))?;
        }
    }
    Err(io::Error::other(
        "what it is to start with is over 256 MiB or 20,000 files; copy less, in a profile of your own",
    ))
}
