//! Git's patch format.

use std::io;
use std::io::{BufWriter, Write};
use std::path::Path;

use super::binary::{object_id, write_literal};
use super::hunks::Comparer;
use super::{Change, Diff, Side};
use crate::text::{escaped, quoted};
use crate::version::Version;

fn git_mode(version: &Version) -> Option<&'static str> {
    match version {
        Version::File { mode, .. } if mode & 0o100 != 0 => Some("100755"),
        Version::File { .. } => Some("100644"),
        Version::Symlink(_) => Some("120000"),
        _ => None,
    }
}

/// Whether git sees a difference.
pub fn can_show(old: &Version, new: &Version) -> bool {
    git_mode(old) != git_mode(new) || old.content() != new.content() || new.is_symlink()
}

pub fn write(diff: &Diff, out: &mut dyn Write, for_terminal: bool) -> io::Result<()> {
    let mut out = BufWriter::new(out);
    let mut patch =
        Patch { diff, comparer: Comparer::default(), prefix: place_in_repository(&diff.host.top) };
    // Git skips whatever comes before the first header.
    for change in diff.changes.iter().filter(|change| change.is_remark) {
        let mut text = Vec::new();
        patch.change(change, &mut text, true)?;
        for line in text.split_inclusive(|byte| *byte == b'\n') {
            out.write_all(&[b"# ", line].concat())?;
        }
    }
    for change in diff.changes.iter().filter(|change| change.in_patch) {
        patch.change(change, &mut out, for_terminal)?;
    }
    out.flush()
}

/// Git reads a patch's paths from the top of the repository, wherever in it `git apply` runs.
fn place_in_repository(top: &Path) -> &Path {
    let root = top.ancestors().find(|above| above.join(".git").exists());
    root.and_then(|root| top.strip_prefix(root).ok()).unwrap_or(Path::new(""))
}

struct Patch<'a> {
    diff: &'a Diff,
    comparer: Comparer,
    prefix: &'a Path,
}

impl Patch<'_> {
    fn change(&mut self, change: &Change, out: &mut dyn Write, for_terminal: bool) -> io::Result<()> {
        let [old, new] = self.diff.sides(change);
        if old.version.is_leaf()
            && new.version.is_leaf()
            && old.version.is_symlink() != new.version.is_symlink()
        {
            self.file(old, Side { version: &Version::Absent, ..new }, out, for_terminal)?;
            return self.file(Side { version: &Version::Absent, ..old }, new, out, for_terminal);
        }
        self.file(old, new, out, for_terminal)
    }

    fn file(&mut self, old: Side, new: Side, out: &mut dyn Write, for_terminal: bool) -> io::Result<()> {
        let (from, to) = (self.prefix.join(old.path), self.prefix.join(new.path));
        let (a, b) = (quoted(&Path::new("a").join(&from)), quoted(&Path::new("b").join(&to)));
        writeln!(out, "diff --git {a} {b}")?;
        let modes = (git_mode(old.version), git_mode(new.version));
        let mut kept_mode = String::new();
        match modes {
            (None, Some(mode)) => writeln!(out, "new file mode {mode}")?,
            (Some(mode), None) => writeln!(out, "deleted file mode {mode}")?,
            (Some(old), Some(new)) if old != new => writeln!(out, "old mode {old}\nnew mode {new}")?,
            (mode, _) => kept_mode = format!(" {}", mode.unwrap_or_default()),
        }
        if old.path != new.path {
            let (from, to) = (quoted(&from), quoted(&to));
            writeln!(out, "similarity index 100%\nrename from {from}\nrename to {to}")?;
        }
        if old.is_same_content(&new) {
            return Ok(());
        }
        let digits = if for_terminal { 7 } else { 40 };
        writeln!(out, "index {:.digits$}..{:.digits$}{kept_mode}", object_id(&old)?, object_id(&new)?)?;
        let (a, b) = (modes.0.map_or("/dev/null", |_| &a), modes.1.map_or("/dev/null", |_| &b));
        match old.text()?.zip(new.text()?) {
            Some((old, new)) if old == new => Ok(()),
            Some((old, new)) => {
                writeln!(out, "--- {a}\n+++ {b}")?;
                let mut hunks = Vec::new();
                self.comparer.compare(&old, &new).write(&mut hunks)?;
                out.write_all(&if for_terminal { escaped(&hunks).into_bytes() } else { hunks })
            }
            None if for_terminal => writeln!(out, "Binary files {a} and {b} differ"),
            None => {
                writeln!(out, "GIT binary patch")?;
                write_literal(&new, out)?;
                write_literal(&old, out)
            }
        }
    }
}
