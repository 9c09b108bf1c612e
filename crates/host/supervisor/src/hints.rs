//! Explains failures that the sandbox caused but that the command reports in its own words.
//!
//! The command's last error output says where to look. It is untrusted, so each hint is checked against the host.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use cofferdam_blueprint::{Guards, Spec, View};
use cofferdam_state::quoted;
use cofferdam_wire::init::Ending;

const MAX_HINTS: usize = 3;
const SIGSYS: u8 = 31;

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

pub(crate) fn explain(
    spec: &Spec,
    view: &View,
    guards: &Guards,
    ending: Option<Ending>,
    errors: &[u8],
) -> Vec<String> {
    let errors = String::from_utf8_lossy(errors);
    let mut programs: BTreeSet<&Path> = errors.lines().filter_map(missing_command).map(Path::new).collect();
    // A command that ran and failed may have been another of the same name, further along PATH.
    if let (Some(Ending::NotStarted(_) | Ending::Exited(1..)), Some(program)) = (ending, spec.command.first())
    {
        programs.insert(program.as_ref());
    }
    let has_host = spec.policy.image.is_none();
    let mut missing: BTreeSet<_> =
        programs.into_iter().filter(|_| has_host).filter_map(|program| of_program(program, view)).collect();
    // These are the caller's own words, so they may name any file.
    let named = spec.command.iter().skip(1).map(Path::new).filter(|path| {
        has_host
            && path.starts_with("/opt")
            && path.exists()
            && !(view.shows(path) || view.is_installed(path) || view.hides(path))
    });
    if ending != Some(Ending::Exited(0)) {
        missing.extend(named.map(|path| unseen(path, &format!("--read {}", quoted(path)))));
    }
    let is_32_bit =
        matches!(ending, Some(Ending::Signalled(SIGSYS))) || ending == Some(Ending::Exited(128 + SIGSYS));
    let refused = is_32_bit
        .then(|| "a program was killed by SIGSYS, as a 32-bit one is at its first system call".into());

    let refusals: Vec<_> = errors
        .lines()
        .filter(|line| line.contains("Read-only file system") || line.contains("resource busy"))
        .collect();
    let locked = guards.fixed.iter().filter_map(|lock| {
        let short = lock.strip_prefix(view.workspace.as_ref()?).unwrap_or(lock);
        let name = if short.is_absolute() { short.file_name()? } else { short.as_os_str() }.to_str()?;
        refusals.iter().any(|line| names(line, name, short.is_absolute())).then(|| {
            format!(
                "{} is read-only in the sandbox, because tools on the host act on it; change it outside",
                quoted(short)
            )
        })
    });
    let top = view
        .workspace
        .iter()
        .flat_map(|workspace| workspace.ancestors().skip(1))
        .find(|above| above.join(".git").exists());
    let repository = top.filter(|top| errors.contains("not a git repository") && !view.shows(top));
    let repository = repository.map(|top| {
        format!("the repository starts above the workspace; to show it, add --workspace {}", quoted(top))
    });
    missing
        .into_iter()
        .take(MAX_HINTS)
        .chain(locked.take(MAX_HINTS))
        .chain(repository)
        .chain(refused)
        .collect()
}

fn unseen(path: &Path, flags: &str) -> String {
    format!("{} is on the host but not in the sandbox; to show it, add {flags}", quoted(path))
}

/// For a sandbox with no image, what it lacks to run `program`.
pub(crate) fn of_program(program: &Path, view: &View) -> Option<String> {
    to_show(program, view).map(|(path, flags)| unseen(&path, &flags))
}

/// Whether `line` holds `name`, and not only as the end of a longer relative path.
fn names(line: &str, name: &str, anywhere: bool) -> bool {
    let path_before = |start: usize| line[..start].rsplit([' ', '\'', '‘']).next().unwrap_or_default();
    line.match_indices(name).any(|(start, _)| {
        anywhere || matches!(path_before(start), "" | "./") || path_before(start).starts_with('/')
    })
}

