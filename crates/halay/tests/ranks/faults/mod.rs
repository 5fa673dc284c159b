//! The clocks, blame, forks and strangers.

mod clocks;
mod cycles;
mod forks;
mod orphans;
mod postmortem;
mod progress;
mod status;
mod strangers;

use halay::{Error, Op, ProcessSet};

use crate::job::{Job, TRANSPORTS, given};

/// A job for each transport and each style of call.
fn jobs(size: usize) -> impl Iterator<Item = Job> {
    let job = move |transport, style| {
        Job::new(size).set("HALAY_TRANSPORT", transport).set("STYLE", style)
    };
    TRANSPORTS
        .into_iter()
        .flat_map(move |transport| ["ordered", "named"].map(|style| job(transport, style)))
}

/// Runs `test` on all of [`jobs`] at once, since they mostly wait.
fn on_all_jobs(size: usize, test: impl Fn(usize, Job) + Sync) {
    // A rank finds its test by the name of the thread that starts it.
    let (name, test) = (std::thread::current().name().unwrap().to_owned(), &test);
    std::thread::scope(|threads| {
        for (index, job) in jobs(size).enumerate() {
            let thread = std::thread::Builder::new().name(name.clone());
            thread.spawn_scoped(threads, move || test(index, job)).unwrap();
        }
    });
}

/// Sums `bytes` ones in the job's style, and checks the result.
fn count(set: &ProcessSet, bytes: usize) -> Result<(), Error> {
    let mut data = vec![1u8; bytes];
    match given("STYLE").as_str() {
        "ordered" => set.allreduce(&mut data, Op::Sum)?,
        _ => data = set.submit("w").allreduce(data, Op::Sum)?.wait()?,
    }
    assert!(data == vec![set.size() as u8; bytes]);
    Ok(())
}

fn report(error: Error) {
    let (kind, loss, rank, ends) = (error.kind(), error.loss(), error.rank(), error.ends());
    eprintln!("failed {kind:?} {loss:?} {rank:?} {ends:?}: {error}");
}
