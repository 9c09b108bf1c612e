//! What a sandbox finds in its home, whether that is fresh or lasting.

use std::path::{Path, PathBuf};

use cofferdam_jail::{Access, Kind};
use cofferdam_state::digest;
use cofferdam_state::homes::Home;
use cofferdam_wire::Result;

use crate::account::Account;
use crate::inside::{HomeFile, Inside};
use crate::spec::Spec;
use crate::view::View;

pub(crate) fn open(spec: &Spec, view: &View) -> Result<Option<Home>> {
    let fill = |to: &Path| match &view.caller_home {
        Some(from) => crate::seed::copy(from, &spec.policy.home, view, to),
        None => Ok(()),
    };
    spec.policy.home.name.as_ref().map(|name| Home::open(name, view.workspace.as_deref(), fill)).transpose()
}

/// `None` if the text needs a secret that the sandbox does not have. The two other forms are the shell's, and need none.
fn expand(text: &str, view: &View, inside: &Inside) -> Option<String> {
    let mut parts = text.split("${");
    let mut expanded = parts.next()?.to_owned();
    for part in parts {
        let (inner, rest) = part.split_once('}')?;
        let (name, form) = inner.split_once(':').unwrap_or((inner, ""));
        let placeholder =
            inside.placeholders.iter().find(|(known, _)| known == name).map(|(_, text)| text.as_str());
        match (name, form.strip_prefix(" -").and_then(|last| last.parse::<usize>().ok())) {
            // As it is written between double quotes in JSON and TOML.
            ("WORKSPACE", _) => {
                let quoted =
                    serde_json::json!(view.workspace.as_ref().unwrap_or(&view.directory).to_string_lossy())
                        .to_string();
                expanded += &quoted[1..quoted.len() - 1];
            }
            (_, Some(last)) => {
                expanded += placeholder.map_or("", |text| &text[text.len().saturating_sub(last)..])
            }
            _ if form.starts_with('+') => expanded += placeholder.map_or("", |_| &form[1..]),
            _ => expanded += placeholder?,
        }
        expanded += rest;
    }
    Some(expanded)
}

/// A later one for a path wins, so a key outranks a login.
pub(crate) fn files(spec: &Spec, view: &View, account: &Account, inside: &Inside) -> Vec<HomeFile> {
    let asked = &spec.policy.home;
    let defaults = asked.defaults.iter().filter_map(|(path, text)| {
        let text = expand(text, view, inside)?;
        let from = view.caller_home.as_ref().filter(|_| asked.name.is_some() && asked.copy.contains(path));
        let own = from.and_then(|home| crate::seed::over(&text, &home.join(&path.0), view));
        Some((path.0.clone(), own.unwrap_or(text.into()), false))
    });
    let fixed = asked
        .files
        .iter()
        .filter_map(|(path, text)| Some((path.0.clone(), expand(text, view, inside)?.into(), true)));
    // In a home that has no settings, zsh starts with a questionnaire.
    let zsh = (account.shell.ends_with("/zsh") && account.image_home.is_none())
        .then(|| (".zshrc".into(), Vec::new(), false));
    zsh.into_iter().chain(inside.home_files.clone()).chain(defaults).chain(fixed).collect()
}

/// So that `~/.pyenv` inside is the caller's, once that is shared. Each is a path in the home, and its target.
pub(crate) fn links(view: &View) -> impl Iterator<Item = (&Path, &PathBuf)> {
    let shown = view.links.keys().chain(view.shares.keys());
    shown.filter_map(|path| Some((path.strip_prefix(view.caller_home.as_ref()?).ok()?, path)))
}

/// Brings a lasting home up to date.
pub(crate) fn furnish(home: &Home, view: &View, inside: &Inside) -> Result<()> {
    inside
        .home_files
        .iter()
        .try_for_each(|(path, content, replaces)| home.write(path, content, *replaces))?;
    links(view).for_each(|(path, target)| home.link(path, target));
    Ok(())
}

/// With no `home`, they are in memory.
pub(crate) fn caches(spec: &Spec, view: &View, home: Option<&Home>) -> Result<Vec<(PathBuf, Kind)>> {
    // Beneath a share, a mount needs a directory to stand on.
    let places = spec.policy.home.caches.iter().flat_map(|path| cofferdam_workspace::resolve(&path.0));
    let places = places
        .map(|found| found.path)
        .filter(|path| !view.is_writable(path) && (path.is_dir() || !view.shows(path)));
    let cache = |path: PathBuf| {
        let name = format!("cache-{}", digest(path.as_os_str().as_encoded_bytes(), 6));
        let source = home.map(|home| home.part(&name)).transpose()?;
        Ok((
            path,
            source.map_or(Kind::Scratch { mode: 0o700 }, |source| Kind::Host {
                source,
                access: Access::Write,
                as_owner: true,
            }),
        ))
    };
    places.map(cache).collect()
}
