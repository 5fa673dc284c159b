//! The launcher's parsers, each as a function of any bytes that panics if it breaks a promise.
//! Each tells whether it accepted them. They serve `tests/parsers`, and are not for users.

use std::io::Cursor;

use halay_core::settings::MAX_RANKS;
use halay_core::text;
use tokio::sync::mpsc::unbounded_channel;

use crate::agent::socket::Handler;
use crate::protocol::{Note, Order, Report};
use crate::{Host, elastic, plan};
use halay_connection::frame;

const PASS: &str = "pass";

/// As a hostfile, and as the output of a discovery script.
pub fn host_list(bytes: &[u8]) -> bool {
    let listed = Host::parse_list(&text::decode(bytes)).unwrap_or_default();
    for hosts in [&listed, &elastic::parse_discovered(bytes, 2).unwrap_or_default()] {
        assert!(hosts.len() <= MAX_RANKS);
        for word in
            hosts.iter().flat_map(|host| host.user.iter().chain([&host.name]).chain(&*host.gpus))
        {
            let is_plain =
                |letter: char| letter.is_ascii_alphanumeric() || ".:_-@\\".contains(letter);
            assert!(
                !word.starts_with('-') && word.chars().all(is_plain),
                "{word:?} could be syntax"
            );
        }
    }
    let sites = plan::place(&listed, None).unwrap_or_default();
    assert!(sites.windows(2).all(|pair| pair[0].ranks.end == pair[1].ranks.start));
    !listed.is_empty()
}

/// As the stream between a launcher and an agent, and as the body of one of its frames.
pub fn frames(bytes: &[u8]) -> bool {
    let framed = [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    let is_heard = |mut stream: &[u8]| {
        let order = run(frame::read::<(i64, Option<Order>)>(&mut { stream }));
        let report = run(frame::read::<(i64, Option<Report>)>(&mut stream));
        order.is_ok() || report.is_ok()
    };
    is_heard(bytes) | is_heard(&framed)
}

/// As a call to the agent socket of ranks 2 and 3, whose pass is `pass`.
pub fn agent_socket_call(bytes: &[u8]) -> bool {
    let (report, mut reports) = unbounded_channel();
    let handler = Handler::new(PASS.into(), 2..4, 2, report);
    let _ = run(handler.attend(tokio::io::join(Cursor::new(bytes), tokio::io::sink()), true, ()));
    let is_heard = !reports.is_empty();
    assert!(!is_heard || bytes.starts_with(format!("{PASS} 1 ").as_bytes()), "a stranger is heard");
    while let Ok(report) = reports.try_recv() {
        assert!(matches!(
            report,
            Report::RankMessage(2..4, _) | Report::Post(Note { author: 2..4, .. })
        ));
    }
    is_heard
}

fn run<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
    runtime.expect("no runtime").block_on(work)
}
