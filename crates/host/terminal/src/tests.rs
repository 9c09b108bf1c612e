use crate::{Filter, fuzz};

fn passed(input: impl AsRef<[u8]>) -> String {
    String::from_utf8(Filter::default().pass(input.as_ref()).into()).unwrap()
}

fn reset_after(input: &str) -> String {
    let mut filter = Filter::default();
    filter.pass(input.as_bytes());
    String::from_utf8(filter.reset()).unwrap()
}

#[test]
fn what_draws_or_asks_in_the_terminals_words_passes_unchanged() {
    for text in [
        "plain\ttext é 漢 😀\r\n\x07\x08",
        "\x1b[m\x1b[0;1;38;5;0m\x1b[38:2::1:2:3m\x1b[4:3m\x1b[;5H\x1b[2J\x1b[3J\x1b[r\x1b[5b",
        "\x1b[?1049h\x1b[?1006;1000h\x1b[?2004h\x1b[?25l\x1b=\x1b(0qq\x1b(B\x1b[2 q\x1b[>4;2m\x1b[>1u",
        "\x1b[c\x1b[>c\x1b[6n\x1b[>q\x1b[18t\x1b[?2026$p\x1b]11;?\x07\x1b]4;7;?\x1b\\",
        "\x1b]8;id=1;https://example.com/a;b\x1b\\link\x1b]8;;\x1b\\",
    ] {
        assert_eq!(passed(text), text);
    }
}

#[test]
fn what_acts_outside_the_window_or_types_is_dropped() {
    for text in [
        "\x1b]52;c;aGk=\x07",
        "\x1b]52;c;?\x1b\\",
        "\x1b]0;title\x07\x1b[21t",
        "\x1bktitle\x1b\\",
        "\x1b[8;1;1t\x1b[2t\x1b[4294967317t\x1b[18;21t",
        "\x1bP0;1q\"1;1;2;2#0~~-\x1b\\",
        "\x1bP$qtext\x1b\\\x1bP+q544e\x1b\\",
        "\x1bPtmux;\x1b\x1b]52;c;aGk=\x07\x1b\\",
        "\x1b_Gt=f;L2V0Yy9wYXNzd2Q=\x1b\\",
        "\x1b]1337;File=:aGk=\x07\x1b]7;file:///\x07\x1b]9;note\x07\x1b]50;?\x07\x1b]11;red\x07",
        "\x1b]8;;file:///bin/sh\x07\x1b]8;;x-run://y\x07",
        "\x05\x1bZ\x1b[5i\x1b%@\x1b G\x1b[?3h\x1b[?2l\x1b[?1001h\x1b[1;1;1;1;1T\x1b[?7777$p",
        "\u{9b}\u{9d}\u{90}\x7f",
    ] {
        assert_eq!(passed(format!("a{text}b")), "ab", "{text:?}");
    }
    assert_eq!(passed(b"\x9d52;c;aGk=\x9c\xff"), "52;c;aGk=\u{fffd}");
    assert_eq!(passed("\x1b[?3;25l"), "\x1b[?25l");
    assert_eq!(passed(format!("\x1b]8;;https://example.com/{}\x07", "a".repeat(1 << 20))), "");
}

#[test]
fn only_what_is_left_changed_is_reset() {
    assert_eq!(reset_after("\x1b[?1049h\x1b[?25l\x1b[31mx\x1b[m\x1b[?25h\x1b[?1049l\x1b[>1u\x1b[<u"), "");
    assert_eq!(
        reset_after("\x1b[>1u\x1b[?1049h\x1b[>3u\x1b[?25l\x1b[?1000h\x1b[2;9r\x1b[8m\x1b(0\x1bPq~"),
        "\x1b[<1u\x1b[?1049l\x1b[?1000l\x1b[?25h\x1b[<1u\x1b7\x1b[r\x1b8\x1b(B\x1b[m"
    );
}

#[test]
fn random_output_keeps_the_fuzz_targets_promises() {
    let parts: Vec<&[u8]> = b"\x1b \x1b[ \x1b] \x1bP \x1b\\ \x1b_ \x07 \x18 \n ? > $ ; : 0 4 8 11 21 52 1049 h l m n p q t u k ( \
        http:// \x9b \x9c \xc2 \xc3\xa9 \x7f"
        .split(|byte| *byte == b' ')
        .collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        fuzz::terminal(
            &(0..14).flat_map(|_| parts[random.usize(..parts.len())]).copied().collect::<Vec<_>>(),
        );
    }
}
