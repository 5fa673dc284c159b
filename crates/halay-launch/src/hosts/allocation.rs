//! The nodes and tasks that Slurm has given this process's job.

use std::env;

use halay_core::settings::MAX_RANKS;

use super::Host;
use crate::{Error, plan};

/// Slurm numbers an interactive shell's or a batch script's step from here up.
const FIRST_PSEUDO_STEP: usize = 0xffff_fff0;
/// The marks of a process that another launcher has placed. The allocation is that launcher's.
const OF_OTHER_LAUNCHERS: [&str; 5] = [
    "HALAY_COURIER",
    "HALAY_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MPI_LOCALNRANKS",
    "TORCHELASTIC_RUN_ID",
];

/// The nodes of a Slurm job or, under `srun`, of its step. Each task is a slot.
#[derive(Debug)]
pub struct Allocation {
    nodes: Vec<Host>,
    /// The node that this process runs on, if it has all that the allocation has there.
    own_node: Option<String>,
    /// Whether `srun` started this process.
    pub is_step: bool,
    /// Which of the step's tasks this process is, or else 0.
    pub task: usize,
}

/// What is known of a host that comes from an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    /// Whether its ranks can be the launcher's own children, and need no step.
    pub is_local: bool,
    /// Its GPUs, if a step of one task would not get them all unasked.
    pub gpus: Option<u8>,
}

impl Allocation {
    /// Gives `None` outside Slurm, under another launcher, and where this process is the only task.
    pub fn find() -> Result<Option<Self>, Error> {
        Allocation::read(|name| env::var(name).ok().filter(|value| !value.is_empty())).map_err(
            |why| Error::HostList(format!("cannot use the Slurm allocation: {why}; give -H")),
        )
    }

