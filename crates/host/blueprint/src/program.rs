//! Programs of the host's that a jail or a guest is given, Cofferdam's own among them.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use cofferdam_jail::{Access, Entry, Kind};
use cofferdam_wire::{Result, Step};

pub const LOADER: &str =
    if cfg!(target_arch = "aarch64") { "/lib/ld-linux-aarch64.so.1" } else { "/lib64/ld-linux-x86-64.so.2" };

static SUBSTITUTE: std::sync::OnceLock<PathBuf> = std::sync::OnceLock::new();

#[derive(Clone)]
pub struct Program {
    pub path: PathBuf,
}

impl Program {
    /// Looks along PATH, except where a sandbox could have put a program of its own.
    pub fn find(name: &str, untrusted: &[PathBuf]) -> Option<Self> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let directories =
            std::env::split_paths(&path).chain(["/usr/bin", "/usr/sbin", "/sbin"].map(PathBuf::from));
        let paths =
            directories.filter(|directory| directory.is_absolute()).map(|directory| directory.join(name));
        let mut found =
            paths.filter(|path| path.is_file() && crate::installation::is_trusted(path, untrusted));
        found.find_map(|path| path.canonicalize().ok()).map(|path| Self { path })
    }

    /// For the server, whose own binary is neither a warden nor process 1. It holds for the rest of the process.
    pub fn substitute(path: PathBuf) {
        let _ = SUBSTITUTE.set(path);
    }

    /// What to execute to start a role. Unlike [`Self::own`], it is still this release after an upgrade, if it can be.
    pub fn role_executable() -> &'static Path {
        SUBSTITUTE.get().map_or("/proc/self/exe".as_ref(), PathBuf::as_path)
    }

    pub fn own() -> Result<Self> {
        if let Some(path) = SUBSTITUTE.get() {
            return Ok(Self { path: path.clone() });
        }
        Ok(Self { path: std::env::current_exe().step("find Cofferdam's own binary")? })
    }

    /// The server must be of the same release, so it is looked for only beside this program, and never along `PATH`.
    pub fn server(&self) -> PathBuf {
        self.path.with_file_name("cofferdam-server")
    }

    pub fn no_server(path: &Path, error: &std::io::Error) -> cofferdam_wire::Failure {
        cofferdam_wire::Failure::new(format_args!("start {}, which has this command", path.display()), error)
            .remedy("in Cofferdam's source, run `cargo install --locked --path crates/server/server`")
    }

    /// Tells one build from another, wherever it is installed.
    pub fn fingerprint(&self) -> Result<String> {
        let sum = std::fs::File::open(&self.path)
            .and_then(|file| cofferdam_state::snapshot::sparse::scan(&file, None));
        let name = self.path.file_name().unwrap_or_default().display();
        sum.map(|sum| format!("{name} {:08x}", sum.crc32)).step(format_args!("read {name}"))
    }

    /// The loader and the shared libraries, where the loader looks for them. A static program has none.
    pub fn libraries(&self) -> Vec<PathBuf> {
        let listing =
            Command::new(LOADER).arg("--list").arg(&self.path).env_clear().stdin(Stdio::null()).output();
        let listing = listing
            .ok()
            .filter(|listing| listing.status.success())
            .map(|listing| listing.stdout)
            .unwrap_or_default();
        let text = String::from_utf8_lossy(&listing);
        let paths = text.lines().filter_map(|line| line.rsplit_once(" (")?.0.trim().rsplit(" => ").next());
        paths.filter(|path| path.starts_with('/')).map(PathBuf::from).collect()
    }
}

/// Paths in a guest, and the host's files that go there.
pub type GuestFiles = Vec<(String, PathBuf)>;

/// The files with which Cofferdam's own binary runs from `directory` on any Linux, and the words that start it.
pub fn portable_program(directory: &str) -> Result<(GuestFiles, Vec<String>)> {
    let own = Program::own()?;
    let place = |path: &Path| format!("{directory}/{}", path.file_name().unwrap_or_default().display());
    let mut files: Vec<_> = own.libraries().into_iter().map(|path| (place(&path), path)).collect();
    let loader = [place(LOADER.as_ref()), "--library-path".into(), directory.into()];
    let mut command: Vec<_> = loader.into_iter().filter(|_| !files.is_empty()).collect();
    command.push(place("cofferdam".as_ref()));
    files.push((place("cofferdam".as_ref()), own.path));
    Ok((files, command))
}

pub fn host_file(inside: impl Into<PathBuf>, source: &Path, access: Access) -> Result<Entry> {
    let source = source.canonicalize().step(format_args!("find {}", source.display()))?;
    let as_owner =
        access == Access::Write || access == Access::Read && !crate::system::is_program_path(&source);
    Ok(Entry::new(inside, Kind::Host { source, access, as_owner }))
}
