//! The command that logs in to another host.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tokio::process::Command;

use crate::{Host, signals};

/// Options that replace a default of ssh's, as `ssh -G` prints it, but never a user's choice.
const BETTER_DEFAULTS: [(&str, &str); 2] = [
    ("stricthostkeychecking ask", "-oStrictHostKeyChecking=accept-new"),
    ("connecttimeout none", "-oConnectTimeout=15"),
];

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
        // For each option, ssh takes the first value that it meets.
        let fixed = ["-T", "-oBatchMode=yes", "-oRemoteCommand=none"].map(OsString::from).into();
        let chosen = [login, fixed, own, target].concat();
        [program, self.defaults_under(&chosen).await, chosen, shell].concat()
    }

    async fn defaults_under(&self, chosen: &[OsString]) -> Vec<OsString> {
        let mut query = detached(&self.program);
        query.arg("-G").args(chosen).stdin(Stdio::null()).stderr(Stdio::null());
        let answer = query.output().await.map(|output| output.stdout).unwrap_or_default();
        let answer = String::from_utf8_lossy(&answer);
        let apply = BETTER_DEFAULTS
            .iter()
            .filter(|(default, _)| answer.lines().any(|line| line == *default));
        apply.map(|(_, option)| option.into()).collect()
    }
}

/// `program` with no way to prompt, which holds for the ssh to a jump host too.
pub fn detached(program: &OsString) -> Command {
    let mut command = Command::new(program);
    command.env("SSH_ASKPASS_REQUIRE", "never").kill_on_drop(true);
    signals::detach(&mut command);
    command
}

/// What to do about a login that failed with the words `said`.
pub fn advice(said: &str) -> &'static str {
    const KNOWN: [(&str, &str); 7] = [
        (
            "Permission denied (",
            "Halay never types a password: install a key with ssh-copy-id, or name the right \
             one and its user, with key= and user= after the host",
        ),
        ("HAS CHANGED", "if the host was reinstalled, remove its old key with ssh-keygen -R"),
        ("Host key verification failed", "add the host's key to known_hosts"),
        ("Could not resolve", "correct the name, or give it a HostName in ~/.ssh/config"),
        ("Connection refused", "start sshd there, or give its port with --ssh-port or port="),
        ("timed out", "check that the host is up, and that no firewall blocks its ssh port"),
        ("No route", "check that the host is up, and its address"),
    ];
    let known = KNOWN.iter().find(|(sign, _)| said.contains(sign));
    known.map_or("try the login that `halay run --dry-run` prints", |(_, fix)| fix)
}
