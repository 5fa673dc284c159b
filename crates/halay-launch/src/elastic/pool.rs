//! The hosts of an elastic job: which are offered, which are cooling down, and which slots are
//! taken.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::{Range, RangeInclusive};
use std::time::{Duration, Instant};

use super::membership::RankOrder;
use crate::Host;
use crate::hosts::{Login, OwnNames};
use crate::plan::Site;

pub struct Pool {
    cooldown: RangeInclusive<Duration>,
    own: OwnNames,
    /// Every host that was ever offered.
    hosts: Vec<Record>,
    places: HashMap<Login, usize>,
    /// The host and slot of each worker of which some process may remain.
    taken: BTreeMap<usize, (usize, usize)>,
    next_worker: usize,
    next_seniority: usize,
}

struct Record {
    /// Its slots are those on offer now.
    host: Host,
    is_local: bool,
    /// Hosts that have had workers for longer have lower numbers.
    seniority: usize,
    failures: u32,
    cools_until: Option<Instant>,
}

/// Workers to start on one host.
pub struct Batch {
    pub site: Site,
    pub seats: Vec<RankOrder>,
}

impl Pool {
    pub fn new(cooldown: RangeInclusive<Duration>) -> Self {
        let (hosts, places, taken) = Default::default();
        let own = OwnNames::find();
        Pool { cooldown, own, hosts, places, taken, next_worker: 0, next_seniority: 0 }
    }

    /// Replaces the hosts on offer.
    pub fn offer(&mut self, hosts: Vec<Host>) {
        self.hosts.iter_mut().for_each(|record| record.host.slots = 0);
        for host in hosts {
            let place = *self.places.entry(host.login()).or_insert(self.hosts.len());
            match self.hosts.get_mut(place) {
                Some(record) => record.host = host,
                None => {
                    let is_local = host.is_one_of(&self.own);
                    self.hosts.push(Record {
                        host,
                        is_local,
                        seniority: 0,
                        failures: 0,
                        cools_until: None,
                    });
                }
            }
        }
    }

    pub fn slots(&self) -> usize {
        self.hosts.iter().map(|record| record.host.slots).fold(0, usize::saturating_add)
    }

    /// Whether the worker's slot is still on offer.
    pub fn is_wanted(&self, worker: usize) -> bool {
        self.taken.get(&worker).is_some_and(|&(host, slot)| slot < self.hosts[host].host.slots)
    }

    pub fn host_of(&self, worker: usize) -> Option<&Host> {
        self.taken.get(&worker).map(|&(host, _)| &self.hosts[host].host)
    }

    /// Takes up to `room` free slots.
    pub fn fill(&mut self, mut room: usize, now: Instant) -> Vec<Batch> {
        let taken = BTreeSet::from_iter(self.taken.values().copied());
        let mut batches = Vec::new();
        for (place, record) in self.hosts.iter_mut().enumerate() {
            if record.cools_until.is_some_and(|until| now < until) {
                continue;
            }
            let free = (0..record.host.slots).filter(|&slot| !taken.contains(&(place, slot)));
            let slots: Vec<_> = free.take(room).collect();
            if slots.is_empty() {
                continue;
            }
            if taken.range((place, 0)..(place + 1, 0)).next().is_none() {
                self.next_seniority += 1;
                record.seniority = self.next_seniority;
            }
            let workers: Range<_> = self.next_worker..self.next_worker + slots.len();
            (self.next_worker, room) = (workers.end, room - slots.len());
            self.taken.extend(workers.clone().zip(slots.iter().map(|&slot| (place, slot))));
            let (host, is_local) = (record.seniority, record.is_local);
            batches.push(Batch {
                site: Site { host: Some(record.host.clone()), ranks: workers, is_local },
                seats: slots.into_iter().map(|slot| RankOrder { host, slot, is_local }).collect(),
            });
        }
        batches
    }

    /// Notes that a worker has failed. Returns how long its host cools down, unless it does so
    /// already: workers that fail together count once.
    pub fn cool_down(&mut self, worker: usize, now: Instant) -> Option<Duration> {
        let record = &mut self.hosts[self.taken.get(&worker)?.0];
        if record.cools_until.is_some_and(|until| now < until) {
            return None;
        }
        let (least, most) = (*self.cooldown.start(), *self.cooldown.end());
        // The jitter keeps hosts that failed together from returning together.
        let doubled = least.saturating_mul(1 << record.failures.min(31));
        let wait = doubled.saturating_add((least / 16) * fastrand::u32(..16)).min(most);
        (record.failures, record.cools_until) = (record.failures + 1, now.checked_add(wait));
        Some(wait)
    }

    /// Notes that nothing is left of a worker.
    pub fn vacate(&mut self, worker: usize) {
        self.taken.remove(&worker);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn pool_of(hosts: &str) -> Pool {
        let mut pool = Pool::new(SECOND..=5 * SECOND);
        pool.offer(Host::parse_list(hosts).unwrap());
        pool
    }

    fn filled(pool: &mut Pool, room: usize, now: Instant) -> Vec<(usize, usize)> {
        let seats = pool.fill(room, now).into_iter().flat_map(|batch| batch.seats);
        seats.map(|seat| (seat.host, seat.slot)).collect()
    }

    #[test]
    fn a_replacement_takes_the_slot_that_fell_free() {
        let (mut pool, now) = (pool_of("a:2,b:2"), Instant::now());
        assert_eq!(filled(&mut pool, 3, now), [(1, 0), (1, 1), (2, 0)]);
        pool.vacate(0);
        assert_eq!(filled(&mut pool, 9, now), [(1, 0), (2, 1)]);
        pool.offer(Host::parse_list("b:1,a:2").unwrap());
        assert_eq!([1, 2, 3, 4].map(|worker| pool.is_wanted(worker)), [true, true, true, false]);
    }

    #[test]
    fn a_host_cools_down_for_longer_each_time_and_returns_last() {
        let (mut pool, mut now) = (pool_of("a,b"), Instant::now());
        filled(&mut pool, 2, now);
        for (worker, least, most) in [(0, 1, 2), (2, 2, 3), (3, 4, 5), (4, 5, 5)] {
            let wait = pool.cool_down(worker, now).unwrap();
            assert!((least * SECOND..=most * SECOND).contains(&wait), "{wait:?}");
            assert_eq!(pool.cool_down(worker, now), None);
            pool.vacate(worker);
            assert_eq!(filled(&mut pool, 1, now + wait / 2), []);
            now += wait;
            assert!(filled(&mut pool, 1, now)[0].0 > 2);
        }
    }
}
