//! Two connected ends of each transport.

use std::io::{self, IoSlice};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use halay_transport::shm::{Segment, ShmLink};
use halay_transport::{Interest, Link, TcpLink};
use rustix::event::PollFd;

pub type Pair = (Box<dyn Link>, Box<dyn Link>);

pub fn shm() -> Pair {
    let (near, far) = UnixStream::pair().unwrap();
    let offered = Segment::offer(&near).unwrap();
    let accepted = Segment::accept(&far).unwrap();
    (Box::new(ShmLink::new(offered, near)), Box::new(ShmLink::new(accepted, far)))
}

pub fn tcp() -> Pair {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let far = listener.accept().unwrap().0;
    (Box::new(TcpLink::new(near).unwrap()), Box::new(TcpLink::new(far).unwrap()))
}

/// Shared memory and TCP by turns, so that a group of ranks has both.
pub fn mixed() -> Pair {
    thread_local!(static TURN: AtomicBool = const { AtomicBool::new(false) });
    if TURN.with(|turn| turn.fetch_not(Ordering::Relaxed)) { shm() } else { tcp() }
}

/// Close to the least that a link may do: it holds little and cuts elements and signatures in two.
pub fn stingy() -> Pair {
    let (near, far) = shm();
    (Box::new(Stingy { link: near, turn: 0 }), Box::new(Stingy { link: far, turn: 3 }))
}

struct Stingy {
    link: Box<dyn Link>,
    turn: usize,
}

impl Stingy {
    fn allowance(&mut self) -> usize {
        self.turn += 1;
        [5, 1, 131, 13, 1021][self.turn % 5]
    }
}

impl Link for Stingy {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let allowance = self.allowance().max(17);
        let bytes: Vec<u8> =
            parts.iter().flat_map(|part| part.iter()).take(allowance).copied().collect();
        self.link.send(&[IoSlice::new(&bytes)])
    }

    fn lend(&mut self, wanted: usize) -> io::Result<&[u8]> {
        let allowance = self.allowance();
        self.link.lend(wanted).map(|lent| &lent[..lent.len().min(allowance)])
    }

    fn release(&mut self, bytes: usize) {
        self.link.release(bytes);
    }

    fn arm(&mut self, interest: Interest) -> Option<PollFd<'_>> {
        self.link.arm(interest)
    }

    fn disarm(&mut self, signalled: bool) {
        self.link.disarm(signalled);
    }
}
