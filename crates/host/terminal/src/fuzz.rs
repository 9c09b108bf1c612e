//! What must hold for any output. It checks the filter's result with a scanner that shares no code with it.

use crate::Filter;

/// Panics on a fault.
pub fn terminal(input: &[u8]) {
    let (mut whole, mut pieces) = (Filter::default(), Filter::default());
    let mut passed = whole.pass(input).to_vec();
    let in_pieces: Vec<u8> = input.chunks(3).flat_map(|chunk| pieces.pass(chunk).to_vec()).collect();
    assert_eq!(passed, in_pieces);
    assert!(passed.len() <= 3 * input.len());

    let reset = whole.reset();
    assert!(reset.is_ascii() && !reset.contains(&b'\n'));
    passed.extend(reset);
    let text = String::from_utf8(passed).expect("a stray byte could be a C1 control");
    assert!(!text.contains(
        |letter: char| letter.is_control() && !"\x07\x08\t\n\x0b\x0c\r\x0e\x0f\x1b".contains(letter)
    ));
    let mut sequences = text.split('\x1b').skip(1);
    while let Some(sequence) = sequences.next() {
        let is_open = check(sequence);
        assert!(!is_open || sequences.next().is_some_and(|next| next.starts_with('\\')), "{text:?}");
    }
    assert_eq!(Filter::default().pass(text.as_bytes()), text.as_bytes(), "a second pass changes it");
}

/// Takes what follows an escape. Returns whether it is a string that awaits its terminator.
fn check(sequence: &str) -> bool {
    let (kind, rest) = sequence.split_at_checked(1).expect("an escape stands alone");
    let (body, action) =
        rest.split_at(rest.find(|letter| !(' '..='?').contains(&letter)).unwrap_or(rest.len()));
    match kind {
        "[" => {
            let action =
                action.chars().next().filter(|action| ('@'..='~').contains(action)).expect("it is cut");
            // Printing, reports of parameters, checksums and locators, and key definitions.
            assert!(!"iyw|}~NOW".contains(action), "{sequence:?}");
            assert!(
                action != 't' || ["14", "16", "18"].contains(&body) || body.ends_with('$'),
                "{sequence:?}"
            );
            assert!(action != 'n' || ["5", "6", "?6", "?996"].contains(&body), "{sequence:?}");
            false
        }
        "]" => {
            let text = rest.split('\x07').next().unwrap_or_default();
            let is_query = text.ends_with(";?")
                && ["4;", "10;", "11;", "12;"].iter().any(|start| text.starts_with(start));
            assert!(is_query && text.len() <= 7 || text.starts_with("8;"), "{sequence:?}");
            !rest.contains('\x07')
        }
        _ => {
            assert!("78DEMH=>c()#".contains(kind), "{sequence:?}");
            false
        }
    }
}
