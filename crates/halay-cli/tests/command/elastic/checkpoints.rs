//! An elastic job stays one run, whichever worker writes its checkpoints.

use std::path::Path;
use std::{fs, process};

use halay::checkpoint::{Checkpoints, Snapshot};

use super::trainee::as_trainee_with;
use super::{Group, Site};

#[test]
fn newcomers_on_other_hosts_go_on_with_the_runs_checkpoints() {
    as_trainee_with(|member, training| {
        // Each worker has a disk of its own, under a name that no other knows.
        let disk = Path::new("disks").join(process::id().to_string());
        let shared = "best".into();
        [disk, shared]
            .iter()
            .try_for_each(|to| Checkpoints::new(to).save(member.world(), training))?;
        Ok(())
    });
    let site = Site::offering("127.0.0.2:2");
    let job = site.start("--min-np 1 DISCOVER --blacklist-cooldown-range 600 600 -x SAVES=latest");
    Group::of(2, &job).kill(0);
    Group::of(1, &job);
    site.offer("127.0.0.3");
    let moved = Group::of(1, &job);
    assert_eq!(moved.tags, [2]);
    site.finish(job, 1);

    let disks = fs::read_dir(site.path("disks")).unwrap().map(|disk| disk.unwrap().path());
    let disks = Vec::from_iter(disks);
    assert_eq!(disks.len(), 3);
    halay::testing::run(3, |world| {
        let steps = [&disks[world.rank()], &site.path("best"), &site.path("latest")].map(|from| {
            let mut state = Snapshot::default();
            assert_eq!(Checkpoints::new(from).load(world, &mut state), Ok(true));
            state.value::<u64>("step").unwrap()
        });
        assert!(steps[0] > moved.step && steps == [steps[0]; 3], "{steps:?}");
    });
}
