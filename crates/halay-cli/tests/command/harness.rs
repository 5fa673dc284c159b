//! Starts the command and follows it, with a bound on every wait.

use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

pub const HALAY: &str = env!("CARGO_BIN_EXE_halay");
pub const PATIENCE: Duration = Duration::from_secs(60);

/// `halay` with blank-separated `arguments`.
pub fn halay(arguments: &str) -> Command {
    let mut command = isolated(HALAY);
    command.args(arguments.split_whitespace());
    command
}

/// `halay run` with a shell script as each rank.
pub fn ranks_of(ranks: usize, script: &str) -> Command {
    let mut command = halay(&format!("run -np {ranks} sh -c"));
    command.arg(script);
    command
}

/// `program`, away from the tester's settings and terminal.
pub fn isolated(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", env::var_os("PATH").unwrap()).process_group(0);
    command.env("HALAY_LOG", "warn");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn finish(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

/// A command in progress. Dropping it kills the command, and so its job.
pub struct Running {
    pub child: Child,
    pub process: Process,
    pub stdout: Lines,
    pub stderr: Lines,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        Running {
            process: Process::open(Pid::from_child(&child)),
            stdout: Lines::of(child.stdout.take()),
            stderr: Lines::of(child.stderr.take()),
            child,
        }
    }

    /// The processes whose ids end the next `count` lines, in the order of those lines' tags.
    pub fn announced(&self, count: usize) -> Vec<Process> {
        let mut lines: Vec<_> = (0..count).map(|_| self.stdout.next().unwrap()).collect();
        lines.sort();
        lines.iter().map(|line| Process::named_by(line)).collect()
    }

    pub fn finish(mut self) -> Finished {
        assert!(self.process.ends_within(PATIENCE), "the command hangs");
        let code = self.child.wait().unwrap().code();
        Finished { code, stdout: self.stdout.rest(), stderr: self.stderr.rest() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: Vec<String>,
    pub stderr: Vec<String>,
}

impl Finished {
    /// Checks the exit status, and that stderr holds `text`.
    #[track_caller]
    pub fn failed(self, code: i32, text: &str) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        assert!(self.stderr.join("\n").contains(text), "no {text:?} in {self:#?}");
        self
    }

    /// Checks that all went well, and returns stdout.
    #[track_caller]
    pub fn succeeded(self) -> Vec<String> {
        assert!(self.code == Some(0) && self.stderr.is_empty(), "{self:#?}");
        self.stdout
    }
}

/// A stream's lines as they come, each with its time of arrival.
pub struct Lines(Receiver<(Instant, String)>);

impl Lines {
    pub fn of(stream: Option<impl Read + Send + 'static>) -> Self {
        let (sender, receiver) = mpsc::channel();
        if let Some(stream) = stream {
            thread::spawn(move || {
                for line in BufReader::new(stream).split(b'\n').map_while(Result::ok) {
                    let _ = sender.send((Instant::now(), line.escape_ascii().to_string()));
                }
            });
        }
        Lines(receiver)
    }

    pub fn next_timed(&self) -> Option<(Instant, String)> {
        let line = self.0.recv_timeout(PATIENCE);
        assert_ne!(line, Err(RecvTimeoutError::Timeout), "the stream is open but silent");
        line.ok().map(|(time, line)| (time, line.replace("\\\"", "\"").replace("\\'", "'")))
    }

    pub fn next(&self) -> Option<String> {
        self.next_timed().map(|(_, line)| line)
    }

    pub fn rest(&self) -> Vec<String> {
        std::iter::from_fn(|| self.next()).collect()
    }
}

/// A process that a test started, held so that its id cannot be confused with a later one's.
pub struct Process {
    pub pid: Pid,
    handle: OwnedFd,
}

impl Process {
    fn open(pid: Pid) -> Self {
        Process { pid, handle: pidfd_open(pid, PidfdFlags::empty()).unwrap() }
    }

    /// The process whose id ends `line`.
    pub fn named_by(line: &str) -> Self {
        let pid = line.rsplit(' ').next().and_then(|word| word.parse().ok()).expect(line);
        Process::open(Pid::from_raw(pid).unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        pidfd_send_signal(&self.handle, signal).unwrap();
    }

    pub fn ends_within(&self, wait: Duration) -> bool {
        let mut ended = [PollFd::new(&self.handle, PollFlags::IN)];
        poll(&mut ended, Some(&wait.try_into().unwrap())).unwrap() == 1
    }

    pub fn has_ended(&self) -> bool {
        self.ends_within(Duration::ZERO)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.handle, Signal::KILL);
    }
}

/// The rows that `halay bench ARGUMENTS` prints as JSON, with timing cut short.
#[track_caller]
pub fn bench_rows(arguments: &str) -> Vec<serde_json::Value> {
    let mut command = halay(&format!("{arguments} --json --repeats 3 --repeat-ms 1"));
    let lines = finish(&mut command).succeeded();
    lines.iter().map(|line| serde_json::from_str(line).expect(line)).collect()
}
