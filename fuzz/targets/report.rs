#![no_main]

use ranksnoop_fuzz::{diagnosis, mutation};

libfuzzer_sys::fuzz_target!(|input: &[u8]| diagnosis::check(input));

libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], size: usize, most: usize, seed: u32| {
    let mutant = mutation::of(&buffer[..size], seed.into());
    let size = mutant.len().min(most);
    buffer[..size].copy_from_slice(&mutant[..size]);
    size
});
