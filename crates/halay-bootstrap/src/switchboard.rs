//! Opening connections between two ranks. Of any two, the higher dials the lower.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use halay_core::{Error, ErrorKind, Result};
use halay_transport::shm::{Segment, ShmLink};
use halay_transport::{Link, TcpLink};
use rustix::io::Errno;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};

use crate::Topology;
use crate::card::Card;
use crate::handshake::{self, Credentials, Purpose, Refusal};
use crate::rendezvous::expiry;
use crate::socket::Socket;

/// A listener that is swamped drops handshakes, or has no room in its queue.
const REDIALS: u32 = 5;
const FIRST_REDIAL: Duration = Duration::from_millis(10);

/// Opens the links of a job that has started.
pub struct Switchboard {
    pub credentials: Credentials,
    pub topology: Arc<Topology>,
    pub timeout: Option<Duration>,
}

impl Switchboard {
    pub async fn dial_link(&self, channel: u8, peer: usize) -> Result<Box<dyn Link>> {
        let (card, local) = (self.topology.card(peer), self.topology.shares_memory(peer));
        let opening = async {
            match dial(&self.credentials, peer, card, local, Purpose::Link(channel)).await? {
                Socket::Local(mut stream) => shm_link(offer_memory(&mut stream).await?, stream),
                Socket::Network(stream) => tcp_link(stream),
            }
        };
        let outcome = tokio::select! {
            outcome = opening => outcome,
            () = expiry(self.timeout.map(|timeout| Instant::now() + timeout)) => {
                Err(io::Error::other("no answer within HALAY_PEER_TIMEOUT").into())
            }
        };
        outcome.map_err(|refusal| self.unopened(peer, refusal))
    }

    pub async fn answer_link(&self, peer: usize, socket: Socket) -> Result<Box<dyn Link>> {
        let outcome = match socket {
            Socket::Local(mut stream) => match accept_memory(&mut stream).await {
                Ok(segment) => shm_link(segment, stream),
                Err(error) => Err(error.into()),
            },
            Socket::Network(stream) => tcp_link(stream),
        };
        outcome.map_err(|refusal| self.unopened(peer, refusal))
    }

    fn unopened(&self, peer: usize, refusal: Refusal) -> Error {
        let rank = self.topology.rank();
        let (own, other) = (self.topology.label(rank), self.topology.label(peer));
        let what = format!("{own} cannot open a link to {other}: {refusal}");
        let errno = match &refusal {
            Refusal::Io(error) => Errno::from_io_error(error),
            _ => None,
        };
        if matches!(errno, Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM)) {
            Error::new(ErrorKind::System, format!("{what}; check `ulimit -n` and free memory"))
                .blaming(rank)
        } else {
            let fix = "check that it runs and that no firewall stands between them";
            Error::new(ErrorKind::PeerLost, format!("{what}; {fix}")).blaming(peer)
        }
    }
}

/// Connects to `peer`, over its Unix socket if `local` and else over TCP, and proves both ends.
pub async fn dial(
    own: &Credentials,
    peer: usize,
    card: &Card,
    local: bool,
    purpose: Purpose,
) -> Result<Socket, Refusal> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
    let attempt = || async {
        let mut socket = match card.address {
            _ if local => Socket::connect_local(&card.local_name).await?,
            Some(address) => Socket::connect_network(address).await?,
            None => return Err(io::Error::other("it could not listen on TCP").into()),
        };
        handshake::dial(socket.stream(), own, peer, purpose).await?;
        Ok(socket)
    };
    for redial in 0..REDIALS {
        match attempt().await {
            Err(Refusal::Io(error))
                if matches!(
                    error.kind(),
                    WouldBlock | UnexpectedEof | ConnectionReset | BrokenPipe
                ) =>
            {
                sleep(FIRST_REDIAL * (1 << redial)).await;
            }
            outcome => return outcome,
        }
    }
    attempt().await
}

/// Returns once the other end has mapped the memory too.
pub async fn offer_memory(stream: &mut UnixStream) -> io::Result<Segment> {
    let segment = stream.async_io(Interest::WRITABLE, || Segment::offer(&*stream)).await?;
    stream.read_u8().await?;
    Ok(segment)
}

pub async fn accept_memory(stream: &mut UnixStream) -> io::Result<Segment> {
    let segment = stream.async_io(Interest::READABLE, || Segment::accept(&*stream)).await?;
    stream.write_u8(0).await?;
    Ok(segment)
}

fn shm_link(segment: Segment, stream: UnixStream) -> Result<Box<dyn Link>, Refusal> {
    Ok(Box::new(ShmLink::new(segment, stream.into_std()?)))
}

fn tcp_link(stream: tokio::net::TcpStream) -> Result<Box<dyn Link>, Refusal> {
    Ok(Box::new(TcpLink::new(stream.into_std()?)?))
}
