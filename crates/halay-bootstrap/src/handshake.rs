//! The first bytes of every socket, in which each end proves that it knows the job's secret.
//!
//! ```text
//! both ends   "HALAY\0", protocol version
//! listener    the first message of Noise
//! dialler     the second, which seals its claim
//! listener    a sealed verdict
//! ```
//!
//! Every part has a fixed length, so nothing is parsed or allocated for a stranger.
//!
//! Over TCP a trial follows: a block larger than any frame goes there and back, since a path can
//! pass small packets and drop large ones.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use halay_connection::Keys;
use halay_connection::noise::{self, MESSAGE_BYTES, Opening};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::socket::Duplex;

const MAGIC: [u8; 6] = *b"HALAY\0";
/// Raise it with any change to what ranks send each other, to the schedules or to the cost model.
const PROTOCOL_VERSION: u16 = 3;
/// Room for the longest claim.
const CLAIM_BYTES: usize = 48;
const SEALED_VERDICT_BYTES: usize = 17;

const TRIAL_BYTES: usize = 20_000;
const TRIAL_TIMEOUT: Duration = Duration::from_secs(8);

const WELCOME: u8 = 0;
const WELCOME_WITHIN_HOST: u8 = 1;
const WRONG_PLACE: u8 = 2;

/// What a rank proves about itself.
#[derive(Clone)]
pub struct Credentials {
    pub secret: Arc<[u8]>,
    /// Tells this forming of the group from any other with the same secret. Rank 0 draws it, so it
    /// is 0 at the rendezvous.
    pub generation: u64,
    pub rank: usize,
}

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Purpose {
    Rendezvous,
    /// Fetching the roster from a rank other than rank 0.
    Roster,
    /// Proving a path, or that two ranks share a host.
    Probe,
    /// An edge of the control tree.
    Control,
    /// One question, outside the control tree.
    Inquiry,
    /// An edge of the control tree, from a rank whose parent is gone.
    Adoption,
    /// A link of the channel with this number.
    Link(u64),
    /// A further connection of such a link, and its place among them.
    Lane(u64, u8),
}

/// What a dialler wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub purpose: Purpose,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Opening,
    /// A connection needs a new socket. Unless it `has_heard` from the listener, that may not know it.
    Resuming {
        has_heard: bool,
    },
}

#[derive(Serialize, Deserialize)]
struct Claim {
    generation: u64,
    from: u32,
    to: u32,
    request: Request,
    is_within_host: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the other end does not speak Halay's protocol")]
    NotHalay,
    #[error(
        "this rank speaks protocol version {PROTOCOL_VERSION} and the other end version {0}; use \
         one release of Halay on all ranks"
    )]
    Version(u16),
    #[error(
        "the secrets differ; give all ranks of a job the same HALAY_SECRET, or if none has it, copy \
         ~/.halay/key from one host to the others"
    )]
    Secret,
    #[error("the other end is another rank, or in another job with the same secret")]
    Place,
    #[error(
        "small packets pass but large ones do not; the MTU is the suspect, so give both hosts and \
         every switch between them the same"
    )]
    Mtu,
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// Proves this rank to rank `peer`, and that the other end is rank `peer`. There are no keys if both
/// ends find that the socket `is_within_host`.
pub async fn dial(
    stream: &mut dyn Duplex,
    own: &Credentials,
    peer: usize,
    request: Request,
    is_within_host: bool,
) -> Result<Option<Keys>, Refusal> {
    let (prologue, mut claim) = (greet(stream).await?, [0; CLAIM_BYTES]);
    let (generation, from, to) = (own.generation, own.rank as u32, peer as u32);
    postcard::to_slice(&Claim { generation, from, to, request, is_within_host }, &mut claim)
        .map_err(io::Error::other)?;
    let answer = noise::answer(&own.secret, &prologue, &read_array(stream).await?, &claim);
    let (answer, mut keys) = answer.map_err(|_| Refusal::NotHalay)?;
    stream.write_all(&answer).await?;

    match keys.open(&read_array::<SEALED_VERDICT_BYTES>(stream).await?).as_deref() {
        Some([WELCOME]) => Ok(Some(keys)),
        Some([WELCOME_WITHIN_HOST]) if is_within_host => Ok(None),
        Some(_) => Err(Refusal::Place),
        None => Err(Refusal::Secret),
    }
}

/// Returns the proven rank of the dialler, what it wants if this rank `admits` that, and the keys.
pub async fn answer(
    stream: &mut dyn Duplex,
    own: &Credentials,
    is_within_host: bool,
    admits: impl FnOnce(usize, Request) -> bool,
) -> Result<(usize, Request, Option<Keys>), Refusal> {
    let (opening, first) = Opening::new(&own.secret, &greet(stream).await?)?;
    stream.write_all(&first).await?;
    let (answer, mut claim) =
        (read_array::<{ MESSAGE_BYTES + CLAIM_BYTES }>(stream).await?, [0; CLAIM_BYTES]);
    let Some(mut keys) = opening.finish(&answer, &mut claim) else {
        stream.write_all(&[0; SEALED_VERDICT_BYTES]).await?;
        return Err(Refusal::Secret);
    };

    let claim = postcard::from_bytes::<Claim>(&claim).ok().filter(|claim| {
        (claim.generation, claim.to as usize) == (own.generation, own.rank)
            && admits(claim.from as usize, claim.request)
    });
    let verdict = match &claim {
        Some(claim) if claim.is_within_host && is_within_host => WELCOME_WITHIN_HOST,
        Some(_) => WELCOME,
        None => WRONG_PLACE,
    };
    stream.write_all(&keys.seal(&[verdict])).await?;
    let Claim { from, request, .. } = claim.ok_or(Refusal::Place)?;
    Ok((from as usize, request, (verdict == WELCOME).then_some(keys)))
}

