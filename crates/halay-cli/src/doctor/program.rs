//! Whether each host has the job's files, and the same ones.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use halay_bootstrap::checkup::{Finding, Group};
use rustix::fs::{Access, access};
use sha2::{Digest, Sha256};

/// With its length, this much of a file tells two builds apart.
const COMPARED_BYTES: u64 = 16 << 20;

pub fn check_directory(directory: &Path) -> Option<Finding> {
    let cause = access(directory.join("."), Access::EXEC_OK).err()?;
    Some(Finding::warning(
        "directory",
        format_args!("it cannot enter {directory:?}, so ranks start in the login's own: {cause}"),
        "if the job uses relative paths, mount or copy the directory there",
    ))
}

pub fn check_versions(group: &Group) -> io::Result<Option<Finding>> {
    let own = env!("CARGO_PKG_VERSION");
    let first = group.gather(&own.to_owned())?.swap_remove(0);
    Ok(Some(match own == first {
        true => Finding::ok("version", format_args!("Halay {own}")),
        false => Finding::problem(
            "version",
            format_args!("it has Halay {own}, and rank 0 has {first}"),
            "install one release everywhere",
        ),
    }))
}

/// Looks for the program, and for those of its arguments that are files on some host.
pub fn check_command(group: &Group, command: &[OsString]) -> io::Result<Vec<Finding>> {
    let Some((program, arguments)) = command.split_first() else { return Ok(Vec::new()) };
    let located = locate(program);
    let paths: Vec<&Path> = [located.as_deref().unwrap_or(Path::new(""))]
        .into_iter()
        .chain(arguments.iter().map(Path::new))
        .collect();
    let all = group.gather(&paths.iter().map(|path| fingerprint(path)).collect::<Vec<_>>())?;

    let mut found = vec![match &located {
        Ok(path) => Finding::ok("program", path.display()),
        Err(missing) => missing.clone(),
    }];
    for (index, (path, own)) in paths.iter().zip(&all[group.rank]).enumerate() {
        let mut holders = all
            .iter()
            .enumerate()
            .filter_map(|(rank, prints)| Some((rank, prints.get(index)?.as_ref()?)));
        let Some((rank, first)) = holders.next() else { continue };
        let what = match own {
            Some(own) if own != first => {
                format!("{path:?} is not the same as on rank {rank}'s host")
            }
            None if index > 0 => format!("{path:?} is on rank {rank}'s host, but not here"),
            _ => continue,
        };
        found.push(Finding::warning(
            "program",
            what,
            "copy it over, or put it on a shared file system",
        ));
    }
    Ok(found)
}

/// Finds what the kernel would run, interpreter and all.
fn locate(program: &OsStr) -> Result<PathBuf, Finding> {
    let path = search(program)?;
    let mut start = Vec::new();
    let _ = File::open(&path).and_then(|file| file.take(256).read_to_end(&mut start));
    let line = start.strip_prefix(b"#!").and_then(|rest| rest.split(|&byte| byte == b'\n').next());
    let words = line
        .unwrap_or_default()
        .split(|byte| b" \t".contains(byte))
        .filter(|word| !word.is_empty());
    let interpreters = match &words.map(OsStr::from_bytes).collect::<Vec<_>>()[..] {
        [env, name, ..]
            if env.as_bytes().ends_with(b"/env") && !name.as_bytes().starts_with(b"-") =>
        {
            vec![*env, *name]
        }
        words => Vec::from_iter(words.first().copied()),
    };
    match interpreters.into_iter().find(|name| search(name).is_err()) {
        Some(name) => Err(Finding::problem(
            "program",
            format_args!("{path:?} needs the interpreter {name:?}, which is missing"),
            "install it, or correct the #! line, which must not end in CRLF",
        )),
        None => Ok(path),
    }
}

fn search(program: &OsStr) -> Result<PathBuf, Finding> {
    let mut candidates = match program.as_bytes().contains(&b'/') {
        true => vec![PathBuf::from(program)],
        false => env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .map(|directory| directory.join(program))
            .collect(),
    };
    candidates.retain(|path| path.is_file());
    match (
        candidates.iter().find(|path| access(*path, Access::EXEC_OK).is_ok()),
        candidates.first(),
    ) {
        (Some(path), _) => Ok(path.clone()),
        (None, Some(path)) => Err(Finding::problem(
            "program",
            format_args!("{path:?} cannot be executed"),
            "chmod +x it, or put its interpreter before it",
        )),
        (None, None) => Err(Finding::problem(
            "program",
            format_args!("{program:?} was not found"),
            "install it at the same path on every host, and write ./NAME for one in the working directory",
        )),
    }
}

/// `None` if there is nothing at `path`.
fn fingerprint(path: &Path) -> Option<Vec<u8>> {
    let metadata = path.metadata().ok()?;
    let mut start = Vec::new();
    if metadata.is_file() {
        let _ = File::open(path).and_then(|file| file.take(COMPARED_BYTES).read_to_end(&mut start));
        start.extend(metadata.len().to_le_bytes());
    }
    Some(Sha256::digest(start)[..8].to_vec())
}
