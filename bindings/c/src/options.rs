//! Element types, operations, and a call's optional arguments.

use std::ffi::c_void;

use halay::{Compression, DType, Op, Reduction};

use crate::caller::{Caller, index};
use crate::status::{Result, invalid};

// Each kind of constant has its own hundred, so that swapped arguments are refused.

/// The type of a buffer's elements: one of `HALAY_F16` to `HALAY_U64`.
pub type halay_type = i32;

/// IEEE half precision, in 2 bytes.
pub const HALAY_F16: halay_type = 101;
/// bfloat16: the upper 2 bytes of a `float`.
pub const HALAY_BF16: halay_type = 102;
/// `float`
pub const HALAY_F32: halay_type = 103;
/// `double`
pub const HALAY_F64: halay_type = 104;
/// `int8_t`
pub const HALAY_I8: halay_type = 105;
/// `uint8_t`
pub const HALAY_U8: halay_type = 106;
/// `int16_t`
pub const HALAY_I16: halay_type = 107;
/// `uint16_t`
pub const HALAY_U16: halay_type = 108;
/// `int32_t`
pub const HALAY_I32: halay_type = 109;
/// `uint32_t`
pub const HALAY_U32: halay_type = 110;
/// `int64_t`
pub const HALAY_I64: halay_type = 111;
/// `uint64_t`
pub const HALAY_U64: halay_type = 112;
/// Only for `options.compression`: quantisation to 4 bits.
pub const HALAY_I4: halay_type = 113;

/// How a reduction combines elements: one of `HALAY_SUM` to `HALAY_BIT_XOR`.
pub type halay_op = i32;

/// The sum. Integers wrap.
pub const HALAY_SUM: halay_op = 201;
/// The product. Integers wrap.
pub const HALAY_PRODUCT: halay_op = 202;
/// The least. Any NaN gives NaN.
pub const HALAY_MIN: halay_op = 203;
/// The greatest. Any NaN gives NaN.
pub const HALAY_MAX: halay_op = 204;
/// The mean. Integers truncate toward zero.
pub const HALAY_AVERAGE: halay_op = 205;
/// Adaptive summation, for an allreduce of floats.
pub const HALAY_ADASUM: halay_op = 206;
/// The bits that all ranks set, of integers.
pub const HALAY_BIT_AND: halay_op = 207;
/// The bits that any rank sets, of integers.
pub const HALAY_BIT_OR: halay_op = 208;
/// The bits that an odd number of ranks set, of integers.
pub const HALAY_BIT_XOR: halay_op = 209;

/// A buffer's dimensions, outermost first. Their product is its count.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct halay_shape {
    /// `count` lengths.
    pub dimensions: *const u64,
    /// At most 64.
    pub count: u64,
}

/// A call's optional arguments. A null pointer gives the defaults. Otherwise start from
/// `HALAY_OPTIONS_INIT`, since later versions add fields. A call ignores those that do not apply.
// A new field goes last, leaves no padding, and has 0 as its default.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct halay_options {
    /// `sizeof(halay_options)`, as the program was compiled.
    pub size: u64,
    /// Multiplies a reduction's input. It must be finite and not 0.
    pub prescale: f64,
    /// Multiplies a reduction's result. It must be finite and not 0.
    pub postscale: f64,
    /// The shape of the input, or of each in a group. Ranks must agree on it, and calls cut and join
    /// along its first dimension, the rows. If null, each element is a row. The calls that take
    /// equal pieces, and `halay_send_receive`, ignore it.
    pub shapes: *const halay_shape,
    /// `HALAY_F16` or `HALAY_BF16` to reduce `float` and `double` in that type; `HALAY_I8` or
    /// `HALAY_I4` to quantise a sum or average between hosts; or 0.
    pub compression: halay_type,
    /// Among named calls that are ready, the higher goes first.
    pub priority: i32,
    /// `HALAY_IN_ORDER`, `HALAY_ON_GPU`, both joined by `|`, or 0.
    pub flags: u32,
    /// With `HALAY_ON_GPU`, the number of the GPU.
    pub device: i32,
    /// With `HALAY_ON_GPU`, the `cudaStream_t` or `CUstream` that writes and reads the buffers.
    pub stream: *mut c_void,
}

/// Makes a `halay_submit_...` call an ordered one that returns at once. Its name must be null.
pub const HALAY_IN_ORDER: u32 = 1;
/// The call's buffers, and any that it allocates, are in the primary context of GPU `device`. It
/// follows the work that is on `stream`. Once it, or `halay_wait`, has returned, later work on
/// `stream` follows it: synchronize that before the host reads or frees them.
pub const HALAY_ON_GPU: u32 = 2;

