//! The slices of one reduction.

use crate::isa::Cpu;
use crate::number::Number;

/// `own` is `out` itself when `None`.
pub(crate) struct Operands<'a, I> {
    pub out: &'a mut [u8],
    pub own: Option<&'a [u8]>,
    pub incoming: I,
}

/// The operand that arrived. A mutable one gets a copy of the result.
pub(crate) trait Incoming: Sized {
    fn cut(self, bytes: usize) -> (Self, Self);

    fn combine<T: Number>(
        cpu: Cpu,
        operands: Operands<Self>,
        kernel: impl Fn(T::Value, T::Value) -> T::Value,
    );
}

impl<I: Incoming> Operands<'_, I> {
    pub(crate) fn split_at(self, bytes: usize) -> (Self, Self) {
        let out = self.out.split_at_mut(bytes);
        let own = self.own.map(|own| own.split_at(bytes)).unzip();
        let incoming = self.incoming.cut(bytes);
        (
            Self { out: out.0, own: own.0, incoming: incoming.0 },
            Self { out: out.1, own: own.1, incoming: incoming.1 },
        )
    }

    /// `out[i] = kernel(own[i], incoming[i])`
    #[inline(always)]
    pub(crate) fn combine<T: Number>(
        self,
        cpu: Cpu,
        kernel: impl Fn(T::Value, T::Value) -> T::Value,
    ) {
        I::combine::<T>(cpu, self, kernel);
    }
}

impl Incoming for &[u8] {
    fn cut(self, bytes: usize) -> (Self, Self) {
        self.split_at(bytes)
    }

    #[inline(always)]
    fn combine<T: Number>(
        cpu: Cpu,
        Operands { out, own, incoming }: Operands<Self>,
        kernel: impl Fn(T::Value, T::Value) -> T::Value,
    ) {
        cpu.combine::<T>(out, own, incoming, kernel);
    }
}

impl Incoming for &mut [u8] {
    fn cut(self, bytes: usize) -> (Self, Self) {
        self.split_at_mut(bytes)
    }

    #[inline(always)]
    fn combine<T: Number>(
        cpu: Cpu,
        Operands { out, own, incoming }: Operands<Self>,
        kernel: impl Fn(T::Value, T::Value) -> T::Value,
    ) {
        cpu.combine_and_echo::<T>(out, own, incoming, kernel);
    }
}
