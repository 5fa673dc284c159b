//! Every parser of network input, host lists and settings, behind one signature. None may panic,
//! hang or take memory without bound, whatever it is given.

use std::sync::Arc;

use halay_bootstrap::status::Answer;
use halay_bootstrap::{Environment, fuzzing};
use halay_core::settings::{SETTINGS, Settings, Tuning};
use halay_core::{DType, text};
use halay_engine::census::{Census, Findings};
use halay_engine::{Coordinator, Decision, Entry, Kind, Operation, Request, Shapes};
use halay_runtime::status::Overview;
use serde::de::DeserializeOwned;

/// A parser, and what acts on its result.
pub struct Parser {
    /// How the fuzzer is told to take it.
    pub name: &'static str,
    /// Returns whether the input was accepted.
    pub parse: fn(&[u8]) -> bool,
    /// Inputs to start from.
    pub samples: &'static [&'static [u8]],
}

/// All of them.
pub const PARSERS: &[Parser] = &[
    Parser { name: "handshake", parse: fuzzing::handshake, samples: &[&[3, 0], &[0; 100]] },
    Parser {
        name: "records",
        parse: halay_connection::fuzzing::records,
        samples: &[
            b"\0\x12\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x02\0\x13hi\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x07\0",
            b"\x0a\x02hi\xf3\x01x\x04\0\x05\0",
        ],
    },
    Parser {
        name: "roster",
        parse: fuzzing::roster,
        samples: &[b"\x01\x01a\x01k\x07\0\0\x01\x01e\0\x0a\0\0\x01\0\0\0\0\0\0\0\x02\0\x01n\x01\x50\x01\x03\0\0\x01m\0\0\0"],
    },
    Parser { name: "frames", parse: fuzzing::frames, samples: &[&[0; 12], &[0, 7, 1, 1, b'a']] },
    Parser {
        name: "control",
        parse: fuzzing::control,
        samples: &[&[0, 0, 1, 2, 3], &[0, 2, 9, 1, 0, 4, 0]],
    },
    Parser {
        name: "census",
        parse: census,
        samples: &[&[1], &[2, 1, 9, 9, 1, 5, 0, 1, 1, b'w', 1, 9, 9]],
    },
    Parser {
        name: "negotiation",
        parse: negotiation,
        samples: &[&[0, 0, 0], &[1, 5, 9], &[2, 2, 3], &[0; 40]],
    },
    Parser {
        name: "stripes",
        parse: stripes,
        samples: &[&[9, 0, 0, 1, 9, 0, 0, 0x80], &[9, 0, 0, 0xff]],
    },
    Parser {
        name: "rdma-offers",
        parse: halay_verbs::fuzzing::offers,
        samples: &[b"\x01\x01a\x01\x01\x01\x07\0\x01\x01\x01\x01\xfd\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x05\x01\x02\0\
                     \x01\x01a\x01\x01\x01\x07\0\x01\x01\x01\x01\xfd\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x05\x01\x02\0\
                     \x01\0\0\0\0"],
    },
    Parser {
        name: "rdma-labels",
        parse: halay_verbs::fuzzing::labels,
        samples: &[&[0, 9, 0, 0, 1, 1, 0, 8, 0, 200, 2, 0, 0, 0, 255]],
    },
    Parser {
        name: "launchers",
        parse: fuzzing::launcher_replies,
        samples: &[b"cmd=a rc=0\nkvsname=b\ncmd=c\ncmd=d\ncmd=e\nvalue=1\nrc=0 value=f\ncmd=g\n"],
    },
    Parser {
        name: "status",
        parse: status,
        samples: &[include_bytes!("../samples/record-1.json")],
    },
    Parser {
        name: "hosts",
        parse: halay_launch::fuzzing::host_list,
        samples: &[
            b"a:2,b",
            b"me@n[01-04,7] slots=2 max_slots=4 port=22 # c\r\n[::1]:3 key=\"k y\"\n",
            b"a gpus=5,6-7 slots=3; b gpus=GPU-0123abcd",
        ],
    },
    Parser {
        name: "agent",
        parse: halay_launch::fuzzing::frames,
        samples: &[
            &[0, 1, 0, 0, 2, 1, 2, 2, 0, 1, 2, 0, 0, 0, 0, 1, 0],
            b"\0\x01\x03\x01\x07\x03why",
        ],
    },
    Parser {
        name: "agent_socket",
        parse: halay_launch::fuzzing::agent_socket_call,
        samples: &[
            b"pass 1 2 put port\ntext\n",
            b"pass 1 3 get port 0\n",
            b"pass 1 2 connect\n\"Alive\"\n{\"Ticket\":[1,\"abc\"]}\n{\"Ready\":null}\n",
        ],
    },
    Parser {
        name: "checkpoint",
        parse: halay::checkpoint::fuzz,
        samples: &[include_bytes!("../samples/version-1.halay"), include_bytes!("../samples/version-2.halay")],
    },
    Parser {
        name: "settings",
        parse: settings,
        samples: &[
            b"\x00 2 MiB",
            b"\x05[::1]:29400",
            b"\x0a40000-40007",
            b"\x0d1e9",
            b"\x11shm,tcp",
            b"\x190.5",
        ],
    },
    Parser {
        name: "tuning",
        parse: tuning,
        samples: &[include_bytes!("../samples/version-1.tuning")],
    },
    Parser {
        name: "filters",
        parse: filters,
        samples: &[b"\x00^docker0,l*,127.0.0.0/8", b"\x01^=ib0,lo:1", b"\x03lo,::1/128"],
    },
];

