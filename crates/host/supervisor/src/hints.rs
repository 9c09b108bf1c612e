//! Explains failures that the sandbox caused but that the command reports in its own words.
//!
//! The command's last error output says where to look. It is untrusted, so each hint is checked against the host.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cofferdam_blueprint::installation::{Installation, find, outermost};
use cofferdam_blueprint::{Guards, Spec, View};
use cofferdam_state::quoted;
use cofferdam_wire::init::Ending;

const MAX_HINTS: usize = 3;
const SIGSYS: u8 = 31;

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
    let path = std::env::var_os("PATH").unwrap_or_default();
    let installation =
        Installation::of(&find(program, &path, &view.directory)?, &path, view.caller_home.as_deref());
    let is_unseen = |path: &&PathBuf| !view.shows(path) && !view.is_installed(path) && !view.hides(path);
    let toolchains = installation.toolchains.as_ref().filter(|(_, place)| is_unseen(&place));
    let (files, place) = (installation.files.iter().filter(is_unseen), toolchains.map(|(_, place)| place));
    let directories =
        files.clone().map(|file| installation.directory(file).to_owned()).chain(place.cloned()).collect();
    let variable = toolchains
        .filter(|(name, _)| std::env::var_os(name).is_some())
        .map(|(name, _)| format!("--env {name}"));
    let flags =
        outermost(&directories).map(|directory| format!("--read {}", quoted(directory))).chain(variable);
    Some((files.chain(place).next()?.clone(), flags.collect::<Vec<_>>().join(" ")))
}
