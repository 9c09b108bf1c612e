//! Which of the host's paths a program needs, beside the system's own.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::system::is_program_path;

/// Version managers: the program, the variable that moves their toolchains, and where those are in a home.
const MANAGERS: [(&str, &str, &str); 7] = [
    ("rustup", "RUSTUP_HOME", ".rustup"),
    ("pyenv", "PYENV_ROOT", ".pyenv"),
    ("rbenv", "RBENV_ROOT", ".rbenv"),
    ("nodenv", "NODENV_ROOT", ".nodenv"),
    ("asdf", "ASDF_DATA_DIR", ".asdf"),
    ("mise", "MISE_DATA_DIR", ".local/share/mise"),
    ("volta", "VOLTA_HOME", ".volta"),
];

/// The caller's `PATH`, less the places where a sandbox could have put a program of its own.
pub fn trusted_path(untrusted: &[PathBuf]) -> OsString {
    let is_safe = |directory: &PathBuf| directory.is_absolute() && is_trusted(directory, untrusted);
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::join_paths(std::env::split_paths(&path).filter(is_safe)).unwrap_or_default()
}

/// A program of the caller's that no sandbox could have put there, nor any that it finds on its own `PATH`.
pub fn trusted_command(name: &str, untrusted: &[PathBuf]) -> Option<std::process::Command> {
    let path = trusted_path(untrusted);
    let program =
        find(name.as_ref(), &path, "/".as_ref()).filter(|program| is_trusted(program, untrusted))?;
    let mut command = std::process::Command::new(program);
    command.env("PATH", path);
    Some(command)
}

fn is_written(path: &Path, untrusted: &[PathBuf]) -> bool {
    untrusted.iter().any(|top| path.starts_with(top)) || cofferdam_state::written::holds(path)
}

/// Whether no step on the way to `path` is in one of those directories, or in an earlier sandbox's workspace.
pub fn is_trusted(path: &Path, untrusted: &[PathBuf]) -> bool {
    cofferdam_workspace::resolve(path)
        .is_ok_and(|found| !found.links.iter().chain([&found.path]).any(|path| is_written(path, untrusted)))
}

/// Whether the way to `path` has a link that a sandbox could have made.
pub(crate) fn is_planted(path: &Path, untrusted: &[PathBuf]) -> bool {
    cofferdam_workspace::resolve(path)
        .is_ok_and(|found| found.links.iter().any(|link| is_written(link, untrusted)))
}

/// As a shell would, with `directory` as the current one.
pub fn find(program: &Path, path: &OsStr, directory: &Path) -> Option<PathBuf> {
    let is_executable = |path: &PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    if program.components().count() > 1 {
        return Some(directory.join(program)).filter(is_executable);
    }
    std::env::split_paths(path).map(|directory| directory.join(program)).find(is_executable)
}

pub struct Installation {
    /// The program and its interpreter, each by its name and by its file.
    pub files: Vec<PathBuf>,
    /// For a version manager's stand-in, the variable that says where the real programs are, and that place.
    pub toolchains: Option<(&'static str, PathBuf)>,
    home: Option<PathBuf>,
}

impl Installation {
    pub fn of(program: &Path, path: &OsStr, home: Option<&Path>) -> Self {
        let interpreter = interpreter(program).and_then(|program| find(&program, path, "/".as_ref()));
        let both = |path: &Path| {
            Some([path.parent()?.canonicalize().ok()?.join(path.file_name()?), path.canonicalize().ok()?])
        };
        let files = [Some(program), interpreter.as_deref()].into_iter().flatten().filter_map(both).flatten();
        Self {
            files: files.filter(|path| !is_program_path(path)).collect(),
            toolchains: [Some(program), interpreter.as_deref()]
                .into_iter()
                .flatten()
                .find_map(|path| toolchains(path, home)),
            home: home.map(Into::into),
        }
    }

    fn is_broad(&self, path: &Path) -> bool {
        let in_home = |home: &PathBuf| {
            home.starts_with(path) || home.join(".local") == path || home.join(".local/share") == path
        };
        path.components().count() <= 2 || self.home.as_ref().is_some_and(in_home)
    }

    /// The directory that has a file's libraries too, if it seems to have any.
    pub fn prefix<'a>(&self, file: &'a Path) -> Option<&'a Path> {
        let packages = file.ancestors().filter(|above| above.ends_with("node_modules")).last();
        let has_libraries =
            |prefix: &&Path| ["lib", "libexec", "pkg"].iter().any(|name| prefix.join(name).is_dir());
        packages.or(file.ancestors().nth(2).filter(has_libraries)).filter(|prefix| !self.is_broad(prefix))
    }

    /// What to share for one of the files: its prefix, else its directory, but never a home.
    pub fn directory<'a>(&self, file: &'a Path) -> &'a Path {
        self.prefix(file).or(file.parent().filter(|directory| !self.is_broad(directory))).unwrap_or(file)
    }
}

/// Leaves out each path that lies beneath another.
pub fn outermost(paths: &BTreeSet<PathBuf>) -> impl Iterator<Item = &PathBuf> {
    paths.iter().filter(|path| !path.ancestors().skip(1).any(|above| paths.contains(above)))
}

fn toolchains(program: &Path, home: Option<&Path>) -> Option<(&'static str, PathBuf)> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    MANAGERS.iter().find_map(|(manager, variable, in_home)| {
        let place = std::env::var_os(variable).map(PathBuf::from).or(home.map(|home| home.join(in_home)))?;
        let is_managed =
            program.starts_with(&place) || identity(&program.with_file_name(manager)) == identity(program);
        Some((*variable, place.canonicalize().ok().filter(|_| is_managed)?))
    })
}

pub(crate) fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = [0; 256];
    let count = File::open(script).ok()?.read(&mut start).ok()?;
    let line = start[..count].strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()?;
    // `env` finds the real one along PATH.
    let mut words = str::from_utf8(line).ok()?.split_whitespace();
    words.find(|word| !word.ends_with("/env") && !word.starts_with('-')).map(Into::into)
}
