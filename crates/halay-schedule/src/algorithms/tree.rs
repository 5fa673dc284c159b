//! The double binary tree: 2·ceil(log2 n) rounds, in which a rank sends at most 2b bytes.
//!
//! Each of two blocks is reduced up a tree of its own and sent back down. A node's height is the
//! number of zeros that end its index, so odd nodes are leaves. The second tree numbers the ranks
//! so that the leaves of the first do its forwarding.
//!
//! ```text
//! 0 - 4 -+- 2 -+- 1
//!        |     +- 3
//!        +- 6 -+- 5
//!              +- 7
//! ```
//!
//! Each level lags one chunk behind the one that feeds it, so that all levels work at once.

use super::doublings;
use crate::{Blocks, Operands, Schedule, Source, Step};

pub fn allreduce(rank: usize, size: usize) -> Schedule {
    let mut steps = one_tree(0, rank, size, |node| node);
    steps.extend(if size.is_multiple_of(2) {
        one_tree(1, size - 1 - rank, size, |node| size - 1 - node)
    } else {
        one_tree(1, (rank + size - 1) % size, size, |node| (node + 1) % size)
    });
    Schedule::new(2, steps)
}

/// Every rank orders a tree's edges alike, upward ones first and then by the lower node's height
/// and index. With one order for all, no two ranks can wait for each other.
fn one_tree(block: usize, node: usize, size: usize, rank_of: impl Fn(usize) -> usize) -> Vec<Step> {
    let block = Blocks::one(block);
    let lag_up = |lower: usize| height(lower);
    let lag_down = |lower: usize| 2 * doublings(size) - 1 - height(lower);
    let (mut up, mut down) = (Vec::new(), Vec::new());
    let mut own = 1;
    for child in children(node, size) {
        let incoming = descendants(child, size) + 1;
        let reduce = Step::reduce(rank_of(child), block, Operands { own, incoming });
        up.push(Step { lag: lag_up(child), ..reduce });
        down.push(Step {
            lag: lag_down(child),
            ..Step::send(rank_of(child), block, Source::Output)
        });
        own += incoming;
    }
    if node != 0 {
        let parent = rank_of(parent(node, size));
        up.push(Step { lag: lag_up(node), ..Step::send(parent, block, Source::holding(own)) });
        down.push(Step { lag: lag_down(node), ..Step::receive(parent, block) });
    }
    up.extend(down);
    up
}

fn height(node: usize) -> usize {
    node.trailing_zeros() as usize
}

fn parent(node: usize, size: usize) -> usize {
    let lowest_bit = 1 << height(node);
    let above = (node - lowest_bit) | (2 * lowest_bit);
    if above < size { above } else { node - lowest_bit }
}

/// Ordered by height, then index.
fn children(node: usize, size: usize) -> impl Iterator<Item = usize> {
    (0..doublings(size))
        .flat_map(move |level| [node.wrapping_sub(1 << level), node + (1 << level)])
        .filter(move |&other| (1..size).contains(&other) && parent(other, size) == node)
}

fn descendants(node: usize, size: usize) -> usize {
    children(node, size).map(|child| descendants(child, size) + 1).sum()
}
