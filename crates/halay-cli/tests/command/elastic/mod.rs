//! Jobs that outlive a failure or a signal: elastic ones, restarts and stop requests.
//!
//! Each test runs this very binary as the job's program. There, its first line never returns.

mod blame;
mod checkpoints;
mod hosts;
mod losses;
mod restarts;
mod saves;
mod stops;
mod suspension;
pub mod trainee;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use tempfile::TempDir;

use crate::harness::{Finished, HALAY, Process, Running, isolated};

/// A job's working directory, where the file `hosts` says what `cat hosts` discovers.
pub struct Site(TempDir);

impl Site {
    pub fn offering(hosts: &str) -> Self {
        let site = Site(TempDir::new().unwrap());
        site.offer(hosts);
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn offer(&self, hosts: &str) {
        fs::write(self.path("draft"), hosts.replace(' ', "\n")).unwrap();
        fs::rename(self.path("draft"), self.path("hosts")).unwrap();
    }

    /// `halay run FLAGS` with the current test as the program. A login is only a fresh shell.
    pub fn command(&self, flags: &str) -> Command {
        // A shell starts tests in the background with Ctrl-C ignored, which the launcher respects.
        let mut command = isolated("env");
        command.args(["--default-signal", HALAY, "run", "--rsh", "sh -c 'exec \"$@\"'"]);
        for flag in flags.split_whitespace() {
            match flag {
                "DISCOVER" => command.args(["--host-discovery-script", "cat hosts"]),
                _ => command.arg(flag),
            };
        }
        command.arg(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap(), "--nocapture", "--quiet"]);
        command.env("TEST_AS_RANK", "1").current_dir(self.0.path());
        command
    }

    pub fn start(&self, flags: &str) -> Running {
        Running::start(&mut self.command(flags))
    }

    /// Lets the trainees finish, and checks that they did so with each example counted once.
    #[track_caller]
    fn finish(&self, job: Running, size: usize) -> Finished {
        fs::write(self.path("enough"), "").unwrap();
        let done = job.finish();
        assert_eq!(done.code, Some(0), "{done:#?}");
        let finishers = done.stdout.iter().filter(|line| line.contains("finished"));
        assert_eq!(finishers.count(), size, "{done:#?}");
        done
    }
}

/// The trainees of one group, by rank.
struct Group {
    /// The step from which it trains.
    step: u64,
    tags: Vec<usize>,
    pids: Vec<String>,
}

impl Group {
    /// Waits until a group of `size` has trained a step. All must have begun at the same one.
    fn of(size: usize, job: &Running) -> Self {
        let mut groups = BTreeMap::<String, BTreeMap<usize, (usize, u64, String)>>::new();
        loop {
            let line = job.stdout.next().unwrap_or_else(|| panic!("{:#?}", job.stderr.rest()));
            let words = Vec::from_iter(line.split(' '));
            let [tag, "trains", name, rank, of, step, pid] = words[..] else { continue };
            let tag = tag.trim_matches(['[', ']']).parse().unwrap();
            let group = groups.entry(name.into()).or_default();
            group.insert(rank.parse().unwrap(), (tag, step.parse().unwrap(), pid.into()));
            if of.parse() == Ok(size) && group.len() == size {
                let step = group[&0].1;
                assert!(group.values().all(|own| own.1 == step), "{group:?}");
                let (tags, pids) = group.values().map(|own| (own.0, own.2.clone())).unzip();
                return Group { step, tags, pids };
            }
        }
    }

    /// Dropping it kills the process.
    fn process(&self, rank: usize) -> Process {
        Process::named_by(&self.pids[rank])
    }

    fn kill(&self, rank: usize) {
        drop(self.process(rank));
    }
}

/// Waits for a line of stderr that holds `text`.
#[track_caller]
fn await_remark(job: &Running, text: &str) -> String {
    let mut passed = Vec::new();
    while let Some(line) = job.stderr.next() {
        if line.contains(text) {
            return line;
        }
        passed.push(line);
    }
    panic!("no {text:?} in {passed:#?}");
}

fn count(lines: &[String], text: &str) -> usize {
    lines.iter().filter(|line| line.contains(text)).count()
}
