//! The modes that the sandbox has changed, and so that its exit must put back.

use std::collections::BTreeSet;

use vte::Params;

const SHIFT_OUT: u8 = 0x0e;
const SHIFT_IN: u8 = 0x0f;
const ALTERNATE_SCREENS: [u16; 3] = [1049, 1047, 47];
/// Wrapping and the cursor's visibility. A shell has every other private mode off.
const USUALLY_ON: [u16; 2] = [7, 25];
/// 1048 saves the cursor and is no mode. The others are the user's settings, whose usual values are not known.
const NOT_RESTORED: [u16; 3] = [1007, 1034, 1048];

const CURSOR: u16 = 25;
const MOUSE: [u16; 4] = [9, 1000, 1002, 1003];
/// Cursor keys, focus reports and bracketed paste. Shells' prompts ask for these too.
const KEYS: [u16; 3] = [1, 1004, 2004];

/// How the output so far uses the screen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Drawing {
    #[default]
    Lines,
    /// As a progress bar does.
    WithoutCursor,
    FullScreen,
}

#[derive(Default)]
pub(crate) struct Modes {
    /// The private modes that differ from the usual.
    private: BTreeSet<u16>,
    /// For each other setting that differs, the sequence that puts it back.
    undo: BTreeSet<&'static str>,
    /// How many entries are on the kitty keyboard stacks of the main and the alternate screen.
    keyboard_depths: [u16; 2],
    pub is_in_link: bool,
}

impl Modes {
    fn set(&mut self, undo: &'static str, is_changed: bool) {
        if is_changed {
            self.undo.insert(undo);
        } else {
            self.undo.remove(undo);
        }
    }

    pub fn set_private(&mut self, mode: u16, is_on: bool) {
        if is_on == USUALLY_ON.contains(&mode) {
            self.private.remove(&mode);
        } else if !NOT_RESTORED.contains(&mode) {
            self.private.insert(mode);
        }
    }

    pub fn note_control(&mut self, byte: u8) {
        if matches!(byte, SHIFT_OUT | SHIFT_IN) {
            self.set("\x0f", byte == SHIFT_OUT);
        }
    }

    pub fn note_escape(&mut self, intermediates: &[u8], action: u8) {
        match (intermediates, action) {
            ([], b'=' | b'>') => self.set("\x1b>", action == b'='),
            (b"(", _) => self.set("\x1b(B", action != b'B'),
            // Restoring the cursor brings back the colours and characters that were saved with it.
            ([], b'8') => self.undo.extend(["\x1b(B", "\x1b[m"]),
            _ => {}
        }
    }

    pub fn note_control_sequence(&mut self, intermediates: &[u8], numbers: &Params, action: char) {
        let mut values = numbers.iter().flatten().copied();
        let (first, second) = (values.next().unwrap_or(0), values.next().unwrap_or(0));
        let screen = usize::from(self.is_on_alternate_screen());
        let depth = &mut self.keyboard_depths[screen];
        match (intermediates, action) {
            ([], 'm') => self.set("\x1b[m", first != 0 || numbers.len() > 1),
            // Setting the margins sends the cursor home, so it is saved around that.
            ([], 'r') => self.set("\x1b7\x1b[r\x1b8", first > 1 || second != 0),
            ([], 'h' | 'l') if first == 4 => self.set("\x1b[4l", action == 'h'),
            (b" ", 'q') => self.set("\x1b[0 q", first != 0),
            (b">", 'm') => self.set("\x1b[>4m", second != 0),
            (b"=", 'u') => self.set("\x1b[=0u", first != 0 || second > 1),
            (b">", 'u') => *depth = depth.saturating_add(1),
            (b"<", 'u') => *depth = depth.saturating_sub(first.max(1)),
            _ => {}
        }
    }

    fn is_on_alternate_screen(&self) -> bool {
        ALTERNATE_SCREENS.iter().any(|mode| self.private.contains(mode))
    }

    pub fn drawing(&self) -> Drawing {
        let has_any = |modes: &[u16]| modes.iter().any(|mode| self.private.contains(mode));
        match self.private.contains(&CURSOR) {
            _ if self.is_on_alternate_screen() || has_any(&MOUSE) => Drawing::FullScreen,
            // A pager asks for the cursor keys and not for pastes, where a shell's prompt asks for both.
            _ if has_any(&[1]) && !has_any(&[2004]) => Drawing::FullScreen,
            true if has_any(&KEYS) => Drawing::FullScreen,
            true => Drawing::WithoutCursor,
            false => Drawing::Lines,
        }
    }

    pub fn reset(&self) -> String {
        let pop = |depth: u16| if depth == 0 { String::new() } else { format!("\x1b[<{depth}u") };
        let toggle =
            |mode: &u16| format!("\x1b[?{mode}{}", if USUALLY_ON.contains(mode) { 'h' } else { 'l' });
        let mut text = String::new();
        if self.is_on_alternate_screen() {
            text += &pop(self.keyboard_depths[1]);
        }
        text.extend(self.private.iter().rev().map(toggle));
        text += &pop(self.keyboard_depths[0]);
        // The margins come first, since restoring the cursor there would undo the others.
        let (margins, others): (Vec<&str>, Vec<_>) =
            self.undo.iter().partition(|undo| undo.starts_with("\x1b7"));
        text.extend(margins.into_iter().chain(others));
        if self.is_in_link {
            text += "\x1b]8;;\x1b\\";
        }
        text
    }
}
