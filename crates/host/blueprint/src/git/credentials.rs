//! Finds the credentials in shared repositories' configuration, and puts a placeholder in the place of each.

use std::collections::BTreeSet;
use std::path::PathBuf;

use cofferdam_policy::{Destination, Host};
use cofferdam_wire::Result;
use cofferdam_workspace::git_config::{Config, Key};
use cofferdam_workspace::git_credential::find;
use cofferdam_workspace::tree::read_small;

/// What the sandbox sees in place of the credentials.
#[derive(Default)]
pub struct Masks {
    /// Each file that has one, and its content inside.
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// The key's family, its value, and its value inside.
    pub values: Vec<(String, Vec<u8>, Vec<u8>)>,
}

fn https_host(url: &str) -> Option<Host> {
    let authority = url.strip_prefix("https://")?.split('/').next()?;
    Some(Destination::parse(authority.rsplit('@').next()?, 443).ok()?.host)
}

/// `placeholder_for` gets each credential, and the hosts to which git would send it over TLS.
pub(crate) fn mask(
    repositories: &[PathBuf],
    mut placeholder_for: impl FnMut(Vec<u8>, BTreeSet<Host>) -> Result<String>,
) -> Result<Masks> {
    let mut masks = Masks::default();
    for path in repositories.iter().map(|repository| repository.join("config")) {
        let is_regular = path.symlink_metadata().is_ok_and(|found| found.is_file());
        let Some(mut config) =
            read_small(&path).filter(|_| is_regular).and_then(|content| Config::parse(&content))
        else {
            continue;
        };
        let settings = config.settings();
        let texts = || {
            settings.iter().flat_map(|(key, values)| {
                values.iter().filter_map(move |value| Some((key, str::from_utf8(value).ok()?)))
            })
        };
        let remotes = || {
            texts()
                .filter(|(key, _)| key.family() == "remote.url")
                .filter_map(|(_, url)| https_host(url))
                .collect()
        };
        let scope = |key: &Key| {
            key.subsection.as_ref().map(|url| https_host(&String::from_utf8_lossy(url)).into_iter().collect())
        };
        let before = config.to_bytes();
        for (key, value) in texts() {
            if let Some(split) = find(key, value.as_bytes()) {
                let hosts = match key.family().as_str() {
                    "http.extraheader" => scope(key).unwrap_or_else(remotes),
                    _ => https_host(value).into_iter().collect(),
                };
                let placeholder = placeholder_for(split.secret.clone(), hosts)?;
                masks.values.push((key.family(), value.into(), split.with(&placeholder)));
            }
        }
        config.replace(
            masks.values.iter().map(|(key, real, shown)| (key.as_str(), real.as_slice(), shown.as_slice())),
        );
        masks.files.extend(Some((path, config.to_bytes())).filter(|(_, after)| *after != before));
    }
    Ok(masks)
}
