//! Runs the current test again in several processes, each as one rank.
//!
//! A test begins with [`as_rank`], which holds what the ranks do. The rest of the test runs only in
//! the original process, where it starts jobs and judges them.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};
use std::{env, process, thread};

use rustix::process::{Pid, Signal, kill_process};

const DEADLINE: Duration = Duration::from_secs(300);
pub const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

pub fn as_rank(body: impl FnOnce()) {
    if env::var_os("TEST_AS_RANK").is_some() {
        body();
        process::exit(0);
    }
}

/// In a rank, a value that the job was given with [`Job::set`].
pub fn given(name: &str) -> String {
    env::var(name).unwrap()
}

/// In a rank, blocks until the test calls [`Rank::release`].
pub fn await_release() {
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

#[derive(Clone)]
pub struct Job {
    size: usize,
    variables: Vec<(String, String)>,
}

/// A running rank, which is killed when this is dropped.
pub struct Rank {
    process: Child,
    lines: Receiver<String>,
    stderr: String,
}

impl Job {
    pub fn new(size: usize) -> Self {
        Job { size, variables: Vec::new() }
            .set("HALAY_SIZE", size)
            .set("HALAY_LOG", "warn")
            .set(
                "HALAY_COORDINATOR",
                format!("@halay-test-{}-{}", process::id(), fastrand::u64(..)),
            )
            .set("HALAY_SECRET", fastrand::u128(..))
    }

    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((name.into(), value.to_string()));
        self
    }

    pub fn start_rank(&self, rank: usize) -> Rank {
        let mut process = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .env_clear()
            .envs(self.variables.iter().cloned())
            .envs([("TEST_AS_RANK", "1"), ("HALAY_RANK", &rank.to_string())])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (sender, lines) = channel();
        let stderr = BufReader::new(process.stderr.take().unwrap());
        thread::spawn(move || {
            stderr.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Rank { process, lines, stderr: String::new() }
    }

    pub fn start(&self) -> Vec<Rank> {
        (0..self.size).map(|rank| self.start_rank(rank)).collect()
    }

    /// Runs all ranks to a good end, and returns what each wrote to stderr.
    pub fn succeed(&self) -> Vec<String> {
        let ends: Vec<_> = self.start().into_iter().map(Rank::finish).collect();
        assert!(ends.iter().all(|(status, _)| status.success()), "{:?}\n{ends:#?}", self.variables);
        ends.into_iter().map(|(_, stderr)| stderr).collect()
    }
}

impl Rank {
    /// Waits for a line of stderr that holds `text`.
    pub fn await_line(&mut self, text: &str) -> String {
        let deadline = Instant::now() + DEADLINE;
        while let Some(line) = self.next_line(deadline) {
            if line.contains(text) {
                return line;
            }
        }
        panic!("the rank ended without saying {text:?}:\n{}", self.stderr);
    }

    pub fn release(&mut self) {
        self.process.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn succeed(self) -> String {
        let (status, stderr) = self.finish();
        assert!(status.success(), "{status}: {stderr}");
        stderr
    }

    fn finish(mut self) -> (ExitStatus, String) {
        let deadline = Instant::now() + DEADLINE;
        while self.next_line(deadline).is_some() {}
        (self.process.wait().unwrap(), std::mem::take(&mut self.stderr))
    }

    fn next_line(&mut self, deadline: Instant) -> Option<String> {
        match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(line) => {
                self.stderr += &format!("{line}\n");
                Some(line)
            }
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("the rank hangs:\n{}", self.stderr),
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[track_caller]
pub fn assert_says(text: impl ToString, expected: &str) {
    let text = text.to_string();
    assert!(text.contains(expected), "expected {expected:?} in {text:?}");
}
