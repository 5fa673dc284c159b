//! Fuzzes the parser that `PARSER` names. With `SAMPLES` set, it only makes a directory of first
//! inputs there for each parser.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, process};

use parsers::{PARSERS, Parser};

static CHOSEN: LazyLock<&Parser> = LazyLock::new(|| {
    let name = env::var("PARSER").unwrap_or_default();
    PARSERS.iter().find(|parser| parser.name == name).expect("PARSER names no parser")
});

fn write_samples(folder: &Path) {
    for Parser { name, samples, .. } in PARSERS {
        fs::create_dir_all(folder.join(name)).unwrap();
        for (index, sample) in samples.iter().enumerate() {
            fs::write(folder.join(format!("{name}/sample-{index}")), sample).unwrap();
        }
    }
}

libfuzzer_sys::fuzz_target!(
    init: if let Some(folder) = env::var_os("SAMPLES") {
        write_samples(folder.as_ref());
        process::exit(0);
    },
    |bytes: &[u8]| {
        (CHOSEN.parse)(bytes);
    }
);
