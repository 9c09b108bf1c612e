//! The caller's name, address, ignore list and other inert settings, for git inside.

use std::path::{Path, PathBuf};

use cofferdam_workspace::git_config::{Config, Key, PREFERENCES, is_inert, is_listed};
use cofferdam_workspace::resolve;
use cofferdam_workspace::tree::read_small;

use crate::view::View;

/// For each file that git reads besides its configuration: the key that names it, its usual name, and its place inside.
const LISTS: [(&str, &str, &str); 2] =
    [("excludesfile", "ignore", "/etc/gitignore"), ("attributesfile", "attributes", "/etc/gitattributes")];

fn key(section: &str, name: &str) -> Key {
    Key { section: section.into(), subsection: None, name: name.into() }
}

/// A link in a directory that sandboxes write could lead to any file of the caller's.
fn read_trusted(path: &Path, view: &View) -> Option<Vec<u8>> {
    let found = resolve(path).ok()?;
    let is_planted = |link: &PathBuf| {
        view.untrusted.iter().any(|top| link.starts_with(top) && !found.path.starts_with(top))
    };
    (!found.links.iter().any(is_planted) && !view.hides(&found.path)).then(|| read_small(&found.path))?
}

fn directory(home: &Path) -> PathBuf {
    std::env::var_os("XDG_CONFIG_HOME")
        .filter(|path| !path.is_empty())
        .map_or_else(|| home.join(".config"), PathBuf::from)
        .join("git")
}

fn global(view: &View, home: &Path) -> Config {
    let files = std::env::var_os("GIT_CONFIG_GLOBAL").map_or_else(
        || vec![directory(home).join("config"), home.join(".gitconfig")],
        |path| vec![path.into()],
    );
    let own = view.workspace.as_deref().map(cofferdam_workspace::git_directory);
    Config::with_includes(files.into_iter().filter(|path| !view.hides(path)), home, own.as_deref())
}

/// Whether the caller's own git signs each commit.
pub fn signs_commits(view: &View) -> bool {
    let settings = view.caller_home.as_deref().map(|home| global(view, home).settings());
    let value = settings.as_ref().and_then(|settings| settings.get(&key("commit", "gpgsign"))?.last());
    value.is_some_and(|value| {
        !["false", "no", "off", "0"].iter().any(|no| value.eq_ignore_ascii_case(no.as_bytes()))
    })
}

/// The files to make inside. `base` is the image's own `/etc/gitconfig`. A tenant's sandbox has no `caller`.
pub(crate) fn files(
    base: Option<Vec<u8>>,
    caller: Option<&View>,
    is_copy: bool,
) -> Vec<(&'static str, Vec<u8>)> {
    let (mut inside, mut files) = (base.as_deref().and_then(Config::parse).unwrap_or_default(), Vec::new());
    // So that a commit works where nothing else names an author.
    if base.is_none() {
        inside.set(&key("user", "name"), &[b"Cofferdam sandbox".into()]);
        inside.set(&key("user", "email"), &[b"sandbox@cofferdam.invalid".into()]);
    }
    // The index has the host's inodes and change times, and git would read every file again for those.
    if is_copy {
        inside.set(&key("core", "checkstat"), &[b"minimal".into()]);
        inside.set(&key("core", "trustctime"), &[b"false".into()]);
    }
    if let Some((view, home)) = caller.and_then(|view| Some((view, view.caller_home.as_deref()?))) {
        let (directory, settings) = (directory(home), global(view, home).settings());
        let last = |key: &Key| settings.get(key).and_then(|values| values.last());
        for key in settings.keys().filter(|key| key.subsection.is_none() && is_listed(PREFERENCES, key)) {
            if let Some(value) = last(key).filter(|value| is_inert(key, value)) {
                inside.set(key, std::slice::from_ref(value));
            }
        }
        for (name, usual, place) in LISTS {
            let named =
                last(&key("core", name)).map(|value| PathBuf::from(String::from_utf8_lossy(value).as_ref()));
            let path = named.map_or_else(
                || directory.join(usual),
                |path| path.strip_prefix("~").map_or(path.clone(), |rest| home.join(rest)),
            );
            if let Some(content) = path.is_absolute().then(|| read_trusted(&path, view)).flatten() {
                inside.set(&key("core", name), &[place.into()]);
                files.push((place, content));
            }
        }
    }
    let content = inside.to_bytes();
    files.extend(
        (base.is_none()
            || Config::parse(base.as_deref().unwrap_or_default())
                .is_some_and(|base| base.to_bytes() != content))
        .then_some(("/etc/gitconfig", content)),
    );
    files
}
