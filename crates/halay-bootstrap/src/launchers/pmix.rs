//! PMIx, as Open MPI's `mpirun` and `srun --mpi=pmix` offer it. Its wire format is private, so this
//! loads its client library.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::{io, ptr};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::KEY;

const GLOBAL_SCOPE: u8 = 3;
const STRING: u16 = 3;

/// `pmix_proc_t`
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`, holding a string.
#[repr(C)]
struct Value {
    kind: u16,
    text: *const c_char,
    rest_of_union: [usize; 2],
}

type Init = unsafe extern "C" fn(*mut Process, *const c_void, usize) -> c_int;
type Put = unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int;
type Commit = unsafe extern "C" fn() -> c_int;
type Fence = unsafe extern "C" fn(*const Process, usize, *const c_void, usize) -> c_int;
type Get = unsafe extern "C" fn(
    *const Process,
    *const c_char,
    *const c_void,
    usize,
    *mut *mut Value,
) -> c_int;
type Finalize = unsafe extern "C" fn(*const c_void, usize) -> c_int;

unsafe extern "C" {
    fn free(memory: *mut c_void);
}

pub fn is_loadable() -> bool {
    open().is_some()
}

fn open() -> Option<ManuallyDrop<Library>> {
    // SAFETY: libpmix's initialisers are meant to run in any client. It has threads of its own, so
    // it is never unloaded, and its plug-ins need its symbols to be global.
    let library = unsafe { Library::open(Some("libpmix.so.2"), RTLD_NOW | RTLD_GLOBAL) };
    library.ok().map(ManuallyDrop::new)
}

/// Gives `None` if there is no library that can reach the launcher.
pub fn share(text: Option<&str>) -> Option<io::Result<String>> {
    let library = open()?;
    let mut own = Process { namespace: [0; 256], rank: 0 };
    // SAFETY: the type is that of pmix.h, and `own` has room for what the call writes.
    let status = unsafe { library.get::<Init>("PMIx_Init").ok()?(&mut own, ptr::null(), 0) };
    (status == 0).then(|| exchange(&library, Process { rank: 0, ..own }, text))
}

fn exchange(library: &Library, first: Process, text: Option<&str>) -> io::Result<String> {
    let (key, text) = (CString::new(KEY)?, text.map(CString::new).transpose()?);
    let check = |call: &str, status: c_int| match status {
        0 => Ok(()),
        _ => Err(io::Error::other(format!("{call} failed with status {status}"))),
    };
    macro_rules! call {
        ($name:literal, $type:ty, $($argument:expr),*) => {
            check($name, library.get::<$type>($name).map_err(io::Error::other)?($($argument),*))?
        };
    }
    // SAFETY: the types are those of pmix.h, and the client is initialised. Every pointer is null
    // with a count of 0, or valid for the call. `Put` copies its value, and what `Get` returns is
    // ours to free, from `malloc`.
    unsafe {
        if let Some(text) = &text {
            let mut value = Value { kind: STRING, text: text.as_ptr(), rest_of_union: [0; 2] };
            call!("PMIx_Put", Put, GLOBAL_SCOPE, key.as_ptr(), &mut value);
        }
        call!("PMIx_Commit", Commit,);
        call!("PMIx_Fence", Fence, ptr::null(), 0, ptr::null(), 0);
        let mut found = ptr::null_mut();
        call!("PMIx_Get", Get, &first, key.as_ptr(), ptr::null(), 0, &mut found);
        let value = found.as_ref().filter(|value| value.kind == STRING && !value.text.is_null());
        let shared = value.map(|value| CStr::from_ptr(value.text).to_string_lossy().into_owned());
        value.inspect(|value| free(value.text.cast_mut().cast()));
        free(found.cast());
        // Rank 0 stays until all have asked.
        call!("PMIx_Fence", Fence, ptr::null(), 0, ptr::null(), 0);
        call!("PMIx_Finalize", Finalize, ptr::null(), 0);
        shared.ok_or_else(|| io::Error::other("PMIx_Get returned no text"))
    }
}
