//! `halay run` on several hosts, where a login is only a fresh shell on this one. The hosts suite
//! has the cases that need sshd or a network.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use tempfile::TempDir;

use crate::harness::{HALAY, PATIENCE, Process, Running, finish, halay, isolated};

/// The home directory of every host.
struct Home(TempDir);

impl Home {
    /// A login runs `profile`, with its host in `$0`, and then the remote command.
    fn with_profile(profile: &str) -> Self {
        let home = Home(TempDir::new().unwrap());
        fs::write(home.path().join("profile"), profile).unwrap();
        home
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn launch(&self, arguments: &str) -> Command {
        let login = format!(
            "env -i -C {0} HOME={0} PATH=/usr/bin:/bin sh -c '. ./profile; exec \"$@\"'",
            self.path().display()
        );
        let mut command = halay(arguments);
        command.args(["--rsh", &login]);
        command
    }

    fn run(&self, flags: &str, script: &str) -> Command {
        let mut command = self.launch(&format!("run {flags}"));
        command.args(["sh", "-c", script, HALAY]);
        command
    }

    /// A `sha256sum` that knows no file, so that Halay seems to be missing.
    fn without_halay(profile: &str) -> Self {
        let home = Home::with_profile(&format!("PATH=$HOME:$PATH; {profile}"));
        symlink("/bin/false", home.path().join("sha256sum")).unwrap();
        home
    }
}

fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}

#[test]
fn ranks_fill_the_hosts_in_order() {
    let home = Home::with_profile("export WHERE=$0");
    let script = "echo $WHERE $HALAY_RANK/$HALAY_SIZE $HALAY_LOCAL_RANK/$HALAY_LOCAL_SIZE";
    let lines = finish(&mut home.run("-np 4 -H far:2,localhost,n[8-9]:2", script)).succeeded();
    let expected = ["[0] far 0/4 0/2", "[1] far 1/4 1/2", "[2] 2/4 0/1", "[3] n8 3/4 0/1"];
    assert_eq!(sorted(lines), expected);
    finish(&mut home.run("-np 4 -H far:2,near:1", "true")).failed(2, "3 slots");
}

#[test]
fn the_environment_is_forwarded_less_what_is_this_hosts() {
    let home = Home::with_profile("export OWN=login");
    let script = "echo $OWN $PLAIN ${CUDA_VISIBLE_DEVICES-no} $DISPLAY $NEW ${PMI_SIZE-no}";
    let mut command = home.run("-H localhost,far -x DISPLAY -x NEW=a=b", script);
    command.envs([
        ("PLAIN", "p"),
        ("CUDA_VISIBLE_DEVICES", "3"),
        ("DISPLAY", ":1"),
        ("PMI_SIZE", "9"),
    ]);
    assert_eq!(
        sorted(finish(&mut command).succeeded()),
        ["[0] p 3 :1 a=b no", "[1] login p no :1 a=b no"]
    );
}

#[test]
fn ranks_get_torchruns_variables_and_no_stale_ones() {
    let home = Home::with_profile("export RANK=8 MASTER_ADDR=login");
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE \
                  $ROLE_RANK/$ROLE_WORLD_SIZE $TORCHELASTIC_USE_AGENT_STORE $MASTER_ADDR";
    let mut command = home.run("-H far:2,localhost,near -x HALAY_IFACE=lo", script);
    command.envs(["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"].map(|name| (name, "9")));
    command.env("TORCHELASTIC_USE_AGENT_STORE", "True");
    let places = ["0/4 0/2 0/3 0/4", "1/4 1/2 0/3 1/4", "2/4 0/1 1/3 2/4", "3/4 0/1 2/3 3/4"];
    let expected =
        (0..).zip(places).map(|(rank, place)| format!("[{rank}] {place} False 127.0.0.1"));
    assert_eq!(sorted(finish(&mut command).succeeded()), Vec::from_iter(expected));

    let lines = finish(&mut home.run("-H far --min-np 1", "echo $WORLD_SIZE")).succeeded();
    assert!(lines[0].starts_with("[0] none, since this job is elastic"), "{lines:?}");
}

