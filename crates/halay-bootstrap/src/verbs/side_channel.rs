//! RDMA's set-up blocks, so it runs on a thread of its own, and this one carries its notes.

use std::io;
use std::sync::mpsc;

use halay_connection::frame;
use halay_transport::closed;
use halay_verbs::SideChannel;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::spawn_blocking;

use crate::stream::Stream;

struct Notes {
    own: UnboundedSender<Vec<u8>>,
    theirs: mpsc::Receiver<io::Result<Vec<u8>>>,
}

impl SideChannel for Notes {
    fn swap(&mut self, own: &[u8]) -> io::Result<Vec<u8>> {
        self.own.send(own.to_vec()).map_err(|_| closed())?;
        self.theirs.recv().map_err(|_| closed())?
    }
}

/// Runs `meeting` with a side channel over `stream`. A silent peer is the heartbeats' to find.
pub async fn meet<T: Send + 'static>(
    stream: &mut Stream,
    meeting: impl FnOnce(&mut dyn SideChannel) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let ((own, mut notes), (answers, theirs)) = (unbounded_channel(), mpsc::channel());
    let meeting = spawn_blocking(move || meeting(&mut Notes { own, theirs }));
    while let Some(note) = notes.recv().await {
        let swap = async {
            frame::write(&mut stream.io(), &note).await?;
            frame::read(&mut stream.io()).await
        };
        let _ = answers.send(swap.await);
    }
    meeting.await?
}
