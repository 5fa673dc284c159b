//! Sums over each half of an MPI job: `mpirun -np 4 target/debug/examples/halves`.

use halay::{Builder, DType, Op};
use halay_mpi::MpiTransport;
use halay_mpi::mpi::{self, Threading, topology::Color, traits::Communicator};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (universe, _) =
        mpi::initialize_with_threading(Threading::Multiple).ok_or("MPI has started before")?;
    let all = universe.world();
    let half = all.split_by_color(Color::with_value(all.rank() % 2)).ok_or("no half")?;

    // Leave out the transport to use shared memory, RDMA and TCP.
    let world = halay_mpi::init(&half, Builder::new().transport(MpiTransport::new(&half)?))?;
    let mut sum = all.rank();
    world.allreduce(&mut sum, Op::Sum)?;
    let route = world.route(DType::I32, Op::Sum, 1);
    println!("MPI rank {}: its half sums to {sum}, over {}", all.rank(), route.transport());
    Ok(())
}
