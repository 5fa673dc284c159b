//! The rules of a link as a stream of bytes. Each check panics if its rule is broken.

use std::io::{self, IoSlice};
use std::thread;

use rustix::event::{Timespec, poll};

use crate::{Interest, Link};

/// Makes two connected ends.
pub type Connect<'a> = &'a dyn Fn() -> (Box<dyn Link>, Box<dyn Link>);

/// Every check.
pub const CHECKS: &[fn(Connect)] = &[
    bytes_arrive_in_order_both_ways,
    a_large_send_in_many_parts_arrives_whole,
    an_empty_link_lends_nothing,
    a_link_holds_128_bytes_and_then_fills,
    arriving_bytes_wake_a_sleeper,
    freed_room_wakes_a_sleeper,
    a_closed_link_gives_its_last_bytes_and_then_fails,
    sending_to_a_closed_link_fails,
];

const DEADLINE: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };

/// Arms `link`, runs `meanwhile`, and sleeps. Returns whether there was anything to sleep for.
fn wait(link: &mut dyn Link, interest: Interest, meanwhile: impl FnOnce()) -> bool {
    let armed = link.arm(interest);
    meanwhile();
    let slept = armed.map(|descriptor| poll(&mut [descriptor], Some(&DEADLINE)).unwrap());
    assert_ne!(slept, Some(0), "no wake-up came for {interest:?}");
    link.disarm(slept.is_some());
    slept.is_some()
}

fn send_all(link: &mut dyn Link, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match link.send(&[IoSlice::new(bytes)])? {
            0 => _ = wait(link, Interest::ROOM, || ()),
            taken => bytes = &bytes[taken..],
        }
    }
    Ok(())
}

fn receive_exactly(link: &mut dyn Link, length: usize) -> io::Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; length], 0);
    while filled < length {
        match link.receive(&mut bytes[filled..])? {
            0 => _ = wait(link, Interest::BYTES, || ()),
            received => filled += received,
        }
    }
    Ok(bytes)
}

/// Sends until there is no room, and returns how much that took.
fn fill(link: &mut dyn Link) -> usize {
    let sends = std::iter::repeat_with(|| link.send(&[IoSlice::new(&[7; 4096])]).unwrap());
    sends.take(1 << 20).take_while(|&taken| taken > 0).sum()
}

fn bytes_arrive_in_order_both_ways(connect: Connect) {
    let stream: Vec<u8> =
        (0..3_000_000u32).map(|at| (at.wrapping_mul(2654435761) >> 24) as u8).collect();
    let side_channel = |mut link: Box<dyn Link>, seed: usize| {
        let (mut sent, mut received, mut turn) = (0, Vec::new(), seed);
        while sent < stream.len() || received.len() < stream.len() {
            turn += 1;
            let length =
                [1, 47, 48, 49, 150_000, 9, 32_768, 0, 5000][turn % 9].min(stream.len() - sent);
            let (head, tail) = stream[sent..][..length].split_at(length.min(turn % 60));
            let taken = link.send(&[IoSlice::new(head), IoSlice::new(tail)]).unwrap();
            sent += taken;
            let mut read = 0;
            if received.len() < stream.len() {
                let lent = link.lend(length).unwrap();
                read = lent.len().min([3, usize::MAX, 1000, usize::MAX][turn % 4]);
                received.extend_from_slice(&lent[..read]);
                link.release(read);
            }
            let interest =
                Interest { bytes: received.len() < stream.len(), room: sent < stream.len() };
            if taken + read == 0 {
                wait(&mut *link, interest, || ());
            }
        }
        assert!(received == stream);
        link
    };
    let (near, far) = connect();
    thread::scope(|scope| {
        let far = scope.spawn(|| side_channel(far, 4));
        let _near = side_channel(near, 0);
        far.join().unwrap();
    });
}

fn a_large_send_in_many_parts_arrives_whole(connect: Connect) {
    let stream: Vec<u8> = (0..1_500_000u32).flat_map(u32::to_le_bytes).collect();
    let (mut near, mut far) = connect();
    thread::scope(|scope| {
        let received = scope.spawn(|| receive_exactly(&mut *far, stream.len()).unwrap());
        let mut parts: Vec<_> = stream.chunks(70_001).map(IoSlice::new).collect();
        let mut unsent = &mut parts[..];
        while !unsent.is_empty() {
            match near.send(unsent).unwrap() {
                0 => _ = wait(&mut *near, Interest::ROOM, || ()),
                taken => IoSlice::advance_slices(&mut unsent, taken),
            }
        }
        assert!(received.join().unwrap() == stream);
    });
}

fn an_empty_link_lends_nothing(connect: Connect) {
    let (mut near, _far) = connect();
    assert_eq!(near.lend(100).unwrap(), []);
    assert_eq!(near.receive(&mut [0; 100]).unwrap(), 0);
    let descriptor = near.arm(Interest::BYTES).unwrap();
    assert_eq!(poll(&mut [descriptor], Some(&Timespec::default())), Ok(0));
}

fn a_link_holds_128_bytes_and_then_fills(connect: Connect) {
    let (mut near, _far) = connect();
    let held = fill(&mut *near);
    assert!((128..64 << 20).contains(&held), "{held}");
}

fn arriving_bytes_wake_a_sleeper(connect: Connect) {
    let (mut near, mut far) = connect();
    assert!(wait(&mut *near, Interest::BYTES, || send_all(&mut *far, b"ab").unwrap()));
    assert_eq!(near.lend(2).unwrap()[0], b'a');
    near.release(1);
    // Bytes that the link has already taken from the kernel count too.
    wait(&mut *near, Interest::BYTES, || ());
    assert_eq!(near.lend(1).unwrap(), b"b");
}

fn freed_room_wakes_a_sleeper(connect: Connect) {
    let (mut near, mut far) = connect();
    let held = fill(&mut *near);
    assert!(wait(&mut *near, Interest::ROOM, || drop(receive_exactly(&mut *far, held).unwrap())));
    assert_eq!(near.send(&[IoSlice::new(b"x")]).unwrap(), 1);
}

fn a_closed_link_gives_its_last_bytes_and_then_fails(connect: Connect) {
    let (mut near, mut far) = connect();
    send_all(&mut *far, b"last words").unwrap();
    drop(far);
    assert_eq!(receive_exactly(&mut *near, 10).unwrap(), b"last words");
    assert!(receive_exactly(&mut *near, 1).is_err());
}

fn sending_to_a_closed_link_fails(connect: Connect) {
    let (mut near, far) = connect();
    drop(far);
    assert!(send_all(&mut *near, &vec![0; 64 << 20]).is_err());
}
