//! A sandbox's bytes as text that is safe to show.

use std::fmt::Write;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A path as git writes it, and in quotes too if it has a space. The result is printable ASCII.
pub fn quoted(path: &Path) -> String {
    let mut text = String::new();
    for byte in path.as_os_str().as_bytes() {
        match byte {
            b'"' | b'\\' | b'\t' | b'\n' | b'\r' => text.extend(byte.escape_ascii().map(char::from)),
            b' '..=b'~' => text.push(char::from(*byte)),
            _ => drop(write!(text, "\\{byte:03o}")),
        }
    }
    if text.contains(['\\', ' ']) { format!("\"{text}\"") } else { text }
}

/// Content that cannot drive a terminal, reorder text or hide any. Tabs and line feeds stay.
pub fn escaped(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\t' | '\n' => text.push(character),
                _ if character.is_control() || is_invisible(character) => {
                    text.extend(character.escape_default())
                }
                _ => text.push(character),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// Bidirectional controls, line separators, characters of no width, and tags.
fn is_invisible(character: char) -> bool {
    matches!(
        u32::from(character),
        0x61c | 0x200b..=0x200f | 0x2028..=0x202e | 0x2060..=0x206f | 0xfeff | 0xe0000..=0xe007f
    )
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

/// Puts the step and its path before an error's cause, and keeps its kind.
pub fn cannot<E: Into<io::Error>>(step: &str, path: &Path) -> impl FnOnce(E) -> io::Error {
    move |error| {
        let error = error.into();
        io::Error::new(error.kind(), format!("cannot {step} {}: {error}", quoted(path)))
    }
}
