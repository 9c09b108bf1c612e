//! `cofferdam apply` and `discard`, and what `diff` and `undo` share with them.

use std::io;
use std::path::{Path, PathBuf};

use clap::Args;
use cofferdam_options::print;
use cofferdam_policy::printable;
use cofferdam_state::held::Held;
use cofferdam_supervisor::Handle;
use cofferdam_tree::{Applied, Form, Hold, Request};
use cofferdam_wire::{Failure, Result, Step};
use serde_json::{Value, json};

use crate::Status;

/// Of held paths on standard error. `--json` has them all.
pub const MAX_LINES: usize = 30;

#[derive(Args)]
pub struct Chosen {
    /// A name or an id [default: the changes in this directory]
    pub sandbox: Option<String>,
    /// Only these, relative to the workspace or to your directory in it [default: all]
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Take the changes that are held for this directory. No sandbox is then named, only paths
    #[arg(long)]
    pub held: bool,
    /// Report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    chosen: Chosen,
    /// Replace the named paths even where they were edited on the host
    #[arg(long, requires = "sandbox")]
    overwrite: bool,
}

#[derive(Args)]
pub struct Discard {
    /// The held changes to drop; `.` is all of them in this directory
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// As for `diff` and `apply`. Nothing else can be discarded
    #[arg(long)]
    held: bool,
}

pub enum Changes {
    /// Those of a sandbox in review mode.
    Sandbox(Box<Handle>),
    Held(Held),
}

/// Makes the paths relative to `top`.
pub fn within(top: &Path, paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let start =
        std::env::current_dir().ok().filter(|current| current.starts_with(top)).unwrap_or_else(|| top.into());
    let within = |path: &PathBuf| {
        let mut whole = PathBuf::new();
        for part in start.join(path).iter() {
            if part == ".." {
                whole.pop();
            } else {
                whole.push(part);
            }
        }
        let rest = whole
            .strip_prefix(top)
            .map(|rest| if rest.as_os_str().is_empty() { ".".into() } else { rest.into() });
        rest.map_err(|_| {
            Failure::new(
                format_args!("choose {}", shown(path)),
                format_args!("it is not in the workspace, {}", shown(top)),
            )
        })
    };
    paths.iter().map(within).collect()
}

pub fn current_directory() -> Result<PathBuf> {
    std::env::current_dir().step("find the current directory")
}

pub fn held_here() -> Result<Option<Held>> {
    Held::find(&current_directory()?)
}

impl Chosen {
    /// The paths are relative to the workspace. `None` if nothing is held.
    pub fn open(&self) -> Result<Option<(Changes, Vec<PathBuf>)>> {
        let (held, paths) = match self.sandbox.as_deref() {
            Some(name) if !self.held => {
                let sandbox = Handle::find(name).map_err(|failure| {
                    match name.starts_with('.') || name.contains('/') {
                        true => failure.without_remedy().remedy("for a path, add --held"),
                        false => failure,
                    }
                })?;
                let Some(top) = sandbox.gated_workspace() else {
                    let paths = sandbox.workspace().map_or(Ok(Vec::new()), |top| within(top, &self.paths))?;
                    return Ok(Some((Changes::Sandbox(sandbox.into()), paths)));
                };
                (Held::find(top)?, self.paths.clone())
            }
            first => (held_here()?, first.map(PathBuf::from).into_iter().chain(self.paths.clone()).collect()),
        };
        held.map(|held| within(&held.top, &paths).map(|paths| (Changes::Held(held), paths))).transpose()
    }
}

pub const NOTHING_HELD: &str = "nothing is held here; other changes went straight to the workspace, unless a sandbox has `--workspace-mode review`";

pub fn discard(Discard { paths, .. }: &Discard) -> Status {
    let held = held_here()?.ok_or("nothing is held here").step("discard the held changes");
    let held = held.map_err(|failure| failure.remedy("`cofferdam rm` drops a sandbox's changes that await review, and `cofferdam undo` those that it made"))?;
    held.discard(&within(&held.top, paths)?)?;
    Ok(0)
}

