//! Rank 0's watch over the heartbeats of the other ranks, until the control tree takes over.

use halay_core::{Error, ErrorKind, Loss, Result};
use halay_engine::Heartbeats;

pub struct Silence {
    /// For each rank, the lowest that may share its host, and the ticks since its last heartbeat.
    ranks: Vec<(usize, u32)>,
}

impl Silence {
    pub fn new(hosts: Vec<usize>) -> Self {
        Silence { ranks: hosts.into_iter().map(|host| (host, 0)).collect() }
    }

    pub fn handle_heartbeat(&mut self, rank: usize) {
        self.ranks[rank].1 = 0;
    }

    pub fn handle_tick(&mut self, heartbeats: Heartbeats) -> Result<()> {
        self.ranks.iter_mut().skip(1).for_each(|(_, ticks)| *ticks = ticks.saturating_add(1));
        let Some(rank) = self.ranks.iter().position(|&(_, ticks)| ticks > heartbeats.ticks_allowed)
        else {
            return Ok(());
        };
        // A rank 0 that hears no other host may be the one that is cut off, and may still be heard.
        let is_heard_afar =
            |&(host, ticks): &(usize, u32)| host != 0 && ticks < heartbeats.ticks_allowed / 2;
        let what = format!(
            "rank 0 heard nothing from rank {rank} within HALAY_PEER_TIMEOUT during start-up"
        );
        Err(if self.ranks[rank].0 == 0 || self.ranks.iter().any(is_heard_afar) {
            let message =
                format!("{what}: that rank is frozen or unreachable; check it and its network");
            Error::new(ErrorKind::Start, message).blaming(rank)
        } else {
            let message = format!("{what}; check both, and the network between them");
            Error::new(ErrorKind::Start, message).between([0, rank], Loss::BrokenPath)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn rank_0_blames_a_far_rank_only_if_it_hears_another() {
        let verdict = |beating: &[usize]| {
            let (mut silence, heartbeats) =
                (Silence::new(vec![0, 0, 2, 3]), Heartbeats::new(Some(Duration::from_secs(8))));
            let tick = |_| {
                beating.iter().for_each(|&rank| silence.handle_heartbeat(rank));
                silence.handle_tick(heartbeats).err()
            };
            (0..9).find_map(tick).map(|error| (error.rank(), error.ends()))
        };
        assert_eq!(verdict(&[1, 2, 3]), None);
        assert_eq!(verdict(&[]), Some((Some(1), None)));
        assert_eq!(verdict(&[1, 3]), Some((Some(2), None)));
        assert_eq!(verdict(&[1]), Some((None, Some([0, 2]))));
    }
}
