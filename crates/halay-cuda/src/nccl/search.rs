//! Finding `libnccl.so.2` where users have it.
//!
//! A wheel goes before the loader's path: a framework that is imported later gets whichever copy
//! was loaded first, and needs that of its own environment.
//!
//! Unless `HALAY_NCCL_LIB` names it, the first usable one of these counts:
//!
//! - a copy that the process has loaded. If that one is too old, no other is tried;
//! - NVIDIA's or PyTorch's wheel: on `PYTHONPATH`, or under `VIRTUAL_ENV`, `CONDA_PREFIX`, the
//!   program's own prefix, that of each `python3` on `PATH`, or `~/.local`;
//! - the copy on the loader's path.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, mem};

use halay_core::Result;
use libloading::Library;
use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use super::interface::{Functions, SUCCESS};
use super::{Nccl, OLDEST, Version};
use crate::driver::{failure, first_cause, loader_path};

const LIBRARY: &str = "libnccl.so.2";
const WHEELS: [&str; 2] = ["nvidia/nccl/lib", "torch/lib"];

pub fn find(chosen: Option<&Path>) -> Result<Nccl> {
    if let Some(chosen) = chosen {
        let file = if chosen.is_dir() { chosen.join(LIBRARY) } else { chosen.into() };
        return load(&file, 0).flatten().map_err(|why| {
            let chosen = chosen.display();
            failure(format_args!("HALAY_NCCL_LIB={chosen}: {why}; correct or unset it"))
        });
    }
    // A second copy beside the program's would have its symbols mixed up with that one's.
    if let Ok(loaded) = load(LIBRARY.as_ref(), libc::RTLD_NOLOAD) {
        return loaded.map_err(|why| {
            failure(format_args!("the program has loaded NCCL, but {why}; upgrade that copy"))
        });
    }
    let directories = python_directories();
    let wheels = directories.iter().flat_map(|root| WHEELS.map(|lib| root.join(lib).join(LIBRARY)));
    let mut objections = Vec::new();
    for file in wheels.filter(|file| file.exists()).chain([LIBRARY.into()]) {
        match load(&file, 0).flatten() {
            Ok(nccl) => return Ok(nccl),
            Err(why) => objections.push(why),
        }
    }
    let directories: Vec<_> = directories.iter().map(|path| path.display().to_string()).collect();
    Err(failure(format_args!(
        "found no usable NCCL in this process, in the wheels of [{}], or in {}: {}; run \
         `pip install nvidia-nccl-cu12`, or set HALAY_NCCL_LIB",
        directories.join(", "),
        loader_path(),
        objections.join(", and "),
    )))
}

/// The outer error is the loader's, and the inner one says why the library will not do.
fn load(file: &Path, flags: c_int) -> Result<Result<Nccl, String>, String> {
    // SAFETY: NCCL's initialisers have no preconditions.
    let library = unsafe { unix::Library::open(Some(file), RTLD_NOW | RTLD_LOCAL | flags) };
    library.map(|library| examine(file, library.into())).map_err(|cause| first_cause(&cause))
}

fn examine(file: &Path, library: Library) -> Result<Nccl, String> {
    let lacks = |name| format!("{} has no {name}", file.display());
    // SAFETY: this is its type in every release.
    let get_version =
        unsafe { library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion") };
    let (get_version, mut code) = (*get_version.map_err(|_| lacks("ncclGetVersion"))?, 0);
    let path = file_of(get_version as *const _).unwrap_or_else(|| file.into());
    // SAFETY: the pointer is to a local.
    if unsafe { get_version(&mut code) } != SUCCESS || Version(code) < OLDEST {
        let (path, version) = (path.display(), Version(code));
        return Err(format!("{path} is NCCL {version}, and Halay needs {OLDEST} or later"));
    }
    // SAFETY: it is NCCL, and is never unloaded.
    let functions = unsafe { Functions::of(&library) }.map_err(lacks)?;
    mem::forget(library);
    Ok(Nccl { version: Version(code), path, functions })
}

fn file_of(function: *const libc::c_void) -> Option<PathBuf> {
    // SAFETY: the struct is plain data, and `dladdr` leaves in it the loader's own string or null.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        (libc::dladdr(function, &mut found) != 0 && !found.dli_fname.is_null())
            .then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}

/// Where pip installs, for the Python that this is or that the user would run. None is started.
fn python_directories() -> Vec<PathBuf> {
    let listed = |name| Vec::from_iter(env::var_os(name).iter().flat_map(env::split_paths));
    let pythons = listed("PATH").into_iter().map(|directory| directory.join("python3"));
    // The first argument keeps the link into a virtual environment, which `current_exe` follows.
    let programs =
        (env::args_os().take(1).map(PathBuf::from)).chain(pythons.filter(|python| python.exists()));
    let prefixes = (["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().flat_map(listed))
        .chain(programs.filter_map(|program| Some(program.parent()?.parent()?.to_owned())))
        .flat_map(|prefix| [prefix.join("local"), prefix].into_iter().rev())
        .chain(env::var_os("HOME").map(|home| Path::new(&home).join(".local")));

    let mut found = Vec::new();
    for directory in listed("PYTHONPATH").into_iter().chain(prefixes.flat_map(packages_under)) {
        if directory.is_absolute() && directory.is_dir() && !found.contains(&directory) {
            found.push(directory);
        }
    }
    found
}

fn packages_under(prefix: PathBuf) -> Vec<PathBuf> {
    let entries = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().as_bytes().starts_with(b"python3"));
    let packages =
        |python: PathBuf| ["site-packages", "dist-packages"].map(|last| python.join(last));
    let mut found: Vec<_> = pythons.flat_map(|entry| packages(entry.path())).collect();
    found.sort();
    found
}