    fn read(get: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, String> {
        let has = |name: &str| get(name).is_some();
        if !has("SLURM_JOB_ID") || OF_OTHER_LAUNCHERS.into_iter().any(has) {
            return Ok(None);
        }
        let number = |name| get(name)?.parse::<usize>().ok();
        let list = |name| {
            let parse = |text: String| Host::parse_list(&text).map_err(|e| format!("{name}: {e}"));
            get(name).map(parse).transpose()
        };
        let Some(of_job) = list("SLURM_JOB_NODELIST")? else { return Ok(None) };
        let (tasks, job_nodes) = (get("SLURM_TASKS_PER_NODE"), of_job.len());
        // A job that was submitted from a step of another inherits that step's variables.
        let of_step = list("SLURM_STEP_NODELIST")?.filter(|nodes| {
            number("SLURM_STEP_ID").is_some_and(|step| step < FIRST_PSEUDO_STEP)
                && get("SLURM_STEP_TASKS_PER_NODE") == tasks
                && of_job.contains(&nodes[0])
        });
        let (is_step, mut nodes) = (of_step.is_some(), of_step.unwrap_or(of_job));

        let counts = tasks.map_or(Ok(vec![1; nodes.len()]), |text| {
            expand_counts(&text).filter(|counts| counts.len() == nodes.len()).ok_or_else(|| {
                format!("SLURM_TASKS_PER_NODE={text:?} does not describe {} nodes", nodes.len())
            })
        })?;
        let gpus = |name| count_gpus(&get(name)?);
        let (of_each_task, in_all) = (gpus("SLURM_GPUS_PER_TASK"), gpus("SLURM_GPUS"));
        for (node, &tasks) in nodes.iter_mut().zip(&counts) {
            let gpus = (of_each_task.map(|each| each.saturating_mul(tasks)))
                .or(in_all.map(|all| (all / job_nodes).max(1)))
                .and_then(|count| count.try_into().ok());
            (node.slots, node.node) = (tasks, Some(Node { is_local: false, gpus }));
        }
        // One task of several may be confined to its own cores and GPUs.
        let own_node = get("SLURMD_NODENAME").filter(|_| !is_step || counts == [1]);
        if counts == [1] && own_node.as_ref() == Some(&nodes[0].name) {
            return Ok(None);
        }
        if has("SLURM_HET_SIZE") {
            return Err("it is heterogeneous".into());
        }
        Ok(Some(Allocation { nodes, own_node, is_step, task: number("SLURM_PROCID").unwrap_or(0) }))
    }

    pub(crate) fn tasks(&self) -> usize {
        self.nodes.iter().map(Host::slots).sum()
    }

    pub(crate) fn with_slots_per_node(mut self, slots: usize) -> Self {
        self.nodes.iter_mut().for_each(|node| node.slots = slots.min(MAX_RANKS));
        self
    }

    /// Shares `ranks` among the nodes in proportion to their tasks. Filling the first nodes would
    /// leave the rest idle where each core is a task.
    pub(crate) fn share(&self, ranks: usize) -> Result<Vec<Host>, Error> {
        let shares = self.nodes.iter().zip(plan::share(&self.nodes, plan::checked(ranks)?));
        let mut hosts: Vec<_> = shares
            .filter(|(_, ranks)| !ranks.is_empty())
            .map(|(node, ranks)| Host { slots: ranks.len(), has_limit: true, ..node.clone() })
            .collect();
        if let [Host { name, node: Some(node), .. }] = &mut hosts[..] {
            node.is_local = self.own_node.as_ref() == Some(name);
        }
        Ok(hosts)
    }
}

/// Reads a count for each node, where `2(x3),1` stands for `2,2,2,1`.
fn expand_counts(text: &str) -> Option<Vec<usize>> {
    let number = |text: &str| text.parse().ok().filter(|number| (1..=MAX_RANKS).contains(number));
    let mut counts = Vec::new();
    for item in text.split(',') {
        let repeated = item.strip_suffix(')').and_then(|item| item.split_once("(x"));
        let (count, repeats) = repeated.unwrap_or((item, "1"));
        let length = Some(counts.len() + number(repeats)?).filter(|&length| length <= MAX_RANKS)?;
        counts.resize(length, number(count)?);
    }
    Some(counts)
}

/// Reads a request such as `4` or `a100:2,v100:1`.
fn count_gpus(text: &str) -> Option<usize> {
    let count = |item: &str| item.rsplit(':').next()?.parse::<u32>().ok().map(|n| n as usize);
    text.split(',').map(count).sum::<Option<usize>>().filter(|&count| count > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOB: &str = "JOB_ID=7 JOB_NODELIST=n[08-09],gpu5 TASKS_PER_NODE=4(x2),2";
    const STEP: &str = "STEP_ID=0 STEP_NODELIST=n09,gpu5 STEP_TASKS_PER_NODE=1(x2)";

    /// From `NAME=value` words without their `SLURM_`. The last of a name counts.
    fn read(words: &str) -> Result<Option<Allocation>, String> {
        Allocation::read(|name| {
            let prefix = format!("{}=", name.trim_start_matches("SLURM_"));
            words.rsplit(' ').find_map(|word| word.strip_prefix(&prefix)).map(String::from)
        })
    }

    /// A `*` marks a host that needs no step.
    fn hosts(words: &str, ranks: Option<usize>) -> String {
        let allocation = read(words).unwrap().unwrap();
        let hosts = allocation.share(ranks.unwrap_or(allocation.tasks())).unwrap();
        let mark = |host: &Host| if host.node.unwrap().is_local { "*" } else { "" };
        let entry = |host: &Host| format!("{}:{}{}", host.name, host.slots, mark(host));
        Vec::from_iter(hosts.iter().map(entry)).join(",")
    }

    #[test]
    fn ranks_are_shared_in_proportion_to_the_tasks() {
        assert_eq!(hosts(JOB, None), "n08:4,n09:4,gpu5:2");
        assert_eq!(hosts(JOB, Some(5)), "n08:2,n09:2,gpu5:1");
        assert_eq!(hosts(JOB, Some(20)), "n08:8,n09:8,gpu5:4");
        assert_eq!(hosts("JOB_ID=7 JOB_NODELIST=a,b", None), "a:1,b:1");
    }

    #[test]
    fn a_step_counts_only_if_it_is_this_jobs() {
        assert_eq!(hosts(&format!("{JOB} {STEP} TASKS_PER_NODE=1(x2)"), None), "n09:1,gpu5:1");
        assert_eq!(hosts(&format!("{JOB} {STEP}"), None), hosts(JOB, None));
        let of_two = format!("{STEP} JOB_ID=7 TASKS_PER_NODE=1(x2) JOB_NODELIST=a,b");
        assert_eq!(hosts(&of_two, None), "a:1,b:1");
        let shell = format!("{of_two} STEP_NODELIST=a STEP_ID=4294967290");
        assert_eq!(hosts(&shell, None), "a:1,b:1");
    }

    #[test]
    fn only_a_job_on_the_batch_scripts_own_node_needs_no_step() {
        let job = "JOB_ID=7 JOB_NODELIST=a TASKS_PER_NODE=2";
        let batch = format!("{job} SLURMD_NODENAME=a");
        let step = format!("{batch} STEP_ID=0 STEP_NODELIST=a STEP_TASKS_PER_NODE=2");
        assert_eq!([job, &batch, &step].map(|words| hosts(words, None)), ["a:2", "a:2*", "a:2"]);
    }

    #[test]
    fn a_lone_task_or_another_launchers_rank_has_no_allocation() {
        let lone = "STEP_NODELIST=n09 STEP_TASKS_PER_NODE=1 TASKS_PER_NODE=1 SLURMD_NODENAME=n09";
        for words in [lone, "HALAY_COURIER=x", "OMPI_COMM_WORLD_SIZE=2"] {
            assert!(read(&format!("{JOB} {STEP} {words}")).unwrap().is_none(), "{words}");
        }
    }

    #[test]
    fn each_node_knows_the_gpus_that_a_step_must_ask_for() {
        let gpus = |words| {
            let nodes = read(&format!("{JOB} {words}")).unwrap().unwrap().nodes;
            Vec::from_iter(nodes.iter().filter_map(|host| host.node?.gpus))
        };
        assert_eq!(gpus("GPUS_PER_TASK=a100:1,v100:1"), [8, 8, 4]);
        assert_eq!(gpus("GPUS=6"), [2, 2, 2]);
        assert!(gpus("GPUS_PER_NODE=4").is_empty());
    }

    #[test]
    fn counts_that_do_not_fit_the_nodes_are_refused() {
        for counts in ["4", "4(x4)", "0(x3)", "4(x", "4,,4", "1(x65536),1", "1(x99999999999)"] {
            let error = read(&format!("{JOB} TASKS_PER_NODE={counts}")).unwrap_err();
            assert!(error.contains("does not describe 3 nodes"), "{error}");
        }
    }
}
