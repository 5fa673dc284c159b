//! The stacks of Python's threads, for the record that a rank leaves when its job fails.
//!
//! A thread that hangs may hold the GIL, so this goes through `faulthandler`, which needs none.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;
use std::{env, thread};

use halay_runtime::status::STACK_SOURCE;
use parking_lot::Mutex;
use pyo3::prelude::*;

/// A real-time signal, from the end that programs seldom use.
const SIGNAL: i32 = 61;
/// `faulthandler` must not read a stack that is changing. If the GIL stays taken this long, its
/// holder is stuck in native code, and no stack is.
const GIL_TIMEOUT: Duration = Duration::from_millis(400);

static DUMP: OnceLock<Mutex<File>> = OnceLock::new();

/// Takes the signal only in a job that keeps records.
pub fn add_to_records(py: Python<'_>) -> PyResult<()> {
    if env::var_os("HALAY_FAILURE_DIR").is_some_and(|name| !name.is_empty()) && DUMP.get().is_none()
    {
        let file = rustix::fs::memfd_create("halay-stack", rustix::fs::MemfdFlags::CLOEXEC);
        let file = File::from(file.map_err(std::io::Error::from)?);
        let descriptor = DUMP.get_or_init(|| file.into()).lock().as_raw_fd();
        // An interpreter that ends puts the earlier handler back, and the default would kill.
        signal_hook::flag::register(SIGNAL, Arc::default())?;
        py.import("faulthandler")?.call_method1("register", (SIGNAL, descriptor))?;
        STACK_SOURCE.get_or_init(|| stacks);
    }
    Ok(())
}

fn stacks() -> Option<String> {
    let mut file = DUMP.get()?.lock();
    let ((taken, is_taken), (_dumping, is_dumped)) = (mpsc::channel(), mpsc::channel::<()>());
    let hold_gil = move || Python::try_attach(|_| (taken.send(()), is_dumped.recv()));
    thread::Builder::new().name("halay-stack".into()).spawn(hold_gil).ok()?;
    // An interpreter that is ending gives no GIL.
    if is_taken.recv_timeout(GIL_TIMEOUT) == Err(mpsc::RecvTimeoutError::Disconnected) {
        return None;
    }
    file.set_len(0).and_then(|()| file.rewind()).ok()?;
    signal_hook::low_level::raise(SIGNAL).ok()?;
    let mut text = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut text)).ok()?;
    // Halay's own threads have no frames.
    let threads = text.split("\n\n").filter(|stack| stack.contains("  File "));
    Some(Vec::from_iter(threads.map(str::trim_end)).join("\n\n"))
}
