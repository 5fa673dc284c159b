//! The tree along which ranks negotiate and pass news.
//!
//! A rank's parent is the rank with its lowest non-zero octal digit cleared. So rank 0 is the root,
//! the depth is log8 of the size, and each subtree is a run of consecutive ranks.

const FAN_OUT: usize = 8;

/// The parent of `rank`, unless it is the root.
pub fn parent(rank: usize) -> Option<usize> {
    (rank != 0).then(|| rank - rank % (span(rank) * FAN_OUT))
}

/// The children of `rank` among `size` ranks, in rising order.
pub fn children(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let limit = if rank == 0 { size } else { span(rank) };
    std::iter::successors(Some(1), |stride| Some(stride * FAN_OUT))
        .take_while(move |&stride| stride < limit)
        .flat_map(move |stride| (1..FAN_OUT).map(move |digit| rank + digit * stride))
        .filter(move |&child| child < size)
}

/// The ranks in the subtree of `rank`, which is not the root.
pub fn subtree(rank: usize, size: usize) -> std::ops::Range<usize> {
    rank..size.min(rank + span(rank))
}

/// The parent and the children.
pub fn neighbours(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    parent(rank).into_iter().chain(children(rank, size))
}

/// The neighbour of `rank` that is next on the way to another rank, `target`.
pub fn toward(rank: usize, target: usize) -> Option<usize> {
    let mut ancestry = std::iter::successors(Some(target), |&node| parent(node));
    ancestry.find(|&node| parent(node) == Some(rank)).or(parent(rank))
}

/// The ranks that `rank` may take as its parent once that is gone, best first: its ancestors, and
/// then every lower rank. So a parent is always lower, and the lowest rank left is the root.
pub fn guardians(rank: usize) -> impl Iterator<Item = usize> + Clone {
    let ancestors = std::iter::successors(parent(rank), |&node| parent(node));
    ancestors
        .clone()
        .chain((0..rank).filter(move |&other| !ancestors.clone().any(|up| up == other)))
}

/// The most ranks in the subtree of `rank`, which is not the root.
fn span(rank: usize) -> usize {
    FAN_OUT.pow(rank.trailing_zeros() / FAN_OUT.ilog2())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_climbs_to_the_common_ancestor_and_descends() {
        let route = |from, to| {
            std::iter::successors(Some(from), |&at| toward(at, to).filter(|_| at != to))
                .collect::<Vec<_>>()
        };
        assert_eq!(route(0o112, 0o23), [0o112, 0o110, 0o100, 0, 0o20, 0o23]);
        assert_eq!(route(0o112, 0o115), [0o112, 0o110, 0o115]);
    }

    #[test]
    fn an_orphan_tries_its_ancestors_and_then_every_lower_rank() {
        assert_eq!(Vec::from_iter(guardians(0o12)), [8, 0, 1, 2, 3, 4, 5, 6, 7, 9]);
        assert_eq!(guardians(0).count(), 0);
    }

    #[test]
    fn every_rank_but_the_root_is_the_child_of_its_parent_alone() {
        for size in [1, 2, 8, 9, 64, 65, 600] {
            let mut edges: Vec<_> = (0..size)
                .flat_map(|rank| children(rank, size).map(move |child| (child, Some(rank))))
                .collect();
            edges.sort();
            assert_eq!(edges, (1..size).map(|rank| (rank, parent(rank))).collect::<Vec<_>>());
        }
        assert_eq!(children(0, 4096).count(), 28);
    }
}
