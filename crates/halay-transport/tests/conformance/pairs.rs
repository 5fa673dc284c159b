//! Two connected ends of each transport.

use std::io::{self, IoSlice};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use halay_transport::shm::{Segment, ShmLink};
use halay_transport::{Interest, Lane, Link, StripedLink, TcpLink, Workers};
use rustix::event::PollFd;
use rustix::net::sockopt::set_socket_send_buffer_size;

pub type Pair = (Box<dyn Link>, Box<dyn Link>);

pub fn shm() -> Pair {
    let (near, far) = UnixStream::pair().unwrap();
    let offered = Segment::offer(&near).unwrap();
    let accepted = Segment::accept(&far).unwrap();
    (Box::new(ShmLink::new(offered, near)), Box::new(ShmLink::new(accepted, far)))
}

pub fn tcp() -> Pair {
    let (near, far) = connection();
    (Box::new(TcpLink::new(near).unwrap()), Box::new(TcpLink::new(far).unwrap()))
}

pub fn striped() -> Pair {
    striped_over(3, 1)
}

pub fn striped_with_threads() -> Pair {
    striped_over(2, 2)
}

/// The first lane holds little, so that later slices overtake its own.
fn striped_over(lanes: usize, cores: usize) -> Pair {
    let (near, far): (Vec<_>, Vec<_>) = (0..lanes + 2).map(|_| connection()).unzip();
    let link = |streams: Vec<TcpStream>| -> Box<dyn Link> {
        let first = streams[0].try_clone().unwrap();
        let lane = |stream| -> Box<dyn Lane> { Box::new(TcpLink::new(stream).unwrap()) };
        let mut lanes = Vec::from_iter(streams.into_iter().map(lane));
        set_socket_send_buffer_size(&first, 20_000).unwrap();
        let (spine, reports) = (lanes.pop().unwrap(), lanes.pop().unwrap());
        Box::new(StripedLink::new(spine, reports, lanes, Workers::new(cores)).unwrap())
    };
    (link(near), link(far))
}

fn connection() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (near, listener.accept().unwrap().0)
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
