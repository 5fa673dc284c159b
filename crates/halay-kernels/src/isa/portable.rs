//! The loops for any CPU.

use super::{BLOCK, F16Converter};

// Inlining all of them would give the dispatcher a large frame, on every instruction set.
compile_loops!(
    #[inline(never)]
    None::<NoConverter>
);

#[derive(Clone, Copy)]
enum NoConverter {}

impl F16Converter for NoConverter {
    fn to_f32(self, _: [u16; BLOCK]) -> [f32; BLOCK] {
        match self {}
    }

    fn to_f16(self, _: [f32; BLOCK]) -> [u16; BLOCK] {
        match self {}
    }
}
