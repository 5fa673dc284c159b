//! The way in for `halay status`: an abstract Unix socket on each rank, which leaves no file.
//!
//! ```text
//! rank      the version of this protocol, and a greeting
//! asker     a byte, if it wants more, which says whose answers: every rank's, or this one's
//! rank      those answers, in any order
//! ```
//!
//! Each end has the kernel vouch for the other's user: a rank answers its own and root. It dials
//! every other rank itself, so that no frozen one, rank 0 included, can hold the answers up.

use std::fs;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use halay_connection::frame;
use halay_core::settings::MAX_RANKS;
use halay_engine::blame::Response;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use crate::inquiry::Inquirer;
use crate::peer_user::peer_user;
use crate::socket::{Listener, Socket};

const VERSION: u8 = 2;
const ASKS_ALL: u8 = 0;
const ASKS_ONE: u8 = 1;
const PREFIX: &str = "halay-status-";
const ROOT: u32 = 0;
/// For a rank to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const VISIT_TIMEOUT: Duration = Duration::from_secs(600);
/// These two bound the descriptors that asking takes from the job.
const ASKED_AT_ONCE: usize = 32;
const VISITORS_AT_ONCE: usize = 4;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// What a rank says about its job unasked.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Greeting {
    pub size: usize,
    pub program: String,
    pub age: Duration,
}

/// One rank's status, or what came of dialling it.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Answer {
    pub rank: usize,
    pub host: String,
    pub status: Result<Vec<u8>, Response>,
}

/// A rank that listens on this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct StatusSocket {
    pub job: u32,
    pub user: u32,
    pub rank: usize,
}

/// A connection to a rank that has greeted.
pub struct StatusConnection {
    socket: UnixStream,
    /// What it said.
    pub greeting: Greeting,
}

impl StatusSocket {
    /// Those of this thread's network namespace that its user may ask, in order. Anybody can put
    /// a name on the kernel's list, so only a visit proves one.
    pub fn all() -> io::Result<Vec<StatusSocket>> {
        let (table, own) = (fs::read("/proc/thread-self/net/unix")?, geteuid().as_raw());
        let parse = |row: &str| {
            let (user, rest) = row.split_once(" @")?.1.strip_prefix(PREFIX)?.split_once('-')?;
            let (user, (job, rank)) = (user.parse().ok()?, rest.split_once('-')?);
            let (job, rank) = (u32::from_str_radix(job, 16).ok()?, rank.parse().ok()?);
            [user, ROOT].contains(&own).then_some(StatusSocket { job, user, rank })
        };
        let mut sockets = Vec::from_iter(String::from_utf8_lossy(&table).lines().filter_map(parse));
        sockets.sort();
        sockets.dedup();
        Ok(sockets)
    }

    /// Fails with `WouldBlock` if the rank does not greet within `patience`.
    pub fn visit(self, patience: Duration) -> io::Result<StatusConnection> {
        let mut socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(self.name())?)?;
        if peer_user(&socket) != Some(self.user) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        socket.set_read_timeout(Some(patience))?;
        let mut version = [0];
        socket.read_exact(&mut version)?;
        if version != [VERSION] {
            let message = format!(
                "it speaks status version {} and this command {VERSION}; use its release of Halay",
                version[0]
            );
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        Ok(StatusConnection { greeting: frame::read_blocking(&mut socket)?, socket })
    }

    fn name(self) -> String {
        format!("{PREFIX}{}-{:08x}-{}", self.user, self.job, self.rank)
    }
}

impl StatusConnection {
    /// Every rank's answer, in order.
    pub fn ask_all(self) -> io::Result<Vec<Answer>> {
        let size = self.greeting.size.min(MAX_RANKS);
        self.ask(ASKS_ALL, size)
    }

    /// That of the rank itself, for which it dials nobody.
    pub fn ask_one(self) -> io::Result<Answer> {
        self.ask(ASKS_ONE, 1).map(|mut answers| answers.remove(0))
    }

    fn ask(mut self, question: u8, count: usize) -> io::Result<Vec<Answer>> {
        self.socket.set_read_timeout(Some(5 * ANSWER_TIMEOUT))?;
        self.socket.write_all(&[question])?;
        let answers = (0..count).map(|_| frame::read_blocking(&mut self.socket));
        let mut answers: Vec<Answer> = answers.collect::<io::Result<_>>()?;
        answers.sort_by_key(|answer| answer.rank);
        Ok(answers)
    }
}

/// A job that cannot open the socket runs without.
pub(crate) fn serve(inquirer: Inquirer) {
    let (job, user) = (inquirer.link_broker.job(), geteuid().as_raw());
    let socket = StatusSocket { job, user, rank: inquirer.topology.rank() };
    let may_ask = move |asker| [user, ROOT].contains(&asker);
    let Ok(listener) = Listener::bind_local(&socket.name()) else { return };
    let (start, seats) = (Instant::now(), Arc::new(Semaphore::new(VISITORS_AT_ONCE)));
    tokio::spawn(async move {
        while let Ok(seat) = seats.clone().acquire_owned().await {
            match listener.accept().await {
                Ok(Socket::Local(socket)) if peer_user(&socket).is_some_and(may_ask) => {
                    let visit = timeout(VISIT_TIMEOUT, attend(socket, inquirer.clone(), start));
                    tokio::spawn(async move { drop((visit.await, seat)) });
                }
                Ok(_) => {}
                Err(_) => sleep(ACCEPT_RETRY).await,
            }
        }
    });
}

async fn attend(
    mut socket: tokio::net::UnixStream,
    inquirer: Inquirer,
    start: Instant,
) -> io::Result<()> {
    let (topology, inquirer) = (&inquirer.topology, &inquirer);
    let program = halay_core::text::program_name();
    socket.write_u8(VERSION).await?;
    frame::write(&mut socket, &Greeting { size: topology.size(), program, age: start.elapsed() })
        .await?;
    let ranks = match socket.read_u8().await? {
        ASKS_ONE => topology.rank()..topology.rank() + 1,
        _ => 0..topology.size(),
    };
    let ask = |rank| async move {
        let host = topology.host_name(rank).unwrap_or_default().to_owned();
        Answer { rank, host, status: inquirer.status(rank, ANSWER_TIMEOUT).await }
    };
    let mut answers = stream::iter(ranks).map(ask).buffer_unordered(ASKED_AT_ONCE);
    while let Some(answer) = answers.next().await {
        frame::write(&mut socket, &answer).await?;
    }
    Ok(())
}
