//! horovodrun's tuning flags, each of which sets a `HOROVOD_*` variable.

use std::collections::BTreeMap;

use clap::{Arg, ArgAction, ArgMatches, Command};

const LEVELS: [&str; 6] = ["TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"];

/// Values, by the variable's name after `HOROVOD_`.
#[derive(Debug, Default, PartialEq)]
pub struct Tuning(BTreeMap<&'static str, String>);

pub struct Tunable {
    /// Its section and key in the YAML file.
    pub key: &'static str,
    variable: &'static str,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    /// A flag that takes a value, and what turns that into the variable's.
    Value(&'static str, fn(&str) -> Result<String, &'static str>),
    /// The flags that set the variable to 1, and those that set it to 0.
    Switch(&'static [&'static str], &'static [&'static str]),
    /// As `Switch`, where the file's `true` is 0.
    Inverse(&'static [&'static str], &'static [&'static str]),
}

#[rustfmt::skip]
pub const KNOBS: &[Tunable] = {
    use Kind::{Inverse, Switch, Value};
    const fn tunable(key: &'static str, variable: &'static str, kind: Kind) -> Tunable {
        Tunable { key, variable, kind }
    }
    &[
        tunable("params.fusion_threshold_mb", "FUSION_THRESHOLD", Value("fusion-threshold-mb", mebibytes)),
        tunable("params.cycle_time_ms", "CYCLE_TIME", Value("cycle-time-ms", number)),
        tunable("params.cache_capacity", "CACHE_CAPACITY", Value("cache-capacity", count)),
        tunable("params.hierarchical_allreduce", "HIERARCHICAL_ALLREDUCE",
            Switch(&["hierarchical-allreduce"], &["no-hierarchical-allreduce"])),
        tunable("params.hierarchical_allgather", "HIERARCHICAL_ALLGATHER",
            Switch(&["hierarchical-allgather"], &["no-hierarchical-allgather"])),
        tunable("params.torus_allreduce", "TORUS_ALLREDUCE",
            Switch(&["torus-allreduce"], &["no-torus-allreduce"])),
        tunable("autotune.enabled", "AUTOTUNE", Switch(&["autotune"], &["no-autotune"])),
        tunable("autotune.log_file", "AUTOTUNE_LOG", Value("autotune-log-file", text)),
        tunable("autotune.warmup_samples", "AUTOTUNE_WARMUP_SAMPLES",
            Value("autotune-warmup-samples", count)),
        tunable("autotune.steps_per_sample", "AUTOTUNE_STEPS_PER_SAMPLE",
            Value("autotune-steps-per-sample", count)),
        tunable("autotune.bayes_opt_max_samples", "AUTOTUNE_BAYES_OPT_MAX_SAMPLES",
            Value("autotune-bayes-opt-max-samples", count)),
        tunable("autotune.gaussian_process_noise", "AUTOTUNE_GAUSSIAN_PROCESS_NOISE",
            Value("autotune-gaussian-process-noise", fraction)),
        tunable("timeline.filename", "TIMELINE", Value("timeline-filename", text)),
        tunable("timeline.mark_cycles", "TIMELINE_MARK_CYCLES",
            Switch(&["timeline-mark-cycles"], &["no-timeline-mark-cycles"])),
        tunable("stall_check.enabled", "STALL_CHECK_DISABLE", Inverse(&["no-stall-check"], &["stall-check"])),
        tunable("stall_check.warning_time_seconds", "STALL_CHECK_TIME_SECONDS",
            Value("stall-check-warning-time-seconds", count)),
        tunable("stall_check.shutdown_time_seconds", "STALL_SHUTDOWN_TIME_SECONDS",
            Value("stall-check-shutdown-time-seconds", count)),
        tunable("library_options.mpi_threads_disable", "MPI_THREADS_DISABLE",
            Switch(&["mpi-threads-disable"], &["no-mpi-threads-disable"])),
        tunable("library_options.num_nccl_streams", "NUM_NCCL_STREAMS", Value("num-nccl-streams", count)),
        tunable("library_options.thread_affinity", "THREAD_AFFINITY", Value("thread-affinity", cores)),
        tunable("library_options.gloo_timeout_seconds", "GLOO_TIMEOUT_SECONDS",
            Value("gloo-timeout-seconds", count)),
        tunable("logging.level", "LOG_LEVEL", Value("log-level", level)),
        tunable("logging.with_timestamp", "LOG_HIDE_TIME", Inverse(
            &["log-without-timestamp", "log-hide-timestamp"],
            &["log-with-timestamp", "no-log-hide-timestamp"],
        )),
    ]
};

