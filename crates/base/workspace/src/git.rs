//! The few facts that are read from a repository. Git itself is never run on a tree that a sandbox wrote.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::git_config::Config;
use crate::tree::read_small;

/// The repository outside `workspace` that its `.git` file names, if that repository points back.
///
/// A sandbox may have written the file, so it alone proves nothing.
pub fn shared_repository(workspace: &Path) -> Option<PathBuf> {
    let link = workspace.join(".git");
    let own = pointed_at(&link)?.canonicalize().ok().filter(|own| !own.starts_with(workspace))?;
    if let Some(back) = read_small(&own.join("gitdir")) {
        // A linked worktree, whose own directory is REPOSITORY/worktrees/NAME.
        let repository = own.parent().filter(|parent| parent.ends_with("worktrees"))?.parent()?;
        let back = own.join(OsStr::from_bytes(back.trim_ascii_end()));
        let points_back = back.ends_with(".git") && back.parent()?.canonicalize().ok()? == workspace;
        return (points_back && is_repository(repository)).then(|| repository.into());
    }
    // A submodule.
    let (_, back) =
        settings(&read_small(&own.join("config"))?).into_iter().find(|(key, _)| key == "core.worktree")?;
    (own.join(back).canonicalize().ok()? == workspace && is_repository(&own)).then_some(own)
}

/// The hook directories and further files that the configuration of the repository at the top of `worktree` names.
pub fn named_by_configuration(worktree: &Path) -> BTreeSet<PathBuf> {
    ConfigReader::default().referenced_paths(&worktree.join(".git")).unwrap_or_default()
}

/// Where git finds the repository of this worktree.
pub fn git_directory(worktree: &Path) -> PathBuf {
    pointed_at(&worktree.join(".git")).unwrap_or_else(|| worktree.join(".git"))
}

fn is_repository(path: &Path) -> bool {
    path.join("HEAD").is_file() && path.join("objects").is_dir() && path.join("refs").is_dir()
}

fn pointed_at(link: &Path) -> Option<PathBuf> {
    let content = read_small(link)?;
    Some(link.parent()?.join(OsStr::from_bytes(content.strip_prefix(b"gitdir: ")?.trim_ascii_end())))
}

/// Whether a rebase plan has an `exec` step.
pub fn runs_commands(plan: &[u8]) -> bool {
    let is_exec =
        |line: &[u8]| matches!(line.trim_ascii().split(u8::is_ascii_whitespace).next(), Some(b"exec" | b"x"));
    plan.split(|byte| *byte == b'\n').any(is_exec)
}

/// Reads the configuration files of one tree, up to a total that only a hostile one reaches.
#[derive(Default)]
pub(crate) struct ConfigReader {
    bytes_read: usize,
}

impl ConfigReader {
    const MAX_BYTES: usize = 16 << 20;
    const MAX_PATHS: usize = 256;

    /// The hook directories and further files that the configuration of a git directory or `.git` file names.
    /// `None` if there is too much to read.
    pub fn referenced_paths(&mut self, repository: &Path) -> Option<BTreeSet<PathBuf>> {
        let worktree = repository.parent().filter(|_| repository.ends_with(".git")).unwrap_or(repository);
        let own = pointed_at(repository).unwrap_or_else(|| repository.into());
        let common = read_small(&own.join("commondir"))
            .map_or(own.clone(), |path| own.join(OsStr::from_bytes(path.trim_ascii_end())));
        let mut pending = vec![common.join("config"), own.join("config.worktree")];
        let mut paths = BTreeSet::new();
        while let Some(file) = pending.pop() {
            let content =
                (self.bytes_read < Self::MAX_BYTES).then(|| read_small(&file).unwrap_or_default())?;
            self.bytes_read += content.len();
            for (key, value) in settings(&content) {
                let in_home = value.strip_prefix("~").ok().zip(std::env::var_os("HOME"));
                let value = in_home.map(|(rest, home)| Path::new(&home).join(rest)).unwrap_or(value);
                let (base, is_config) = match key.as_str() {
                    "core.hookspath" => (worktree, false),
                    "core.fsmonitor" if value.components().count() > 1 => (worktree, false),
                    "include.path" | "includeif.path" => (file.parent()?, true),
                    _ => continue,
                };
                if paths.insert(base.join(&value)) && is_config {
                    pending.push(base.join(value));
                }
                (paths.len() <= Self::MAX_PATHS).then_some(())?;
            }
        }
        Some(paths)
    }
}

/// `section.name` in lower case, and the value, for each setting in a git configuration file.
fn settings(content: &[u8]) -> Vec<(String, PathBuf)> {
    let all = Config::parse(content).unwrap_or_default().settings().into_iter();
    let pairs = all.flat_map(|(key, values)| values.into_iter().map(move |value| (key.family(), value)));
    pairs
        .filter(|(_, value)| (1..4096).contains(&value.len()))
        .map(|(key, value)| (key, OsStr::from_bytes(&value).into()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_hook_directories_through_includes_that_loop() {
        let temporary = tempfile::tempdir().unwrap();
        let top = temporary.path();
        std::fs::write(
            top.join("config"),
            "[user]\n\tpath = no\n[includeIf \"gitdir:/\"]\n\tpath = \"a b\" # c\n",
        )
        .unwrap();
        std::fs::write(top.join("a b"), "[Core] hooksPath = tools/hooks ; c\r\n[include]\npath = config\n")
            .unwrap();
        let mut reader = ConfigReader::default();
        assert_eq!(
            reader.referenced_paths(top),
            Some(["a b", "tools/hooks", "config"].map(|name| top.join(name)).into())
        );
        reader.bytes_read = ConfigReader::MAX_BYTES;
        assert_eq!(reader.referenced_paths(top), None);
    }
}
