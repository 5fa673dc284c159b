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
pub use shell::RemoteShell;

/// Logins in progress at one time.
const MAX_LOGINS: usize = 64;

/// How long a host may take to start its agent, and later stay silent. `None` is for ever.
#[derive(Clone, Copy)]
pub struct Patience {
    pub start: Option<Duration>,
    pub silence: Option<Duration>,
}

/// Logins in progress, each with its site's index.
type Logins = JoinSet<(usize, Result<Session, HostFault>)>;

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
    let executable = Executable::read(&shell.halay, patience.silence)
        .map_err(Error::system("read the halay executable, to offer it to other hosts"))?;
    let shared = Arc::new((shell.clone(), executable, Semaphore::new(MAX_LOGINS)));
    let log_in = |(index, host): (usize, &Host)| {
        let (shared, host) = (shared.clone(), host.clone());
        async move {
            let (shell, executable, turns) = &*shared;
            let _turn = turns.acquire().await;
            (index, Session::open(&host, shell, executable, patience).await)
        }
    };
    Ok(remote.map(log_in).collect())
}
