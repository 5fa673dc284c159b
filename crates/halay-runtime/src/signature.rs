//! The 16 bytes that travel ahead of a call's data, and say which call it is.

use std::fmt;
use std::hash::Hasher;

use fnv::FnvHasher;
use halay_core::{DType, Error, ErrorKind, Op, Reduction};
use halay_engine::{Claim, Kind, Operation, Request, Shapes, describe_disagreement};

/// The identifier of the set of all ranks.
pub const WORLD: u64 = 0;

/// The width of each field, from the lowest bit: kind, type, operation, uneven and on a GPU, root,
/// sequence, digest and count.
const WIDTHS: [u32; 8] = [4, 4, 4, 2, 16, 20, 31, 47];
/// The digest's highest bit: this rank has just refused a call of the same kind.
pub const AFTER_REFUSAL: u64 = 1 << (WIDTHS[6] - 1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Signature {
    /// Counts the calls on a channel from 1. Only its low bits travel.
    pub sequence: u64,
    /// Its scaling and compression travel only in the digest.
    pub operation: Operation,
    /// The elements, or for an uneven call those of a row.
    pub count: u64,
    /// Of what has no field of its own, or 0 for a plain call on a flat buffer.
    pub digest: u64,
}

impl Signature {
    /// That of an ordered call. A group's count is that of its first tensor.
    #[inline]
    pub fn of(operation: Operation, shapes: &Shapes, tensors: usize, sequence: u64) -> Self {
        let shape = shapes.iter().next().unwrap_or(&[0]);
        let counted = &shape[usize::from(operation.uneven)..];
        let count = counted.iter().copied().fold(1, u64::saturating_mul);
        let is_plain = shape.len() == 1 && tensors <= 1 && operation.reduction.is_plain();
        let digest = if is_plain { 0 } else { digest(operation.reduction, shapes) };
        Signature { sequence, operation, count, digest }
    }

    #[inline]
    pub fn encode(&self) -> u128 {
        let Operation { kind, dtype, reduction, root, uneven, on_gpu } = self.operation;
        let fields = [
            kind as u64,
            dtype as u64,
            reduction.op as u64,
            u64::from(uneven) | u64::from(on_gpu) << 1,
            root.into(),
            self.sequence,
            self.digest,
            self.count,
        ];
        // Written so that it unrolls, which leaves only constant shifts.
        let (mut bits, mut offset) = (0, 0);
        for index in 0..WIDTHS.len() {
            bits |= u128::from(fields[index] & mask(WIDTHS[index])) << offset;
            offset += WIDTHS[index];
        }
        bits
    }

    /// The sequence is taken to be the one nearest to `near`.
    pub fn decode(near: u64, mut bits: u128) -> Option<Self> {
        let [kind, dtype, op, flags, root, sequence, digest, count] = WIDTHS.map(|width| {
            let field = bits as u64 & mask(width);
            bits >>= width;
            field
        });
        let operation = Operation {
            kind: *Kind::ALL.get(kind as usize)?,
            dtype: *DType::ALL.get(dtype as usize)?,
            reduction: Reduction::new(*Op::ALL.get(op as usize)?),
            root: root as u16,
            uneven: flags & 1 == 1,
            on_gpu: flags & 2 == 2,
        };
        let spare = u64::BITS - WIDTHS[5];
        let ahead = ((sequence.wrapping_sub(near) << spare) as i64) >> spare;
        Some(Signature { sequence: near.wrapping_add_signed(ahead), operation, count, digest })
    }

    /// The error for when `rank` and `peer` sent different signatures, for a call near call `near`.
    pub fn mismatch(
        near: u64,
        (rank, own): (usize, u128),
        (peer, theirs): (usize, u128),
        describe: impl Fn(Signature) -> String,
    ) -> Error {
        let place = |Signature { sequence, operation, .. }: Signature| {
            (sequence, operation.kind, operation.uneven, operation.root)
        };
        let what = match Signature::decode(near, own).zip(Signature::decode(near, theirs)) {
            Some((own, theirs)) if place(own) != place(theirs) => format!(
                "ranks are in different calls: {} on rank {rank}; {} on rank {peer}",
                describe(own),
                describe(theirs)
            ),
            Some((own, theirs)) if (own.digest ^ theirs.digest) & AFTER_REFUSAL != 0 => {
                let (refuser, other) =
                    if own.digest & AFTER_REFUSAL != 0 { (rank, peer) } else { (peer, rank) };
                format!(
                    "rank {refuser} went on after its arguments for a call were refused, and rank \
                     {other} may still be in that call"
                )
            }
            Some((own, theirs)) if own == (Signature { digest: own.digest, ..theirs }) => {
                format!("ranks {rank} and {peer} disagree on the shape, scaling or compression")
            }
            Some((own, theirs)) => describe_disagreement(&[own.claim(rank), theirs.claim(peer)]),
            None => format!("rank {peer} sent rank {rank} bytes that belong to no call"),
        };
        let fix = "all ranks must make the same ordered calls in the same order";
        Error::new(ErrorKind::Mismatch, format!("{what}; {fix}"))
    }

    /// As it prints, but by another `name` and with no number.
    pub fn unnumbered(&self, name: &str) -> String {
        match self.details() {
            Some(details) => format!("{name} ({details})"),
            None => name.into(),
        }
    }

    fn details(&self) -> Option<String> {
        let (Operation { kind, dtype, reduction, root, uneven, on_gpu }, count) =
            (self.operation, self.count);
        let elements = match kind {
            Kind::Barrier | Kind::Form | Kind::Remove => return None,
            _ if kind.reduces() => format!("{} of {count} {dtype}", reduction.op),
            _ if uneven => format!("rows of {count} {dtype}"),
            _ => format!("{count} {dtype}"),
        };
        let place = if on_gpu { " on a GPU" } else { "" };
        Some(match kind {
            Kind::Broadcast | Kind::Scatter => format!("{elements}{place} from root {root}"),
            Kind::Reduce | Kind::Gather => format!("{elements}{place} to root {root}"),
            _ => format!("{elements}{place}"),
        })
    }

    fn claim(&self, rank: usize) -> Claim {
        let mut shapes = Shapes::default();
        let dimensions = [0, self.count as usize];
        shapes.push(dimensions[usize::from(!self.operation.uneven)..].iter().copied());
        let request = Request::new(self.operation, shapes);
        Claim { request, ranks: (rank..rank + 1).into() }
    }
}

#[inline]
const fn mask(width: u32) -> u64 {
    (1 << width) - 1
}

#[cold]
fn digest(reduction: Reduction, shapes: &Shapes) -> u64 {
    // Adding zero makes the two zeros one.
    let factors = [reduction.prescale, reduction.postscale].map(|factor| (factor + 0.0).to_bits());
    let compression = reduction.compression.map_or(0, |compression| compression as u64 + 1);
    let lengths = shapes.iter().flat_map(|shape| shape.iter().copied().chain([u64::MAX]));
    let hash = fingerprint(factors.into_iter().chain([compression]).chain(lengths));
    (hash ^ hash >> 29) % AFTER_REFUSAL
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let details = self.details().map(|details| format!(", {details}")).unwrap_or_default();
        write!(f, "{} (call {}{details})", self.operation.kind, self.sequence)
    }
}

