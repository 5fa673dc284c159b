//! Where the blocks of one window lie in scratch memory, and which of them go to whom.

use std::ops::Range;

use halay_schedule::quantised::{Collectors, Stage};
use halay_transport::Fault;

use crate::host::scratch::Scratch;

/// Which rank of this host collects each block.
pub struct Roles {
    pub collectors: Collectors,
    rank: usize,
    /// This rank's host, and its place there.
    pub host: usize,
    pub place: usize,
    /// By collector, so that all that goes to one is side by side.
    pub blocks: Vec<usize>,
    /// Where each collector's start in `blocks`, and where the last one's end.
    shares: Vec<usize>,
    /// Where each block is in `blocks`.
    positions: Vec<usize>,
}

#[derive(Default)]
pub struct Window {
    pub memory: Scratch,
    /// For each of [`Roles::blocks`] and then for all: the bytes before it, raw and coded.
    raw: Vec<usize>,
    coded: Vec<usize>,
    /// Where each area starts. That of the results is first.
    dealt_out: usize,
    dealt_in: usize,
    raw_out: usize,
    raw_in: usize,
}

impl Roles {
    pub fn new(collectors: Collectors, rank: usize) -> Self {
        let ((host, place), size) = (collectors.places[rank], collectors.places.len());
        let collector = |&block: &usize| collectors.collector(block, host);
        let (mut blocks, mut positions) = (Vec::from_iter(0..size), vec![0; size]);
        blocks.sort_by_key(collector);
        blocks.iter().enumerate().for_each(|(position, &block)| positions[block] = position);
        let places = 0..=collectors.hosts[host].len();
        let shares =
            places.map(|place| blocks.partition_point(|it| collector(it) < place)).collect();
        Roles { collectors, rank, host, place, blocks, shares, positions }
    }

    /// The blocks that this rank collects.
    pub fn collected(&self) -> &[usize] {
        &self.blocks[self.share(self.place)]
    }

    /// Where `block` is among those, if it is.
    pub fn position_among_collected(&self, block: usize) -> usize {
        self.positions[block].saturating_sub(self.shares[self.place])
    }

    /// The blocks on which this rank does a stage's arithmetic.
    pub fn blocks_of(&self, stage: Stage) -> impl Iterator<Item = usize> {
        self.blocks.iter().copied().filter(move |&block| match stage {
            Stage::Load => !self.collectors.collects(self.rank, block),
            Stage::Encode => self.collectors.collects(self.rank, block) && block != self.rank,
            Stage::Sum => block == self.rank,
            _ => true,
        })
    }

    fn share(&self, place: usize) -> Range<usize> {
        self.shares[place]..self.shares[place + 1]
    }

    fn one(&self, block: usize) -> Range<usize> {
        self.positions[block]..self.positions[block] + 1
    }
}

impl Window {
    /// `sizes` has the raw and the coded bytes of each of [`Roles::blocks`].
    pub fn lay_out(
        &mut self,
        roles: &Roles,
        sizes: impl Iterator<Item = (usize, usize)>,
    ) -> Result<(), Fault> {
        let (mut raw, mut coded) = (0, 0);
        self.raw.clear();
        self.coded.clear();
        for size in sizes.chain([(0, 0)]) {
            self.raw.push(raw);
            self.coded.push(coded);
            (raw, coded) = (raw + size.0, coded + size.1);
        }
        let (collected, hosts) = (roles.share(roles.place), &roles.collectors.hosts);
        self.dealt_out = coded;
        self.dealt_in = self.dealt_out + span(&self.coded, collected.clone()).len();
        self.raw_out = self.dealt_in + hosts.len() * self.result(roles, roles.rank).len();
        self.raw_in = self.raw_out + raw;
        self.memory
            .grow_to(self.raw_in + hosts[roles.host].len() * span(&self.raw, collected).len())
    }

    /// A block's quantised result.
    pub fn result(&self, roles: &Roles, block: usize) -> Range<usize> {
        span(&self.coded, roles.one(block))
    }

    /// This host's quantised sum of a block that this rank collects.
    pub fn dealt_out(&self, roles: &Roles, block: usize) -> Range<usize> {
        let first = self.coded[roles.shares[roles.place]];
        shifted(self.result(roles, block), self.dealt_out - first)
    }

    /// Another host's quantised sum of this rank's own block.
    pub fn dealt_in(&self, roles: &Roles, host: usize) -> Range<usize> {
        let bytes = self.result(roles, roles.rank).len();
        shifted(0..bytes, self.dealt_in + host * bytes)
    }

    /// Where this rank's input for a block that another collects starts.
    pub fn raw_out(&self, roles: &Roles, block: usize) -> usize {
        self.raw_out + self.raw[roles.positions[block]]
    }

    /// Where the input of the rank at `place` starts, for a block that this rank collects.
    pub fn raw_in(&self, roles: &Roles, place: usize, block: usize) -> usize {
        let collected = span(&self.raw, roles.share(roles.place));
        self.raw_in + place * collected.len() + self.raw[roles.positions[block]] - collected.start
    }

    /// What a `stage` sends to `peer`, or else receives from it.
    pub fn transfer(
        &self,
        roles: &Roles,
        stage: Stage,
        peer: usize,
        is_sent: bool,
    ) -> Range<usize> {
        let Roles { collectors, rank, .. } = roles;
        let (host, place) = collectors.places[peer];
        let (is_near, is_far) = (host == roles.host && peer != *rank, host != roles.host);
        let (collects_theirs, collects_own) = (
            is_far && collectors.collects(*rank, peer),
            is_far && collectors.collects(peer, *rank),
        );
        match (stage, is_sent) {
            (Stage::Collect, true) if is_near => {
                shifted(span(&self.raw, roles.share(place)), self.raw_out)
            }
            (Stage::Collect, false) if is_near => {
                let bytes = span(&self.raw, roles.share(roles.place)).len();
                shifted(0..bytes, self.raw_in + place * bytes)
            }
            (Stage::Deal, true) if collects_theirs => self.dealt_out(roles, peer),
            (Stage::Deal, false) if collects_own => self.dealt_in(roles, host),
            (Stage::Gather, true) if collects_own => self.result(roles, *rank),
            (Stage::Gather, false) if collects_theirs => self.result(roles, peer),
            (Stage::Spread, true) if is_near => span(&self.coded, roles.share(roles.place)),
            (Stage::Spread, false) if is_near => span(&self.coded, roles.share(place)),
            _ => 0..0,
        }
    }
}

fn span(starts: &[usize], positions: Range<usize>) -> Range<usize> {
    starts[positions.start]..starts[positions.end]
}

fn shifted(range: Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}
