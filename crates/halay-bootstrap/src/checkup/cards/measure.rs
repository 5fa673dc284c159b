//! Trying each interface with its counterparts on other hosts, over connections of its own.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use halay_core::Log;
use halay_core::settings::{LogLevel, Settings};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::rate::{self, Sample};
use super::schedule::{batches, partner, rounds};
use super::{Card, Direction, Host, State, Survey};
use crate::Environment;
use crate::acceptor::Acceptor;
use crate::checkup::participants::{Entry, Participants};
use crate::checkup::{Group, while_serving};
use crate::cores::Cores;
use crate::dialler::{Dialler, Path};
use crate::handshake::{Credentials, Purpose, Refusal};
use crate::listen::ListenScope;
use crate::network::{Network, Pair, Source, route};
use crate::rank_info::Endpoint;
use crate::socket::Socket;

/// A direction that seems slow is measured up to this many times.
const ATTEMPTS: u8 = 4;
/// Time for the kernel to send its first packet twice.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
const DIALS_AT_ONCE: usize = 64;

/// What a host tells the others about itself.
#[derive(Default, Serialize, Deserialize)]
struct Offer {
    cards: Vec<Card>,
    endpoints: Vec<Endpoint>,
    unchecked: Option<String>,
}

/// What came of dialling one card of another host.
#[derive(Serialize, Deserialize)]
struct Dial {
    round: usize,
    near: String,
    far: String,
    failure: Option<String>,
}

/// What this rank has sent since the ranks last compared notes, one sample for each connection.
type Sent = Arc<Mutex<Vec<(Direction, Sample)>>>;

/// One rank's means of measuring.
struct Prober<'a> {
    group: &'a Group<'a>,
    runtime: &'a Runtime,
    dialler: Dialler,
    streams: Option<usize>,
    sent: Sent,
}

impl Group<'_> {
    /// Tries each host's interfaces with those of the hosts that it meets in the first `most_rounds`
    /// [rounds]. Hosts whose names `is_left_out` accepts take no part.
    pub fn survey_cards(
        &self,
        settings: &Settings,
        environment: &Environment,
        most_rounds: usize,
        is_left_out: impl Fn(&str) -> bool,
    ) -> io::Result<Survey> {
        let participants =
            Participants::new(self.rank, self.gather(&Entry::of_this_rank(settings)?)?);
        let mut speakers: Vec<_> = participants
            .hosts()
            .iter()
            .map(|host| (host[0], participants.label(host[0])))
            .collect();
        speakers.retain(|(_, name)| !is_left_out(name));
        if speakers.len() < 2 {
            return Ok(Survey::default());
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let network = Network::survey(environment, Log(LogLevel::Off)).unwrap_or_default();
        let (mut offer, mut listeners) = (Offer::default(), Vec::new());
        if speakers.iter().any(|&(rank, _)| rank == self.rank) {
            let scope = ListenScope { settings, network: &network, on_one_host: false };
            match runtime.block_on(scope.listen(None)) {
                Ok((opened, info)) => {
                    (listeners, offer) = (opened, Offer::new(&network, info.endpoints));
                }
                Err(error) => offer.unchecked = Some(error.to_string()),
            }
        }
        let credentials =
            Credentials { secret: participants.secret().into(), generation: 0, rank: self.rank };
        let prober = Prober {
            group: self,
            runtime: &runtime,
            dialler: Dialler::new(credentials.clone(), network),
            streams: settings.tcp_streams,
            sent: Sent::default(),
        };
        let sent = prober.sent.clone();
        let serve = async {
            answer(Acceptor::open(listeners, &credentials, Log(LogLevel::Off)), sent).await
        };
        while_serving(&runtime, serve, || {
            let mut offers = self.gather(&offer)?;
            let (mut survey, mut endpoints) = (Survey::default(), Vec::new());
            for (rank, name) in speakers {
                let Offer { cards, endpoints: own, unchecked } = std::mem::take(&mut offers[rank]);
                survey.hosts.push(Host { rank, name, cards, unchecked });
                endpoints.push(own);
            }
            let pairs = prober.find_links(&mut survey, &endpoints, most_rounds)?;
            prober.measure_links(&mut survey, &pairs).map(|()| survey)
        })
    }
}

impl Offer {
    fn new(network: &Network, mut endpoints: Vec<Endpoint>) -> Self {
        let cards = network.cards();
        let is_up =
            |name: &str| cards.iter().any(|card| card.name == name && card.state == State::Up);
        endpoints.retain(|endpoint| is_up(&endpoint.interface));
        Offer { cards, endpoints, unchecked: None }
    }
}

