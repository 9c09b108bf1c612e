//! Which paths git ignores, by the rules that the host's tree has when each directory is first asked about.

use std::collections::HashMap;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::BStr;
use cofferdam_workspace::git_directory;
use cofferdam_workspace::tree::Tree;
use gix_ignore::Search;
use gix_ignore::glob::pattern::Case;

use crate::paths::parent;
use crate::version::open_file;

/// Of all the files of rules in one tree. Each path is matched against every rule above it.
const MAX_RULE_BYTES: u64 = 256 << 10;
const MAX_INDEX_BYTES: u64 = 256 << 20;

struct Directory {
    rules: Search,
    /// It is the top of a repository, so no rule above it counts.
    is_top: bool,
    /// The outermost ignored directory at or above it.
    ignored: Option<PathBuf>,
}

#[derive(Default)]
pub struct Rules {
    directories: HashMap<PathBuf, Directory>,
    /// What to take for these files of rules, in place of what the host has.
    pub earlier: HashMap<PathBuf, Vec<u8>>,
    bytes: u64,
    /// By the top of each repository. `None` if it cannot be read whole.
    indexes: HashMap<PathBuf, Option<gix_index::State>>,
}

fn bytes_of(path: &Path) -> &BStr {
    path.as_os_str().as_bytes().into()
}

/// `None` unless the file has the whole of the index.
fn read_index(tree: &Tree, path: &Path) -> Option<gix_index::State> {
    let options = gix_index::decode::Options {
        thread_limit: Some(1),
        alloc_limit_bytes: MAX_INDEX_BYTES.try_into().ok(),
        ..Default::default()
    };
    let (content, time) = (read(tree, path, MAX_INDEX_BYTES)?, filetime::FileTime::zero());
    let parsed = gix_index::State::from_bytes(&content, time, gix_index::hash::Kind::Sha1, options);
    parsed.ok().map(|(index, _)| index).filter(|index| index.link().is_none())
}

/// Hashes what a git index has staged, without the file times that `git status` refreshes.
pub fn staged(tree: &Tree, path: &Path, hasher: &mut impl std::hash::Hasher) -> Option<()> {
    let index = read_index(tree, path)?;
    for entry in index.entries() {
        std::hash::Hash::hash(&(entry.path(&index), entry.id, entry.mode.bits(), entry.flags.bits()), hasher);
    }
    Some(())
}

fn read(tree: &Tree, path: &Path, limit: u64) -> Option<Vec<u8>> {
    let (file, stat) = open_file(tree, path).ok()?;
    let mut content = Vec::new();
    (stat.st_size.unsigned_abs() <= limit).then(|| file.take(limit).read_to_end(&mut content).ok())??;
    Some(content)
}

impl Rules {
    /// The outermost ignored directory above `path`.
    pub fn ignored_above(&mut self, host: &Tree, path: &Path) -> Option<&Path> {
        let is_new = |above: &&Path| !self.directories.contains_key(*above);
        for above in path.ancestors().skip(1).take_while(is_new).collect::<Vec<_>>().into_iter().rev() {
            let directory = self.load(host, above);
            self.directories.insert(above.into(), directory);
        }
        self.directories.get(path.parent()?)?.ignored.as_deref()
    }

    /// If the file at `path` is ignored: the directory that makes it so, or else its own. A file of rules never is.
    pub fn ignored_in(&mut self, host: &Tree, path: &Path) -> Option<PathBuf> {
        let above = self.ignored_above(host, path).map(PathBuf::from);
        above.or_else(|| {
            (!path.ends_with(".gitignore") && self.matches(path, false)).then(|| parent(path).into())
        })
    }

    /// False if that is not known. Call [`Self::ignored_in`] first.
    pub fn is_untracked(&mut self, host: &Tree, path: &Path) -> bool {
        let is_top = |above: &&Path| self.directories.get(*above).is_some_and(|directory| directory.is_top);
        let Some(top) = path.ancestors().skip(1).find(is_top) else { return false };
        let load = || {
            let repository = Tree::open(&git_directory(&host.top.join(top)).canonicalize().ok()?).ok()?;
            read_index(&repository, "index".as_ref())
        };
        let inside = bytes_of(path.strip_prefix(top).unwrap_or(path));
        self.indexes
            .entry(top.into())
            .or_insert_with(load)
            .as_ref()
            .is_some_and(|index| index.entry_range(inside).is_none())
    }

    fn load(&mut self, host: &Tree, path: &Path) -> Directory {
        let above = path.parent().and_then(|above| self.directories.get(above)?.ignored.clone());
        let ignored = above.or_else(|| self.matches(path, true).then(|| path.into()));
        let mut directory = Directory { rules: Search::default(), is_top: false, ignored };
        if directory.ignored.is_none() {
            directory.is_top = host.stat(&path.join(".git")).is_ok();
            for name in [".git/info/exclude", ".gitignore"].into_iter().skip((!directory.is_top).into()) {
                let (file, room) = (path.join(name), MAX_RULE_BYTES - self.bytes);
                let content = self.earlier.remove(&file).or_else(|| read(host, &file, room));
                let Some(content) = content.filter(|content| content.len() as u64 <= room) else {
                    continue;
                };
                self.bytes += content.len() as u64;
                let _ = directory.rules.add_patterns_buffer(&content, name, None, Default::default());
            }
        }
        directory
    }

    /// The nearest rule decides.
    fn matches(&self, path: &Path, is_directory: bool) -> bool {
        for above in path.ancestors().skip(1) {
            let Some(directory) = self.directories.get(above) else { break };
            let inside = bytes_of(path.strip_prefix(above).unwrap_or(path));
            if let Some(found) =
                directory.rules.pattern_matching_relative_path(inside, Some(is_directory), Case::Sensitive)
            {
                return !found.pattern.is_negative();
            } else if directory.is_top {
                break;
            }
        }
        false
    }
}
