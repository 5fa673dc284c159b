//! Runs the program of the manual that `MANUAL_PROGRAM` names. See scripts/run-manual.

include!(concat!(env!("OUT_DIR"), "/programs.rs"));
