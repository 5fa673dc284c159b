//! Where the library's messages go.

use std::fmt::Display;
use std::io::{self, Write};

use tracing::subscriber::NoSubscriber;

use crate::settings::LogLevel;

/// Sends messages to the program's `tracing` subscriber, or to stderr if it has none, so that a
/// warning is never lost.
#[derive(Clone, Copy, Debug)]
pub struct Log(pub LogLevel);

impl Log {
    /// Something that a user should act on.
    pub fn warn(self, message: impl Display) {
        tracing::warn!(target: "halay", "{message}");
        self.print(LogLevel::Warn, format_args!("warning: {message}"));
    }

    /// Something that a user may want to know.
    pub fn info(self, message: impl Display) {
        tracing::info!(target: "halay", "{message}");
        self.print(LogLevel::Info, message);
    }

    fn print(self, level: LogLevel, message: impl Display) {
        if level <= self.0 && tracing::dispatcher::get_default(|to| to.is::<NoSubscriber>()) {
            // One write, so that ranks sharing a terminal do not mix their lines.
            let _ = io::stderr().write_all(format!("halay: {message}\n").as_bytes());
        }
    }
}