pub async fn send_trial(stream: &mut dyn Duplex) -> Result<(), Refusal> {
    let mut block = vec![0; TRIAL_BYTES];
    let round_trip = async {
        stream.write_all(&block).await?;
        stream.read_exact(&mut block).await
    };
    tokio::time::timeout(TRIAL_TIMEOUT, round_trip).await.map_err(|_| Refusal::Mtu)??;
    Ok(())
}

pub async fn return_trial(stream: &mut dyn Duplex) -> io::Result<()> {
    let mut block = vec![0; TRIAL_BYTES];
    stream.read_exact(&mut block).await?;
    stream.write_all(&block).await
}

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

impl Request {
    /// Whether, of the sockets that two ranks may dial at once, `rank` chooses and `other` waits.
    pub fn is_chosen_by(self, rank: usize, other: usize) -> bool {
        let is_raced =
            matches!(self.purpose, Purpose::Control | Purpose::Adoption | Purpose::Link(_));
        (is_raced || self.stage != Stage::Opening) && rank > other
    }
}

impl From<Purpose> for Request {
    fn from(purpose: Purpose) -> Self {
        Request { purpose, stage: Stage::Opening }
    }
}

impl Refusal {
    /// Whether the rank that was dialled, or the connection, is no longer there. Something else may
    /// have its port now, but that looks like a damaged handshake.
    pub fn shows_absence(&self) -> bool {
        match self {
            Refusal::Io(error) => error.kind() == io::ErrorKind::ConnectionRefused,
            Refusal::Place => true,
            Refusal::NotHalay | Refusal::Version(_) | Refusal::Secret | Refusal::Mtu => false,
        }
    }
}

/// Returns what both ends have said.
async fn greet(stream: &mut dyn Duplex) -> Result<Vec<u8>, Refusal> {
    let greeting = [&MAGIC[..], &PROTOCOL_VERSION.to_le_bytes()].concat();
    stream.write_all(&greeting).await?;
    if read_array(stream).await? != MAGIC {
        return Err(Refusal::NotHalay);
    }
    match stream.read_u16_le().await? {
        PROTOCOL_VERSION => Ok(greeting),
        version => Err(Refusal::Version(version)),
    }
}

async fn read_array<const N: usize>(stream: &mut dyn Duplex) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixStream;

    use super::*;

    const LONGEST: Request = Request {
        purpose: Purpose::Lane(u64::MAX, 255),
        stage: Stage::Resuming { has_heard: true },
    };

    fn credentials(secret: &str, generation: u64, rank: usize) -> Credentials {
        Credentials { secret: secret.as_bytes().into(), generation, rank }
    }

    /// Rank 3 dials what it takes for rank 1. Each end's result says whether it has keys.
    async fn meet(
        listener: Credentials,
        are_within_host: [bool; 2],
    ) -> (Result<bool, Refusal>, Result<bool, Refusal>) {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        let dialler = credentials("sesame", u64::MAX, 3);
        let admits = |rank, request| (rank, request) == (3, LONGEST);
        let (dialled, answered) = tokio::join!(
            dial(&mut near, &dialler, 1, LONGEST, are_within_host[0]),
            answer(&mut far, &listener, are_within_host[1], admits)
        );
        (dialled.map(|keys| keys.is_some()), answered.map(|(.., keys)| keys.is_some()))
    }

    #[tokio::test]
    async fn members_prove_each_other_and_encrypt_unless_both_see_one_host() {
        for are_within_host in [[true, true], [true, false], [false, true], [false, false]] {
            let (dialled, answered) =
                meet(credentials("sesame", u64::MAX, 1), are_within_host).await;
            assert_eq!([dialled.unwrap(), answered.unwrap()], [are_within_host != [true, true]; 2]);
        }
    }

    #[tokio::test]
    async fn another_secret_generation_or_rank_is_refused_at_both_ends() {
        let outcome = meet(credentials("barley", u64::MAX, 1), [false; 2]).await;
        assert!(matches!(outcome, (Err(Refusal::Secret), Err(Refusal::Secret))));
        for listener in [credentials("sesame", 8, 1), credentials("sesame", u64::MAX, 2)] {
            let outcome = meet(listener, [false; 2]).await;
            assert!(matches!(outcome, (Err(Refusal::Place), Err(Refusal::Place))));
        }
    }

    /// Dials a listener that says `bytes`, whatever it hears.
    async fn dial_script(bytes: &[u8]) -> Refusal {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        far.write_all(bytes).await.unwrap();
        dial(&mut near, &credentials("sesame", 7, 3), 1, LONGEST, false).await.err().unwrap()
    }

    #[tokio::test]
    async fn a_listener_must_prove_itself_too() {
        let greeting = [&MAGIC[..], &PROTOCOL_VERSION.to_le_bytes()].concat();
        let (_, first) = Opening::new(b"barley", &greeting).unwrap();
        let welcome = [&greeting[..], &first, &[WELCOME; SEALED_VERDICT_BYTES]].concat();
        assert!(matches!(dial_script(&welcome).await, Refusal::Secret));
        assert!(matches!(dial_script(b"HTTP/1.1 400 Bad Request").await, Refusal::NotHalay));
    }

    #[tokio::test]
    async fn two_versions_are_both_named() {
        let refusal = dial_script(&[&MAGIC[..], &[99, 0]].concat()).await.to_string();
        assert!(
            refusal.contains(&format!("version {PROTOCOL_VERSION} and the other end version 99"))
        );
    }
}
