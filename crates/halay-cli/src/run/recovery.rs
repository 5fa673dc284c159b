//! The flags that let a job outlive a failure: by restarting, or by being elastic.

use std::env;
use std::ffi::OsString;
use std::time::Duration;

use halay_launch::{Elastic, Job};

use crate::arguments::rank_count;
use crate::failure::Failure;

/// A year. Anything longer is a mistake.
const MAX_SECONDS: f64 = 365.0 * 86_400.0;

#[derive(clap::Args)]
#[command(next_help_heading = "Failures")]
#[command(group(clap::ArgGroup::new("elastic").multiple(true)))]
pub struct Recovery {
    /// Start all ranks again after a failure, up to N times
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
    max_restarts: usize,

    /// Let up to N ranks fail while the rest run on, as with an asynchronous parameter server
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
    #[arg(conflicts_with = "elastic")]
    max_losses: usize,

    /// Be elastic, and train on while there are at least N ranks [default: -np, or 1]
    #[arg(long, alias = "min-num-proc", value_name = "N", value_parser = rank_count(), group = "elastic")]
    min_np: Option<usize>,

    /// Be elastic, and use at most N ranks [default: all slots]
    #[arg(long, alias = "max-num-proc", value_name = "N", value_parser = rank_count(), group = "elastic")]
    max_np: Option<usize>,

    /// Be elastic, on the hosts that this command prints; it is run every second
    #[arg(long, value_name = "COMMAND", group = "elastic")]
    host_discovery_script: Option<OsString>,

    /// The slots of a host that is listed with none [default: 1]
    #[arg(long, value_name = "N", value_parser = rank_count(), requires = "elastic")]
    slots_per_host: Option<usize>,

    /// How long to wait for enough ranks; 0 is for ever [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, requires = "elastic")]
    elastic_timeout: Option<Duration>,

    /// Fail rather than re-form the group more than N times
    #[arg(long, value_name = "N", requires = "elastic")]
    reset_limit: Option<u64>,

    /// Seconds for which a host gets no new worker after a failure, doubling [default: 10 300]
    #[arg(long, num_args = 2, value_names = ["LEAST", "MOST"], value_parser = seconds, requires = "elastic", action = clap::ArgAction::Set)]
    blacklist_cooldown_range: Vec<Duration>,
}

impl Recovery {
    pub fn apply(&self, job: Job) -> Result<Job, Failure> {
        let job = job.max_restarts(self.max_restarts).max_losses(self.max_losses);
        if self.min_np.is_none() && self.max_np.is_none() && self.host_discovery_script.is_none() {
            return Ok(job);
        }
        let mut elastic = Elastic::default();
        (elastic.min_ranks, elastic.max_ranks) = (self.min_np, self.max_np);
        elastic.discovery_script.clone_from(&self.host_discovery_script);
        elastic.slots_per_host = self.slots_per_host.unwrap_or(elastic.slots_per_host);
        elastic.reset_limit = self.reset_limit;
        if let Some(timeout) =
            self.elastic_timeout.map_or_else(horovods_timeout, |given| Ok(Some(given)))?
        {
            elastic.timeout = (!timeout.is_zero()).then_some(timeout);
        }
        if let [least, most] = self.blacklist_cooldown_range[..] {
            elastic.cooldown = least..=most;
        }
        Ok(job.elastic(elastic))
    }
}

fn horovods_timeout() -> Result<Option<Duration>, Failure> {
    const NAME: &str = "HOROVOD_ELASTIC_TIMEOUT";
    let given = env::var(NAME).ok().filter(|text| !text.is_empty());
    let read = |text: String| seconds(&text).map_err(|why| format!("{NAME}={text:?}: {why}"));
    given.map(read).transpose().map_err(Failure::usage)
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim().parse().ok().filter(|number| (0.0..=MAX_SECONDS).contains(number));
    number.map(Duration::from_secs_f64).ok_or("expected seconds, from 0 to a year")
}
