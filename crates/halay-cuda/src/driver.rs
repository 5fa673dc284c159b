//! Loading the driver, and putting its failures into words.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fmt::{self, Display};
use std::sync::OnceLock;
use std::{env, mem, ptr};

use cudarc::driver::sys::{self, CUresult};
use halay_core::{Error, ErrorKind, Result};
use libloading::Library;

use crate::interface;

const LIBRARY: &str = "libcuda.so.1";
/// The oldest that loads our PTX. It has every entry point that we call.
const OLDEST: Version = Version(11_070);

/// Proof that the driver is loaded and started.
#[derive(Clone, Copy, Debug)]
pub struct Driver {
    /// The newest CUDA that it runs.
    pub version: Version,
    /// How many GPUs this process can see.
    pub devices: usize,
}

/// A version of CUDA, in the driver's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(i32);

impl Driver {
    /// Loads the driver, unless that has been tried.
    pub fn load() -> Result<Driver> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(start).clone()
    }

    /// Whether this host has a driver at all, working or not.
    pub fn is_installed() -> bool {
        open().is_ok()
    }

    /// Lets this thread call the driver while another captures a CUDA graph, which would otherwise
    /// spoil the capture.
    pub fn ignore_captures(self) {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver is loaded, and the pointer is to a local.
        let _ = unsafe { interface::cuThreadExchangeStreamCaptureMode(&mut mode) };
    }
}

fn open() -> Result<(), libloading::Error> {
    // SAFETY: the driver's initialisers have no preconditions. It is never unloaded.
    unsafe { Library::new(LIBRARY).inspect(|library| interface::bind(library)) }.map(mem::forget)
}

fn start() -> Result<Driver> {
    open().map_err(|cause| {
        failure(format_args!(
            "the NVIDIA driver's {LIBRARY} did not load from {}: {}; install the driver, or start \
             the container with --gpus",
            loader_path(),
            first_cause(&cause),
        ))
    })?;
    let (mut version, mut devices) = (0, 0);
    // SAFETY: the library is there, and the pointer is to a local. This call needs no `cuInit`.
    check("cuDriverGetVersion", unsafe { interface::cuDriverGetVersion(&mut version) })?;
    if Version(version) < OLDEST {
        return Err(failure(format_args!(
            "the NVIDIA driver runs CUDA {}, and Halay needs {OLDEST}; install driver 515 or later",
            Version(version)
        )));
    }
    // SAFETY: as above.
    match unsafe { interface::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => {}
        started => {
            check("cuInit", started)?;
            // SAFETY: as above.
            check("cuDeviceGetCount", unsafe { interface::cuDeviceGetCount(&mut devices) })?;
        }
    }
    Ok(Driver { version: Version(version), devices: devices as usize })
}

pub(crate) fn check(call: impl Display, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: a result came from the driver, so it is loaded. It gives static text, or none.
    let text = unsafe {
        let _ = interface::cuGetErrorString(result, &mut text);
        if text.is_null() { c"no description" } else { CStr::from_ptr(text) }
    };
    let fix = match result {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => "free some memory, or choose another GPU with --gpus",
        CUresult::CUDA_ERROR_STUB_LIBRARY => "take the toolkit's stubs off LD_LIBRARY_PATH",
        _ => "check nvidia-smi, and the program's own kernels, whose faults show in later calls",
    };
    let (text, code) = (text.to_string_lossy(), result as u32);
    Err(failure(format_args!("{call} failed with CUDA error {code}, {text}; {fix}")))
}

pub(crate) fn failure(message: impl Display) -> Error {
    Error::new(ErrorKind::Device, message)
}

/// Where the loader looks, in words.
pub(crate) fn loader_path() -> String {
    match env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
        Some(path) => format!("LD_LIBRARY_PATH={} or the system's libraries", path.display()),
        None => "the system's libraries (LD_LIBRARY_PATH is unset)".into(),
    }
}

/// The loader's own words, which libloading wraps.
pub(crate) fn first_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), first_cause)
}

impl Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}
