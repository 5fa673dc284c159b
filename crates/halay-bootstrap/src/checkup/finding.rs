//! What a check found.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// The check passed.
    Ok,
    /// A job runs, but slower, or a library beside Halay will suffer.
    Warning,
    /// A job fails, or a host has a dead or slow card.
    Problem,
}

/// The result of one check on one host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// How much it matters.
    pub level: Level,
    /// The name of the check.
    pub check: String,
    /// Where it was found. Empty for the job as a whole.
    pub host: String,
    /// What was found.
    pub what: String,
    /// What to do about it, unless the check passed.
    pub fix: Option<String>,
}

impl Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["ok", "warning", "PROBLEM"][*self as usize])
    }
}

impl Finding {
    /// A check that passed.
    pub fn ok(check: &str, what: impl Display) -> Self {
        let (check, what) = (check.into(), what.to_string());
        Finding { level: Level::Ok, check, host: String::new(), what, fix: None }
    }

    /// See [`Level::Warning`].
    pub fn warning(check: &str, what: impl Display, fix: impl Display) -> Self {
        Finding { level: Level::Warning, fix: Some(fix.to_string()), ..Finding::ok(check, what) }
    }

    /// See [`Level::Problem`].
    pub fn problem(check: &str, what: impl Display, fix: impl Display) -> Self {
        Finding { level: Level::Problem, ..Finding::warning(check, what, fix) }
    }

    /// A problem from one of Halay's errors, which end with a semicolon and the fix. `otherwise`
    /// is for one that does not.
    pub fn of_error(check: &str, error: impl Display, otherwise: &str) -> Self {
        let text = error.to_string();
        let (what, fix) = text.rsplit_once("; ").unwrap_or((&text, otherwise));
        Finding::problem(check, what, fix)
    }

    /// Says where it was found.
    pub fn on(self, host: &str) -> Self {
        Finding { host: host.into(), ..self }
    }
}
