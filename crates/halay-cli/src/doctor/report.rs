//! Prints the findings, and gives the verdict.

use std::fmt::Write as _;
use std::io::{self, Write};

use halay_bootstrap::checkup::{Finding, Level};

use crate::failure::Failure;

pub struct Report {
    pub json: bool,
    /// Whether no other process has more to say.
    pub concludes: bool,
}

impl Report {
    /// The worst come last, where the eye is.
    pub fn print(&self, findings: &[Finding]) -> Result<(), Failure> {
        let mut findings: Vec<_> = findings.iter().collect();
        findings.sort_by_key(|finding| finding.level);
        let mut text = String::new();
        for finding in findings {
            let _ = match self.json {
                true => {
                    writeln!(text, "{}", serde_json::to_string(finding).map_err(Failure::failed)?)
                }
                false => writeln!(text, "{}", in_words(finding)),
            };
        }
        write(&text)
    }

    pub fn conclude(&self, findings: &[Finding]) -> Result<(), Failure> {
        if findings.iter().any(|finding| finding.level == Level::Problem) {
            return Err(Failure::silent(1));
        }
        write(if self.concludes && !self.json { "No problem was found.\n" } else { "" })
    }
}

fn in_words(Finding { level, check, host, what, fix }: &Finding) -> String {
    let host = if host.is_empty() { "the job" } else { host };
    let fix = fix.as_ref().map(|fix| format!("\n{:9}fix: {fix}", "")).unwrap_or_default();
    format!("{level:8} {host}: {check}: {what}{fix}")
}

fn write(text: &str) -> Result<(), Failure> {
    io::stdout()
        .write_all(text.as_bytes())
        .map_err(|cause| Failure::failed(format!("cannot print: {cause}")))
}
