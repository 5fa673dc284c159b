//! What NCCL is given in place of a tensor's elements, and how it combines those.
//!
//! An average becomes a sum, which NVSwitch can do, and is scaled afterwards. NCCL's minimum and
//! maximum drop NaN, so for those, floats travel uncompressed as integers of the same order.

use halay_core::{DType, Op, Reduction};
use halay_cuda::packing::Pass;
use halay_engine::Operation;

use halay_runtime::context::Context;
use halay_runtime::host::Codec;

#[derive(Clone, Copy)]
pub struct Encoding {
    pub packing: Pass,
    pub op: Op,
    pub unpacking: Pass,
}

impl Encoding {
    pub fn new(context: &Context, &Operation { kind, dtype, reduction, .. }: &Operation) -> Self {
        let Reduction { mut op, mut prescale, mut postscale, .. } = reduction;
        let (mut wire, ranks) = (reduction.wire_type(dtype), context.size());
        match op {
            // NVSwitch reduces a sum, and not NCCL's own average.
            Op::Average => {
                // A sum soon overflows an f16. Dividing by a power of two first rounds nothing.
                let headroom = if wire == DType::F16 { ranks.next_power_of_two() } else { 1 };
                prescale /= headroom as f64;
                postscale *= headroom as f64 / ranks as f64;
                op = Op::Sum;
            }
            // NCCL would drop a NaN.
            Op::Min | Op::Max if dtype.is_float() && ranks > 1 => {
                wire = if dtype == DType::F64 { DType::I64 } else { DType::I32 };
            }
            _ => {}
        }
        let mut neutral = 0;
        Codec::new(&Operation { reduction: op.into(), ..Operation::new(kind, wire) })
            .encode_nothing(&context.job.kernels, bytemuck::bytes_of_mut(&mut neutral));
        let pass = |unpacks, factor| Pass { unpacks, dtype, wire, factor, neutral };
        Encoding { packing: pass(false, prescale), op, unpacking: pass(true, postscale) }
    }

    /// Whether NCCL can read the tensor itself.
    pub fn sends_input(&self) -> bool {
        self.packing.wire == self.packing.dtype && self.packing.factor == 1.0
    }

    pub fn is_identity(&self) -> bool {
        self.sends_input() && self.unpacking.factor == 1.0
    }

    /// What `bytes` of a tensor become.
    pub fn wire_bytes(&self, bytes: usize) -> usize {
        bytes / self.packing.dtype.size() * self.packing.wire.size()
    }

    /// How much of a tensor becomes `wire_bytes`.
    pub fn tensor_bytes(&self, wire_bytes: usize) -> usize {
        wire_bytes / self.packing.wire.size() * self.packing.dtype.size()
    }
}
