use super::*;

const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 \
                    SLURM_STEP_NODELIST=n[08-09]";
const ONE_TASK: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_SIZE=6";
const TORCHRUN_OF_ONE: &str = "TORCHELASTIC_RUN_ID=x RANK=0 WORLD_SIZE=1";
const TF_CONFIG: &str =
    r#"TF_CONFIG={"cluster":{"worker":["a:1","b:1","c:1"]},"task":{"type":"worker"}}"#;

fn place(line: &str) -> Result<Option<(&'static str, usize, usize)>, String> {
    Ok(detect(&Environment::of(line))?.map(|launch| (launch.launcher, launch.rank, launch.size)))
}

fn means(line: &str) -> Option<Means> {
    detect(&Environment::of(line)).unwrap().unwrap().means
}

#[test]
fn the_innermost_launcher_wins() {
    let torchrun = "TORCHELASTIC_RUN_ID=x RANK=7 WORLD_SIZE=8";
    for (line, expected) in [
        (STEP, ("srun", 1, 2)),
        (&format!("{STEP} WORLD_SIZE=8"), ("srun", 1, 2)),
        (&format!("{STEP} RANK=0 WORLD_SIZE=2"), ("srun", 1, 2)),
        (&format!("{STEP} RANK=0 WORLD_SIZE=1"), ("srun", 1, 2)),
        (&format!("{STEP} RANK=5 WORLD_SIZE=8"), ("a PyTorch launcher", 5, 8)),
        (&format!("{STEP} PMI_RANK=2 PMI_SIZE=4 MPI_LOCALNRANKS=2"), ("mpiexec", 2, 4)),
        (&format!("{STEP} PMI_RANK=1 PMI_SIZE=2 {OPEN_MPI}"), ("mpirun", 4, 6)),
        (&format!("{STEP} {OPEN_MPI} {torchrun}"), ("torchrun", 7, 8)),
        (&format!("{OPEN_MPI} RANK=0 WORLD_SIZE=12"), ("mpirun", 4, 6)),
        (&format!("{OPEN_MPI} RANK=9 LOCAL_RANK=1 WORLD_SIZE=12"), ("a PyTorch launcher", 9, 12)),
        (&format!("{STEP} {TF_CONFIG}"), ("srun", 1, 2)),
    ] {
        assert_eq!(place(line), Ok(Some(expected)), "{line}");
    }
}

#[test]
fn a_launcher_of_one_yields_to_one_inside_it() {
    for outer in [
        "",
        "PMI_RANK=0 PMI_SIZE=1",
        "PMI_RANK=0 PMI_SIZE=1 MPI_LOCALNRANKS=1",
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0",
        "HOROVOD_RANK=0 HOROVOD_SIZE=1",
        "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1",
        "PMIX_RANK=0 OMPI_MCA_ess=singleton",
        ONE_TASK,
        &format!("{ONE_TASK} PMI_RANK=0 PMI_SIZE=1"),
        &format!("{ONE_TASK} PMIX_RANK=0"),
        TORCHRUN_OF_ONE,
    ] {
        assert_eq!(place(outer), Ok(None), "{outer}");
        for (inner, expected) in [("RANK=1 WORLD_SIZE=2", (1, 2)), (TF_CONFIG, (0, 3))] {
            let found = place(&format!("{outer} {inner}")).unwrap();
            assert_eq!(
                found.map(|(_, rank, size)| (rank, size)),
                Some(expected),
                "{outer} {inner}"
            );
        }
    }
    assert_eq!(place(&format!("PMI_RANK=0 PMI_SIZE=1 {STEP}")), Ok(Some(("srun", 1, 2))));
}

#[test]
fn one_of_several_is_never_alone() {
    for (line, launcher) in [
        ("JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2", "jsrun"),
        ("FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2", "Flux"),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 PMI_PORT=a:1", "mpirun_rsh"),
        ("PALS_RANKID=1 PMI_RANK=1 PMI_SIZE=2", "a PMI launcher"),
        ("PALS_RANKID=1 PMIX_RANK=1 RANK=1 WORLD_SIZE=2", "a PyTorch launcher"),
    ] {
        assert_eq!(place(line), Ok(Some((launcher, 1, 2))));
    }
    for (line, expected) in [
        ("PMIX_RANK=0", "PMIX_RANK=\"0\" but no number of ranks"),
        ("PALS_RANKID=0", "PALS_RANKID"),
        ("ALPS_APP_PE=3", "ALPS_APP_PE"),
        (&format!("{ONE_TASK} PMIX_RANK=1"), "PMIX_RANK"),
        (&format!("{TORCHRUN_OF_ONE} {STEP}"), "one rank, but srun set SLURM_STEP_NUM_TASKS=\"2\""),
        (&format!("{TORCHRUN_OF_ONE} {OPEN_MPI}"), "but mpirun set"),
        ("WORLD_SIZE=4", "with no RANK and WORLD_SIZE=\"4\""),
        ("PMI_PORT=host:1 PMI_ID=0", "no PMI_SIZE"),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=2", "mpirun seems"),
    ] {
        let error = place(line).unwrap_err();
        assert!(error.contains(expected) && error.contains("HALAY_SIZE=1"), "{line}: {error}");
    }
}

#[test]
fn a_batch_script_or_an_interactive_shell_is_one_process() {
    assert_eq!(place("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4"), Ok(None));
    assert_eq!(place(&format!("{STEP} SLURM_STEP_ID=4294967290")), Ok(None));
}

#[test]
fn a_step_with_no_channel_meets_on_its_first_node() {
    let cray_shasta = format!("{STEP} PMI_RANK=1 PMI_SIZE=2");
    let first_node = Means::Derived { host: "n08".into(), port: 15_707, job: "slurm-7-0".into() };
    assert_eq!(means(&cray_shasta), Some(first_node));
    let pmi2 = Means::LauncherChannel(LauncherChannel::Pmi { descriptor: 9 });
    assert_eq!(means(&format!("{cray_shasta} PMI_FD=9")), Some(pmi2));
}

fn master_of(line: &str) -> (String, u16) {
    match means(&format!("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost {line}")) {
        Some(Means::Derived { host, port, .. }) => (host, port),
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_derived_port_is_never_master_port() {
    for port in [1, 12_355, 15_000, 23_456, 29_500, 29_999, u16::MAX] {
        assert!(master_of(&format!("MASTER_PORT={port}")).1.abs_diff(port) > 1000, "{port}");
    }
}

#[test]
fn localhost_in_kubeflows_master_pod_is_the_pod() {
    let pod = "MASTER_PORT=23456 KUBERNETES_SERVICE_HOST=10.0.0.1";
    assert_eq!(master_of(&format!("{pod} HOSTNAME=job-master-0")).0, "job-master-0");
    assert_eq!(master_of(&format!("{pod} HOSTNAME=notebook-0")).0, "localhost");
}
