//! The launcher's parsers, each as a function of any bytes that panics if it breaks a promise.
//! They serve the fuzz harnesses and the seeded tests below, and are no part of the interface.

use std::io::Cursor;

use halay_core::settings::MAX_RANKS;
use halay_core::text;
use tokio::sync::mpsc::unbounded_channel;

use crate::agent::courier::Desk;
use crate::protocol::{Order, Report};
use crate::{Host, elastic, link, plan};

const PASS: &str = "pass";

/// As a hostfile, and as the output of a discovery script.
pub fn host_list(bytes: &[u8]) {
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
}

/// As the stream between a launcher and an agent, in each direction.
pub fn frames(bytes: &[u8]) {
    run(async {
        let (mut orders, mut reports) = (bytes, bytes);
        while let Ok((_, order)) = link::read::<(i64, Option<Order>)>(&mut orders).await {
            assert!(link::encode(order).is_ok());
        }
        while let Ok((_, report)) = link::read::<(i64, Option<Report>)>(&mut reports).await {
            assert!(link::encode(report).is_ok());
        }
    });
}

/// As a call to the courier of ranks 2 and 3, whose pass is `pass`.
pub fn courier_call(bytes: &[u8]) {
    let (report, mut reports) = unbounded_channel();
    let desk = Desk::new(PASS.into(), 2..4, report);
    let _ = run(desk.attend(tokio::io::join(Cursor::new(bytes), tokio::io::sink()), ()));
    while let Ok(report) = reports.try_recv() {
        assert!(bytes.starts_with(format!("{PASS} 1 ").as_bytes()), "a stranger was heard");
        assert!(
            matches!(report, Report::Plea(2..4, _))
                || matches!(report, Report::Post(note) if (2..4).contains(&note.author))
        );
    }
}

fn run<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
    runtime.expect("no runtime").block_on(work)
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use halay_core::hotline::{Notice, Plea};

    use super::*;
    use crate::Job;

    /// Feeds `parser` each sample with bytes changed, dropped, and spliced in from the others.
    fn mangle(samples: &[Vec<u8>], parser: fn(&[u8])) {
        for seed in 0..2000 {
            let mut random = Rng::with_seed(seed);
            let mut bytes = samples[seed as usize % samples.len()].clone();
            for _ in 0..random.usize(..5) {
                let (at, donor) =
                    (random.usize(..=bytes.len()), &samples[random.usize(..samples.len())]);
                let (from, end) =
                    (random.usize(..donor.len()), bytes.len().min(at + random.usize(..3)));
                match random.u8(..3) {
                    0 => _ = bytes.splice(at..end, [random.u8(..)]),
                    1 => {
                        _ = bytes
                            .splice(at..end, donor[from..].iter().copied().take(random.usize(..9)))
                    }
                    _ => _ = bytes.drain(at..end),
                }
            }
            let outcome = std::panic::catch_unwind(|| parser(&bytes));
            assert!(outcome.is_ok(), "seed {seed}: {}", bytes.escape_ascii());
        }
    }

    #[test]
    fn mangled_host_lists_yield_only_plain_names() {
        let samples = [
            "ann@a:2 port=22 key='k 1' gpus=5,6-7\r\n[fd77::6]:2 user=bo # new\n",
            "n[01-04,7]r[1-2]:8; b slots = 2 max_slots=4, c gpus=GPU-0123abcd",
            "-v $(a) `b` é\u{feff}\"",
        ];
        mangle(&samples.map(Vec::from), host_list);
    }

    #[test]
    fn mangled_frames_are_read_or_refused() {
        let site = plan::place(&[], Some(2)).unwrap().remove(0);
        let start = Order::Start(Job::new("true").env("A", "b").assignment(&site, Some(2)).into());
        let tell = Order::Tell(1, Notice::Ticket("abc".into()));
        let plea = Report::Plea(1, Plea::GivesUp("why".into()));
        let samples =
            [link::encode(Some(start)), link::encode(Some(tell)), link::encode(Some(plea))];
        mangle(&samples.map(Result::unwrap), frames);
    }

    #[test]
    fn mangled_calls_are_heard_only_with_the_pass_and_from_own_ranks() {
        let samples = [
            "pass 1 2 put port\ntext\n",
            "pass 1 3 get port 0\n",
            "pass 1 2 hotline\n\"Alive\"\n{\"Ticket\":[1,\"abc\"]}\n{\"Ready\":null}\n",
        ];
        mangle(&samples.map(Vec::from), courier_call);
    }
}
