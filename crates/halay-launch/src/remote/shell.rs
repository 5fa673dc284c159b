//! The command that logs in to another host.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tokio::process::Command;

use super::srun;
use crate::{Host, signals};

// OpenSSH refuses these two before 7.6.
const NO_REMOTE_COMMAND: &str = "-oRemoteCommand=none";
const ACCEPT_NEW_KEYS: &str = "-oStrictHostKeyChecking=accept-new";
// There a login is made with the first of these, and with the second only if no key is known.
const REFUSE_NEW_KEYS: &str = "-oStrictHostKeyChecking=yes";
const ACCEPT_ANY_KEY: &str = "-oStrictHostKeyChecking=no";

/// How to reach other hosts, and what to send them.
///
/// The launcher logs in to 64 hosts at a time. The remote command is only `/bin/sh`, so any login
/// shell will do, and it may print things. The job's command, variables and secret travel inside
/// the login, and appear on no command line.
///
/// Two of ssh's defaults change, unless its configuration gives another value:
/// `StrictHostKeyChecking` is `accept-new`, and `ConnectTimeout` is 15 s. OpenSSH before 7.6 lacks
/// `accept-new`, so there a new host takes two logins. A login that is dropped at once, as by a jump
/// host beyond its `MaxStartups`, is tried again until none has succeeded for about 9 s.
///
/// A host's agent is the first of these:
///
/// 1. A copy of the launcher's executable from an earlier job.
/// 2. The same bytes, at the launcher's path or on the login's `PATH`.
/// 3. A new copy, kept under its hash in `~/.cache/halay`. If that cannot hold or run a program, it
///    goes in `halay-UID` under `$TMPDIR`, `/tmp`, `/var/tmp`, `$XDG_RUNTIME_DIR` or `/dev/shm`. The
///    directory must be the user's own, and is made private. Sending a copy removes those that have
///    not been used for 30 days.
/// 4. Any `halay` on the login's `PATH` that speaks the same protocol, where a copy cannot run, as
///    on another kind of processor.
#[derive(Clone, Debug)]
#[must_use]
pub struct RemoteShell {
    pub(super) halay: PathBuf,
    /// `None` is ssh, or srun for the nodes of an allocation.
    program: Option<OsString>,
    arguments: Vec<OsString>,
    port: Option<u16>,
    key: Option<PathBuf>,
}

impl RemoteShell {
    /// The system's ssh. `halay` is the file of the `halay` command, which runs on each host.
    pub fn new(halay: impl Into<PathBuf>) -> Self {
        RemoteShell {
            halay: halay.into(),
            program: None,
            arguments: Vec::new(),
            port: None,
            key: None,
        }
    }

