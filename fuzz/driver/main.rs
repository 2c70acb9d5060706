//! Hands libFuzzer's inputs to the chosen target.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ballast_fuzz::check_with_chosen_target(input));
