//! Frozen at release 0.1.0: `halay-ps`.

use std::fmt::{Debug, Display};

use halay_ps::{Mode, Plan, Report, Role, Server, Servers, Step, Worker};
use serde::{Serialize, de::DeserializeOwned};

use crate::on_two_ranks;

implements!(Plan, Mode, Servers =>
    Copy + Debug + Display + PartialEq + Serialize + DeserializeOwned + Send + Sync);
implements!(Mode, Servers, Report => Clone + Debug + Default + Eq + Send + Sync);
implements!(Role, Worker, Server, Step<'_, '_> => Debug + Send);
implements!(Server => Sync);

#[test]
fn a_dedicated_server() {
    let plan: Plan = Plan::new(1f32).momentum(0f32).servers(Servers::Dedicated(1usize));
    on_two_ranks(|world, _| {
        let mut values = [vec![0f32]];
        let mut worker: Worker =
            match plan.mode(Mode::Asynchronous).start::<Vec<f32>>(world, &mut values)? {
                Role::Worker(worker) => worker,
                Role::Server(server) => {
                    let Report { updates, lost, .. } = Server::wait(server)?;
                    assert_eq!((updates, lost), (3u64, Vec::<usize>::new()));
                    return Ok(());
                }
            };
        let (): () = worker.step::<[f32; 1], Vec<f32>>(&[[1.0]], &mut values)?;
        assert_eq!(values, [[-1.0]]);
        let (): () = worker.set_learning_rate(2f32)?;
        let (): () = worker.push::<f32>(&[1.0])?;
        let (): () = worker.pull::<Vec<f32>>(&mut values)?;
        assert_eq!(values, [[-3.0]]);
        let backward = worker.step_with::<(), halay::Error>(|step: &mut Step<'_, '_>| {
            step.update::<[f32], [f32]>(0usize, &[1.0], &mut values[0])
        });
        assert_eq!((backward, &values[0][..]), (Ok(()), &[-5.0][..]));
        assert_eq!((worker.index(), worker.workers(), worker.updates()), (0usize, 1usize, 3u64));
        worker.finish()
    });
}

#[test]
fn ranks_that_train_and_serve() {
    assert_eq!((Mode::default(), Servers::default()), (Mode::Synchronous, Servers::Auto));
    on_two_ranks(|world, rank| {
        let plan = Plan::new(1.0).mode(Mode::Bounded(1u32)).servers(Servers::Shared(2usize));
        let mut values = [0f32];
        let Role::Worker(mut worker) = plan.start(world, &mut values)? else { panic!() };
        worker.push(&[[1f32, 2.0][rank]])?;
        let (): () = worker.finish_and_pull::<f32>(&mut values)?;
        assert_eq!(values, [-3.0]);
        Ok(())
    });
}

#[test]
fn a_worker_aborts() {
    on_two_ranks(|world, _| {
        match Plan::new(1.0).servers(Servers::Dedicated(1)).start(world, &mut [0f32])? {
            Role::Worker(worker) => worker.abort("no data"),
            Role::Server(server) => {
                assert!(server.wait().unwrap_err().to_string().contains("no data"))
            }
        }
        Ok(())
    });
}