#[test]
fn credentials_stay_on_this_host_unless_they_are_named() {
    let home = Home::with_profile("");
    let script =
        "echo $AWS_ACCESS_KEY_ID $HF_TOKEN $db_password $INDEX $WANDB_API_KEY $MAX_TOKENS $URL";
    let mut command = home.run("-H localhost,a,b -x WANDB_API_KEY", script);
    command.envs([
        ("AWS_ACCESS_KEY_ID", "1"),
        ("HF_TOKEN", "2"),
        ("db_password", "3"),
        ("INDEX", "s://u:p@h"),
        ("WANDB_API_KEY", "4"),
        ("MAX_TOKENS", "5"),
        ("URL", "s://u@h:1/a:b@c"),
    ]);
    let (done, shared) = (finish(&mut command), "4 5 s://u@h:1/a:b@c");
    let expected =
        [format!("[0] 1 2 3 s://u:p@h {shared}"), format!("[1] {shared}"), format!("[2] {shared}")];
    let done = done.failed(0, "get them: AWS_ACCESS_KEY_ID, HF_TOKEN, INDEX, db_password; -x NAME");
    assert_eq!((done.stderr.len(), sorted(done.stdout)), (1, expected.into()));
}

#[test]
fn every_rank_of_a_host_sees_all_of_its_gpus() {
    let home = Home::with_profile("export CUDA_VISIBLE_DEVICES=9");
    let hostfile = home.path().join("hosts");
    fs::write(&hostfile, "localhost:2\r\nfar gpus=0-1, 3 slots=2\r\nnear\r\n").unwrap();
    let flags = format!("--hostfile {} --gpus 5,6", hostfile.display());
    let lines = finish(&mut home.run(&flags, "echo $CUDA_VISIBLE_DEVICES")).succeeded();
    assert_eq!(sorted(lines), ["[0] 5,6", "[1] 5,6", "[2] 0,1,3", "[3] 0,1,3", "[4] 5,6"]);
    finish(&mut home.run("-np 1 --gpus all", "true")).failed(2, "--gpus all: GPUs are numbers");
}

#[test]
fn a_job_under_nohup_outlives_its_terminal() {
    let (home, flags) =
        (Home::with_profile(""), OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC);
    let terminal = openpt(flags).unwrap();
    unlockpt(&terminal).unwrap();
    let launch =
        home.run("-H localhost,far", "echo $$; until [ -e \"$FLAG\" ]; do sleep 0.05; done");
    let mut command = isolated("setsid");
    command
        .args(["-wc", "sh", "-c", "exec 3<&0; exec nohup \"$@\" </dev/null", "sh", HALAY])
        .args(launch.get_args());
    command
        .env("FLAG", home.path().join("flag"))
        .stdin(ioctl_tiocgptpeer(&terminal, flags).unwrap());
    let job = Running::start(&mut command);
    let ranks = job.announced(2);
    // The kernel sends SIGHUP as the terminal closes.
    drop(terminal);
    assert!(!ranks[1].ends_within(Duration::from_millis(300)));
    fs::write(home.path().join("flag"), "").unwrap();
    job.finish().succeeded();
}

#[test]
fn a_rank_may_run_one_program_after_another() {
    let home = Home::with_profile("");
    let script =
        "for i in 1 2 3; do \"$0\" bench allreduce --sizes 8 -n 1 --repeats 1 --json || exit; done";
    let mut command = home.run("-H a:2,b", script);
    let rows = finish(command.env("HALAY_IFACE", "lo")).succeeded();
    assert_eq!(rows.iter().filter(|row| row.contains("\"ranks\":3,")).count(), 3, "{rows:?}");
}

#[test]
fn nobody_waits_for_a_rank_0_that_has_ended() {
    let home = Home::with_profile("");
    let mut command = home.run("-H a,b", "[ $HALAY_RANK = 0 ] || exec \"$0\" bench allreduce");
    finish(&mut command).failed(1, "rank 0 has ended");
}

