//! Filters a sandbox's output for the caller's terminal. No I/O.
//!
//! What draws in the window passes, and so do the queries whose answers the sandbox cannot word. All else is dropped.
//! A sequence is written only once it is whole, so the terminal never parses one otherwise than the filter did.

mod allowlist;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod modes;
#[cfg(test)]
mod tests;

use vte::{Params, Parser, Perform};

pub use crate::modes::Drawing;
use crate::modes::Modes;

const ESCAPE: u8 = 0x1b;
const STRING_TERMINATOR: &[u8] = b"\x1b\\";
/// A longer escape or control sequence is dropped.
const MAX_SEQUENCE_BYTES: usize = 256;

#[derive(Default)]
pub struct Filter {
    parser: Parser,
    writer: Writer,
}

impl Filter {
    /// What the terminal may have of `bytes`. A sequence may be split over any number of calls.
    pub fn pass(&mut self, bytes: &[u8]) -> &[u8] {
        self.writer.out.clear();
        for &byte in bytes {
            self.writer.note(byte);
            self.parser.advance(&mut self.writer, &[byte]);
        }
        &self.writer.out
    }

    pub fn drawing(&self) -> Drawing {
        self.writer.modes.drawing()
    }

    /// What puts back every mode that the output so far has left changed. It is one line of ASCII.
    pub fn reset(&self) -> Vec<u8> {
        self.writer.modes.reset().into()
    }
}

#[derive(Default)]
struct Writer {
    out: Vec<u8>,
    /// The printable ASCII since the last escape. The parser's own account does not tell `0` from no number.
    sequence: String,
    modes: Modes,
    /// After `ESC k`, with which screen and tmux take a window's name. The parser would take the name for text.
    is_in_title: bool,
}

impl Writer {
    fn note(&mut self, byte: u8) {
        if byte == ESCAPE {
            self.sequence.clear();
            self.is_in_title = false;
        } else if (b' '..=b'~').contains(&byte) && self.sequence.len() <= MAX_SEQUENCE_BYTES {
            self.sequence.push(byte.into());
        }
    }

    fn is_whole(&self, is_overlong: bool) -> bool {
        !is_overlong && self.sequence.len() <= MAX_SEQUENCE_BYTES
    }

    fn write_sequence(&mut self) {
        self.out.push(ESCAPE);
        self.out.extend(self.sequence.as_bytes());
    }

    fn set_private_modes(&mut self, numbers: &Params, action: char) {
        let mut allowed = Vec::new();
        for mode in numbers.iter().filter_map(allowlist::private_mode) {
            self.modes.set_private(mode, action == 'h');
            allowed.push(mode.to_string());
        }
        if !allowed.is_empty() {
            self.out.extend(format!("\x1b[?{}{action}", allowed.join(";")).as_bytes());
        }
    }
}

impl Perform for Writer {
    fn print(&mut self, character: char) {
        if !character.is_control() && !self.is_in_title {
            self.out.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
        }
    }

    fn execute(&mut self, byte: u8) {
        self.is_in_title = false;
        if allowlist::is_control(byte) {
            self.modes.note_control(byte);
            self.out.push(byte);
        }
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], is_overlong: bool, action: u8) {
        self.is_in_title = self.sequence == "k";
        if self.is_whole(is_overlong) && allowlist::is_escape(intermediates, action) {
            self.modes.note_escape(intermediates, action);
            self.write_sequence();
        }
    }

    fn csi_dispatch(&mut self, numbers: &Params, intermediates: &[u8], is_overlong: bool, action: char) {
        if !self.is_whole(is_overlong) {
            return;
        }
        if let (b"?", 'h' | 'l') = (intermediates, action) {
            self.set_private_modes(numbers, action);
        } else if allowlist::is_control_sequence(&self.sequence, intermediates, numbers, action) {
            self.modes.note_control_sequence(intermediates, numbers, action);
            self.write_sequence();
        }
    }

    fn osc_dispatch(&mut self, fields: &[&[u8]], ends_with_bell: bool) {
        let is_link = allowlist::is_link(fields);
        if is_link {
            self.modes.is_in_link = fields[2..] != [b""];
        }
        if is_link || allowlist::is_colour_query(fields) {
            let end = if ends_with_bell { b"\x07" } else { STRING_TERMINATOR };
            self.out.extend([b"\x1b]", &*fields.join(&b';'), end].concat());
        }
    }
}
