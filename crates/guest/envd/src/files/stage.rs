//! An upload waits here until all of it has come, so that one that is cut off leaves the old file as it was.

use std::fs::File;
use std::io;
use std::io::{BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

/// What the name of a stage starts with, for the moment that it has one. Watchers leave it out.
pub(super) const PREFIX: &str = ".cofferdam-upload-";
/// This much stays in memory.
const HEAD_BYTES: usize = 1 << 20;

pub(super) struct Stage {
    head: Vec<u8>,
    rest: Option<File>,
}

impl Stage {
    pub fn fill(content: &mut dyn Read, directory: &Path) -> io::Result<Self> {
        let mut head = Vec::new();
        content.take(HEAD_BYTES as u64).read_to_end(&mut head)?;
        if head.len() < HEAD_BYTES {
            return Ok(Self { head, rest: None });
        }
        let rest = tempfile::Builder::new().prefix(PREFIX).tempfile_in(directory)?.into_file();
        let mut writer = BufWriter::with_capacity(HEAD_BYTES, &rest);
        io::copy(content, &mut writer)?;
        writer.flush()?;
        drop(writer);
        Ok(Self { head, rest: Some(rest) })
    }

    /// Writes in place, so that links, owners and watchers are as after any write. It goes from the end: what needs
    /// new room is written before any old byte is, and each piece of the stage gives up its own room first.
    pub fn pour(self, file: &File) -> io::Result<()> {
        let old = file.metadata()?.len();
        let write = |piece: &[u8], start: u64| {
            let (over, beyond) = piece
                .split_at(usize::try_from(old.saturating_sub(start)).unwrap_or(usize::MAX).min(piece.len()));
            file.write_all_at(beyond, start + over.len() as u64).inspect_err(|_| _ = file.set_len(old))?;
            file.write_all_at(over, start)
        };
        let mut size = self.head.len() as u64;
        if let Some(rest) = self.rest {
            let (mut end, mut piece) = (rest.metadata()?.len(), vec![0; HEAD_BYTES]);
            size += end;
            while end > 0 {
                let start = (end - 1) / HEAD_BYTES as u64 * HEAD_BYTES as u64;
                let piece = &mut piece[..usize::try_from(end - start).unwrap_or(HEAD_BYTES)];
                rest.read_exact_at(piece, start)?;
                rest.set_len(start)?;
                write(piece, HEAD_BYTES as u64 + start)?;
                end = start;
            }
        }
        write(&self.head, 0)?;
        if size < old { file.set_len(size) } else { Ok(()) }
    }
}
