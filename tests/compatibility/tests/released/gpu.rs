//! Frozen at release 0.1.0: `halay::gpu`. Nothing here runs, and there is no test: it only has to
//! compile. The `gpu` suite checks what the calls do.
#![allow(dead_code, unsafe_code)]

use std::fmt::Debug;
use std::sync::Arc;

use halay::gpu::cudarc::driver::{CudaContext, CudaSlice, CudaView, CudaViewMut};
use halay::gpu::{Buffer, BufferMut, Calls, Output, Raw, Submission};
use halay::{DType, Op, ProcessSet, Reduction, Result, Route, Shaped};

use crate::named::done;

type Slice = CudaSlice<f32>;

implements!(Slice, CudaViewMut<'_, f32>, &mut Slice, Box<Slice>, Shaped<Slice> =>
    BufferMut<Owned = Slice>);
implements!(CudaView<'_, f32>, &Slice, Arc<Slice> => Buffer<Owned = Slice>);
implements!(Raw => BufferMut<Owned = Raw>);
implements!(Raw, Output<Slice>, Calls<'_>, Submission<'_, '_> => Debug + Send + Sync);
implements!(Calls<'_> => Copy);

/// A framework's tensor, which may lie on either side and so has both sets of traits.
struct Tensor(Arc<Slice>, Vec<f32>);

impl halay::Buffer for Tensor {
    type Element = f32;

    fn elements(&self) -> &[f32] {
        &self.1
    }
}

// SAFETY: the elements are those of a slice that it keeps alive.
unsafe impl Buffer for Tensor {
    type Owned = Tensor;

    unsafe fn raw(&self) -> Result<Raw> {
        // SAFETY: the caller keeps the same terms.
        let raw: Raw = unsafe { self.0.raw() }?;
        let (address, dtype, shape, device, stream): (u64, DType, &[usize], usize, usize) =
            (raw.address(), raw.dtype(), raw.shape(), raw.device(), raw.stream());
        // SAFETY: this describes the same memory, and owns it.
        Ok(unsafe { Raw::new(address, dtype, shape, device, stream) }.owned_by(self.0.clone()))
    }

    fn allocate(&self, shape: &[usize]) -> Result<Tensor> {
        Ok(Tensor(Arc::new(self.0.allocate(shape)?), Vec::new()))
    }
}

// SAFETY: no two tensors share a slice.
unsafe impl BufferMut for Tensor {
    unsafe fn raw_mut(&mut self) -> Result<Raw> {
        // SAFETY: the caller keeps the same terms.
        unsafe { self.raw() }
    }
}

fn the_manuals_program() -> Result<Vec<f32>, Box<dyn std::error::Error>> {
    let world = halay::init()?;
    let stream = CudaContext::new(world.local_rank())?.default_stream();
    let mut weights = stream.clone_htod(&[0.5f32; 1000])?;
    world.gpu().broadcast(&mut weights, 0)?;
    world.scope(|scope| {
        scope.submit("bias").priority(1).gpu().allreduce(weights.slice_mut(..10), Op::Sum)?;
        Ok(())
    })?;
    let pending = world.submit("fc1.weight").gpu().allreduce(weights, Op::Average)?;
    Ok(stream.clone_dtoh(&pending.wait()?)?)
}

fn ordered<I: Buffer, O: BufferMut>(set: &ProcessSet, input: &I, output: &mut O) -> Result<()> {
    let (gpu, root): (Calls<'_>, usize) = (set.gpu(), 0);
    let _: [Result<()>; 13] = [
        gpu.allreduce(output, Reduction::new(Op::Sum)),
        gpu.allreduce_into(input, output, Op::Sum),
        gpu.reduce(output, Op::Sum, root),
        gpu.reduce_scatter_into(input, output, Op::Sum),
        gpu.broadcast(output, root),
        gpu.allgather_into(input, output),
        gpu.allgather_in_place(output),
        gpu.alltoall_into(input, output),
        gpu.gather_into(input, output, root),
        gpu.scatter_into(input, output, root),
        gpu.send(input, root),
        gpu.receive(output, root),
        gpu.send_receive(input, root, output, root),
    ];
    let _: I::Owned = gpu.reduce_scatter::<I>(input, Op::Sum)?;
    let _: I::Owned = gpu.scatter::<I>(input, Some(&[1, 2]), root)?;
    let _: Output<I::Owned> = gpu.alltoall::<I>(input, None)?;
    let _: Option<Output<I::Owned>> = gpu.gather::<I>(input, root)?;
    let Output { buffer, rows, .. } = gpu.allgather::<I>(input)?;
    let _: (I::Owned, Vec<usize>) = (buffer, rows);
    let _: Route = gpu.route(DType::F32, Op::Sum);
    Calls::synchronize(gpu)
}

fn named<I, O>(set: &ProcessSet, input: fn() -> I, output: fn() -> O)
where
    I: Buffer + Send + 'static,
    O: BufferMut + Send + 'static,
{
    type WithOutput<B> = (B, Option<Output<<B as Buffer>::Owned>>);
    let call = || -> Submission<'_, 'static> { set.submit("x").gpu() };
    let _: O = done(call().allreduce::<O>(output(), Reduction::new(Op::Sum)));
    let _: (I, O) = done(call().allreduce_into::<I, O>(input(), output(), Op::Sum));
    let _: O = done(call().broadcast::<O>(output(), 0usize));
    let _: WithOutput<I> = done(call().allgather::<I>(input()));
    let _: WithOutput<I> = done(call().alltoall::<I>(input(), Some(&[1, 2])));
    let _: WithOutput<I> = done(call().reduce_scatter::<I>(input(), Op::Sum));
    let _: Vec<O> = done(call().grouped_allreduce::<O>(vec![output()], Op::Sum));
    let _: Vec<(I, O)> = done(call().grouped_allreduce_into::<I, O>(Vec::new(), Op::Sum));
    let _: Vec<WithOutput<I>> = done(call().grouped_allgather::<I>(vec![input()]));
    let _: Vec<WithOutput<I>> = done(call().grouped_reduce_scatter::<I>(vec![input()], Op::Sum));
}
