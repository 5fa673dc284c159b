//! Connecting some pairs of ports, and proving each with a transfer. Both ends make the same calls.

use std::io::{self, IoSlice};
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use halay_transport::{Interest, Link};

use super::side_channel::{SideChannel, swap};
use super::{Role, unexpected};
use crate::choice::{Endpoint, Options, Pair};
use crate::link::{Address, LEAST_MESSAGE_BYTES, Rail};
use crate::locked::LEAST_RING_BYTES;
use crate::{Rdma, VerbsLink};

/// One lost packet should not cost a job a port, so a proof sends it again after 0.54 s.
const PROOF_RETRY: u8 = 17;
const PROOF_TIMEOUT: Duration = Duration::from_secs(6);
/// What dead pairs cost once one pair has worked, beyond twice the time that it took.
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(1200);

pub struct Round<'a> {
    pub rdma: &'a Rdma,
    pub side_channel: &'a mut dyn SideChannel,
    pub role: Role,
    pub far: Vec<Endpoint>,
}

/// A link whose calls block, until it `is_late`.
pub struct Blocking<'a> {
    pub link: &'a mut VerbsLink,
    pub is_late: &'a dyn Fn() -> bool,
}

impl<'a> Round<'a> {
    pub fn begin(
        rdma: &'a Rdma,
        side_channel: &'a mut dyn SideChannel,
        role: Role,
    ) -> io::Result<Self> {
        let far: Vec<Endpoint> = swap(side_channel, &rdma.endpoints)?;
        if !Endpoint::are_few(&far) {
            return Err(unexpected());
        }
        Ok(Round { rdma, side_channel, role, far })
    }

    /// Whether each of `pairs` carries a full packet both ways.
    pub fn prove(&mut self, pairs: &[Pair]) -> io::Result<Vec<Result<(), String>>> {
        let mut hasty = self.rdma.resources.options.clone();
        hasty.timeout = PROOF_RETRY;
        let rails = self.connect(pairs, LEAST_RING_BYTES, &hasty)?;
        let (start, first_took) = (Instant::now(), OnceLock::new());
        let is_late = || {
            start.elapsed()
                > first_took.get().map_or(PROOF_TIMEOUT, |&took| took * 3 + STRAGGLER_TIMEOUT)
        };
        let rdma = self.rdma;
        let greeted = at_once(rails, |rail| {
            greet(rdma, vec![rail?], &is_late).inspect(|_| _ = first_took.set(start.elapsed()))
        });
        Ok(self.agree(greeted)?.into_iter().map(|link| link.map(drop)).collect())
    }

    /// A link with a rail on each of `pairs`.
    pub fn open(&mut self, pairs: &[Pair]) -> io::Result<Result<VerbsLink, String>> {
        let options = &self.rdma.resources.options;
        let rails = self.connect(pairs, self.rdma.ring_bytes(pairs.len()), options)?;
        let (rails, start) = (rails.into_iter().collect::<Result<Vec<_>, _>>(), Instant::now());
        let patience = PROOF_TIMEOUT.max(options.patience());
        let link = rails.and_then(|rails| greet(self.rdma, rails, &|| start.elapsed() > patience));
        self.agree(vec![link])?.pop().ok_or_else(unexpected)
    }

    /// Makes a failure at either end that of both. Each keeps its own reason, if it has one.
    pub fn agree<T>(&mut self, own: Vec<Result<T, String>>) -> io::Result<Vec<Result<T, String>>> {
        let failures: Vec<_> = own.iter().map(|outcome| outcome.as_ref().err()).collect();
        let theirs: Vec<Option<String>> = swap(self.side_channel, &failures)?;
        if theirs.len() != own.len() {
            return Err(unexpected());
        }
        let merge = |(own, theirs): (Result<T, _>, Option<String>)| {
            own.and_then(|own| theirs.map_or(Ok(own), |why| Err(format!("at the far end, {why}"))))
        };
        Ok(own.into_iter().zip(theirs).map(merge).collect())
    }

