//! Meeting the other ranks by the program's own means.

use std::io;

/// A program's own way for ranks to find each other, in place of a launcher's or the `HALAY_*`
/// variables. Give it to [`Builder::rendezvous`](crate::Builder::rendezvous).
///
/// ```
/// use std::sync::{Arc, OnceLock};
///
/// struct Board(usize, Arc<OnceLock<String>>);
///
/// impl halay::Rendezvous for Board {
///     fn place(&self) -> (usize, usize) {
///         (self.0, 2)
///     }
///
///     fn share(&self, ticket: Option<&str>) -> std::io::Result<String> {
///         Ok(ticket.map_or_else(|| self.1.wait(), |own| self.1.get_or_init(|| own.into())).clone())
///     }
/// }
///
/// let board = Arc::new(OnceLock::new());
/// let meet = |rank| halay::Builder::new().rendezvous(Board(rank, board.clone())).init()?.barrier();
/// std::thread::scope(|threads| {
///     threads.spawn(|| meet(1).unwrap());
///     meet(0).unwrap();
/// });
/// ```
pub trait Rendezvous: Send + Sync + 'static {
    /// This process's rank, and the number of ranks.
    fn place(&self) -> (usize, usize);

    /// Returns the `ticket` that rank 0 gives, which is letters and digits. Each `init` calls it
    /// once on every rank, on a thread of its own. It may block.
    ///
    /// The job's secret is the ticket together with `HALAY_SECRET`, if that is set. So keep the
    /// ticket from strangers, or say that it lies in an [open store](Self::is_open_store).
    fn share(&self, ticket: Option<&str>) -> io::Result<String>;

    /// Whether all ranks are known to be on one host. They then listen on nothing that another host
    /// can reach.
    fn is_on_one_host(&self) -> bool {
        false
    }

    /// Whether [`share`](Self::share) writes and reads a store that strangers can read too.
    ///
    /// The ticket alone then admits nobody: ranks also need the same `HALAY_SECRET`, or else the
    /// same key file, `~/.halay/key`. And since a store may still hold the ticket of an earlier
    /// attempt, a rank calls `share` again until it gets one that works.
    fn is_open_store(&self) -> bool {
        false
    }
}
