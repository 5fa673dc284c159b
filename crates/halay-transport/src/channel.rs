//! A set of links, at most one to each peer, opened on first use.

use std::io;
use std::sync::Arc;

use halay_core::Error;

use crate::{Gauge, Interest, Link, Metered, Registry};

/// Opens a channel's links.
pub trait Connector: Send {
    /// The link to `peer`, or `None` while it is being opened. The channel's
    /// [`Doorbell`](crate::Doorbell) rings when it is time to ask again.
    fn poll_link(&mut self, peer: usize) -> Result<Option<Box<dyn Link>>, Error>;

    /// Where the link to `peer` shows how it stands, whether or not it is open yet.
    fn gauge(&mut self, peer: usize) -> Arc<Gauge> {
        let _ = peer;
        Arc::default()
    }
}

/// Why a channel can go no further.
#[derive(Debug)]
pub enum Fault {
    /// `peer` is in a different call.
    Mismatch {
        /// The rank that sent `theirs`.
        peer: usize,
        /// The signature of this rank's call.
        own: u128,
        /// The signature of that rank's.
        theirs: u128,
    },
    /// The link to `peer` failed.
    Broken {
        /// The rank at the other end.
        peer: usize,
        /// What the link said.
        cause: io::Error,
    },
    /// A link could not be opened.
    Unopened(Error),
    /// This rank cannot go on, for a reason of its own.
    Own(Error),
}

/// The links of one stream of calls. Streams never share links, so none can block another.
pub struct Channel {
    rank: usize,
    links: Vec<Option<Metered>>,
    connector: Box<dyn Connector>,
    /// That of any link which has had one.
    registry: Option<Arc<dyn Registry>>,
    /// What the next sleep waits for, one entry to a peer.
    watched: Vec<(usize, Interest)>,
}

impl Channel {
    /// The channel of `rank` out of `size` ranks.
    pub fn new(rank: usize, size: usize, connector: Box<dyn Connector>) -> Self {
        let links = (0..size).map(|_| None).collect();
        Channel { rank, links, connector, registry: None, watched: Vec::new() }
    }

    /// This end's rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.links.len()
    }

    /// The link to `peer`, or `None` while it is being opened.
    #[inline]
    pub fn link(&mut self, peer: usize) -> Result<Option<&mut Metered>, Fault> {
        if self.links[peer].is_none() {
            self.open(peer)?;
        }
        Ok(self.links[peer].as_mut())
    }

    /// Whether the link to `peer` is open.
    #[inline]
    pub fn is_open(&self, peer: usize) -> bool {
        self.links[peer].is_some()
    }

    /// Makes the next [`sleep`](crate::sleep) end when `interest` is met on the link to `peer`.
    pub fn watch(&mut self, peer: usize, interest: Interest) {
        match self.watched.iter_mut().find(|(watched, _)| *watched == peer) {
            Some((_, known)) => {
                known.bytes |= interest.bytes;
                known.room |= interest.room;
            }
            None => self.watched.push((peer, interest)),
        }
    }

    /// The peers that the next sleep waits for.
    pub fn watched_peers(&self) -> impl Iterator<Item = usize> {
        self.watched.iter().map(|&(peer, _)| peer)
    }

    /// Closes every link, which ends the wait of any peer that has heard nothing else.
    pub fn close(&mut self) {
        self.links.fill_with(|| None);
        self.registry = None;
    }

    #[inline]
    pub(crate) fn registry(&self) -> Option<&dyn Registry> {
        self.registry.as_deref()
    }

    /// The open ones among the watched links, by rising peer.
    pub(crate) fn watched_links(&mut self) -> impl Iterator<Item = (&mut Box<dyn Link>, Interest)> {
        self.watched.sort_unstable_by_key(|&(peer, _)| peer);
        let (mut links, mut passed) = (self.links.iter_mut(), 0);
        self.watched.iter().filter_map(move |&(peer, interest)| {
            let link = links.nth(peer - passed);
            passed = peer + 1;
            Some((&mut link?.as_mut()?.link, interest))
        })
    }

    /// Shows on the gauges what a sleep waits for.
    pub(crate) fn show_watches(&mut self) {
        self.show(|interest| interest);
    }

    pub(crate) fn forget_watches(&mut self) {
        self.show(|_| Interest::default());
        self.watched.clear();
    }

    fn show(&mut self, shown: fn(Interest) -> Interest) {
        for &(peer, interest) in &self.watched {
            match &self.links[peer] {
                Some(open) => open.gauge.show(shown(interest)),
                None if peer == self.rank => {}
                None => self.connector.gauge(peer).show(shown(interest)),
            }
        }
    }

    #[cold]
    fn open(&mut self, peer: usize) -> Result<(), Fault> {
        let link = self.connector.poll_link(peer).map_err(Fault::Unopened)?;
        self.registry = self.registry.take().or_else(|| link.as_ref()?.registry());
        self.links[peer] = link.map(|link| Metered { link, gauge: self.connector.gauge(peer) });
        Ok(())
    }
}
