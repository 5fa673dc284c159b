//! Loading libibverbs. Posting and polling are not among its symbols: a context's table has them.
#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

use super::sys::*;

const NAME: &str = "libibverbs.so.1";

macro_rules! library {
    ($($(#[$optional:ident])? fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            $(pub $name: library!(@type $($optional)? unsafe extern "C" fn($($argument),*) $(-> $result)?),)*
        }

        /// # Safety
        /// `library` is libibverbs, and is never unloaded.
        unsafe fn resolve(library: &libloading::Library) -> Result<Library, libloading::Error> {
            // SAFETY: each type is that of the manual page. An unversioned look-up gives the
            // default version of a symbol, which is the one that the header describes.
            Ok(unsafe { Library {
                $($name: library!(@take $($optional)? library.get(stringify!($name)).map(|symbol| *symbol)),)*
            } })
        }
    };
    (@type newer $function:ty) => { Option<$function> };
    (@type $function:ty) => { $function };
    (@take newer $found:expr) => { $found.ok() };
    (@take $found:expr) => { $found? };
}

library! {
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn ibv_alloc_pd(*mut ibv_context) -> *mut c_void;
    fn ibv_dealloc_pd(*mut c_void) -> c_int;
    fn ibv_reg_mr(*mut c_void, *mut c_void, usize, c_uint) -> *mut ibv_mr;
    #[newer] fn ibv_reg_mr_iova2(*mut c_void, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut c_void;
    fn ibv_destroy_cq(*mut c_void) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut c_void, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut c_void, c_uint);
    fn ibv_create_qp(*mut c_void, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    fn ibv_wc_status_str(c_uint) -> *const c_char;
    fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(*mut ibv_async_event);
    fn ibv_event_type_str(c_uint) -> *const c_char;
    fn ibv_fork_init() -> c_int;
    #[newer] fn ibv_is_fork_initialized() -> c_uint;
}

impl Library {
    /// The error is the loader's.
    pub fn load() -> Result<&'static Library, String> {
        static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
        let load = || {
            // SAFETY: libibverbs' initialisers are meant to run in any program. It loads drivers
            // that cannot be unloaded, so it is leaked.
            let library = unsafe { resolve(Box::leak(libloading::Library::new(NAME)?.into())) }?;
            if !library.fork_copies_pinned_pages() {
                // SAFETY: it takes nothing. It fails if another library has registered memory
                // already, and `Device::register` then protects Halay's own pages by itself.
                unsafe { (library.ibv_fork_init)() };
            }
            Ok(library)
        };
        let explain = |error: libloading::Error| error.source().unwrap_or(&error).to_string();
        LOADED.get_or_init(|| load().map_err(explain)).as_ref().map_err(String::clone)
    }

    /// Older kernels share pinned pages with a child, and the parent's next write then moves it off
    /// the page that the device uses.
    pub fn fork_copies_pinned_pages(&self) -> bool {
        // SAFETY: it takes nothing.
        self.ibv_is_fork_initialized.is_some_and(|ask| unsafe { ask() } == IBV_FORK_UNNEEDED)
    }
}

/// See [`Library::fork_copies_pinned_pages`].
pub fn fork_copies_pinned_pages() -> bool {
    // Some releases of the library ask the kernel each time.
    static ANSWER: OnceLock<bool> = OnceLock::new();
    *ANSWER.get_or_init(|| Library::load().is_ok_and(Library::fork_copies_pinned_pages))
}

/// For a call that returns null and sets `errno`.
pub fn made<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// For a call that returns the error's number. Some drivers negate it.
pub fn done(code: c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code.saturating_abs())) }
}
