//! A communicator's sockets. As with NCCL, a wait for a dead peer lasts until an abort.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::violation;

/// Frames are in order only among those of one kind.
#[derive(Clone, Copy)]
pub enum Frame {
    Collective,
    Message,
    Receipt,
}

pub struct Mesh {
    pub rank: usize,
    pub size: usize,
    outgoing: OnceLock<Vec<UnixStream>>,
    inbox: Mutex<Inbox>,
    arrived: Condvar,
}

#[derive(Default)]
struct Inbox {
    /// By sender and kind.
    frames: HashMap<(u64, u64), VecDeque<Vec<u8>>>,
    is_aborted: bool,
}

impl Mesh {
    pub fn new(rank: usize, size: usize) -> Self {
        Mesh {
            rank,
            size,
            outgoing: OnceLock::new(),
            inbox: Mutex::default(),
            arrived: Condvar::new(),
        }
    }

    /// Returns every rank's GPU, unless it is aborted first.
    pub fn connect(&'static self, name: u64, gpu: u64) -> Option<Vec<u64>> {
        let address = |rank| {
            let name = format!("nccl-double-{name:x}-{rank}");
            match std::env::var("DOUBLE_SOCKETS") {
                Ok(directory) => SocketAddr::from_pathname(format!("{directory}/{name}")).unwrap(),
                Err(_) => SocketAddr::from_abstract_name(name).unwrap(),
            }
        };
        let Ok(listener) = UnixListener::bind_addr(&address(self.rank)) else {
            violation("a unique id is used twice")
        };
        thread::spawn(move || {
            for socket in listener.incoming().take(self.size) {
                thread::spawn(move || self.read(socket?));
            }
        });
        let mut sockets = Vec::new();
        while sockets.len() < self.size {
            match UnixStream::connect_addr(&address(sockets.len())) {
                Ok(socket) => sockets.push(socket),
                Err(_) if self.inbox.lock().is_aborted => return None,
                Err(_) => thread::sleep(Duration::from_millis(1)),
            }
        }
        self.outgoing.set(sockets).unwrap();
        (0..self.size).for_each(|peer| self.send(peer, Frame::Collective, &gpu.to_le_bytes()));
        let gpu_of = |peer| self.receive(peer, Frame::Collective)?.try_into().ok();
        (0..self.size).map(|peer| gpu_of(peer).map(u64::from_le_bytes)).collect()
    }

    pub fn send(&self, peer: usize, kind: Frame, bytes: &[u8]) {
        let mut socket = &self.outgoing.wait()[peer];
        let header = [self.rank as u64, kind as u64, bytes.len() as u64].map(u64::to_le_bytes);
        let _ = socket.write_all(header.as_flattened()).and_then(|()| socket.write_all(bytes));
    }

    /// Gives `None` after an abort.
    pub fn receive(&self, peer: usize, kind: Frame) -> Option<Vec<u8>> {
        let mut inbox = self.inbox.lock();
        while !inbox.is_aborted {
            match inbox.frames.entry((peer as u64, kind as u64)).or_default().pop_front() {
                None => self.arrived.wait(&mut inbox),
                frame => return frame,
            }
        }
        None
    }

    /// Waits for what will never come.
    pub fn hang(&self) {
        self.arrived.wait_while(&mut self.inbox.lock(), |inbox| !inbox.is_aborted);
    }

    pub fn abort(&self) {
        self.inbox.lock().is_aborted = true;
        self.arrived.notify_all();
    }

    fn read(&self, mut socket: UnixStream) -> io::Result<()> {
        loop {
            let mut header = [[0; 8]; 3];
            socket.read_exact(header.as_flattened_mut())?;
            let [sender, kind, length] = header.map(u64::from_le_bytes);
            let mut bytes = vec![0; length as usize];
            socket.read_exact(&mut bytes)?;
            self.inbox.lock().frames.entry((sender, kind)).or_default().push_back(bytes);
            self.arrived.notify_all();
        }
    }
}
