//! RDMA's place in a job: whether a rank opens its ports, and which links use them.
//!
//! A link between two ranks that both have ports starts as a TCP connection, over which they set up
//! RDMA. If that fails, both go on with the connection.

mod side_channel;
mod status;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use halay_core::settings::{LogLevel, Settings};
use halay_core::{Error, ErrorKind, Log, Result, parameter_files};
use halay_verbs::{
    Absence, ByteCounts, Memory, Options, Port, RankPlace, Rdma, Role, VerbsLink, Verdict,
};
use side_channel::meet;
pub(crate) use status::{RdmaStatus, RdmaSummary, judge};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_blocking;

use crate::Environment;
use crate::cores::Cores;
use crate::network::Network;
use crate::rank_info::RankInfo;
use crate::stream::Stream;

/// One rank's RDMA.
pub(crate) struct Verbs {
    rdma: Result<Arc<Rdma>, Absence>,
    rank: usize,
    infos: Arc<[RankInfo]>,
    /// For each rank, whether it has ports that may work.
    ready: Vec<bool>,
    /// Whether TCP may not stand in.
    is_demanded: bool,
    log: Log,
    has_warned_of_tcp: AtomicBool,
}

/// Opens this host's ports as one of `ranks` would, and gives a verdict on each. The outer error is
/// a bad setting.
pub fn survey(
    settings: &Settings,
    environment: &Environment,
    ranks: usize,
) -> Result<(Result<Rdma, Absence>, Vec<Verdict>), String> {
    let cores = vec![Cores::of_this_thread().allowed().collect()];
    let rank_place = RankPlace { ranks, local_rank: 0, cores };
    Ok(Rdma::open(options(settings, environment)?, rank_place, |_| {}))
}

/// What goes in a rank's info.
pub(crate) fn may_have_rdma(settings: &Settings) -> bool {
    settings.transports.verbs && settings.own_transport.is_none() && Port::any_exist()
}

fn options(settings: &Settings, environment: &Environment) -> Result<Options, String> {
    let nccl = parameter_files::of_nccl(|name| environment.get(name));
    let open_mpi = parameter_files::of_open_mpi(|name| environment.get(name));
    let look_up = |name: &str| {
        let (prefix, files) = match name {
            _ if name.starts_with("NCCL_") => ("", &nccl[..]),
            _ if name.starts_with("HALAY_") => ("", &[][..]),
            _ => ("OMPI_MCA_", &open_mpi[..]),
        };
        let in_files = || files.iter().find_map(|file| file.get(name));
        environment.get(&format!("{prefix}{name}")).or_else(in_files).map(str::to_owned)
    };
    let mut options = Options::read(&look_up, settings.peer_timeout)?;
    if environment.has("HALAY_IFACE") {
        // A bad filter is reported where TCP applies it.
        let network = Network::survey(environment, Log(LogLevel::Off)).unwrap_or_default();
        options.confine_roce(network.allowed.into_iter().map(|own| (own.name, own.net.addr())));
    }
    Ok(options)
}

impl Verbs {
    /// Opens the rank's ports, unless the job seems to need none.
    pub async fn open(
        rank: usize,
        infos: Arc<[RankInfo]>,
        settings: &Settings,
        environment: &Environment,
    ) -> Result<Self> {
        let (own, allowed) = (&infos[rank], settings.transports);
        let is_local = |info: &&RankInfo| info.host_hint() == own.host_hint();
        let local_rank = infos[..rank].iter().filter(is_local).count();
        let own_fault = |kind, why: &dyn std::fmt::Display| {
            Error::new(kind, format!("{}: {why}", own.label(rank))).blaming(rank)
        };
        let rdma = if !own.may_have_rdma {
            Err(Absence::of_devices())
        } else if allowed.shm && allowed.tcp && infos.iter().all(|info| is_local(&info)) {
            Err(Absence { why: "the job is on one host".into(), is_surprising: false })
        } else {
            let options = options(settings, environment)
                .map_err(|why| own_fault(ErrorKind::Setting, &why))?;
            let cores = infos.iter().filter(is_local).map(|info| info.cores.allowed().collect());
            let rank_place = RankPlace { ranks: infos.len(), local_rank, cores: cores.collect() };
            // A host's ranks have the same limits, so its first speaks for them.
            let (log, label) = (Log(settings.log), own.label(rank));
            let warn = move |why: &str| {
                if local_rank == 0 {
                    log.warn(format_args!(
                        "{label} will copy some of its buffers to send them: {why}"
                    ));
                }
            };
            let opened = spawn_blocking(|| Rdma::open(options, rank_place, warn).0).await;
            opened.map_err(|error| own_fault(ErrorKind::System, &error))?.map(Arc::new)
        };
        Ok(Verbs {
            rdma,
            rank,
            infos,
            ready: Vec::new(),
            is_demanded: !allowed.tcp,
            log: Log(settings.log),
            has_warned_of_tcp: false.into(),
        })
    }

