//! What rank 0 tells the others through a launcher: where it listens, and a fresh secret.

use std::error::Error as StdError;
use std::time::Duration;

use halay_core::{Error, ErrorKind, Log, Result};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::{QUIET_WAIT, expiry};
use crate::handshake::random;
use crate::launchers::{Kind, TicketChannel};
use crate::rank_info::RankInfo;

const FIRST_REREAD: Duration = Duration::from_millis(50);
const LONGEST_REREAD: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Contents {
    secret: [u8; 32],
    info: RankInfo,
}

#[derive(Clone)]
pub struct Ticket {
    text: String,
    pub info: RankInfo,
}

impl Ticket {
    /// The job's secret. All of the ticket counts, so that whoever can write to a store cannot
    /// change the addresses in it and relay the handshake.
    pub fn secret_with(&self, key: &[u8]) -> Vec<u8> {
        [self.text.as_bytes(), key].concat()
    }

    /// Rank 0 gives its `own` info, and the others wait for it.
    pub async fn share(
        rank: usize,
        channel: &TicketChannel,
        own: Option<RankInfo>,
        deadline: Option<Instant>,
        log: Log,
    ) -> Result<Ticket> {
        let TicketChannel { owner, kind, .. } = *channel;
        let awaits_rank_0 = rank > 0 && matches!(kind, Kind::Agent | Kind::Store);
        let patience = async {
            let awaited = if awaits_rank_0 { "rank 0" } else { "the other ranks" };
            let warning = async {
                sleep(QUIET_WAIT).await;
                log.warn(format_args!("still waiting for {awaited} to call init"));
            };
            tokio::select! {
                () = warning => expiry(deadline).await,
                () = expiry(deadline) => {}
            }
        };
        let why = tokio::select! {
            shared = exchange(channel, own) => match shared {
                Ok(ticket) => return Ok(ticket),
                Err(why) => why,
            },
            () = patience => {
                if awaits_rank_0 {
                    let message = "rank 0 did not arrive within HALAY_START_TIMEOUT; check that it \
                                   runs and calls init";
                    return Err(Error::new(ErrorKind::Start, message).blaming(0));
                }
                "not every rank called init within HALAY_START_TIMEOUT".into()
            }
        };
        let fix = if kind == Kind::Mpi { "; HALAY_COORDINATOR can say so instead" } else { "" };
        let message = format!("rank {rank} cannot learn from {owner} where rank 0 is: {why}{fix}");
        let error = Error::new(ErrorKind::Start, message);
        Err(if kind == Kind::Agent && why == "rank 0 has ended" { error.blaming(0) } else { error })
    }

    /// The ticket that a store holds now, if it is another.
    pub async fn replacement(&self, store: &TicketChannel) -> Option<Ticket> {
        exchange(store, None).await.ok().filter(|now| now.text != self.text)
    }

    /// Waits until a store holds another ticket.
    pub async fn await_replacement(&self, store: &TicketChannel) -> Ticket {
        let mut pause = FIRST_REREAD;
        loop {
            sleep(pause).await;
            if let Some(ticket) = self.replacement(store).await {
                return ticket;
            }
            pause = (pause + pause / 2).min(LONGEST_REREAD);
        }
    }
}

async fn exchange(channel: &TicketChannel, own: Option<RankInfo>) -> Result<Ticket, String> {
    let share = channel.share.clone();
    let exchange = move || -> Result<Ticket, Box<dyn StdError>> {
        let own = match own {
            Some(info) => {
                Some(hex::encode(postcard::to_stdvec(&Contents { secret: random()?, info })?))
            }
            None => None,
        };
        let shared = share(own.as_deref())?;
        let text = own.unwrap_or(shared);
        let Contents { info, .. } = postcard::from_bytes(&hex::decode(&text)?)?;
        Ok(Ticket { text, info })
    };
    let outcome = spawn_blocking(move || exchange().map_err(|error| error.to_string())).await;
    outcome.map_err(|error| error.to_string())?
}
