//! Ranks started by hand, and processes that do not belong.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener};
use std::time::Duration;
use std::{fs, thread};

use halay::{Builder, ErrorKind, Op, Rendezvous};

use crate::job::{Job, Rank, as_rank, assert_says, given};

fn count_ranks() {
    count_ranks_of(Builder::new());
}

fn count_ranks_of(builder: Builder) {
    match builder.init() {
        Ok(world) => {
            let mut ranks = 1u32;
            world.allreduce(&mut ranks, Op::Sum).unwrap();
            eprintln!("rank {} counted {ranks}", world.rank());
        }
        Err(error) => eprintln!("failed {:?} {:?}: {error}", error.kind(), error.rank()),
    }
}

/// A free port on a loopback address of its own, where no other test's socket can take it.
pub fn free_address() -> SocketAddr {
    let host = [127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255)];
    TcpListener::bind(SocketAddr::from((host, 0))).unwrap().local_addr().unwrap()
}

pub fn connect_once_listening(address: SocketAddr) -> TcpStream {
    let attempt = || TcpStream::connect(address).inspect_err(|_| thread::yield_now()).ok();
    std::iter::repeat_with(attempt).take(10_000_000).flatten().next().unwrap()
}

#[test]
fn with_no_launcher_a_process_is_rank_0_of_1() {
    as_rank(|| {
        let world = Builder::new().set("HALAY_RANK", "").init().unwrap();
        assert_eq!(
            [world.rank(), world.size(), world.local_rank(), world.local_size()],
            [0, 1, 0, 1]
        );
    });
    Job::new(1).set("HALAY_SIZE", "").set("HALAY_COORDINATOR", "").succeed();
}

#[test]
fn ranks_start_in_reverse_order_and_one_job_follows_another() {
    as_rank(|| {
        eprintln!("starting");
        count_ranks();
        count_ranks();
    });
    let job = Job::new(4).set("HALAY_COORDINATOR", free_address());
    let start = |rank| {
        let mut rank = job.start_rank(rank);
        rank.await_line("starting");
        rank
    };
    for rank in [3, 2, 1, 0].map(start) {
        assert_eq!(rank.succeed().matches("counted 4").count(), 2);
    }
}

#[test]
fn a_rank_that_never_starts_is_named() {
    as_rank(count_ranks);
    // Whoever runs out of time first, all hear the same.
    for impatient in [0, 1] {
        let job = Job::new(3).set("HALAY_LOG", "off");
        let start = |rank| {
            job.clone()
                .set("HALAY_START_TIMEOUT", if rank == impatient { 3 } else { 0 })
                .start_rank(rank)
        };
        for rank in [start(0), start(1)] {
            assert_says(rank.succeed(), "failed Start Some(2): rank 2 did not arrive");
        }
    }
    let lonely = Job::new(2).set("HALAY_START_TIMEOUT", 0.2).start_rank(1).succeed();
    assert_says(&lonely, "failed Start Some(0): rank 1 (");
    assert_says(&lonely, "cannot reach rank 0 at @");
    assert_says(&lonely, "Connection refused");
}

#[test]
fn under_halay_run_a_rank_that_never_calls_init_is_blamed() {
    as_rank(count_ranks);
    let name = format!("halay-test-{}", fastrand::u64(..));
    let agent = net::SocketAddr::from_abstract_name(&name).unwrap();
    let agent = UnixListener::bind_addr(&agent).unwrap();
    let job = Job::new(3).set("HALAY_COORDINATOR", "").set("HALAY_SECRET", "");
    let job = job.set("HALAY_COURIER", format!("{name}:pass")).set("HALAY_LOCAL_SIZE", 3);

    let first = job.clone().set("HALAY_START_TIMEOUT", 2).start_rank(0);
    let (call, _) = agent.accept().unwrap();
    assert_eq!(BufReader::new(&call).lines().take(2).count(), 2);
    (&call).write_all(b"ok\n").unwrap();
    drop(call);
    let second = job.set("HALAY_START_TIMEOUT", 0.2).start_rank(1);
    for (rank, expected) in [(first, "Some(1): ranks 1"), (second, "Some(0): rank 0")] {
        let said = rank.succeed();
        assert_says(&said, &format!("failed Start {expected}"));
        assert!(said.contains("did not arrive") && !said.contains("HALAY_COORDINATOR"), "{said}");
    }
}

/// Two ranks that meet through the file `STORE`, which counts as open if `IS_OPEN` is 1.
struct FileStore;

impl Rendezvous for FileStore {
    fn place(&self) -> (usize, usize) {
        (given("HALAY_RANK").parse().unwrap(), 2)
    }

