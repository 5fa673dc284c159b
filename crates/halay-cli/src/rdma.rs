//! Trying each pair of two hosts' RDMA ports, for `halay doctor` and `halay bench links`.

use std::io;
use std::time::Duration;

use halay::World;
use halay_verbs::{Rdma, Role, SideChannel, Trial};

struct Messages<'a> {
    world: &'a World,
    peer: usize,
}

/// The lowest rank on each host.
pub fn speakers(world: &World) -> Vec<usize> {
    (0..world.size()).filter(|&rank| world.host_of(rank) == Some(rank)).collect()
}

/// Tries this rank's ports with those of `peer`, which does the same. There are no trials if either
/// has none. See [`Rdma::try_every_pair`].
pub fn try_ports(
    world: &World,
    rdma: Option<&Rdma>,
    peer: usize,
    duration: Option<Duration>,
) -> io::Result<Vec<Trial>> {
    let mut side_channel = Messages { world, peer };
    let peer_has_ports = side_channel.swap(&[rdma.is_some().into()])? == [1];
    let role = if world.rank() < peer { Role::Leader } else { Role::Follower };
    rdma.filter(|_| peer_has_ports)
        .map_or(Ok(Vec::new()), |rdma| rdma.try_every_pair(&mut side_channel, role, duration))
}

impl SideChannel for Messages<'_> {
    fn swap(&mut self, own: &[u8]) -> io::Result<Vec<u8>> {
        let (send, receive) =
            (|| self.world.send_value(own, self.peer), || self.world.receive_value(self.peer));
        let theirs = match self.world.rank() < self.peer {
            true => send().and_then(|()| receive()),
            false => receive().and_then(|theirs| send().map(|()| theirs)),
        };
        theirs.map_err(io::Error::other)
    }
}