impl halay_options {
    const DEFAULT: Self = halay_options {
        size: size_of::<Self>() as u64,
        prescale: 1.0,
        postscale: 1.0,
        shapes: std::ptr::null(),
        compression: 0,
        priority: 0,
        flags: 0,
        device: 0,
        stream: std::ptr::null_mut(),
    };
    /// Its size in the first release.
    const MIN_BYTES: u64 = 40;
    const MAX_BYTES: u64 = 4096;

    pub(crate) fn read(caller: Caller, options: *const Self) -> Result<Self> {
        if options.is_null() {
            return Ok(Self::DEFAULT);
        }
        let size = caller.array("options", options.cast::<u64>(), 1)?[0];
        if !(Self::MIN_BYTES..=Self::MAX_BYTES).contains(&size) {
            return Err(invalid(format!("options.size is {size}; start from HALAY_OPTIONS_INIT")));
        }
        let bytes = caller.array("options", options.cast::<u8>(), size)?;
        let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<Self>()));
        let mut options = Self::DEFAULT;
        // SAFETY: they fit, and any bytes are valid for each field.
        unsafe { (&raw mut options).cast::<u8>().copy_from(known.as_ptr(), known.len()) };
        if unknown.iter().any(|&byte| byte != 0) || options.flags > HALAY_IN_ORDER | HALAY_ON_GPU {
            return Err(invalid("options sets a field that this libhalay lacks; install a newer"));
        }
        Ok(options)
    }

    /// The GPU and the stream of the call's buffers, unless they are on the host.
    #[inline]
    pub(crate) fn gpu(&self) -> Result<Option<(usize, usize)>> {
        match self.flags & HALAY_ON_GPU {
            0 if self.device == 0 && self.stream.is_null() => Ok(None),
            0 => Err(invalid("options has a device or a stream; add HALAY_ON_GPU to its flags")),
            _ => Ok(Some((index("options.device", self.device)?, self.stream.expose_provenance()))),
        }
    }

    pub(crate) fn reduction(&self, op: halay_op) -> Result<Reduction> {
        // It is what a struct gets from `{.size = …}`, and would make every result 0.
        if self.prescale == 0.0 || self.postscale == 0.0 {
            return Err(invalid("a scale factor is 0; start from HALAY_OPTIONS_INIT"));
        }
        let scaled = Reduction::new(op_of(op)?).prescale(self.prescale).postscale(self.postscale);
        match self.compression {
            0 => Ok(scaled),
            HALAY_F16 => Ok(scaled.compress(Compression::F16)),
            HALAY_BF16 => Ok(scaled.compress(Compression::BF16)),
            HALAY_I8 => Ok(scaled.compress(Compression::Int8)),
            HALAY_I4 => Ok(scaled.compress(Compression::Int4)),
            other => Err(invalid(format!(
                "options.compression is {other}; give HALAY_F16, HALAY_BF16, HALAY_I8, HALAY_I4 or 0"
            ))),
        }
    }
}

pub(crate) fn dtype_of(code: halay_type) -> Result<DType> {
    Ok(match code {
        HALAY_F16 => DType::F16,
        HALAY_BF16 => DType::BF16,
        HALAY_F32 => DType::F32,
        HALAY_F64 => DType::F64,
        HALAY_I8 => DType::I8,
        HALAY_U8 => DType::U8,
        HALAY_I16 => DType::I16,
        HALAY_U16 => DType::U16,
        HALAY_I32 => DType::I32,
        HALAY_U32 => DType::U32,
        HALAY_I64 => DType::I64,
        HALAY_U64 => DType::U64,
        _ => return Err(invalid(format!("{code} is not a type; give one such as HALAY_F32"))),
    })
}

fn op_of(code: halay_op) -> Result<Op> {
    Ok(match code {
        HALAY_SUM => Op::Sum,
        HALAY_PRODUCT => Op::Product,
        HALAY_MIN => Op::Min,
        HALAY_MAX => Op::Max,
        HALAY_AVERAGE => Op::Average,
        HALAY_ADASUM => Op::Adasum,
        HALAY_BIT_AND => Op::BitAnd,
        HALAY_BIT_OR => Op::BitOr,
        HALAY_BIT_XOR => Op::BitXor,
        _ => return Err(invalid(format!("{code} is not an op; give one such as HALAY_SUM"))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_and_operation_has_a_constant() {
        assert_eq!(Vec::from_iter((0..1000).flat_map(dtype_of)), DType::ALL);
        assert_eq!(Vec::from_iter((0..1000).flat_map(op_of)), Op::ALL);
    }
}
