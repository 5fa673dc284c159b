//! Joins its job three times over, though a launcher's channel serves a process only once.

fn main() -> halay::Result<()> {
    for life in 1..=3 {
        let world = halay::init()?;
        let mut total = life;
        world.allreduce(&mut total, halay::Op::Sum)?;
        if world.rank() == 0 {
            println!("{total}");
        }
    }
    Ok(())
}
