//! Recognising a launcher by its variables.
//!
//! An outer launcher's variables are inherited by an inner one's ranks, so they are tried from the
//! one that is usually innermost.

use halay_core::settings::{Address, MAX_RANKS};

use super::{Courier, tf_config};
use crate::Environment;
use crate::identity::missing;

/// Where a launcher with no channel gets its port: below the kernel's own range.
const DERIVED_PORTS: std::ops::Range<usize> = 15_000..30_000;
/// Slurm numbers an interactive shell's or a batch script's step from here up.
const FIRST_PSEUDO_STEP: usize = 0xffff_fff0;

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
    Courier(Courier),
    /// Rank 0's host, and a port and a name that no other job there should have.
    Derived {
        host: String,
        port: u16,
        job: String,
    },
}

/// The error names variables that are incomplete or make no sense.
pub fn detect(environment: &Environment) -> Result<Option<Launch>, String> {
    let has = |name| environment.get(name).is_some();
    let in_step = environment.number("SLURM_STEP_ID").is_some_and(|step| step < FIRST_PSEUDO_STEP);
    let in_one_slurm_node = in_step && environment.number("SLURM_STEP_NUM_NODES") == Some(1);
    let pmi = environment
        .get("PMI_FD")
        .and_then(|text| text.parse().ok())
        .filter(|&descriptor| descriptor >= 0);
    let pmi = pmi.map(|descriptor| Means::Courier(Courier::Pmi { descriptor }));
    let pmix = Some(Means::Courier(Courier::Pmix));

    let torch = ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"];
    let (launcher, [rank, size, local_size], means) = if has("TORCHELASTIC_RUN_ID") {
        ("torchrun", torch, torch_means(environment))
    } else if has("OMPI_COMM_WORLD_SIZE") {
        (
            "mpirun",
            ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
            pmix,
        )
    } else if has("PMI_SIZE") || has("PMI_PORT") {
        (
            if has("MPI_LOCALNRANKS") { "mpiexec" } else { "srun" },
            ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"],
            pmi,
        )
    } else if has("HOROVOD_SIZE") {
        // Its store is Horovod's own, so it serves only with HALAY_COORDINATOR and a secret.
        ("horovodrun", ["HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"], None)
    } else if in_step
        && (environment.number("SLURM_STEP_NUM_TASKS") != Some(1)
            || !has("WORLD_SIZE") && !has(tf_config::VARIABLE))
    {
        let means = if has("PMIX_RANK") { pmix } else { slurm_means(environment) };
        ("srun", ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""], means)
    } else if has("WORLD_SIZE") {
        ("a PyTorch launcher", torch, torch_means(environment))
    } else {
        return tf_config::detect(environment);
    };

    match (environment.number(rank), environment.number(size)) {
        (_, Some(1)) => Ok(None),
        (Some(rank), Some(size @ 2..=MAX_RANKS)) if rank < size => {
            let on_one_host = environment.number(local_size) == Some(size)
                || launcher == "srun" && in_one_slurm_node;
            Ok(Some(Launch { launcher, rank, size, on_one_host, means }))
        }
        _ => {
            let show = |name| {
                environment
                    .get(name)
                    .map_or(format!("no {name}"), |value| format!("{name}={value:?}"))
            };
            Err(format!(
                "{launcher} seems to have started this process, but with {} and {}: {}",
                show(rank),
                show(size),
                missing("HALAY_RANK"),
            ))
        }
    }
}

fn torch_means(environment: &Environment) -> Option<Means> {
    let host = environment.get("MASTER_ADDR")?.trim_matches(['[', ']']).to_owned();
    let port: u16 = environment.get("MASTER_PORT")?.parse().ok()?;
    let run = environment.get("TORCHELASTIC_RUN_ID").unwrap_or_default();
    let attempt =
        format!("{run}-{}", environment.number("TORCHELASTIC_RESTART_COUNT").unwrap_or(0));
    Some(if environment.get("TORCHELASTIC_USE_AGENT_STORE") == Some("True") {
        Means::Courier(Courier::TorchStore { address: Address::Network(host, port), attempt })
    } else {
        // MASTER_PORT itself is for the program's own process group.
        Means::Derived { host, port: derived_port(port.into()), job: format!("torch-{port}") }
    })
}

