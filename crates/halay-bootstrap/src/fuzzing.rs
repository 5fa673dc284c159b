//! Ways in for the fuzzer, to parsers that are private. Each returns whether it accepted its input.

use std::sync::Arc;

use futures_util::FutureExt;
use halay_connection::frame;
use halay_core::Log;
use halay_core::settings::LogLevel;
use halay_engine::{Heartbeats, Liveness};
use serde::de::DeserializeOwned;

use crate::Environment;
use crate::edges::EdgeMessage;
use crate::handshake::{self, Credentials, Purpose, Refusal};
use crate::inquiry::Question;
use crate::launchers::{pmi, torch_store};
use crate::network::Network;
use crate::rendezvous::{Application, Reply, Report, Roster};
use crate::status::{Answer, Greeting};

/// Both ends of a handshake with a stranger who says `bytes` after `HALAY\0`. It is accepted if it
/// gets as far as the check of the secret.
///
/// # Panics
/// If the stranger passes that.
pub fn handshake(bytes: &[u8]) -> bool {
    let own = Credentials { secret: (*b"sesame").into(), generation: 7, rank: 1 };
    let said = [b"HALAY\0", bytes].concat();
    let stranger = || tokio::io::join(&said[..], tokio::io::sink());
    let answered = handshake::answer(&mut stranger(), &own, false, |_, _| true).now_or_never();
    let dialled =
        handshake::dial(&mut stranger(), &own, 0, Purpose::Control.into(), false).now_or_never();
    assert!(matches!((&answered, dialled), (Some(Err(_)), Some(Err(_)))));
    matches!(answered, Some(Err(Refusal::Secret)))
}

/// A PMI server's replies, and the same bytes as a value from torchrun's store.
///
/// # Panics
/// If an error shows the secret, which the server did not say itself.
pub fn launcher_replies(bytes: &[u8]) -> bool {
    let _ = torch_store::read_string(bytes);
    let outcome = pmi::exchange(bytes, std::io::sink(), Some("sesame"));
    let shows_secret = |text: &str| text.contains("sesame");
    let is_leaked = outcome.as_ref().is_err_and(|error| shows_secret(&error.to_string()));
    assert!(!is_leaked || shows_secret(&String::from_utf8_lossy(bytes)));
    outcome.is_ok()
}

/// `bytes` as a frame, and as the body of one, of every type outside the control tree.
pub fn frames(bytes: &[u8]) -> bool {
    fn parses<T: DeserializeOwned>(mut stream: &[u8]) -> bool {
        let blocking = frame::read_blocking::<T>(&mut &*stream).is_ok();
        assert_eq!(
            frame::read::<T>(&mut stream).now_or_never().map(|read| read.is_ok()),
            Some(blocking)
        );
        blocking
    }
    let framed = [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    let types = [
        parses::<Application>,
        parses::<Report>,
        parses::<Reply>,
        parses::<Question>,
        parses::<Greeting>,
        parses::<Answer>,
    ];
    types.into_iter().filter(|parses| parses(bytes) | parses(&framed)).count() > 0
}

/// `bytes` as the roster of a job of two ranks.
pub fn roster(bytes: &[u8]) -> bool {
    let infos = postcard::from_bytes::<Roster>(bytes).ok().and_then(|roster| roster.infos(2));
    infos.map(|infos| Roster::new(&infos).infos(2)).is_some()
}

/// `bytes` as what rank 8 of 10 hears from its neighbours, by turns.
pub fn control(mut bytes: &[u8]) -> bool {
    let mut liveness =
        Liveness::new(8, 10, Heartbeats::default(), Arc::new(|rank| rank.to_string()));
    let mut words = 0;
    while let Ok((word, rest)) = postcard::take_from_bytes(bytes) {
        if let EdgeMessage::Notice(notice) = word {
            liveness.handle_notice([0, 9][words % 2], notice);
        }
        liveness.handle_tick();
        (bytes, words) = (rest, words + 1);
    }
    words > 0
}

/// The interface filters in `environment`, against this host's interfaces.
pub fn filters(environment: &Environment) -> bool {
    Network::survey(environment, Log(LogLevel::Off)).is_ok()
}
