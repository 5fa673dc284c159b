//! One rank's part in a benchmark: its world, and the output that rank 0 prints for all.

use std::io::{self, Write};

use halay::{Builder, Op, World};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::options::Options;
use super::row::{Row, rate};
use super::timing::{self, Measurement, Workload};
use crate::failure::Failure;

/// What a shell reports for a program that SIGPIPE ended.
const READER_GONE: u8 = 141;

pub struct Session<'a> {
    pub world: World,
    options: &'a Options,
    /// Hidden unless stderr is a terminal. It is drawn between repeats, by this thread.
    pub progress: ProgressBar,
}

impl<'a> Session<'a> {
    pub fn join(options: &'a Options) -> Result<Self, Failure> {
        Session::join_with(options, &[])
    }

    /// `settings` override those of the environment.
    pub fn join_with(options: &'a Options, settings: &[(&str, &str)]) -> Result<Self, Failure> {
        let set = |builder: Builder, &(name, value)| builder.set(name, value);
        let mut builder = settings.iter().fold(Builder::new(), set);
        for (name, value) in [
            ("HALAY_ALGO", &options.algo),
            ("HALAY_TRANSPORT", &options.transport),
            ("HALAY_STALL_TIMEOUT", &options.timeout),
        ] {
            builder = value.iter().fold(builder, |builder, value| builder.set(name, value));
        }
        let world = builder.init()?;
        let progress = if world.rank() == 0 { progress_bar() } else { ProgressBar::hidden() };
        Ok(Session { world, options, progress })
    }

    /// Makes any rank's failure that of all. Only the lowest failed rank explains it, and it does
    /// so before any rank exits, since some launchers then kill the rest at once.
    pub fn together<T>(&self, result: Result<T, Failure>) -> Result<T, Failure> {
        let rank = self.world.rank();
        let mine = result.as_ref().err().map(|error| (rank as u64) << 8 | u64::from(error.status));
        let mut first = mine.unwrap_or(u64::MAX);
        self.world.allreduce(&mut first, Op::Min)?;
        if first == u64::MAX {
            return result;
        }
        self.progress.finish_and_clear();
        if let Err(failure) = result
            && mine == Some(first)
        {
            if rank == 0 {
                failure.report()
            } else {
                failure.on_rank(rank).report()
            };
        }
        self.world.barrier()?;
        Err(Failure::silent(first as u8))
    }

    /// Does `action` on rank 0 alone, and shares its failure.
    pub fn on_rank_0<T>(
        &self,
        action: impl FnOnce() -> Result<T, Failure>,
    ) -> Result<Option<T>, Failure> {
        self.together((self.world.rank() == 0).then(action).transpose())
    }

    /// Prints the lines above the table, which will take this many `measurements`.
    pub fn begin(&self, title: &str, header: &str, measurements: usize) -> Result<(), Failure> {
        let timing = &self.options.timing;
        self.progress.reset();
        self.progress.set_length(measurements as u64 * u64::from(timing.repeats));
        let ranks = match self.world.size() {
            1 => "1 rank, so nothing travels (try -np 2)".to_owned(),
            size => format!("{size} ranks"),
        };
        let length = match timing.iters {
            Some(calls) => format!("{calls} calls"),
            None => format!("{} ms", timing.repeat_ms),
        };
        let fresh = if timing.fresh { ", on fresh data" } else { "" };
        self.comment(&format!(
            "# Halay {}: {title}, {ranks}\n\
             # Median and worst of {} repeats of {length}{fresh}\n#\n{header}",
            env!("CARGO_PKG_VERSION"),
            timing.repeats,
        ))
    }

    pub fn measure(
        &self,
        label: String,
        workload: &mut dyn Workload,
    ) -> halay::Result<Measurement> {
        self.progress.set_message(label);
        timing::measure(&self.world, &self.options.timing, workload, || self.progress.inc(1))
    }

    /// Prints a result, as `line` or as JSON.
    pub fn print_row(&self, line: &str, json: &impl Serialize) -> Result<(), Failure> {
        let json = serde_json::to_string(json).map_err(Failure::failed)?;
        self.print(&format!("{}\n", if self.options.json { &json } else { line }))
    }

    /// Prints the lines below the table, and gives the verdict.
    pub fn end(&self, rows: &[Row]) -> Result<(), Failure> {
        self.progress.finish_and_clear();
        let placement = rows.first().map_or("", |row| row.placement).replace('-', " ");
        let wrong = rows.iter().map(|row| row.wrong).sum();
        let peak = rows.iter().map(|row| row.speed.busbw_gbytes_s).fold(0.0, f64::max);
        self.comment(&format!(
            "#\n# Wrong elements     : {wrong} {}\n# Peak bus bandwidth : {} GB/s, {placement}",
            if wrong == 0 { "OK" } else { "FAILED" },
            rate(peak),
        ))?;
        self.together(verdict(wrong, peak, self.options.min_busbw))
    }

    pub fn check_right(&self, wrong: u64) -> Result<(), Failure> {
        self.together(verdict(wrong, 0.0, None))
    }

    pub fn comment(&self, text: &str) -> Result<(), Failure> {
        // Printing is a collective call, so it is made even if only some ranks were given --json.
        self.print(&if self.options.json { String::new() } else { format!("{text}\n") })
    }

    pub fn print(&self, text: &str) -> Result<(), Failure> {
        self.on_rank_0(|| match self.progress.suspend(|| write!(io::stdout(), "{text}")) {
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => {
                Err(Failure::silent(READER_GONE))
            }
            other => other.map_err(|cause| Failure::failed(format!("cannot print: {cause}"))),
        })?;
        Ok(())
    }
}

fn progress_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}% {msg:32}");
    let style = style.expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

fn verdict(wrong: u64, peak: f64, floor: Option<f64>) -> Result<(), Failure> {
    if wrong > 0 {
        return Err(Failure::failed(format!(
            "{wrong} elements were wrong; try another --algo or --transport to see whether the \
             fault follows it"
        )));
    }
    match floor.filter(|&floor| peak < floor) {
        Some(floor) => Err(Failure::failed(format!(
            "the peak bus bandwidth, {} GB/s, is below --min-busbw {floor}",
            rate(peak)
        ))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_element_fails_the_fastest_run() {
        assert_eq!(verdict(1, 100.0, None).unwrap_err().status, 1);
        assert!(verdict(0, 2.0, Some(2.0)).is_ok());
    }
}
