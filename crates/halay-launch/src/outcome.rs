//! How a job ended.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

/// How a job ended. It prints as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Every rank exited with 0.
    Succeeded,
    /// A rank failed, and the others were stopped.
    #[non_exhaustive]
    Failed {
        /// The first rank to fail.
        rank: usize,
        /// Its host, if the job was given hosts.
        host: Option<String>,
        /// How it ended.
        status: ExitStatus,
    },
    /// The job failed otherwise than by a rank's end: one was frozen or unreachable, a stop request
    /// went unheeded, or an elastic job could not go on.
    #[non_exhaustive]
    Broken {
        /// What happened, and what to do.
        cause: String,
        /// The status to exit with.
        code: u8,
    },
    /// The launcher received a signal, and stopped the ranks.
    #[non_exhaustive]
    Interrupted {
        /// The signal's number.
        signal: i32,
    },
}

impl Outcome {
    /// The status that a command should exit with: 0, the failed rank's, or 128+n for signal n.
    pub fn exit_code(&self) -> u8 {
        match *self {
            Outcome::Succeeded => 0,
            Outcome::Failed { status, .. } => exit_code(status),
            Outcome::Broken { code, .. } => code,
            Outcome::Interrupted { signal } => (128 + signal).try_into().unwrap_or(1),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Outcome::Succeeded => f.write_str("every rank succeeded"),
            Outcome::Failed { rank, host, status } => {
                write!(f, "{} failed first: it {}", label(*rank, host), fate(*status))
            }
            Outcome::Broken { cause, .. } => f.write_str(cause),
            Outcome::Interrupted { signal } => {
                write!(f, "the job was stopped by {}", signal_name(*signal))
            }
        }
    }
}

/// As a shell gives it.
pub fn exit_code(status: ExitStatus) -> u8 {
    let code = status.signal().map(|number| 128 + number).or(status.code());
    code.and_then(|code| code.try_into().ok()).unwrap_or(1)
}

/// What a process that ended so did.
pub fn fate(status: ExitStatus) -> String {
    match status.signal() {
        Some(libc::SIGKILL) => {
            "was killed by SIGKILL; if nobody sent that, look for \"Out of memory\" in dmesg".into()
        }
        Some(signal) => format!("was killed by {}", signal_name(signal)),
        None => format!("exited with status {}", exit_code(status)),
    }
}

/// How messages name a rank.
pub fn label(rank: usize, host: &Option<String>) -> String {
    host.as_ref().map_or_else(|| format!("rank {rank}"), |host| format!("rank {rank} ({host})"))
}

pub fn signal_name(signal: i32) -> String {
    macro_rules! named {
        ($($name:ident)*) => {
            match signal {
                $(libc::$name => stringify!($name).to_owned(),)*
                _ => format!("signal {signal}"),
            }
        };
    }
    named!(
        SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGUSR1 SIGSEGV SIGUSR2 SIGPIPE
        SIGALRM SIGTERM SIGXCPU SIGXFSZ SIGSYS
    )
}
