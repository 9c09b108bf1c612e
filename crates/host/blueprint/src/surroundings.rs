//! The caller's terminal, locale and time zone, with what a sandbox needs for each to take effect.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use cofferdam_image::Image;
use rustix::fs::OFlags;

use crate::account::{open_in, read_in};
use crate::system::is_program_path;

const PLAIN: &[&str] = &[
    "TERM",
    "COLORTERM",
    "COLORFGBG",
    "NO_COLOR",
    "FORCE_COLOR",
    "CLICOLOR",
    "CLICOLOR_FORCE",
    "TZ",
    "LANGUAGE",
];

/// Named one by one, because `LC_` is a common prefix for smuggling other variables through SSH.
const LOCALES: &[&str] = &[
    "LANG",
    "LC_ALL",
    "LC_ADDRESS",
    "LC_COLLATE",
    "LC_CTYPE",
    "LC_IDENTIFICATION",
    "LC_MEASUREMENT",
    "LC_MESSAGES",
    "LC_MONETARY",
    "LC_NAME",
    "LC_NUMERIC",
    "LC_PAPER",
    "LC_TELEPHONE",
    "LC_TIME",
];

/// They come in when they name a place among the host's programs, as on Nix.
const PLACES: &[&str] = &["LOCALE_ARCHIVE", "LOCPATH", "TZDIR"];

const TERMINFO: [&str; 3] = ["/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo"];
const OWN_TERMINFO: &str = "/etc/cofferdam/terminfo";
const ZONES: &str = "/usr/share/zoneinfo";
/// musl looks here by itself, and glibc is told to.
const OWN_ZONES: &str = "/etc/zoneinfo";

#[derive(Default)]
pub struct Surroundings {
    pub(crate) variables: Vec<(&'static str, OsString)>,
    pub(crate) files: Vec<(PathBuf, Vec<u8>)>,
}

/// A variable's value, if it can be part of a path without leaving that path's directory.
fn name_in(variable: &str) -> Option<String> {
    let value = std::env::var(variable).ok()?;
    let name = value.trim_start_matches(':');
    let is_plain = |part: &str| part.starts_with(|first: char| first.is_ascii_alphanumeric());
    name.split('/').all(is_plain).then(|| name.into())
}

/// Only a file that starts as the format does, so that no variable can bring in another.
fn read_with_magic(path: &Path, magic: &[&[u8]]) -> Option<Vec<u8>> {
    cofferdam_workspace::tree::read_small(&path.canonicalize().ok()?)
        .filter(|content| magic.iter().any(|magic| content.starts_with(magic)))
}

fn has(image: Option<&Image>, path: &Path) -> bool {
    image.map_or_else(|| path.exists(), |image| open_in(image, path, OFlags::PATH).is_some())
}

fn has_locale(image: &Image, name: &str) -> bool {
    // The C library keeps `de_DE.UTF-8` as `de_DE.utf8`.
    let stored = name.split_once('.').map_or(name.into(), |(language, codeset)| {
        format!("{language}.{}", codeset.replace('-', "").to_lowercase())
    });
    let is_in = |archive: Vec<u8>| archive.split(|byte| *byte == 0).any(|known| known == stored.as_bytes());
    ["C", "POSIX", "C.utf8"].contains(&stored.as_str())
        || [name, &stored].iter().any(|name| has(Some(image), &Path::new("/usr/lib/locale").join(name)))
        || read_in(image, "/usr/lib/locale/locale-archive").is_some_and(is_in)
}

impl Surroundings {
    pub(crate) fn find(image: Option<&Image>) -> Self {
        let mut found = Self::default();
        let of_caller = |name: &&'static str| Some((*name, std::env::var_os(name)?));
        found.variables.extend(PLAIN.iter().filter_map(of_caller));
        let locales = LOCALES.iter().filter_map(of_caller);
        match image {
            Some(image) => locales.for_each(|(name, value)| found.add_locale(image, name, value)),
            None => {
                let places = PLACES.iter().filter_map(of_caller);
                let places =
                    places.filter_map(|(name, path)| Some((name, Path::new(&path).canonicalize().ok()?)));
                let places =
                    places.filter(|(_, path)| is_program_path(path)).map(|(name, path)| (name, path.into()));
                found.variables.extend(locales.chain(places));
            }
        }
        found.add_terminal(image);
        found.add_time_zone(image);
        found
    }

    /// Where the image lacks the locale, its own choice stays. If it has made none, text is still UTF-8.
    fn add_locale(&mut self, image: &Image, name: &'static str, value: OsString) {
        let text = value.to_string_lossy();
        let has_chosen =
            image.config.env.iter().any(|set| set.starts_with("LANG=") || set.starts_with("LC_ALL="));
        let is_utf8 = text.replace('-', "").to_lowercase().contains("utf8");
        if has_locale(image, &text) {
            self.variables.push((name, value));
        } else if is_utf8 && !has_chosen && ["LANG", "LC_ALL", "LC_CTYPE"].contains(&name) {
            self.variables.push((name, "C.UTF-8".into()));
        }
    }

    fn add_terminal(&mut self, image: Option<&Image>) -> Option<()> {
        let name = name_in("TERM").filter(|name| !name.contains('/'))?;
        let entry = Path::new(&name[..1]).join(&name);
        if TERMINFO.iter().any(|directory| has(image, &Path::new(directory).join(&entry))) {
            return None;
        }
        let lists = ["TERMINFO", "TERMINFO_DIRS"].map(|name| std::env::var_os(name).unwrap_or_default());
        let mut places = (lists.iter().flat_map(std::env::split_paths))
            .chain(cofferdam_state::caller_home().map(|home| home.join(".terminfo")))
            .chain(TERMINFO.map(PathBuf::from))
            .filter(|place| place.is_absolute());
        let content =
            places.find_map(|place| read_with_magic(&place.join(&entry), &[b"\x1a\x01", b"\x1e\x02"]))?;
        self.files.push((Path::new(OWN_TERMINFO).join(entry), content));
        self.variables.push(("TERMINFO", OWN_TERMINFO.into()));
        Some(())
    }

    fn add_time_zone(&mut self, image: Option<&Image>) -> Option<()> {
        let value = std::env::var("TZ").ok()?;
        let name = name_in("TZ");
        let path = Path::new(ZONES).join(value.trim_start_matches(':'));
        if name.is_some() && has(image, &path) || image.is_none() && path.starts_with("/etc/localtime") {
            return None;
        }
        let content = read_with_magic(&path, &[b"TZif"])?;
        let place = Path::new(OWN_ZONES).join(name.as_deref().unwrap_or("local"));
        self.variables.push(if name.is_some() {
            ("TZDIR", OWN_ZONES.into())
        } else {
            ("TZ", place.clone().into())
        });
        self.files.push((place, content));
        Some(())
    }
}
