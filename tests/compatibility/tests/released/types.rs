//! Frozen at release 0.1.0: the plain types, their traits, errors and the world itself.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::{Deref, DerefMut};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use halay::{
    Allocation, Buffer, BufferMut, Builder, Compression, Counters, DType, Element, Error,
    ErrorKind, Failed, Gathered, Loss, Op, Pending, ProcessSet, Reduction, Result, Route, Scope,
    Shaped, Submission, World, bf16, f16,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::on_two_ranks;

implements!(World, ProcessSet, Builder, Route => Clone + Debug + Send + Sync + Unpin + 'static);
implements!(World => Deref<Target = ProcessSet>);
implements!(Builder, Counters => Default);
implements!(Route, Op, DType => Display);
implements!(Op, DType => Hash);
implements!(Op, DType, Compression, ErrorKind, Loss, Reduction => Copy);
implements!(Op, DType, Compression, ErrorKind, Loss, Error, Counters => Eq);
implements!(Op, DType, Compression, ErrorKind, Loss, Error, Reduction =>
    Serialize + DeserializeOwned);
implements!(Op, DType, Compression, ErrorKind, Loss, Error, Reduction, Counters, Gathered<u8>,
    Shaped<Vec<u8>> => Clone + Debug + PartialEq + Send + Sync + UnwindSafe + RefUnwindSafe);
implements!(Error, Failed<Vec<f32>> => std::error::Error + Send + Sync + 'static);
implements!(Pending<Vec<f32>> =>
    Future<Output = Result<Vec<f32>, Failed<Vec<f32>>>> + Debug + Send + Sync + Unpin);
implements!(Pending<std::cell::Cell<u8>>, Scope<'_, '_>, Submission<'_, '_> => Send + Sync);
implements!(Submission<'_, '_> => Debug);
implements!(Allocation<f32> => DerefMut<Target = [f32]> + Debug + Send + Sync + 'static);
implements!(f16, bf16, f32, f64, i8, u8, i16, u16, i32, u32, i64, u64 => Element + BufferMut);
implements!(f32, [f32], [f32; 3], Vec<f32>, &mut [f32], Box<[f32]>, Shaped<&mut [f32]>,
    Allocation<f32>, Box<dyn BufferMut<Element = f32>> => BufferMut<Element = f32>);
implements!(&[f32], Arc<[f32]>, Arc<Vec<f32>>, &dyn Buffer<Element = f32> => Buffer<Element = f32>);

/// What `Element` alone lets generic code do.
fn element<T: Element>() -> DType {
    fn implied<T: Copy + Send + Sync + 'static>() {}
    implied::<T>();
    T::DTYPE
}

#[test]
fn element_types_and_operations() {
    use DType::{BF16, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    const FACTS: (usize, &str, bool) = (BF16.size(), BF16.name(), BF16.is_float());
    assert_eq!(FACTS, (2, "bf16", true));
    assert_eq!([element::<f16>(), element::<u64>()], [F16, U64]);
    let types: &'static [DType] = DType::ALL;
    assert!(types.starts_with(&[F16, BF16, F32, F64, I8, U8, I16, U16, I32, U32, I64, U64]));

    let operations = [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Average, Op::Adasum];
    let (all, elementwise): (&'static [Op], &'static [Op]) = (Op::ALL, Op::ELEMENTWISE);
    assert!(all.starts_with(&operations) && elementwise.starts_with(&operations[..5]));
    // The manual says that these apply to every type.
    on_two_ranks(|world, _| elementwise.iter().try_for_each(|&op| world.allreduce(&mut 1f32, op)));
    const NAME: &str = Op::Average.name();
    assert_eq!(format!("{NAME} {} {F32}", Op::Sum), "average sum f32");
    assert_eq!(Reduction::from(Op::Sum), Reduction::new(Op::Sum));
    assert_ne!(Compression::F16, Compression::BF16);
}

#[test]
fn a_world_of_one() -> Result<()> {
    let init: fn() -> Result<World, Error> = halay::init;
    let world: World = init()?;
    assert_eq!((world.rank(), world.size()), (0usize, 1usize));
    let (): () = world.catch_stop_requests()?;
    assert_eq!(world.stop_requested(), Ok(false));
    let (): () = world.clone().shutdown();
    assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::ShutDown);
    Ok(())
}

#[test]
fn places_sets_and_reports() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.json");
    on_two_ranks(|world, rank| {
        let place: (usize, usize, Option<usize>) =
            (world.local_rank(), world.local_size(), world.host_of(1));
        assert_eq!(place, (rank, 2, Some(0)));
        let names: [Option<&str>; 2] = [world.host_name(1), world.host_name(2)];
        assert!(matches!(names, [Some(_), None]));

        let (): () = world.start_timeline(&trace)?;
        world.submit("fc1.bias").allreduce(1f32, Op::Sum)?.wait()?;
        let counters: Counters = ProcessSet::counters(world);
        let (): () = world.stop_timeline()?;
        let Counters { named_calls, named_batches, bytes, shared_bytes, cache_hits, .. } = counters;
        assert_eq!(
            [named_calls, named_batches, bytes, shared_bytes, cache_hits],
            [1u64, 1, 4, 0, 0]
        );
        let _: [u64; 2] = [counters.ordered_calls, counters.negotiation_bytes];
        let _: (BTreeMap<usize, Duration>, Duration) =
            (counters.waited_for, counters.protocol_time);

        let routes: [Route; 2] =
            [world.route(DType::F32, Op::Sum, 9usize), world.named_route(DType::F32, Op::Sum)];
        for route in routes {
            let parts: [&str; 2] = [route.algorithm(), route.transport()];
            assert!(parts.iter().all(|part| route.to_string().contains(part)));
        }

        let set: Option<ProcessSet> = world.process_set([1])?;
        assert_eq!(set.is_some(), rank == 1);
        if let Some(set) = set {
            let members: &[usize] = set.ranks();
            assert_eq!((set.rank(), set.size(), members), (0, 1, &[1][..]));
            let (): () = set.remove()?;
        }
        world.barrier()
    });
    assert!(std::fs::read_to_string(trace).unwrap().contains("fc1.bias"));
}

#[test]
fn errors() {
    use ErrorKind::{
        Checkpoint, Device, HostsUpdated, NotFinite, PeerLeft, Start, System, Timeout,
    };
    let _ = [Checkpoint, Device, HostsUpdated, NotFinite, PeerLeft, Start, System, Timeout];
    let _ = [Loss::Died, Loss::Frozen, Loss::Unreachable, Loss::BrokenPath, Loss::NoProgress];
    let refused: Error = Builder::new().set("HALAY_FUSION_BYTES", -1).init().unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Setting);
    on_two_ranks(|world, rank| {
        assert_eq!(world.broadcast(&mut 0u8, 2).unwrap_err().kind(), ErrorKind::InvalidCall);
        if rank == 1 {
            let (): () = world.abort(format_args!("no shard {rank}"));
            return Ok(());
        }
        let error: Error = world.barrier().unwrap_err();
        let _: Option<Loss> = error.loss();
        let facts: (ErrorKind, Option<usize>, Option<[usize; 2]>) =
            (error.kind(), error.rank(), error.ends());
        assert_eq!(facts, (ErrorKind::PeerLost, Some(1), None));
        assert!(error.to_string().contains("no shard 1"));
        Ok(())
    });
}
