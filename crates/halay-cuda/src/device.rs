//! One GPU, through its primary context: the one that the CUDA runtime and every framework use.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::sync::Arc;
use std::{env, fmt, ptr};

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUevent, CUresult};
use halay_core::Result;
use parking_lot::Mutex;

use crate::driver::{check, failure};
use crate::{Driver, interface};

/// A GPU. It prints as `GPU 2`.
pub struct Device {
    driver: Driver,
    number: usize,
    handle: CUdevice,
    context: CUcontext,
    /// So that making and dropping an event asks nothing of the driver.
    pub(crate) spare_events: Mutex<Vec<usize>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Device {}
// SAFETY: and from several at once.
unsafe impl Sync for Device {}

/// The bytes of a GPU's memory.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct MemorySize {
    pub free: usize,
    pub total: usize,
}

/// Gives the thread back its own context when dropped. One that had none keeps ours, as it would
/// after a call of the CUDA runtime.
pub(crate) struct Entered(CUcontext);

impl Device {
    /// Touches no other GPU.
    pub fn open(number: usize) -> Result<Arc<Device>> {
        let driver = Driver::load()?;
        if number >= driver.devices {
            let visible = match env::var_os("CUDA_VISIBLE_DEVICES") {
                Some(list) => format!("CUDA_VISIBLE_DEVICES={}", list.display()),
                None => "CUDA_VISIBLE_DEVICES unset".into(),
            };
            return Err(failure(format_args!(
                "there is no GPU {number}: the driver shows {}, numbered from 0, with {visible}; \
                 start no more ranks on a host than it has GPUs, or let ranks share one",
                driver.devices
            )));
        }
        let (mut handle, mut context) = (0, ptr::null_mut());
        // SAFETY: the driver is started, and the pointers are to locals.
        unsafe {
            check("cuDeviceGet", interface::cuDeviceGet(&mut handle, number as i32))?;
            let retained = interface::cuDevicePrimaryCtxRetain(&mut context, handle);
            check(format_args!("opening GPU {number}"), retained)?;
        }
        Ok(Arc::new(Device { driver, number, handle, context, spare_events: Mutex::default() }))
    }

    /// The driver that runs it.
    pub fn driver(&self) -> Driver {
        self.driver
    }

    /// Its place among the GPUs that this process can see.
    pub fn number(&self) -> usize {
        self.number
    }

    /// The model.
    pub fn name(&self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given.
        let named =
            unsafe { interface::cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.handle) };
        check("cuDeviceGetName", named)?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into())
    }

    /// Its card's place on the PCI bus, which all partitions of that card share.
    pub fn bus_address(&self) -> Result<u64> {
        use sys::CUdevice_attribute::*;
        let parts = [
            CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
            CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
            CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
        ];
        parts.into_iter().try_fold(0, |address, attribute| {
            let mut part = 0;
            // SAFETY: the pointer is to a local.
            let asked =
                unsafe { interface::cuDeviceGetAttribute(&mut part, attribute, self.handle) };
            check("cuDeviceGetAttribute", asked).map(|()| address << 16 | u64::from(part as u32))
        })
    }

    /// Its memory, which other processes may share.
    pub fn room(&self) -> Result<MemorySize> {
        let mut room = MemorySize { free: 0, total: 0 };
        // SAFETY: the pointers are to locals.
        self.call("cuMemGetInfo", || unsafe {
            interface::cuMemGetInfo_v2(&mut room.free, &mut room.total)
        })?;
        Ok(room)
    }

    /// The number of the GPU whose context this thread is in, as a framework's kernel is.
    pub fn current_number() -> Result<usize> {
        let (_driver, mut number) = (Driver::load()?, 0);
        // SAFETY: the driver is started, and the pointer is to a local.
        check("cuCtxGetDevice", unsafe { interface::cuCtxGetDevice(&mut number) })?;
        Ok(number as usize)
    }

    /// Waits for all that any stream has been given.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: `call` enters the context.
        self.call("cuCtxSynchronize", || unsafe { interface::cuCtxSynchronize() })
    }

    /// The GPU in whose memory `address` lies, if any.
    pub fn home_of(&self, address: u64) -> Result<Option<usize>> {
        let (_entered, mut number) = (self.enter()?, -1i32);
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
        // SAFETY: this attribute is an int, and the address is only looked up.
        match unsafe {
            interface::cuPointerGetAttribute((&raw mut number).cast(), attribute, address)
        } {
            CUresult::CUDA_ERROR_INVALID_VALUE => Ok(None),
            result => check("cuPointerGetAttribute", result).map(|()| number.try_into().ok()),
        }
    }

    /// Makes one call of the driver in this GPU's context.
    pub(crate) fn call(&self, name: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        let _entered = self.enter()?;
        check(format_args!("{name} on {self}"), call())
    }

    pub(crate) fn enter(&self) -> Result<Entered> {
        let mut previous = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        check("cuCtxGetCurrent", unsafe { interface::cuCtxGetCurrent(&mut previous) })?;
        if previous == self.context {
            return Ok(Entered(ptr::null_mut()));
        }
        // SAFETY: the context is retained.
        check("cuCtxSetCurrent", unsafe { interface::cuCtxSetCurrent(self.context) })?;
        Ok(Entered(previous))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: it was this thread's context a moment ago.
            let _ = unsafe { interface::cuCtxSetCurrent(self.0) };
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        for event in std::mem::take(self.spare_events.get_mut()) {
            // SAFETY: it is ours. Streams that follow it still wait.
            let destroy = || unsafe { interface::cuEventDestroy_v2(event as CUevent) };
            let _ = self.call("cuEventDestroy", destroy);
        }
        // SAFETY: it was retained once, and whatever was made in it holds this device.
        let _ = unsafe { interface::cuDevicePrimaryCtxRelease_v2(self.handle) };
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.number)
    }
}
