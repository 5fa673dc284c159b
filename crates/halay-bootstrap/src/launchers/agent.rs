//! The agent that `halay run` has on each host, which carries notes between ranks. The protocol is
//! described in `halay-launch`, at the other end.

use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::thread;
use std::time::Duration;

use halay_core::Log;
use halay_core::settings::LogLevel;

use super::has_inner_launcher;
use crate::Environment;
use crate::fork::withhold;
use crate::network::Network;

const MAX_ANSWER_BYTES: u64 = 16 << 20;
/// Before asking again, when the agent has no room to let this rank wait.
const RETRY: Duration = Duration::from_millis(100);

/// One rank's way to its agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Agent {
    socket: String,
    pass: String,
    rank: usize,
}

impl Agent {
    /// Gives `None` unless `halay run` itself started this process.
    pub fn of(environment: &Environment, rank: usize) -> Option<Self> {
        let (socket, pass) = environment.get("HALAY_COURIER")?.split_once(':')?;
        (!has_inner_launcher(environment)).then(|| Agent {
            socket: socket.into(),
            pass: pass.into(),
            rank,
        })
    }

    /// Gives `None` unless this process is a worker of an elastic job.
    pub fn of_worker(environment: &Environment) -> Option<Self> {
        Agent::of(environment, environment.number("HALAY_WORKER")?)
    }

    /// The addresses that an agent may offer to other hosts, best first. It is left to the ranks to
    /// complain of a bad filter.
    pub fn allowed_addresses(environment: &Environment) -> Vec<IpAddr> {
        let network = Network::survey(environment, Log(LogLevel::Off)).unwrap_or_default();
        network.allowed.iter().map(|interface| interface.net.addr()).collect()
    }

    /// Opens a connection for the lines of `halay_core::launcher_connection`.
    pub fn launcher_connection(&self, patience: Option<Duration>) -> io::Result<UnixStream> {
        let socket = self.call("connect")?;
        socket.set_read_timeout(patience)?;
        // Nothing that follows the answer may be read here.
        let mut answer = [0; 3];
        (&socket).read_exact(&mut answer)?;
        if &answer != b"ok\n" {
            return read_answer(answer.chain(socket)).and(Err(io::ErrorKind::InvalidData.into()));
        }
        socket.set_read_timeout(None)?;
        Ok(socket)
    }

    /// Opens a launcher connection with one line on it, and waits for nothing.
    pub fn send_line(&self, line: &str) -> io::Result<UnixStream> {
        self.call(&format!("connect\n{line}"))
    }

    /// Every rank's `own` bytes, in order. All ranks must call it.
    pub fn gather(&self, size: usize, own: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let all = if self.rank == 0 {
            let others = (1..size).map(|author| self.get("part", author));
            let parts: io::Result<Vec<_>> =
                [Ok(hex::encode(own))].into_iter().chain(others).collect();
            self.share("whole", Some(&parts?.join(",")))?
        } else {
            self.put("part", &hex::encode(own))?;
            self.share("whole", None)?
        };
        all.split(',').map(|part| hex::decode(part).map_err(io::Error::other)).collect()
    }

    /// Rank 0 gives `text`, and the others wait for it.
    pub(super) fn share(&self, topic: &str, text: Option<&str>) -> io::Result<String> {
        match text {
            Some(text) => self.put(topic, text).map(|_| text.to_owned()),
            None => self.get(topic, 0),
        }
    }

    fn put(&self, topic: &str, text: &str) -> io::Result<String> {
        self.ask(&format!("put {topic}\n{text}"))
    }

    fn get(&self, topic: &str, author: usize) -> io::Result<String> {
        self.ask(&format!("get {topic} {author}"))
    }

    fn ask(&self, request: &str) -> io::Result<String> {
        loop {
            match read_answer(self.call(request)?) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => thread::sleep(RETRY),
                answer => return answer,
            }
        }
    }

    fn call(&self, request: &str) -> io::Result<UnixStream> {
        let address = SocketAddr::from_abstract_name(&self.socket)?;
        let mut socket = UnixStream::connect_addr(&address).map(withhold).map_err(|error| {
            io::Error::other(format!(
                "its agent does not answer ({error}), as when a rank is in a container without host networking"
            ))
        })?;
        socket.write_all(format!("{} 1 {} {request}\n", self.pass, self.rank).as_bytes())?;
        Ok(socket)
    }
}

fn read_answer(socket: impl Read) -> io::Result<String> {
    let mut answer = String::new();
    socket.take(MAX_ANSWER_BYTES).read_to_string(&mut answer)?;
    match answer.strip_suffix('\n').and_then(|line| line.split_at_checked(2)) {
        Some(("ok", text)) => Ok(text.trim_start().to_owned()),
        _ if answer == "later\n" => Err(io::ErrorKind::ResourceBusy.into()),
        Some((_, why)) => Err(io::Error::other(why.trim_start().to_owned())),
        None => Err(io::Error::other("its agent hung up")),
    }
}
