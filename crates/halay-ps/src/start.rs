//! Start-up: the ranks compare plans and variables, and take their roles.

use std::sync::mpsc;

use halay::{BufferMut, Error, ErrorKind, Result, World};
use halay_bootstrap::Environment;
use halay_core::Log;
use serde::{Deserialize, Serialize};

use crate::connection::{Connection, TOKEN_BITS};
use crate::node::Node;
use crate::server::{Service, Shard};
use crate::shards::Shards;
use crate::worker::Client;
use crate::{Plan, Server, Worker};

/// What a rank is to do. One that both trains and serves is a worker.
#[derive(Debug)]
#[must_use]
pub enum Role {
    /// It trains.
    Worker(Worker),
    /// It only serves, and has begun to.
    Server(Server),
}

#[derive(Serialize, Deserialize)]
struct Application {
    plan: Plan,
    is_ps_task: bool,
    /// That of rank 0 numbers the links.
    token: u32,
}

/// Who does what.
struct Roles {
    servers: Vec<usize>,
    workers: Vec<usize>,
    token: u32,
}

pub fn start<V>(plan: Plan, world: &World, variables: &mut [V]) -> Result<Role>
where
    V: BufferMut<Element = f32>,
{
    let _label = world.as_ref().label_calls("the parameter server's start");
    let cast = Roles::agree(plan, world)?;
    let [as_server, as_worker] = [&cast.servers, &cast.workers]
        .map(|ranks| ranks.iter().position(|&rank| rank == world.rank()));

    let shape = |of: &V| of.shape().map_or_else(|| vec![of.elements().len()], <[usize]>::to_vec);
    let own = Vec::from_iter(variables.iter().map(shape));
    let counts = variables.iter().map(|variable| variable.elements().len()).collect();
    let mut model: (_, Vec<usize>) = (own.clone(), counts);
    world.broadcast_value(&mut model, cast.workers[0])?;
    let (shapes, counts) = model;
    let shards = Shards::new(&counts, cast.servers.len());

    let shard = as_server.map(|server| Shard::new(&plan, shards.length(server), &cast.workers));
    let shard = shard.map(|shard| shard.ok_or_else(|| out_of_memory(world))).transpose();
    let mismatch = as_worker.and_then(|_| compare(world, &own, &shapes, cast.workers[0]));
    let objections = world.allgather_values(&mismatch.or(shard.as_ref().err().cloned()))?;
    if let Some(objection) = objections.into_iter().flatten().next() {
        return Err(objection);
    }
    cast.announce(&plan, world, counts.iter().sum());

    let service = shard?.map(|shard| {
        let connections = cast.connect(world, &cast.workers, |worker| (world.rank(), worker));
        Service::new(world, shard, connections)
    });
    let Some(index) = as_worker else {
        return Ok(Role::Server(Server::new(Node::spawn(world, service, None)?)));
    };
    let connections = cast.connect(world, &cast.servers, |server| (server, world.rank()));
    let (answer, answers) = mpsc::channel();
    let node = Node::spawn(world, service, Some(Client::new(shards, connections, answer)))?;
    let variables_agreed = shapes.into_iter().zip(counts).collect();
    let mut worker =
        Worker::new(node, answers, variables_agreed, (index, cast.workers.len()), &plan);
    if index == 0 { worker.assign(variables) } else { worker.pull(variables) }?;
    Ok(Role::Worker(worker))
}

impl Roles {
    fn agree(plan: Plan, world: &World) -> Result<Self> {
        let is_ps_task = Environment::of_this_process().is_ps_task();
        let token = fastrand::u32(..1 << TOKEN_BITS);
        let all = world.allgather_values(&Application { plan, is_ps_task, token })?;
        let refused = |why| Error::new(ErrorKind::InvalidCall, why).during("parameter server");
        for (rank, Application { plan, .. }) in all.iter().enumerate() {
            plan.check().map_err(|why| refused(why).blaming(rank))?;
            if *plan != all[0].plan {
                let (first, other) = (label(world, 0), label(world, rank));
                let message = format!(
                    "ranks disagree on the parameter server: {first} has ({}), and {other} has \
                     ({plan}); give all ranks the same",
                    all[0].plan
                );
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
        }
        let tasks = Vec::from_iter(all.iter().map(|rank| rank.is_ps_task));
        let (servers, workers) = plan.servers.place(&tasks).map_err(refused)?;
        Ok(Roles { servers, workers, token: all[0].token })
    }

    /// One for each of `peers`, and `None` for this rank. `ends` gives the server and the worker.
    fn connect(
        &self,
        world: &World,
        peers: &[usize],
        ends: impl Fn(usize) -> (usize, usize),
    ) -> Vec<Option<Connection>> {
        let connect = |&peer| {
            let (server, worker) = ends(peer);
            (server != worker).then(|| Connection::new(world, self.token, server, worker))
        };
        peers.iter().map(connect).collect()
    }

    fn announce(&self, plan: &Plan, world: &World, elements: usize) {
        if world.rank() == 0 && world.size() > 1 {
            let [servers, workers] = [&self.servers, &self.workers]
                .map(|ranks| halay_core::RankSet::from_iter(ranks.iter().copied()));
            Log(world.as_ref().job().settings.log).info(format_args!(
                "parameter server, {}: {elements} values on {servers}, and workers on {workers}",
                plan.mode
            ));
        }
    }
}

/// How this worker's variables differ from those of the `first`.
fn compare(
    world: &World,
    own: &[Vec<usize>],
    theirs: &[Vec<usize>],
    first: usize,
) -> Option<Error> {
    let (here, there) = (label(world, world.rank()), label(world, first));
    let difference = match own.iter().zip(theirs).position(|(own, theirs)| own != theirs) {
        Some(index) => format!(
            "the shape of variable {index}: {:?} on {there}, {:?} on {here}",
            theirs[index], own[index]
        ),
        None if own.len() != theirs.len() => {
            format!("the number of variables: {} on {there}, {} on {here}", theirs.len(), own.len())
        }
        None => return None,
    };
    let message = format!("workers disagree on {difference}; give all the same model");
    Some(Error::new(ErrorKind::Mismatch, message).blaming(world.rank()))
}

fn out_of_memory(world: &World) -> Error {
    let message = format!(
        "{} has no memory for its shard of the variables; use more servers",
        label(world, world.rank())
    );
    Error::new(ErrorKind::System, message).blaming(world.rank())
}

/// How messages name `rank`.
pub fn label(world: &World, rank: usize) -> String {
    world.as_ref().job().session.topology().label(rank)
}