    /// The ports of this rank that reach `peer`, or why none does. `None` if either has none. Both
    /// ends of an edge of the control tree call this, before anything else travels on it.
    pub async fn prove(
        &self,
        peer: usize,
        edge: &mut Stream,
    ) -> Result<Option<Result<Vec<String>, String>>> {
        if !self.infos[self.rank].may_have_rdma || !self.infos[peer].may_have_rdma {
            return Ok(None);
        }
        let proving = async {
            edge.io().write_u8(self.rdma.is_ok().into()).await?;
            let (1, Ok(rdma)) = (edge.io().read_u8().await?, self.rdma.clone()) else {
                return Ok(None);
            };
            let role = self.role(peer);
            meet(edge, move |side_channel| rdma.prove(side_channel, role)).await.map(Some)
        };
        let outcome = proving.await.map_err(|error: io::Error| {
            let message = format!("{}: {error}; see the output of both", self.cannot_reach(peer));
            Error::new(ErrorKind::Start, message).blaming(peer)
        })?;
        Ok(outcome.map(|ports| ports.map_err(|why| format!("{}: {why}", self.cannot_reach(peer)))))
    }

    /// Whether both this rank and `peer` have ports.
    pub fn reaches(&self, peer: usize) -> bool {
        self.ready[self.rank] && self.ready[peer]
    }

    /// A link over RDMA in place of `stream`, or `None` if both ends will go on with that.
    pub async fn connect(&self, peer: usize, stream: &mut Stream) -> io::Result<Option<VerbsLink>> {
        let (Ok(rdma), role) = (self.rdma.clone(), self.role(peer)) else { return Ok(None) };
        match meet(stream, move |side_channel| rdma.connect(side_channel, role)).await? {
            Ok(link) => Ok(Some(link)),
            Err(why) if self.is_demanded => {
                Err(io::Error::other(format!("HALAY_TRANSPORT demands RDMA: {why}")))
            }
            Err(why) => {
                if role == Role::Leader && !self.has_warned_of_tcp.swap(true, Ordering::Relaxed) {
                    self.log
                        .warn(format_args!("using TCP, since {}: {why}", self.cannot_reach(peer)));
                }
                Ok(None)
            }
        }
    }

    /// Registers `memory` if this rank has ports. Otherwise, or if that fails, links copy from it.
    pub fn register(&self, memory: &mut Memory) {
        self.rdma.iter().for_each(|rdma| rdma.register(memory));
    }

    pub fn traffic(&self) -> ByteCounts {
        self.rdma.as_ref().map(|rdma| rdma.traffic()).unwrap_or_default()
    }

    /// Notes that the job has failed, so that closing a link waits for nothing.
    pub fn abandon(&self) {
        self.rdma.iter().for_each(|rdma| rdma.abandon());
    }

    fn role(&self, peer: usize) -> Role {
        if self.rank > peer { Role::Leader } else { Role::Follower }
    }

    fn cannot_reach(&self, peer: usize) -> String {
        let [own, other] = [self.rank, peer].map(|rank| self.infos[rank].label(rank));
        format!("{own} cannot reach {other} by RDMA")
    }
}
