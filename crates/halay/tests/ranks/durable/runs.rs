//! A run never removes the checkpoints of another, and never resumes one unawares.
//!
//! Each call of `run` is a job of its own. A directory for each rank stands for a host's disk.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Barrier;
use std::thread;

use halay::checkpoint::{Checkpoints, Snapshot, State};
use halay::testing::run;
use halay::{ErrorKind, ProcessSet, Result};

use super::checkpoints::{Weights, names_in};
use super::stored::VERSION_1;
use crate::job::{Job, as_rank, assert_says, given};

fn save(ranks: &ProcessSet, directory: &Path, value: f32) -> Result<()> {
    Checkpoints::new(directory).save(ranks, &Weights(vec![value; 1000]))
}

fn load(ranks: &ProcessSet, directory: &Path) -> Result<Option<f32>> {
    let mut weights = Weights(vec![0.0; 1000]);
    Ok(Checkpoints::new(directory).load(ranks, &mut weights)?.then_some(weights.0[0]))
}

/// A job that resumes from `directory`, and saves `values` there.
fn train(directory: &Path, values: &[f32]) {
    run(1, |world| {
        load(world, directory).unwrap();
        values.iter().for_each(|&value| save(world, directory, value).unwrap());
    });
}

/// What a job with a rank on each of `disks` loads.
fn load_on(disks: &[&Path]) -> Result<Option<f32>> {
    let mut all = run(disks.len(), |world| load(world, disks[world.rank()]));
    assert!(all.iter().all(|own| *own == all[0]), "{all:?}");
    all.remove(0)
}

fn contents(directory: &Path) -> Vec<(String, Vec<u8>)> {
    let read = |name: String| (name.clone(), fs::read(directory.join(name)).unwrap());
    names_in(directory).into_iter().map(read).collect()
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    contents(from).into_iter().for_each(|(name, bytes)| fs::write(to.join(name), bytes).unwrap());
}

fn directories<const N: usize>() -> (tempfile::TempDir, [PathBuf; N]) {
    let folder = tempfile::tempdir().unwrap();
    let paths = std::array::from_fn(|number| folder.path().join(number.to_string()));
    (folder, paths)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, texts: &[&str]) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Checkpoint, "{error}");
    texts.iter().for_each(|text| assert_says(&error, text));
}

#[test]
fn a_job_that_did_not_resume_cannot_save_among_another_runs_files() {
    let (_folder, [base, taken, tuned]) = directories();
    train(&base, &[1.0]);
    train(&taken, &[2.0, 3.0]);
    run(1, |world| load(world, &base).and_then(|_| save(world, &tuned, 4.0)).unwrap());
    let before = [contents(&taken), contents(&tuned)];
    run(2, |world| {
        let texts = ["of a run that this job did not resume", "give each run its own directory"];
        assert_refused(save(world, &taken, 5.0), &texts);
        // Neither a load that fails nor a common start makes two runs one.
        Checkpoints::new(&taken).load(world, &mut Weights(Vec::new())).unwrap_err();
        load(world, &base).unwrap();
        assert_refused(save(world, &taken, 5.0), &texts);
        assert_refused(save(world, &tuned, 5.0), &texts);
    });
    assert_eq!([contents(&taken), contents(&tuned)], before);
}

#[test]
fn a_resumed_run_goes_on_in_its_other_directories() {
    let (_folder, [latest, best]) = directories();
    // The second job ends before it has saved anything but its best.
    let jobs: [&[&Path]; 4] = [&[&latest, &best], &[&best], &[&best, &latest], &[&best, &best]];
    for (value, targets) in jobs.into_iter().enumerate() {
        run(2, |world| {
            load(world, &latest).unwrap();
            targets.iter().for_each(|to| save(world, to, value as f32).unwrap());
        });
    }
    assert_eq!(names_in(&best), ["checkpoint-000004.halay", "checkpoint-000005.halay"]);
    assert_eq!([load_on(&[&latest]), load_on(&[&best])], [Ok(Some(2.0)), Ok(Some(3.0))]);
}

#[test]
fn hosts_with_different_or_diverged_runs_are_named() {
    let (_folder, [new, old, branch, empty]) = directories();
    train(&old, &[1.0, 2.0, 3.0, 4.0, 5.0]);
    train(&new, &[6.0]);
    copy(&new, &branch);
    train(&new, &[7.0]);
    assert_eq!(load_on(&[&branch, &empty, &new]), Ok(Some(7.0)));
    train(&branch, &[8.0, 9.0]);
    for (other, number, relation) in [(&old, 5, "different runs"), (&branch, 3, "separately")] {
        let own = format!("{:?} on rank 0 (", new.join("checkpoint-000002.halay"));
        let name = format!("checkpoint-00000{number}.halay");
        let others = format!("{:?} on rank 2 (", other.join(name));
        let texts = [&own, &others, relation, "move the directory away"];
        assert_refused(load_on(&[&new, &empty, other]), &texts);
    }
    copy(&old, &new);
    assert_refused(load_on(&[&new]), &["are of different runs; move away the files"]);
}

/// It waits in the middle of a save, after the directory has been checked.
struct Slow<'a>(&'a Barrier, Weights);