impl Tuning {
    /// Takes a value as the YAML file has it.
    pub fn set(&mut self, tunable: &Tunable, text: &str) -> Result<(), &'static str> {
        let value = match tunable.kind {
            Kind::Value(_, convert) => convert(text)?,
            Kind::Switch(..) => u8::from(truth(text)?).to_string(),
            Kind::Inverse(..) => u8::from(!truth(text)?).to_string(),
        };
        match self.0.insert(tunable.variable, value.clone()) {
            Some(earlier) if earlier != value => Err("it has another value above; keep one"),
            _ => Ok(()),
        }
    }

    /// The variables, where these values beat those of `file`.
    pub fn over(&self, Tuning(mut file): Tuning) -> Vec<(String, String)> {
        file.extend(self.0.clone());
        if file.get("AUTOTUNE").is_none_or(|on| on != "1") {
            file.retain(|name, _| !name.starts_with("AUTOTUNE_"));
        }
        file.into_iter().map(|(name, value)| (format!("HOROVOD_{name}"), value)).collect()
    }
}

impl clap::Args for Tuning {
    fn augment_args(command: Command) -> Command {
        let flag = |name| Arg::new(name).long(name).hide(true);
        KNOBS.iter().fold(command, |command, tunable| match tunable.kind {
            Kind::Value(name, convert) => {
                command.arg(flag(name).value_parser(convert).allow_negative_numbers(true))
            }
            Kind::Switch(on, off) | Kind::Inverse(on, off) => {
                let switch = |name| flag(name).action(ArgAction::SetTrue);
                let command =
                    command.args(on.iter().map(|name| switch(name).conflicts_with_all(off)));
                command.args(off.iter().map(|name| switch(name)))
            }
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Tuning {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let any = |names: &[&str]| names.iter().any(|name| matches.get_flag(name));
        let value = |tunable: &Tunable| match tunable.kind {
            Kind::Value(name, _) => matches.get_one(name).cloned(),
            Kind::Switch(on, off) | Kind::Inverse(on, off) => {
                (any(on) || any(off)).then(|| u8::from(any(on)).to_string())
            }
        };
        Ok(Tuning(
            KNOBS.iter().filter_map(|tunable| Some((tunable.variable, value(tunable)?))).collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| self.0.extend(given.0))
    }
}

fn amount(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number| (0.0..1e12).contains(number))
}

fn number(text: &str) -> Result<String, &'static str> {
    Ok(amount(text).ok_or("expected a number that is not negative, such as 2.5")?.to_string())
}

fn count(text: &str) -> Result<String, &'static str> {
    let whole = amount(text).filter(|number| number.fract() == 0.0);
    Ok(whole.ok_or("expected a whole number that is not negative")?.to_string())
}

fn mebibytes(text: &str) -> Result<String, &'static str> {
    Ok(((amount(text).ok_or("expected mebibytes, such as 64")? * 1_048_576.0) as u64).to_string())
}

fn fraction(text: &str) -> Result<String, &'static str> {
    Ok(amount(text)
        .filter(|&number| number <= 1.0)
        .ok_or("expected a number from 0 to 1")?
        .to_string())
}

fn cores(text: &str) -> Result<String, &'static str> {
    let cores: Result<Vec<_>, _> = text.split(',').map(count).collect();
    Ok(cores.map_err(|_| "expected the numbers of cores, such as 0,4")?.join(","))
}

fn level(text: &str) -> Result<String, &'static str> {
    let level = LEVELS.into_iter().find(|level| level.eq_ignore_ascii_case(text.trim()));
    Ok(level.ok_or("expected TRACE, DEBUG, INFO, WARNING, ERROR or FATAL")?.into())
}

fn text(text: &str) -> Result<String, &'static str> {
    if text.contains('\0') { Err("expected a file name") } else { Ok(text.into()) }
}

fn truth(text: &str) -> Result<bool, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("expected true or false"),
    }
}
