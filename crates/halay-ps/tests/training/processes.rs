//! Runs the current test again as five processes: three workers, and then two servers.

use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, process, thread};

use rustix::process::{Pid, Signal, kill_process};

const MARK: &str = "TEST_AS_RANK";

/// A running rank, which is killed when this is dropped.
pub struct Rank {
    child: Child,
    stdout: Lines<BufReader<ChildStdout>>,
}

/// In a rank, runs `body` with the case that the test gave, and exits.
pub fn as_rank(body: impl FnOnce(&str) -> halay::Result<()>) {
    if let Ok(case) = env::var(MARK) {
        process::exit(body(&case).inspect_err(|error| eprintln!("{error}")).is_err().into());
    }
}

/// In a rank, tells the test, and waits until it lets this rank go on.
pub fn pause() {
    println!("paused");
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

pub fn start(case: &str, settings: &[(&str, &str)]) -> [Rank; 5] {
    let coordinator = format!("@halay-test-{}-{}", process::id(), fastrand::u64(..));
    std::array::from_fn(|rank| {
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
            .env_clear()
            .envs([(MARK, case), ("HALAY_RANK", &rank.to_string()), ("HALAY_SIZE", "5")])
            .envs([("HALAY_COORDINATOR", &coordinator[..]), ("HALAY_SECRET", "sesame")])
            .envs(settings.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Rank { stdout: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    })
}

impl Rank {
    pub fn await_pause(&mut self) {
        if !self.stdout.any(|line| line.unwrap().ends_with("paused")) {
            panic!("{:?}", self.finish());
        }
    }

    pub fn release(&mut self) {
        // One that is gone needs no word.
        let _ = self.child.stdin.as_mut().unwrap().write_all(b"\n");
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The exit code, and stderr.
    pub fn finish(&mut self) -> (Option<i32>, String) {
        let mut stderr = String::new();
        self.child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        (self.child.wait().unwrap().code(), stderr)
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