/// Shows a terminal the changes that are held at `paths`, and applies them if the user says so. The sandbox must be gone.
pub fn offer(paths: &[PathBuf]) -> Result<()> {
    let Some(held) = paths.first().and_then(|path| Held::find(path.parent()?).transpose()).transpose()?
    else {
        return Ok(());
    };
    let paths: Vec<PathBuf> =
        paths.iter().filter_map(|path| Some(path.strip_prefix(&held.top).ok()?.into())).collect();
    let request = Request { paths: paths.clone(), form: Form::Escaped, shows_ignored: true };
    held.diff(request)?.write(&mut io::stderr().lock()).step("show the held changes")?;
    // What was typed for the sandbox, or what it made the terminal type, is no answer.
    rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush).step("ask")?;
    eprint!("cofferdam: apply these now? [y/N] ");
    let mut answer = String::new();
    if io::stdin().read_line(&mut answer).is_ok()
        && ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
    {
        tell_of_held("held back", held.apply(&paths, false)?.held.iter().map(|(path, hold)| (path, hold)));
    }
    Ok(())
}

pub fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes(), 300)
}

/// In ASCII, since the names are the sandbox's.
pub fn print_json(value: &Value) -> Result<()> {
    print::line(cofferdam_state::audit::escape_non_ascii(&value.to_string()))
}

pub fn tell_of_held<'a>(verb: &str, held: impl Iterator<Item = (&'a PathBuf, &'a Hold)>) {
    let lines: Vec<_> = held.map(|(path, hold)| format!("{verb} {}: {hold}", shown(path))).collect();
    lines.iter().take(MAX_LINES).for_each(print::note);
    if lines.len() > MAX_LINES {
        print::note(format_args!("and {} more; --json lists them", lines.len() - MAX_LINES));
    }
}

/// The paths that were changed, and those that were left with the reason for each.
pub fn as_json(report: &Applied) -> (Value, Value) {
    let held = report
        .held
        .iter()
        .map(|(path, hold)| json!({ "path": path.to_string_lossy(), "reason": hold.code() }));
    (report.applied.iter().map(|path| path.to_string_lossy()).collect(), held.collect())
}

pub fn changes(count: usize) -> String {
    format!("{count} change{}", if count == 1 { "" } else { "s" })
}

pub fn apply(Apply { chosen, overwrite }: &Apply) -> Status {
    let (report, title) = match chosen.open()?.ok_or(NOTHING_HELD).step("apply")? {
        (Changes::Sandbox(sandbox), paths) => {
            (sandbox.apply(&paths, *overwrite)?, sandbox.title().to_owned())
        }
        (Changes::Held(held), paths) if paths.is_empty() => {
            let names: Vec<_> = held.roots().keys().take(MAX_LINES).map(|root| shown(root)).collect();
            return Err(Failure::new(
                "apply the held changes",
                "tools on the host would take commands from them",
            )
            .remedy(format!(
                "read `cofferdam diff --held`, and name with --held those that you trust: {}",
                names.join(", ")
            ))
            .into());
        }
        (Changes::Held(held), paths) => {
            let report = held.apply(&paths, *overwrite)?;
            let written = report.applied.iter().take(if chosen.json { 0 } else { MAX_LINES });
            written.for_each(|path| print::note(format_args!("changed {}", shown(&held.top.join(path)))));
            (report, "--held".into())
        }
    };
    if chosen.json {
        let (applied, held) = as_json(&report);
        print_json(&json!({ "applied": applied, "held": held, "unreviewed": report.unreviewed }))?;
    } else {
        print::line(format_args!("applied {}", changes(report.applied.len())))?;
        tell_of_held("held back", report.held.iter().map(|(path, hold)| (path, hold)));
        if report
            .held
            .iter()
            .any(|(path, _)| path.ends_with("index") && path.iter().any(|name| name == ".git"))
            && report.applied.iter().any(|path| path.to_string_lossy().contains(".git/refs/"))
        {
            print::note(
                "commits came without git's index, which even `git status` changes; run `git reset` before you commit",
            );
        }
        if report.unreviewed > 0 {
            print::note(format_args!(
                "changes that no diff has shown were left: {}; see `cofferdam diff {}`",
                report.unreviewed, title
            ));
        }
    }
    Ok((!report.held.is_empty() || report.unreviewed > 0).into())
}
