//! An elastic job's hosts come and go.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::trainee::as_trainee;
use super::{Group, Site, await_remark, count};
use crate::harness::{PATIENCE, finish, halay};

#[test]
fn it_waits_for_hosts_grows_to_its_limit_and_moves_house() {
    as_trainee();
    let site = Site::offering("");
    let job =
        site.start("--min-np 2 --max-np 3 DISCOVER --slots-per-host 2 --output-filename logs");
    await_remark(&job, "waiting for 2 slots; the script offers 0");
    site.offer("127.0.0.2");
    let first = Group::of(2, &job);
    let retired = first.process(0);

    site.offer("127.0.0.3 127.0.0.2 127.0.0.2");
    let grown = Group::of(3, &job);
    assert_eq!((&grown.pids[..2], &grown.tags[..]), (&first.pids[..], &[0, 1, 2][..]));

    site.offer("a=b");
    await_remark(&job, "in its output, line 1: \"a=b\": a host must come first; the hosts stay");
    site.offer("127.0.0.4");
    let moved = Group::of(2, &job);
    assert!(moved.tags == [3, 4] && moved.step > grown.step && grown.step > 0);
    assert!(retired.ends_within(PATIENCE));
    assert_eq!(count(&site.finish(job, 2).stderr, "no new worker"), 0);
    assert!(fs::read_to_string(site.path("logs/rank.4/stdout")).unwrap().contains("finished"));
}

#[test]
fn a_host_whose_login_fails_cools_down_while_the_others_train() {
    as_trainee();
    let site = Site::offering("");
    let mut command = halay("run --min-np 1 -H a,down,b --blacklist-cooldown-range 600 600 --rsh");
    command.arg("sh -c '[ $0 != down ] && exec \"$@\"'").args(site.command("").get_args().skip(5));
    let job =
        crate::harness::Running::start(command.env("TEST_AS_RANK", "1").current_dir(site.path("")));
    assert_eq!(Group::of(2, &job).tags, [0, 2]);
    let said = site.finish(job, 2).stderr;
    assert_eq!(count(&said, "halay: down: the login failed"), 1, "{said:#?}");
    assert_eq!(count(&said, "halay: down gets no new worker for 600.0 s"), 1, "{said:#?}");
}

#[test]
fn a_script_that_fails_at_first_is_refused() {
    let site = Site::offering("");
    fs::write(site.path("my hosts"), "#!/bin/sh\necho no credentials >&2; exit 3").unwrap();
    fs::set_permissions(site.path("my hosts"), fs::Permissions::from_mode(0o755)).unwrap();
    for (script, code, text) in [
        ("my hosts", 2, "it exited with status 3: no credentials"),
        ("yes", 2, "it printed over 8 MiB"),
        ("echo a; echo b slots=two", 2, "line 2: \"slots=two\""),
        ("echo localhost", 1, "the job needs 2 ranks"),
    ] {
        let mut command = halay("run -np 2 --host-discovery-script");
        command.args([script, "--elastic-timeout", if code == 1 { "1" } else { "0" }, "true"]);
        finish(command.current_dir(site.path(""))).failed(code, text);
    }
}
