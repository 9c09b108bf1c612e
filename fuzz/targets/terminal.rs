#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| cofferdam_terminal::fuzz::terminal(input));
