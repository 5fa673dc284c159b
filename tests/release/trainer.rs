//! A program outside the workspace, for scripts/check-release. Each rank has one point of y = 3x.

fn main() -> halay::Result<()> {
    let world = halay::init()?;
    let (x, mut slope) = (1.0 + world.rank() as f32, 0.0);
    for _step in 0..100 {
        let gradient = (slope * x - 3.0 * x) * x;
        slope -= 0.1 * world.submit("slope").allreduce(gradient, halay::Op::Average)?.wait()?;
    }
    println!("{} ranks found {slope:.3}", world.size());
    Ok(())
}