#[test]
fn stdin_reaches_a_rank_0_elsewhere_and_its_output_comes_back_whole() {
    let home = Home::with_profile("");
    let mut job = Running::start(home.run("-H a,b --untagged", "cat").stdin(Stdio::piped()));
    let lines: Vec<_> = (0..200_000).map(|number| number.to_string()).collect();
    job.child.stdin.take().unwrap().write_all(lines.join("\n").as_bytes()).unwrap();
    assert!(job.finish().succeeded() == lines);
}

#[test]
fn a_reader_that_stalls_does_not_hide_a_failure_elsewhere() {
    let (home, (mut reader, writer)) = (Home::with_profile(""), io::pipe().unwrap());
    let mut command = home.run("-H a:2", "echo $$ > \"$HOME/$HALAY_RANK\"; exec yes");
    let job = Running::start(command.stdout(writer));
    drop(command);
    let mut text = vec![0; 1 << 20];
    while !["0", "1"]
        .iter()
        .all(|rank| fs::read(home.path().join(rank)).is_ok_and(|pid| !pid.is_empty()))
    {
        reader.read_exact(&mut text).unwrap();
    }
    let process =
        |rank| Process::named_by(fs::read_to_string(home.path().join(rank)).unwrap().trim());
    let (victim, survivor) = (process("1"), process("0"));
    victim.signal(Signal::USR1);
    assert!(survivor.ends_within(PATIENCE));
    io::copy(&mut reader, &mut io::sink()).unwrap();
    job.finish().failed(138, "rank 1 (a) failed first");
}

#[test]
fn log_files_hold_each_ranks_own_bytes() {
    let home = Home::with_profile("");
    let flags = format!(
        "-H localhost:10,far -prefix-timestamp --output-filename {}",
        home.path().display()
    );
    let done = finish(&mut home.run(&flags, "echo out $HALAY_RANK; printf err >&2"));
    let log = |name| fs::read_to_string(home.path().join(name)).unwrap();
    assert_eq!(
        [log("rank.03/stdout"), log("rank.10/stdout"), log("rank.10/stderr")],
        ["out 3\n", "out 10\n", "err"]
    );
    let line = done.stdout.iter().find_map(|line| line.strip_suffix(" [10] out 10")).unwrap();
    assert_eq!((line.len(), line.matches(':').count()), ("Thu Jan  1 00:00:00 1970".len(), 2));
    finish(&mut halay("run -np 1 --output-filename /dev/null true"))
        .failed(1, "/dev/null/rank.0/stdout");
}

#[test]
fn a_copy_goes_to_a_private_directory_that_is_no_link() {
    let home = Home::without_halay("export TMPDIR=$HOME; umask 002");
    fs::create_dir_all(home.path().join(".cache/elsewhere")).unwrap();
    symlink("elsewhere", home.path().join(".cache/halay")).unwrap();
    assert_eq!(finish(&mut home.run("-H a", "umask")).succeeded(), ["[0] 0002"]);
    assert_eq!(fs::read_dir(home.path().join(".cache/elsewhere")).unwrap().count(), 0);
    let cache = home.path().join(format!("halay-{}", rustix::process::getuid().as_raw()));
    assert_eq!(fs::metadata(&cache).unwrap().permissions().mode() & 0o777, 0o700);
    let copies: Vec<_> = fs::read_dir(cache).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(
        copies.len() == 1 && fs::read(copies[0].join("halay")).unwrap() == fs::read(HALAY).unwrap()
    );
}

#[test]
fn another_kind_of_host_needs_a_halay_of_its_own() {
    let home = Home::without_halay("");
    let install = |name: &str, script: &str| {
        // Written by a child, since a file that a sibling thread's fork holds open cannot be run.
        let write = "printf '#!/bin/sh\\n%s\\n' \"$1\" > \"$0\"; chmod +x \"$0\"";
        let mut command = Command::new("sh");
        assert!(
            command
                .args(["-c", write])
                .arg(home.path().join(name))
                .arg(script)
                .status()
                .unwrap()
                .success()
        );
    };
    install("uname", "echo other");
    finish(&mut home.run("-H a", "true")).failed(1, "it is other, and").failed(1, "install");
    install("halay", "echo halay-agent speaks 99");
    finish(&mut home.run("-H a", "true")).failed(1, "protocol \"99\", and this one 4");
    install("halay", &format!("exec {HALAY} \"$@\""));
    finish(&mut home.run("-H a", "true")).succeeded();
}

