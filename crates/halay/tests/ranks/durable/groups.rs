//! What elastic jobs rest on.

use std::io;
use std::sync::{Arc, OnceLock};
use std::thread;

use halay::checkpoint::Snapshot;
use halay::elastic::Member;
use halay::{Builder, ErrorKind, Rendezvous};

use crate::job::{Job, as_rank, assert_says};

#[test]
fn a_job_of_fixed_size_starts_from_rank_0_and_passes_a_loss_on() {
    as_rank(|| {
        let (mut member, mut state) = (Member::join(Builder::new()).unwrap(), Snapshot::default());
        state.put_value("author", &member.world().rank()).unwrap();
        assert_eq!(member.commit(&state).unwrap_err().kind(), ErrorKind::InvalidCall);
        let outcome = member.run(&mut state, |member, state| {
            state.put_value("uncommitted", &())?;
            member.restore(state)?;
            assert_eq!((state.entries().count(), state.value("author")), (1, Ok(0)));
            if member.world().rank() == 1 {
                member.world().barrier()?;
            }
            Ok(())
        });
        if member.world().rank() == 1 {
            assert_says(outcome.unwrap_err(), "shut down");
        }
    });
    Job::new(2).succeed();
}

struct Board(usize, Arc<OnceLock<String>>);

impl Rendezvous for Board {
    fn place(&self) -> (usize, usize) {
        (self.0, 2)
    }

    fn share(&self, ticket: Option<&str>) -> io::Result<String> {
        Ok(ticket.map_or_else(|| self.1.wait(), |own| self.1.get_or_init(|| own.into())).clone())
    }
}

#[test]
fn a_member_of_an_old_group_is_refused_at_the_same_address() {
    /// A ticket begins with its secret, in hexadecimal.
    const SECRET_DIGITS: usize = 64;
    let meet = |rank, board: &Arc<OnceLock<String>>| {
        Builder::new()
            .set("HALAY_LOG", "off")
            .rendezvous(Board(rank, board.clone()))
            .init()?
            .barrier()
    };
    let (old, new): (Arc<OnceLock<String>>, Arc<_>) = Default::default();
    thread::scope(|threads| {
        threads.spawn(|| meet(0, &old).unwrap());
        meet(1, &old).unwrap();
    });
    thread::scope(|threads| {
        threads.spawn(|| meet(0, &new).unwrap());
        let ticket = [&old.wait()[..SECRET_DIGITS], &new.wait()[SECRET_DIGITS..]].concat();
        let stale = meet(1, &Arc::new(ticket.into()));
        meet(1, &new).unwrap();
        assert_says(stale.unwrap_err(), "secret");
    });
}

#[test]
fn run_works_with_anyhow() {
    use anyhow::Context as _;

    fn train(root: usize, text: &str) -> anyhow::Result<u8> {
        let mut member = Member::join(Builder::new())?;
        Ok(member.run(&mut Snapshot::default(), |member, _| {
            member.world().broadcast(&mut 0u8, root).context("sharing the seed")?;
            Ok(text.parse().context("reading the batch size")?)
        })?)
    }
    assert_eq!(train(0, "7").unwrap(), 7);
    assert_says(train(0, "x").unwrap_err(), "reading the batch size: invalid digit");
    let error: halay::Error = train(9, "7").unwrap_err().downcast().unwrap();
    assert_says(error, "sharing the seed: broadcast: there is no root 9");
}
