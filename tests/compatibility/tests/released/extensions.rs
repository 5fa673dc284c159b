//! Frozen at release 0.1.0: a buffer, a transport and a rendezvous of the user's own.

use std::fmt::Debug;
use std::io::{self, ErrorKind::WouldBlock, IoSlice, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::{Arc, Mutex, OnceLock};

use halay::transport::{Interest, Link, Setup, Transport};
use halay::{Buffer, BufferMut, Builder, DType, Element, Op, ProcessSet, Rendezvous, World};

use crate::on_two_ranks;

implements!(Interest => Copy + Debug + Default + Eq + Send + Sync);
implements!(UnixStream, dyn Setup => Setup + Read + Write);
implements!(dyn Transport, dyn Rendezvous => Send + Sync);
implements!(dyn Link => Send);

/// An ordered call asks nothing of `Extra`, not even `Send`.
pub struct Matrix<T, Extra>(Vec<T>, [usize; 2], Extra);

impl<T: Element, Extra> Buffer for Matrix<T, Extra> {
    type Element = T;

    fn elements(&self) -> &[T] {
        &self.0
    }

    fn shape(&self) -> Option<&[usize]> {
        Some(&self.1)
    }
}

impl<T: Element, Extra> BufferMut for Matrix<T, Extra> {
    fn elements_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

struct Flat([u8; 2]);

impl Buffer for Flat {
    type Element = u8;

    fn elements(&self) -> &[u8] {
        &self.0
    }
}

/// These bounds are all that generic code needs.
fn sum<B: BufferMut + Send + 'static>(set: &ProcessSet, mut buffer: B) -> halay::Result<B> {
    set.allreduce(&mut buffer, Op::Sum)?;
    Ok(set.submit("generic").allreduce(buffer, Op::Sum)?.wait()?)
}

#[test]
fn a_buffer_of_ones_own() {
    on_two_ranks(|world, _| {
        let mut local = Matrix(vec![1u8, 2], [1, 2], Rc::new(()));
        world.allreduce(&mut local, Op::Sum)?;
        assert_eq!(world.allgather(&local)?.rows(), [1, 1]);
        assert_eq!(world.allgather(&Flat([1, 2]))?.rows(), [2, 2]);
        let not_sync = Matrix(local.0, [2, 1], std::cell::Cell::new(0));
        assert_eq!(sum(world, not_sync)?.0, [8, 16]);
        Ok(())
    });
}

/// Socket pairs, for ranks in one process. It holds each far end until the peer takes it.
#[derive(Default)]
struct Pairs(Mutex<Vec<Option<UnixStream>>>);

struct Socket(UnixStream, Vec<u8>);

impl Transport for Pairs {
    fn name(&self) -> &str {
        "pairs"
    }

    fn connect(&self, me: usize, peer: usize, setup: &mut dyn Setup) -> io::Result<Box<dyn Link>> {
        let stream = if me < peer {
            let ((near, far), mut ends) = (UnixStream::pair()?, self.0.lock().unwrap());
            ends.push(Some(far));
            setup.write_all(&[ends.len() as u8 - 1])?;
            near
        } else {
            let mut index = [0];
            setup.read_exact(&mut index)?;
            self.0.lock().unwrap()[usize::from(index[0])].take().unwrap()
        };
        stream.set_nonblocking(true)?;
        Ok(Box::new(Socket(stream, Vec::new())))
    }
}

impl Link for Socket {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.0.write_vectored(parts) {
            Err(error) if error.kind() == WouldBlock => Ok(0),
            sent => sent,
        }
    }

    fn lend(&mut self, _wanted: usize) -> io::Result<&[u8]> {
        if self.1.is_empty() {
            let mut bytes = [0; 4096];
            match self.0.read(&mut bytes) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == WouldBlock => {}
                count => self.1.extend(&bytes[..count?]),
            }
        }
        Ok(&self.1)
    }

    fn release(&mut self, bytes: usize) {
        self.1.drain(..bytes);
    }

    fn arm(&mut self, interest: Interest) -> Option<(BorrowedFd<'_>, Interest)> {
        (!interest.bytes || self.1.is_empty()).then(|| (self.0.as_fd(), interest))
    }
}

#[test]
fn a_transport_of_ones_own() {
    assert_eq!(Interest::BYTES, Interest { bytes: true, room: false });
    assert_eq!(Interest::ROOM, Interest { bytes: false, room: true });
    let _: fn(&mut Socket, bool) = Link::disarm;
    let _: fn(Pairs) = halay::testing::check_transport;
    let _: fn(&World) = halay::testing::check_collectives;

    let builder: Builder = Builder::new().transport(Pairs::default());
    let totals: Vec<u32> = halay::testing::run_with::<u32>(&builder, 2usize, |world| {
        assert_eq!(world.route(DType::U32, Op::Sum, 1).transport(), "pairs");
        sum(world, 1).unwrap()
    });
    assert_eq!(totals, [4, 4]);
}

struct Board(usize, Arc<OnceLock<String>>);

impl Rendezvous for Board {
    fn place(&self) -> (usize, usize) {
        (self.0, 2)
    }

    fn share(&self, ticket: Option<&str>) -> io::Result<String> {
        Ok(ticket.map_or_else(|| self.1.wait(), |own| self.1.get_or_init(|| own.into())).clone())
    }

    fn is_on_one_host(&self) -> bool {
        true
    }
}

#[test]
fn ranks_meet_by_a_rendezvous_or_by_settings() {
    let (board, address) = (Arc::default(), format!("@released-{}", std::process::id()));
    let meet = |rank: usize| {
        let by_settings = Builder::new().rank(rank, 2usize).coordinator(&address).secret("sesame");
        for builder in [Builder::new().rendezvous(Board(rank, Arc::clone(&board))), by_settings] {
            let world: World = builder.set("HALAY_LOG", "warn").init().unwrap();
            assert_eq!(world.allgather_values(&rank).unwrap(), [0, 1]);
        }
    };
    std::thread::scope(|threads| {
        threads.spawn(|| meet(1));
        meet(0);
    });
}
