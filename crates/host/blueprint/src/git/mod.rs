//! What git inside needs from the host, and what it must not have.

pub(crate) mod credentials;
pub(crate) mod preferences;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cofferdam_workspace::tree::read_small;

use crate::view::View;

/// Of directories that are looked at for one share.
const MAX_DIRECTORIES: usize = 4096;

fn subdirectories(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = path.read_dir().into_iter().flatten().flatten().take(MAX_DIRECTORIES);
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

fn is_directory(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}

/// The git directories at the top of each share and one level down, with their submodules'.
pub(crate) fn repositories(view: &View) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for top in view.shares.keys().filter(|top| !crate::system::is_program_path(top)) {
        let worktrees = subdirectories(top).chain([top.clone()]);
        let mut pending: Vec<_> =
            worktrees.map(|worktree| worktree.join(".git")).filter(|path| is_directory(path)).collect();
        pending.extend(is_directory(&top.join("objects")).then(|| top.clone()));
        for _ in 0..MAX_DIRECTORIES {
            let Some(path) = pending.pop() else { break };
            let is_repository = path.join("HEAD").is_file();
            let modules = if is_repository { path.join("modules") } else { path.clone() };
            pending.extend(is_directory(&modules).then(|| subdirectories(&modules)).into_iter().flatten());
            found.extend(is_repository.then_some(path));
        }
    }
    found.retain(|path| view.shows(path));
    found
}

/// For [`View::unseen_worktrees`].
pub(crate) fn unseen_worktrees(repositories: &[PathBuf], view: &View) -> Vec<(PathBuf, PathBuf)> {
    let unseen = |own: PathBuf| {
        let named = own.join(OsStr::from_bytes(read_small(&own.join("gitdir"))?.trim_ascii_end()));
        let pointer = named.canonicalize().ok().filter(|path| path.ends_with(".git") && !view.shows(path))?;
        let back = read_small(&pointer)?;
        let back = pointer
            .with_file_name("")
            .join(OsStr::from_bytes(back.strip_prefix(b"gitdir: ")?.trim_ascii_end()));
        (back.canonicalize().ok()? == own).then_some((own, pointer))
    };
    repositories
        .iter()
        .flat_map(|repository| subdirectories(&repository.join("worktrees")))
        .filter_map(unseen)
        .collect()
}
