//! One `MPI_Bcast`, through a library loaded at run time: for a program that runs MPI itself, or an
//! Open MPI that has no PMIx library to load.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::{io, ptr};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

const OPEN_MPI: &str = "libmpi.so.40";
/// Also Intel's, MVAPICH's and Cray's.
const MPICH: &str = "libmpi.so.12";
const MPICH_COMM_WORLD: c_int = 0x4400_0000;
const MPICH_BYTE: c_int = 0x4c00_010d;
const RTLD_NOLOAD: c_int = 4;
const TEXT_BYTES: usize = 32 << 10;

type Flag = unsafe extern "C" fn(*mut c_int) -> c_int;
type Init = unsafe extern "C" fn(*mut c_int, *mut c_void) -> c_int;
type Finalize = unsafe extern "C" fn() -> c_int;
type Bcast<Handle> = unsafe extern "C" fn(*mut u8, c_int, Handle, c_int, Handle) -> c_int;

/// Whether the program has initialised MPI itself.
pub fn is_running() -> bool {
    running().is_some()
}

pub fn is_loadable() -> bool {
    is_running() || open(OPEN_MPI, RTLD_GLOBAL).is_ok()
}

pub fn share(text: Option<&str>) -> io::Result<String> {
    let mut bytes = text.unwrap_or_default().as_bytes().to_vec();
    bytes.resize(TEXT_BYTES, 0);
    let status = match running() {
        Some((name, library)) => broadcast(name, &library, &mut bytes),
        None => open(OPEN_MPI, RTLD_GLOBAL)
            .and_then(|library| broadcast_in_own_session(&library, &mut bytes)),
    };
    match status {
        Ok(0) => Ok(String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned()),
        Ok(status) => Err(io::Error::other(format!("MPI failed with status {status}"))),
        Err(error) => Err(io::Error::other(format!(
            "neither libpmix.so.2 nor {OPEN_MPI} is usable ({}); add the launcher's library \
             directory to LD_LIBRARY_PATH",
            std::error::Error::source(&error).unwrap_or(&error),
        ))),
    }
}

/// MPI libraries cannot be unloaded.
fn open(name: &str, flags: c_int) -> Result<ManuallyDrop<Library>, libloading::Error> {
    // SAFETY: an MPI library's initialisers are meant to run in any program.
    unsafe { Library::open(Some(name), RTLD_NOW | flags) }.map(ManuallyDrop::new)
}

fn running() -> Option<(&'static str, ManuallyDrop<Library>)> {
    [OPEN_MPI, MPICH].into_iter().find_map(|name| {
        let library = open(name, RTLD_NOLOAD).ok()?;
        let is = |question: &str| {
            let mut flag = 0;
            // SAFETY: both questions have this type, and may be asked at any time.
            unsafe { library.get::<Flag>(question).ok()?(&mut flag) };
            Some(flag != 0)
        };
        (is("MPI_Initialized")? && !is("MPI_Finalized")?).then_some((name, library))
    })
}

fn broadcast_in_own_session(
    library: &Library,
    bytes: &mut [u8],
) -> Result<c_int, libloading::Error> {
    // SAFETY: the types are those of mpi.h, and MPI is not running.
    unsafe {
        let finalize = library.get::<Finalize>("MPI_Finalize")?;
        match library.get::<Init>("MPI_Init")?(ptr::null_mut(), ptr::null_mut()) {
            0 => Ok(broadcast(OPEN_MPI, library, bytes)? | finalize()),
            status => Ok(status),
        }
    }
}

fn broadcast(name: &str, library: &Library, bytes: &mut [u8]) -> Result<c_int, libloading::Error> {
    let (data, count) = (bytes.as_mut_ptr(), bytes.len() as c_int);
    // SAFETY: MPI is running, `data` holds `count` bytes, and each library gets the kind of handle
    // that its soname stands for.
    unsafe {
        if name == MPICH {
            return Ok(library.get::<Bcast<c_int>>("MPI_Bcast")?(
                data,
                count,
                MPICH_BYTE,
                0,
                MPICH_COMM_WORLD,
            ));
        }
        // A program that links Open MPI has its own copies of these objects, which come first.
        let handle = |symbol: &str| {
            let found = Library::this().get::<*mut c_void>(symbol).or_else(|_| library.get(symbol));
            found.map(|symbol| symbol.into_raw())
        };
        let (byte, world) = (handle("ompi_mpi_byte")?, handle("ompi_mpi_comm_world")?);
        Ok(library.get::<Bcast<*mut c_void>>("MPI_Bcast")?(data, count, byte, 0, world))
    }
}
