//! Many real processes, with few descriptors.

use std::{env, fs, thread};

use halay::Op;

use crate::harness::{HALAY, finish, isolated, ranks_of};

const RANKS: usize = 256;

#[test]
fn hundreds_of_ranks_reduce_within_1024_descriptors_over_few_links() {
    if env::var_os("HALAY_RANK").is_some() {
        return reduce_and_count();
    }
    let script = format!("ulimit -n 1024 && exec \"$0\" run -np {RANKS} \"$@\"");
    let mut command = isolated("sh");
    command.args(["-c", &script, HALAY]).arg(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    // So many ranks on a few busy cores may well miss heartbeats.
    let lines = finish(command.env("HALAY_PEER_TIMEOUT", "0")).succeeded();
    let most = |what: &str| {
        let count = |line: &String| line.split_once(what)?.1.parse::<usize>().ok();
        let counts = Vec::from_iter(lines.iter().filter_map(count));
        assert_eq!(counts.len(), RANKS, "{lines:#?}");
        counts.into_iter().max().unwrap()
    };
    let (links, descriptors) = (most("links: "), most("descriptors: "));
    eprintln!("at most {links} links and {descriptors} descriptors");
    // Small and large calls take different schedules, with 7 peers in 3 doublings or 2 in each.
    let doublings = RANKS.ilog2() as usize;
    assert!((doublings..=4 * doublings).contains(&links), "{links} links");
    assert!(descriptors <= 12 * doublings, "{descriptors} descriptors");
}

fn reduce_and_count() {
    let world = halay::init().unwrap();
    let (own, total) = (world.rank() as u32, (RANKS * (RANKS - 1) / 2) as u32);
    for count in [1, 1 << 16] {
        let mut data = vec![own; count];
        world.allreduce(&mut data, Op::Sum).unwrap();
        assert!(data == vec![total; count]);
    }
    // Each link is one mapping. No rank opens more until all have counted.
    println!(
        "links: {}",
        fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:halay").count()
    );
    world.allreduce(&mut 0u32, Op::Sum).unwrap();
    assert_eq!(world.submit("w").allreduce(own, Op::Sum).unwrap().wait().unwrap(), total);
    println!("descriptors: {}", fs::read_dir("/proc/self/fd").unwrap().count());
    // Nor does any leave, after which its children would attach to another.
    world.allreduce(&mut 0u32, Op::Sum).unwrap();
}

/// Other launchers leave the limit as it is.
#[test]
fn rank_0_raises_its_soft_limit_to_meet_all_ranks_and_explains_the_hard_one() {
    let under = |limit: &str| {
        let script = format!(
            "[ $HALAY_RANK = 0 ] && ulimit {limit} 24; exec \"$0\" bench barrier -n 1 --repeats 1"
        );
        finish(ranks_of(24, &script).arg(HALAY))
    };
    under("-Sn").succeeded();
    under("-n").failed(1, "descriptors to start 24 ranks, and the hard limit is 24");
}
