//! What may reach the terminal. The names are those of xterm's control sequences.

use vte::Params;

/// The parser cuts an operating system command at 1,024 bytes and 16 fields, and a cut link leads elsewhere.
const MAX_LINK_BYTES: usize = 1000;
const MAX_LINK_FIELDS: usize = 15;

const PRIVATE_MODES: &[&[u16]] = &[
    // Cursor keys, smooth scrolling, reverse video, origin, wrapping, the cursor's blink and visibility.
    &[1, 4, 5, 6, 7, 12, 25],
    // Reverse wrapping, the keypad, and left and right margins.
    &[45, 66, 69],
    // The alternate screen.
    &[47, 1047, 1048, 1049],
    // Reports of the mouse and the focus, and their encodings.
    &[9, 1000, 1002, 1003, 1004, 1005, 1006, 1007, 1015, 1016],
    // The meta key, bracketed paste, synchronised output, graphemes, and reports of the theme and the size.
    &[1034, 2004, 2026, 2027, 2031, 2048],
];

/// Each has an answer in the terminal's own words. Those that repeat a title, a setting's name or other text
/// of the asker's would let the sandbox type into the caller's shell.
const QUERIES: &[&[&str]] = &[
    // Device attributes and the version.
    &["[c", "[0c", "[>c", "[>0c", "[>q", "[>0q"],
    // Status, the cursor's position, and whether the theme is dark.
    &["[5n", "[6n", "[?6n", "[?996n"],
    // The size of the window and of a cell.
    &["[14t", "[16t", "[18t"],
    // The keyboard's protocol.
    &["[?u", "[?4m"],
];

/// Bell, backspace, tab, line feed, vertical tab, form feed, return, and the two shifts.
pub(crate) fn is_control(byte: u8) -> bool {
    (0x07..=0x0f).contains(&byte)
}

pub(crate) fn private_mode(number: &[u16]) -> Option<u16> {
    let &[mode] = number else { return None };
    PRIVATE_MODES.iter().any(|group| group.contains(&mode)).then_some(mode)
}

pub(crate) fn is_escape(intermediates: &[u8], action: u8) -> bool {
    match intermediates {
        // Saving the cursor, indexing, tab stops, the keypad, and a full reset.
        [] => b"78DEMH=>c".contains(&action),
        // ASCII, British and line-drawing characters.
        [b'(' | b')'] => b"AB0".contains(&action),
        // Double height and width, and the alignment pattern.
        [b'#'] => b"34568".contains(&action),
        _ => false,
    }
}

/// `text` is all of the sequence after its escape.
pub(crate) fn is_control_sequence(text: &str, intermediates: &[u8], numbers: &Params, action: char) -> bool {
    let only = numbers.iter().next().filter(|_| numbers.len() == 1);
    let is_query = || QUERIES.iter().any(|group| group.contains(&text));
    match (intermediates, action) {
        // Moving, erasing, inserting, scrolling, repeating, tab stops, colours, margins, and saving the cursor.
        (
            [],
            '@' | 'A'..='M' | 'P' | 'S' | 'X' | 'Z' | '`' | 'a' | 'b' | 'd'..='g' | 'm' | 'r' | 's' | 'u',
        ) => true,
        // With more numbers, this is no scroll but a mouse mode that can hang xterm.
        ([], 'T') => only.is_some(),
        // Insert mode, and screen's cursor.
        ([], 'h' | 'l') => matches!(only, Some([4 | 34])),
        // Selective erasing; the cursor's shape; a soft reset; rectangles.
        (b"?", 'J' | 'K') | (b" ", 'q') | (b"!", 'p') | (b"$", 'r' | 't' | 'v' | 'x' | 'z' | '{') => true,
        // The keyboard protocols of xterm and of kitty.
        (b">", 'm') => numbers.iter().next() == Some(&[4]),
        (b">" | b"<" | b"=", 'u') => true,
        // Whether a mode is set.
        (b"?$", 'p') => only.and_then(private_mode).is_some(),
        _ => is_query(),
    }
}

/// The start of a link to a web page, or a link's end. Any other scheme could start a program at a click.
pub(crate) fn is_link(fields: &[&[u8]]) -> bool {
    let [b"8", _, target, rest @ ..] = fields else { return false };
    let is_web = target.starts_with(b"https://") || target.starts_with(b"http://");
    (is_web || target.is_empty() && rest.is_empty())
        && fields.len() <= MAX_LINK_FIELDS
        && fields.iter().map(|field| field.len()).sum::<usize>() <= MAX_LINK_BYTES
        && fields.iter().copied().flatten().all(u8::is_ascii_graphic)
}

/// The foreground, background or cursor colour, or one of the palette's.
pub(crate) fn is_colour_query(fields: &[&[u8]]) -> bool {
    match fields {
        [b"10" | b"11" | b"12", b"?"] => true,
        [b"4", index, b"?"] => (1..=3).contains(&index.len()) && index.iter().all(u8::is_ascii_digit),
        _ => false,
    }
}