    /// A rail that is connected at both ends, for each of `pairs`.
    fn connect(
        &mut self,
        pairs: &[Pair],
        ring_bytes: usize,
        options: &Options,
    ) -> io::Result<Vec<Result<Rail, String>>> {
        let (rdma, far) = (self.rdma, self.far.clone());
        let ends: Option<Vec<_>> =
            pairs.iter().map(|pair| pair.ends(&rdma.endpoints, &far)).collect();
        let ends = ends.ok_or_else(unexpected)?;
        let rails =
            self.agree(pairs.iter().map(|pair| rdma.rail(pair.near.0, ring_bytes)).collect())?;
        let own: Vec<_> =
            rails.iter().map(|rail| rail.as_ref().map(Rail::address).unwrap_or_default()).collect();
        let theirs: Vec<Address> = swap(self.side_channel, &own)?;
        if theirs.len() != own.len() {
            return Err(unexpected());
        }
        // An address that leads nowhere takes the kernel a second to refuse.
        let connected =
            at_once(rails.into_iter().zip(ends).zip(theirs).collect(), |((rail, ends), peer)| {
                let mut rail = rail?;
                rail.connect(ends, peer, options)
                    .map_err(|error| format!("cannot connect: {error}"))?;
                Ok(rail)
            });
        self.agree(connected)
    }
}

/// A link over `rails`, once a full packet has come over each.
fn greet(rdma: &Rdma, rails: Vec<Rail>, is_late: &dyn Fn() -> bool) -> Result<VerbsLink, String> {
    let (count, packet) = (rails.len(), pattern(LEAST_MESSAGE_BYTES));
    let greeted = VerbsLink::new(rails, rdma.resources.clone()).and_then(|mut link| {
        let mut blocking = Blocking { link: &mut link, is_late };
        (0..count).try_for_each(|_| blocking.send(&packet))?;
        (0..count).try_for_each(|_| blocking.expect(&packet))?;
        Ok(link)
    });
    greeted.map_err(|error| error.to_string())
}

pub fn pattern(bytes: usize) -> Vec<u8> {
    (1..=bytes as u32).map(|at| (at.wrapping_mul(0x9e37_79b1) >> 24) as u8).collect()
}

impl Blocking<'_> {
    pub fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes =
                &bytes[self.persist(Interest::ROOM, |link| link.send(&[IoSlice::new(bytes)]))?..];
        }
        Ok(())
    }

    pub fn next_byte(&mut self) -> io::Result<u8> {
        let mut byte = [0];
        self.persist(Interest::BYTES, |link| link.receive(&mut byte)).map(|_| byte[0])
    }

    /// Reads `bytes`, and fails if others come.
    pub fn expect(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let compare = |link: &mut VerbsLink| {
                let lent = link.lend(bytes.len())?;
                let length = lent.len().min(bytes.len());
                if lent[..length] != bytes[..length] {
                    return Err(io::Error::other("data arrived changed"));
                }
                link.release(length);
                Ok(length)
            };
            bytes = &bytes[self.persist(Interest::BYTES, compare)?..];
        }
        Ok(())
    }

    /// Repeats `attempt` until it moves a byte. It polls for longer than a round trip takes on real
    /// devices, so that a trial does not time the waking of a thread.
    fn persist(
        &mut self,
        interest: Interest,
        mut attempt: impl FnMut(&mut VerbsLink) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let start = Instant::now();
        loop {
            match attempt(self.link)? {
                0 if start.elapsed() < Duration::from_micros(100) => {}
                0 if (self.is_late)() => {
                    return Err(io::Error::other(
                        "a full packet did not arrive; check the switch, its MTU and the partition",
                    ));
                }
                0 => self.link.doze(interest),
                moved => return Ok(moved),
            }
        }
    }
}

/// Does `work` on each of `items`, on a thread of its own if there are several.
fn at_once<T: Send, R: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> Result<R, String> + Sync,
) -> Vec<Result<R, String>> {
    if items.len() == 1 {
        return items.into_iter().map(work).collect();
    }
    thread::scope(|scope| {
        let spawn = |item| {
            thread::Builder::new().name("halay-connect".into()).spawn_scoped(scope, || work(item))
        };
        let threads: Vec<_> = items.into_iter().map(spawn).collect();
        let join = |thread: io::Result<thread::ScopedJoinHandle<_>>| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|_| Err("its thread panicked".into())),
            Err(error) => Err(format!("cannot start a thread: {error}")),
        };
        threads.into_iter().map(join).collect()
    })
}
