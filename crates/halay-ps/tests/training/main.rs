//! Workers and servers on real links: as threads, and as processes where one must die or freeze.

mod failures;
mod modes;
mod processes;
mod refusals;
mod rough;

use halay::{Builder, World};
use halay_ps::{Plan, Report, Role, Worker};

/// Their sum is no multiple of any count of servers, and the longest spans several blocks.
const COUNTS: [usize; 5] = [7, 0, 150_001, 1, 4_000];

type Variables = Vec<Vec<f32>>;

#[derive(Debug)]
enum Outcome<T> {
    Trained(T),
    Served(halay::Result<Report>),
}

/// `train` gets each worker, with the `initial` values of the first.
fn job<T: Send>(
    (builder, size): (&Builder, usize),
    plan: Plan,
    initial: impl Fn(usize) -> Variables + Sync,
    train: impl Fn(&World, Worker, Variables) -> T + Sync,
) -> (Vec<T>, Vec<halay::Result<Report>>) {
    let outcomes = halay::testing::run_with(builder, size, |world| {
        let mut values = initial(world.rank());
        let role = plan.start(world, &mut values).unwrap();
        world.barrier().unwrap();
        match role {
            Role::Worker(worker) => Outcome::Trained(train(world, worker, values)),
            Role::Server(server) => Outcome::Served(server.wait()),
        }
    });
    let (mut trained, mut served) = (Vec::new(), Vec::new());
    for outcome in outcomes {
        match outcome {
            Outcome::Trained(result) => trained.push(result),
            Outcome::Served(report) => served.push(report),
        }
    }
    (trained, served)
}

/// Shared memory, TCP, TCP striped over several connections, and links that cut numbers in two.
fn links() -> [Builder; 4] {
    let tcp = Builder::new().set("HALAY_TRANSPORT", "tcp");
    let choppy = Builder::new().transport(rough::Rough::Choppy);
    [Builder::new(), tcp.clone(), tcp.set("HALAY_TCP_STREAMS", 3), choppy]
}

fn noise(seed: usize) -> Variables {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    COUNTS.iter().map(|&count| (0..count).map(|_| random.f32() - 0.5).collect()).collect()
}

fn filled(value: f32) -> Variables {
    COUNTS.iter().map(|&count| vec![value; count]).collect()
}