impl Prober<'_> {
    /// Both hosts dial, and either's success is enough, as in a job. Returns the pairs that this
    /// rank dialled, by the far host and the name of the near card.
    fn find_links(
        &self,
        survey: &mut Survey,
        endpoints: &[Vec<Endpoint>],
        most_rounds: usize,
    ) -> io::Result<HashMap<(usize, String), Pair>> {
        let (count, mut planned) = (survey.hosts.len(), Vec::new());
        let own = survey.hosts.iter().position(|host| host.rank == self.group.rank);
        for round in 0..rounds(count).min(most_rounds) {
            let own = own.filter(|&own| !endpoints[own].is_empty());
            if let Some(other) = own.and_then(|own| partner(own, round, count)) {
                let pairs = self.dialler.network.pairs_with(&endpoints[other], route);
                planned.extend(pairs.into_iter().map(|pair| (round, other, pair)));
            }
        }
        let dial = async |(round, other, pair): &(usize, usize, Pair)| Dial {
            round: *round,
            near: pair.near.interface.clone(),
            far: pair.far.interface.clone(),
            failure: self.dial(survey.hosts[*other].rank, pair).await.err(),
        };
        let dials = stream::iter(&planned).map(dial).buffered(DIALS_AT_ONCE).collect();
        let dials: Vec<Vec<Dial>> = self.group.gather(&self.runtime.block_on(dials))?;

        let mut links = BTreeMap::new();
        for (host, Host { rank, .. }) in survey.hosts.iter().enumerate() {
            for dial in dials[*rank].iter().filter(|dial| dial.round < rounds(count)) {
                let Some(other) = partner(host, dial.round, count) else { continue };
                let ends = [(host, &*dial.near), (other, &*dial.far)];
                let key = (dial.round, ends[0].min(ends[1]), ends[0].max(ends[1]));
                let known = links.entry(key).or_insert((ends, &dial.failure));
                if known.1.is_some() && dial.failure.is_none() {
                    *known = (ends, &None);
                }
            }
        }
        links.into_values().for_each(|(ends, failure)| survey.add_link(ends, failure.clone()));
        let keyed = |(_, other, pair): (_, _, Pair)| ((other, pair.near.interface.clone()), pair);
        Ok(planned.into_iter().map(keyed).collect())
    }

    /// Measures every direction once, and then again those that seem slow.
    fn measure_links(
        &self,
        survey: &mut Survey,
        pairs: &HashMap<(usize, String), Pair>,
    ) -> io::Result<()> {
        let mut wanted: Vec<_> = survey.directions().collect();
        for attempt in 0..ATTEMPTS {
            let hosts_of = |&direction: &Direction| survey.ends(direction).map(|(host, _)| host);
            for batch in batches(wanted, survey.hosts.len(), hosts_of) {
                for direction in batch {
                    let [near, (other, _)] = survey.links[direction.0].ends;
                    if survey.hosts[near.0].rank == self.group.rank
                        && let Some(pair) = pairs.get(&(other, survey.card(near).name.clone()))
                    {
                        let peer = survey.hosts[other].rank;
                        self.runtime.block_on(self.transfer(peer, pair, direction, attempt));
                    }
                }
                self.group.gather(&())?;
            }
            let (own, mut totals) = (std::mem::take(&mut *self.sent.lock()), HashMap::new());
            for (direction, part) in self.group.gather(&own)?.into_iter().flatten() {
                let nothing = Sample { gbits_s: 0.0, is_link_limited: true };
                let total = totals.entry(direction).or_insert(nothing);
                total.gbits_s += part.gbits_s;
                total.is_link_limited &= part.is_link_limited;
            }
            survey.add_samples(&totals);
            wanted = survey.doubtful_directions();
            if wanted.is_empty() {
                break;
            }
        }
        Ok(())
    }

    /// Uses as many connections as a job would. One that fails leaves no sample.
    async fn transfer(&self, peer: usize, pair: &Pair, direction: Direction, attempt: u8) {
        let streams = self.streams.unwrap_or_else(|| pair.streams(Cores::of_this_thread().count()));
        let sockets = join_all((0..streams).map(|_| self.dial(peer, pair))).await;
        let run = async |mut socket: TcpStream| {
            socket.write_u64(direction.0 as u64).await?;
            socket.write_all(&[direction.1 as u8, attempt]).await?;
            take_part(socket, direction.1 == 0, direction, attempt, self.sent.clone()).await
        };
        if let Ok(sockets) = sockets.into_iter().collect::<Result<Vec<_>, _>>() {
            join_all(sockets.into_iter().map(run)).await;
        }
    }

    /// The error is worded alike on every run.
    async fn dial(&self, peer: usize, pair: &Pair) -> Result<TcpStream, String> {
        let path = Path::Tcp(pair.far.clone(), Ok(Source::From(pair.near.address.ip())));
        let dialling = self.dialler.persist(peer, &path, Purpose::Probe.into(), CONNECT_TIMEOUT);
        match timeout(HANDSHAKE_TIMEOUT, dialling).await.map(|proven| proven.map(|it| it.socket)) {
            Ok(Ok(Socket::Network(socket))) => Ok(socket),
            Ok(Err(Refusal::Mtu)) => {
                Err("small packets pass but large ones do not, so the MTU is the suspect".into())
            }
            Ok(Err(Refusal::Io(error))) if error.kind() == io::ErrorKind::ConnectionRefused => {
                Err("the connection is refused".into())
            }
            Ok(Ok(_) | Err(Refusal::Io(_))) | Err(_) => Err("no answer".into()),
            Ok(Err(_)) => Err("another host answers at the address".into()),
        }
    }
}

/// Does the other half of each transfer. A dial that only proves a link asks for none.
async fn answer(mut acceptor: Acceptor, sent: Sent) -> Infallible {
    loop {
        let Socket::Network(mut socket) = acceptor.next().await.socket.socket else { continue };
        let sent = sent.clone();
        tokio::spawn(async move {
            let direction = (socket.read_u64().await? as usize, socket.read_u8().await?.into());
            let attempt = socket.read_u8().await?.min(ATTEMPTS);
            take_part(socket, direction.1 == 1, direction, attempt, sent).await
        });
    }
}

/// The sender records its sample before it closes the socket, which is what ends the receiver.
async fn take_part(
    socket: TcpStream,
    is_sender: bool,
    direction: Direction,
    attempt: u8,
    sent: Sent,
) -> io::Result<()> {
    let socket = socket.into_std()?;
    socket.set_nonblocking(false)?;
    let work = move || match is_sender {
        true => rate::send(&socket, attempt).map(|sample| sent.lock().push((direction, sample))),
        false => rate::receive(&socket),
    };
    spawn_blocking(work).await?
}
