//! The collectives that move elements, against what each rank is known to hold.

use super::expect;
use crate::{ProcessSet, Shaped};

/// The elements in a row of an uneven call.
const WIDTH: usize = 3;

pub fn check(set: &ProcessSet, length: usize, root: usize) {
    even(set, length, root);
    uneven(set, length / WIDTH + length % WIDTH, root);
    if set.size() > 1 {
        messages(set, length);
    }
    values(set, length.min(1000), root);
}

/// What rank `from` has for rank `to`. No two such pieces are alike.
fn piece(from: usize, to: usize, length: usize) -> Vec<u32> {
    (0..length).map(|at| ((at * 61 + from) * 67 + to) as u32).collect()
}

fn joined(set: &ProcessSet, piece: impl Fn(usize) -> Vec<u32>) -> Vec<u32> {
    (0..set.size()).flat_map(piece).collect()
}

fn even(set: &ProcessSet, length: usize, root: usize) {
    let rank = set.rank();
    let (own, of_root) = (piece(rank, 0, length), piece(root, 0, length));
    let (all, dealt) =
        (joined(set, |from| piece(from, 0, length)), joined(set, |to| piece(rank, to, length)));
    let blank = |pieces| vec![u32::MAX; pieces * length];

    let named = set.submit("broadcast").broadcast(own.clone(), root).unwrap();
    let mut buffer = own.clone();
    set.broadcast(&mut buffer, root).unwrap();
    expect(set, "broadcast", &buffer, &of_root);
    expect(set, "named broadcast", &named.wait().unwrap(), &of_root);

    let mut output = blank(set.size());
    set.allgather_into(&own, &mut output).unwrap();
    expect(set, "allgather_into", &output, &all);

    output = blank(set.size());
    output[rank * length..][..length].copy_from_slice(&own);
    set.allgather_in_place(&mut output).unwrap();
    expect(set, "allgather_in_place", &output, &all);

    set.alltoall_into(&dealt, &mut output).unwrap();
    let received = joined(set, |from| piece(from, rank, length));
    expect(set, "alltoall_into", &output, &received);
    expect(set, "even alltoall", set.alltoall(&dealt, None).unwrap().elements(), &received);

    set.gather_into(&own, &mut output, root).unwrap();
    expect(set, "gather_into", &output, if rank == root { &all } else { &received });

    let mut output = blank(1);
    set.scatter_into(if rank == root { &dealt[..] } else { &[] }, &mut output, root).unwrap();
    expect(set, "scatter_into", &output, &piece(root, rank, length));

    set.barrier().unwrap();
    set.submit("barrier").barrier().unwrap().wait().unwrap();
}

fn uneven(set: &ProcessSet, most_rows: usize, root: usize) {
    let (rank, ranks) = (set.rank(), 0..set.size());
    let rows = |from: usize, to: usize| most_rows * [2, 0, 1][(from + 2 * to) % 3] / 2;
    let part = |from, to| piece(from, to, rows(from, to) * WIDTH);
    let shaped = |elements: Vec<u32>| {
        let shape = [elements.len() / WIDTH, WIDTH];
        Shaped::new(elements, shape)
    };
    let (own, dealt) = (shaped(part(rank, 0)), shaped(joined(set, |to| part(rank, to))));
    let splits: Vec<_> = ranks.clone().map(|to| rows(rank, to)).collect();
    let expect_parts = |what, found: &crate::Gathered<u32>, to| {
        expect(set, what, found.rows(), &Vec::from_iter(ranks.clone().map(|from| rows(from, to))));
        expect(set, what, found.elements(), &joined(set, |from| part(from, to)));
    };

    let gathers =
        [0, 1].map(|to| set.submit(format!("allgather {to}")).allgather(shaped(part(rank, to))));
    let deals = [0, 1]
        .map(|at| set.submit(format!("alltoall {at}")).alltoall(dealt.clone(), Some(&splits)));
    let group =
        set.submit("group").grouped_allgather((0..3).map(|to| shaped(part(rank, to))).collect());

    expect_parts("allgather", &set.allgather(&own).unwrap(), 0);
    expect_parts("alltoall", &set.alltoall(&dealt, Some(&splits)).unwrap(), rank);
    let gathered = set.gather(&own, root).unwrap();
    assert_eq!(gathered.inspect(|found| expect_parts("gather", found, 0)).is_some(), rank == root);
    expect(set, "scatter", &set.scatter(&dealt, Some(&splits), root).unwrap(), &part(root, rank));

    for (to, pending) in gathers.into_iter().enumerate() {
        expect_parts("named allgather", &pending.unwrap().wait().unwrap().1, to);
    }
    for pending in deals {
        expect_parts("named alltoall", &pending.unwrap().wait().unwrap().1, rank);
    }
    for (to, (_, found)) in group.unwrap().wait().unwrap().iter().enumerate() {
        expect_parts("grouped allgather", found, to);
    }
}

fn messages(set: &ProcessSet, length: usize) {
    let (rank, size) = (set.rank(), set.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let mut output = vec![u32::MAX; length + previous];
    set.send_receive(&piece(rank, next, length + rank), next, &mut output, previous).unwrap();
    expect(set, "send_receive", &output, &piece(previous, rank, length + previous));

    // One buffer and one value go down the line.
    let mut passed = piece(rank, 0, length);
    if rank > 0 {
        set.receive(&mut passed, previous).unwrap();
        assert_eq!(
            set.receive_value::<(usize, String)>(previous).unwrap(),
            (length, "é".repeat(rank))
        );
    }
    if next > 0 {
        set.send(&passed, next).unwrap();
        set.send_value(&(length, "é".repeat(next)), next).unwrap();
    }
    expect(set, "receive", &passed, &piece(0, 0, length));
}

fn values(set: &ProcessSet, length: usize, root: usize) {
    let value = |rank| (Some(rank), piece(rank, 0, length + rank));
    let (rank, all): (_, Vec<_>) = (set.rank(), (0..set.size()).map(value).collect());
    let mut shared = value(rank);
    set.broadcast_value(&mut shared, root).unwrap();
    assert!(shared == all[root], "broadcast_value");
    assert!(set.allgather_values(&all[rank]).unwrap() == all, "allgather_values");
    assert!(set.scatter_values(&all, root).unwrap() == all[rank], "scatter_values");
    assert!(
        set.gather_values(&all[rank], root).unwrap() == (rank == root).then_some(all),
        "gather_values"
    );
}
