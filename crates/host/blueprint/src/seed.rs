//! What a new lasting home gets from the caller's: settings, instructions and skills, and no credential.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::{fs, io};

use cofferdam_policy::{Home, decode};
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

fn is_secret_name(name: &str) -> bool {
    SECRET_WORDS.iter().any(|word| name.to_lowercase().replace(['_', '-'], "").contains(word))
}

/// Whether a file's name says that it holds keys or variables, from which no secret can be cleaned.
fn is_all_secret(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.starts_with(".env.")
        || [".env", ".envrc", ".key", ".pem"].iter().any(|ending| name.ends_with(ending))
}

/// Whether it has a URL with a password, a header with a token, or an assignment such as `key=…`.
fn holds_secret(text: &str) -> bool {
    let has_login = text.split("://").skip(1).any(|rest| {
        rest.split(['/', ' ']).next().is_some_and(|host| host.contains('@') && !host.starts_with("git@"))
    });
    let mut names = text.split(['?', '&', ' ']).filter_map(|word| Some(word.split_once('=')?.0));
    has_login || text.contains("Bearer ") || names.any(|name| name == "key" || is_secret_name(name))
}

fn scrub(value: &mut Value, dropped: &[&str]) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, value| {
                let is_dropped = dropped.contains(&name.to_lowercase().replace(['_', '-'], "").as_str());
                !(is_dropped || value.is_string() && is_secret_name(name))
            });
            fields.values_mut().for_each(|value| scrub(value, dropped));
        }
        Value::Array(items) => items.iter_mut().for_each(|value| scrub(value, dropped)),
        Value::String(text) if holds_secret(text) => text.clear(),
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
    let is_toml = match path.extension().and_then(|ending| ending.to_str()) {
        _ if is_all_secret(path) => return None,
        _ if !is_named && (name.starts_with('.') || name.contains("credential")) => return None,
        Some("json" | "jsonc") => false,
        Some("toml") => true,
        _ => return Some(bytes),
    };
    let parse = |text: &str| match text.trim() {
        "" => Some(serde_json::json!({})),
        _ if is_toml => toml::from_str(text).ok(),
        _ => json5::from_str::<Value>(text).ok(),
    };
    let Some(own) = parse(&decode(&bytes)) else { return (!is_named).then_some(bytes) };
    let mut settings = own.clone();
    scrub(&mut settings, if is_named { &DROPPED } else { &[] });
    fill(&mut settings, parse(defaults).unwrap_or_default());
    match () {
        () if !is_named && settings == own => Some(bytes),
        () if is_toml => toml::to_string(&settings).ok().map(Into::into),
        () => serde_json::to_vec_pretty(&settings).ok(),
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

pub(crate) fn copy(
    from: &Path,
    Home { copy, defaults, .. }: &Home,
    view: &View,
    to: &Path,
) -> io::Result<()> {
    let mut pending: Vec<_> = copy.iter().map(|path| (path.0.clone(), true)).collect();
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
        let content = found.is_file().then(|| clean(&source, is_named, "")).flatten();
        if is_named && found.is_file() && content.is_none() {
            let fault = match is_all_secret(&source) {
                true => "is named like a file of secrets; take it out of the profile's `copy`",
                false => "cannot be read as settings; mend it",
            };
            let source = cofferdam_state::quoted(&source);
            return Err(io::Error::other(format!("{source} {fault}, or add --hide {source}")));
        }
        // One that has defaults is written with those.
        if let Some(content) = content.filter(|_| defaults.keys().all(|known| known.0 != path)) {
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
