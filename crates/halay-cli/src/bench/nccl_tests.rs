//! The flags of nccl-tests that Halay has no use for. A value that changes nothing is accepted, so
//! that a command line can be copied, and any other is refused with the reason.

use clap::{Arg, ArgMatches, Command, Error};

const ONE_RANK: &str = "a process of Halay is one rank, with one GPU at most; start more with -np";

/// With the reason for refusing any other value.
#[derive(Clone, Copy)]
enum Accepts {
    AnyNumber,
    Only(u64, &'static str),
    Nothing(&'static str),
}

const FLAGS: [(char, &str, Accepts); 17] = {
    use Accepts::*;
    [
        ('g', "ngpus", Only(1, ONE_RANK)),
        ('t', "nthreads", Only(1, ONE_RANK)),
        (
            'm',
            "agg_iters",
            Only(1, "a sweep does not group calls; try `halay bench step --count N`"),
        ),
        ('G', "cudagraph", Only(0, "a sweep does not capture CUDA graphs")),
        ('R', "local_register", Only(0, "a sweep registers no buffers; see --shared-buffer")),
        ('D', "device_implementation", Only(0, "Halay does not use NCCL's device API")),
        ('C', "report_cputime", Only(0, "the clock always runs until the call has finished")),
        ('S', "report_timestamps", Only(0, "rows have no timestamps")),
        ('M', "memory", Only(0, "there is no report on memory")),
        ('u', "unalign", Only(0, "a sweep's buffers are always aligned")),
        ('I', "per_iter_timing", Only(0, "single calls are not timed; try -n 1 --repeats N")),
        ('J', "output_file", Nothing("redirect the output of --json, whose keys are Halay's own")),
        // Every result is checked, off the clock.
        ('c', "check", AnyNumber),
        ('p', "parallel_init", AnyNumber),
        ('y', "stream_null", AnyNumber),
        // These only qualify -I and -D.
        ('K', "per_iter_skip", AnyNumber),
        ('V', "device_cta_count", AnyNumber),
    ]
};

pub const HELP: &str = "These flags of nccl-tests are accepted, and change nothing:
  -g 1, -t 1, -m 1, and any number for -c, -p, -y, -K or -V
  0 for -G, -R, -D, -C, -S, -M, -u or -I";

/// They leave nothing to keep.
pub struct InertFlags;

impl clap::Args for InertFlags {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.map(|(short, long, accepts)| {
            let check = move |text: &str| match (accepts, text.parse::<u64>()) {
                (Accepts::Nothing(why), _) => Err(why.to_owned()),
                (_, Err(_)) => Err("expected a whole number".to_owned()),
                (Accepts::Only(only, why), Ok(number)) if number != only => {
                    Err(format!("only {only} is accepted, since {why}"))
                }
                (_, Ok(number)) => Ok(number),
            };
            Arg::new(long)
                .short(short)
                .long(long)
                .value_name("VALUE")
                .value_parser(check)
                .hide(true)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for InertFlags {
    fn from_arg_matches(_: &ArgMatches) -> Result<Self, Error> {
        Ok(InertFlags)
    }

    fn update_from_arg_matches(&mut self, _: &ArgMatches) -> Result<(), Error> {
        Ok(())
    }
}