impl State for Slow<'_> {
    fn save(&self, to: &mut Snapshot) -> Result<()> {
        self.0.wait();
        self.1.save(to)
    }

    fn restore(&mut self, _: &Snapshot) -> Result<()> {
        unreachable!()
    }
}

#[test]
fn of_two_jobs_at_once_one_keeps_the_directory_and_the_other_is_told() {
    for round in 0..10 {
        let (_folder, [shared]) = directories();
        train(&shared, &[0.0][..round % 2]);
        let together = Barrier::new(2);
        let job = |value: f32| {
            run(1, |world| {
                load(world, &shared)?;
                let first = Slow(&together, Weights(vec![value; 1000]));
                Checkpoints::new(&shared).save(world, &first)?;
                (0..3).try_for_each(|_| save(world, &shared, value)).map(|()| value)
            })
            .remove(0)
        };
        let mut ends = thread::scope(|threads| {
            [1.0, 2.0].map(|value| threads.spawn(move || job(value))).map(|job| job.join().unwrap())
        });
        ends.sort_by_key(Result::is_err);
        let [won, lost] = ends;
        assert_refused(lost, &[["did not resume", "another job has written"][round % 2]]);
        assert_eq!((load_on(&[&shared]), names_in(&shared).len()), (Ok(Some(won.unwrap())), 2));
    }
}

#[test]
fn a_draft_that_is_being_written_is_left_alone() {
    let (_folder, [shared]) = directories();
    train(&shared, &[1.0]);
    let draft = shared.join(".halay-draft-other");
    fs::write(&draft, "half").unwrap();
    let writer = fs::File::options().write(true).open(&draft).unwrap();
    writer.lock().unwrap();
    train(&shared, &[2.0]);
    assert!(draft.exists());
    writer.unlock().unwrap();
    train(&shared, &[3.0]);
    assert!(!draft.exists());
}

#[test]
fn a_good_copy_on_another_host_stands_in_for_a_damaged_one() {
    let damages: [fn(&mut Vec<u8>); 3] =
        [|bytes| bytes[2000] ^= 1, |bytes| bytes[100] ^= 1, Vec::clear];
    for damage in damages {
        let (_folder, disks @ [_, _]) = directories();
        train(&disks[0], &[1.0, 2.0]);
        copy(&disks[0], &disks[1]);
        let (name, mut bytes) = contents(&disks[0]).remove(1);
        damage(&mut bytes);
        fs::write(disks[0].join(name), bytes).unwrap();
        assert_refused(load_on(&[&disks[0]]), &["is damaged"]);
        run(2, |world| {
            assert_eq!(load(world, &disks[world.rank()]), Ok(Some(2.0)));
            save(world, &disks[world.rank()], 3.0).unwrap();
        });
        assert_eq!(load_on(&[&disks[1], &disks[0]]), Ok(Some(3.0)));
    }
}

#[test]
fn a_directory_of_version_1_is_resumed_and_carried_on() {
    let (_folder, [own, other]) = directories();
    // The same file with another step, and the checksum that goes with it.
    let at_step = |step: u8| {
        let mut bytes = VERSION_1[..VERSION_1.len() - 4].to_vec();
        let at = bytes.windows(3).position(|cbor| cbor == [0x19, 0x03, 0xe8]).unwrap();
        bytes[at + 1..at + 3].copy_from_slice(&[0, step]);
        [&bytes[..], &crc32fast::hash(&bytes).to_le_bytes()].concat()
    };
    for (directory, step) in [(&own, 6), (&own, 7), (&other, 9)] {
        fs::create_dir_all(directory).unwrap();
        fs::write(directory.join(format!("checkpoint-00000{step}.halay")), at_step(step)).unwrap();
    }
    assert_refused(load_on(&[&own, &other]), &["may be of different runs"]);
    run(2, |world| {
        let (checkpoints, mut state) = (Checkpoints::new(&own), Snapshot::default());
        assert_refused(checkpoints.save(world, &state), &["did not resume"]);
        assert_eq!((checkpoints.load(world, &mut state), state.value("step")), (Ok(true), Ok(7)));
        save(world, &own, 8.0).unwrap();
    });
    assert_eq!(names_in(&own), ["checkpoint-000007.halay", "checkpoint-000008.halay"]);
    train(&own, &[9.0]);
    assert_eq!(names_in(&own), ["checkpoint-000008.halay", "checkpoint-000009.halay"]);
}

#[test]
fn a_load_says_what_it_found() {
    as_rank(|| {
        let (world, directory) = (halay::init().unwrap(), PathBuf::from(given("DIRECTORY")));
        load(&world, &directory).and_then(|_| save(&world, &directory, 1.0)).unwrap();
    });
    let (_folder, [saves]) = directories();
    let said = || Job::new(1).set("DIRECTORY", saves.display()).set("HALAY_LOG", "info").succeed();
    assert_says(&said()[0], &format!("no host has a checkpoint in {saves:?}"));
    let path = saves.join("checkpoint-000001.halay");
    assert_says(&said()[0], &format!("loaded the checkpoint {path:?} from rank 0"));
}
