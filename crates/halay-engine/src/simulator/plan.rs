//! A random job: its settings, and what each rank's program does.

use std::sync::Arc;

use fastrand::Rng;
use halay_core::DType;

use crate::{Entry, Kind, NotFinite, Operation, Request, Shapes};

pub struct Plan {
    pub size: usize,
    pub fusion_bytes: u64,
    pub cache_entries: usize,
    pub programs: Vec<Vec<Action>>,
    /// Who dies, and at what time.
    pub death: Option<(usize, u64)>,
}

#[derive(Clone)]
pub enum Action {
    Submit(Arc<Entry>, i32),
    /// For every call that is pending.
    Wait,
    Join,
}

impl Plan {
    pub fn draw(random: &mut Rng) -> Self {
        let size = random.choice([1, 2, 2, 3, 3, 5, 8, 9, 12, 20, 70]).unwrap();
        let mut programs = vec![Vec::new(); size];
        let mut model: Vec<_> = (0..random.usize(1..10)).map(|_| request(random)).collect();
        for _ in 0..random.usize(1..4) {
            add_epoch(random, &mut model, &mut programs);
        }
        Plan {
            size,
            fusion_bytes: random.choice([0, 200, 1 << 20]).unwrap(),
            cache_entries: random.choice([0, 1, 3, 8, 1000]).unwrap(),
            programs,
            death: (random.u8(..4) == 0).then(|| (random.usize(..size), random.u64(..3000))),
        }
    }
}

/// Some steps over `model`, which drifts. In an uneven epoch each rank stops at a step of its own.
fn add_epoch(random: &mut Rng, model: &mut [Request], programs: &mut [Vec<Action>]) {
    let (steps, uneven) = (random.usize(1..6), random.bool());
    let lengths: Vec<_> =
        programs.iter().map(|_| if uneven { random.usize(..=steps) } else { steps }).collect();
    for step in 0..steps {
        if random.bool() {
            model[random.usize(..model.len())] = request(random);
        }
        let named = model.iter().enumerate().map(|(at, known)| (format!("t{at}"), known.clone()));
        let mut calls: Vec<_> = named.collect();
        calls.extend(
            (0..random.u8(..3)).map(|_| (format!("{:x}", random.u64(..)), request(random))),
        );
        let odd_rank = random.usize(..4 * programs.len());

        for (rank, program) in programs.iter_mut().enumerate().filter(|(r, _)| step < lengths[*r]) {
            random.shuffle(&mut calls);
            for (at, (name, usual)) in calls.iter().enumerate() {
                let request =
                    if (rank, at) == (odd_rank, 0) { request(random) } else { usual.clone() };
                let entry = Entry { name: name.as_str().into(), request };
                program.push(Action::Submit(Arc::new(entry), random.i32(-1..2)));
            }
            // A rank may join with calls still pending.
            if !(uneven && step + 1 == lengths[rank] && random.bool()) {
                program.push(Action::Wait);
            }
        }
    }
    if uneven {
        programs.iter_mut().for_each(|program| program.push(Action::Join));
    }
}

fn request(random: &mut Rng) -> Request {
    let kind = if random.u8(..8) == 0 { Kind::Broadcast } else { Kind::Allreduce };
    let dtype = if random.u8(..4) == 0 { DType::I64 } else { DType::F32 };
    let mut shapes = Shapes::default();
    for _ in 0..random.choice([1, 1, 1, 3]).unwrap() {
        shapes.push([random.usize(..4), random.usize(1..9)].into_iter());
    }
    let flaw = NotFinite { member: None, element: 0, is_nan: true };
    let not_finite = (random.u8(..40) == 0).then_some(flaw);
    Request { not_finite, ..Request::new(Operation::new(kind, dtype), shapes) }
}
