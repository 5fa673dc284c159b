//! Who this process is in its job, and how it finds the others.

use std::net::IpAddr;

use halay_core::settings::{Address, MAX_RANKS, Settings};
use halay_core::{Error, ErrorKind, Result};
use tokio::sync::watch;

use crate::Environment;
use crate::launchers::{
    self, Agent, BY_HAND, Kind, Launch, LauncherChannel, Means, Share, TicketChannel,
};
use crate::secret::{self, Hosts};

/// A process's place in a job of two ranks or more.
pub struct Identity {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) meeting: Meeting,
    /// Whether the job is known to need no network, so that no filter matters.
    pub(crate) on_one_host: bool,
    pub(crate) environment: Environment,
}

pub(crate) enum Meeting {
    /// Every rank knows where rank 0 listens.
    At { coordinator: Address, secret: Vec<u8> },
    /// Rank 0 listens where it can, and tells the others in a ticket. The job's secret is the ticket
    /// along with `key`, which may be empty if no stranger can read the ticket.
    Through { channel: TicketChannel, key: Vec<u8>, off: Cancellation },
}

/// Whether a meeting has been called off.
#[derive(Clone, Default)]
pub(crate) struct Cancellation(watch::Sender<bool>);

impl Cancellation {
    /// The outcome of `meeting`, unless it is called off first.
    pub async fn unless<T>(&self, meeting: impl Future<Output = Result<T>>) -> Result<T> {
        let mut is_called_off = self.0.subscribe();
        tokio::select! {
            biased;
            outcome = meeting => outcome,
            _ = is_called_off.wait_for(|&is_so| is_so) => {
                Err(Error::new(ErrorKind::Start, "start-up was called off"))
            }
        }
    }
}

impl Identity {
    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// A function that makes start-up fail at once, if a ticket brings the ranks together.
    pub fn canceller(&self) -> Option<Box<dyn Fn() + Send>> {
        let Meeting::Through { off: Cancellation(is_called_off), .. } = &self.meeting else {
            return None;
        };
        let is_called_off = is_called_off.clone();
        Some(Box::new(move || _ = is_called_off.send_replace(true)))
    }

    /// Gives `None` for a process that runs alone. `settings` came from `environment`, and the rank
    /// and size in them beat every launcher's if they are `from_code`.
    pub fn detect(
        settings: &Settings,
        from_code: bool,
        environment: Environment,
    ) -> Result<Option<Self>> {
        let is_overruled = !from_code && launchers::has_inner_launcher(&environment);
        let given = if is_overruled { (None, None) } else { (settings.rank, settings.size) };
        let launch = match given {
            (Some(rank), Some(size)) if rank >= size => {
                return Err(unusable(format!(
                    "HALAY_RANK={rank} is not below HALAY_SIZE={size}; ranks count from 0"
                )));
            }
            (_, Some(1)) => return Ok(None),
            (Some(rank), Some(size)) => {
                let agent = Agent::of(&environment, rank);
                let on_one_host =
                    agent.is_some() && environment.number("HALAY_LOCAL_SIZE") == Some(size);
                let means =
                    agent.map(|agent| Means::LauncherChannel(LauncherChannel::Agent(agent)));
                Launch { launcher: "halay run", rank, size, on_one_host, means }
            }
            (None, Some(_)) => return Err(missing("HALAY_RANK")),
            (Some(_), None) => return Err(missing("HALAY_SIZE")),
            (None, None) if Agent::of_worker(&environment).is_some() => {
                return Err(unusable(
                    "this job is elastic, and its program is not: join it with \
                     halay::elastic::Member, or leave out --min-np, --max-np and \
                     --host-discovery-script"
                        .into(),
                ));
            }
            // Several copies that each took themselves for rank 0 of 1 would train apart unnoticed.
            (None, None) => match launchers::detect(&environment).map_err(unusable)? {
                Some(launch) => launch,
                None if settings.coordinator.is_some() && !is_overruled => {
                    return Err(missing("HALAY_RANK"));
                }
                None => return Ok(None),
            },
        };
        let (rank, size, told_one_host) = (launch.rank, launch.size, launch.on_one_host);
        let meeting = meeting(launch, settings, &environment)?;
        let on_one_host = match &meeting {
            Meeting::At { coordinator, .. } => stays_on_host(coordinator),
            _ => told_one_host,
        };
        Ok(Some(Identity { rank, size, meeting, on_one_host, environment }))
    }

