//! Logging in to other hosts, and starting an agent on each.

mod executable;
mod failure;
mod session;
mod shell;
mod srun;

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::plan::Site;
use crate::{Error, Host, HostFault};
pub use executable::Delivery;
use executable::Executable;
use failure::{Cause, Failure};
pub use session::Session;
pub use shell::{RemoteShell, detached};
pub use srun::{EXTERNAL_LAUNCHER, StopRequest};

/// Logins in progress at one time.
const MAX_LOGINS: usize = 64;
/// The mean pauses before a dropped login is tried again, while no other login succeeds either.
const PAUSES_MS: [u64; 8] = [100, 200, 400, 800, 1600, 2000, 2000, 2000];

/// How long a host may take to start its agent and later stay silent, and how long the ranks may
/// take to heed a stop request. `None` is for ever.
#[derive(Clone, Copy)]
pub struct Timeouts {
    pub start: Option<Duration>,
    pub silence: Option<Duration>,
    pub stop: Option<Duration>,
}

/// Logins in progress, each with its site's index.
type Logins = JoinSet<(usize, Result<Session, HostFault>)>;

/// What all logins of a job share.
pub struct LoginPool {
    shell: RemoteShell,
    executable: Executable,
    patience: Timeouts,
    turns: Semaphore,
    successes: AtomicU64,
}

impl LoginPool {
    pub fn new(shell: &RemoteShell, patience: Timeouts) -> Result<Arc<Self>, Error> {
        let executable = Executable::read(&shell.halay, patience.silence)
            .map_err(Error::system("read the halay executable, to offer it to other hosts"))?;
        let (turns, successes) = (Semaphore::new(MAX_LOGINS), AtomicU64::new(0));
        Ok(Arc::new(LoginPool { shell: shell.clone(), executable, patience, turns, successes }))
    }

    pub async fn log_in(self: Arc<Self>, host: Host) -> Result<Session, HostFault> {
        let _turn = self.turns.acquire().await;
        let mut words = self.shell.words(&host).await;
        let (mut pauses_ms, mut successes) = (PAUSES_MS.iter(), self.successes.load(Relaxed));
        loop {
            let opened = Session::open(&host, &words, &self.executable, self.patience).await;
            let Failure { fault, cause } = match opened {
                Ok(session) => {
                    self.successes.fetch_add(1, Relaxed);
                    return Ok(session);
                }
                Err(failure) => failure,
            };
            match cause {
                Cause::Dropped => {
                    // While others get in, the sshd works, and is only busy.
                    let now = self.successes.load(Relaxed);
                    if mem::replace(&mut successes, now) != now {
                        pauses_ms = PAUSES_MS.iter();
                    }
                    let Some(&pause_ms) = pauses_ms.next() else { return Err(fault) };
                    sleep(Duration::from_millis(pause_ms / 2 + fastrand::u64(..pause_ms))).await;
                }
                Cause::NewHost => {
                    let lenient = self.shell.words_for(&host, true).await;
                    if mem::replace(&mut words, lenient) == words {
                        return Err(fault);
                    }
                }
                Cause::Other => return Err(fault),
            }
        }
    }
}

/// Starts a login for each of `sites` that needs one.
pub fn log_in(
    sites: &[Site],
    shell: Option<&RemoteShell>,
    patience: Timeouts,
) -> Result<Logins, Error> {
    let remote = sites.iter().enumerate().filter_map(|(index, site)| Some((index, site.remote()?)));
    let Some(shell) = shell.filter(|_| remote.clone().next().is_some()) else {
        return Ok(JoinSet::new());
    };
    let login_pool = LoginPool::new(shell, patience)?;
    let log_in = |(index, host): (usize, &Host)| {
        let login = login_pool.clone().log_in(host.clone());
        async move { (index, login.await) }
    };
    Ok(remote.map(log_in).collect())
}
