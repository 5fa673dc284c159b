//! A shard and its connections: what becomes of a worker that ends, is lost, or stalls.

use std::time::Duration;

use halay::{Error, ErrorKind, Result, World};
use halay_core::Log;

use super::{Report, Shard};
use crate::connection::Connection;
use crate::start::label;
use crate::worker::Client;

pub struct Service {
    world: World,
    shard: Shard,
    /// By seat. This rank's own worker has none, and nor has one that is gone.
    pub connections: Vec<Option<Connection>>,
    lost: Vec<usize>,
    /// For how long nothing has moved while a worker waited, and how long at the last warning.
    stalled_for: Duration,
    warned_at: Duration,
}

impl Service {
    pub fn new(world: &World, shard: Shard, connections: Vec<Option<Connection>>) -> Self {
        let (stalled_for, warned_at) = Default::default();
        Service {
            world: world.clone(),
            shard,
            connections,
            lost: Vec::new(),
            stalled_for,
            warned_at,
        }
    }

    /// Serves each worker once, and returns whether anything moved.
    pub fn pass(&mut self, mut own_worker: Option<&mut Client>) -> Result<bool> {
        let mut has_moved = false;
        for seat in 0..self.connections.len() {
            if let Some(connection) = &mut self.connections[seat] {
                has_moved |= connection.data.begin_pass();
                has_moved |= self.shard.serve(seat, &mut connection.data);
                if let Some(error) = connection.trouble() {
                    self.part(seat, error)?;
                    has_moved = true;
                }
            } else if self.shard.seats[seat].rank == self.world.rank()
                && let Some(client) = &mut own_worker
            {
                has_moved |= self.shard.serve(seat, *client);
            }
        }
        has_moved |= self.shard.settle();
        if has_moved {
            (self.stalled_for, self.warned_at) = Default::default();
        }
        Ok(has_moved)
    }

    /// Runs the stall clock.
    pub fn tick(&mut self, elapsed: Duration) -> Result<()> {
        let Some(seat) = self.shard.laggard() else { return Ok(()) };
        self.stalled_for += elapsed;
        let (settings, rank) = (&self.world.as_ref().job().settings, self.shard.seats[seat].rank);
        let stall = || {
            format!(
                "the server on {} has waited {:.1} s for {} to push or finish; look at that worker",
                label(&self.world, self.world.rank()),
                self.stalled_for.as_secs_f64(),
                label(&self.world, rank),
            )
        };
        if settings.stall_timeout.is_some_and(|timeout| self.stalled_for >= timeout) {
            let message = format!("{}, or raise HALAY_STALL_TIMEOUT", stall());
            return self.part(seat, Error::new(ErrorKind::Timeout, message).blaming(rank));
        }
        if settings.stall_warn.is_some_and(|period| self.stalled_for >= self.warned_at + period) {
            Log(settings.log).warn(stall());
            self.warned_at = self.stalled_for;
        }
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        self.connections.iter().all(Option::is_none)
            && self.shard.seats.iter().all(|seat| seat.is_done())
    }

    pub fn into_report(self) -> Report {
        Report { updates: self.shard.updates, lost: self.lost }
    }

    /// Closes the connection to a worker. Unless that one had finished, `error` says why.
    fn part(&mut self, seat: usize, error: Error) -> Result<()> {
        let (rank, has_finished) = (self.shard.seats[seat].rank, self.shard.seats[seat].has_left);
        if let Some(connection) = self.connections[seat].take().filter(|_| !has_finished) {
            // It may be only slow.
            connection.close_over(&error);
        }
        if !has_finished {
            self.lost.push(rank);
            if !self.shard.can_spare(seat)
                || rank == self.world.rank()
                || self.lost.len() == self.connections.len()
            {
                return Err(error);
            }
            self.world.as_ref().job().report_failure(&error);
            Log(self.world.as_ref().job().settings.log)
                .warn(format_args!("{error}; training goes on without rank {rank}"));
        }
        self.shard.seats[seat].vacate();
        Ok(())
    }
}
