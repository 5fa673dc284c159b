//! The agent's ends of the connections over which ranks talk to the launcher.

use std::collections::HashMap;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use halay_core::launcher_connection::{MAX_LINE_BYTES, Notice, RankMessage};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::mpsc::{Sender, UnboundedSender, channel};

use super::socket::read_line;
use crate::protocol::Report;

/// What waits for a rank that is stopped, once its socket is full. More ends its launcher
/// connection.
const MAX_UNREAD: usize = 256;

/// By rank.
#[derive(Default)]
pub struct RankConnections(Mutex<HashMap<usize, Vec<Sender<Notice>>>>);

impl RankConnections {
    pub fn tell(&self, rank: usize, notice: &Notice) {
        let is_heard = |line: &Sender<Notice>| {
            // One unread tick says as much as many.
            let is_superfluous = *notice == Notice::Tick && line.capacity() < MAX_UNREAD;
            is_superfluous || line.try_send(notice.clone()).is_ok()
        };
        self.open().entry(rank).or_default().retain(is_heard);
    }

    /// Carries lines both ways, until the caller hangs up or says something senseless.
    pub async fn serve(
        &self,
        rank: usize,
        caller: impl AsyncRead + AsyncWrite,
        report: &UnboundedSender<Report>,
    ) -> io::Result<()> {
        let (line, mut notices) = channel(MAX_UNREAD);
        {
            let mut open = self.open();
            let lines = open.entry(rank).or_default();
            lines.retain(|line| !line.is_closed());
            lines.push(line);
        }
        let (reader, mut writer) = tokio::io::split(caller);
        let speak = async {
            // A rank's last words may still be unread, so only the reader ends the call.
            let _ = writer.write_all(b"ok\n").await;
            while let Some(notice) = notices.recv().await {
                let _ = writer.write_all((serde_json::to_string(&notice)? + "\n").as_bytes()).await;
            }
            Ok(())
        };
        let mut is_saving = false;
        let listen = async {
            let mut reader = BufReader::new(reader);
            loop {
                let rank_message =
                    serde_json::from_str(&read_line(&mut reader, MAX_LINE_BYTES).await?)?;
                // The launcher counts a rank's saves, so each launcher connection holds one at
                // most.
                let is_stray = rank_message == RankMessage::Saved
                    || rank_message == RankMessage::Saving && is_saving;
                is_saving |= rank_message == RankMessage::Saving;
                if !is_stray {
                    let _ = report.send(Report::RankMessage(rank, rank_message));
                }
            }
        };
        let ended = tokio::select! {
            ended = speak => ended,
            ended = listen => ended,
        };
        if is_saving {
            let _ = report.send(Report::RankMessage(rank, RankMessage::Saved));
        }
        ended
    }

    fn open(&self) -> MutexGuard<'_, HashMap<usize, Vec<Sender<Notice>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
