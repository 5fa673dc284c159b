//! `halay run`: what ranks are given, and what becomes of their output.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;
use std::thread;

use crate::harness::{HALAY, Running, finish, halay, isolated, ranks_of};

fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}

#[test]
fn every_spelling_of_the_rank_count_works() {
    for flag in ["-np 3", "-np3", "-np=3", "-n 3", "--num-proc 3", "--num-proc=3 --"] {
        let lines = finish(&mut halay(&format!("run {flag} echo hi"))).succeeded();
        assert_eq!(sorted(lines), ["[0] hi", "[1] hi", "[2] hi"], "{flag}");
    }
    let cores = thread::available_parallelism().unwrap().get();
    assert_eq!(finish(&mut halay("run echo hi")).succeeded().len(), cores);
}

#[test]
fn the_command_is_passed_on_byte_for_byte() {
    let mut command = halay("run -np 1 printf <%s> -np 4 -np5 -- --help -n --untagged");
    command.args([OsStr::new(""), OsStr::new("a  $b"), OsStr::from_bytes(b"\xff")]);
    let expected = "[0] <-np><4><-np5><--><--help><-n><--untagged><><a  $b><\\xff>";
    assert_eq!(finish(&mut command).succeeded(), [expected]);
    assert_eq!(finish(&mut halay("run -np 1 echo -- -np")).succeeded(), ["[0] -- -np"]);
}

#[test]
fn ranks_get_their_variables() {
    let script = "echo $HALAY_RANK/$HALAY_SIZE $HALAY_LOCAL_RANK/$HALAY_LOCAL_SIZE \
                  $PYTHONUNBUFFERED $OMP_NUM_THREADS $RAYON_NUM_THREADS";
    let share = (thread::available_parallelism().unwrap().get() / 2).max(1);
    let lines = sorted(finish(&mut ranks_of(2, script)).succeeded());
    assert_eq!(lines, [0, 1].map(|rank| format!("[{rank}] {rank}/2 {rank}/2 1 {share} {share}")));

    let own = [("PYTHONUNBUFFERED", "x"), ("OMP_NUM_THREADS", "77"), ("HALAY_RANK", "9")];
    let ended = finish(ranks_of(1, script).envs(own).env("RAYON_NUM_THREADS", "5"));
    assert_eq!(ended.succeeded(), ["[0] 0/1 0/1 x 77 5"]);
}

#[test]
fn each_attempt_is_counted_as_torchrun_counts_it() {
    let script = "echo $TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS \
                  $TORCHELASTIC_RUN_ID; [ $HALAY_RESTARTS = 1 ]";
    let lines = finish(halay("run -np 1 --max-restarts 2 sh -c").arg(script)).stdout;
    let run = lines[0].strip_prefix("[0] 0/2 halay-run-").unwrap();
    assert_eq!(lines[1..], [format!("[0] 1/2 halay-run-{run}")]);
}

#[test]
fn master_port_is_kept_for_its_job_unless_the_user_names_one() {
    let start = |flags: &str| {
        let mut command = halay(&format!("run -np 1 {flags} sh -c"));
        command.arg("echo $MASTER_ADDR:$MASTER_PORT; sleep 600").env("MASTER_PORT", "1");
        let job = Running::start(&mut command);
        let address: SocketAddr = job.stdout.next().unwrap()[4..].parse().unwrap();
        (job, address)
    };
    let (_first, address) = start("");
    let (port, ports) = (address.port(), format!("{}-{}", address.port() - 50, address.port()));
    let (_second, other) = start(&format!("-x HALAY_PORTS={ports}"));
    assert!((port - 50..port).contains(&other.port()), "{other} is not the next of {ports}");
    // As PyTorch does, the standard library asks for SO_REUSEADDR.
    let _store = TcpListener::bind(("0.0.0.0", port)).unwrap();
    TcpStream::connect(address).unwrap();
    assert_eq!(start("-x MASTER_ADDR=127.0.0.9 -x MASTER_PORT").1.to_string(), "127.0.0.9:1");
}

