//! Deciding who is at fault when one rank cannot hear another.
//!
//! Silence looks the same from both ends of a cut cable. So a rank dials the *suspect* afresh, and
//! asks *witnesses* on third hosts to do the same.

use std::sync::Arc;

use halay_core::{Error, ErrorKind, Loss};
use serde::{Deserialize, Serialize};

/// How messages name a rank.
pub type Labels = Arc<dyn Fn(usize) -> String + Send + Sync>;

/// What came of dialling a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Response {
    /// It proved itself.
    Answered,
    /// Its kernel took the connection, and the process said nothing.
    Mute,
    /// Its host answered that it no longer listens.
    Refused,
    /// Nothing came back.
    Silent,
}

/// What came of asking a witness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WitnessReport {
    /// Not even its host answered.
    Unreached,
    /// Its host answered, which shows that this rank's network works, but it did not dial.
    Reached,
    /// It dialled the suspect.
    Saw(Response),
}

/// What an inquiry found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Evidence {
    pub suspect: Response,
    pub witnesses: Vec<WitnessReport>,
}

/// Who or what is at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The suspect's process is gone.
    Ended,
    /// The suspect's process does not run.
    Frozen,
    /// The suspect is cut off.
    Unreachable,
    /// The rank that inquired is cut off.
    CutOff,
    /// The way between the two is broken, or nobody else could say which is cut off.
    BrokenPath,
}

impl Evidence {
    /// What follows from it.
    pub fn verdict(&self) -> Verdict {
        let seen = |response| {
            self.suspect == response || self.witnesses.contains(&WitnessReport::Saw(response))
        };
        if seen(Response::Answered) {
            Verdict::BrokenPath
        } else if seen(Response::Mute) {
            Verdict::Frozen
        } else if seen(Response::Refused) {
            Verdict::Ended
        } else if self.witnesses.contains(&WitnessReport::Saw(Response::Silent)) {
            Verdict::Unreachable
        } else if self.witnesses.is_empty() || self.witnesses.contains(&WitnessReport::Reached) {
            Verdict::BrokenPath
        } else {
            Verdict::CutOff
        }
    }
}

impl Verdict {
    /// The error for when rank `own` has heard nothing from `suspect` for the whole timeout.
    pub fn on_silence(self, own: usize, suspect: usize, label: &Labels) -> Error {
        let (near, far) = (label(own), label(suspect));
        let silent = format!("{far} sent no heartbeat within HALAY_PEER_TIMEOUT");
        let message = match self {
            Verdict::Ended => format!("{silent}: its process has ended; see its output"),
            Verdict::Frozen => format!(
                "{silent}: it is frozen, since its host still answers; look for a stopped process, a \
                 debugger or heavy swapping there"
            ),
            Verdict::Unreachable | Verdict::CutOff => format!(
                "{silent}: it is unreachable, while other hosts answer; check that host and its network"
            ),
            Verdict::BrokenPath => format!(
                "{near} got no heartbeat from {far} within HALAY_PEER_TIMEOUT: the path between them \
                 is broken; check both hosts and the network between them"
            ),
        };
        self.on_symptom(Error::new(ErrorKind::PeerLost, message), own, suspect, label)
    }

    /// Corrects the blame in `symptom`, which rank `own` laid on `suspect`.
    pub fn on_symptom(self, symptom: Error, own: usize, suspect: usize, label: &Labels) -> Error {
        match self {
            Verdict::Ended => symptom.losing(suspect, Loss::Died),
            Verdict::Frozen => symptom.losing(suspect, Loss::Frozen),
            Verdict::Unreachable => symptom.losing(suspect, Loss::Unreachable),
            Verdict::BrokenPath => symptom.between([own, suspect], Loss::BrokenPath),
            Verdict::CutOff => {
                let message = format!(
                    "{} is cut off: it reaches neither {} nor any other host that it tried; check its \
                     own host's network",
                    label(own),
                    label(suspect),
                );
                Error::new(ErrorKind::PeerLost, message).losing(own, Loss::Unreachable)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Response::*;
    use super::WitnessReport::*;
    use super::*;

    #[test]
    fn witnesses_tell_which_end_is_at_fault() {
        for (suspect, witnesses, verdict) in [
            (Mute, &[][..], Verdict::Frozen),
            (Silent, &[Saw(Mute)], Verdict::Frozen),
            (Refused, &[Saw(Refused)], Verdict::Ended),
            (Refused, &[Saw(Answered)], Verdict::BrokenPath),
            (Answered, &[Unreached], Verdict::BrokenPath),
            (Silent, &[], Verdict::BrokenPath),
            (Silent, &[Unreached, Saw(Answered)], Verdict::BrokenPath),
            (Silent, &[Unreached, Saw(Silent)], Verdict::Unreachable),
            (Silent, &[Reached, Unreached], Verdict::BrokenPath),
            (Silent, &[Unreached, Unreached], Verdict::CutOff),
        ] {
            let evidence = Evidence { suspect, witnesses: witnesses.into() };
            assert_eq!(evidence.verdict(), verdict, "{evidence:?}");
        }
    }
}
