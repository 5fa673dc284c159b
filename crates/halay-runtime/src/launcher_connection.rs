//! This process's connection to `halay run`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::iter;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use halay_bootstrap::{Agent, Environment};
use halay_core::launcher_connection::{MAX_LINE_BYTES, Notice, RankMessage};
use parking_lot::Mutex;

pub struct LauncherConnection {
    socket: UnixStream,
    /// Keeps lines whole.
    turn: Mutex<()>,
}

impl LauncherConnection {
    pub fn open(agent: &Agent, patience: Option<Duration>) -> io::Result<Self> {
        Ok(LauncherConnection {
            socket: agent.launcher_connection(patience)?,
            turn: Mutex::new(()),
        })
    }

    /// If the launcher is gone, the notices end.
    pub fn send(&self, rank_message: &RankMessage) {
        if let Ok(line) = serde_json::to_string(rank_message) {
            let _turn = self.turn.lock();
            let _ = (&self.socket).write_all((line + "\n").as_bytes());
        }
    }

    /// Blocks for each. Only one thread may call it.
    pub fn notices(&self) -> impl Iterator<Item = Notice> {
        let mut reader = BufReader::new(&self.socket);
        iter::from_fn(move || {
            let mut line = Vec::new();
            (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).ok()?;
            serde_json::from_slice(&line).ok()
        })
    }

    pub fn hang_up(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// The agent of this process, if `halay run` started it as a rank or a worker.
pub fn own_agent() -> Option<Agent> {
    let environment = Environment::of_this_process();
    Agent::of_worker(&environment)
        .or_else(|| Agent::of(&environment, environment.number("HALAY_RANK")?))
}

/// As [`own_agent`], unless a script has changed this process's place to make a job of its own.
pub fn agent_of_launched_world() -> Option<Agent> {
    let environment = Environment::of_this_process();
    let place = |names: [&str; 2]| names.map(|name| environment.number(name));
    own_agent().filter(|_| place(["HALAY_RANK", "HALAY_SIZE"]) == place(["RANK", "WORLD_SIZE"]))
}

/// Sends `rank_message` over a connection of its own, and waits for nothing.
pub fn send_once(agent: &Agent, rank_message: &RankMessage) -> Option<UnixStream> {
    agent.send_line(&serde_json::to_string(rank_message).ok()?).ok()
}
