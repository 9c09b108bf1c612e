//! Relative paths, and those that the user chose. In path order, a directory's contents follow it directly.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Bound::{Included, Unbounded};
use std::path::{Component, Path, PathBuf};

use crate::text::quoted;

pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

/// The entries at and beneath `top`.
pub fn within<'a, T>(
    map: &'a BTreeMap<PathBuf, T>,
    top: &'a Path,
) -> impl Iterator<Item = (&'a PathBuf, &'a T)> {
    map.range::<Path, _>((Included(top), Unbounded)).take_while(move |(path, _)| path.starts_with(top))
}

/// Whether any of the set is at or beneath `top`.
pub fn any_within(set: &BTreeSet<PathBuf>, top: &Path) -> bool {
    set.range::<Path, _>((Included(top), Unbounded)).next().is_some_and(|path| path.starts_with(top))
}

/// The outermost of the set that is at or above `path`.
pub fn outermost<'a>(set: &BTreeSet<PathBuf>, path: &'a Path) -> Option<&'a Path> {
    path.ancestors().filter(|above| set.contains(*above)).last()
}

pub struct Selection {
    /// Choosing the top names nothing.
    pub named: BTreeSet<PathBuf>,
    is_all: bool,
}

impl Selection {
    pub fn new(paths: &[PathBuf]) -> io::Result<Self> {
        let mut named = BTreeSet::new();
        for path in paths {
            let parts = path.components().filter(|part| *part != Component::CurDir);
            if !parts.clone().all(|part| matches!(part, Component::Normal(_))) {
                return Err(invalid(format!("{} is not a path within the workspace", quoted(path))));
            }
            named.insert(parts.collect());
        }
        Ok(Self { is_all: named.remove(Path::new("")) || paths.is_empty(), named })
    }

    pub fn covers(&self, path: &Path) -> bool {
        self.is_all || self.names(path)
    }

    /// Whether the path, or a directory above it, is named.
    pub fn names(&self, path: &Path) -> bool {
        outermost(&self.named, path).is_some()
    }

    /// Fails for a named path that `matches` does not know.
    pub fn check(&self, matches: impl Fn(&Path) -> bool) -> io::Result<()> {
        let stray = self.named.iter().find(|path| !matches(path));
        stray.map_or(Ok(()), |path| Err(invalid(format!("{} matches no change", quoted(path)))))
    }
}

pub fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}
