//! A sweep's calls on copies of its buffers in GPU memory. Filling and checking stay on the host.
#![allow(unsafe_code)]

use std::sync::Arc;

use halay::gpu::Raw;
use halay::gpu::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DriverError};
use halay::{Element, Error, ErrorKind, Result, World};
use halay_cuda::{Device, Driver};

use super::collective::{Collective, Kind};
use super::timing::Workload;

/// A workload whose input and output can be copied to a GPU and back.
pub trait Mirrored: Workload {
    /// A buffer that a rank does not have is empty.
    fn buffers(&mut self) -> [&mut [u8]; 2];
}

pub struct OnGpu {
    host: Box<dyn Mirrored>,
    collective: Collective,
    count: usize,
    stream: Arc<CudaStream>,
    copies: [CudaSlice<u8>; 2],
}

pub fn bytes_of<T: Element>(elements: &mut [T]) -> &mut [u8] {
    // SAFETY: an element has no padding, and any bytes make one.
    unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), size_of_val(elements)) }
}

/// The GPU of this rank's place on its host. Ranks share them if there are too few.
pub fn open(world: &World) -> Result<Arc<CudaStream>> {
    let number = world.local_rank() % Driver::load()?.devices.max(1);
    let _explains_failures = Device::open(number)?;
    Ok(CudaContext::new(number).map_err(failure)?.default_stream())
}

/// Has the world choose its path, which messages between pairs of ranks would not do.
pub fn choose_path(world: &World, stream: &Arc<CudaStream>) -> Result<()> {
    world.gpu().broadcast(&mut stream.clone_htod(&[0u8]).map_err(failure)?, 0)
}

impl OnGpu {
    pub fn new(
        stream: &Arc<CudaStream>,
        &collective: &Collective,
        count: usize,
        mut host: Box<dyn Mirrored>,
    ) -> Result<Self> {
        let [input, output] = host.buffers().map(|buffer| {
            // SAFETY: `fill` writes it before it is read.
            let copy = unsafe { stream.alloc(buffer.len().max(1)) };
            copy.or_else(|_| Err(Device::open(stream.context().ordinal())?.shortage(buffer.len())))
        });
        Ok(OnGpu { host, collective, count, stream: stream.clone(), copies: [input?, output?] })
    }

    /// Makes call `number` of a burst.
    fn call(&mut self, world: &World, number: usize) -> Result<()> {
        let (Collective { kind, dtype, root, ranks, .. }, op) =
            (self.collective, self.collective.reduction());
        let (rank, gpu, stream) = (world.rank(), world.gpu(), &self.stream);
        let lengths = self.host.buffers().map(|buffer| buffer.len() / dtype.size());
        let raw = |copy: usize, start: usize, length: usize| {
            let address = self.copies[copy].device_ptr(stream).0 + (start * dtype.size()) as u64;
            let (device, stream) = (stream.context().ordinal(), stream.cu_stream() as usize);
            // SAFETY: the elements lie within the copy, which is freed in the order of this stream.
            unsafe { Raw::new(address, dtype, &[length], device, stream) }
        };
        let [input, output] = &mut [0, 1].map(|copy| raw(copy, 0, lengths[copy]));
        match kind {
            Kind::Allreduce if lengths[1] == 0 => gpu.allreduce(input, op),
            Kind::Allreduce => gpu.allreduce_into(input, output, op),
            Kind::Reduce => gpu.reduce(&mut raw(0, number * self.count, self.count), op, root),
            Kind::ReduceScatter => gpu.reduce_scatter_into(input, output, op),
            Kind::Broadcast => gpu.broadcast(if rank == root { input } else { output }, root),
            Kind::Allgather => gpu.allgather_in_place(output),
            Kind::Alltoall => gpu.alltoall_into(input, output),
            Kind::Gather => gpu.gather_into(input, output, root),
            Kind::Scatter => gpu.scatter_into(input, output, root),
            Kind::Sendrecv => {
                gpu.send_receive(input, (rank + 1) % ranks, output, (rank + ranks - 1) % ranks)
            }
            Kind::Barrier => world.barrier(),
        }
    }
}

impl Workload for OnGpu {
    fn max_burst(&self) -> usize {
        self.host.max_burst()
    }

    fn fill(&mut self) {
        self.host.fill();
    }

    fn send_off(&mut self) -> Result<()> {
        for (buffer, copy) in self.host.buffers().into_iter().zip(&mut self.copies) {
            if !buffer.is_empty() {
                self.stream.memcpy_htod(buffer, copy).map_err(failure)?;
            }
        }
        self.stream.synchronize().map_err(failure)
    }

    /// The clock runs until the GPU has finished.
    fn run(&mut self, world: &World, calls: usize) -> Result<()> {
        (0..calls).try_for_each(|number| self.call(world, number))?;
        self.stream.synchronize().map_err(failure)
    }

    fn fetch(&mut self, world: &World) -> Result<()> {
        world.gpu().synchronize()?;
        for (buffer, copy) in self.host.buffers().into_iter().zip(&self.copies) {
            if !buffer.is_empty() {
                self.stream.memcpy_dtoh(copy, buffer).map_err(failure)?;
            }
        }
        self.stream.synchronize().map_err(failure)
    }

    fn count_wrong(&self, calls: usize) -> u64 {
        self.host.count_wrong(calls)
    }
}

fn failure(error: DriverError) -> Error {
    Error::new(ErrorKind::Device, format!("the CUDA driver gave {:?}; check nvidia-smi", error.0))
}
