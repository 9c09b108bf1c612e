//! A line for each change, in the manner of `git diff --stat`.

use std::io;
use std::io::{BufWriter, Write};

use super::{Change, Diff, Host, Kind, is_in_git};
use crate::text::quoted;

const MAX_NAME_WIDTH: usize = 60;
const MAX_BAR_WIDTH: usize = 40;

pub fn write(
    Diff { changes, ignored, is_repository, side, .. }: &Diff,
    out: &mut dyn Write,
) -> io::Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let (mut out, (word, words)) = (
        BufWriter::new(out),
        if *side == Host::Old { ("held", "held back") } else { ("not shown", "not shown") },
    );
    let is_git_data = |change: &&Change| {
        change.is_shown
            && (*is_repository || is_in_git(&change.path))
            && !change.is_remark
            && !moves_branch(change)
    };
    let (in_git, listed): (Vec<_>, Vec<_>) =
        changes.iter().filter(|change| !change.is_ignored).partition(is_git_data);
    let width = listed.iter().map(|change| name(change).len()).max().unwrap_or(0).min(MAX_NAME_WIDTH);
    let most = listed.iter().map(|change| change.insertions + change.deletions).max().unwrap_or(0);
    for change in &listed {
        writeln!(out, " {:width$} | {}", name(change), describe(change, most, word))?;
    }
    for (directory, counts) in ignored {
        let name = quoted(&if directory.as_os_str().is_empty() { "./".into() } else { directory.join("") });
        writeln!(out, " {name:width$} | ignored by git: {counts}")?;
    }
    if !in_git.is_empty() {
        let removed = in_git.iter().filter(|change| change.kind == Kind::Deleted).count();
        writeln!(
            out,
            " {} in git directories ({removed} deleted), not in the patch",
            count(in_git.len(), "change")
        )?;
    }
    let (shown, held): (Vec<&Change>, Vec<_>) = listed.iter().partition(|change| change.is_shown);
    let insertions = count(shown.iter().map(|change| change.insertions).sum(), "insertion");
    let deletions = count(shown.iter().map(|change| change.deletions).sum(), "deletion");
    let held = if held.is_empty() { String::new() } else { format!(", {} {words}", held.len()) };
    writeln!(out, " {} changed, {insertions}(+), {deletions}(-){held}", count(shown.len(), "file"))?;
    out.flush()
}

fn moves_branch(change: &Change) -> bool {
    let has = |part: &str| change.path.iter().any(|name| name == part);
    (change.old.is_leaf() || change.new.is_leaf())
        && !has("logs")
        && (has("refs") || has("HEAD") || has("packed-refs"))
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn name(change: &Change) -> String {
    match &change.kind {
        Kind::Renamed { from } => format!("{} => {}", quoted(from), quoted(&change.path)),
        _ => quoted(&change.path),
    }
}

fn describe(change: &Change, most: usize, word: &str) -> String {
    let Change { old, new, insertions, deletions, .. } = change;
    let mut parts = Vec::new();
    if change.is_binary {
        let [old, new] = [old, new].map(|version| version.content().map_or(0, |content| content.size));
        parts.push(format!("Bin {old} -> {new} bytes"));
    } else if change.in_patch || change.is_remark {
        let bar =
            |sign: &str, lines: usize| sign.repeat((lines * MAX_BAR_WIDTH).div_ceil(most.max(MAX_BAR_WIDTH)));
        let (digits, lines) = (most.to_string().len(), insertions + deletions);
        parts.push(
            format!("{lines:digits$} {}{}", bar("+", *insertions), bar("-", *deletions)).trim_end().into(),
        );
    }
    if change.is_shown {
        match (old.is_directory(), new.is_directory(), old.mode().zip(new.mode())) {
            (false, true, _) => parts.push("new directory".into()),
            (true, false, _) => parts.push("directory removed".into()),
            (_, _, Some((old, new))) if old != new => parts.push(format!("mode {old:o} -> {new:o}")),
            _ if parts.is_empty() => parts.push(if new.is_absent() { "removed" } else { "written" }.into()),
            _ => {}
        }
    }
    parts.extend(change.held.iter().map(|hold| format!("{word}: {}", hold.code())));
    parts.join(", ")
}