    /// The place that a program gives itself, whatever launched it. `None` if it is alone.
    pub fn given(
        (rank, size): (usize, usize),
        on_one_host: bool,
        (share, is_store): (Share, bool),
        settings: &Settings,
        environment: Environment,
    ) -> Result<Option<Self>> {
        if rank >= size || size > MAX_RANKS {
            return Err(unusable(format!(
                "the rendezvous makes this rank {rank} of {size}; ranks count from 0, and there may \
                 be {MAX_RANKS}"
            )));
        }
        if size == 1 {
            return Ok(None);
        }
        let kind = if is_store { Kind::Store } else { Kind::Private };
        let channel = TicketChannel { owner: "the program's rendezvous", kind, share };
        let meeting = through(channel, on_one_host, settings, &environment)?;
        Ok(Some(Identity { rank, size, meeting, on_one_host, environment }))
    }
}

fn meeting(launch: Launch, settings: &Settings, environment: &Environment) -> Result<Meeting> {
    let (coordinator, job) = match (settings.coordinator.clone(), launch.means) {
        (None, None) => return Err(missing("HALAY_COORDINATOR")),
        (None, Some(Means::LauncherChannel(launcher_channel))) => {
            let channel = launcher_channel.into_channel(launch.launcher);
            return through(channel, launch.on_one_host, settings, environment);
        }
        (None, Some(Means::Derived { host, port, job })) => {
            let user = rustix::process::getuid().as_raw();
            let coordinator = match &settings.ports {
                _ if launch.on_one_host => Address::Local(format!("halay-{user}-{job}")),
                Some(ports) => Address::Network(host, *ports.start()),
                None => Address::Network(host, port),
            };
            (coordinator, job)
        }
        (Some(_), None) if settings.secret.is_none() && settings.secret_file.is_none() => {
            return Err(missing("HALAY_SECRET"));
        }
        (Some(coordinator), _) => (coordinator, String::new()),
    };
    let hosts = if stays_on_host(&coordinator) { Hosts::One } else { Hosts::Several };
    let secret = secret::required(settings, environment, hosts).map_err(unusable)?;
    // The job's name keeps a user's two jobs apart, should they meet on a port.
    Ok(Meeting::At { coordinator, secret: [secret, job.into_bytes()].concat() })
}

fn through(
    channel: TicketChannel,
    on_one_host: bool,
    settings: &Settings,
    environment: &Environment,
) -> Result<Meeting> {
    let hosts = if on_one_host { Hosts::One } else { Hosts::Unknown };
    let key = match channel.kind {
        Kind::Store => secret::required(settings, environment, hosts),
        _ => secret::given(settings).map(Option::unwrap_or_default),
    };
    Ok(Meeting::Through { channel, key: key.map_err(unusable)?, off: Cancellation::default() })
}

/// Many hosts resolve their own name to a loopback address, so only loopback in so many words
/// counts.
pub(crate) fn stays_on_host(coordinator: &Address) -> bool {
    match coordinator {
        Address::Local(_) => true,
        Address::Network(host, _) => {
            host.eq_ignore_ascii_case("localhost")
                || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        }
    }
}

fn missing(name: &str) -> Error {
    unusable(format!("{name} is not set; {BY_HAND}"))
}

