//! Prints the findings, and gives the verdict.

use std::fmt::Write as _;
use std::io::{self, Write};

use halay_bootstrap::checkup::{Finding, Level};

use crate::failure::Failure;

pub struct Report {
    pub json: bool,
    pub problems: usize,
    pub warnings: usize,
}

impl Report {
    /// The worst come last, where the eye is.
    pub fn print(&mut self, findings: &[Finding]) -> Result<(), Failure> {
        let mut findings: Vec<_> = findings.iter().collect();
        findings.sort_by_key(|finding| finding.level);
        let mut text = String::new();
        for finding in findings {
            self.problems += usize::from(finding.level == Level::Problem);
            self.warnings += usize::from(finding.level == Level::Warning);
            let _ = match self.json {
                true => {
                    writeln!(text, "{}", serde_json::to_string(finding).map_err(Failure::failed)?)
                }
                false => writeln!(text, "{}", in_words(finding)),
            };
        }
        write(&text)
    }

    pub fn conclude(&self) -> Result<(), Failure> {
        let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        if !self.json {
            write(&format!(
                "{}, {}\n",
                counted(self.problems, "problem"),
                counted(self.warnings, "warning")
            ))?;
        }
        if self.problems == 0 { Ok(()) } else { Err(Failure::silent(1)) }
    }
}

fn in_words(Finding { level, check, host, what, fix }: &Finding) -> String {
    let level = match level {
        Level::Ok => "ok",
        Level::Warning => "warning",
        Level::Problem => "PROBLEM",
    };
    let host = if host.is_empty() { "the job" } else { host };
    let fix = fix.as_ref().map(|fix| format!("\n{:9}fix: {fix}", "")).unwrap_or_default();
    format!("{level:8} {host}: {check}: {what}{fix}")
}

fn write(text: &str) -> Result<(), Failure> {
    io::stdout()
        .write_all(text.as_bytes())
        .map_err(|cause| Failure::failed(format!("cannot print: {cause}")))
}
