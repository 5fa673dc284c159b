//! One login, from ssh's start to the agent's end.

use std::ffi::OsString;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::time::timeout;

use super::executable::{Executable, MARK};
use super::failure::{Cause, Failure, advice};
use super::shell::detached;
use super::{Delivery, Timeouts, srun};
use crate::lines::Tail;
use crate::protocol::{GREETING, Order, Report, VERSION};
use crate::{Host, HostFault};
use halay_connection::messages::converse;
use halay_engine::Heartbeats;

/// What a login may print before the agent speaks.
const MAX_CHATTER_BYTES: u64 = 1 << 20;
/// For ssh to say its last and exit. A master connection may keep its stderr open for good.
const PARTING: Duration = Duration::from_secs(1);
const INSTALL: &str = "install this release of Halay on its PATH";

/// A host whose agent is ready for orders.
pub struct Session {
    pub delivery: Delivery,
    login: Login,
    streams: (BufReader<ChildStdout>, ChildStdin),
    silence: Option<Duration>,
}

/// The ssh process, which is killed when this is dropped.
struct Login {
    host: String,
    process: Child,
    stderr: watch::Receiver<Tail>,
}

/// Why no agent came. Without a fix of its own, ssh's words suggest one.
struct LoginError(String, Option<&'static str>);

impl Session {
    pub(super) async fn open(
        host: &Host,
        words: &[OsString],
        executable: &Executable,
        patience: Timeouts,
    ) -> Result<Self, Failure> {
        let mut command = detached(&words[0]);
        let mut fix = "install it on the launch host, or name another with --rsh";
        if srun::is_srun(&words[0]) {
            srun::prepare(&mut command);
            fix = srun::ADVICE;
        }
        command
            .args(&words[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let started = command.spawn().and_then(|mut process| {
            let pipes = process.stdout.take().zip(process.stdin.take()).zip(process.stderr.take());
            Ok((pipes.ok_or(io::ErrorKind::BrokenPipe)?, process))
        });
        let (((stdout, stdin), stderr), process) = started.map_err(|cause| Failure {
            fault: HostFault {
                host: host.name.clone(),
                what: format!("cannot run {:?} to log in: {cause}", words[0]),
                fix: fix.into(),
            },
            cause: Cause::Other,
        })?;
        let login = Login { host: host.name.clone(), process, stderr: follow(stderr) };
        let mut streams = (BufReader::new(stdout), stdin);

        let limit = patience.start.unwrap_or(Duration::MAX);
        let login_error = match crate::clock::timeout(limit, summon(&mut streams, executable)).await
        {
            Ok(Ok(delivery)) => {
                return Ok(Session { delivery, login, streams, silence: patience.silence });
            }
            Ok(Err(login_error)) => login_error,
            Err(_) => LoginError(
                format!("the login gave no shell within {limit:?}"),
                Some("see whether a login script waits for input, or raise --start-timeout"),
            ),
        };
        drop(streams);
        Err(login.explain(login_error).await)
    }

    /// Carries `orders` until they close, and hands over reports with their times on our clock.
    pub async fn converse(
        self,
        orders: UnboundedReceiver<Order>,
        mut deliver: impl FnMut(Report),
    ) -> Result<(), HostFault> {
        let Session { mut login, streams, silence, .. } = self;
        let on_our_clock = |report, clock_offset_ns| {
            let Some(mut report) = report else { return };
            if let Report::Ended { at_ns, .. } = &mut report {
                *at_ns = at_ns.saturating_add(clock_offset_ns);
            }
            deliver(report);
        };
        let heartbeats = Heartbeats::new(silence).without_healing();
        let Err(cause) = converse(streams, heartbeats, orders, on_our_clock, || false).await else {
            let _ = timeout(PARTING, login.process.wait()).await;
            return Ok(());
        };
        let (what, fix) = match cause.kind() {
            io::ErrorKind::TimedOut => (
                format!("it has been silent for {:.0?}", heartbeats.limit()),
                "check the host and its network, or raise HALAY_PEER_TIMEOUT",
            ),
            io::ErrorKind::InvalidData => (
                format!("its agent cannot be understood: {cause}"),
                "see whether a login script leaves something writing to stdout",
            ),
            _ => (
                "the connection to it was lost".into(),
                "check the host, its sshd or slurmd, and its network",
            ),
        };
        Err(login.explain(LoginError(what, Some(fix))).await.fault)
    }
}

/// Sends the script, and the executable if the script asks, and reads up to the agent's greeting.
async fn summon(
    (stdout, stdin): &mut (BufReader<ChildStdout>, ChildStdin),
    executable: &Executable,
) -> Result<Delivery, LoginError> {
    // If ssh is gone, the next read shows it.
    let _ = stdin.write_all(&executable.script).await;
    let (mut stdout, mut delivery) = (stdout.take(MAX_CHATTER_BYTES), None);
    let (mut line, mut chatter) = (Vec::new(), Tail::default());
    while stdout.read_until(b'\n', &mut line).await.is_ok_and(|count| count > 0) {
        let text = String::from_utf8_lossy(line.trim_ascii_end());
        match (text.strip_prefix(MARK), text.strip_prefix(GREETING).zip(delivery)) {
            (Some("send"), _) => _ = stdin.write_all(&executable.bytes).await,
            (Some("installed"), _) => delivery = Some(Delivery::Installed),
            (Some("cached"), _) => delivery = Some(Delivery::Cached),
            (Some("sent"), _) => delivery = Some(Delivery::Sent),
            (Some("unlike"), _) => delivery = Some(Delivery::Unlike),
            (Some(_), _) => {
                return Err(LoginError("it cannot take a copy of Halay".into(), Some(INSTALL)));
            }
            (_, Some((version, delivery))) if version.parse() == Ok(VERSION) => {
                return Ok(delivery);
            }
            (_, Some((version, _))) => {
                let what = format!("its Halay speaks protocol {version:?}, and this one {VERSION}");
                return Err(LoginError(what, Some(INSTALL)));
            }
            (None, None) => chatter.push(&line),
        }
        line.clear();
    }
    Err(match (delivery, chatter.lines().last()) {
        _ if stdout.limit() == 0 => {
            LoginError("the login printed over 1 MiB".into(), Some("quieten its login scripts"))
        }
        (Some(_), _) => LoginError("Halay did not start there".into(), Some(INSTALL)),
        (None, Some(last)) => LoginError(format!("the login ended after printing {last:?}"), None),
        (None, None) => LoginError("the login failed".into(), None),
    })
}

impl Login {
    async fn explain(mut self, LoginError(mut what, fix): LoginError) -> Failure {
        let mut status = None;
        let parting = async {
            status = self.process.wait().await.ok();
            while self.stderr.changed().await.is_ok() {}
        };
        let _ = timeout(PARTING, parting).await;
        let mut said = self.stderr.borrow().lines();
        said.retain(|line| !line.starts_with("Warning: Permanently added"));
        let cause = if fix.is_none() { Cause::of(&said) } else { Cause::Other };
        let fix = fix.unwrap_or_else(|| advice(&said)).into();
        // Behind a jump host this comes last, and would crowd out the cause.
        said.retain(|line| !line.starts_with("Connection closed by UNKNOWN"));
        match (&said[said.len().saturating_sub(3)..], status) {
            ([], Some(status)) if !status.success() => what += &format!(" ({status})"),
            ([], _) => {}
            (last, _) => what += &format!(": {}", last.join(" ").trim_end_matches('.')),
        }
        Failure { fault: HostFault { host: self.host, what, fix }, cause }
    }
}

/// Keeps the end of what ssh says. Banners and login scripts matter only when something fails.
fn follow(mut stderr: ChildStderr) -> watch::Receiver<Tail> {
    let (tail, reader) = watch::channel(Tail::default());
    tokio::spawn(async move {
        let mut buffer = [0; 1024];
        while let Ok(count @ 1..) = stderr.read(&mut buffer).await {
            tail.send_modify(|tail| tail.push(&buffer[..count]));
        }
    });
    reader
}
