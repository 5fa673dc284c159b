//! Settings in code.

use std::fmt;
use std::sync::Arc;

use halay_bootstrap::{Agent, Environment, Identity, Session};
use halay_core::launcher_connection::RankMessage;
use halay_core::settings::Settings;
use halay_core::{Error, ErrorKind, Log, Result};

use crate::transport::{Transport, upgrade_to};
use crate::{ProcessSet, Rendezvous, World};
use halay_runtime::context::Job;
use halay_runtime::{Set, launcher_connection};

/// Starts a [`World`] with settings from code, which override those in the environment.
///
/// Nothing in Halay is process-wide, so ranks can also be threads:
///
/// ```
/// let coordinator = format!("@example-{}", std::process::id());
/// let total = |rank| {
///     let builder = halay::Builder::new().rank(rank, 2).coordinator(&coordinator).secret("sesame");
///     let world = builder.set("HALAY_ALGO", "ring").init()?;
///     let mut total = 10 + rank as u32;
///     world.allreduce(&mut total, halay::Op::Sum).map(|()| total)
/// };
/// std::thread::scope(|threads| {
///     threads.spawn(|| assert_eq!(total(1), Ok(21)));
///     assert_eq!(total(0), Ok(21));
/// });
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    pub(crate) overrides: Vec<(String, String)>,
    transport: Option<Arc<dyn Transport>>,
    rendezvous: Option<Arc<dyn Rendezvous>>,
    simulated_hosts: Option<Vec<usize>>,
    /// An elastic worker's. It hears of a failure before the program has handled that.
    pub(crate) worker_agent: Option<Agent>,
}

impl Builder {
    /// A builder that overrides nothing.
    pub fn new() -> Self {
        Builder::default()
    }

    /// Makes this `rank` out of `size` ranks, as `HALAY_RANK` and `HALAY_SIZE` do.
    pub fn rank(self, rank: usize, size: usize) -> Self {
        self.set("HALAY_RANK", rank).set("HALAY_SIZE", size)
    }

    /// Says where rank 0 listens, as `HALAY_COORDINATOR` does: `host:port`, or `@name` for an
    /// abstract Unix socket.
    pub fn coordinator(self, address: impl Into<String>) -> Self {
        self.set("HALAY_COORDINATOR", address.into())
    }

    /// Gives the text that all ranks of the job share, as `HALAY_SECRET` does. With a coordinator
    /// that other hosts can reach, it must have 16 bytes or more.
    pub fn secret(self, secret: impl Into<String>) -> Self {
        self.set("HALAY_SECRET", secret.into())
    }

    /// Sets anything that a `HALAY_*` variable can. [`init`](Self::init) checks the value.
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.overrides.push((name.to_owned(), value.to_string()));
        self
    }

    /// Moves tensors over a transport of the program's own, which every rank must give. The
    /// [`transport`](crate::transport) module has an example.
    pub fn transport(self, transport: impl Transport) -> Self {
        Builder { transport: Some(Arc::new(transport)), ..self }
    }

    /// Finds the other ranks by the program's own means, whatever launched it. [`Rendezvous`] has
    /// an example.
    pub fn rendezvous(self, rendezvous: impl Rendezvous) -> Self {
        Builder { rendezvous: Some(Arc::new(rendezvous)), ..self }
    }

    /// Has calls take the ranks to be on these hosts, which a test cannot make without privileges.
    #[doc(hidden)]
    #[cfg(feature = "conformance")]
    pub fn simulate_hosts(self, hosts: &[usize]) -> Self {
        Builder { simulated_hosts: Some(hosts.into()), ..self }
    }

    /// Joins the job, and returns once every rank has.
    pub fn init(self) -> Result<World> {
        self.init_watched(|_| ())
    }

    /// Whether the program says where this rank stands, whatever launched it.
    pub(crate) fn gives_place(&self) -> bool {
        self.rendezvous.is_some() || self.overrides.iter().any(|(name, _)| name == "HALAY_SIZE")
    }

    pub(crate) fn read_settings(&self) -> Result<(Settings, Environment)> {
        if let Some((name, _)) = self.overrides.iter().find(|(name, _)| !name.starts_with("HALAY_"))
        {
            let message = format!("{name:?} is not a setting; their names start with HALAY_");
            return Err(Error::new(ErrorKind::Setting, message));
        }
        let Environment(mut variables) = Environment::of_this_process();
        variables.extend(self.overrides.iter().cloned());
        Ok((Settings::parse(variables.iter().cloned())?, Environment(variables)))
    }

    /// `watch` sees this rank's place before it meets the others.
    pub(crate) fn init_watched(self, watch: impl FnOnce(&Identity)) -> Result<World> {
        let (mut settings, environment) = self.read_settings()?;
        settings.simulated_hosts.clone_from(&self.simulated_hosts);
        settings.own_transport = self.transport.as_ref().map(|transport| transport.name().into());
        settings.warnings.iter().for_each(|warning| Log(settings.log).warn(warning));
        let gives_place = self.gives_place();
        let identity = match self.rendezvous {
            Some(own) => {
                let (place, on_one_host) = (own.place(), own.is_on_one_host());
                let is_store = own.is_open_store();
                let share = Arc::new(move |ticket: Option<&str>| own.share(ticket));
                Identity::given(place, on_one_host, (share, is_store), &settings, environment)?
            }
            None => Identity::detect(&settings, gives_place, environment)?,
        };
        if let Some(identity) = &identity {
            watch(identity);
        }
        let names = settings.without_effect.join(", ");
        if !names.is_empty() && identity.as_ref().is_none_or(|identity| identity.rank() == 0) {
            Log(settings.log).warn(format_args!("these have no effect in Halay: {names}"));
        }
        let upgrade = self.transport.zip(identity.as_ref());
        let upgrade =
            upgrade.map(|(to, identity)| upgrade_to(to, identity.rank(), settings.peer_timeout));
        let agent = launcher_connection::agent_of_launched_world().filter(|_| !gives_place);
        let session = Session::join(identity, &settings, upgrade).inspect_err(|error| {
            let rank_message = RankMessage::Failed(error.into());
            agent.iter().for_each(|agent| _ = launcher_connection::send_once(agent, &rank_message));
        })?;
        let device = cfg_select! {
            feature = "cuda" => { Some(Arc::<halay_gpu::Gpu>::default() as _) }
            _ => { None }
        };
        let job = Job::new(session, settings, agent.or(self.worker_agent));
        Set::world(job, device).map(|set| World(ProcessSet(set)))
    }
}

/// Shows names alone, since a value may be the secret.
impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.overrides.iter().map(|(name, _)| name).collect();
        f.debug_tuple("Builder").field(&names).finish()
    }
}
