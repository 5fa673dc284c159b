//! One rank of a job that is going to be struck: `chaos-rank PHASE SEED SCALE`.
//!
//! It says `mark` as it reaches the phase, checks every result, and ends with `done` or `failed`.

use std::time::{Duration, SystemTime};
use std::{env, process, thread};

use fastrand::Rng;
use halay::{Op, Result, World};

struct Rank {
    world: World,
    dice: Dice,
    step: usize,
}

struct Dice {
    random: Rng,
    scale: f64,
}

fn main() {
    let [_, phase, seed, scale] = &Vec::from_iter(env::args())[..] else {
        panic!("usage: chaos-rank PHASE SEED SCALE")
    };
    let rank: u64 = env::var("HALAY_RANK").unwrap().parse().unwrap();
    let random = Rng::with_seed(seed.parse::<u64>().unwrap() << 16 | rank);
    let mut dice = Dice { random, scale: scale.parse().unwrap() };
    println!("pids {} {}", process::id(), std::os::unix::process::parent_id());
    if phase == "start-up" {
        println!("mark");
        dice.dawdle(30);
    }
    // The world outlives the report, as it does in a program that saves its work before it ends.
    let mut rank = halay::init().map(|world| Rank { world, dice, step: 0 });
    match rank.as_mut().map_err(|error| error.clone()).and_then(|rank| rank.run(phase)) {
        Ok(()) => println!("done"),
        Err(error) => {
            let now_s = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
            let named = error
                .rank()
                .map_or_else(|| error.ends().map_or(vec![], Vec::from), |rank| vec![rank]);
            println!("failed {now_s}|{:?}|{:?}|{named:?}|{error}", error.kind(), error.loss());
            drop(rank);
            eprintln!("{error}");
            process::exit(1);
        }
    }
}

impl Rank {
    fn run(&mut self, phase: &str) -> Result<()> {
        if phase != "start-up" {
            self.negotiate()?;
            self.transfer(64)?;
            println!("mark");
        }
        loop {
            match phase {
                "transfer" => self.transfer(1 << 20)?,
                "shutdown" => break,
                _ => self.negotiate()?,
            }
        }
        self.dice.dawdle(20);
        self.transfer(4096)?;
        self.dice.dawdle(20);
        self.world.shutdown();
        self.dice.dawdle(10);
        Ok(())
    }

    /// Small named calls, each rank in its own order and at its own pace.
    fn negotiate(&mut self) -> Result<()> {
        let mut names = [0, 1, 2, 3];
        self.dice.random.shuffle(&mut names);
        let mut pending = Vec::new();
        for name in names {
            self.dice.dawdle(4);
            let own = self.pattern(self.world.rank() + name, 1, 16);
            pending.push((name, self.world.submit(name.to_string()).allreduce(own, Op::Sum)?));
        }
        for (name, pending) in pending {
            check(&pending.wait()?, &self.sum(name, 16));
        }
        self.exchange()
    }

    fn transfer(&mut self, bytes: usize) -> Result<()> {
        let (rank, mut data) = (self.world.rank(), self.pattern(self.world.rank(), 1, bytes));
        self.world.allreduce(&mut data, Op::Sum)?;
        check(&data, &self.sum(0, bytes));
        let pending =
            self.world.submit("large").allreduce(self.pattern(rank + 7, 1, bytes), Op::Sum)?;
        check(&pending.wait()?, &self.sum(7, bytes));
        self.exchange()
    }

    /// Uses the path between every two ranks, so that no fault goes unnoticed.
    fn exchange(&mut self) -> Result<()> {
        let (rank, size) = (self.world.rank(), self.world.size());
        let byte = |from: usize, to: usize| (self.step + from * size + to) as u8;
        let mut output = vec![0; size];
        self.world
            .alltoall_into(&Vec::from_iter((0..size).map(|to| byte(rank, to))), &mut output)?;
        check(&output, &Vec::from_iter((0..size).map(|from| byte(from, rank))));
        self.step += 1;
        Ok(())
    }

    /// The wrapping sum of every rank's pattern for its own number plus `salt`.
    fn sum(&self, salt: usize, bytes: usize) -> Vec<u8> {
        let size = self.world.size();
        self.pattern((0..size).map(|rank| rank + salt).sum(), size, bytes)
    }

    /// Its period is a prime, so bytes that land in the wrong place show.
    fn pattern(&self, base: usize, ranks: usize, bytes: usize) -> Vec<u8> {
        let period =
            Vec::from_iter((0..61).map(|place| (base + ranks * (place + self.step)) as u8));
        let mut pattern = period.repeat(bytes.div_ceil(period.len()));
        pattern.truncate(bytes);
        pattern
    }
}

impl Dice {
    fn dawdle(&mut self, most_ms: u32) {
        thread::sleep(
            Duration::from_millis(most_ms.into()).mul_f64(self.random.f64() * self.scale),
        );
    }
}

fn check(result: &[u8], expected: &[u8]) {
    if result != expected {
        println!("wrong");
    }
}
