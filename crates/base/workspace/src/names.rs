//! The names of what tools on the host run, or take commands from, without being asked to.

use std::ffi::OsStr;
use std::path::Path;

/// Protected wherever they stand in the tree.
const SETTINGS: &[&str] = &[
    // Git, and managers of its hooks.
    ".gitattributes",
    ".gitmodules",
    ".gitconfig",
    ".githooks",
    ".husky",
    ".pre-commit-config.yaml",
    "lefthook.yml",
    ".lefthook.yml",
    "lefthook-local.yml",
    // Editors.
    ".vscode",
    ".idea",
    ".zed",
    ".helix",
    ".devcontainer",
    ".devcontainer.json",
    ".exrc",
    ".vimrc",
    ".nvimrc",
    ".nvim.lua",
    ".dir-locals.el",
    // Coding agents.
    ".claude",
    ".codex",
    ".cursor",
    ".gemini",
    ".windsurf",
    ".continue",
    ".opencode",
    "opencode.json",
    ".aider.conf.yml",
    ".mcp.json",
    // What `cofferdam policy init` writes.
    "cofferdam.toml",
    // Shells.
    ".envrc",
    ".direnv",
    "mise.toml",
    ".mise.toml",
    ".profile",
    ".bashrc",
    ".bash_profile",
    ".bash_login",
    ".bash_logout",
    ".zshrc",
    ".zshenv",
    ".zprofile",
    ".zlogin",
];

/// Protected in a git directory. `commondir` and `gitdir` redirect git to another one.
pub const IN_GIT_DIRECTORY: &[&str] =
    &["hooks", "config", "config.worktree", "commondir", "gitdir", "info/attributes"];

/// In a git directory, the steps that `git rebase --continue` will take.
pub const REBASE_PLAN: &str = "rebase-merge/git-rebase-todo";

/// Protected when the shared directory holds the caller's home.
pub const IN_HOME: &[&str] = &[".ssh", ".config", ".local/bin", ".claude.json"];

/// Case is ignored because some filesystems ignore it.
pub fn is_setting(name: &OsStr) -> bool {
    SETTINGS.iter().any(|setting| name.eq_ignore_ascii_case(setting))
}

pub fn is_dot_git(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(".git")
}

/// The names that `has_repository_shape` asks about.
pub const REPOSITORY_SHAPE: &[&str] = &["HEAD", "commondir", "objects", "refs"];

/// Git takes any directory of this shape for a repository, whatever its name.
pub fn has_repository_shape(has: impl Fn(&str) -> bool) -> bool {
    has("HEAD") && (has("commondir") || has("objects") && has("refs"))
}

/// Package managers replace what is in `node_modules`, settings included.
pub fn in_packages(path: &Path) -> bool {
    path.iter().any(|name| name == "node_modules")
}
