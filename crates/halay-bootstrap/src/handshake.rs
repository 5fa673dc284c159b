//! The first bytes of every connection, in which each end proves that it knows the job's secret.
//!
//! ```text
//! both ends   "HALAY\0", protocol version, a fresh nonce
//! dialler     its claim, HMAC-SHA256 over both nonces and the claim
//! listener    a verdict, HMAC-SHA256 over both nonces, the claim and the verdict
//! ```
//!
//! Every part has a fixed length, so nothing is parsed or allocated for a stranger. The listener
//! signs nothing until the dialler has proven itself.
//!
//! Over TCP a trial follows: a block larger than any frame goes there and back, since a path can
//! pass small packets and drop large ones.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::socket::Stream;

const MAGIC: [u8; 6] = *b"HALAY\0";
/// Raise it with any change to what ranks send each other, to the schedules or to the cost model.
const PROTOCOL_VERSION: u16 = 2;
const CLAIM_BYTES: usize = 25;

const TRIAL_BYTES: usize = 20_000;
const TRIAL_TIMEOUT: Duration = Duration::from_secs(8);

const WELCOME: u8 = 0;
const WRONG_SECRET: u8 = 1;
const WRONG_PLACE: u8 = 2;

type Nonce = [u8; 16];
type Tag = [u8; 32];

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Rendezvous,
    /// Proving a path, or that two ranks share a host.
    Probe,
    /// An edge of the control tree.
    Control,
    /// One question, outside the control tree.
    Inquiry,
    /// An edge of the control tree, from a rank whose parent is gone.
    Adoption,
    /// A link of the channel with this number, which is below 2^63.
    Link(u64),
    /// A further connection of such a link, and its place among them.
    Lane(u64, u8),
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

/// Proves this rank to rank `peer`, and that the other end is rank `peer`.
pub async fn dial(
    stream: &mut dyn Stream,
    own: &Credentials,
    peer: usize,
    purpose: Purpose,
) -> Result<(), Refusal> {
    let (own_nonce, their_nonce) = greet(stream).await?;
    let claim = encode_claim(own.generation, own.rank, peer, purpose);
    let signer = own.signer(&own_nonce, &their_nonce, &claim)?;
    stream.write_all(&[&claim[..], &signer.clone().finalize().into_bytes()].concat()).await?;

    let (verdict, tag): (u8, Tag) = (stream.read_u8().await?, read_array(stream).await?);
    match (signer.chain_update([verdict]).verify_slice(&tag), verdict) {
        (Ok(()), WELCOME) => Ok(()),
        (Ok(()), _) => Err(Refusal::Place),
        (Err(_), _) => Err(Refusal::Secret),
    }
}

/// Returns the proven rank of the dialler, and what it wants.
pub async fn answer(
    stream: &mut dyn Stream,
    own: &Credentials,
) -> Result<(usize, Purpose), Refusal> {
    let (own_nonce, their_nonce) = greet(stream).await?;
    let (claim, tag): ([u8; CLAIM_BYTES], Tag) =
        (read_array(stream).await?, read_array(stream).await?);
    let signer = own.signer(&their_nonce, &own_nonce, &claim)?;
    if signer.clone().verify_slice(&tag).is_err() {
        stream.write_all(&[&[WRONG_SECRET][..], &Tag::default()].concat()).await?;
        return Err(Refusal::Secret);
    }

    let peer = u32::from_le_bytes(claim.as_chunks().0[0]) as usize;
    let purpose = Purpose::decode(u64::from_le_bytes(claim.as_chunks().0[1]), claim[24]);
    let meant_for_us = claim == encode_claim(own.generation, peer, own.rank, purpose);
    let verdict = if meant_for_us { WELCOME } else { WRONG_PLACE };
    let tag = signer.chain_update([verdict]).finalize().into_bytes();
    stream.write_all(&[&[verdict][..], &tag].concat()).await?;
    if meant_for_us { Ok((peer, purpose)) } else { Err(Refusal::Place) }
}

pub async fn send_trial(stream: &mut dyn Stream) -> Result<(), Refusal> {
    let mut block = vec![0; TRIAL_BYTES];
    let round_trip = async {
        stream.write_all(&block).await?;
        stream.read_exact(&mut block).await
    };
    tokio::time::timeout(TRIAL_TIMEOUT, round_trip).await.map_err(|_| Refusal::Mtu)??;
    Ok(())
}

