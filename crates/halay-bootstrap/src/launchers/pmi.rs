//! PMI-1, as MPICH's `mpiexec` and `srun --mpi=pmi2` speak it: a line out, a line back.
#![allow(unsafe_code)]

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use super::KEY;

/// Every server takes values this long.
const PART_BYTES: usize = 512;
const MAX_PARTS: usize = 64;
const MAX_LINE_BYTES: u64 = 4096;

pub fn share(descriptor: i32, text: Option<&str>) -> io::Result<String> {
    let link = std::fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap_or_default();
    if !link.to_string_lossy().starts_with("socket:") {
        return Err(io::Error::other(format!(
            "PMI_FD={descriptor} is no open socket; a wrapper may have closed it"
        )));
    }
    // SAFETY: the descriptor is open, the launcher gave it to this process for this purpose, and it
    // is borrowed only to be duplicated.
    let socket = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?;
    exchange(&mut Client(BufReader::new(socket.into())), text)
}

fn exchange(client: &mut Client, text: Option<&str>) -> io::Result<String> {
    client.ask("init pmi_version=1 pmi_subversion=1", "cmd")?;
    let space = client.ask("get_my_kvsname", "kvsname")?;
    if let Some(text) = text {
        let parts = text.as_bytes().chunks(PART_BYTES).map(String::from_utf8_lossy);
        client.ask(&format!("put kvsname={space} key={KEY} value={}", parts.len()), "cmd")?;
        for (index, part) in parts.enumerate() {
            client.ask(&format!("put kvsname={space} key={KEY}-{index} value={part}"), "cmd")?;
        }
    }
    client.ask("barrier_in", "cmd")?;
    let mut get =
        |suffix: String| client.ask(&format!("get kvsname={space} key={KEY}{suffix}"), "value");
    let parts: usize = get(String::new())?.parse().map_err(io::Error::other)?;
    let shared = (0..parts.min(MAX_PARTS)).map(|index| get(format!("-{index}"))).collect();
    client.ask("finalize", "cmd")?;
    shared
}

struct Client(BufReader<UnixStream>);

impl Client {
    /// Returns the reply's `field`. The order of a reply's fields varies.
    fn ask(&mut self, command: &str, field: &str) -> io::Result<String> {
        self.0.get_mut().write_all(format!("cmd={command}\n").as_bytes())?;
        let mut line = String::new();
        self.0.by_ref().take(MAX_LINE_BYTES).read_line(&mut line)?;
        let value = |name: &str| {
            line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
        };
        match (value("rc"), value(field)) {
            (None | Some("0"), Some(found)) => Ok(found.to_owned()),
            // The whole command may hold the secret.
            _ => {
                let verb = command.split(' ').next().unwrap_or_default();
                Err(io::Error::other(format!("PMI answered {verb} with {:?}", line.trim_end())))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;

    use super::*;

    #[test]
    fn no_reply_causes_a_panic_or_shows_the_secret() {
        let long = "x".repeat(5000);
        let good = "cmd=a kvsname=b value=1 rc=0\n";
        let bad =
            ["value=18446744073709551615 cmd= kvsname=\n", "rc=-1\n", "=\u{feff}", "\n", &long];
        let is_accepted = |&seed: &u64| {
            let (mut random, (near, mut far)) =
                (fastrand::Rng::with_seed(seed), UnixStream::pair().unwrap());
            let reply = |_| if random.u8(..8) > 0 { good } else { random.choice(bad).unwrap() };
            far.write_all(String::from_iter((0..10).map(reply)).as_bytes()).unwrap();
            far.shutdown(Shutdown::Write).unwrap();
            let outcome = exchange(&mut Client(BufReader::new(near)), Some("sesame"));
            outcome.inspect_err(|error| assert!(!error.to_string().contains("sesame"))).is_ok()
        };
        assert!((50..450).contains(&(0..500).filter(is_accepted).count()));
    }
}
