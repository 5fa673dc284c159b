//! Hands the manual's programs and commands to scripts/run-manual and scripts/check-release.

use std::path::Path;
use std::process::ExitCode;
use std::{env, fs, io};

use manual::{Page, programs, script};

const USAGE: &str = "usage: manual extract SUITE DIR | manual script PAGE [LEFT-OUT]...";

fn main() -> ExitCode {
    let arguments = Vec::from_iter(env::args().skip(1));
    let outcome = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["extract", suite, directory] => extract(suite, Path::new(directory)),
        ["script", page, ref left_out @ ..] => {
            Page::read(Path::new(page)).map(|page| print!("{}", script(&page, left_out)))
        }
        _ => Err(io::Error::other(USAGE)),
    };
    outcome
        .inspect_err(|error| eprintln!("manual: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Writes `NAME/TITLE` and `NAME.output` for each program of `suite`, and prints its name and title.
fn extract(suite: &str, directory: &Path) -> io::Result<()> {
    let mut programs = programs(&Page::manual()?);
    programs.retain(|program| program.suite == Some(suite));
    if programs.is_empty() {
        return Err(io::Error::other(format!("no program belongs to the suite {suite:?}")));
    }
    for program in programs {
        let file = directory.join(&program.name).join(&program.title);
        fs::create_dir_all(file.parent().unwrap_or(directory))?;
        fs::write(file, program.code)?;
        fs::write(directory.join(format!("{}.output", program.name)), program.output)?;
        println!("{} {}", program.name, program.title);
    }
    Ok(())
}
