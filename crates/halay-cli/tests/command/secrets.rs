//! Who can learn a job's secret, and the user's credentials.

use std::os::unix::process::CommandExt;
use std::{env, fs};

use rustix::process::geteuid;

use crate::harness::{HALAY, Running, finish, isolated, ranks_of};

const BENCH: &str = "bench allreduce --sizes 8 -n 1 --repeats 1 --json";

#[test]
fn ranks_meet_again_and_again_with_no_secret_in_their_environment() {
    let script = format!(
        "! env | grep -E '^HALAY_(SECRET|COORDINATOR)' && \"$0\" {BENCH} && \"$0\" {BENCH}"
    );
    let outer = ["HALAY_SECRET", "HALAY_SECRET_FILE", "HALAY_COORDINATOR"].map(|name| (name, "@x"));
    let rows = finish(ranks_of(3, &script).arg(HALAY).envs(outer)).succeeded();
    assert_eq!(rows.iter().filter(|row| row.contains("\"ranks\":3,")).count(), 2, "{rows:?}");
}

#[test]
fn another_user_cannot_join_with_a_ranks_environment() {
    if !geteuid().is_root() {
        return eprintln!("skipped: only root can start a process as another user");
    }
    let script =
        format!("[ $HALAY_RANK = 0 ] && exec \"$0\" {BENCH}; echo $HALAY_COURIER; sleep 600");
    let job = Running::start(ranks_of(2, &script).arg(HALAY));
    let address = job.stdout.next().unwrap().split_off(4);

    // That user may not be let into the directory of the build.
    let program = fs::File::open(HALAY).unwrap();
    let mut stranger = isolated("/proc/self/fd/0");
    stranger.stdin(program).uid(65534).gid(65534).current_dir(env::temp_dir());
    stranger.envs([("HALAY_RANK", "1"), ("HALAY_SIZE", "2"), ("HALAY_LOCAL_SIZE", "2")]);
    stranger.env("HALAY_COURIER", address).args(BENCH.split(' '));
    finish(&mut stranger).failed(1, "runs as another user than the job does");
}
