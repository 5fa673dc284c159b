//! Ranks find each other through a communicator.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::{io, panic, thread};

use halay::{Builder, Error, ErrorKind, Rendezvous, Result, World};
use mpi::collective::SystemOperation;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use parking_lot::Mutex;

/// Hands the sharing of the ticket to the thread that called [`init`].
struct TicketRequest {
    place: (usize, usize),
    is_on_one_host: bool,
    /// `None` says that `init` has ended.
    requests: Sender<Option<Vec<u8>>>,
    answers: Mutex<Receiver<io::Result<String>>>,
}

/// Makes a world of the ranks of `communicator`, in its order, and with the settings of `builder`.
///
/// All of those ranks must call it. It calls MPI on this thread alone, and not after it returns.
pub fn init(communicator: &impl Communicator, builder: Builder) -> Result<World> {
    let (rank, size) = (communicator.rank(), communicator.size());
    let ((requests, request), (answer, answers)) = (channel(), channel());
    let rendezvous = TicketRequest {
        place: (rank as usize, size as usize),
        is_on_one_host: communicator.split_shared(0).size() == size,
        requests: requests.clone(),
        answers: answers.into(),
    };
    thread::scope(|scope| {
        let start = move || {
            let world = builder.rendezvous(rendezvous).init();
            let _ = requests.send(None);
            world
        };
        let starting = thread::Builder::new().name("halay-init".into()).spawn_scoped(scope, start);
        // A rank that has failed by now takes part too, or the others would wait in MPI for ever.
        let _ = answer.send(share(communicator, request.recv().ok().flatten()));
        let no_thread = |error| {
            Error::new(ErrorKind::System, format!("rank {rank} cannot start a thread: {error}"))
        };
        starting.map_err(no_thread)?.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    })
}

/// `own` is rank 0's ticket, empty on other ranks, and `None` on one that has failed.
fn share(communicator: &impl Communicator, own: Option<Vec<u8>>) -> io::Result<String> {
    let failed = if own.is_some() { -1 } else { communicator.rank() };
    let (mut ticket, mut greatest) = (own.unwrap_or_default(), [0; 2]);
    communicator.all_reduce_into(
        &[failed, ticket.len() as i32],
        &mut greatest,
        SystemOperation::max(),
    );
    if let rank @ 0.. = greatest[0] {
        return Err(io::Error::other(format!("rank {rank} could not start; see its error")));
    }
    ticket.resize(greatest[1] as usize, 0);
    communicator.process_at_rank(0).broadcast_into(&mut ticket[..]);
    String::from_utf8(ticket).map_err(io::Error::other)
}

impl Rendezvous for TicketRequest {
    fn place(&self) -> (usize, usize) {
        self.place
    }

    fn share(&self, ticket: Option<&str>) -> io::Result<String> {
        self.requests.send(Some(ticket.unwrap_or_default().into())).map_err(io::Error::other)?;
        self.answers.lock().recv().map_err(io::Error::other)?
    }

    fn is_on_one_host(&self) -> bool {
        self.is_on_one_host
    }
}
