//! The few facts that are read from a repository. Git itself is never run on a tree that a sandbox wrote.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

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

fn is_repository(path: &Path) -> bool {
    path.join("HEAD").is_file() && path.join("objects").is_dir() && path.join("refs").is_dir()
}

fn pointed_at(link: &Path) -> Option<PathBuf> {
    let content = read_small(link)?;
    Some(link.parent()?.join(OsStr::from_bytes(content.strip_prefix(b"gitdir: ")?.trim_ascii_end())))
}

/// The hook directories and further configuration files that the file `config` names.
pub(crate) fn referenced_paths(config: &Path, worktree: &Path) -> Vec<PathBuf> {
    const MAX_PATHS: usize = 64;
    let mut paths = Vec::new();
    let mut pending = vec![config.to_owned()];
    while let Some(file) = pending.pop() {
        for (key, value) in settings(&read_small(&file).unwrap_or_default()) {
            let path = match key.as_str() {
                _ if paths.len() == MAX_PATHS => return paths,
                "core.hookspath" | "core.attributesfile" => worktree.join(value),
                "core.fsmonitor" if value.components().count() > 1 => worktree.join(value),
                "include.path" | "includeif.path" => {
                    pending.push(file.parent().unwrap_or(&file).join(value));
                    pending[pending.len() - 1].clone()
                }
                _ => continue,
            };
            paths.push(path);
        }
    }
    paths
}

/// `section.name` in lower case, and the value, for each plain line of a git configuration file.
fn settings(content: &[u8]) -> Vec<(String, PathBuf)> {
    let lower = |bytes: &[u8]| String::from_utf8_lossy(bytes.trim_ascii()).to_ascii_lowercase();
    let mut section = String::new();
    let mut found = Vec::new();
    for mut line in content.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii) {
        if let (Some(header), Some(end)) =
            (line.strip_prefix(b"["), line.iter().position(|byte| *byte == b']'))
        {
            section = lower(header.split(|byte| b" \t]".contains(byte)).next().unwrap_or_default());
            line = &line[end + 1..];
        }
        let Some(equals) = line.iter().position(|byte| *byte == b'=') else { continue };
        let value = match line[equals + 1..].trim_ascii() {
            [b'"', quoted @ ..] => quoted.split(|byte| *byte == b'"').next(),
            bare => bare.split(|byte| b"#;".contains(byte)).next().map(<[u8]>::trim_ascii),
        };
        if let Some(value) = value.filter(|value| !value.is_empty()) {
            found.push((format!("{section}.{}", lower(&line[..equals])), OsStr::from_bytes(value).into()));
        }
    }
    found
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
        let paths = referenced_paths(&top.join("config"), Path::new("/w"));
        assert_eq!(paths[..3], [top.join("a b"), "/w/tools/hooks".into(), top.join("config")]);
    }
}
