//! The launcher's stdin, for a rank 0 on another host.

use std::io;
use std::time::Duration;

use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc::WeakUnboundedSender;
use tokio::time::sleep;

use crate::protocol::{CHUNK_BYTES, Order};

/// Nothing tells a process that it has come to the foreground.
const FOREGROUND_POLL: Duration = Duration::from_millis(200);

/// The read may never end, so it must not keep the way to the agent open.
pub async fn send_chunk(agent: WeakUnboundedSender<Order>) {
    // Reading a terminal from the background would stop the launcher.
    while tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp()) {
        sleep(FOREGROUND_POLL).await;
    }
    let mut bytes = vec![0; CHUNK_BYTES];
    let count = tokio::io::stdin().read(&mut bytes).await.unwrap_or(0);
    bytes.truncate(count);
    let _ = agent.upgrade().map(|agent| agent.send(Order::Input(bytes)));
}