    /// Logs in with another command. It is given `-p PORT` and `-i KEY` if there are any, then the
    /// host and `/bin/sh`. If an argument holds `{host}`, the host goes there instead, as in
    /// `kubectl exec -i {host} --`. That example has never been run.
    ///
    /// Slurm's `srun` is instead given the options for a step of one task on the host.
    pub fn command(
        self,
        program: impl Into<OsString>,
        arguments: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Self {
        let arguments = arguments.into_iter().map(Into::into).collect();
        RemoteShell { program: Some(program.into()), arguments, ..self }
    }

    /// Sets the port of the hosts that have none of their own.
    pub fn port(self, port: u16) -> Self {
        RemoteShell { port: Some(port), ..self }
    }

    /// Sets the private key for the hosts that have none of their own.
    pub fn key(self, file: impl Into<PathBuf>) -> Self {
        RemoteShell { key: Some(file.into()), ..self }
    }

    fn program(&self, host: &Host) -> &OsStr {
        let has_ssh_options = self.port.is_some() || self.key.is_some();
        let default = if host.node.is_some() && !has_ssh_options { srun::PROGRAM } else { "ssh" };
        self.program.as_deref().unwrap_or(default.as_ref())
    }

    /// A command that places the host itself, with `{host}`, is taken as it stands.
    pub(crate) fn uses_srun(&self, host: &Host) -> bool {
        let places_host =
            self.arguments.iter().any(|word| word.to_string_lossy().contains("{host}"));
        srun::is_srun(self.program(host)) && !places_host
    }

    /// The words that open a shell on `host`. They hold nothing of the job.
    pub(crate) async fn words(&self, host: &Host) -> Vec<OsString> {
        self.words_for(host, false).await
    }

    /// As [`words`](Self::words). If ssh has just said that it knows no key of the host, then it
    /// `is_new_host`, and the words have an old ssh accept its key as a recent one does.
    pub(super) async fn words_for(&self, host: &Host, is_new_host: bool) -> Vec<OsString> {
        let name = self.program(host);
        let (program, shell) = (vec![name.into()], vec!["/bin/sh".into()]);
        if self.uses_srun(host) {
            return [program, srun::options(host), self.arguments.clone(), shell].concat();
        }
        let mut login: Vec<OsString> = Vec::new();
        if let Some(port) = host.port.or(self.port) {
            login.extend(["-p".into(), port.to_string().into()]);
        }
        if let Some(key) = host.key.as_ref().map(PathBuf::from).or_else(|| self.key.clone()) {
            login.extend(["-i".into(), key.into()]);
        }
        let user = host.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let target = user + &host.name;
        let with_host = |word: &OsString| {
            word.to_str()
                .map_or_else(|| word.clone(), |text| text.replace("{host}", &target).into())
        };
        let own: Vec<_> = self.arguments.iter().map(with_host).collect();
        let target = Vec::from_iter((own == self.arguments).then(|| target.into()));
        if Path::new(name).file_name().is_none_or(|name| name != "ssh") {
            return [program, own, login, target, shell].concat();
        }
        let probe = ["-F/dev/null", NO_REMOTE_COMMAND, ACCEPT_NEW_KEYS, "host"].map(OsString::from);
        let is_recent = configuration(name, &probe).await.is_some();
        // For each option, ssh takes the first value that it meets.
        let fixed =
            ["-T", "-oBatchMode=yes"].into_iter().chain(is_recent.then_some(NO_REMOTE_COMMAND));
        let chosen = [login, fixed.map(OsString::from).collect(), own, target].concat();

        // These replace a default of ssh's, but never a user's choice.
        let old_policy = if is_new_host { ACCEPT_ANY_KEY } else { REFUSE_NEW_KEYS };
        let better_defaults = [
            ("stricthostkeychecking ask", if is_recent { ACCEPT_NEW_KEYS } else { old_policy }),
            ("connecttimeout none", "-oConnectTimeout=15"),
        ];
        let configuration = configuration(name, &chosen).await.unwrap_or_default();
        let defaults = better_defaults
            .iter()
            .filter(|(default, _)| configuration.lines().any(|line| line == *default));
        [program, defaults.map(|(_, option)| option.into()).collect(), chosen, shell].concat()
    }
}

/// The options that `ssh` would use with `arguments`, if it accepts those.
async fn configuration(ssh: &OsStr, arguments: &[OsString]) -> Option<String> {
    let mut query = detached(&ssh.into());
    query.arg("-G").args(arguments).stdin(Stdio::null()).stderr(Stdio::null());
    let answer = query.output().await.ok().filter(|answer| answer.status.success())?;
    Some(String::from_utf8_lossy(&answer.stdout).into())
}

/// `program` with no way to prompt, which holds for the ssh to a jump host too.
pub fn detached(program: &OsString) -> Command {
    let mut command = Command::new(program);
    // OpenSSH before 8.4 heeds only the second.
    command.env("SSH_ASKPASS_REQUIRE", "never").env("SSH_ASKPASS", "false").kill_on_drop(true);
    signals::detach(&mut command);
    command
}
