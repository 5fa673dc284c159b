//! Integer averages. A sum may not fit the type, so the tensors go through a buffer of 64-bit
//! lanes, one window at a time.

use std::ops::Range;

use halay_core::{DType, Region};
use halay_kernels::{Kernels, lanes_per_element};

const WINDOW_LANES: usize = 64 << 10;

#[derive(Default)]
pub struct IntegerMean {
    lanes: Vec<i64>,
    /// Each tensor in the window, with its bytes and its lanes.
    window: Vec<(usize, Range<usize>, Range<usize>)>,
    /// The tensor and byte at which the next window starts.
    next: (usize, usize),
}

impl IntegerMean {
    pub fn rewind(&mut self) {
        self.next = (0, 0);
    }

    /// Fills the lanes with the next window. Returns false if there was nothing left.
    pub fn load(&mut self, kernels: &Kernels, dtype: DType, regions: &[Region]) -> bool {
        self.lanes.clear();
        self.window.clear();
        let lanes_each = lanes_per_element(dtype);
        while self.lanes.len() < WINDOW_LANES {
            let (tensor, start) = self.next;
            let Some(region) = regions.get(tensor) else { break };
            let room = (WINDOW_LANES - self.lanes.len()) / lanes_each;
            let elements = room.min((region.bytes() - start) / dtype.size());
            let bytes = start..start + elements * dtype.size();
            let lanes = self.lanes.len()..self.lanes.len() + elements * lanes_each;
            self.next =
                if bytes.end == region.bytes() { (tensor + 1, 0) } else { (tensor, bytes.end) };
            self.lanes.resize(lanes.end, 0);
            kernels.widen(dtype, &mut self.lanes[lanes.clone()], region.input(bytes.clone()));
            self.window.push((tensor, bytes, lanes));
        }
        !self.window.is_empty()
    }

    /// The lanes, to be summed over the ranks.
    pub fn lanes(&mut self) -> [Region<'_>; 1] {
        [Region::in_place(&mut self.lanes)]
    }

    /// Divides the summed lanes into the outputs.
    pub fn store(&self, kernels: &Kernels, dtype: DType, ranks: usize, regions: &mut [Region]) {
        for (tensor, bytes, lanes) in self.window.iter().cloned() {
            kernels.narrow_mean(
                dtype,
                ranks as u32,
                regions[tensor].split(bytes).0,
                &self.lanes[lanes],
            );
        }
    }
}
