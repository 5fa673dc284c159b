//! Throughput of the kernels on each instruction set that this CPU has.
//!
//! `cargo bench -p halay-kernels -- avx512/sum` runs a part. Rates count the bytes of one input.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput};
use halay_core::{DType, Op};
use halay_kernels::{Isa, Kernels, PARALLEL_FROM_BYTES, Weights};

const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];
/// From the cost of a call alone, through L1, to beyond L2.
const SIZES: [usize; 5] = [8, 1 << 10, 16 << 10, 256 << 10, 4 << 20];
const IN_CACHE: [usize; 1] = [16 << 10];
const WEIGHTS: Weights = Weights { own: 1, incoming: 2, total: 3 };

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for kernels in Isa::ALL.iter().filter_map(|&isa| Kernels::with_isa(isa, 1)) {
        one_thread(&mut criterion, &kernels);
    }
    all_threads(&mut criterion);
    criterion.final_summary();
}

fn one_thread(criterion: &mut Criterion, kernels: &Kernels) {
    let isa = kernels.isa().name();
    for dtype in FLOATS {
        for &op in Op::ELEMENTWISE {
            let sizes = if op == Op::Sum { &SIZES[..] } else { &IN_CACHE };
            measure(criterion, &format!("{isa}/{op}"), dtype, sizes, |out, input| {
                kernels.reduce(black_box(dtype), black_box(op), WEIGHTS, out, None, input);
            });
        }
        measure(criterion, &format!("{isa}/scale"), dtype, &IN_CACHE, |data, _| {
            kernels.scale(dtype, black_box(-1.0), data);
        });
    }
    for half in [DType::F16, DType::BF16] {
        measure(criterion, &format!("{isa}/to_{half}"), DType::F32, &IN_CACHE, |out, input| {
            kernels.cast(half, &mut out[..input.len() / 2], DType::F32, input);
        });
    }
}

/// Shows whether splitting pays, either side of where it starts.
fn all_threads(criterion: &mut Criterion) {
    let kernels = Kernels::new(std::thread::available_parallelism().map_or(1, usize::from));
    let sizes = [PARALLEL_FROM_BYTES - 64, PARALLEL_FROM_BYTES, 16 * PARALLEL_FROM_BYTES];
    measure(criterion, "threads/sum", DType::F32, &sizes, |out, input| {
        kernels.reduce(DType::F32, Op::Sum, WEIGHTS, out, None, input);
    });
}

fn measure(
    criterion: &mut Criterion,
    name: &str,
    dtype: DType,
    sizes: &[usize],
    kernel: impl Fn(&mut [u8], &[u8]),
) {
    let mut group = criterion.benchmark_group(name);
    for &bytes in sizes {
        group.throughput(Throughput::Bytes(bytes as u64));
        group.bench_function(BenchmarkId::new(dtype.name(), bytes), |bencher| {
            let (mut out, input) = (ones(dtype, bytes), ones(dtype, bytes));
            bencher.iter(|| kernel(black_box(&mut out), black_box(&input)));
        });
    }
    group.finish();
}

/// However often ones are reduced, they never decay into slow subnormals.
fn ones(dtype: DType, bytes: usize) -> Vec<u8> {
    let mut ones = vec![0; bytes];
    Kernels::new(1).cast(dtype, &mut ones, DType::U8, &vec![1; bytes / dtype.size()]);
    ones
}
