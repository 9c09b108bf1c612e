//! Bytes from the sandbox, as text of a size that fits a model's context.

use std::io;
use std::io::Write;

/// Of one stream, one piece of a file, or one patch.
pub(crate) const MAX_BYTES: usize = 32 << 10;

/// A client may show it on a terminal, so control characters are escaped, but for line ends and tabs.
pub(crate) fn harmless(bytes: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        if character.is_control() && !"\n\t\r".contains(character) {
            text.extend(character.escape_default())
        } else {
            text.push(character)
        }
    }
    text
}

/// The start and the end, which is where a failing command says why.
pub(crate) fn shorten(bytes: &[u8]) -> String {
    let text = harmless(bytes);
    if text.len() <= MAX_BYTES {
        return text;
    }
    let (head, tail) =
        (text.floor_char_boundary(MAX_BYTES / 2), text.ceil_char_boundary(text.len() - MAX_BYTES / 2));
    format!("{}\n[{} bytes are left out]\n{}", &text[..head], tail - head, &text[tail..])
}

/// Keeps the first [`MAX_BYTES`] that are written, and counts the rest.
#[derive(Default)]
pub(crate) struct Start {
    pub kept: Vec<u8>,
    pub dropped: usize,
}

impl Write for Start {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (kept, dropped) = bytes.split_at(bytes.len().min(MAX_BYTES - self.kept.len()));
        self.kept.extend(kept);
        self.dropped += dropped.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