/// A number of 60 bits that ranks can each work out from the same `words`.
pub fn fingerprint(words: impl IntoIterator<Item = u64>) -> u64 {
    let mut hasher = FnvHasher::default();
    words.into_iter().for_each(|word| hasher.write(&word.to_le_bytes()));
    (hasher.finish() >> 4).max(WORLD + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_survives_the_wire() {
        assert_eq!(WIDTHS.iter().sum::<u32>(), u128::BITS);
        let root = (halay_core::settings::MAX_RANKS - 1).try_into().unwrap();
        for (&dtype, &kind) in DType::ALL.iter().flat_map(|d| Kind::ALL.iter().map(move |k| (d, k)))
        {
            for (&op, uneven) in Op::ALL.iter().zip([true, false].into_iter().cycle()) {
                let (reduction, on_gpu) = (op.into(), dtype.is_float());
                let operation = Operation { kind, dtype, reduction, root, uneven, on_gpu };
                let sent =
                    Signature { sequence: 5 << 20, operation, count: 1 << 46, digest: 1 << 30 };
                let behind = Signature { sequence: sent.sequence - 3, ..sent };
                assert_eq!(Signature::decode(behind.sequence, sent.encode()), Some(sent));
                assert_eq!(Signature::decode(sent.sequence, behind.encode()), Some(behind));
                assert_eq!(Signature::decode(sent.sequence, u128::MAX), None);
            }
        }
    }
}
