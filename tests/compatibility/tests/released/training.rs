//! Frozen at release 0.1.0: checkpoints, elastic jobs and the training helpers.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt::Debug;

use halay::checkpoint::{Checkpoints, Snapshot, State};
use halay::elastic::Member;
use halay::training::{Batch, LearningRate, Metrics, Sampler, broadcast, check_replicas};
use halay::{Builder, DType, ErrorKind, Op};
use serde::{Serialize, de::DeserializeOwned};

use crate::on_two_ranks;

implements!(Member, Snapshot => Debug + Send + Sync);
implements!(Checkpoints, Sampler, Batch, LearningRate, Metrics => Clone + Debug + Send + Sync);
implements!(Snapshot, Metrics => Default);
implements!(Snapshot, Sampler => State);
implements!(Sampler => Serialize + DeserializeOwned);
implements!(Sampler, Batch => Eq);
implements!(LearningRate => Copy + PartialEq);

#[derive(Debug, PartialEq)]
struct Training {
    weights: Vec<f32>,
    step: u64,
    sampler: Sampler,
}

fn at_step(step: u64) -> Training {
    Training { weights: vec![step as f32; 2], step, sampler: Sampler::in_order(6usize) }
}

impl State for Training {
    fn save(&self, to: &mut Snapshot) -> halay::Result<()> {
        to.put("weights", &self.weights)?;
        to.put_value("step", &self.step)?;
        self.sampler.save(to)
    }

    fn restore(&mut self, from: &Snapshot) -> halay::Result<()> {
        from.copy_to("weights", &mut self.weights)?;
        self.step = from.value("step")?;
        self.sampler.restore(from)
    }
}

#[test]
fn snapshots() -> Result<(), Box<dyn Error>> {
    let (folder, mut written, mut bias) = (tempfile::tempdir()?, Snapshot::default(), [0]);
    let (): () = written.put::<u8>("bias", &[7])?;
    let (): () = written.put_value::<str>("name", "mnist")?;
    let (): () = written.write(folder.path().join("one.halay"))?;
    let read: Snapshot = Snapshot::read(folder.path().join("one.halay"))?;
    let (): () = read.copy_to::<u8>("bias", &mut bias)?;
    assert_eq!((read.tensor::<u8>("bias")?, bias), (&[7][..], [7]));
    assert_eq!(read.value::<String>("name")?, "mnist");
    let entries: Vec<(&str, Option<DType>)> = read.entries().collect();
    assert_eq!(entries, [("bias", Some(DType::U8)), ("name", None)]);
    Ok(())
}

#[test]
fn checkpoints_and_replicas() {
    let folder = tempfile::tempdir().unwrap();
    on_two_ranks(|world, rank| {
        let (checkpoints, mut training) = (Checkpoints::new(folder.path()), at_step(rank as u64));
        let state: &mut dyn State = &mut training;
        assert_eq!(check_replicas(world, state).unwrap_err().kind(), ErrorKind::Mismatch);
        let (): () = broadcast(world, state, 1usize)?;
        let (): () = check_replicas(world, state)?;
        assert_eq!(checkpoints.load(world, state), Ok(false));
        checkpoints.save(world, state)
    });
    on_two_ranks(|world, _| {
        let (checkpoints, mut training) = (Checkpoints::new(folder.path()), at_step(0));
        assert!(checkpoints.load(world, &mut training)?);
        assert_eq!(training, at_step(1));
        checkpoints.save(world, &training)
    });
}

#[test]
fn the_manuals_elastic_program() -> Result<(), Box<dyn Error>> {
    let (folder, mut training) = (tempfile::tempdir()?, at_step(0));
    let checkpoints = Checkpoints::new(folder.path());
    checkpoints.save(&*halay::init()?, &at_step(10))?;

    let mut member = Member::join(Builder::new())?.resuming_from(checkpoints);
    member.run(&mut training, |member, training| {
        while let Some(batch) = training.sampler.next_batch(member.world(), 4) {
            training.step += batch.total as u64;
            member.world().submit("w").allreduce(1f32, Op::Sum)?.wait()?;
            member.commit(training)?;
        }
        Ok(())
    })?;
    assert_eq!(training.step, 16);
    Ok(())
}

#[test]
fn run_takes_and_returns_any_error() -> halay::Result<()> {
    let (mut member, mut training) = (Member::join(Builder::new())?, at_step(0));
    // Nothing but the signature gives these closures their type of error.
    assert_eq!(member.run(&mut training, |_, _| Ok("7".parse::<u8>()?)).unwrap(), 7);
    let failure =
        member.run(&mut training, |_, _| if true { Err("no data".into()) } else { Ok(()) });
    assert_eq!(failure.unwrap_err().to_string(), "no data");

    fn work(member: &mut Member, _: &mut (dyn State + 'static)) -> Result<(), Box<dyn Error>> {
        Ok(member.world().broadcast(&mut 0u8, 9)?)
    }
    let error: Box<dyn Error> =
        member.run::<dyn State, ()>(&mut training, work).unwrap_err().into();
    assert_eq!(error.downcast_ref::<halay::Error>().unwrap().kind(), ErrorKind::InvalidCall);
    Ok(())
}

#[test]
fn the_steps_of_run() -> halay::Result<()> {
    let mut member: Member = Member::join(Builder::new())?.resuming_from(None);
    let (world, mut training): (&halay::World, _) = (member.world(), at_step(0));
    let cause: halay::Error = world.broadcast(&mut 0u8, 9).unwrap_err();
    assert!(!member.is_elastic());
    let (): () = member.sync(&mut training)?;
    let (): () = member.commit(&at_step(3))?;
    let (): () = member.check_hosts()?;
    let (): () = member.restore(&mut training)?;
    assert_eq!(training, at_step(3));
    assert_eq!(member.regroup(&training, cause.clone()), Err::<(), _>(cause));
    member.finish()
}

#[test]
fn helpers() {
    let rate: LearningRate = LearningRate::linear(0.25f64, 5f64).warm_up(100usize);
    assert_eq!([0usize, 50, 100].map(|step| rate.at(step)), [0.25f64, 0.75, 1.25]);
    assert_eq!(LearningRate::square_root(0.5f64, 16f64).at(0), 2.0);
    on_two_ranks(|world, rank| {
        let mut sampler: Sampler = Sampler::shuffled(5usize, 7u64);
        let batch: Batch = sampler.next_batch(world, 5usize).unwrap();
        assert_eq!((batch.total, batch.weight()), (5usize, [0.8f64, 1.2][rank]));
        let indices: Vec<usize> = batch.indices;
        assert_eq!(indices, [&[0, 3][..], &[4, 1, 2]][rank]);
        let (): () = sampler.start_epoch(3usize);
        let (): () = sampler.next_epoch();
        let even: Option<Batch> = sampler.next_even_batch(world, 2usize);
        assert_eq!((sampler.epoch(), even.unwrap().indices.len()), (4usize, 2));

        let mut metrics = Metrics::default();
        let (): () = metrics.add("loss", [1f64, 5.0][rank], [3usize, 1][rank]);
        let means: BTreeMap<String, f64> = metrics.average(world)?;
        assert_eq!(means["loss"], 2.0);
        Ok(())
    });
}