#[test]
fn only_rank_0_reads_stdin() {
    let mut job = Running::start(ranks_of(3, "cat; echo done").stdin(Stdio::piped()));
    let others = vec![job.stdout.next().unwrap(), job.stdout.next().unwrap()];
    assert_eq!(sorted(others), ["[1] done", "[2] done"]);
    job.child.stdin.take().unwrap().write_all(b"typed\n").unwrap();
    assert_eq!(job.finish().succeeded(), ["[0] typed", "[0] done"]);
}

#[test]
fn output_keeps_its_stream_and_its_bytes() {
    let done = finish(&mut ranks_of(1, r"printf 'a\377\r\nb\rc\nlast'; printf oops >&2"));
    assert_eq!(done.stdout, [r"[0] a\xff\r", r"[0] b\r[0] c", "[0] last"]);
    assert_eq!(done.stderr, ["[0] oops"]);
    assert_eq!(finish(&mut halay("run -np 2 --untagged echo hi")).succeeded(), ["hi", "hi"]);
}

#[test]
fn one_rank_never_draws_over_the_line_of_another() {
    let lines = finish(&mut ranks_of(2, r"printf '50%%\r'")).succeeded();
    assert_eq!(sorted(lines), [r"[0] 50%\r", r"[1] 50%\r"]);
}

#[test]
fn lines_stay_whole_and_in_order_when_both_streams_share_a_pipe() {
    let (reader, writer) = io::pipe().unwrap();
    let mut command = ranks_of(4, "seq -f 'out %g' 20000 & seq -f 'err %g' 20000 >&2; wait");
    let job = Running::start(command.stdout(writer.try_clone().unwrap()).stderr(writer));
    drop(command);
    let text = io::read_to_string(reader).unwrap();
    job.finish().succeeded();
    assert_eq!(text.lines().count(), 4 * 2 * 20_000);
    for start in (0..4).flat_map(|rank| [format!("[{rank}] out "), format!("[{rank}] err ")]) {
        let numbers = text.lines().filter_map(|line| line.strip_prefix(&start));
        assert!(numbers.map(|number| number.parse::<u32>().unwrap()).eq(1..=20_000));
    }
}

#[test]
fn a_closed_stdout_ends_the_ranks_that_write_to_it() {
    let (_, writer) = io::pipe().unwrap();
    finish(halay("run -np 2 yes").stdout(writer)).failed(141, "SIGPIPE");
}

#[test]
fn a_full_disk_is_reported_and_does_not_end_the_job() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let done = finish(halay("run -np 2 seq 100000").stdout(full)).failed(0, "No space left");
    assert_eq!(done.stderr.len(), 1);
}

#[test]
fn bad_usage_exits_with_2() {
    finish(&mut halay("run -np 0 true")).failed(2, "1..=65536");
    finish(&mut halay("run -np 65537 true")).failed(2, "1..=65536");
    finish(&mut halay("run -np two true")).failed(2, "two");
    finish(&mut halay("run -np 2")).failed(2, "COMMAND");
    finish(&mut halay("run --nonsense true")).failed(2, "--nonsense");
}

#[test]
fn a_program_that_cannot_start_is_named_once() {
    let done = finish(&mut halay("run -np 8 no-such-program")).failed(127, "\"no-such-program\"");
    assert_eq!(done.stderr.len(), 1);
    finish(&mut halay("run -np 2 /dev/null")).failed(126, "executable");
}

#[test]
fn the_soft_descriptor_limit_is_raised_and_the_hard_one_explained() {
    let under = |limit: &str| {
        let script = format!("ulimit {limit} 64 && exec \"$0\" run -np 64 echo hi");
        finish(isolated("sh").args(["-c", &script, HALAY]))
    };
    assert_eq!(under("-Sn").succeeded().len(), 64);
    assert!(under("-n").failed(1, "ulimit -Hn").stdout.is_empty());
}

#[test]
fn statuses_survive_a_parent_that_ignores_sigchld() {
    let script = "trap '' CHLD; exec \"$0\" run -np 2 \"$1\"";
    finish(isolated("bash").args(["-c", script, HALAY, "false"])).failed(1, "status 1");
    finish(isolated("bash").args(["-c", script, HALAY, "./absent"])).failed(127, "absent");
}
