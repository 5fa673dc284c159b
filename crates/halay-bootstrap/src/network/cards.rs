//! This host's interfaces, as the check of each card sees them.

use std::fs;

use super::{Interface, Network, is_virtual, pairs};
use crate::checkup::cards::{Card, State};

/// A host with many virtual functions lists only its first.
const MAX_CARDS: usize = 64;

impl Network {
    /// Those that a job would stripe over, and then those that it could not use. Bridges, tunnels
    /// and what the filters bar are left out.
    pub fn cards(&self) -> Vec<Card> {
        let up = self.allowed.iter().map(|interface| (interface.name.clone(), State::Up));
        let addressed = Interface::all().unwrap_or_default();
        let down = addressed.iter().filter(|(_, is_up)| !is_up);
        let down = down.map(|(interface, _)| (interface.name.clone(), State::Down));
        let listed = fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
        let mut bare: Vec<_> = listed.flat_map(|entry| entry.file_name().into_string()).collect();
        bare.retain(|name| addressed.iter().all(|(interface, _)| interface.name != *name));
        bare.sort_unstable();

        let mut cards = Vec::<Card>::new();
        for (name, state) in
            up.chain(down).chain(bare.into_iter().map(|name| (name, State::NoAddress)))
        {
            let is_new = cards.iter().all(|card| card.name != name);
            if is_new && !is_virtual(&name) && cards.len() < MAX_CARDS {
                let (mtu_bytes, mbits_s) = (pairs::mtu_bytes(&name), pairs::mbits_s(&name));
                cards.push(Card { name, state, mtu_bytes, mbits_s });
            }
        }
        cards
    }
}
