//! The part of `halay doctor` that needs start-up's own means: filters, listeners, paths and shared
//! memory.
//!
//! Start-up stops at its first fault. This goes on, and the ranks compare notes by some other way
//! than the network under test.

pub mod cards;
mod finding;
mod participants;
mod paths;

use std::convert::Infallible;
use std::{io, thread};

use halay_core::Log;
use halay_core::settings::{LogLevel, Settings};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use crate::Environment;
use crate::acceptor::Acceptor;
use crate::dialler::Dialler;
use crate::handshake::Credentials;
use crate::listen::ListenScope;
use crate::network::Network;
use crate::rank_info::RankInfo;
pub use finding::{Finding, Level};
use participants::{Entry, Participants};

/// Takes this rank's bytes, and returns every rank's.
pub type Exchange<'a> = Box<dyn Fn(&[u8]) -> io::Result<Vec<Vec<u8>>> + 'a>;

/// The ranks under examination, as one of them sees them. All must make the same calls.
pub struct Group<'a> {
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// How they compare notes.
    pub exchange: Exchange<'a>,
}

impl Group<'_> {
    /// Every rank's value, in order.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> io::Result<Vec<T>> {
        let parts = (self.exchange)(&postcard::to_stdvec(own).map_err(io::Error::other)?)?;
        let all =
            parts.iter().map(|part| postcard::from_bytes(part).ok()).collect::<Option<Vec<T>>>();
        all.filter(|all| all.len() == self.size && self.rank < self.size)
            .ok_or_else(|| io::Error::other("the ranks run different releases of Halay"))
    }

    /// Runs the checks. Returns all ranks' findings by host, along with those `found` already.
    pub fn examine(
        &self,
        settings: &Settings,
        environment: &Environment,
        mut found: Vec<Finding>,
    ) -> io::Result<Vec<Finding>> {
        let participants =
            Participants::new(self.rank, self.gather(&Entry::of_this_rank(settings)?)?);
        found.extend(participants.findings());
        // A job on one host ignores the filters, but a lone doctor is asked about this host.
        let network = match participants.hosts().len() > 1 || self.size == 1 {
            true => survey(environment, &mut found),
            false => Network::default(),
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        found.extend(self.try_paths(&runtime, &participants, settings, network)?);

        found.retain(|finding| {
            finding.level > Level::Ok || participants.leader_of(self.rank) == self.rank
        });
        let own = participants.label(self.rank);
        found.iter_mut().filter(|it| it.host.is_empty()).for_each(|it| it.host.clone_from(&own));
        let mut all = Vec::new();
        for finding in self.gather::<Vec<Finding>>(&found)?.into_iter().flatten() {
            // The ranks of one host mostly find the same.
            let mut on_its_host =
                all.iter().rev().take_while(|known: &&Finding| known.host == finding.host);
            if !on_its_host.any(|known| *known == finding) {
                all.push(finding);
            }
        }
        all.extend(participants.disagreements());
        Ok(all)
    }

    fn try_paths(
        &self,
        runtime: &Runtime,
        participants: &Participants,
        settings: &Settings,
        network: Network,
    ) -> io::Result<Vec<Finding>> {
        let listen_scope = ListenScope {
            settings,
            network: &network,
            on_one_host: participants.hosts().len() == 1,
        };
        // Rank 0 needs a second port, for the rendezvous.
        let spare = (self.rank == 0).then(|| runtime.block_on(listen_scope.listen(None)));
        let listening = runtime.block_on(listen_scope.listen(None));
        let refusals = listening
            .as_ref()
            .err()
            .into_iter()
            .chain(spare.as_ref().and_then(|spare| spare.as_ref().err()));
        let cannot_listen =
            |error| Finding::of_error("ports", error, "correct HALAY_PORTS or HALAY_ADVERTISE");
        let mut found: Vec<_> = refusals.map(cannot_listen).collect();
        let (listeners, info) = listening.ok().unzip();

        let credentials =
            Credentials { secret: participants.secret().into(), generation: 0, rank: self.rank };
        let serve = async {
            let listeners = listeners.unwrap_or_default();
            paths::answer(Acceptor::open(listeners, &credentials, Log(LogLevel::Off))).await
        };
        while_serving(runtime, serve, || {
            let infos: Vec<Option<RankInfo>> = self.gather(&info)?;
            let dialler = Dialler::new(credentials.clone(), network);
            found.extend(runtime.block_on(paths::share_memory(
                &dialler,
                participants,
                &infos,
                settings,
            )));
            let attempts =
                runtime.block_on(paths::dial_other_hosts(&dialler, participants, &infos));
            // This also keeps every listener open until all ranks are done.
            let unreached = self.gather(&attempts.unreached())?;
            found.extend(attempts.judge(participants, &unreached));
            Ok(found)
        })
    }
}

/// Does `work`, which may block, while another thread runs `serve`.
fn while_serving<T>(
    runtime: &Runtime,
    serve: impl Future<Output = Infallible> + Send,
    work: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    let (stop, stopped) = oneshot::channel::<()>();
    let serve = async {
        tokio::select! {
            never = serve => match never {},
            _ = stopped => {}
        }
    };
    thread::scope(|scope| {
        let _stop_on_return = stop;
        thread::Builder::new().spawn_scoped(scope, || runtime.block_on(serve))?;
        work()
    })
}

/// If the filters are at fault, the paths are tried without them.
fn survey(environment: &Environment, found: &mut Vec<Finding>) -> Network {
    let network = Network::survey(environment, Log(LogLevel::Warn)).or_else(|why| {
        found.push(Finding::of_error(
            "interfaces",
            format!("it {why}"),
            "correct or unset the filter",
        ));
        Network::survey(&Environment::default(), Log(LogLevel::Off))
    });
    let network = network.unwrap_or_default();
    let allowed: Vec<_> = network.allowed.iter().map(ToString::to_string).collect();
    let under =
        network.filter.as_ref().map(|filter| format!(", under {filter}")).unwrap_or_default();
    if !allowed.is_empty() {
        found.push(Finding::ok("interfaces", allowed.join(", ") + &under));
    }
    network
}