pub async fn return_trial(stream: &mut dyn Stream) -> io::Result<()> {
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

impl Credentials {
    fn signer(&self, dialler: &Nonce, listener: &Nonce, claim: &[u8]) -> io::Result<Hmac<Sha256>> {
        let signer = Hmac::new_from_slice(&self.secret)
            .map_err(|error| io::Error::other(error.to_string()))?;
        Ok(signer.chain_update(dialler).chain_update(listener).chain_update(claim))
    }
}

impl Purpose {
    const FIRST_LINK: u64 = 5;

    /// Whether rank `own` must wait for `peer` to choose a connection before using it.
    pub fn is_chosen_by(self, peer: usize, own: usize) -> bool {
        matches!(self, Purpose::Control | Purpose::Adoption | Purpose::Link(_)) && peer > own
    }

    /// The second part is 0 for anything but a lane.
    fn encode(self) -> (u64, u8) {
        match self {
            Purpose::Rendezvous => (0, 0),
            Purpose::Probe => (1, 0),
            Purpose::Control => (2, 0),
            Purpose::Inquiry => (3, 0),
            Purpose::Adoption => (4, 0),
            Purpose::Link(channel) => (Self::FIRST_LINK.wrapping_add(channel), 0),
            Purpose::Lane(channel, lane) => (Self::FIRST_LINK.wrapping_add(channel), lane + 1),
        }
    }

    fn decode(code: u64, lane: u8) -> Self {
        match (code, lane.checked_sub(1)) {
            (0, _) => Purpose::Rendezvous,
            (1, _) => Purpose::Probe,
            (2, _) => Purpose::Control,
            (3, _) => Purpose::Inquiry,
            (4, _) => Purpose::Adoption,
            (_, None) => Purpose::Link(code - Self::FIRST_LINK),
            (_, Some(lane)) => Purpose::Lane(code - Self::FIRST_LINK, lane),
        }
    }
}

/// Returns this end's nonce and the other's.
async fn greet(stream: &mut dyn Stream) -> Result<(Nonce, Nonce), Refusal> {
    let nonce: Nonce = random()?;
    stream.write_all(&[&MAGIC[..], &PROTOCOL_VERSION.to_le_bytes(), &nonce].concat()).await?;
    if read_array(stream).await? != MAGIC {
        return Err(Refusal::NotHalay);
    }
    let (version, their_nonce) = (stream.read_u16_le().await?, read_array(stream).await?);
    if version == PROTOCOL_VERSION {
        Ok((nonce, their_nonce))
    } else {
        Err(Refusal::Version(version))
    }
}

fn encode_claim(generation: u64, from: usize, to: usize, purpose: Purpose) -> [u8; CLAIM_BYTES] {
    let (mut claim, (code, lane)) = ([0; CLAIM_BYTES], purpose.encode());
    claim[..4].copy_from_slice(&(from as u32).to_le_bytes());
    claim[4..8].copy_from_slice(&(to as u32).to_le_bytes());
    claim[8..16].copy_from_slice(&code.to_le_bytes());
    claim[16..24].copy_from_slice(&generation.to_le_bytes());
    claim[24] = lane;
    claim
}

async fn read_array<const N: usize>(stream: &mut dyn Stream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixStream;

    use super::*;

    fn credentials(secret: &str, generation: u64, rank: usize) -> Credentials {
        Credentials { secret: secret.as_bytes().into(), generation, rank }
    }

    /// Rank 3 dials what it takes for rank 1.
    async fn meet(
        listener: Credentials,
    ) -> (Result<(), Refusal>, Result<(usize, Purpose), Refusal>) {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        let dialler = credentials("sesame", 7, 3);
        tokio::join!(dial(&mut near, &dialler, 1, Purpose::Link(2)), answer(&mut far, &listener))
    }

    #[tokio::test]
    async fn members_prove_each_other() {
        assert!(matches!(
            meet(credentials("sesame", 7, 1)).await,
            (Ok(()), Ok((3, Purpose::Link(2))))
        ));
    }

    #[tokio::test]
    async fn another_secret_generation_or_rank_is_refused_at_both_ends() {
        let outcome = meet(credentials("barley", 7, 1)).await;
        assert!(matches!(outcome, (Err(Refusal::Secret), Err(Refusal::Secret))));
        for listener in [credentials("sesame", 8, 1), credentials("sesame", 7, 2)] {
            assert!(matches!(meet(listener).await, (Err(Refusal::Place), Err(Refusal::Place))));
        }
    }

    /// Dials a listener that says `bytes`, whatever it hears.
    async fn dial_script(bytes: &[u8]) -> Refusal {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        far.write_all(bytes).await.unwrap();
        dial(&mut near, &credentials("sesame", 7, 3), 1, Purpose::Control).await.unwrap_err()
    }

    #[tokio::test]
    async fn a_listener_must_prove_itself_too() {
        let welcome = [&MAGIC[..], &PROTOCOL_VERSION.to_le_bytes(), &[0; 16 + 1 + 32]].concat();
        assert!(matches!(dial_script(&welcome).await, Refusal::Secret));
        assert!(matches!(dial_script(b"HTTP/1.1 400 Bad Request").await, Refusal::NotHalay));
    }

    #[tokio::test]
    async fn two_versions_are_both_named() {
        let refusal = dial_script(&[&MAGIC[..], &[99, 0], &[0; 16]].concat()).await.to_string();
        assert!(
            refusal.contains(&format!("version {PROTOCOL_VERSION} and the other end version 99"))
        );
    }
}
