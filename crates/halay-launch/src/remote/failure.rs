//! What ssh's messages say about a login that failed.

use super::srun;
use crate::HostFault;

/// Failures that another attempt would not cure, and what to do about each.
const FINAL: [(&str, &str); 11] = [
    ("srun: ", srun::ADVICE),
    (
        "Permission denied (",
        "Halay never types a password: install a key with ssh-copy-id, or name the right one and \
         its user, with key= and user= after the host",
    ),
    ("Too many authentication failures", "name the right key, with key= after the host"),
    ("Access denied", "ask for access to the host; some clusters give it only during a job there"),
    ("HAS CHANGED", "if the host was reinstalled, remove its old key with ssh-keygen -R"),
    ("Host key verification failed", "add the host's key to known_hosts"),
    ("Could not resolve", "correct the name, or give it a HostName in ~/.ssh/config"),
    ("Connection refused", "start sshd there, or give its port with --ssh-port or port="),
    ("timed out", "check that the host is up, and that no firewall blocks its ssh port"),
    ("No route", "check that the host is up, and its address"),
    ("open failed", "check that the jump host knows this name, and may forward to it"),
];

/// A login that gave no agent.
pub struct Failure {
    pub fault: HostFault,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The host or a jump host hung up at once, as sshd does beyond its `MaxStartups`.
    Dropped,
    /// ssh was strict, and knows no key of the host.
    NewHost,
    Other,
}

impl Cause {
    /// Of a login for which ssh `said` these lines.
    pub fn of(said: &[String]) -> Self {
        let says = |sign: &str| said.iter().any(|line| line.contains(sign));
        // Older releases say that the server never named itself. Newer ones say only this.
        let is_bare = |line: &String| {
            line.starts_with("Connection closed by ") || line.starts_with("Connection reset by ")
        };
        let has_hung_up =
            says("_exchange_identification: ") || !said.is_empty() && said.iter().all(is_bare);
        if says("host key is known for") && !says("HAS CHANGED") {
            Cause::NewHost
        // A jump host that refuses for good hangs up too, but says why.
        } else if has_hung_up && !FINAL.iter().any(|(sign, _)| says(sign)) {
            Cause::Dropped
        } else {
            Cause::Other
        }
    }
}

/// What to do about a login for which ssh `said` these lines.
pub fn advice(said: &[String]) -> &'static str {
    match FINAL.iter().find(|(sign, _)| said.iter().any(|line| line.contains(sign))) {
        Some((_, fix)) => fix,
        None if Cause::of(said) == Cause::Dropped => {
            "its sshd or a jump host keeps hanging up: check their logs and their MaxStartups"
        }
        None => "try the login that `halay run --dry-run` prints",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hosts' tests have only the one release of OpenSSH that is installed.
    #[test]
    fn each_releases_words_for_a_dropped_login_are_known() {
        for (said, cause) in [
            ("ssh_exchange_identification: Connection closed by remote host", Cause::Dropped),
            ("kex_exchange_identification: read: Connection reset by peer", Cause::Dropped),
            ("Connection closed by 10.0.0.1 port 22\nConnection closed by UNKNOWN", Cause::Dropped),
            ("Your account has expired\nConnection closed by 10.0.0.1 port 22", Cause::Other),
            ("Permission denied (publickey).\nssh_exchange_identification: read", Cause::Other),
            ("", Cause::Other),
        ] {
            assert_eq!(Cause::of(&Vec::from_iter(said.lines().map(String::from))), cause, "{said}");
        }
    }
}
