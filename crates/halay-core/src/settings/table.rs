//! The table of settings. A test keeps `docs/settings.md` equal to it.

use super::values::{
    parse_advertised, parse_algorithm, parse_bytes, parse_coordinator, parse_number, parse_ports,
    parse_seconds, parse_switch,
};
use super::{Hidden, MAX_RANKS, Settings, Tuning};

/// One row of the table.
pub struct Setting {
    /// The environment variable.
    pub name: &'static str,
    /// The value when none is given.
    pub default: Option<&'static str>,
    /// What it does, in Markdown.
    pub meaning: &'static str,
    pub(super) store: fn(&mut Settings, &str) -> Result<(), String>,
}

/// Every setting.
pub const SETTINGS: &[Setting] = &[
    Setting {
        name: "HALAY_RANK",
        default: None,
        meaning: "This process's rank, from 0.",
        store: |to, text| parse_number(text, 0..=MAX_RANKS - 1).map(|rank| to.rank = Some(rank)),
    },
    Setting {
        name: "HALAY_SIZE",
        default: None,
        meaning: "The number of ranks, at most 65,536.",
        store: |to, text| parse_number(text, 1..=MAX_RANKS).map(|size| to.size = Some(size)),
    },
    Setting {
        name: "HALAY_LOCAL_RANK",
        default: None,
        meaning: "Set by `halay run`: the rank within this host.",
        store: |_, _| Ok(()),
    },
    Setting {
        name: "HALAY_LOCAL_SIZE",
        default: None,
        meaning: "Set by `halay run`: the number of ranks on this host.",
        store: |_, _| Ok(()),
    },
    Setting {
        name: "HALAY_COURIER",
        default: None,
        meaning: "Set by `halay run`: the socket and password by which a rank reaches the \
                  launcher. Keep it private.",
        store: |_, _| Ok(()),
    },
    Setting {
        name: "HALAY_WORKER",
        default: None,
        meaning: "Set in an elastic job, in place of `HALAY_RANK` and `HALAY_SIZE`: this \
                  process's number, which never changes.",
        store: |_, _| Ok(()),
    },
    Setting {
        name: "HALAY_RESTARTS",
        default: None,
        meaning: "Set by `halay run --max-restarts`: the number of restarts so far.",
        store: |_, _| Ok(()),
    },
    Setting {
        name: "HALAY_COORDINATOR",
        default: None,
        meaning: "Where rank 0 listens during start-up: `host:port`, `host` for port 29300, or \
                  `@name` for an abstract Unix socket when all ranks share a host.",
        store: |to, text| parse_coordinator(text).map(|address| to.coordinator = Some(address)),
    },
    Setting {
        name: "HALAY_SECRET",
        default: None,
        meaning: "The [secret](security.md#the-secret) that admits ranks to the job. On a network \
                  it needs at least 16 bytes.",
        store: |to, text| {
            to.secret = Some(Hidden(text.to_owned()));
            Ok(())
        },
    },
    Setting {
        name: "HALAY_SECRET_FILE",
        default: None,
        meaning: "A private file of at most 4 KiB that holds the secret, if `HALAY_SECRET` is \
                  unset. Surrounding whitespace is ignored.",
        store: |to, text| {
            to.secret_file = Some(text.into());
            Ok(())
        },
    },
    Setting {
        name: "HALAY_IFACE",
        default: None,
        meaning: "The network interfaces to use, best first: names, globs, addresses or CIDRs. A \
                  leading `^` excludes one.",
        // Start-up reads it along with the peers' filters.
        store: |_, _| Ok(()),
    },
    Setting {
        name: "HALAY_HCA",
        default: None,
        meaning: "The [RDMA ports](rdma.md#choosing-ports) to use, listed in the same way, such \
                  as `mlx5_0:2`.",
        store: |_, _| Ok(()),
    },
    Setting {
        name: "HALAY_PORTS",
        default: None,
        meaning: "The TCP ports on which ranks listen, such as `40000-40007`.",
        store: |to, text| parse_ports(text).map(|ports| to.ports = Some(ports)),
    },
    Setting {
        name: "HALAY_ADVERTISE",
        default: None,
        meaning: "The `host` or `host:port` that others should try first for this rank, behind \
                  NAT or port forwarding.",
        store: |to, text| parse_advertised(text).map(|address| to.advertise = Some(address)),
    },
    Setting {
        name: "HALAY_TCP_STREAMS",
        default: Some("auto"),
        meaning: "TCP connections between two ranks on each network card, from 1 to 16. `auto` is \
                  one for every 25 Gbit/s, but at most 8 or the rank's number of cores.",
        store: |to, text| {
            let number = (!text.eq_ignore_ascii_case("auto")).then(|| parse_number(text, 1..=16));
            number.transpose().map(|streams| to.tcp_streams = streams)
        },
    },
    Setting {
        name: "HALAY_TRANSPORT",
        default: Some("auto"),
        meaning: "The transports that may carry data: `auto`, or a list of `shm`, `tcp` and \
                  `verbs`. All ranks must agree.",
        store: |to, text| text.parse().map(|transports| to.transports = transports),
    },
    Setting {
        name: "HALAY_ENCRYPT",
        default: Some("auto"),
        meaning: "Which tensors are [encrypted](security.md#what-is-encrypted) between hosts: \
                  `auto` for those over TCP, `required` for all, or `off`. All ranks must agree.",
        store: |to, text| text.parse().map(|encryption| to.encryption = encryption),
    },
    Setting {
        name: "HALAY_GPU",
        default: Some("auto"),
        meaning: "How [GPU buffers](gpu.md) travel: `auto`, `nccl` or `host`. All ranks must agree.",
        store: |to, text| text.parse().map(|path| to.gpu = path),
    },
    Setting {
        name: "HALAY_NCCL_LIB",
        default: None,
        meaning: "The NCCL library to load, or its directory, in place of a search.",
        store: |to, text| {
            to.nccl_library = Some(text.into());
            Ok(())
        },
    },
    Setting {
        name: "HALAY_ALGO",
        default: Some("auto"),
        meaning: "The allreduce algorithm: `auto`, `exchange`, `circulant`, `ring`, `tree`, \
                  `star` or `two-level`. All ranks must agree.",
        store: |to, text| parse_algorithm(text).map(|algorithm| to.algorithm = algorithm),
    },
    Setting {
        name: "HALAY_FUSION_BYTES",
        default: Some("64M"),
        meaning: "The largest batch into which named calls are fused; 0 turns fusion off. Rank \
                  0's value counts.",
        store: |to, text| parse_bytes(text).map(|bytes| to.fusion_bytes = bytes),
    },
    Setting {
        name: "HALAY_TUNING",
        default: None,
        meaning: "A [file of measured constants](tuning.md), from `halay bench --save-tuning`. \
                  All ranks must agree.",
        store: |to, text| Tuning::read(text.as_ref()).map(|tuning| to.tuning = Some(tuning)),
    },
    Setting {
        name: "HALAY_CACHE_ENTRIES",
        default: Some("16384"),
        meaning: "How many named calls are cached to speed up their repeats, from 0 to 1,048,576. \
                  All ranks must agree.",
        store: |to, text| parse_number(text, 0..=1 << 20).map(|entries| to.cache_entries = entries),
    },
    Setting {
        name: "HALAY_CHECK_FINITE",
        default: Some("0"),
        meaning: "With 1, a reduction fails if this rank's input holds NaN or infinity.",
        store: |to, text| parse_switch(text).map(|on| to.check_finite = on),
    },
    Setting {
        name: "HALAY_REPLACE_GLOO",
        default: Some("0"),
        meaning: "With 1, PyTorch groups that ask for Gloo get Halay. Set it before Python \
                  starts.",
        store: |_, text| parse_switch(text).map(drop),
    },
    Setting {
        name: "HALAY_TIMELINE",
        default: None,
        meaning: "A file in which rank 0 writes a Chrome trace of all ranks.",
        store: |to, text| {
            to.timeline = Some(text.into());
            Ok(())
        },
    },
    Setting {
        name: "HALAY_TIMELINE_BYTES",
        default: Some("256M"),
        meaning: "The size at which a timeline stops, with a warning. Rank 0's value counts.",
        store: |to, text| parse_bytes(text).map(|bytes| to.timeline_bytes = bytes),
    },
    Setting {
        name: "HALAY_START_TIMEOUT",
        default: Some("300"),
        meaning: "Seconds to wait for all ranks to start, and for each NCCL communicator; 0 is for \
                  ever.",
        store: |to, text| parse_seconds(text).map(|limit| to.start_timeout = limit),
    },
    Setting {
        name: "HALAY_PEER_TIMEOUT",
        default: Some("30"),
        meaning: "Seconds after which a silent rank or a stuck transfer fails the job; 0 is \
                  never. A shorter [outage](clusters.md#when-the-network-fails) only pauses it. \
                  All ranks must agree.",
        store: |to, text| parse_seconds(text).map(|limit| to.peer_timeout = limit),
    },
    Setting {
        name: "HALAY_STALL_WARN",
        default: Some("60"),
        meaning: "Seconds between warnings about a call that makes no progress; 0 is never.",
        store: |to, text| parse_seconds(text).map(|limit| to.stall_warn = limit),
    },
    Setting {
        name: "HALAY_STALL_TIMEOUT",
        default: Some("3600"),
        meaning: "Seconds without progress after which a call fails the job; 0 is never.",
        store: |to, text| parse_seconds(text).map(|limit| to.stall_timeout = limit),
    },
    Setting {
        name: "HALAY_STOP_GRACE",
        default: Some("60"),
        meaning: "Seconds that a program has to exit after a stop request that it handles; 0 is \
                  for ever.",
        store: |to, text| parse_seconds(text).map(|limit| to.stop_grace = limit),
    },
    Setting {
        name: "HALAY_FAILURE_DIR",
        default: None,
        meaning: "The directory in which each rank leaves [a record](diagnosis.md#after-a-failure) \
                  for `halay explain` when the job fails. Without it, each logs one line.",
        store: |to, text| {
            to.failure_dir = Some(text.into());
            Ok(())
        },
    },
    Setting {
        name: "HALAY_LOG",
        default: Some("info"),
        meaning: "What goes to stderr when the program has no `tracing` subscriber: `off`, `warn` \
                  or `info`.",
        store: |to, text| text.parse().map(|level| to.log = level),
    },
];
