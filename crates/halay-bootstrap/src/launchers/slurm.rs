//! The variables of a Slurm step.

use super::detect::{Means, derived_port};
use crate::Environment;

/// Slurm numbers an interactive shell's or a batch script's step from here up.
const FIRST_PSEUDO_STEP: usize = 0xffff_fff0;

/// Whether `srun` started this process, or one of its ancestors.
pub fn is_in_step(environment: &Environment) -> bool {
    environment.number("SLURM_STEP_ID").is_some_and(|step| step < FIRST_PSEUDO_STEP)
}

/// The step's first node, for a step that offers no channel.
pub fn first_node(environment: &Environment) -> Option<Means> {
    let (job, step) = (environment.number("SLURM_JOB_ID")?, environment.number("SLURM_STEP_ID")?);
    let host = first_host(environment.get("SLURM_STEP_NODELIST")?);
    // A prime stride keeps neighbouring jobs, and a job's steps, on different ports.
    let port = derived_port(job.wrapping_mul(101).wrapping_add(step));
    Some(Means::Derived { host, port, job: format!("slurm-{job}-{step}") })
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
