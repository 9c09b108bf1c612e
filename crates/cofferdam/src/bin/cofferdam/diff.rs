//! `cofferdam diff`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use clap::Args;
use cofferdam_options::print;
use cofferdam_state::held::Held;
use cofferdam_supervisor::Handle;
use cofferdam_tree::job::Shown;
use cofferdam_tree::{Change, Form, Hold, Kind, Request};
use cofferdam_wire::{Result, Step};
use serde_json::{Value, json};

use crate::Status;
use crate::review::{
    Changes, Chosen, MAX_LINES, NOTHING_HELD, held_here, print_json, shown, tell_of_held, within,
};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    chosen: Chosen,
    /// Print a line for each file in place of the patch
    #[arg(long, conflicts_with = "json")]
    stat: bool,
    /// Print the patch as for a terminal, such as to a pager: safe to read, and not for `git apply`
    #[arg(long, conflicts_with_all = ["json", "stat"])]
    escape: bool,
    /// Show the changes that git ignores too, and do not sum them up
    #[arg(long)]
    ignored: bool,
}

enum Part {
    /// The changes of a sandbox in review mode.
    Awaiting,
    Held,
    /// What a sandbox did to this directory.
    Made(PathBuf),
}

/// What is held among `paths`, and the paths that are left.
fn held_part(held: &Held, paths: &[PathBuf], request: &Request) -> Result<(Option<Shown>, Vec<PathBuf>)> {
    let (roots, chosen) = (held.roots(), within(&held.top, paths)?);
    let is_within = |path: &PathBuf| roots.keys().any(|root| path.starts_with(root));
    let above = roots
        .keys()
        .filter(|root| chosen.iter().any(|path| path.as_os_str() == "." || root.starts_with(path)));
    let named: Vec<_> = chosen.iter().filter(|path| is_within(path)).chain(above).cloned().collect();
    let rest = paths
        .iter()
        .zip(&chosen)
        .filter(|(_, path)| !is_within(path))
        .map(|(path, _)| path.clone())
        .collect();
    let diff = (paths.is_empty() || !named.is_empty())
        .then(|| held.diff(Request { paths: named, ..request.clone() }));
    Ok((diff.transpose()?, rest))
}

fn find(chosen: &Chosen, request: &Request) -> Result<Vec<(Part, Shown)>> {
    let sandbox = chosen.sandbox.as_deref().filter(|_| !chosen.held).map(Handle::find);
    let is_reviewed = sandbox
        .as_ref()
        .is_some_and(|found| found.as_ref().is_ok_and(|sandbox| sandbox.workspace().is_some()));
    let written = (!chosen.held && !is_reviewed)
        .then(|| crate::undo::choose(chosen.sandbox.as_deref(), &chosen.paths))
        .transpose()?;
    let Some((mut journals, paths)) = written.filter(|(journals, _)| !journals.is_empty()) else {
        return Ok(match chosen.open()? {
            Some((Changes::Sandbox(sandbox), paths)) => {
                vec![(Part::Awaiting, sandbox.diff(Request { paths, ..request.clone() }, true)?)]
            }
            Some((Changes::Held(held), paths)) => {
                vec![(Part::Held, held.diff(Request { paths, ..request.clone() })?)]
            }
            None => Vec::new(),
        });
    };
    // Of a sandbox that has been started again, only the last turn is shown.
    let mut seen = std::collections::HashSet::new();
    journals.retain(|journal| seen.insert(journal.held.top.clone()));
    let held = if sandbox.is_some() { Held::find(&journals[0].held.top)? } else { held_here()? };
    let (held, rest) = held.map_or(Ok((None, paths.clone())), |held| held_part(&held, &paths, request))?;
    let mut parts = Vec::new();
    for (journal, paths) in
        crate::undo::divide(&journals, &rest)?.into_iter().filter(|_| paths.is_empty() || !rest.is_empty())
    {
        cofferdam_state::undo::shortfall(&journal.held, &journal.header.id).into_iter().for_each(print::note);
        parts.push((
            Part::Made(journal.held.top.clone()),
            journal.diff(Request { paths, ..request.clone() })?,
        ));
    }
    Ok(parts.into_iter().chain(held.map(|held| (Part::Held, held))).collect())
}

