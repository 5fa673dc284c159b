//! Tests of the real binary, with real processes.

mod harness;
mod run;
mod stopping;
