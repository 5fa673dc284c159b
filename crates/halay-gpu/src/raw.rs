//! A buffer by its address, for bindings.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use halay_core::{DType, Result};
use smallvec::SmallVec;

use halay_runtime::call::invalid;

/// Contiguous elements on a GPU, by their address.
///
/// An output that a collective allocates for one is a `Raw` that owns its memory, on the same
/// stream. Freeing that waits for the GPU; implement [`Buffer`](crate::Buffer) to use an allocator that does not.
///
/// ```no_run
/// # let (address, stream, tensor) = (0, 0, ());
/// // SAFETY: `tensor` holds 128 × 784 floats at `address` on GPU 0, which `stream` fills.
/// let raw = unsafe { halay::gpu::Raw::new(address, halay::DType::F32, &[128, 784], 0, stream) };
/// let world = halay::init()?;
/// world.submit("fc1").gpu().allreduce(raw.owned_by(tensor), halay::Op::Sum)?.wait()?;
/// # Ok::<(), halay::Error>(())
/// ```
pub struct Raw {
    pub(super) address: u64,
    pub(super) dtype: DType,
    pub(super) shape: SmallVec<[usize; 4]>,
    pub(super) device: usize,
    pub(super) stream: usize,
    pub(super) owner: Option<Arc<dyn Send + Sync>>,
    /// The event by which cudarc's other streams wait for this buffer.
    pub(super) tracker: Option<usize>,
}

impl Raw {
    /// The elements at `address` on GPU number `device`, which `stream` writes and reads.
    ///
    /// `stream` is a `CUstream` or `cudaStream_t`. As in DLPack, 1 is the legacy default stream and
    /// 2 that of the calling thread; 0 is the legacy one too.
    ///
    /// # Safety
    /// - The memory and the stream belong to the GPU's primary context, and last as long as this.
    /// - After that, the memory is freed or reused only in the order of `stream`, or by its
    ///   [owner](Self::owned_by).
    /// - Nothing else writes to it during a call, or reads it during a call that writes it.
    pub unsafe fn new(
        address: u64,
        dtype: DType,
        shape: &[usize],
        device: usize,
        stream: usize,
    ) -> Self {
        Raw { address, dtype, shape: shape.into(), device, stream, owner: None, tracker: None }
    }

    /// Keeps `owner` until this is dropped and the GPU has finished every call on it. It may be
    /// dropped on a thread of Halay's, and must not then wait for a collective.
    pub fn owned_by(self, owner: impl Send + Sync + 'static) -> Self {
        Raw { owner: Some(Arc::new((self.owner, owner))), ..self }
    }

    /// Where the first element is.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of its GPU.
    pub fn device(&self) -> usize {
        self.device
    }

    /// Its stream.
    pub fn stream(&self) -> usize {
        self.stream
    }

    pub(super) fn count(&self) -> Result<usize> {
        Ok(bytes_in(&self.shape, self.dtype)? / self.dtype.size())
    }
}

pub(super) fn bytes_in(shape: &[usize], dtype: DType) -> Result<usize> {
    let bytes = shape.iter().copied().try_fold(dtype.size(), usize::checked_mul);
    let bytes = bytes.filter(|&bytes| bytes <= isize::MAX as usize);
    bytes.ok_or_else(|| invalid(format!("the shape {shape:?} is larger than any memory")))
}

impl fmt::Debug for Raw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Raw { address, dtype, shape, device, .. } = self;
        write!(f, "Raw({shape:?} {dtype} at {address:#x} on GPU {device})")
    }
}
