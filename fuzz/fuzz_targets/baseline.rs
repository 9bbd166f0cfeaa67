//! Suppression files, and the matching of their patterns.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| leakhound::fuzz_baseline(input));
