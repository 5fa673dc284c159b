//! Connections over real sockets, with their drivers on a thread of their own.

use std::io::{IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use halay_connection::noise::{self, Opening};
use halay_connection::{Cause, Connection, Driver, Event, Keys};
use halay_transport::conformance::CHECKS;
use halay_transport::{Interest, Lane, Link, StripedLink, Workers};
use rustix::event::{Timespec, poll};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

fn keys() -> [Keys; 2] {
    let (opening, first) = Opening::new(b"sesame", b"").unwrap();
    let (second, dialler) = noise::answer(b"sesame", b"", &first, b"").unwrap();
    [dialler, opening.finish(&second, &mut []).unwrap()]
}

fn sockets() -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0]
}

fn connections([near, far]: [TcpStream; 2]) -> ([Connection; 2], [Driver; 2]) {
    let [near_keys, far_keys] = keys();
    let (near, far) = (Connection::new(near, near_keys), Connection::new(far, far_keys));
    ([near.0, far.0], [near.1, far.1])
}

/// With no drivers, nothing moves behind a check's back.
fn lanes() -> [Box<dyn Lane>; 2] {
    connections(sockets()).0.map(Connection::into_lane)
}

#[test]
fn a_connection_keeps_every_rule_of_a_link() {
    let connect = || -> (Box<dyn Link>, Box<dyn Link>) {
        let [near, far] = lanes();
        (near, far)
    };
    CHECKS.iter().for_each(|check| check(&connect));
}

#[test]
fn so_does_a_link_striped_over_connections() {
    let connect = || {
        let (near, far): (Vec<_>, Vec<_>) = (0..4).map(|_| <(_, _)>::from(lanes())).unzip();
        let link = |mut lanes: Vec<_>| -> Box<dyn Link> {
            let (spine, reports) = (lanes.remove(0), lanes.remove(0));
            Box::new(StripedLink::new(spine, reports, lanes, Workers::new(2)).unwrap())
        };
        (link(near), link(far))
    };
    CHECKS.iter().for_each(|check| check(&connect));
}

#[test]
fn only_the_same_secret_and_prologue_give_keys() {
    for (secret, prologue) in [(&b"barley"[..], &b"1"[..]), (b"sesame", b"2")] {
        let (opening, first) = Opening::new(b"sesame", b"1").unwrap();
        let answer = noise::answer(secret, prologue, &first, b"");
        assert!(answer.ok().and_then(|(second, _)| opening.finish(&second, &mut [])).is_none());
    }
}

/// Runs both drivers, gives them a new pair of sockets at each failure, and returns the causes.
async fn heal([mut near, mut far]: [Driver; 2]) -> Vec<Cause> {
    let mut causes = Vec::new();
    loop {
        let event = tokio::select! {
            event = near.next() => event,
            event = far.next() => event,
        };
        match event {
            Event::Failed(_) => {
                for ((driver, socket), keys) in
                    [&mut near, &mut far].into_iter().zip(sockets()).zip(keys())
                {
                    driver.attach(socket, keys);
                }
            }
            Event::Resumed(cause) => causes.push(cause),
            Event::Recovered => {}
            Event::Ended => return causes,
        }
    }
}

fn sleep_on(link: &mut dyn Lane, interest: Interest) {
    let deadline = Timespec::try_from(Duration::from_secs(30)).unwrap();
    let woken = link.arm(interest).map(|armed| poll(&mut [armed], Some(&deadline)).unwrap());
    assert_ne!(woken, Some(0), "no wake-up came");
    link.disarm(true);
}

/// The first sockets lead to a relay, which changes a byte or else passes nothing on.
#[test]
fn what_a_path_spoils_is_sent_again_while_the_sender_does_something_else() {
    for cause in [Cause::Damaged, Cause::Silent] {
        let ([near, mut relay_in], [mut relay_out, far]) = (sockets(), sockets());
        let (ends, drivers) = connections([near, far]);
        let [mut near, mut far] = ends.map(Connection::into_lane);
        let message = b"a tensor that nobody may read".repeat(100);
        assert_eq!(near.send(&[IoSlice::new(&message)]).unwrap(), message.len());

        let mut overheard = vec![0; message.len()];
        relay_in.read_exact(&mut overheard).unwrap();
        assert!(!overheard.windows(6).any(|window| window == b"tensor"));
        if cause == Cause::Damaged {
            overheard[30] ^= 1;
            relay_out.write_all(&overheard).unwrap();
        }
        let (report, causes) = mpsc::channel();
        thread::scope(|scope| {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            scope.spawn(move || report.send(runtime.block_on(heal(drivers))));
            let (mut received, mut filled) = (vec![0; message.len()], 0);
            while filled < message.len() {
                sleep_on(&mut *far, Interest::BYTES);
                filled += far.receive(&mut received[filled..]).unwrap();
            }
            assert_eq!(received, message);
            drop(near);
        });
        assert_eq!(causes.recv().unwrap().first(), Some(&cause));
    }
}

#[tokio::test]
async fn tasks_exchange_more_than_a_window_and_see_the_end() {
    let ([mut near, mut far], drivers) = connections(sockets());
    drivers.into_iter().for_each(|driver| _ = tokio::spawn(driver.run_without_healing()));
    let sent = Vec::from_iter((0..2_000_000u32).flat_map(u32::to_le_bytes));
    let write = async {
        near.write_all(&sent).await.unwrap();
        near.shutdown().await.unwrap();
    };
    let mut received = Vec::new();
    tokio::join!(write, far.read_to_end(&mut received)).1.unwrap();
    assert!(received == sent);
    assert_eq!(near.read(&mut [0]).await.unwrap(), 0);
}