fn describe(part: &Part, change: &Change) -> Value {
    let (kind, from) = match &change.kind {
        Kind::Added => ("added", None),
        Kind::Modified => ("modified", None),
        Kind::Deleted => ("deleted", None),
        Kind::Renamed { from } => ("renamed", Some(from.to_string_lossy())),
    };
    let held =
        change.held.as_ref().or(matches!(part, Part::Held).then_some(&Hold::NewlyProtected)).map(Hold::code);
    let mut described = json!({ "path": change.path.to_string_lossy(), "change": kind, "from": from, "held": held, "in_patch": change.in_patch, "ignored": change.is_ignored });
    if let Part::Made(top) = part {
        described["made_in"] = top.to_string_lossy().into();
    }
    described
}

/// What a patch leaves out.
fn annotate(part: &Part, Shown { changes, ignored, .. }: &Shown) {
    let is_left_out =
        |change: &Change, hold: &Hold| !change.in_patch && !change.is_remark || *hold == Hold::SetId;
    let held = changes.iter().filter_map(|change| {
        Some((&change.path, change.held.as_ref().filter(|hold| is_left_out(change, hold))?))
    });
    tell_of_held(if matches!(part, Part::Made(_)) { "not shown:" } else { "held back" }, held);
    for (directory, counts) in ignored.iter().take(MAX_LINES) {
        print::note(format_args!(
            "ignored by git, in {}: {counts}",
            shown(&PathBuf::from(".").join(directory).components().collect::<PathBuf>())
        ));
    }
    if ignored.len() > MAX_LINES {
        print::note(format_args!("and in {} more directories; --stat lists them", ignored.len() - MAX_LINES));
    }
    let unshown = changes
        .iter()
        .filter(|change| !change.in_patch && !change.is_remark && !change.is_ignored && change.held.is_none())
        .count();
    match part {
        _ if unshown == 0 => {}
        Part::Made(_) => print::note(format_args!(
            "changes that a patch cannot hold, to git's own files, directories or modes: {unshown}; see --stat"
        )),
        _ => print::note(format_args!(
            "apply will also make changes that a patch cannot hold, to git's own files, directories or modes: {unshown}; see --stat"
        )),
    }
}

pub fn run(Arguments { chosen, stat, escape, ignored }: &Arguments) -> Status {
    let form = match () {
        () if chosen.json => Form::List,
        () if *stat => Form::Stat,
        () if *escape || io::stdout().is_terminal() => Form::Escaped,
        () => Form::Patch,
    };
    let mut parts = find(chosen, &Request { paths: Vec::new(), form, shows_ignored: *ignored })?;
    if chosen.json {
        let changes = parts
            .iter()
            .flat_map(|(part, diff)| diff.changes.iter().map(move |change| describe(part, change)));
        print_json(&json!({ "changes": changes.collect::<Value>() }))?;
        return Ok(0);
    }
    if parts.iter().all(|(part, diff)| diff.changes.is_empty() && !matches!(part, Part::Awaiting)) {
        print::note(if chosen.held {
            NOTHING_HELD
        } else {
            "no sandbox's changes are left here, and nothing is held; a sandbox with `--workspace-mode review` must be named"
        });
    }
    parts.retain(|(_, diff)| !diff.changes.is_empty());
    let has_several = parts.len() > 1;
    for (part, diff) in &mut parts {
        match part {
            Part::Made(top) if has_several => {
                print::note(format_args!("the sandbox made these changes in {}:", shown(top)))
            }
            Part::Held if !chosen.held => {
                print::note("these changes are held, and the host does not have them:")
            }
            _ => {}
        }
        let mut out = io::stdout().lock();
        match diff.write(&mut out).and_then(|()| out.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(141),
            written => written.step("write the changes")?,
        }
        if form.is_patch() {
            annotate(part, diff);
        }
        if !diff.ignored.is_empty() {
            let fate = if matches!(part, Part::Awaiting) {
                "will be applied too"
            } else {
                "are undone with the rest"
            };
            print::note(format_args!("the changes that git ignores {fate}; --ignored shows them"));
        }
    }
    Ok(0)
}
