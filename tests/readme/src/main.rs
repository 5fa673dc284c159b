//! The Rust program of the README.

include!(concat!(env!("OUT_DIR"), "/main.rs"));
