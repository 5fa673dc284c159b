//! A transport from outside Halay, over Unix sockets.
//!
//! `cargo build -p halay --example unix_transport`, and start it with `halay run -np 4`.

mod unix;

use halay::{DType, Op};

fn main() -> halay::Result<()> {
    let world = halay::Builder::new().transport(unix::Unix).init()?;
    let mut ranks = 1u32;
    world.allreduce(&mut ranks, Op::Sum)?;
    println!("counted {ranks} ranks over {}", world.route(DType::U32, Op::Sum, 1).transport());
    Ok(())
}

#[test]
fn it_conforms() {
    halay::testing::check_transport(unix::Unix);
}
