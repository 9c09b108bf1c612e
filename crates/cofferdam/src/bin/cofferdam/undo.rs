//! `cofferdam undo`.

use std::path::PathBuf;

use clap::Args;
use cofferdam_options::print;
use cofferdam_state::undo::{self, Journal};
use cofferdam_supervisor::Handle;
use cofferdam_tree::Applied;
use cofferdam_wire::{Failure, Result};
use serde_json::json;

use crate::Status;
use crate::review::{as_json, changes, current_directory, print_json, tell_of_held, within};

#[derive(Args)]
pub struct Arguments {
    /// A name or an id, or else the first path [default: the last sandbox that changed this workspace]
    sandbox: Option<String>,
    /// Only these [default: all]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Put the named paths back even where they have changed since
    #[arg(long)]
    overwrite: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

/// The journals of a sandbox, and the paths. A first word that names no sandbox is one of those.
pub fn choose(first: Option<&str>, paths: &[PathBuf]) -> Result<(Vec<Journal>, Vec<PathBuf>)> {
    let here = current_directory()?;
    if let Some(wanted) = first {
        // A name that a sandbox has now does not mean an earlier one.
        let listed = Handle::find(wanted).ok();
        let journals = undo::of_sandbox(listed.as_ref().map_or(wanted, |sandbox| sandbox.id()), &here)?;
        if listed.is_some() || !journals.is_empty() {
            return Ok((journals, paths.into()));
        }
    }
    let last = undo::here(&here)?.into_iter().rfind(|journal| !journal.header.is_undo);
    let journals = last.map_or(Ok(Vec::new()), |last| undo::of_sandbox(&last.header.id, &here))?;
    Ok((journals, first.map(PathBuf::from).into_iter().chain(paths.iter().cloned()).collect()))
}

/// The journals that the paths concern, each with its own, relative to its directory.
pub fn divide<'a>(journals: &'a [Journal], paths: &[PathBuf]) -> Result<Vec<(&'a Journal, Vec<PathBuf>)>> {
    let (here, mut parts) =
        (current_directory()?, journals.iter().map(|journal| (journal, Vec::new())).collect::<Vec<_>>());
    let start =
        journals.iter().map(|journal| &journal.held.top).find(|top| here.starts_with(top)).map(|_| &here);
    for path in paths {
        let whole = [start.map_or_else(|| path.clone(), |start| start.join(path))];
        let mut found = Ok(());
        for (index, (journal, own)) in parts.iter_mut().enumerate() {
            match within(&journal.held.top, &whole) {
                Ok(mut inside) => (own.append(&mut inside), found = Ok(())).1,
                Err(failure) if index == 0 => found = Err(failure),
                Err(_) => {}
            }
        }
        found?;
    }
    parts.retain(|(_, own)| paths.is_empty() || !own.is_empty());
    Ok(parts)
}

pub fn run(Arguments { sandbox, paths, overwrite, json }: &Arguments) -> Status {
    let (journals, paths) = choose(sandbox.as_deref(), paths)?;
    let Some(first) = journals.first() else {
        let cause = "no changes are on record for that here; they are kept for seven days";
        return Err(Failure::new("undo", cause)
            .remedy("run it in the workspace, or name the sandbox; an `apply` cannot be undone")
            .into());
    };
    let (id, here, mut report) =
        (format!("undo-{}", cofferdam_wire::random_hex(3)?), current_directory()?, Applied::default());
    for (journal, paths) in divide(&journals, &paths)? {
        let Applied { applied, held, .. } = journal.undo(&paths, *overwrite, &id)?;
        let top = &journal.held.top;
        let named = |path: PathBuf| if here.starts_with(top) { path } else { top.join(path) };
        report.applied.extend(applied.into_iter().map(named));
        report.held.extend(held.into_iter().map(|(path, hold)| (named(path), hold)));
        undo::shortfall(&journal.held, &journal.header.id)
            .into_iter()
            .filter(|_| paths.is_empty())
            .for_each(print::note);
    }
    for line in journals.iter().flat_map(|journal| undo::shortfall(&journal.held, &id)) {
        print::note(format_args!("of what this replaced, {line}"));
    }
    let can_redo = !undo::of_sandbox(&id, &here)?.is_empty();
    if *json {
        let (restored, left) = as_json(&report);
        print_json(
            &json!({ "sandbox": first.header.id, "restored": restored, "left": left, "redo": can_redo.then_some(&id) }),
        )?;
        return Ok((!report.held.is_empty()).into());
    }
    print::line(format_args!("undid {} of {}", changes(report.applied.len()), first.title()))?;
    tell_of_held("left", report.held.iter().map(|(path, hold)| (path, hold)));
    if paths.is_empty() && journals.iter().any(|journal| !journal.held.roots().is_empty()) {
        print::note(
            "changes to protected paths are still held; see `cofferdam diff --held`, and `cofferdam discard .`",
        );
    }
    if can_redo {
        print::note(format_args!("to take this back, run `cofferdam undo {id}`"));
    }
    let mut earlier =
        undo::here(&here)?.into_iter().take_while(|journal| journal.header.id != first.header.id);
    if let Some(earlier) = earlier
        .by_ref()
        .filter(|journal| !journal.header.is_undo)
        .last()
        .filter(|_| report.applied.is_empty())
    {
        let id = cofferdam_policy::printable(earlier.header.id.as_bytes(), 40);
        print::note(format_args!("to undo the sandbox before that too, run `cofferdam undo {id}`"));
    }
    Ok((!report.held.is_empty()).into())
}
