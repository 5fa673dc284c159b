//! Dialling a rank in a way that tells a frozen process from a dead one and from a dead network.

use std::io::ErrorKind::ConnectionRefused;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use halay_engine::blame::Response;
use tokio::time::{Instant, sleep};

use crate::dialler::{Dialler, Path, Unreached};
use crate::handshake::Purpose;
use crate::rank_info::RankInfo;
use crate::stream::Proven;

impl Dialler {
    /// As [`dial`](Self::dial), within `limit`.
    pub async fn try_reach(
        &self,
        peer: usize,
        info: &RankInfo,
        local: bool,
        purpose: Purpose,
        limit: Duration,
    ) -> Result<Proven, Response> {
        // A kernel takes connections for a stopped process, so a bare one shows that a path works.
        let (paths, mut bare) = (self.paths_to(info, local), Response::Silent);
        // One that comes late may show only that an outage has ended, with no time left for the rank.
        let late = Instant::now() + limit / 2;
        let connect_bare = async {
            let mut attempts: FuturesUnordered<_> = paths.iter().map(Path::connect).collect();
            while bare != Response::Mute
                && let Some(outcome) = attempts.next().await
            {
                match outcome {
                    Ok(_) if Instant::now() < late => bare = Response::Mute,
                    Err(error) if error.kind() == ConnectionRefused => bare = Response::Refused,
                    _ => {}
                }
            }
            std::future::pending::<()>().await
        };
        tokio::select! {
            biased;
            outcome = self.dial(peer, info, local, purpose) => return outcome.map_err(response_to),
            () = connect_bare => {}
            () = sleep(limit) => {}
        }
        Err(bare)
    }
}

fn response_to(Unreached(failures): Unreached) -> Response {
    if failures.iter().any(|(_, refusal)| refusal.shows_absence()) {
        Response::Refused
    } else {
        Response::Silent
    }
}
