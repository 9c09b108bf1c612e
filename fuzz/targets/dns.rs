#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| cofferdam_init::fuzz::dns(input));
