//! Dialling a rank for as long as it takes, through an outage or a crowd of other diallers.
//!
//! TCP waits twice as long before each try, and could miss the end of an outage by as long as it
//! lasted. So every path gets a fresh socket a few times a second. That costs little. A handshake
//! costs more, and all of a rank's connections may need one at once, so they are made one at a time.

use std::future::pending;
use std::io;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::dialler::{CONNECT_TIMEOUT, Dialler, LEAD, Path};
use crate::handshake::{Refusal, Request};
use crate::socket::Socket;
use crate::stream::Proven;

/// Between two attempts on a path that has failed.
pub const RETRY: Duration = Duration::from_millis(100);
const FRESH_SOCKET: Duration = Duration::from_millis(300);
/// A handshake that takes longer gets company, and twice as long before it gets more.
pub const SLOW_HANDSHAKE: Duration = Duration::from_millis(500);
/// Long enough for a handshake to find a fault in the MTU.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);

impl Dialler {
    /// Returns a socket on one of `paths`, which are best first, or none once a failure `is_final`.
    pub async fn insist(
        &self,
        peer: usize,
        mut paths: Vec<Path>,
        request: Request,
        is_final: impl Fn(&Path, &Refusal) -> bool,
    ) -> Option<Proven> {
        let prove = async |path: Path, socket| {
            let proof = timeout(HANDSHAKE_TIMEOUT, self.prove(peer, socket, request)).await;
            proof
                .unwrap_or_else(|late| Err(Refusal::Io(late.into())))
                .map_err(|refusal| (path, refusal))
        };
        let (mut handshakes, mut next) = (FuturesUnordered::new(), None);
        loop {
            let connecting = async {
                if let Some(next) = next {
                    sleep_until(next).await;
                }
                first_to_answer(&paths, &is_final).await
            };
            tokio::select! {
                answered = connecting => {
                    let (place, socket) = answered?;
                    next = Some(Instant::now() + SLOW_HANDSHAKE * (1 << handshakes.len().min(8)));
                    handshakes.push(prove(paths[place].clone(), socket));
                    // If this one leads nowhere, the others get their turn.
                    paths[place..].rotate_left(1);
                }
                Some(outcome) = handshakes.next() => match outcome {
                    Ok(socket) => return Some(socket),
                    Err((path, refusal)) if is_final(&path, &refusal) => return None,
                    Err(_) => next = Some(Instant::now() + RETRY),
                },
            }
        }
    }
}

/// A socket, and the place of its path.
async fn first_to_answer(
    paths: &[Path],
    is_final: &impl Fn(&Path, &Refusal) -> bool,
) -> Option<(usize, Socket)> {
    let try_path = async |place: usize| {
        if place > 0 {
            sleep(LEAD * place as u32).await;
        }
        loop {
            match connect(&paths[place]).await.map_err(Refusal::Io) {
                Ok(socket) => return Some((place, socket)),
                Err(refusal) if is_final(&paths[place], &refusal) => return None,
                Err(_) => sleep(RETRY).await,
            }
        }
    };
    let mut attempts: FuturesUnordered<_> = (0..paths.len()).map(try_path).collect();
    let Some(outcome) = attempts.next().await else { return pending().await };
    outcome
}

/// The first attempt lasts, in case the round trip is longer than the fresh ones allow.
async fn connect(path: &Path) -> io::Result<Socket> {
    let fresh = async {
        sleep(FRESH_SOCKET).await;
        loop {
            if let Ok(outcome) = timeout(FRESH_SOCKET, path.connect()).await {
                return outcome;
            }
        }
    };
    tokio::select! {
        outcome = timeout(CONNECT_TIMEOUT, path.connect()) => outcome?,
        outcome = fresh => outcome,
    }
}
