//! One rank of each test. Its argument names the test; with none, it tries the rules of a link.

use halay::testing::{check_collectives, check_transport};
use halay::{Builder, DType, ErrorKind, Op, World};
use halay_mpi::mpi::topology::Color;
use halay_mpi::mpi::traits::{Communicator, CommunicatorCollectives};
use halay_mpi::mpi::{self, Threading};
use halay_mpi::{MpiTransport, init};

fn transport(world: &World) -> String {
    world.route(DType::F32, Op::Sum, 1).transport().into()
}

fn main() {
    let test = std::env::args().nth(1).unwrap_or("rules".into());
    let level = if test == "one-thread" { Threading::Funneled } else { Threading::Multiple };
    let (universe, _) = mpi::initialize_with_threading(level).unwrap();
    let all = universe.world();
    let over_mpi = || Builder::new().transport(MpiTransport::new(&all).unwrap());
    match test.as_str() {
        "rules" => check_transport(MpiTransport::new(&all).unwrap()),
        "collectives" => {
            let world = init(&all, over_mpi()).unwrap();
            assert_eq!((transport(&world).as_str(), world.size()), ("mpi", all.size() as usize));
            check_collectives(&world);
            let mut large = vec![1u32; 16 << 20];
            world.allreduce(&mut large, Op::Sum).unwrap();
            assert!(large.iter().all(|&sum| sum == all.size() as u32));
        }
        "subset" => {
            let (color, reversed) = (Color::with_value(all.rank() % 2), -all.rank());
            let half = all.split_by_color_with_key(color, reversed).unwrap();
            for _ in 0..2 {
                let world = init(&half, Builder::new()).unwrap();
                assert_eq!(
                    (world.rank(), transport(&world).as_str()),
                    (half.rank() as usize, "shm")
                );
                let expected: Vec<_> =
                    (0..all.size()).rev().filter(|rank| rank % 2 == all.rank() % 2).collect();
                assert_eq!(world.allgather_values(&all.rank()).unwrap(), expected);
            }
        }
        "one-thread" => {
            assert!(
                MpiTransport::new(&all).err().unwrap().to_string().contains("Threading::Multiple")
            );
            init(&all, Builder::new()).unwrap().barrier().unwrap();
        }
        "bad-setting" => {
            let algorithm = if all.rank() == 1 { "rign" } else { "auto" };
            let error = init(&all, Builder::new().set("HALAY_ALGO", algorithm)).unwrap_err();
            let expected = if all.rank() == 1 { "rign" } else { "rank 1 could not start" };
            assert!(error.to_string().contains(expected), "{error}");
        }
        "peer-leaves" => {
            let world = init(&all, over_mpi()).unwrap();
            world.barrier().unwrap();
            if world.rank() != 1 {
                let error = world.allreduce(&mut vec![0u8; 8 << 20], Op::Sum).unwrap_err();
                assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLeft, Some(1)), "{error}");
            }
        }
        "finalized-first" => {
            let world = init(&all, over_mpi()).unwrap();
            world.barrier().unwrap();
            all.barrier();
            drop(universe);
            let error = world.barrier().unwrap_err();
            assert!(error.to_string().contains("MPI was finalised"), "{error}");
        }
        other => panic!("there is no test {other:?}"),
    }
}
