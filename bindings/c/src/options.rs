//! Element types, operations, and a call's optional arguments.

use halay::{Compression, DType, Op, Reduction};

use crate::caller::Caller;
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

/// How a reduction combines elements: one of `HALAY_SUM` to `HALAY_ADASUM`.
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
// A new field goes last, leaves no padding, and has 0 as its default. `read` must then
// still accept 40 bytes.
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
    /// `HALAY_F16` or `HALAY_BF16` to reduce `float` and `double` in that type, or 0.
    pub compression: halay_type,
    /// Among named calls that are ready, the higher goes first.
    pub priority: i32,
}

impl halay_options {
    const DEFAULT: Self = halay_options {
        size: size_of::<Self>() as u64,
        prescale: 1.0,
        postscale: 1.0,
        shapes: std::ptr::null(),
        compression: 0,
        priority: 0,
    };
    const MAX_BYTES: u64 = 4096;

    pub(crate) fn read(caller: Caller, options: *const Self) -> Result<Self> {
        if options.is_null() {
            return Ok(Self::DEFAULT);
        }
        let size = caller.array("options", options.cast::<u64>(), 1)?[0];
        if !(Self::DEFAULT.size..=Self::MAX_BYTES).contains(&size) {
            return Err(invalid(format!("options.size is {size}; start from HALAY_OPTIONS_INIT")));
        }
        let bytes = caller.array("options", options.cast::<u8>(), size)?;
        if bytes[size_of::<Self>()..].iter().any(|&byte| byte != 0) {
            return Err(invalid("options sets a field that this libhalay lacks; install a newer"));
        }
        Ok(caller.array("options", options, 1)?[0])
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
            other => Err(invalid(format!(
                "options.compression is {other}; give HALAY_F16, HALAY_BF16 or 0"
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