/// The messages that `bytes` begin with.
fn messages<T: DeserializeOwned>(mut bytes: &[u8]) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || {
        let (message, rest) = postcard::take_from_bytes(bytes).ok()?;
        bytes = rest;
        Some(message)
    })
}

/// As rank 8 of 10, which hears its parent and its child by turns.
fn census(bytes: &[u8]) -> bool {
    let mut census = Census::new(8, 10);
    let hear = |(word, from)| {
        census.handle_message(from, word, || Findings::of(8, [(0, None)].into_iter()))
    };
    messages(bytes).zip([0, 9].into_iter().cycle()).map(hear).count() > 0
}

/// As the root and as an inner node, each of which has submitted one call.
fn negotiation(bytes: &[u8]) -> bool {
    let mut accepted = false;
    for (rank, size, child) in [(0, 2, 1), (8, 10, 9)] {
        let operation = Operation::new(Kind::Allreduce, DType::F32);
        let request = Request::new(operation, Shapes::default());
        let mut coordinator = Coordinator::new(rank, size, 1 << 20, 2);
        coordinator.handle_submission(Arc::new(Entry { name: "".into(), request }), 0, 0);
        for message in messages::<halay_engine::Message>(bytes) {
            accepted |= coordinator.handle_message(child, message.clone()).is_ok()
                || rank > 0 && coordinator.handle_message(0, message).is_ok();
            match coordinator.poll_decision() {
                Some(Decision::Batch { calls, .. }) => {
                    calls.iter().for_each(|(entry, _)| _ = entry.request.sizes().count());
                }
                Some(Decision::Refusal(_, claims)) => {
                    halay_engine::explain_refusal(&claims, &Vec::from_iter(0..size), |rank| {
                        rank.to_string()
                    });
                }
                _ => {}
            }
        }
    }
    accepted
}

fn stripes(bytes: &[u8]) -> bool {
    [2, halay_transport::MAX_LANES]
        .map(|lanes| halay_transport::parse_stripes(bytes, lanes).is_ok())[0]
}

fn status(bytes: &[u8]) -> bool {
    let answer = |rank| Answer { rank, host: String::new(), status: Ok(bytes.into()) };
    Overview::new(vec![answer(0), answer(1)]).ranks[0].record.is_some()
}

/// The first byte picks the variable. One that names a file to read is left out.
fn settings(bytes: &[u8]) -> bool {
    let horovods = ["HOROVOD_FUSION_THRESHOLD", "HOROVOD_STALL_CHECK_DISABLE", "HOROVOD_LOG_LEVEL"];
    let names = SETTINGS.iter().map(|setting| setting.name).filter(|&name| name != "HALAY_TUNING");
    let Environment(variables) = variable(&Vec::from_iter(names.chain(horovods)), bytes);
    Settings::parse(variables).is_ok_and(|settings| {
        halay_engine::Heartbeats::new(settings.peer_timeout).inquiry_limit();
        !settings.agreed().is_empty()
    })
}

fn tuning(bytes: &[u8]) -> bool {
    text::decode(bytes).parse::<Tuning>().is_ok()
}

fn filters(bytes: &[u8]) -> bool {
    let names = [
        "HALAY_IFACE",
        "NCCL_SOCKET_IFNAME",
        "NCCL_SOCKET_FAMILY",
        "OMPI_MCA_btl_tcp_if_include",
        "OMPI_MCA_btl_tcp_if_exclude",
        "GLOO_SOCKET_IFNAME",
    ];
    fuzzing::filters(&variable(&names, bytes))
}

fn variable(names: &[&str], bytes: &[u8]) -> Environment {
    let (&which, value) = bytes.split_first().unwrap_or((&0, &[]));
    let name = names[usize::from(which) % names.len()];
    Environment(vec![(name.into(), String::from_utf8_lossy(value).into())])
}
