//! Stop requests: a signal to one process, seen by all ranks at the same step.
//!
//! Signals belong to the process, so this state does too, and outlives any world.
#![allow(unsafe_code)]

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Once};
use std::thread;
use std::time::Duration;

use halay_core::launcher_connection::{Notice, RankMessage};
use halay_core::settings::Settings;
use halay_core::{Error, ErrorKind, Log, Op, Result};
use parking_lot::Mutex;
use signal_hook::consts::{SIGTERM, SIGUSR1};
use signal_hook::low_level::{emulate_default_handler, register};

use crate::World;
use halay_runtime::launcher_connection::{LauncherConnection, own_agent, send_once};

static HANDLER: Mutex<Option<Arc<SignalHandler>>> = Mutex::new(None);
/// How many [`SaveGuard`]s this process holds.
static SAVES: AtomicUsize = AtomicUsize::new(0);

/// The grace is counted in these, so that a suspension uses up only one.
const TICK: Duration = Duration::from_millis(50);

impl World {
    /// Makes SIGTERM and SIGUSR1 a request to stop, for the rest of this process's life, in place
    /// of its end. [`stop_requested`](Self::stop_requested) has an example.
    ///
    /// From the request on, the process has `HALAY_STOP_GRACE` to end, and then dies as by SIGTERM.
    /// The time that it spends saving a checkpoint does not count. `halay run` passes its own
    /// SIGTERM and SIGUSR1 on as such a request. A forked child dies of these signals as usual.
    ///
    /// Saving holds the grace up for at most `HALAY_STALL_TIMEOUT`. `halay run` sends no signal for
    /// a request, so wrapper scripts and data loaders are undisturbed. Its status is then what the
    /// ranks exit with, or 143 if the grace runs out, and it does not restart the job. Ctrl-C is
    /// never a request.
    ///
    /// A request stops the whole of an elastic job. To give up one host, drop it from the output of
    /// the discovery script.
    pub fn catch_stop_requests(&self) -> Result<()> {
        let mut handler = HANDLER.lock();
        if handler.is_none() {
            let started = SignalHandler::start(&self.job().settings).map_err(|cause| {
                let message = format!("cannot catch stop requests: {cause}; check `ulimit -a`");
                Error::new(ErrorKind::System, message).blaming(self.rank())
            });
            *handler = Some(started?);
        }
        Ok(())
    }

    /// Whether any rank has had a stop request. It is an ordered call, so all get the same answer
    /// at the same step. Every other call goes on working.
    ///
    /// ```
    /// let world = halay::init()?;
    /// world.catch_stop_requests()?;
    /// for _step in 0..100 {
    ///     if world.stop_requested()? {
    ///         break; // Save a checkpoint here.
    ///     }
    /// }
    /// # Ok::<(), halay::Error>(())
    /// ```
    pub fn stop_requested(&self) -> Result<bool> {
        let _label = self.as_ref().label_calls("stop_requested");
        let handler = HANDLER.lock().clone();
        let mut is_requested =
            u8::from(handler.as_ref().is_some_and(|handler| handler.is_requested.load(SeqCst)));
        self.allreduce(&mut is_requested, Op::Max)?;
        if let Some(handler) = handler.filter(|_| is_requested > 0) {
            handler.request();
            // The program may exit before the other thread has run.
            handler.tell_launcher();
        }
        Ok(is_requested > 0)
    }
}

/// Marks a save as under way. No grace period runs until it is dropped, here or in `halay run`.
#[must_use]
pub(crate) struct SaveGuard {
    /// Its end tells the launcher that the save is over, even if this process is killed.
    _connection: Option<UnixStream>,
}

impl SaveGuard {
    pub(crate) fn new() -> Self {
        SAVES.fetch_add(1, SeqCst);
        SaveGuard {
            _connection: own_agent().and_then(|agent| send_once(&agent, &RankMessage::Saving)),
        }
    }
}

impl Drop for SaveGuard {
    fn drop(&mut self) {
        SAVES.fetch_sub(1, SeqCst);
    }
}

struct SignalHandler {
    is_requested: AtomicBool,
    /// Wakes the thread that times the grace.
    bell: PipeWriter,
    launcher_connection: Option<LauncherConnection>,
    told: Once,
}

impl SignalHandler {
    fn start(settings: &Settings) -> io::Result<Arc<Self>> {
        let (ear, bell) = io::pipe()?;
        let launcher_connection = call_launcher(settings);
        let handler = Arc::new(SignalHandler {
            is_requested: false.into(),
            bell,
            launcher_connection,
            told: Once::new(),
        });

        let (timed, limits) = (handler.clone(), settings.clone());
        thread::Builder::new().name("halay-stop".into()).spawn(move || timed.time(ear, &limits))?;
        let owner = rustix::process::getpid();
        for signal in [SIGTERM, SIGUSR1] {
            let handler = handler.clone();
            let handle = move || match rustix::process::getpid() == owner {
                true => handler.request(),
                false => _ = emulate_default_handler(signal),
            };
            // SAFETY: the handler makes only system calls and atomic operations, and cannot panic.
            unsafe { register(signal, handle) }?;
        }
        if let Some(launcher_connection) = &handler.launcher_connection {
            let listening = handler.clone();
            thread::Builder::new()
                .name("halay-launcher".into())
                .spawn(move || listening.listen())?;
            launcher_connection.send(&RankMessage::CatchesStops);
        }
        Ok(handler)
    }

    /// A signal handler may call it.
    fn request(&self) {
        if !self.is_requested.swap(true, SeqCst) {
            let _ = (&self.bell).write(&[0]);
        }
    }

    fn tell_launcher(&self) {
        self.told.call_once(|| {
            self.launcher_connection.iter().for_each(|line| line.send(&RankMessage::Stopping))
        });
    }

    fn listen(&self) {
        let notices = self.launcher_connection.iter().flat_map(LauncherConnection::notices);
        notices.filter(|notice| *notice == Notice::Stop).for_each(|_| self.request());
    }

    fn time(&self, mut ear: PipeReader, settings: &Settings) {
        if ear.read_exact(&mut [0]).is_err() {
            return;
        }
        self.tell_launcher();
        let Some(grace) = settings.stop_grace else { return };
        let (log, save_limit) =
            (Log(settings.log), settings.stall_timeout.unwrap_or(Duration::MAX));
        let (mut used, mut saving, mut has_warned) = (Duration::ZERO, Duration::ZERO, false);
        while used < grace {
            thread::sleep(TICK);
            if SAVES.load(SeqCst) == 0 || saving >= save_limit {
                used += TICK;
                continue;
            }
            saving += TICK;
            if used + saving >= grace && !std::mem::replace(&mut has_warned, true) {
                log.warn("this process outlasts HALAY_STOP_GRACE, since it is saving a checkpoint");
            }
        }
        log.warn(match saving >= save_limit {
            true => {
                "this process's save did not finish within HALAY_STALL_TIMEOUT of a stop request, \
                 so it is ended now; check its disk, or raise the setting"
            }
            false => {
                "this process did not end within HALAY_STOP_GRACE of a stop request, so it is \
                 ended now; raise the setting, or call stop_requested more often"
            }
        });
        let _ = emulate_default_handler(SIGTERM);
    }
}

/// Gives `None` unless `halay run` started this process, and answers.
fn call_launcher(settings: &Settings) -> Option<LauncherConnection> {
    let agent = own_agent()?;
    let warn = |cause: &io::Error| {
        Log(settings.log).warn(format_args!("`halay run` cannot pass stop requests on: {cause}"));
    };
    LauncherConnection::open(&agent, settings.start_timeout).inspect_err(warn).ok()
}
