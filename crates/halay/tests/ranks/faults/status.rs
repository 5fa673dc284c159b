//! What `halay status` is told of a job in which one rank is busy and another in the wrong call.

use std::time::Duration;

use halay::Op;
use halay_bootstrap::status::StatusSocket;
use halay_runtime::status::{Overview, State};

use crate::job::{Job, as_rank, await_release};

/// Asks the job in which a rank has this process number. Other tests' jobs come and go meanwhile.
fn overview(pid: u32) -> Option<Overview> {
    let ask = |socket: StatusSocket| socket.visit(Duration::from_secs(1)).ok()?.ask_all().ok();
    let sockets = StatusSocket::all().unwrap().into_iter().filter(|socket| socket.rank == 3);
    let is_ours = |all: &Overview| all.ranks[0].record.as_ref().is_some_and(|own| own.pid == pid);
    sockets.filter_map(ask).map(Overview::new).find(is_ours)
}

#[test]
fn a_busy_rank_0_is_the_one_most_waited_for() {
    as_rank(|| {
        let world = halay::init().unwrap();
        world.submit("loss").allreduce(1f32, Op::Sum).unwrap().wait().unwrap();
        eprintln!("{}", std::process::id());
        match world.rank() {
            0 => await_release(),
            3 => world.barrier().unwrap(),
            _ => _ = world.submit("fc1.weight").allreduce(1f32, Op::Sum).unwrap().wait(),
        }
    });
    let mut ranks = Job::new(4).start();
    let pid = ranks[0].await_line("").parse().unwrap();
    let is_old = |all: &Overview| {
        all.pending
            .iter()
            .filter(|wait| wait.age_s >= Some(1.0))
            .flat_map(|wait| &wait.ranks)
            .count()
            == 3
            && all.most_waited_for.is_some()
    };
    let look = |_| {
        std::thread::sleep(Duration::from_millis(300));
        overview(pid).filter(is_old)
    };
    let Overview { mut pending, most_waited_for, ranks: all, .. } =
        (0..200).find_map(look).unwrap();

    pending.sort_by(|a, b| a.call.cmp(&b.call));
    let waits = pending.iter().map(|wait| (&wait.call[..], &wait.ranks[..], &wait.missing[..]));
    assert_eq!(
        Vec::from_iter(waits),
        [
            ("allreduce \"fc1.weight\"", &[1, 2][..], &[0, 3][..]),
            ("barrier (call 1)", &[3], &[0, 1, 2])
        ]
    );
    assert_eq!(
        (most_waited_for, all[0].state, all[3].state),
        (Some(0), State::Computing, State::InCall)
    );
    assert_eq!(all[0].record.as_ref().unwrap().recent[0].call, "allreduce \"loss\"");
}
