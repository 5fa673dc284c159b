//! The command that logs in to another host.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tokio::process::Command;

use crate::{Host, signals};

// OpenSSH refuses these two before 7.6.
const NO_REMOTE_COMMAND: &str = "-oRemoteCommand=none";
const ACCEPT_NEW_KEYS: &str = "-oStrictHostKeyChecking=accept-new";
// There a login is made with the first of these, and with the second only if no key is known.
const REFUSE_NEW_KEYS: &str = "-oStrictHostKeyChecking=yes";
const ACCEPT_ANY_KEY: &str = "-oStrictHostKeyChecking=no";

/// How to reach other hosts, and what to send them.
#[derive(Clone, Debug)]
#[must_use]
pub struct RemoteShell {
    pub(super) halay: PathBuf,
    program: OsString,
    arguments: Vec<OsString>,
    port: Option<u16>,
    key: Option<PathBuf>,
}

impl RemoteShell {
    /// The system's ssh. `halay` is the file of the `halay` command, which runs on each host.
    pub fn new(halay: impl Into<PathBuf>) -> Self {
        let (halay, program) = (halay.into(), "ssh".into());
        RemoteShell { halay, program, arguments: Vec::new(), port: None, key: None }
    }

    /// Logs in with another command. It is given `-p PORT` and `-i KEY` if there are any, then the
    /// host and `/bin/sh`. If an argument holds `{host}`, the host goes there instead.
    pub fn command(
        self,
        program: impl Into<OsString>,
        arguments: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Self {
        let arguments = arguments.into_iter().map(Into::into).collect();
        RemoteShell { program: program.into(), arguments, ..self }
    }

    /// Sets the port of the hosts that have none of their own.
    pub fn port(self, port: u16) -> Self {
        RemoteShell { port: Some(port), ..self }
    }

    /// Sets the private key for the hosts that have none of their own.
    pub fn key(self, file: impl Into<PathBuf>) -> Self {
        RemoteShell { key: Some(file.into()), ..self }
    }

    /// The words that open a shell on `host`. They hold nothing of the job.
    pub(crate) async fn words(&self, host: &Host) -> Vec<OsString> {
        self.words_for(host, false).await
    }

    /// As [`words`](Self::words). If ssh has just said that it knows no key of the host, then it
    /// `is_new_host`, and the words have an old ssh accept its key as a recent one does.
    pub(super) async fn words_for(&self, host: &Host, is_new_host: bool) -> Vec<OsString> {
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
        let (program, shell) = (vec![self.program.clone()], vec!["/bin/sh".into()]);
        if Path::new(&self.program).file_name().is_none_or(|name| name != "ssh") {
            return [program, own, login, target, shell].concat();
        }
        let probe = ["-F/dev/null", NO_REMOTE_COMMAND, ACCEPT_NEW_KEYS, "host"].map(OsString::from);
        let is_recent = self.configuration(&probe).await.is_some();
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
        let configuration = self.configuration(&chosen).await.unwrap_or_default();
        let defaults = better_defaults
            .iter()
            .filter(|(default, _)| configuration.lines().any(|line| line == *default));
        [program, defaults.map(|(_, option)| option.into()).collect(), chosen, shell].concat()
    }

    /// The options that ssh would use with `arguments`, if it accepts those.
    async fn configuration(&self, arguments: &[OsString]) -> Option<String> {
        let mut query = detached(&self.program);
        query.arg("-G").args(arguments).stdin(Stdio::null()).stderr(Stdio::null());
        let answer = query.output().await.ok().filter(|answer| answer.status.success())?;
        Some(String::from_utf8_lossy(&answer.stdout).into())
    }
}

/// `program` with no way to prompt, which holds for the ssh to a jump host too.
pub fn detached(program: &OsString) -> Command {
    let mut command = Command::new(program);
    // OpenSSH before 8.4 heeds only the second.
    command.env("SSH_ASKPASS_REQUIRE", "never").env("SSH_ASKPASS", "false").kill_on_drop(true);
    signals::detach(&mut command);
    command
}