    fn share(&self, ticket: Option<&str>) -> io::Result<String> {
        let (path, draft) = (given("STORE"), given("STORE") + ".new");
        if let Some(ticket) = ticket {
            fs::write(&draft, ticket).and_then(|()| fs::rename(&draft, &path))?;
        }
        loop {
            match fs::read_to_string(&path) {
                Ok(ticket) => break Ok(ticket).inspect(|_| eprintln!("has a ticket")),
                Err(_) => thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    fn is_open_store(&self) -> bool {
        given("IS_OPEN") == "1"
    }

    fn is_on_one_host(&self) -> bool {
        true
    }
}

#[test]
fn a_ticket_admits_nobody_who_lacks_the_secret_or_the_key() {
    as_rank(|| count_ranks_of(Builder::new().rendezvous(FileStore)));
    for (is_open, name) in [(0, "HALAY_SECRET"), (1, "HALAY_SECRET"), (1, "HOME")] {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name).display().to_string();
        let job = Job::new(2).set("HALAY_SECRET", "").set("STORE", path("store"));
        let job = job.set("IS_OPEN", is_open).set(name, path("own"));
        let first = job.start_rank(0);
        let stranger = job.clone().set(name, path("other")).start_rank(1).succeed();
        assert_says(&stranger, "the secrets differ");
        assert_says(&stranger, "copy ~/.halay/key");
        for rank in [job.start_rank(1), first] {
            assert_says(rank.succeed(), "counted 2");
        }
    }
}

#[test]
fn the_ticket_of_an_earlier_attempt_is_passed_over() {
    as_rank(|| count_ranks_of(Builder::new().rendezvous(FileStore)));
    let folder = tempfile::tempdir().unwrap();
    let job = Job::new(2).set("IS_OPEN", 1).set("STORE", folder.path().join("store").display());
    job.succeed();
    let mut early = job.start_rank(1);
    early.await_line("has a ticket");
    for rank in [job.start_rank(0), early] {
        assert_says(rank.succeed(), "counted 2");
    }
}

#[test]
fn strangers_are_refused_and_the_job_goes_on() {
    as_rank(count_ranks);
    let address = free_address();
    let job = Job::new(3).set("HALAY_COORDINATOR", address);
    let coordinator = job.start_rank(0);

    let _silent: Vec<_> = (0..300).map(|_| connect_once_listening(address)).collect();
    connect_once_listening(address).write_all(b"GET /healthz HTTP/1.1\r\n\r\n").unwrap();
    connect_once_listening(address).write_all(&[0xff; 200]).unwrap();
    let intruder = |name, value| job.clone().set(name, value).start_rank(1).succeed();
    assert_says(intruder("HALAY_SECRET", "another"), "the secrets differ");
    assert_says(intruder("HALAY_SIZE", "4"), "has HALAY_SIZE=4 but rank 0 has 3");
    assert_says(job.start_rank(0).succeed(), "only one process may be rank 0");

    // Of two processes that claim rank 1, the later is turned away.
    let (mut coordinator, twins) = (coordinator, [job.start_rank(1), job.start_rank(1)]);
    coordinator.await_line("is taken");
    assert_says(job.start_rank(2).succeed(), "counted 3");
    let outputs = twins.map(Rank::succeed).concat();
    assert_says(&outputs, "rank 1 counted 3");
    assert_says(&outputs, "give each process its own HALAY_RANK");
    assert_says(coordinator.succeed(), "counted 3");
}

#[test]
fn settings_that_must_agree_are_checked() {
    as_rank(count_ranks);
    let job = Job::new(3);
    let ranks =
        [job.start_rank(0), job.clone().set("HALAY_ALGO", "Ring").start_rank(1), job.start_rank(2)];
    for rank in ranks {
        assert_says(
            rank.succeed(),
            "ranks disagree on HALAY_ALGO: auto on ranks 0, 2; ring on rank 1",
        );
    }
}

#[test]
fn bad_settings_are_refused_and_misspelt_ones_reported() {
    as_rank(count_ranks);
    assert_says(
        &Job::new(1).set("HALAY_ALGO", "fast").succeed()[0],
        "failed Setting None: HALAY_ALGO=\"fast\"",
    );
    let output = &Job::new(1).set("HALAY_ALOG", "ring").succeed()[0];
    assert_says(output, "halay: warning: HALAY_ALOG is not a setting");
    assert_says(output, "counted 1");
    assert_eq!(Builder::new().set("ALGO", "ring").init().unwrap_err().kind(), ErrorKind::Setting);
}

#[test]
fn a_job_on_one_host_listens_on_loopback_alone() {
    as_rank(|| {
        let world = halay::init().unwrap();
        let target = |entry: std::io::Result<fs::DirEntry>| fs::read_link(entry.ok()?.path()).ok();
        let own: Vec<_> = fs::read_dir("/proc/self/fd").unwrap().filter_map(target).collect();
        let tables = ["tcp", "tcp6"]
            .map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
        for row in tables.concat().lines().map(|line| line.split_whitespace().collect::<Vec<_>>()) {
            if row[3] == "0A" && own.contains(&format!("socket:[{}]", row[9]).into()) {
                eprintln!("listens at {}", row[1]);
            }
        }
        world.barrier().unwrap();
    });
    for output in Job::new(2).set("HALAY_TRANSPORT", "tcp").succeed() {
        assert!(
            !output.is_empty()
                && output.lines().all(|line| line.starts_with("listens at 0100007F:")),
            "{output}"
        );
    }
}

#[test]
fn a_horovod_variable_with_no_effect_is_reported_once() {
    as_rank(|| halay::init().unwrap().barrier().unwrap());
    let said = Job::new(3).set("HOROVOD_CYCLE_TIME", 5).succeed().concat();
    assert_eq!(said, "halay: warning: these have no effect in Halay: HOROVOD_CYCLE_TIME\n");
}
