//! Logging in to other hosts, and starting an agent on each.

mod executable;
mod session;
mod shell;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::plan::Site;
use crate::{Error, Host, HostFault};
pub use executable::Delivery;
use executable::Executable;
pub use session::Session;
pub use shell::{RemoteShell, detached};

/// Logins in progress at one time.
const MAX_LOGINS: usize = 64;

/// How long a host may take to start its agent and later stay silent, and how long the ranks may
/// take to heed a stop request. `None` is for ever.
#[derive(Clone, Copy)]
pub struct Patience {
    pub start: Option<Duration>,
    pub silence: Option<Duration>,
    pub stop: Option<Duration>,
}

/// Logins in progress, each with its site's index.
type Logins = JoinSet<(usize, Result<Session, HostFault>)>;

/// What all logins of a job share.
pub struct Keyring {
    shell: RemoteShell,
    executable: Executable,
    patience: Patience,
    turns: Semaphore,
}

impl Keyring {
    pub fn new(shell: &RemoteShell, patience: Patience) -> Result<Arc<Self>, Error> {
        let executable = Executable::read(&shell.halay, patience.silence)
            .map_err(Error::system("read the halay executable, to offer it to other hosts"))?;
        let turns = Semaphore::new(MAX_LOGINS);
        Ok(Arc::new(Keyring { shell: shell.clone(), executable, patience, turns }))
    }

    pub async fn log_in(self: Arc<Self>, host: Host) -> Result<Session, HostFault> {
        let _turn = self.turns.acquire().await;
        Session::open(&host, &self.shell, &self.executable, self.patience).await
    }
}

/// Starts a login for each of `sites` that needs one.
pub fn log_in(
    sites: &[Site],
    shell: Option<&RemoteShell>,
    patience: Patience,
) -> Result<Logins, Error> {
    let remote = sites.iter().enumerate().filter_map(|(index, site)| Some((index, site.remote()?)));
    let Some(shell) = shell.filter(|_| remote.clone().next().is_some()) else {
        return Ok(JoinSet::new());
    };
    let keyring = Keyring::new(shell, patience)?;
    let log_in = |(index, host): (usize, &Host)| {
        let login = keyring.clone().log_in(host.clone());
        async move { (index, login.await) }
    };
    Ok(remote.map(log_in).collect())
}
