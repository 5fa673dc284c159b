//! Which hosts meet, and when, so that no host is in two measurements at once.

/// The rounds in which each of so many `hosts` meets every other.
pub fn rounds(hosts: usize) -> usize {
    hosts.next_multiple_of(2).saturating_sub(1)
}

/// A round-robin tournament. The host that would meet itself meets the last, if their number is even.
pub fn partner(host: usize, round: usize, hosts: usize) -> Option<usize> {
    let circle = rounds(hosts);
    let opposite = (2 * round + circle - host % circle) % circle;
    match host {
        _ if host == circle => Some(round),
        _ if opposite == host => (circle < hosts).then_some(circle),
        _ => Some(opposite),
    }
}

/// Puts each of `items` in the first batch after the last that has either of its two hosts.
pub fn batches<T>(items: Vec<T>, hosts: usize, hosts_of: impl Fn(&T) -> [usize; 2]) -> Vec<Vec<T>> {
    let (mut batches, mut next_free) = (Vec::<Vec<T>>::new(), vec![0; hosts]);
    for item in items {
        let [one, other] = hosts_of(&item);
        let batch = next_free[one].max(next_free[other]);
        (next_free[one], next_free[other]) = (batch + 1, batch + 1);
        batches.resize_with(batches.len().max(batch + 1), Vec::new);
        batches[batch].push(item);
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_host_meets_every_other_once() {
        for (hosts, host) in (2..10).flat_map(|hosts| (0..hosts).map(move |host| (hosts, host))) {
            let meeting = |round| {
                partner(host, round, hosts)
                    .inspect(|&other| assert_eq!(partner(other, round, hosts), Some(host)))
            };
            let mut met: Vec<_> = (0..rounds(hosts)).filter_map(meeting).chain([host]).collect();
            met.sort_unstable();
            assert_eq!(met, Vec::from_iter(0..hosts));
        }
    }

    #[test]
    fn no_host_is_twice_in_a_batch() {
        let batches = batches(vec![[0, 1], [1, 0], [2, 3], [0, 2]], 4, |&pair| pair);
        assert_eq!(batches, [vec![[0, 1], [2, 3]], vec![[1, 0]], vec![[0, 2]]]);
    }
}
