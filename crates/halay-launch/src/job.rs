//! What to start, and what each rank is given.

use std::ffi::OsString;
use std::num::NonZero;
use std::process::{Command, Stdio};
use std::{env, fs, io, panic, thread};

use halay_core::settings::MAX_RANKS;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Error, Outcome, supervisor};

/// A program to run as the ranks of one job.
#[derive(Clone, Debug)]
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    program: OsString,
    arguments: Vec<OsString>,
    ranks: usize,
    output: Output,
}

/// What becomes of the ranks' stdout and stderr.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// Forwarded in whole lines, each starting with its rank: `[3] `.
    #[default]
    Tagged,
    /// The ranks write straight to the launcher's own streams.
    Inherited,
}

impl Job {
    /// A job that runs `program` once for each available core.
    pub fn new(program: impl Into<OsString>) -> Self {
        Job { program: program.into(), arguments: vec![], ranks: cores(), output: Output::Tagged }
    }

    /// Adds arguments for the program.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Sets the number of ranks, from 1 to 65,536.
    pub fn ranks(self, ranks: usize) -> Self {
        Job { ranks, ..self }
    }

    /// Sets what becomes of the ranks' output.
    pub fn output(self, output: Output) -> Self {
        Job { output, ..self }
    }

    /// Starts the ranks, and blocks until they and all their descendants are gone.
    ///
    /// When a rank fails, the others get 1 s to end, then SIGTERM, and 5 s later SIGKILL. If this
    /// process dies, they get SIGKILL at once.
    ///
    /// SIGINT, SIGTERM and SIGHUP stop the job, unless they were being ignored. Their handlers stay
    /// installed afterwards, and so does a soft limit on open files that had to be raised.
    pub fn run(self) -> Result<Outcome, Error> {
        if !(1..=MAX_RANKS).contains(&self.ranks) {
            return Err(Error::RankCount(self.ranks));
        }
        self.reserve_descriptors()?;
        fs::metadata("/proc/self/fd")
            .map_err(Error::system("read /proc, which must be mounted"))?;
        let commands = self.commands().map_err(Error::system("draw the job's secret"))?;
        let supervise = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.map_err(Error::system("start its event loop"))?;
            runtime.block_on(supervisor::supervise(commands))
        };
        // A thread of its own, since the caller's may be inside another runtime.
        thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, supervise);
            let thread = thread.map_err(Error::system("start a thread"))?;
            thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        })
    }

    fn reserve_descriptors(&self) -> Result<(), Error> {
        let ranks = self.ranks;
        // A socket to each keeper, and perhaps two pipes.
        let needed = 32 + ranks as u64 * if self.output == Output::Tagged { 3 } else { 1 };
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let limit = maximum.unwrap_or(u64::MAX);
        if needed > limit {
            return Err(Error::Descriptors { ranks, needed, limit });
        }
        // The ranks inherit the limit, and need room for links to each other.
        let wanted = limit.min(256 + 8 * ranks as u64);
        if current.is_some_and(|current| current < wanted) {
            setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum })
                .map_err(|cause| Error::system("raise its limit on open files")(cause.into()))?;
        }
        Ok(())
    }

    /// Each rank's command, in order.
    fn commands(&self) -> io::Result<impl ExactSizeIterator<Item = Command> + Send> {
        let mut shared = vec![
            ("HALAY_SIZE", self.ranks.to_string()),
            ("HALAY_LOCAL_SIZE", self.ranks.to_string()),
            ("HALAY_COORDINATOR", format!("@halay-{}", random_hex::<12>()?)),
            ("HALAY_SECRET", random_hex::<32>()?),
        ];
        let threads = (cores() / self.ranks).max(1);
        let defaults = [("PYTHONUNBUFFERED", "1".into()), ("OMP_NUM_THREADS", threads.to_string())];
        shared.extend(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none()));

        Ok((0..self.ranks).map(move |rank| {
            let mut command = Command::new(&self.program);
            command.args(&self.arguments).envs(shared.iter().cloned());
            command.env("HALAY_RANK", rank.to_string()).env("HALAY_LOCAL_RANK", rank.to_string());
            if rank != 0 {
                command.stdin(Stdio::null());
            }
            if self.output == Output::Tagged {
                command.stdout(Stdio::piped()).stderr(Stdio::piped());
            }
            command
        }))
    }
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

fn random_hex<const BYTES: usize>() -> io::Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rank_counts_out_of_range_are_refused() {
        for ranks in [0, MAX_RANKS + 1, usize::MAX] {
            assert!(matches!(Job::new("true").ranks(ranks).run(), Err(Error::RankCount(_))));
        }
    }

    #[tokio::test]
    async fn a_job_runs_inside_another_runtime() {
        let job = Job::new("sh").args(["-c", "exit $((HALAY_RANK * 7))"]).ranks(2);
        let outcome = job.run().unwrap();
        assert_eq!(outcome.to_string(), "rank 1 failed first: it exited with status 7");
    }
}
