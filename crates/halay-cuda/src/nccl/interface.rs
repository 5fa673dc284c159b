//! The part of `nccl.h` that Halay uses. A test checks it against the real header.
#![allow(unsafe_code, non_snake_case, missing_docs)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use halay_core::{DType, Op};
use libloading::Library;

pub const SUCCESS: c_int = 0;
pub const IN_PROGRESS: c_int = 7;
pub const MAGIC: c_uint = 0xcafe_beef;
pub const UNDEFINED: c_int = c_int::MIN;

pub type Comm = *mut c_void;
pub type Stream = *mut c_void;

/// Passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Id(pub [u8; 128]);

/// The start of `ncclConfig_t`. NCCL reads `size` bytes, and takes its defaults for the rest.
#[repr(C)]
pub struct Config {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cgaClusterSize: c_int,
}

/// The `ncclDataType_t`, if there is one.
pub fn data_type(dtype: DType) -> Option<c_int> {
    use DType::*;
    let types = [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16];
    types.into_iter().zip(0..).find_map(|(known, code)| (known == dtype).then_some(code))
}

/// The `ncclRedOp_t`, if there is one. `ncclAvg` is left out, since NVSwitch cannot reduce it.
pub fn reduction(op: Op) -> Option<c_int> {
    let ops = [Op::Sum, Op::Product, Op::Max, Op::Min];
    ops.into_iter().zip(0..).find_map(|(known, code)| (known == op).then_some(code))
}

macro_rules! functions {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[derive(Clone, Copy)]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> $result),*
        }

        /// Each function's name, its parameters' sizes and its result's.
        pub const PROTOTYPES: &[(&str, &[usize], usize)] =
            &[$((stringify!($name), &[$(size_of::<$parameter>()),*], size_of::<$result>())),*];

        impl Functions {
            /// The error is the name of one that is missing.
            ///
            /// # Safety
            /// `library` must be NCCL, and stay loaded while they are used.
            pub(super) unsafe fn of(library: &Library) -> Result<Self, &'static str> {
                Ok(Functions {$(
                    // SAFETY: the types are those of the header.
                    $name: *unsafe { library.get(stringify!($name)) }.or(Err(stringify!($name)))?
                ),*})
            }
        }
    };
}

// Addresses on the GPU are `u64`s, which are passed as pointers are.
functions! {
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(Comm) -> *const c_char;
    ncclGetUniqueId(*mut Id) -> c_int;
    ncclCommInitRankConfig(*mut Comm, c_int, Id, c_int, *mut Config) -> c_int;
    ncclCommGetAsyncError(Comm, *mut c_int) -> c_int;
    ncclCommFinalize(Comm) -> c_int;
    ncclCommDestroy(Comm) -> c_int;
    ncclCommAbort(Comm) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllReduce(u64, u64, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclReduce(u64, u64, usize, c_int, c_int, c_int, Comm, Stream) -> c_int;
    ncclReduceScatter(u64, u64, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclBroadcast(u64, u64, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclAllGather(u64, u64, usize, c_int, Comm, Stream) -> c_int;
    ncclSend(u64, usize, c_int, c_int, Comm, Stream) -> c_int;
    ncclRecv(u64, usize, c_int, c_int, Comm, Stream) -> c_int;
}
