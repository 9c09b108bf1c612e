//! The names of what tools on the host run, or take commands from, without being asked to.

use std::ffi::OsStr;
use std::path::Path;

/// Protected wherever they stand in the tree.
///
/// `.gitattributes` and `.gitmodules` are not here: they run nothing unless git's configuration says so.
const SETTINGS: &[&str] = &[
    // Git reads this in a home directory. Many projects point `core.hooksPath` at the next, as husky does at its own.
    ".gitconfig",
    ".githooks",
    ".husky",
    // The hooks of pre-commit and lefthook run what these say.
    ".pre-commit-config.yaml",
    "lefthook.yml",
    ".lefthook.yml",
    "lefthook-local.yml",
    // VS Code, JetBrains' IDEs, Zed and Helix start the tasks and language servers that these name.
    ".vscode",
    ".idea",
    ".zed",
    ".helix",
    // A dev container's `initializeCommand` runs on the host.
    ".devcontainer",
    ".devcontainer.json",
    // Vim and Neovim with `exrc` set, and Emacs.
    ".exrc",
    ".vimrc",
    ".nvimrc",
    ".nvim.lua",
    ".dir-locals.el",
    // Claude Code, Codex, Cursor, Gemini CLI, Windsurf, Continue, opencode and aider take hooks or MCP servers from these.
    ".claude",
    ".mcp.json",
    ".codex",
    ".cursor",
    ".gemini",
    ".windsurf",
    ".continue",
    ".opencode",
    "opencode.json",
    ".aider.conf.yml",
    // Cofferdam's next run would get the policy that the sandbox wrote.
    "cofferdam.toml",
    // direnv and mise act when a shell enters the directory.
    ".envrc",
    ".direnv",
    "mise.toml",
    ".mise.toml",
    // bash and zsh run these from a home directory.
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
pub const IN_GIT_DIRECTORY: &[&str] = &["hooks", "config", "config.worktree", "commondir", "gitdir"];

/// In a git directory, the steps that `git rebase --continue` will take.
pub const REBASE_PLAN: &str = "rebase-merge/git-rebase-todo";

/// Protected when the shared directory holds the caller's home.
pub const IN_HOME: &[&str] = &[".ssh", ".config", ".local/bin", ".claude.json"];

/// Case is ignored because some filesystems ignore it, and those take letters such as `ſ` for `s`.
pub fn is_same_name(name: &OsStr, other: impl AsRef<OsStr>) -> bool {
    let other = other.as_ref();
    if name.is_ascii() && other.is_ascii() {
        return name.eq_ignore_ascii_case(other);
    }
    let fold = |name: &OsStr| name.to_str().map(|name| name.to_lowercase().to_uppercase());
    name == other || fold(name).is_some_and(|name| Some(name) == fold(other))
}

pub fn is_setting(name: &OsStr) -> bool {
    let is_ascii = name.is_ascii();
    SETTINGS.iter().any(|setting| (!is_ascii || name.len() == setting.len()) && is_same_name(name, setting))
}

pub fn is_dot_git(name: &OsStr) -> bool {
    is_same_name(name, ".git")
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
