//! Copies the program out of the README.

use std::path::Path;
use std::{env, fs};

const README: &str = "../../README.md";

fn main() {
    println!("cargo::rerun-if-changed={README}");
    let page = fs::read_to_string(README).unwrap();
    let [_, rest] = Vec::from_iter(page.split("```rust\n"))[..] else {
        panic!("the README must have just one block of Rust, or the others go untested");
    };
    let program = rest.split_once("```").unwrap().0;
    fs::write(Path::new(&env::var_os("OUT_DIR").unwrap()).join("main.rs"), program).unwrap();
}
