#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| cofferdam_proxy::fuzz::proxy(input));
