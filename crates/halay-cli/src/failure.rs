//! How the command ends when it does not succeed.

use std::fmt::Display;
use std::io::{self, Write};

/// An exit status, and what is left to say about it.
#[derive(Debug)]
pub struct Failure {
    pub status: u8,
    message: Option<String>,
}

impl Failure {
    pub fn new(status: u8, message: impl Display) -> Self {
        Failure { status, message: Some(message.to_string()) }
    }

    /// A check or the job failed.
    pub fn failed(message: impl Display) -> Self {
        Failure::new(1, message)
    }

    /// The request makes no sense, or cannot be met.
    pub fn usage(message: impl Display) -> Self {
        Failure::new(2, message)
    }

    /// A failure that has been explained already, or needs no words.
    pub fn silent(status: u8) -> Self {
        Failure { status, message: None }
    }

    /// Says which rank is speaking.
    pub fn on_rank(self, rank: usize) -> Self {
        Failure { message: self.message.map(|text| format!("on rank {rank}: {text}")), ..self }
    }

    /// Prints the message, and returns the status.
    pub fn report(self) -> u8 {
        if let Some(message) = self.message {
            let lines: String = message.lines().map(|line| format!("halay: {line}\n")).collect();
            // One write, since ranks may share the stream. If that fails, there is nobody to tell.
            let _ = io::stderr().write_all(lines.as_bytes());
        }
        self.status
    }
}

impl From<halay_launch::Error> for Failure {
    fn from(error: halay_launch::Error) -> Self {
        Failure::new(error.exit_code(), error)
    }
}

impl From<halay::Error> for Failure {
    fn from(error: halay::Error) -> Self {
        match error.kind() {
            halay::ErrorKind::Setting => Failure::usage(error),
            _ => Failure::failed(error),
        }
    }
}
