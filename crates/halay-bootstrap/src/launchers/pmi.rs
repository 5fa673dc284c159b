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
    let socket = UnixStream::from(socket);
    exchange(&socket, &socket, text)
}

pub fn exchange(
    replies: impl Read,
    commands: impl Write,
    text: Option<&str>,
) -> io::Result<String> {
    let mut client = Client { replies: BufReader::new(replies), commands };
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

struct Client<R, W> {
    replies: BufReader<R>,
    commands: W,
}

impl<R: Read, W: Write> Client<R, W> {
    /// Returns the reply's `field`. The order of a reply's fields varies.
    fn ask(&mut self, command: &str, field: &str) -> io::Result<String> {
        self.commands.write_all(format!("cmd={command}\n").as_bytes())?;
        let mut line = String::new();
        self.replies.by_ref().take(MAX_LINE_BYTES).read_line(&mut line)?;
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