fn slurm_means(environment: &Environment) -> Option<Means> {
    let (job, step) = (environment.number("SLURM_JOB_ID")?, environment.number("SLURM_STEP_ID")?);
    let host = first_host(environment.get("SLURM_STEP_NODELIST")?);
    // A prime stride keeps neighbouring jobs, and a job's steps, on different ports.
    let port = derived_port(job.wrapping_mul(101).wrapping_add(step));
    Some(Means::Derived { host, port, job: format!("slurm-{job}-{step}") })
}

fn derived_port(seed: usize) -> u16 {
    (DERIVED_PORTS.start + seed % DERIVED_PORTS.len()) as u16
}

/// The first name in a list such as `r[1-2]n[03,07-09],gpu5`, found without expanding it.
fn first_host(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
    while let Some((plain, bracketed)) =
        rest.split_once('[').filter(|(plain, _)| !plain.contains(','))
    {
        let (ranges, after) = bracketed.split_once(']').unwrap_or((bracketed, ""));
        name.extend([plain, ranges.split(['-', ',']).next().unwrap_or_default()]);
        rest = after;
    }
    name + rest.split(',').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n[08-09]";

    fn place(line: &str) -> Result<Option<(&'static str, usize, usize)>, String> {
        Ok(detect(&Environment::of(line))?
            .map(|launch| (launch.launcher, launch.rank, launch.size)))
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let open_mpi = "OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_SIZE=6";
        let torchrun = "TORCHELASTIC_RUN_ID=x RANK=7 WORLD_SIZE=8";
        assert_eq!(place(STEP), Ok(Some(("srun", 1, 2))));
        assert_eq!(place(&format!("{STEP} WORLD_SIZE=2")), Ok(Some(("srun", 1, 2))));
        assert_eq!(
            place(&format!("{STEP} PMI_RANK=2 PMI_SIZE=4 MPI_LOCALNRANKS=2")),
            Ok(Some(("mpiexec", 2, 4)))
        );
        assert_eq!(
            place(&format!("{STEP} PMI_RANK=1 PMI_SIZE=2 {open_mpi}")),
            Ok(Some(("mpirun", 4, 6)))
        );
        assert_eq!(place(&format!("{STEP} {open_mpi} {torchrun}")), Ok(Some(("torchrun", 7, 8))));
    }

    #[test]
    fn tf_config_counts_where_no_launcher_gives_ranks() {
        let config =
            r#"TF_CONFIG={"cluster":{"worker":["a:1","b:1","c:1"]},"task":{"type":"worker"}}"#;
        assert_eq!(place(config), Ok(Some(("TF_CONFIG", 0, 3))));
        assert_eq!(place(&format!("{config} {STEP}")), Ok(Some(("srun", 1, 2))));
        let lone_step = format!("{config} {STEP} SLURM_STEP_NUM_TASKS=1");
        assert_eq!(place(&lone_step), Ok(Some(("TF_CONFIG", 0, 3))));
    }

    #[test]
    fn a_batch_script_or_an_interactive_shell_is_one_process() {
        assert_eq!(place("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4"), Ok(None));
        assert_eq!(place(&format!("{STEP} SLURM_STEP_ID=4294967290")), Ok(None));
    }

    #[test]
    fn a_size_with_no_rank_is_an_error() {
        assert!(place("WORLD_SIZE=4").unwrap_err().contains("with no RANK and WORLD_SIZE=\"4\""));
        assert!(place("PMI_PORT=host:1 PMI_ID=0").is_err());
        assert!(place("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=2").is_err());
    }

    #[test]
    fn the_first_host_of_a_slurm_list() {
        for (list, first) in [
            ("a", "a"),
            ("a,b[1-2]", "a"),
            ("n[08-11,7],gpu5", "n08"),
            ("r[1-2]n[3,4]x,b", "r1n3x"),
            ("n[", "n"),
        ] {
            assert_eq!(first_host(list), first);
        }
    }
}
