//! Writes the ranks' output to the launcher's own streams, and to their log files.
//!
//! One thread does all the writing. Lines therefore stay whole even when stdout and stderr are the
//! same pipe, and a slow reader holds up the ranks but never their supervision.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::{io, mem, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::lines::Lines;
use crate::protocol::{Order, Stream};
use crate::{Error, Output};

/// A stream, and the rank that writes to it: `None` for the launcher.
type Source = (Stream, Option<usize>);

/// How the ranks' output is shown and kept.
#[derive(Clone, Debug, Default)]
pub struct Style {
    pub output: Output,
    pub log_directory: Option<PathBuf>,
    /// Whether the log files hold an earlier attempt at this job, which must be kept.
    pub appends: bool,
}

pub struct Printer {
    style: Style,
    /// The digits in a log's name.
    width: usize,
    /// The agents' windows bound it.
    queue: UnboundedSender<Item>,
    written: oneshot::Receiver<()>,
}

enum Item {
    Chunk { rank: usize, stream: Stream, bytes: Vec<u8>, agent: UnboundedSender<Order> },
    Remark(String),
    Log(usize, Stream, File),
}

impl Printer {
    pub fn start(style: &Style, size: usize) -> Result<Self, Error> {
        let mut writer = Writer { output: style.output, ..Writer::default() };
        let ((queue, mut queued), (all_written, written)) =
            (unbounded_channel(), oneshot::channel());
        let write = move || {
            while let Some(item) = queued.blocking_recv() {
                writer.take(item);
            }
            writer.finish();
            let _ = all_written.send(());
        };
        thread::Builder::new().spawn(write).map_err(Error::system("start a thread"))?;
        let width = size.saturating_sub(1).to_string().len();
        Ok(Printer { style: style.clone(), width, queue, written })
    }

    /// Opens each rank's `stdout` and `stderr` where horovodrun puts them, if the job keeps logs.
    pub fn open_logs(&self, ranks: Range<usize>) -> Result<(), Error> {
        let Some(directory) = &self.style.log_directory else { return Ok(()) };
        let (mut options, appends) = (File::options(), self.style.appends);
        options.create(true).write(true).append(appends).truncate(!appends);
        for rank in ranks {
            let directory = directory.join(format!("rank.{rank:00$}", self.width));
            for (stream, name) in [(Stream::Stdout, "stdout"), (Stream::Stderr, "stderr")] {
                let path = directory.join(name);
                let opened = fs::create_dir_all(&directory).and_then(|()| options.open(&path));
                let file = opened.map_err(|cause| Error::LogFile { path, cause })?;
                let _ = self.queue.send(Item::Log(rank, stream, file));
            }
        }
        Ok(())
    }

    /// Tells `agent` once `bytes` are written. No bytes means the end of the stream.
    pub fn print(
        &self,
        rank: usize,
        stream: Stream,
        bytes: Vec<u8>,
        agent: UnboundedSender<Order>,
    ) {
        let _ = self.queue.send(Item::Chunk { rank, stream, bytes, agent });
    }

    /// A line of the launcher's own, on stderr.
    pub fn remark(&self, text: impl std::fmt::Display) {
        let _ = self.queue.send(Item::Remark(format!("halay: {text}\n")));
    }

    pub async fn finish(self) {
        drop(self.queue);
        let _ = self.written.await;
    }
}

#[derive(Default)]
struct Writer {
    output: Output,
    logs: BTreeMap<(usize, Stream), File>,
    unfinished: BTreeMap<(usize, Stream), Lines>,
    reader_gone: [bool; 2],
    /// Whose line was last ended by CR alone. Only that source may draw over it.
    open_line: Option<Source>,
    warned: bool,
}

impl Writer {
    fn take(&mut self, item: Item) {
        match item {
            Item::Remark(line) => self.write_lines((Stream::Stderr, None), line.as_bytes()),
            Item::Log(rank, stream, file) => _ = self.logs.insert((rank, stream), file),
            Item::Chunk { rank, stream, bytes, agent } => {
                if bytes.is_empty() {
                    self.logs.remove(&(rank, stream));
                } else if let Some(log) = self.logs.get(&(rank, stream))
                    && let Err(cause) = write_all(log.as_fd(), &bytes)
                {
                    self.warn_of_loss(cause);
                }
                self.show(rank, stream, &bytes);
                let reader_gone = self.reader_gone[stream as usize];
                let _ = agent.send(Order::Written { stream, reader_gone });
            }
        }
    }

    fn show(&mut self, rank: usize, stream: Stream, bytes: &[u8]) {
        let tag = match self.output {
            Output::Inherited => return self.write(stream, bytes),
            Output::Tagged => format!("[{rank}] "),
            Output::Timestamped => {
                format!("{} [{rank}] ", jiff::ZonedDateTime::now().strftime("%a %b %e %H:%M:%S %Y"))
            }
        };
        let lines = self.unfinished.entry((rank, stream)).or_default();
        let lines =
            if bytes.is_empty() { mem::take(lines).finish(&tag) } else { lines.feed(&tag, bytes) };
        self.write_lines((stream, Some(rank)), &lines);
    }

    /// A host that was lost never said that its streams had ended.
    fn finish(&mut self) {
        for (rank, stream) in Vec::from_iter(self.unfinished.keys().copied()) {
            self.show(rank, stream, &[]);
        }
        self.end_open_line();
    }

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
            Err(Errno::PIPE) => self.reader_gone[stream as usize] = true,
            Err(cause) => self.warn_of_loss(cause),
            Ok(()) => {}
        }
    }

    /// A full disk is no reason to end a day's training.
    fn warn_of_loss(&mut self, cause: Errno) {
        if !mem::replace(&mut self.warned, true) {
            let line = format!("halay: the job goes on, but its output is lost: {cause}\n");
            self.write(Stream::Stderr, line.as_bytes());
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
