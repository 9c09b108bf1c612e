//! `cofferdam diff` and `cofferdam apply`.

use std::io;
use std::io::{BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use cofferdam_options::print;
use cofferdam_policy::printable;
use cofferdam_review::{Change, Hold, Kind};
use cofferdam_supervisor::Handle;
use cofferdam_wire::{Failure, Result, Step};
use serde_json::{Value, json};

use crate::Status;

/// Of held paths on standard error. `--json` has them all.
const MAX_LINES: usize = 30;

#[derive(Args)]
struct Chosen {
    /// A name or an id
    sandbox: String,
    /// Only these, relative to the workspace or to your directory in it [default: all]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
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
    #[arg(long, requires = "paths")]
    overwrite: bool,
}

impl Chosen {
    /// The paths are relative to the workspace.
    fn open(&self) -> Result<(Handle, Vec<PathBuf>)> {
        let sandbox = Handle::find(&self.sandbox)?;
        let Some(top) = sandbox.workspace() else { return Ok((sandbox, Vec::new())) };
        let start = std::env::current_dir()
            .ok()
            .filter(|current| current.starts_with(top))
            .unwrap_or_else(|| top.into());
        let within = |path: &PathBuf| {
            let mut whole = PathBuf::new();
            start.join(path).iter().for_each(|part| {
                if part == ".." {
                    whole.pop();
                } else {
                    whole.push(part)
                }
            });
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
        let paths = self.paths.iter().map(within).collect::<Result<_>>()?;
        Ok((sandbox, paths))
    }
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
    let (sandbox, paths) = chosen.open()?;
    let diff = sandbox.diff(&paths, !stat && !chosen.json)?;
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
    let (sandbox, paths) = chosen.open()?;
    let report = sandbox.apply(&paths, *overwrite)?;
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
                report.unreviewed,
                sandbox.title()
            ));
        }
    }
    Ok((!report.held.is_empty() || report.unreviewed > 0).into())
}
