//! Why a job could not start, or go on.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::PathBuf;

use halay_core::settings::MAX_RANKS;
use rustix::io::Errno;

use crate::outcome::label;

/// Why a job could not start, or go on. Any ranks that had started are gone.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The job has no ranks, or too many.
    #[error("cannot start {0} ranks: a job has 1 to {MAX_RANKS}")]
    RankCount(usize),
    /// A list of hosts cannot be read.
    #[error("{0}")]
    HostList(String),
    /// An elastic job's limits contradict each other, or its discovery script fails at the start.
    #[error("{0}")]
    Elastic(String),
    /// The hosts have fewer slots than the job has ranks.
    #[error(
        "{ranks} ranks do not fit the hosts' {slots} slots: start fewer, or give a host more, as \
         in node1:4"
    )]
    #[non_exhaustive]
    Slots {
        /// The size of the job.
        ranks: usize,
        /// What the hosts offer in all.
        slots: usize,
    },
    /// Some hosts could not be reached, or were lost. It prints as a line for each.
    #[error("{}", .0.iter().map(HostFault::to_string).collect::<Vec<_>>().join("\n"))]
    Hosts(Vec<HostFault>),
    /// The hard limit on open files is too low for this many ranks.
    #[error(
        "{ranks} ranks need about {needed} file descriptors, and the hard limit is {limit}: \
         start fewer ranks, or raise `ulimit -Hn`"
    )]
    #[non_exhaustive]
    Descriptors {
        /// The size of the job.
        ranks: usize,
        /// The descriptors that the launcher would hold.
        needed: u64,
        /// The most that it may hold.
        limit: u64,
    },
    /// The operating system would not start a rank.
    #[error(
        "cannot start {program:?} as {}: {cause}{}",
        label(*rank, host),
        advice(program, cause)
    )]
    #[non_exhaustive]
    Spawn {
        /// The job's program.
        program: OsString,
        /// The first rank that did not start.
        rank: usize,
        /// Its host, if the job was given hosts.
        host: Option<String>,
        /// The system's answer.
        cause: io::Error,
    },
    /// A rank's log file cannot be made.
    #[error("cannot write {path:?}: {cause}; choose another directory for the ranks' output")]
    #[non_exhaustive]
    LogFile {
        /// The file.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
    /// The operating system refused something that the launcher itself needs.
    #[error("the launcher cannot {action}: {cause}")]
    #[non_exhaustive]
    System {
        /// What the launcher was doing.
        action: &'static str,
        /// The system's answer.
        cause: io::Error,
    },
}

/// What is wrong with one host.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{host}: {what}; {fix}")]
#[non_exhaustive]
pub struct HostFault {
    /// The host, as it was listed.
    pub host: String,
    /// What happened, with ssh's own words.
    pub what: String,
    /// What to do about it.
    pub fix: String,
}

impl Error {
    /// The status that a command should exit with. As in a shell, 127 is a missing program and
    /// 126 one that cannot be executed.
    pub fn exit_code(&self) -> u8 {
        match self {
            Error::RankCount(_) | Error::HostList(_) | Error::Elastic(_) | Error::Slots { .. } => 2,
            Error::Spawn { cause, .. } => match Errno::from_io_error(cause) {
                Some(Errno::NOENT | Errno::NOTDIR) => 127,
                Some(Errno::ACCESS | Errno::NOEXEC) => 126,
                _ => 1,
            },
            _ => 1,
        }
    }

    pub(crate) fn system(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Error::System { action, cause }
    }
}

fn advice(program: &OsStr, cause: &io::Error) -> &'static str {
    let is_path = program.as_encoded_bytes().contains(&b'/');
    match Errno::from_io_error(cause) {
        Some(Errno::NOENT) if is_path => "; check the path and, in a script, the #! line",
        Some(Errno::NOENT) => "; check PATH, or write ./NAME for a program in this directory",
        Some(Errno::ACCESS) => "; make it executable, or put its interpreter before it",
        Some(Errno::MFILE | Errno::NFILE) => "; start fewer ranks, or raise `ulimit -n`",
        Some(Errno::AGAIN | Errno::NOMEM) => "; start fewer ranks, or raise `ulimit -u`",
        _ => "",
    }
}
