//! Compares two texts line by line.

use std::io;
use std::io::Write;
use std::ops::Range;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffOp, capture_diff_slices_deadline};

const CONTEXT: usize = 3;
/// Past these, a comparison is still right but no longer short.
const TIME_FOR_ONE: Duration = Duration::from_secs(1);
const TIME_FOR_ALL: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Comparer {
    spent: Duration,
}

pub struct Comparison<'a> {
    old: Vec<&'a [u8]>,
    new: Vec<&'a [u8]>,
    /// Lines of the old text, and those of the new that take their place.
    edits: Vec<(Range<usize>, Range<usize>)>,
}

impl Comparer {
    pub fn compare<'a>(&mut self, old: &'a [u8], new: &'a [u8]) -> Comparison<'a> {
        let [old, new] =
            [old, new].map(|text| text.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
        let start = Instant::now();
        let deadline = start + TIME_FOR_ALL.saturating_sub(self.spent).min(TIME_FOR_ONE);
        let (mut edits, mut at) = (Vec::new(), (0, 0));
        for step in capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(deadline)) {
            let end = (at.0 + step.old_range().len(), at.1 + step.new_range().len());
            edits.extend((!matches!(step, DiffOp::Equal { .. })).then_some((at.0..end.0, at.1..end.1)));
            at = end;
        }
        self.spent += start.elapsed();
        Comparison { old, new, edits }
    }
}

impl Comparison<'_> {
    /// The lines removed, and those added.
    pub fn counts(&self) -> (usize, usize) {
        self.edits.iter().fold((0, 0), |sum, (old, new)| (sum.0 + old.len(), sum.1 + new.len()))
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for hunk in self.edits.chunk_by(|(one, _), (next, _)| next.start - one.end <= 2 * CONTEXT) {
            let (first, last) = (&hunk[0], &hunk[hunk.len() - 1]);
            let (before, after) = (first.0.start.min(CONTEXT), (self.old.len() - last.0.end).min(CONTEXT));
            let old = first.0.start - before..last.0.end + after;
            let new = first.1.start - before..last.1.end + after;
            writeln!(out, "@@ -{} +{} @@", span(&old), span(&new))?;
            let mut at = old.start;
            for (removed, added) in hunk {
                write_lines(out, b' ', &self.old[at..removed.start])?;
                write_lines(out, b'-', &self.old[removed.clone()])?;
                write_lines(out, b'+', &self.new[added.clone()])?;
                at = removed.end;
            }
            write_lines(out, b' ', &self.old[at..old.end])?;
        }
        Ok(())
    }
}

fn span(lines: &Range<usize>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => format!("{}", lines.start + 1),
        count => format!("{},{count}", lines.start + 1),
    }
}

fn write_lines(out: &mut dyn Write, sign: u8, lines: &[&[u8]]) -> io::Result<()> {
    lines.iter().try_for_each(|line| {
        out.write_all(&[sign])?;
        out.write_all(line)?;
        if line.ends_with(b"\n") { Ok(()) } else { out.write_all(b"\n\\ No newline at end of file\n") }
    })
}
