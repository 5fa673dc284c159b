//! The ranks of the tests that run in the RDMA lab. The argument names what they do.

mod direct;

use std::io::{self, IoSlice, Write, stdin};
use std::os::unix::net::UnixStream;
use std::{env, thread};

use halay::{DType, Op, World};
use halay_connection::frame;
use halay_transport::Link;
use halay_transport::conformance::CHECKS;
use halay_verbs::{Memory, Options, RankPlace, Rdma, Role, SideChannel};

struct SocketSideChannel(UnixStream);

impl SideChannel for SocketSideChannel {
    fn swap(&mut self, own: &[u8]) -> io::Result<Vec<u8>> {
        self.0.write_all(&frame::encode(&own)?)?;
        frame::read_blocking(&mut self.0)
    }
}

fn main() -> halay::Result<()> {
    let what = env::args().nth(1).unwrap_or_default();
    if what == "rules" {
        rules();
        return Ok(());
    }
    let world = halay::init()?;
    match what.as_str() {
        "collectives" => halay::testing::check_collectives(&world),
        "reuse" => reuse(&world)?,
        "remap" => return direct::remap(&world),
        "copies" => direct::copies(&world)?,
        "direct" => direct::every_collective(&world)?,
        "fork" => fork(&world)?,
        "receive" => receive(&world)?,
        "alloc" => {
            let mut buffer = world.alloc::<u32>(2 << 20)?;
            sum_and_check(&world, &mut buffer, 1)?;
            println!("registered: {}", buffer.is_registered());
        }
        _ => panic!("there is no {what:?}"),
    }
    println!("over {}", world.route(DType::F32, Op::Sum, 1).transport());
    Ok(())
}

/// The rules of a link, between two ends in this process.
fn rules() {
    let options = Options::read(&|name| env::var(name).ok(), None).unwrap();
    let rank_place = RankPlace { ranks: 2, local_rank: 0, cores: vec![vec![0]] };
    let rdma = Rdma::open(options, rank_place, |why| panic!("{why}")).0.unwrap();
    let connect = || {
        let end = |socket: UnixStream, role| -> Box<dyn Link> {
            let mut side_channel = SocketSideChannel(socket);
            Box::new(
                rdma.connect(&mut side_channel, role)
                    .unwrap()
                    .unwrap()
                    .with_lifeline(side_channel.0)
                    .unwrap(),
            )
        };
        let (near, far) = UnixStream::pair().unwrap();
        thread::scope(|scope| {
            let far = scope.spawn(|| end(far, Role::Follower));
            (end(near, Role::Leader), far.join().unwrap())
        })
    };
    CHECKS.iter().for_each(|check| check(&connect));

    // Registered bytes are sent from where they lie, so they count as taken only on delivery.
    let (mut near, _far) = connect();
    let mut memory = Memory::new(8 << 20).unwrap();
    rdma.register(&mut memory);
    let mut interrupt = || {
        near.send(&[IoSlice::new(memory.bytes())]).unwrap();
        near.send(&[IoSlice::new(b"other bytes")]).err()
    };
    let refusal = (0..100).find_map(|_| interrupt()).expect("registered bytes were copied");
    assert!(refusal.to_string().contains("not offered again"), "{refusal}");
    drop(memory);
}

fn sum_and_check(world: &World, buffer: &mut [u32], seed: u32) -> halay::Result<()> {
    let value = |at: usize| (at as u32).wrapping_mul(seed * 2 + 1);
    buffer
        .iter_mut()
        .enumerate()
        .for_each(|(at, own)| *own = value(at).wrapping_add(world.rank() as u32));
    world.allreduce(buffer, Op::Sum)?;
    let size = world.size() as u32;
    let expected = |at| value(at).wrapping_mul(size).wrapping_add(size * (size - 1) / 2);
    assert_eq!((0..buffer.len()).find(|&at| buffer[at] != expected(at)), None, "seed {seed}");
    Ok(())
}

/// Buffers of both kinds come to lie where earlier ones did.
fn reuse(world: &World) -> halay::Result<()> {
    let (count, mut places) = (300_000, Vec::new());
    for seed in 0..8 {
        if seed % 4 == 3 {
            let mut plain = vec![0; count];
            sum_and_check(world, &mut plain, seed)?;
        } else {
            let mut buffer = world.alloc(count)?;
            assert!(buffer.is_registered());
            sum_and_check(world, &mut buffer, seed)?;
            places.push(buffer.as_ptr());
        }
    }
    assert!(
        (1..places.len()).any(|at| places[..at].contains(&places[at])),
        "no address came again"
    );
    Ok(())
}

#[allow(unsafe_code)]
fn fork(world: &World) -> halay::Result<()> {
    let (mut buffer, mut plain) = (world.alloc(500_000)?, vec![0; 600_000]);
    sum_and_check(world, &mut buffer, 0)?;
    let mut spare = Some(world.alloc::<u32>(500_000)?);
    thread::scope(|scope| {
        let summing = scope.spawn(|| {
            (1..3).try_for_each(|seed| sum_and_check(world, &mut buffer, seed))?;
            (3..5).try_for_each(|seed| sum_and_check(world, &mut plain, seed))
        });
        let mut children = 0;
        while !summing.is_finished() || children == 0 {
            // SAFETY: the child only frees a buffer, which glibc allows after a fork, and exits.
            unsafe {
                let (child, mut status) = (libc::fork(), 1);
                if child == 0 {
                    drop(spare.take());
                    libc::_exit(0);
                }
                assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
            }
            children += 1;
        }
        summing.join().unwrap()
    })?;
    sum_and_check(world, spare.as_mut().unwrap(), 9)
}

/// Rank 0 only receives. Rank 1 sends once, and again after a line on its stdin.
fn receive(world: &World) -> halay::Result<()> {
    let mut data = vec![0i8; 4 << 20];
    loop {
        if world.rank() == 0 {
            world.receive(&mut data, 1)?;
            eprintln!("received");
        } else {
            world.send(&data, 0)?;
            stdin().read_line(&mut String::new()).unwrap();
        }
    }
}
