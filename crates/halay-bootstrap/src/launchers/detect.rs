//! Recognising a launcher by its variables.
//!
//! An inner launcher's ranks inherit an outer one's variables, and nothing says which is which. So
//! they are tried from the one that is usually innermost. A process that any of them makes one of
//! several is never taken to be alone: such copies would train apart unnoticed.

use halay_core::settings::{Address, MAX_RANKS};

use super::{LauncherChannel, mpi, pmix, slurm, tf_config};
use crate::Environment;

/// Where a launcher with no channel gets its port: below the kernel's own range.
const DERIVED_PORTS: std::ops::Range<usize> = 15_000..30_000;
/// Keeps the derived port away from `MASTER_PORT`, which is for the program's own process group,
/// and from its neighbours, which people give to their other jobs.
const MASTER_PORT_OFFSET: usize = 7_001;
/// How `halay run` begins the `TORCHELASTIC_RUN_ID` that it sets.
const OWN_RUN_ID: &str = "halay-run-";
/// PMIx, PMI, HPE's PALS and Cray's ALPS may give a rank and no size.
const LONE_RANKS: [&str; 4] = ["PMIX_RANK", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE"];
pub const BY_HAND: &str = "start the ranks with a launcher such as `halay run`, or give each one \
    HALAY_RANK, HALAY_SIZE, HALAY_COORDINATOR and HALAY_SECRET (HALAY_SIZE=1 runs alone)";

/// What a launcher told this process.
#[derive(Debug, PartialEq, Eq)]
pub struct Launch {
    pub launcher: &'static str,
    pub rank: usize,
    pub size: usize,
    pub on_one_host: bool,
    /// `None` if it offers nothing to meet by.
    pub means: Option<Means>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Means {
    LauncherChannel(LauncherChannel),
    /// Rank 0's host, and a port and a name that no other job there should have.
    Derived {
        host: String,
        port: u16,
        job: String,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Launcher {
    Torchrun,
    OpenMpi,
    Hydra,
    Mvapich,
    Horovodrun,
    Pmi,
    Jsrun,
    Flux,
    Srun,
    /// Anything but torchrun that sets `RANK` and `WORLD_SIZE`.
    PyTorch,
}

use Launcher::*;

impl Launcher {
    const INNERMOST_FIRST: [Launcher; 9] =
        [Torchrun, OpenMpi, Hydra, Mvapich, Horovodrun, Pmi, Jsrun, Flux, Srun];

    /// Its name, and its variables for the rank, the size and the size on this host.
    fn variables(self) -> (&'static str, [&'static str; 3]) {
        match self {
            Torchrun => ("torchrun", ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"]),
            OpenMpi => (
                "mpirun",
                ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
            ),
            Hydra => ("mpiexec", ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"]),
            Mvapich => (
                "mpirun_rsh",
                ["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"],
            ),
            Horovodrun => ("horovodrun", ["HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"]),
            Pmi => ("a PMI launcher", ["PMI_RANK", "PMI_SIZE", "PMI_LOCAL_SIZE"]),
            Jsrun => {
                ("jsrun", ["JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_SIZE"])
            }
            Flux => ("Flux", ["FLUX_TASK_RANK", "FLUX_JOB_SIZE", ""]),
            Srun => ("srun", ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""]),
            PyTorch => ("a PyTorch launcher", Torchrun.variables().1),
        }
    }

    fn rank(self, environment: &Environment) -> Option<usize> {
        environment.number(self.variables().1[0])
    }

    fn size(self, environment: &Environment) -> Option<usize> {
        environment.number(self.variables().1[1])
    }

    /// A scheduler starts other launchers, and its steps of one task often do nothing else.
    fn is_scheduler(self) -> bool {
        matches!(self, Pmi | Jsrun | Flux | Srun)
    }

    /// Under `halay run`, only if it is known to be inside that job.
    fn is_present(self, environment: &Environment) -> bool {
        let has = |name| environment.has(name);
        let (has_pmi, in_halay_run) = (has("PMI_SIZE") || has("PMI_PORT"), has("HALAY_COURIER"));
        let in_step = slurm::is_in_step(environment);
        // `halay run` passes on no variable of torchrun, Open MPI, PMI or PMIx from further out.
        match self {
            Torchrun => {
                environment.get("TORCHELASTIC_RUN_ID").is_some_and(|id| !id.starts_with(OWN_RUN_ID))
            }
            OpenMpi => has("OMPI_COMM_WORLD_SIZE"),
            Hydra => has_pmi && has("MPI_LOCALNRANKS"),
            Pmi => has_pmi && !(in_step && Pmi.size(environment) == Srun.size(environment)),
            Srun => {
                in_step && (!in_halay_run || has_pmi || has_lone_rank(environment, "PMIX_RANK"))
            }
            Mvapich | Horovodrun | Jsrun | Flux => !in_halay_run && has(self.variables().1[1]),
            // Scripts and images set WORLD_SIZE=1 as a default, so it shows no launcher.
            PyTorch => {
                has("WORLD_SIZE")
                    && self.size(environment) != Some(1)
                    && !Torchrun.is_present(environment)
                    && (!in_halay_run || has_another_torch_rank(environment))
            }
        }
    }

    fn launch(self, environment: &Environment) -> Result<Launch, String> {
        let (launcher, [rank_name, size_name, local_size]) = self.variables();
        match (self.rank(environment), self.size(environment)) {
            (Some(rank), Some(size @ 2..=MAX_RANKS)) if rank < size => {
                let on_one_host = environment.number(local_size) == Some(size)
                    || self == Srun && environment.number("SLURM_STEP_NUM_NODES") == Some(1);
                Ok(Launch { launcher, rank, size, on_one_host, means: self.means(environment) })
            }
            _ => Err(format!(
                "{launcher} seems to have started this process, but with {} and {}: {BY_HAND}",
                show(environment, rank_name),
                show(environment, size_name),
            )),
        }
    }

    fn means(self, environment: &Environment) -> Option<Means> {
        let pmi = || {
            let descriptor = environment.number("PMI_FD")?.try_into().ok()?;
            // An outer step's descriptor may be left over.
            (Pmi.size(environment) == self.size(environment))
                .then_some(LauncherChannel::Pmi { descriptor })
        };
        // A container may have the variables and neither library.
        let pmix = || {
            (environment.has("PMIX_RANK") && (pmix::is_loadable() || mpi::is_loadable()))
                .then_some(LauncherChannel::Pmix)
        };
        let channel = || pmi().or_else(pmix).map(Means::LauncherChannel);
        match self {
            Torchrun | PyTorch => torch_store(environment).or_else(|| master(environment)),
            OpenMpi => Some(Means::LauncherChannel(LauncherChannel::Pmix)),
            // Its store is Horovod's own.
            Horovodrun => None,
            Srun => channel().or_else(|| slurm::first_node(environment)),
            Hydra | Mvapich | Pmi | Jsrun | Flux => channel().or_else(|| master(environment)),
        }
    }
}

/// Whether `halay run` started another launcher, which started this process.
pub fn has_inner_launcher(environment: &Environment) -> bool {
    let is_alone = environment.number("HALAY_SIZE") == Some(1);
    environment.has("HALAY_COURIER")
        && (Launcher::INNERMOST_FIRST.iter().any(|launcher| launcher.is_present(environment))
            || PyTorch.is_present(environment)
            || has_lone_rank(environment, "PMIX_RANK")
            || is_alone && matches!(tf_config::detect(environment), Ok(Some(_))))
}

/// `halay run` makes `RANK` and `WORLD_SIZE` equal to its own variables. A script may have changed
/// its own instead, to start ranks by hand or to run a program alone, which the `ROLE_*` pair shows.
fn has_another_torch_rank(environment: &Environment) -> bool {
    let number = |name| environment.number(name);
    let Some((rank, size)) = number("HALAY_RANK").zip(number("HALAY_SIZE")) else { return false };
    let differs = |rank_name, size_name| {
        (number(rank_name).unwrap_or(rank), number(size_name).unwrap_or(size)) != (rank, size)
    };
    differs("RANK", "WORLD_SIZE") && !differs("ROLE_RANK", "ROLE_WORLD_SIZE")
}

/// Open MPI 4 sets `PMIX_RANK` in a program that initialises it with no launcher.
fn has_lone_rank(environment: &Environment, name: &str) -> bool {
    environment.has(name) && environment.get("OMPI_MCA_ess") != Some("singleton")
}

/// Gives `None` for a process that is alone. The error names variables that are incomplete or at
/// odds.
pub fn detect(environment: &Environment) -> Result<Option<Launch>, String> {
    let present = Launcher::INNERMOST_FIRST.into_iter().filter(|one| one.is_present(environment));
    let (of_one, of_several): (Vec<_>, Vec<_>) =
        present.clone().partition(|launcher| launcher.size(environment) == Some(1));
    // More ranks than a launcher has come from inside it. A PyTorchJob's pod, in which mpirun may
    // run, has them from outside, and has no LOCAL_RANK.
    let is_inside = |outer: &Launcher| {
        environment.has("RANK")
            && PyTorch.size(environment) > outer.size(environment)
            && (outer.is_scheduler() || environment.has("LOCAL_RANK"))
    };
    if PyTorch.is_present(environment) && of_several.first().is_none_or(is_inside) {
        return PyTorch.launch(environment).map(Some);
    }

    // It may have started the other launcher, or be one of that launcher's many jobs.
    let innermost = present.clone().next();
    if let Some(single) = innermost.filter(|one| of_one.contains(one) && !one.is_scheduler()) {
        let own = environment.has("HALAY_COURIER") && environment.number("HALAY_SIZE") > Some(1);
        let other = of_several.first().map(|other| (other.variables().0, other.variables().1[1]));
        if let Some((other, size_name)) = other.or(own.then_some(("halay run", "HALAY_SIZE"))) {
            let single = single.variables().0;
            return Err(format!(
                "{single} started this process as a job of one rank, but {other} set {}; give \
                 {single} all the ranks or leave it out, or set HALAY_SIZE=1 to run alone",
                show(environment, size_name),
            ));
        }
    }
    if let Some(launcher) = of_several.first() {
        return launcher.launch(environment).map(Some);
    }

    let described = tf_config::detect(environment)?;
    let is_unexplained = |name: &&str| {
        has_lone_rank(environment, name)
            && (of_one.is_empty() || environment.number(name) > Some(0))
    };
    match LONE_RANKS.into_iter().find(is_unexplained) {
        Some(name) if described.is_none() => Err(format!(
            "a launcher seems to have started this process, with {} but no number of ranks: \
             {BY_HAND}",
            show(environment, name),
        )),
        _ => Ok(described),
    }
}

fn show(environment: &Environment, name: &str) -> String {
    environment.get(name).map_or(format!("no {name}"), |value| format!("{name}={value:?}"))
}

fn master_address(environment: &Environment) -> Option<(String, u16)> {
    let host = environment.get("MASTER_ADDR")?.trim_matches(['[', ']']);
    Some((host.to_owned(), environment.get("MASTER_PORT")?.trim().parse().ok()?))
}

fn torch_store(environment: &Environment) -> Option<Means> {
    let (host, port) = master_address(environment)?;
    let run = environment.get("TORCHELASTIC_RUN_ID").unwrap_or_default().to_owned();
    let store = LauncherChannel::TorchStore { address: Address::Network(host, port), run };
    (environment.get("TORCHELASTIC_USE_AGENT_STORE") == Some("True"))
        .then_some(Means::LauncherChannel(store))
}

fn master(environment: &Environment) -> Option<Means> {
    let (host, port) = master_address(environment)?;
    // Kubeflow before 1.4 tells the master's pod "localhost", and the others that pod's name.
    let pod = environment.get("HOSTNAME").filter(|name| {
        name.ends_with("-master-0")
            && host == "localhost"
            && environment.has("KUBERNETES_SERVICE_HOST")
            && !environment.has("LOCAL_RANK")
    });
    Some(Means::Derived {
        host: pod.map_or(host, str::to_owned),
        port: derived_port(usize::from(port) + MASTER_PORT_OFFSET),
        job: format!("torch-{port}"),
    })
}

pub(super) fn derived_port(seed: usize) -> u16 {
    (DERIVED_PORTS.start + seed % DERIVED_PORTS.len()) as u16
}

#[cfg(test)]
mod tests;
