//! What all ranks must agree on: who serves, how values change, and who waits for whom.

use std::fmt;

use halay::{BufferMut, Result, World};
use serde::{Deserialize, Serialize};

use crate::Role;

/// How to train. Every rank must start the same plan. The [crate's page](crate) has an example.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[must_use]
pub struct Plan {
    pub(crate) learning_rate: f32,
    pub(crate) momentum: f32,
    pub(crate) mode: Mode,
    pub(crate) servers: Servers,
}

/// When a gradient is applied, and how far workers may drift apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Mode {
    /// An update is the mean of one gradient from each worker that has not finished, summed in the
    /// order of their ranks. A lost worker fails the job.
    #[default]
    Synchronous,
    /// Each gradient is an update, applied as it arrives. Nobody waits, and training goes on
    /// without a lost worker.
    Asynchronous,
    /// As [`Asynchronous`](Self::Asynchronous), with this bound on staleness: what a worker pulls
    /// after its `n`th push holds the first `n - bound` pushes of every other, or all that one made
    /// before it finished or was lost.
    Bounded(u32),
}

/// Which ranks serve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Servers {
    /// The `ps` tasks of `TF_CONFIG`. If there are none, every rank is a worker and a server.
    #[default]
    Auto,
    /// The last so many ranks, which do not train.
    Dedicated(usize),
    /// So many ranks, evenly spaced from rank 0, which are workers too.
    Shared(usize),
}

impl Plan {
    /// Synchronous SGD with no momentum, on [`Servers::Auto`].
    pub fn new(learning_rate: f32) -> Self {
        Plan { learning_rate, momentum: 0.0, mode: Mode::default(), servers: Servers::default() }
    }

    /// Makes an update `velocity = momentum * velocity + gradient`, and then
    /// `value -= learning_rate * velocity`. It is at least 0, and below 1.
    pub fn momentum(self, momentum: f32) -> Self {
        Plan { momentum, ..self }
    }

    /// Says when a gradient is applied.
    pub fn mode(self, mode: Mode) -> Self {
        Plan { mode, ..self }
    }

    /// Says which ranks serve.
    pub fn servers(self, servers: Servers) -> Self {
        Plan { servers, ..self }
    }

    /// Starts the servers with the first worker's `variables`, and gives every other worker the
    /// servers' values. It is an ordered call on `world`, and a refusal reaches all ranks.
    ///
    /// List the variables in the order of the forward pass. Those of a rank that only serves are
    /// not looked at, and may be none.
    pub fn start<V>(self, world: &World, variables: &mut [V]) -> Result<Role>
    where
        V: BufferMut<Element = f32>,
    {
        crate::start::start(self, world, variables)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        check_learning_rate(self.learning_rate)?;
        match (0.0..1.0).contains(&self.momentum) {
            true => Ok(()),
            false => Err(format!("the momentum is {}; give one from 0 to below 1", self.momentum)),
        }
    }
}

pub fn check_learning_rate(rate: f32) -> Result<(), String> {
    match (0.0..f32::INFINITY).contains(&rate) {
        true => Ok(()),
        false => Err(format!("the learning rate is {rate}; give a finite one, of 0 or more")),
    }
}

impl Servers {
    /// The ranks of the servers and of the workers. `is_ps_task` has an entry for each rank.
    pub(crate) fn place(self, is_ps_task: &[bool]) -> Result<(Vec<usize>, Vec<usize>), String> {
        let size = is_ps_task.len();
        let (tasks, others): (Vec<_>, Vec<_>) = (0..size).partition(|&rank| is_ps_task[rank]);
        match self {
            Servers::Auto if tasks.is_empty() => Ok((others.clone(), others)),
            Servers::Auto if others.is_empty() => {
                Err("TF_CONFIG makes every rank a ps task; add a worker".into())
            }
            Servers::Auto => Ok((tasks, others)),
            Servers::Dedicated(0) | Servers::Shared(0) => Err("ask for 1 server or more".into()),
            Servers::Dedicated(count) if count == tasks.len() && count < size => {
                Ok((tasks, others))
            }
            _ if !tasks.is_empty() => Err(format!(
                "the plan has {self}, but TF_CONFIG has {} ps tasks; leave the servers to TF_CONFIG",
                tasks.len()
            )),
            Servers::Dedicated(count) if count < size => {
                Ok(((size - count..size).collect(), (0..size - count).collect()))
            }
            Servers::Shared(count) if count <= size => {
                Ok(((0..count).map(|index| index * size / count).collect(), others))
            }
            Servers::Dedicated(_) => Err(format!(
                "{self} leave no worker in a world of {size}; start more ranks, or have servers \
                 share the workers' processes"
            )),
            Servers::Shared(_) => {
                Err(format!("{self} do not fit a world of {size}; start more ranks"))
            }
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { learning_rate, momentum, mode, servers } = self;
        write!(f, "{mode}, learning rate {learning_rate}, momentum {momentum}, {servers}")
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Mode::Synchronous => f.write_str("synchronous"),
            Mode::Asynchronous => f.write_str("asynchronous"),
            Mode::Bounded(bound) => write!(f, "staleness up to {bound}"),
        }
    }
}

impl fmt::Display for Servers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Servers::Auto => f.write_str("the default servers"),
            Servers::Dedicated(count) => write!(f, "{count} dedicated servers"),
            Servers::Shared(count) => write!(f, "{count} shared servers"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_are_placed_or_refused() {
        let (plain, tasks) = ([false; 4], [false, true, false, true]);
        let all = || vec![0, 1, 2, 3];
        assert_eq!(Servers::Auto.place(&plain), Ok((all(), all())));
        assert_eq!(Servers::Shared(2).place(&plain), Ok((vec![0, 2], all())));
        assert_eq!(Servers::Dedicated(1).place(&plain), Ok((vec![3], vec![0, 1, 2])));
        for servers in [Servers::Auto, Servers::Dedicated(2)] {
            assert_eq!(servers.place(&tasks), Ok((vec![1, 3], vec![0, 2])));
        }
        for (servers, ranks, expected) in [
            (Servers::Auto, [true; 4], "add a worker"),
            (Servers::Shared(0), plain, "1 server or more"),
            (Servers::Shared(5), plain, "do not fit a world of 4"),
            (Servers::Dedicated(4), plain, "leave no worker"),
            (Servers::Dedicated(1), tasks, "TF_CONFIG has 2 ps tasks"),
        ] {
            let error = servers.place(&ranks).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
