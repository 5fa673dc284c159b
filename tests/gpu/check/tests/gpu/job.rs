//! Running `gpu-check` as the ranks of a job.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(240);

pub struct Job {
    ranks: usize,
    directory: TempDir,
    /// For all ranks, or for one.
    variables: Vec<(Option<usize>, String, String)>,
}

/// Each rank's exit status, and all that it printed.
#[derive(Debug)]
pub struct Outcome(Vec<(Option<i32>, String)>);

impl Job {
    pub fn of(ranks: usize) -> Job {
        Job::with(ranks, |directory| cuda_double::install(directory, true))
    }

    /// `install` fills the directory that the loader searches first.
    pub fn with(ranks: usize, install: impl FnOnce(&Path)) -> Job {
        let directory = tempfile::tempdir().unwrap();
        install(directory.path());
        Job { ranks, directory, variables: Vec::new() }
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn set(mut self, name: &str, value: impl ToString) -> Job {
        self.variables.push((None, name.into(), value.to_string()));
        self
    }

    pub fn set_on(mut self, rank: usize, name: &str, value: impl ToString) -> Job {
        self.variables.push((Some(rank), name.into(), value.to_string()));
        self
    }

    pub fn run(self, checks: &str) -> Outcome {
        let (name, start) = (format!("@gpu-check-{:x}", fastrand::u64(..)), Instant::now());
        let mut ranks: Vec<_> =
            (0..self.ranks).map(|rank| self.spawn(rank, &name, checks)).collect();
        while start.elapsed() < PATIENCE
            && ranks.iter_mut().any(|rank| rank.try_wait().unwrap().is_none())
        {
            thread::sleep(Duration::from_millis(10));
        }
        let finish = |(rank, mut child): (usize, Child)| {
            let _ = child.kill();
            let status = child.wait().unwrap().code();
            (status, fs::read_to_string(self.directory().join(rank.to_string())).unwrap())
        };
        let outcome = Outcome(ranks.into_iter().enumerate().map(finish).collect());
        assert!(start.elapsed() < PATIENCE, "the job hangs: {outcome:#?}");
        outcome
    }

    fn spawn(&self, rank: usize, coordinator: &str, checks: &str) -> Child {
        let log = File::create(self.directory().join(rank.to_string())).unwrap();
        let own = self.variables.iter().filter(|(only, ..)| only.is_none_or(|only| only == rank));
        Command::new(env!("CARGO_BIN_EXE_gpu-check"))
            .args(checks.split(' '))
            .env_clear()
            .env("LD_LIBRARY_PATH", self.directory())
            .envs([("HALAY_RANK", rank.to_string()), ("HALAY_SIZE", self.ranks.to_string())])
            .envs([("HALAY_COORDINATOR", coordinator), ("HALAY_SECRET", "open sesame")])
            .envs([("HALAY_LOG", "warn"), ("HALAY_STALL_TIMEOUT", "100")])
            .envs(own.map(|(_, name, value)| (name, value)))
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap()
    }
}

impl Outcome {
    #[track_caller]
    pub fn passed(self) -> Self {
        assert!(self.0.iter().all(|(status, _)| *status == Some(0)), "{self:#?}");
        self
    }

    /// Each of `ranks` got an error that has all of `words`.
    #[track_caller]
    pub fn failed(self, ranks: impl IntoIterator<Item = usize>, words: &[&str]) -> Self {
        for (status, text) in ranks.into_iter().map(|rank| &self.0[rank]) {
            let error = text.lines().rfind(|line| !line.starts_with("trace")).unwrap_or_default();
            assert!(
                *status == Some(1) && words.iter().all(|word| error.contains(word)),
                "{self:#?}"
            );
        }
        self
    }

    /// The ranks printed so many lines with `text`.
    #[track_caller]
    pub fn said(self, times: usize, text: &str) -> Self {
        let lines = self.0.iter().flat_map(|(_, printed)| printed.lines());
        assert_eq!(lines.filter(|line| line.contains(text)).count(), times, "{text}: {self:#?}");
        self
    }
}
