#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ranksnoop_fuzz::traffic::check(input));
