//! Copies both sides of the README's diff for candle, each as a block of statements.

use std::path::Path;
use std::{env, fs};

const README: &str = "../../../README.md";

fn main() {
    println!("cargo::rerun-if-changed={README}");
    let page = fs::read_to_string(README).unwrap();
    let diff = page.split_once("```diff\n").unwrap().1.split_once("```").unwrap().0;
    for (name, sign) in [("before.rs", '-'), ("after.rs", '+')] {
        let lines = Vec::from_iter(diff.lines().filter_map(|line| line.strip_prefix([sign, ' '])));
        let path = Path::new(&env::var_os("OUT_DIR").unwrap()).join(name);
        fs::write(path, format!("{{\n{}\n}}\n", lines.join("\n"))).unwrap();
    }
}
