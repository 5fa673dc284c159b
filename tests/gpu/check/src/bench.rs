//! A rank's GPU, as a program uses it through cudarc.

use std::ffi::c_void;
use std::fmt::Debug;
use std::sync::{Arc, mpsc};

use halay::World;
use halay::gpu::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DeviceRepr, sys};
use halay_cuda::Driver;

pub struct Bench {
    pub stream: Arc<CudaStream>,
}

/// Holds a stream, as a long kernel would, until it is dropped.
pub struct Gate(#[expect(dead_code)] mpsc::Sender<()>);

impl Bench {
    /// Ranks share GPUs only if they must.
    pub fn new(world: &World) -> Bench {
        let gpus = Driver::load().unwrap().devices.max(1);
        let context = CudaContext::new(world.local_rank() % gpus).unwrap();
        Bench { stream: context.new_stream().unwrap() }
    }

    pub fn gpu(&self) -> usize {
        self.stream.context().ordinal()
    }

    pub fn up<T: DeviceRepr>(&self, elements: &[T]) -> CudaSlice<T> {
        if !elements.is_empty() {
            return self.stream.clone_htod(elements).unwrap();
        }
        // The driver may refuse a size of zero.
        unsafe { self.stream.upgrade_device_ptr(self.stream.alloc::<u8>(1).unwrap().leak(), 0) }
    }

    pub fn down<T: DeviceRepr>(&self, slice: &CudaSlice<T>) -> Vec<T> {
        if slice.is_empty() { Vec::new() } else { self.stream.clone_dtoh(slice).unwrap() }
    }

    /// Compares without printing a huge vector.
    #[track_caller]
    pub fn expect<T: DeviceRepr + PartialEq + Debug>(&self, found: &CudaSlice<T>, wanted: &[T]) {
        let found = self.down(found);
        assert_eq!(found.len(), wanted.len());
        let wrong =
            found.iter().zip(wanted).enumerate().find(|(_, (found, wanted))| found != wanted);
        assert!(wrong.is_none(), "place, found and wanted, of {}: {wrong:?}", found.len());
    }

    pub fn hold(&self) -> Gate {
        extern "C" fn wait(opened: *mut c_void) {
            let _ = unsafe { Box::from_raw(opened.cast::<mpsc::Receiver<()>>()) }.recv();
        }
        let (gate, opened) = mpsc::channel();
        let opened = Box::into_raw(Box::new(opened)).cast();
        self.stream.context().bind_to_thread().unwrap();
        unsafe { sys::cuLaunchHostFunc(self.stream.cu_stream(), Some(wait), opened) }
            .result()
            .unwrap();
        Gate(gate)
    }
}
