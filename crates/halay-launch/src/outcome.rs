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
        let code = match *self {
            Outcome::Succeeded => Some(0),
            Outcome::Failed { status, .. } => status.signal().map(|n| 128 + n).or(status.code()),
            Outcome::Interrupted { signal } => Some(128 + signal),
        };
        code.and_then(|code| code.try_into().ok()).unwrap_or(1)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Outcome::Succeeded => f.write_str("every rank succeeded"),
            Outcome::Failed { rank, ref host, status } => {
                write!(f, "{} failed first: ", label(rank, host))?;
                match status.signal() {
                    Some(libc::SIGKILL) => f.write_str(
                        "it was killed by SIGKILL; if nobody sent that, look for \"Out of memory\" \
                         in dmesg",
                    ),
                    Some(signal) => write!(f, "it was killed by {}", signal_name(signal)),
                    None => write!(f, "it exited with status {}", self.exit_code()),
                }
            }
            Outcome::Interrupted { signal } => {
                write!(f, "the job was stopped by {}", signal_name(signal))
            }
        }
    }
}

/// How messages name a rank.
pub fn label(rank: usize, host: &Option<String>) -> String {
    host.as_ref().map_or_else(|| format!("rank {rank}"), |host| format!("rank {rank} ({host})"))
}

fn signal_name(signal: i32) -> String {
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
