//! Frozen at release 0.1.0: named calls, scopes and futures.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use halay::{
    Error, ErrorKind, Failed, Gathered, Op, Pending, Reduction, Result, Scope, Submission,
};

use crate::on_two_ranks;
use crate::ordered::ROWS;

type Pair = [i32; 2];

/// Pins the types that a named call and its wait return.
pub fn done<B>(submitted: Result<Pending<B>, Failed<B>>) -> B {
    let outcome: Result<B, Failed<B>> = submitted.unwrap().wait();
    outcome.unwrap()
}

#[test]
fn single_tensors() {
    on_two_ranks(|world, rank| {
        let (mine, call) = (ROWS[rank], || world.submit("x"));
        let urgent: Submission<'_, 'static> = world.submit(String::from("x")).priority(-1i32);
        let total: Pair = done(urgent.allreduce::<Pair>(mine, Reduction::new(Op::Sum)));
        let both: (Pair, Vec<i32>) =
            done(call().allreduce_into::<Pair, Vec<i32>>(mine, vec![0; 2], Op::Max));
        assert_eq!((total, both), ([4, 6], (mine, vec![3, 4])));
        assert_eq!(done::<Pair>(call().broadcast::<Pair>(mine, 0usize)), [1, 2]);
        let (_, all): (Pair, Gathered<i32>) = done(call().allgather::<Pair>(mine));
        assert_eq!(all.elements(), [1, 2, 3, 4]);
        let (_, column): (Pair, Gathered<i32>) = done(call().alltoall::<Pair>(mine, Some(&[1, 1])));
        assert_eq!(column.elements(), [[1, 3], [2, 4]][rank]);
        let share: (Pair, Vec<i32>) = done(call().reduce_scatter::<Pair>(mine, Op::Sum));
        assert_eq!(share, (mine, vec![total[rank]]));
        done::<()>(call().barrier());

        if rank == 1 {
            assert_eq!(call().allreduce(5u8, Op::Sum)?.wait()?, 5);
        }
        assert_eq!(world.join(), Ok(1usize));
        Ok(())
    });
}

#[test]
fn groups() {
    on_two_ranks(|world, rank| {
        let (mine, call) = (ROWS[rank], || world.submit("group"));
        let totals: Vec<Pair> = done(call().grouped_allreduce::<Pair>(vec![mine; 2], Op::Sum));
        let pairs: Vec<(Pair, Pair)> =
            done(call().grouped_allreduce_into::<Pair, Pair>(vec![(mine, [0; 2])], Op::Min));
        assert_eq!((totals, pairs), (vec![[4, 6]; 2], vec![(mine, [1, 2])]));
        let all: Vec<(Pair, Gathered<i32>)> = done(call().grouped_allgather::<Pair>(vec![mine]));
        assert_eq!(all[0].1.elements(), [1, 2, 3, 4]);
        let shares: Vec<(Pair, Vec<i32>)> =
            done(call().grouped_reduce_scatter::<Pair>(vec![mine], Op::Sum));
        assert_eq!(shares, [(mine, vec![[4, 6][rank]])]);
        Ok(())
    });
}

fn lend<'scope>(scope: &'scope Scope<'scope, '_>, bias: &'scope mut [i32]) -> Result<()> {
    let call: Submission<'scope, 'scope> = scope.submit("bias");
    drop::<Pending<&'scope mut [i32]>>(call.allreduce(bias, Op::Sum)?);
    Ok(())
}

#[test]
fn a_scope_borrows() {
    on_two_ranks(|world, rank| {
        let mut gradients = ROWS[rank];
        let (weights, bias) = gradients.split_at_mut(1);
        let first: i32 = world.scope::<i32>(|scope| {
            lend(scope, bias)?;
            Ok(scope.submit("weights").allreduce(weights, Op::Sum)?.wait()?[0])
        })?;
        assert_eq!((first, gradients), (4, [4, 6]));
        // Nothing but the signature gives this closure its type of error.
        world.scope(|_| Ok(())).unwrap();
        Ok(())
    });
}

struct Notify(mpsc::Sender<()>);

impl Wake for Notify {
    fn wake(self: Arc<Self>) {
        self.0.send(()).ok();
    }
}

#[test]
fn a_pending_call_is_a_future_and_a_failed_one_returns_its_buffer() {
    on_two_ranks(|world, rank| {
        let mut task: Pin<Box<dyn Future<Output = Result<Pair>> + Send>> =
            Box::pin(async { Ok(world.submit("x").allreduce(ROWS[rank], Op::Sum)?.await?) });
        let (sender, woken) = mpsc::channel();
        let waker = Waker::from(Arc::new(Notify(sender)));
        let total = loop {
            match task.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(total) => break total?,
                Poll::Pending => woken.recv_timeout(Duration::from_secs(60)).unwrap(),
            }
        };
        assert_eq!(total, [4, 6]);

        let uneven = || world.submit("uneven").allreduce(vec![7u8; 1 + rank], Op::Sum);
        let pending: Pending<Vec<u8>> = uneven()?;
        assert!(pending.wait_timeout(Duration::from_secs(60)) && pending.is_done());
        let failed: Failed<Vec<u8>> = pending.wait().unwrap_err();
        let error: &Error = failed.error();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_eq!(failed.into_buffer(), vec![7; 1 + rank]);
        assert_eq!(Error::from(uneven()?.wait().unwrap_err()).kind(), ErrorKind::Mismatch);
        Ok(())
    });
}
