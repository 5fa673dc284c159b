//! Saving and loading.

use std::fs;
use std::path::Path;

use halay::ErrorKind;
use halay::checkpoint::{Checkpoints, Snapshot, State};
use halay::testing::run;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::job::{Job, as_rank, assert_says, given};

#[derive(Debug, PartialEq)]
pub struct Weights(pub Vec<f32>);

impl State for Weights {
    fn save(&self, to: &mut Snapshot) -> halay::Result<()> {
        to.put("weights", &self.0)
    }

    fn restore(&mut self, from: &Snapshot) -> halay::Result<()> {
        from.copy_to("weights", &mut self.0)
    }
}

pub fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

fn save_all(directory: &Path, values: &[f32]) {
    run(2, |world| {
        let checkpoints = Checkpoints::new(directory);
        checkpoints.load(world, &mut Snapshot::default()).unwrap();
        values
            .iter()
            .for_each(|&value| checkpoints.save(world, &Weights(vec![value; 1000])).unwrap());
    });
}

fn load(directory: &Path, size: usize, count: usize) -> Vec<halay::Result<Option<f32>>> {
    run(size, |world| {
        let mut weights = Weights(vec![0.0; count]);
        let loaded = Checkpoints::new(directory).load(world, &mut weights);
        world.barrier().unwrap();
        loaded.map(|was_found| was_found.then_some(weights.0[count - 1]))
    })
}

#[test]
fn the_newest_two_are_kept_and_any_number_of_ranks_resumes() {
    let folder = tempfile::tempdir().unwrap();
    let directory = folder.path().join("not/yet");
    assert_eq!(load(&directory, 2, 1000), [Ok(None), Ok(None)]);
    save_all(&directory, &[1.0, 2.0]);
    for stray in [".halay-draft-abc", "notes.txt"] {
        fs::write(directory.join(stray), "some").unwrap();
    }
    save_all(&directory, &[3.0]);
    assert_eq!(
        names_in(&directory),
        ["checkpoint-000002.halay", "checkpoint-000003.halay", "notes.txt"]
    );
    for size in [1, 3] {
        assert_eq!(load(&directory, size, 1000), vec![Ok(Some(3.0)); size]);
    }
}

#[test]
fn hosts_need_not_share_the_directory() {
    let folder = tempfile::tempdir().unwrap();
    let disk = |rank: usize| folder.path().join(rank.to_string());
    save_all(&disk(0), &[1.0]);
    fs::create_dir(disk(2)).unwrap();
    let first = |rank| disk(rank).join("checkpoint-000001.halay");
    fs::copy(first(0), first(2)).unwrap();
    save_all(&disk(2), &[2.0, 3.0]);
    run(3, |world| {
        let (checkpoints, mut weights) =
            (Checkpoints::new(disk(world.rank())), Weights(vec![0.0; 1000]));
        assert_eq!((checkpoints.load(world, &mut weights), weights.0[0]), (Ok(true), 3.0));
        checkpoints.save(world, &weights).unwrap();
    });
    assert_eq!(names_in(&disk(0)), ["checkpoint-000001.halay", "checkpoint-000004.halay"]);
}

#[test]
fn a_damaged_or_unfit_file_is_one_error_on_all_ranks_and_nothing_is_lost() {
    let folder = tempfile::tempdir().unwrap();
    save_all(folder.path(), &[1.0, 2.0]);
    let newest = folder.path().join("checkpoint-000002.halay");
    let good = fs::read(&newest).unwrap();
    let version = good.windows(10).position(|text| text == br#"version\":"#).unwrap() + 10;
    let changed = |at: usize| [&good[..at], &[good[at] ^ 1], &good[at + 1..]].concat();
    for (bytes, count, expected) in [
        (changed(2000), 1000, "is damaged: its checksum is wrong; move it away"),
        (good[..3000].to_vec(), 1000, "is damaged: it has 3000 bytes"),
        (Vec::new(), 1000, "is damaged: it is cut short"),
        (changed(version), 1000, "is of version 3"),
        (good.clone(), 999, "does not fit: \"weights\" was saved with 1000 elements, and has 999"),
    ] {
        fs::write(&newest, &bytes).unwrap();
        for error in load(folder.path(), 2, count).into_iter().map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Checkpoint);
            assert_says(error, &format!("{newest:?} {expected}"));
        }
        assert_eq!(fs::read(&newest).unwrap(), bytes);
    }
    fs::remove_file(newest).unwrap();
    assert_eq!(load(folder.path(), 1, 1000), [Ok(Some(1.0))]);
}

/// A limit on a file's size fails a write in the middle, as a full disk does, and needs no mount.
#[test]
fn a_write_that_fails_keeps_the_earlier_ones_and_the_world() {
    as_rank(|| {
        signal_hook::flag::register(
            libc::SIGXFSZ,
            std::sync::Arc::<std::sync::atomic::AtomicBool>::default(),
        )
        .unwrap();
        let (world, checkpoints) = (halay::init().unwrap(), Checkpoints::new(given("DIRECTORY")));
        checkpoints.load(&world, &mut Snapshot::default()).unwrap();
        setrlimit(Resource::Fsize, Rlimit { current: Some(2000), maximum: None }).unwrap();
        let error = checkpoints.save(&world, &Weights(vec![3.0; 1000])).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Checkpoint, Some(0)));
        assert_says(error, "the earlier ones are kept; make room");
        world.barrier().unwrap();
    });
    let folder = tempfile::tempdir().unwrap();
    save_all(folder.path(), &[1.0, 2.0]);
    Job::new(2).set("DIRECTORY", folder.path().display()).set("HALAY_TRANSPORT", "tcp").succeed();
    assert_eq!(names_in(folder.path()), ["checkpoint-000001.halay", "checkpoint-000002.halay"]);
    assert_eq!(load(folder.path(), 1, 1000), [Ok(Some(2.0))]);
}

#[test]
fn a_snapshot_refuses_a_name_twice_and_forgets_what_is_not_put_again() {
    let (mut first, mut second) = (Snapshot::default(), Snapshot::default());
    first.put("a", &[1u8, 2, 3]).unwrap();
    assert_eq!(first.put_value("a", &1).unwrap_err().kind(), ErrorKind::InvalidCall);
    second.put("a", &[9u64]).unwrap();
    second.put("b", &[9u64]).unwrap();
    second.restore(&first).unwrap();
    assert_eq!(second.tensor::<u8>("a").unwrap(), [1, 2, 3]);
    assert_says(second.tensor::<u64>("b").unwrap_err(), "nothing was saved as \"b\"");
}