/// The name in a complaint from a shell, `env`, `make`, Python or Node. Only a bare name counts, so a workload cannot have
/// Cofferdam recommend a directory that is not on the caller's PATH.
fn missing_command(line: &str) -> Option<&str> {
    let line = line.trim_end();
    let by_tool = line.contains("env: ") || line.starts_with("make");
    let rest = (line.strip_suffix(": command not found").or_else(|| line.strip_suffix(": not found")))
        .or_else(|| line.strip_suffix(": No such file or directory").filter(|_| by_tool))
        .or_else(|| line.strip_prefix("FileNotFoundError: "))
        .or_else(|| line.strip_suffix(" ENOENT").filter(|_| line.contains("spawn")))?;
    Some(rest.rsplit(' ').next()?.trim_matches(['\'', '‘', '’'])).filter(|name| !name.contains('/'))
}

/// The first thing that running `program` needs and the sandbox lacks, and the flags for all of them.
fn to_show(program: &Path, view: &View) -> Option<(PathBuf, String)> {
    let found = find(program, view)?;
    let mut unseen = Vec::new();
    for path in [Some(found.clone()), interpreter(&found).and_then(|program| find(&program, view))]
        .into_iter()
        .flatten()
    {
        let place = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        unseen.extend(
            [place, path.canonicalize().ok()?]
                .into_iter()
                .filter(|path| !view.shows(path) && !view.is_installed(path)),
        );
    }
    unseen.retain(|path| !view.hides(path));
    let mut directories: BTreeSet<_> =
        unseen.iter().map(|path| installation(path, view).to_owned()).collect();
    let mut variable = None;
    if let Some((name, toolchains)) = toolchains(&found, view).filter(|(_, path)| !view.shows(path)) {
        variable = std::env::var_os(name).map(|_| format!("--env {name}"));
        unseen.push(toolchains.clone());
        directories.insert(toolchains);
    }
    let is_outermost = |path: &&PathBuf| !path.ancestors().skip(1).any(|above| directories.contains(above));
    let flags =
        directories.iter().filter(is_outermost).map(|directory| format!("--read {}", quoted(directory)));
    Some((unseen.into_iter().next()?, flags.chain(variable).collect::<Vec<_>>().join(" ")))
}

fn find(program: &Path, view: &View) -> Option<PathBuf> {
    let is_executable = |path: &PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    if program.components().count() > 1 {
        return Some(view.directory.join(program)).filter(is_executable);
    }
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|directory| directory.join(program))
        .find(is_executable)
}

/// For a version manager's stand-in, the variable that says where the real programs are, and that place.
fn toolchains(program: &Path, view: &View) -> Option<(&'static str, PathBuf)> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    MANAGERS.iter().find_map(|(manager, variable, in_home)| {
        let place = std::env::var_os(variable)
            .map(PathBuf::from)
            .or(Some(view.caller_home.as_ref()?.join(in_home)))?;
        let is_managed =
            program.starts_with(&place) || identity(&program.with_file_name(manager)) == identity(program);
        Some((*variable, place.canonicalize().ok().filter(|_| is_managed)?))
    })
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = [0; 256];
    let count = File::open(script).ok()?.read(&mut start).ok()?;
    let line = start[..count].strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()?;
    // `env` finds the real one along PATH.
    let mut words = str::from_utf8(line).ok()?.split_whitespace();
    words.find(|word| !word.ends_with("/env") && !word.starts_with('-')).map(Into::into)
}

/// What to share for a program: its prefix if that holds its libraries, else its directory, but never a home.
fn installation<'a>(program: &'a Path, view: &View) -> &'a Path {
    let is_broad = |path: &Path| {
        let in_home = |home: &PathBuf| home.starts_with(path) || home.join(".local") == path;
        path.components().count() <= 2 || view.caller_home.as_ref().is_some_and(in_home)
    };
    let directory = program.parent().filter(|directory| !is_broad(directory));
    let has_libraries = |prefix: &&Path| {
        !is_broad(prefix) && ["lib", "libexec"].iter().any(|name| prefix.join(name).is_dir())
    };
    directory.and_then(Path::parent).filter(has_libraries).or(directory).unwrap_or(program)
}
