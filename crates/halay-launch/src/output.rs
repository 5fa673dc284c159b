//! Carries the ranks' lines to the launcher's own streams.
//!
//! One thread does all the writing. Lines therefore stay whole even when stdout and stderr are the
//! same pipe, and a slow reader holds up the ranks but never their supervision.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot, watch};

use crate::lines::Lines;

const READ_BYTES: usize = 8 << 10;
const QUEUED_READS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// A stream, and the rank that writes to it: `None` for the launcher.
type Source = (Stream, Option<usize>);

/// Whether the reader of each of the launcher's streams has gone.
type Closed = Arc<[AtomicBool; 2]>;

pub struct Forwarder {
    queue: mpsc::Sender<(Source, Vec<u8>)>,
    closed: Closed,
    job_over: watch::Sender<bool>,
    written: oneshot::Receiver<()>,
}

impl Forwarder {
    pub fn start() -> io::Result<Self> {
        let (queue, mut queued) = mpsc::channel::<(Source, Vec<u8>)>(QUEUED_READS);
        let (all_written, written) = oneshot::channel();
        let closed = Closed::default();
        let mut writer = Writer { closed: closed.clone(), open_line: None, warned: false };
        thread::Builder::new().spawn(move || {
            while let Some((source, lines)) = queued.blocking_recv() {
                writer.write_lines(source, &lines);
            }
            writer.end_open_line();
            let _ = all_written.send(());
        })?;
        Ok(Forwarder { queue, closed, job_over: watch::Sender::new(false), written })
    }

    /// Forwards what `rank` writes to `pipe`. If our reader goes, the pipe is closed in turn, and
    /// the rank gets SIGPIPE as it would with no launcher in between.
    pub fn forward(&self, rank: usize, stream: Stream, pipe: OwnedFd) -> io::Result<()> {
        let pipe = pipe::Receiver::from_owned_fd(pipe)?;
        let mut reader = Reader { pipe, job_over: self.job_over.subscribe(), left_bytes: None };
        let (queue, closed) = (self.queue.clone(), self.closed.clone());
        tokio::spawn(async move {
            let source = (stream, Some(rank));
            let mut lines = Lines::new(rank);
            let mut buffer = vec![0; READ_BYTES];
            while let Some(bytes) = reader.read(&mut buffer).await
                && !closed[stream as usize].load(Relaxed)
            {
                let _ = queue.send((source, lines.feed(bytes))).await;
            }
            let _ = queue.send((source, lines.finish())).await;
        });
        Ok(())
    }

    /// Writes what the ranks left in their pipes, and the launcher's own `warning`.
    pub async fn finish(self, warning: Option<String>) {
        self.job_over.send_replace(true);
        if let Some(warning) = warning {
            let line = format!("halay: {warning}\n");
            let _ = self.queue.send(((Stream::Stderr, None), line.into())).await;
        }
        drop(self.queue);
        let _ = self.written.await;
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

struct Writer {
    closed: Closed,
    /// Whose line was last ended by CR alone. Only that source may draw over it.
    open_line: Option<Source>,
    warned: bool,
}

impl Writer {
    fn write_lines(&mut self, source: Source, mut lines: &[u8]) {
        if self.open_line != Some(source) {
            // The second half of a CRLF, whose line was ended to make way for another.
            lines = lines.strip_prefix(b"\n").unwrap_or(lines);
            if !lines.is_empty() {
                self.end_open_line();
            }
        }
        if let Some(&last) = lines.last() {
            self.write(source.0, lines);
            self.open_line = (last == b'\r').then_some(source);
        }
    }

    fn end_open_line(&mut self) {
        if let Some((stream, _)) = self.open_line.take() {
            self.write(stream, b"\n");
        }
    }

    fn write(&mut self, stream: Stream, bytes: &[u8]) {
        let result = match stream {
            Stream::Stdout => write_all(io::stdout().as_fd(), bytes),
            Stream::Stderr => write_all(io::stderr().as_fd(), bytes),
        };
        match result {
            Err(Errno::PIPE) => self.closed[stream as usize].store(true, Relaxed),
            // A full disk is no reason to end a day's training.
            Err(cause) if !self.warned => {
                self.warned = true;
                let line = format!("halay: the job goes on, but its output is lost: {cause}\n");
                self.write(Stream::Stderr, line.as_bytes());
            }
            _ => {}
        }
    }
}

fn write_all(stream: BorrowedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(stream, bytes) {
            Ok(count) => bytes = &bytes[count..],
            // Whoever shares the stream may have made it non-blocking.
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None),
            Err(Errno::INTR) => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}
