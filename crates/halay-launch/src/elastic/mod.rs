//! Elastic jobs, which lose and gain processes as they run.
//!
//! A *worker* is a process, and keeps its number for life. A *group* is the workers that train
//! together for a while, and gives each a rank. The [`membership`] decides who is in each group,
//! the [`pool`] where workers should run, and the [`driver`] does what they say.

mod discovery;
mod driver;
mod membership;
mod pool;

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::time::Duration;

use halay_core::settings::MAX_RANKS;

use crate::{Error, Host, Job, system};
pub use discovery::parse as parse_discovered;
pub use driver::supervise;

/// The limits of an elastic job. Its program must use `halay::elastic`.
///
/// ```no_run
/// let mut elastic = halay_launch::Elastic::default();
/// elastic.min_ranks = Some(2);
/// elastic.discovery_script = Some("./list-hosts".into());
/// # let shell = halay_launch::RemoteShell::new("halay");
/// halay_launch::Job::new("./train").hosts(vec![], shell).elastic(elastic).run()?;
/// # Ok::<(), halay_launch::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Elastic {
    /// The fewest ranks that may train. The default is the job's number of ranks, or else 1.
    pub min_ranks: Option<usize>,
    /// The most ranks. The default is all slots.
    pub max_ranks: Option<usize>,
    /// A shell command that prints the hosts, in place of the job's own. It is run every second.
    pub discovery_script: Option<OsString>,
    /// The slots of a host that the script prints with none. The default is 1.
    pub slots_per_host: usize,
    /// How long the job waits for enough ranks. The default is 600 s, and `None` is for ever.
    pub timeout: Option<Duration>,
    /// How often the group may re-form. The default is no limit.
    pub reset_limit: Option<u64>,
    /// How long a host gets no new worker after a failure: the least at first, and twice as long
    /// after each further one. The default is 10 s to 300 s.
    pub cooldown: RangeInclusive<Duration>,
}

/// The numbers of workers that a job needs at the start, needs later, and can use.
#[derive(Clone, Copy)]
struct Sizes {
    first: usize,
    min: usize,
    max: usize,
}

impl Default for Elastic {
    fn default() -> Self {
        Elastic {
            min_ranks: None,
            max_ranks: None,
            discovery_script: None,
            slots_per_host: 1,
            timeout: Some(Duration::from_secs(600)),
            reset_limit: None,
            cooldown: Duration::from_secs(10)..=Duration::from_secs(300),
        }
    }
}

impl Elastic {
    pub(crate) fn describe(&self, job: &Job) -> Result<String, Error> {
        let Sizes { first, min, max } = self.sizes(job)?;
        let most = if max < MAX_RANKS { max.to_string() } else { "any number of".into() };
        let hosts = match &self.discovery_script {
            Some(script) => format!("the hosts that {script:?} prints"),
            None => {
                let entry = |host: &Host| format!("{}:{}", host.name, host.slots);
                Vec::from_iter(self.listed_hosts(job)?.iter().map(entry)).join(",")
            }
        };
        Ok(format!("elastic: {min} to {most} ranks, once there are {first} slots, on {hosts}\n"))
    }

    fn sizes(&self, job: &Job) -> Result<Sizes, Error> {
        let min = self.min_ranks.or(job.ranks).unwrap_or(1);
        let (first, max) = (job.ranks.unwrap_or(min), self.max_ranks.unwrap_or(MAX_RANKS));
        if let Some(&count) = [min, first, max].iter().find(|&n| !(1..=MAX_RANKS).contains(n)) {
            return Err(Error::RankCount(count));
        }
        let refuse = |why: String| Err(Error::Elastic(why));
        match () {
            () if min > first => refuse(format!("--min-np {min} is more than -np {first}")),
            () if first > max => refuse(format!(
                "--max-np {max} is less than the {first} ranks that -np or --min-np asks for"
            )),
            () if self.cooldown.is_empty() => {
                refuse("--blacklist-cooldown-range takes the shorter time first".into())
            }
            () if self.discovery_script.is_some() && !job.hosts.is_empty() => {
                refuse("give either --host-discovery-script or a list of hosts, not both".into())
            }
            () => Ok(Sizes { first, min, max }),
        }
    }

    /// The hosts of a job that has no script.
    fn listed_hosts(&self, job: &Job) -> Result<Vec<Host>, Error> {
        let first = self.sizes(job)?.first;
        if job.hosts.is_empty() {
            let slots = self.max_ranks.or(job.ranks).unwrap_or(system::cores().max(first));
            return Host::parse_list(&format!("localhost:{slots}"));
        }
        let mut hosts = job.hosts.clone();
        let bare = hosts.iter_mut().filter(|host| !host.has_limit);
        bare.for_each(|host| host.slots = host.slots.saturating_mul(self.slots_per_host));
        match hosts.iter().map(Host::slots).fold(0, usize::saturating_add) {
            slots if slots < first => Err(Error::Slots { ranks: first, slots }),
            _ => Ok(hosts),
        }
    }
}
