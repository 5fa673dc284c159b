//! The 16 bytes that travel ahead of a call's data, and say which call it is.

use std::fmt;

use halay_core::{DType, Error, ErrorKind, Op};
use halay_engine::{Claim, Request, describe_disagreement};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    /// Counts the calls on a channel from 1, and wraps.
    pub sequence: u32,
    pub kind: Kind,
    pub request: Request,
    /// Of a broadcast, and otherwise 0.
    pub root: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Allreduce,
    Broadcast,
    Barrier,
    /// Named tensors, fused.
    Batch,
}

const KINDS: [Kind; 4] = [Kind::Allreduce, Kind::Broadcast, Kind::Barrier, Kind::Batch];

impl Signature {
    #[inline]
    pub fn encode(self) -> u128 {
        let Request { dtype, op, count } = self.request;
        u128::from(count) << 64
            | u128::from(self.sequence) << 32
            | u128::from(self.root) << 16
            | (dtype as u128) << 8
            | (op as u128) << 4
            | self.kind as u128
    }

    fn decode(bits: u128) -> Option<Self> {
        let request = Request {
            count: (bits >> 64) as u64,
            dtype: *DType::ALL.get((bits >> 8) as usize & 0xff)?,
            op: *Op::ALL.get((bits >> 4) as usize & 0xf)?,
        };
        let kind = *KINDS.get(bits as usize & 0xf)?;
        Some(Signature { sequence: (bits >> 32) as u32, kind, request, root: (bits >> 16) as u16 })
    }

    /// The error for when `rank` is in this call and `peer` sent `theirs`.
    pub fn mismatch(self, rank: usize, peer: usize, theirs: u128) -> Error {
        let place = |signature: Signature| (signature.sequence, signature.kind, signature.root);
        let claim = |request, rank| Claim { request, ranks: [rank].into_iter().collect() };
        let what = match Signature::decode(theirs) {
            Some(theirs) if place(theirs) == place(self) => {
                describe_disagreement(&[claim(self.request, rank), claim(theirs.request, peer)])
            }
            Some(theirs) => format!(
                "ranks are in different calls: {self} on rank {rank}; {theirs} on rank {peer}"
            ),
            None => format!("rank {peer} sent rank {rank} bytes that belong to no call"),
        };
        let fix = "all ranks must make the same ordered calls in the same order";
        Error::new(ErrorKind::Mismatch, format!("{what}; {fix}"))
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Signature { sequence, root, request: Request { dtype, op, count }, .. } = self;
        match self.kind {
            Kind::Allreduce => write!(f, "allreduce (call {sequence}, {op} of {count} {dtype})"),
            Kind::Broadcast => {
                write!(f, "broadcast (call {sequence}, {count} {dtype} from root {root})")
            }
            Kind::Barrier => write!(f, "barrier (call {sequence})"),
            Kind::Batch => write!(f, "batch {sequence} ({op} of {count} {dtype})"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_survives_the_wire() {
        for (&dtype, &op) in
            DType::ALL.iter().flat_map(|dtype| Op::ALL.iter().map(move |op| (dtype, op)))
        {
            for kind in KINDS {
                let request = Request { dtype, op, count: u64::MAX - 1 };
                let root = (halay_core::settings::MAX_RANKS - 1).try_into().unwrap();
                let signature = Signature { sequence: u32::MAX - 2, kind, request, root };
                assert_eq!(Signature::decode(signature.encode()), Some(signature));
            }
        }
        assert_eq!(Signature::decode(u128::MAX), None);
    }
}
