//! A named call that some rank never makes.

use halay::{ErrorKind, Op};

use crate::job::{Job, as_rank, assert_says, await_release};

#[test]
fn a_misnamed_tensor_is_reported_with_both_names_and_their_ranks() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let name = if world.rank() == 9 { "fc1.wieght" } else { "fc1.weight" };
        let pending = world.submit(name).allreduce(1f32, Op::Sum).unwrap();
        await_release();
        drop(pending);
    });
    let mut ranks = Job::new(11).set("HALAY_STALL_WARN", 0.1).start();
    let report = ranks[0].await_line("for rank 9 to make the call \"fc1.weight\"; rank 9 made");
    assert_says(report, "rank 9 made the call \"fc1.wieght\" instead");
    ranks[9].await_line("ranks 0-8, 10 made the call \"fc1.weight\" instead");
    ranks.iter_mut().for_each(|rank| rank.release());
    ranks.into_iter().for_each(|rank| _ = rank.succeed());
}

#[test]
fn a_busy_rank_is_reported_and_waited_for() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let set = world.process_set([1, 2]).unwrap();
        if let Some(set) = set {
            if world.rank() == 2 {
                await_release();
            }
            assert_eq!(set.submit("w").allreduce(1u8, Op::Sum).unwrap().wait().unwrap(), 2);
        }
        world.barrier().unwrap();
    });
    let mut ranks = Job::new(3).set("HALAY_STALL_WARN", 0.05).start();
    ranks[1].await_line("for rank 2 to make the call \"w\"; no other named call is pending there");
    ranks[2].release();
    ranks.into_iter().for_each(|rank| _ = rank.succeed());
}

#[test]
fn a_forgotten_tensor_times_out_while_others_keep_moving() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let _forgotten = (world.rank() == 0).then(|| world.submit("lost").allreduce(1u8, Op::Sum));
        let step = || Ok(world.submit("w").allreduce(1u8, Op::Sum)?.wait()?);
        let error: halay::Error =
            std::iter::repeat_with(step).find_map(Result::<u8, _>::err).unwrap();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert_says(error, "for rank 1 to make the call \"lost\"");
    });
    Job::new(2).set("HALAY_STALL_TIMEOUT", 1).succeed();
}

#[test]
fn a_join_that_lacks_a_rank_names_it() {
    as_rank(|| {
        let world = halay::init().unwrap();
        if world.rank() == 1 {
            await_release();
        }
        assert_eq!(world.join().unwrap(), 1);
    });
    let mut ranks = Job::new(3).set("HALAY_STALL_WARN", 0.05).start();
    ranks[0].await_line("for rank 1 to make the call join");
    ranks[1].release();
    ranks.into_iter().for_each(|rank| _ = rank.succeed());
}
