//! What a new lasting home gets from the caller's: settings, instructions and skills, and no credential.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::{fs, io};

use cofferdam_policy::{HomePath, decode};
use serde_json::Value;

use crate::installation::is_planted;
use crate::view::View;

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

/// Adds the fields that `settings` lacks.
fn fill(settings: &mut Value, defaults: Value) {
    let (Some(fields), Value::Object(defaults)) = (settings.as_object_mut(), defaults) else { return };
    for (name, default) in defaults {
        fill(fields.entry(name).or_insert(default.clone()), default);
    }
}

/// `None` for a file that may not come in. Settings that cannot be read cannot be cleaned.
fn clean(path: &Path, is_named: bool, defaults: &str) -> Option<Vec<u8>> {
    let (name, bytes) = (path.file_name()?.to_string_lossy(), fs::read(path).ok()?);
    let scrubbed = |mut settings: Value, defaults: Option<Value>| {
        scrub(&mut settings);
        fill(&mut settings, defaults.unwrap_or_default());
        settings
    };
    match path.extension().and_then(|ending| ending.to_str()) {
        Some("json" | "jsonc") if is_named => {
            let own = json5::from_str(&decode(&bytes)).ok()?;
            serde_json::to_vec_pretty(&scrubbed(own, serde_json::from_str(defaults).ok())).ok()
        }
        Some("toml") if is_named => {
            let own = toml::from_str(&decode(&bytes)).ok()?;
            toml::to_string(&scrubbed(own, toml::from_str(defaults).ok())).ok().map(Into::into)
        }
        Some("env" | "key" | "pem") => None,
        _ => (is_named || !name.starts_with('.') && !name.contains("credential")).then_some(bytes),
    }
}

/// A link is followed, as for dotfiles kept elsewhere, unless a sandbox could have made it.
fn may_copy(path: &Path, view: &View) -> bool {
    !is_planted(path, &view.untrusted) && path.canonicalize().is_ok_and(|path| !view.hides(&path))
}

/// The caller's settings at `path`, on top of `defaults`.
pub(crate) fn over(defaults: &str, path: &Path, view: &View) -> Option<Vec<u8>> {
    (path.is_file() && may_copy(path, view)).then(|| clean(path, true, defaults))?
}

pub(crate) fn copy<'a>(
    from: &Path,
    paths: impl Iterator<Item = &'a HomePath>,
    view: &View,
    to: &Path,
) -> io::Result<()> {
    let mut pending: Vec<_> = paths.map(|path| (path.0.clone(), true)).collect();
    let mut bytes = 0;
    for _ in 0..MAX_FILES {
        let Some((path, is_named)) = pending.pop() else { return Ok(()) };
        let source = from.join(&path);
        let Some(found) = source.metadata().ok().filter(|_| may_copy(&source, view)) else { continue };
        if found.is_dir() {
            let names = source.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
            pending.extend(names.filter(|name| name != ".git").map(|name| (path.join(name), false)));
            continue;
        }
        bytes += found.len();
        if bytes > MAX_BYTES {
            break;
        }
        if let Some(content) = found.is_file().then(|| clean(&source, is_named, "")).flatten() {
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
