//! Tests of the real binary, with real processes.

mod bench;
mod collectives;
mod doctor;
mod elastic;
mod explain;
mod gpu;
mod harness;
mod horovodrun;
mod hosts;
mod lost_rank;
mod run;
mod scale;
mod secrets;
mod simulate;
mod status;
mod step;
mod stopping;
mod tuning;
