//! Runs a job, and runs it again if it fails.

use std::io::{self, Write};
use std::time::Duration;

use tokio::time::sleep;

use crate::signals::StopSignals;
use crate::supervisor::Attempt;
use crate::{Error, Job, Outcome, elastic, fixed, torchrun};

/// Lets a GPU's memory be freed, and keeps a job that fails at once from spinning.
const PAUSE: Duration = Duration::from_secs(1);

pub async fn run(mut job: Job) -> Result<Outcome, Error> {
    let mut signals = StopSignals::catch().map_err(Error::system("catch signals"))?;
    let run_id = torchrun::run_id().map_err(Error::system("draw the job's name"))?;
    job.told = Default::default();
    let (limit, mut restarts) = (job.max_restarts, 0);
    loop {
        let counted = (limit > 0).then_some(restarts.to_string());
        let this =
            counted.into_iter().fold(job.clone(), |job, count| job.env("HALAY_RESTARTS", count));
        let this = torchrun::of_attempt(this, &run_id, restarts);
        let attempt = match &job.elastic {
            Some(rules) => elastic::supervise(&this, rules, &mut signals).await,
            None => fixed::supervise(&this, &mut signals).await,
        };
        // A host that served once may be only rebooting.
        let Attempt { result, is_final } = attempt.unwrap_or_else(|error| Attempt {
            is_final: restarts == 0 || !matches!(error, Error::Hosts(_)),
            result: Err(error),
        });
        let cause = match &result {
            _ if is_final || restarts == limit => return result,
            Ok(outcome @ (Outcome::Failed { .. } | Outcome::Broken { .. })) => outcome.to_string(),
            Err(error @ Error::Hosts(_)) => error.to_string(),
            _ => return result,
        };
        (restarts, job.style.appends) = (restarts + 1, true);
        let lines: String = cause.lines().map(|line| format!("halay: {line}\n")).collect();
        let _ = writeln!(io::stderr(), "{lines}halay: restart {restarts} of {limit}");
        tokio::select! {
            () = sleep(PAUSE) => {}
            signal = signals.next() => return Ok(Outcome::Interrupted { signal }),
        }
    }
}
