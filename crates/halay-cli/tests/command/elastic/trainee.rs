//! The program that these tests launch.

use std::error::Error;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::Duration;
use std::{env, process, thread};

use halay::checkpoint::{Checkpoints, Snapshot, State};
use halay::elastic::Member;
use halay::training::Sampler;
use halay::{Builder, Op};

const EXAMPLES: usize = 101;

pub type Outcome = Result<(), Box<dyn Error>>;

pub struct Training {
    sampler: Sampler,
    pub step: u64,
    /// For each example, in all epochs.
    visits: Vec<u32>,
}

impl State for Training {
    fn save(&self, to: &mut Snapshot) -> halay::Result<()> {
        self.sampler.save(to)?;
        to.put("visits", &self.visits)?;
        to.put_value("step", &self.step)
    }

    fn restore(&mut self, from: &Snapshot) -> halay::Result<()> {
        self.step = from.value("step")?;
        from.copy_to("visits", &mut self.visits)?;
        self.sampler.restore(from)
    }
}

/// In a launched process, runs `program` and exits.
pub fn as_rank(program: impl FnOnce() -> Outcome) {
    if env::var_os("TEST_AS_RANK").is_some() {
        process::exit(program().inspect_err(|error| eprintln!("error: {error}")).is_err().into());
    }
}

pub fn as_trainee() {
    as_trainee_with(|_, _| Ok(()));
}

/// Trains until the file `enough` exists. `each_step` comes before each commit. With `SAVES` set,
/// it keeps checkpoints.
pub fn as_trainee_with(mut each_step: impl FnMut(&mut Member, &mut Training) -> Outcome) {
    as_rank(|| {
        let checkpoints = env::var_os("SAVES").map(Checkpoints::new);
        let sampler = Sampler::shuffled(EXAMPLES, 1);
        let mut training = Training { sampler, step: 0, visits: vec![0; EXAMPLES] };
        let mut member = Member::join(Builder::new())?.resuming_from(checkpoints.clone());
        member.run(&mut training, |member, training| {
            let (world, first_step) = (&member.world().clone(), training.step);
            let mut name = RandomState::new().hash_one(0);
            world.broadcast(&mut name, 0)?;
            loop {
                let mut is_enough =
                    u8::from(training.step > first_step && Path::new("enough").exists());
                world.allreduce(&mut is_enough, Op::Max)?;
                if is_enough > 0 {
                    return Ok(());
                }
                training.advance(world)?;
                each_step(member, training)?;
                checkpoints.iter().try_for_each(|to| to.save(world, training))?;
                member.commit(training)?;
                if training.step == first_step + 1 {
                    let (rank, size, pid) = (world.rank(), world.size(), process::id());
                    println!("trains {name} {rank} {size} {first_step} {pid}");
                }
            }
        })?;
        println!("finished at step {}", training.step);
        Ok(())
    });
}

impl Training {
    fn advance(&mut self, world: &halay::World) -> halay::Result<()> {
        let Some(batch) = self.sampler.next_batch(world, 16) else {
            self.sampler.next_epoch();
            assert_eq!(self.visits, [self.sampler.epoch() as u32; EXAMPLES]);
            return self.advance(world);
        };
        // Most of the time is spent here, where the state is half changed.
        thread::sleep(Duration::from_millis(5));
        let mut visits = vec![0u32; EXAMPLES];
        batch.indices.iter().for_each(|&example| visits[example] += 1);
        let visits = world.submit("visits").allreduce(visits, Op::Sum)?.wait()?;
        self.visits.iter_mut().zip(visits).for_each(|(all, new)| *all += new);
        self.step += 1;
        Ok(())
    }
}
