//! Holds every instruction set to a plain reference, bit for bit.
//!
//! The harness is custom so that the tests of an instruction set which this CPU lacks are reported
//! as ignored.

mod cast;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod float_mode;
mod integer_mean;
mod quantise;
mod reduce;
mod reference;
mod samples;
mod scale;
mod threads;

use halay_kernels::{Isa, Kernels};
use libtest_mimic::{Arguments, Trial};

type Test = (&'static str, fn(&Kernels));

macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[$crate::Test] = &[$((stringify!($test), $test)),*];
    };
}
use tests;

fn main() -> std::process::ExitCode {
    let suites = [
        ("cast", cast::TESTS),
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        ("float_mode", float_mode::TESTS),
        ("integer_mean", integer_mean::TESTS),
        ("quantise", quantise::TESTS),
        ("reduce", reduce::TESTS),
        ("scale", scale::TESTS),
        ("threads", threads::TESTS),
    ];
    let mut trials = vec![Trial::test("the_best_instruction_set_is_chosen", || {
        let best = Isa::ALL.iter().rfind(|&&isa| Kernels::with_isa(isa, 1).is_some());
        assert_eq!(Some(&Kernels::new(1).isa()), best);
        Ok(())
    })];
    for &isa in Isa::ALL {
        let is_missing = Kernels::with_isa(isa, 1).is_none();
        for (suite, tests) in suites {
            trials.extend(tests.iter().map(|&(name, test)| {
                Trial::test(format!("{}::{suite}::{name}", isa.name()), move || {
                    test(&Kernels::with_isa(isa, 1).ok_or("this CPU lacks the instruction set")?);
                    Ok(())
                })
                .with_ignored_flag(is_missing)
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
