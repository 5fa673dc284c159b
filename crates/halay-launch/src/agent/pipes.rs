//! The agent's ends of its ranks' standard streams.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, mem};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use crate::protocol::{CHUNK_BYTES, Report, Stream};

/// Chunks of output that the launcher has yet to write.
const WINDOW: usize = 64;

pub struct Pipes {
    sink: Arc<Sink>,
    readers: JoinSet<()>,
    job_over: watch::Sender<bool>,
    input: Option<UnboundedSender<Vec<u8>>>,
}

struct Sink {
    report: UnboundedSender<Report>,
    window: Semaphore,
    /// For each of the launcher's streams.
    reader_gone: [AtomicBool; 2],
}

impl Pipes {
    pub fn new(report: UnboundedSender<Report>) -> Self {
        let sink = Sink { report, window: Semaphore::new(WINDOW), reader_gone: Default::default() };
        let (readers, job_over) = Default::default();
        Pipes { sink: sink.into(), readers, job_over, input: None }
    }

    /// Forwards what `rank` writes to `pipe`. If the launcher's reader goes, the pipe is closed in
    /// turn, and the rank gets SIGPIPE as it would with nothing in between.
    pub fn forward(&mut self, rank: usize, stream: Stream, pipe: OwnedFd) -> io::Result<()> {
        let pipe = pipe::Receiver::from_owned_fd(pipe)?;
        let mut reader = Reader { pipe, job_over: self.job_over.subscribe(), left_bytes: None };
        let sink = self.sink.clone();
        self.readers.spawn(async move {
            let mut buffer = vec![0; CHUNK_BYTES];
            while let Some(bytes) = reader.read(&mut buffer).await
                && !sink.reader_gone[stream as usize].load(Relaxed)
            {
                sink.send(Report::Output { rank, stream, bytes: bytes.into() }).await;
            }
            drop(reader);
            sink.send(Report::Output { rank, stream, bytes: Vec::new() }).await;
        });
        Ok(())
    }

    pub fn acknowledge(&self, stream: Stream, reader_gone: bool) {
        self.sink.reader_gone[stream as usize].store(reader_gone, Relaxed);
        self.sink.window.add_permits(1);
    }

    /// Sends what the ranks left in their pipes, and then says so.
    pub fn drain(&mut self) {
        mem::take(&mut self.job_over).send_replace(true);
        let (readers, sink) = (mem::take(&mut self.readers), self.sink.clone());
        tokio::spawn(async move {
            readers.join_all().await;
            let _ = sink.report.send(Report::Drained);
        });
    }

    /// Asks the launcher for its stdin, a chunk at a time, and writes it to `pipe`.
    pub fn feed(&mut self, pipe: OwnedFd) -> io::Result<()> {
        let mut pipe = pipe::Sender::from_owned_fd(pipe)?;
        let ((input, mut chunks), sink) = (unbounded_channel::<Vec<u8>>(), self.sink.clone());
        self.input = Some(input);
        tokio::spawn(async move {
            while sink.report.send(Report::InputWanted).is_ok()
                && let Some(bytes) = chunks.recv().await
                && !bytes.is_empty()
                && pipe.write_all(&bytes).await.is_ok()
            {}
        });
        Ok(())
    }

    pub fn take_input(&self, bytes: Vec<u8>) {
        if let Some(input) = &self.input {
            let _ = input.send(bytes);
        }
    }
}

impl Sink {
    async fn send(&self, output: Report) {
        if let Ok(room) = self.window.acquire().await {
            room.forget();
            let _ = self.report.send(output);
        }
    }
}

/// Reads a pipe to its end or, since a process outside the job may have been handed the other
/// side, to what it held when the job ended.
struct Reader {
    pipe: pipe::Receiver,
    job_over: watch::Receiver<bool>,
    left_bytes: Option<u64>,
}

impl Reader {
    async fn read<'a>(&mut self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let count = loop {
            if let Some(left_bytes) = &mut self.left_bytes {
                let wanted = (*left_bytes).min(buffer.len() as u64) as usize;
                let count = rustix::io::read(&self.pipe, &mut buffer[..wanted]).ok()?;
                *left_bytes -= count as u64;
                break count;
            }
            tokio::select! {
                biased;
                _ = self.job_over.wait_for(|&over| over) => {
                    self.left_bytes = Some(rustix::io::ioctl_fionread(&self.pipe).ok()?);
                }
                count = self.pipe.read(buffer) => break count.ok()?,
            }
        };
        (count > 0).then(|| &buffer[..count])
    }
}
