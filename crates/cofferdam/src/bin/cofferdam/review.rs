//! `cofferdam diff`, `apply` and `discard`.

use std::io;
use std::io::{BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use cofferdam_options::print;
use cofferdam_policy::printable;
use cofferdam_review::{Change, Hold, Kind};
use cofferdam_state::held::Held;
use cofferdam_supervisor::Handle;
use cofferdam_wire::{Failure, Result, Step};
use serde_json::{Value, json};

use crate::Status;

/// Of held paths on standard error. `--json` has them all.
const MAX_LINES: usize = 30;

#[derive(Args)]
struct Chosen {
    /// A name or an id [default: the changes that are held for this directory]
    sandbox: Option<String>,
    /// Only these, relative to the workspace or to your directory in it [default: all]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Take the changes that are held for this directory. No sandbox is then named, only paths
    #[arg(long)]
    held: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct Show {
    #[command(flatten)]
    chosen: Chosen,
    /// Print a line for each file in place of the patch
    #[arg(long, conflicts_with = "json")]
    stat: bool,
    /// Print the patch as for a terminal, such as to a pager: safe to read, and not for `git apply`
    #[arg(long, conflicts_with_all = ["json", "stat"])]
    escape: bool,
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
}

enum Changes {
    /// Those of a sandbox in review mode.
    Sandbox(Box<Handle>),
    Held(Held),
}

/// Makes the paths relative to `top`.
fn within(top: &Path, paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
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

fn held_here() -> Result<Option<Held>> {
    Held::find(&std::env::current_dir().step("find the current directory")?)
}

impl Chosen {
    /// The paths are relative to the workspace. `None` if nothing is held.
    fn open(&self) -> Result<Option<(Changes, Vec<PathBuf>)>> {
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

const NOTHING_HELD: &str = "nothing is held here; other changes went straight to the workspace, unless a sandbox has `--workspace-mode review`";

pub fn discard(Discard { paths }: &Discard) -> Status {
    let held = held_here()?.ok_or("nothing is held here").step("discard the held changes")?;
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
    held.diff(&paths, true)?.write_patch(&mut io::stderr().lock(), true).step("show the held changes")?;
    // What was typed for the sandbox, or what it made the terminal type, is no answer.
    rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush).step("ask")?;
    eprint!("cofferdam: apply these now? [y/N] ");
    let mut answer = String::new();
    if io::stdin().read_line(&mut answer).is_ok()
        && ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
    {
        tell_of_held(held.apply(&paths, false)?.held.iter().map(|(path, hold)| (path, hold)));
    }
    Ok(())
}

fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes(), 300)
}

/// In ASCII, since the names are the sandbox's.
fn print_json(value: &Value) -> Result<()> {
    print::line(cofferdam_state::audit::escape_non_ascii(&value.to_string()))
}

fn tell_of_held<'a>(held: impl Iterator<Item = (&'a PathBuf, &'a Hold)>) {
    let lines: Vec<_> = held.map(|(path, hold)| format!("held back {}: {hold}", shown(path))).collect();
    lines.iter().take(MAX_LINES).for_each(print::note);
    if lines.len() > MAX_LINES {
        print::note(format_args!("and {} more; --json lists them", lines.len() - MAX_LINES));
    }
}

fn describe(change: &Change) -> Value {
    let (kind, from) = match &change.kind {
        Kind::Added => ("added", None),
        Kind::Modified => ("modified", None),
        Kind::Deleted => ("deleted", None),
        Kind::Renamed { from } => ("renamed", Some(from.to_string_lossy())),
    };
    json!({ "path": change.path.to_string_lossy(), "change": kind, "from": from, "held": change.held.as_ref().map(Hold::code), "in_patch": change.in_patch })
}

pub fn show(Show { chosen, stat, escape }: &Show) -> Status {
    let is_patch = !stat && !chosen.json;
    let diff = match chosen.open()? {
        Some((Changes::Sandbox(sandbox), paths)) => sandbox.diff(&paths, is_patch)?,
        Some((Changes::Held(held), paths)) if paths.is_empty() => {
            held.diff(&held.roots().into_keys().collect::<Vec<_>>(), is_patch)?
        }
        Some((Changes::Held(held), paths)) => held.diff(&paths, is_patch)?,
        None if chosen.json => return Ok(print_json(&json!({ "changes": [] })).map(|()| 0)?),
        None => {
            print::note(NOTHING_HELD);
            return Ok(0);
        }
    };
    if chosen.json {
        print_json(&json!({ "changes": diff.changes.iter().map(describe).collect::<Value>() }))?;
        return Ok(0);
    }
    let mut out = BufWriter::new(io::stdout().lock());
    let written = if *stat {
        diff.write_stat(&mut out)
    } else {
        diff.write_patch(&mut out, *escape || io::stdout().is_terminal())
    };
    match written.and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(141),
        written => written.step("write the changes")?,
    }
    if !stat {
        tell_of_held(diff.changes.iter().filter_map(|change| {
            Some((
                &change.path,
                change
                    .held
                    .as_ref()
                    .filter(|hold| !change.in_patch && !change.is_remark || **hold == Hold::SetId)?,
            ))
        }));
        let unshown = diff.changes.iter().filter(|change| !change.in_patch && change.held.is_none()).count();
        (unshown > 0).then(|| print::note(format_args!("apply will also make changes that a patch cannot hold, to git's own files, directories or modes: {unshown}; see --stat")));
    }
    Ok(0)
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
                "read `cofferdam diff`, and name with --held those that you trust: {}",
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
        let held = report
            .held
            .iter()
            .map(|(path, hold)| json!({ "path": path.to_string_lossy(), "reason": hold.code() }));
        let applied: Vec<_> = report.applied.iter().map(|path| path.to_string_lossy()).collect();
        print_json(
            &json!({ "applied": applied, "held": held.collect::<Value>(), "unreviewed": report.unreviewed }),
        )?;
    } else {
        print::line(format_args!(
            "applied {} change{}",
            report.applied.len(),
            if report.applied.len() == 1 { "" } else { "s" }
        ))?;
        tell_of_held(report.held.iter().map(|(path, hold)| (path, hold)));
        if report.held.iter().any(|(path, _)| path.ends_with(".git/index"))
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