#[test]
fn every_login_that_fails_is_named_and_no_rank_starts() {
    // Once one has failed, the others have little time left, so `b` waits for `c`.
    let home = Home::with_profile(
        "case $0 in
            b) until [ -e full ]; do sleep 0.05; done; echo 'no entry' >&2; exit 3;;
            c) yes | head -c 1048000; touch full; yes;;
        esac",
    );
    let done = finish(&mut home.run("-H a,b,c", "echo started"));
    let done = done
        .failed(1, "halay: b: the login failed: no entry;")
        .failed(1, "halay: c: the login printed over 1 MiB");
    assert!(done.stdout.is_empty() && done.stderr.len() == 2, "{done:?}");

    let home = Home::with_profile("cat > /dev/null");
    finish(&mut home.run("-H a --start-timeout 0.2", "true")).failed(1, "no shell within 200ms");
    finish(&mut halay("run -H a --rsh ./absent true")).failed(1, "cannot run \"./absent\"");
}

#[test]
fn a_dry_run_shows_the_plan_and_no_inherited_value() {
    let mut command = halay("run --dry-run -p 22 -x TOKEN -x MODE=fast --rsh");
    command.args(["go '{host}' --", "-H", "localhost:2,ann@b port=2201,c", "echo", "a b"]);
    let expected = [
        "command: echo 'a b'",
        "variable TOKEN: inherited",
        "variable MODE: fast",
        "ranks 0-1 on localhost: this host",
        "rank 2 on b: go ann@b -- -p 2201 /bin/sh",
        "rank 3 on c: go c -- -p 22 /bin/sh",
    ];
    assert_eq!(finish(command.env("TOKEN", "sesame")).succeeded(), expected);
}

#[test]
fn a_benchmark_launches_itself_on_hosts_that_share_a_home() {
    let home = Home::without_halay("");
    let mut command = home
        .launch("bench allreduce -H n[1-6] -x HALAY_IFACE=lo --sizes 8 -n 1 --repeats 1 --json");
    assert!(finish(&mut command).succeeded()[0].contains("\"ranks\":6,"));
    finish(&mut halay("bench allreduce --ssh-port 22")).failed(2, "need -np, -H or --hostfile");
}

/// With the variables of a Slurm job on two nodes. The hosts suite has a real Slurm.
fn in_allocation(arguments: &str) -> Command {
    let mut command = halay(arguments);
    let job = [("JOB_ID", "7"), ("JOB_NODELIST", "n[08-09]"), ("TASKS_PER_NODE", "4(x2)")];
    command.envs(job.map(|(name, value)| (format!("SLURM_{name}"), value)));
    command
}

#[test]
fn a_slurm_allocation_gives_the_hosts_unless_a_flag_does() {
    for (flags, last_line) in [
        ("", "ranks 4-7 on n09: srun "),
        ("-np 2", "rank 1 on n09: srun "),
        ("-np 16 --rsh rsh", "ranks 8-15 on n09: rsh n09"),
        ("-H localhost:2", "on localhost: this host"),
        ("-H far --rsh srun", "rank 0 on far: srun "),
        ("--min-np 2 --max-np 64", "on n08:4,n09:4"),
        ("--max-np 4", "on n08:2,n09:2"),
        ("--min-np 2 --slots-per-host 3", "on n08:3,n09:3"),
        ("--host-discovery-script list", "on the hosts that"),
    ] {
        let lines = finish(&mut in_allocation(&format!("run --dry-run {flags} true"))).succeeded();
        assert!(lines.last().unwrap().contains(last_line), "{flags}: {lines:#?}");
    }
}

#[test]
fn an_allocation_that_cannot_be_used_is_an_error() {
    let run = |name, value| finish(in_allocation("run true").env(name, value));
    run("SLURM_TASKS_PER_NODE", "4").failed(2, "does not describe 2 nodes; give -H");
    run("SLURM_HET_SIZE", "2").failed(2, "heterogeneous");
    run("PATH", "/nowhere").failed(1, "-H localhost:N");
}
