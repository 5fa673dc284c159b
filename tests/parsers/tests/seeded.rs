//! Each parser on its samples, mangled as a seed likes. `fuzz/` does the same with more cunning.

use std::panic::catch_unwind;

use fastrand::Rng;
use parsers::{PARSERS, Parser};

const SEEDS: u64 = 3000;
const AWKWARD: [&[u8]; 8] = [
    b"18446744073709551616",
    b"4294967295",
    b"-1",
    b"1e-99",
    "\u{feff}é".as_bytes(),
    b"[0-99999999]",
    &[0xff, 0xff, 0xff, 0xff, 0x0f],
    &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01],
];

fn mangle(samples: &[&[u8]], random: &mut Rng) -> Vec<u8> {
    let mut bytes = random.choice(samples).unwrap().to_vec();
    for _ in 0..random.usize(..6) {
        let start = random.usize(..=bytes.len());
        let end = bytes.len().min(start + random.usize(..3));
        let patch = match random.u8(..5) {
            0 => random.choice(samples).unwrap().to_vec(),
            1 => random.choice(AWKWARD).unwrap().to_vec(),
            2 => vec![random.u8(..)],
            3 => vec![random.u8(..4)],
            _ => Vec::new(),
        };
        bytes.splice(start..end, patch);
    }
    bytes
}

#[test]
fn no_input_makes_a_parser_panic() {
    for Parser { name, parse, samples } in PARSERS {
        let is_accepted = |seed: &u64| {
            let bytes = mangle(samples, &mut Rng::with_seed(*seed));
            let outcome = catch_unwind(|| parse(&bytes));
            outcome.unwrap_or_else(|_| panic!("{name} panics on \"{}\"", bytes.escape_ascii()))
        };
        // Inputs that were all refused at their first byte would prove little.
        let accepted = (0..SEEDS).filter(is_accepted).count() as u64;
        assert!((10..SEEDS - 10).contains(&accepted), "{name} accepted {accepted}");
    }
}
