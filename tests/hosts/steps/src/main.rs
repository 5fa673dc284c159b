//! Takes steps for ever: `steps ordered|named FILE`. The file says `late RANK`, `hangs RANK` or
//! nothing, and is read at each step.

use std::time::Duration;
use std::{env, fs, thread};

use halay::Op;

const COMPUTING: Duration = Duration::from_millis(40);
const LATENESS: Duration = Duration::from_millis(150);
const ELEMENTS: usize = 256 << 10;

fn main() -> halay::Result<()> {
    let (world, words) = (halay::init()?, Vec::from_iter(env::args()));
    let mut gradient = vec![0f32; ELEMENTS];
    world.barrier()?;
    println!("started");
    loop {
        thread::sleep(COMPUTING);
        match fs::read_to_string(&words[2]).unwrap_or_default() {
            fault if fault == format!("late {}", world.rank()) => thread::sleep(LATENESS),
            fault if fault == format!("hangs {}", world.rank()) => thread::sleep(Duration::MAX),
            _ => {}
        }
        match &words[1][..] {
            "named" => gradient = world.submit("gradient").allreduce(gradient, Op::Sum)?.wait()?,
            _ => world.allreduce(&mut gradient, Op::Sum)?,
        }
    }
}