fn unusable(message: String) -> Error {
    Error::new(ErrorKind::Setting, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANK_1_OF_2: &str = "HALAY_RANK=1 HALAY_SIZE=2 HALAY_COORDINATOR=a:1";

    fn detect(line: &str) -> Result<Option<Identity>> {
        let environment = Environment::of(line);
        Identity::detect(&Settings::parse(environment.0.clone())?, false, environment)
    }

    #[test]
    fn no_launcher_means_alone() {
        for line in
            ["", "HALAY_SIZE=1 WORLD_SIZE=4", "PMI_SIZE=1", "SLURM_NTASKS=4", "HALAY_SECRET=s"]
        {
            assert!(detect(line).unwrap().is_none(), "{line}");
        }
    }

    #[test]
    fn incomplete_settings_are_an_error() {
        for (line, expected) in [
            ("HALAY_SIZE=2", "HALAY_RANK is not set"),
            ("HALAY_COORDINATOR=a:1", "HALAY_RANK is not set"),
            ("HALAY_WORKER=3 HALAY_COURIER=name:pass", "this job is elastic"),
            ("HALAY_RANK=0", "HALAY_SIZE is not set"),
            ("HALAY_RANK=2 HALAY_SIZE=2", "not below"),
            ("HALAY_RANK=1 HALAY_SIZE=2", "HALAY_COORDINATOR is not set"),
            (RANK_1_OF_2, "HALAY_SECRET is not set"),
            (&format!("{RANK_1_OF_2} HALAY_SECRET=sesame"), "too short"),
            ("OMPI_COMM_WORLD_SIZE=2", "mpirun seems to have started"),
            ("HOROVOD_RANK=0 HOROVOD_SIZE=2", "HALAY_COORDINATOR is not set"),
            ("RANK=0 WORLD_SIZE=2", "HALAY_COORDINATOR is not set"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1", "HOME is not set"),
            (&format!("{RANK_1_OF_2} HALAY_SECRET_FILE=/dev/null"), "empty"),
            (&format!("{RANK_1_OF_2} HALAY_SECRET_FILE=/dev/zero"), "over the limit"),
            (&format!("{RANK_1_OF_2} HALAY_SECRET_FILE=/no/such"), "\"/no/such\": No such file"),
        ] {
            let error = detect(line).err().unwrap().to_string();
            assert!(error.contains(expected), "{line}: {error}");
        }
    }

    fn under_halay_run(size: usize, local_size: usize) -> String {
        format!(
            "HALAY_RANK=0 HALAY_SIZE={size} HALAY_LOCAL_SIZE={local_size} HALAY_COURIER=name:pass \
             RANK=0 WORLD_SIZE={size} LOCAL_WORLD_SIZE={local_size} MASTER_ADDR=localhost \
             MASTER_PORT=1 ROLE_RANK=0 ROLE_WORLD_SIZE={size} TORCHELASTIC_RUN_ID=halay-run-7 \
             HALAY_SECRET=s"
        )
    }

    #[test]
    fn halay_run_tells_whether_a_job_is_on_one_host() {
        for (local_size, on_one_host) in [(4, true), (2, false)] {
            let identity = detect(&under_halay_run(4, local_size)).unwrap().unwrap();
            assert_eq!(identity.on_one_host, on_one_host);
            let Meeting::Through { channel, .. } = identity.meeting else { panic!("no ticket") };
            assert!(channel.kind == Kind::Agent);
        }
    }

    #[test]
    fn only_a_launcher_inside_halay_run_wins() {
        let outer_step = "SLURM_STEP_ID=0 SLURM_PROCID=8 SLURM_STEP_NUM_TASKS=9";
        for (size, inside, expected) in [
            (1, "", None),
            (1, outer_step, None),
            (4, outer_step, Some((0, 4))),
            (4, "WORLD_SIZE=1", Some((0, 4))),
            (4, "PMIX_RANK=0 OMPI_MCA_ess=singleton", Some((0, 4))),
            (4, "HALAY_SIZE=1", None),
            (4, "HALAY_RANK=5 HALAY_SIZE=6 HALAY_COORDINATOR=@job", Some((5, 6))),
            (4, "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", Some((1, 2))),
            (4, "TORCHELASTIC_RUN_ID=x RANK=1 WORLD_SIZE=2", Some((1, 2))),
            (4, "RANK=3", Some((3, 4))),
            (4, &format!("{outer_step} HOROVOD_SIZE=4 RANK=7 WORLD_SIZE=8"), Some((7, 8))),
            (1, "WORLD_SIZE=2", Some((0, 2))),
            (1, "TORCHELASTIC_RUN_ID=x", None),
        ] {
            let found = detect(&format!("{} {inside}", under_halay_run(size, size))).unwrap();
            assert_eq!(found.map(|own| (own.rank, own.size)), expected, "{size}: {inside}");
        }
        for inside in ["PMIX_RANK=0", "TORCHELASTIC_RUN_ID=x WORLD_SIZE=1"] {
            assert!(detect(&format!("{} {inside}", under_halay_run(4, 4))).is_err(), "{inside}");
        }
    }

    #[test]
    fn a_rank_from_code_beats_every_launcher() {
        let line = format!("{} TORCHELASTIC_RUN_ID=x HALAY_SIZE=1", under_halay_run(4, 4));
        let environment = Environment::of(&line);
        let settings = Settings::parse(environment.0.clone()).unwrap();
        assert!(Identity::detect(&settings, true, environment).unwrap().is_none());
    }

    #[test]
    fn loopback_is_kept_only_when_it_was_asked_for() {
        for (coordinator, expected) in
            [("localhost:1", true), ("[::1]:1", true), ("@job", true), ("node1:1", false)]
        {
            assert_eq!(stays_on_host(&coordinator.parse().unwrap()), expected, "{coordinator}");
        }
    }
}
