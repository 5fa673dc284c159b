//! The agent: starts one host's ranks, signals them, and reports on them.

mod descendants;
mod keeper;
mod master;
mod pipes;
mod rank;
mod rank_connections;
pub mod socket;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{env, fs, mem};

use halay_connection::messages::{clock_ns, converse};
use halay_engine::Heartbeats;
use rustix::fs::{Access, access};
use rustix::process::{Signal, kill_process};
use tokio::io::BufReader;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::yield_now;

use crate::protocol::{Assignment, GREETING, Order, Report, VERSION};
use crate::remote::StopRequest;
use crate::system::{self, LEAST_DESCRIPTORS_A_RANK};
use crate::{Error, torchrun};
use master::Reservation;
use pipes::Pipes;
use rank::{Event, Rank};
use socket::AgentSocket;

/// Obeys a launcher on stdin and stdout until it hangs up, or is silent for longer than an outage
/// of `patience` explains. Whatever still runs is then killed. This is `halay agent`.
pub fn serve_as_agent(patience: Option<Duration>) -> Result<(), Error> {
    // A login script may have left a line unfinished.
    let greeted = writeln!(io::stdout(), "\n{GREETING}{VERSION}");
    greeted.map_err(Error::system("greet from the other host"))?;
    system::block_on(async || {
        let ((order, orders), (report, reports)) = (unbounded_channel(), unbounded_channel());
        let stops = report.clone();
        StopRequest::catch(move |request| _ = stops.send(Report::StopRequested(request)))?;
        let streams = (BufReader::new(tokio::io::stdin()), tokio::io::stdout());
        let is_suspended = Cell::new(false);
        let deliver = |message, _| {
            let Some(message) = message else { return };
            if let Order::Suspend | Order::Resume = message {
                is_suspended.set(matches!(message, Order::Suspend));
            }
            let _ = order.send(message);
        };
        let is_paused = || is_suspended.get();
        let heartbeats = Heartbeats::new(patience).without_healing();
        let conversation = converse(streams, heartbeats, reports, deliver, is_paused);
        tokio::select! {
            () = serve(orders, move |message| _ = report.send(message)) => Ok(()),
            ended = conversation => match ended {
                Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
                ended => ended.map_err(Error::system("be heard on the other host")),
            },
        }
    })
}

/// Obeys `orders` until they close. Dropping the future kills the ranks.
pub async fn serve(mut orders: UnboundedReceiver<Order>, mut deliver: impl FnMut(Report)) {
    let ((report, mut reports), (event, mut events)) = (unbounded_channel(), unbounded_channel());
    let mut agent = Agent {
        pipes: Pipes::new(report.clone()),
        report,
        event,
        duty: None,
        waiting: 0..0,
        ranks: BTreeMap::new(),
        master: None,
        is_suspended: false,
    };
    loop {
        tokio::select! {
            order = orders.recv() => match order {
                Some(order) => agent.obey(order),
                None => return,
            },
            Some(report) = reports.recv() => deliver(report),
            Some(event) = events.recv() => agent.handle_event(event),
            // One rank a turn, so that a failure or a signal cuts a long start short.
            () = yield_now(), if !agent.waiting.is_empty() && !agent.is_suspended => {
                agent.start_next();
            }
        }
    }
}

struct Agent {
    report: UnboundedSender<Report>,
    event: UnboundedSender<Event>,
    pipes: Pipes,
    duty: Option<(Assignment, AgentSocket)>,
    /// The ranks that have yet to start.
    waiting: Range<usize>,
    /// The ranks of which some process remains.
    ranks: BTreeMap<usize, Rank>,
    master: Option<Reservation>,
    is_suspended: bool,
}

impl Agent {
    fn obey(&mut self, order: Order) {
        let agent_socket = self.duty.as_ref().map(|(_, agent_socket)| agent_socket);
        match order {
            Order::Start(assignment) => self.accept(*assignment),
            Order::Terminate => {
                self.cancel_waiting();
                // A stopped process cannot act on SIGTERM.
                self.signal_all(&[Signal::TERM, Signal::CONT]);
            }
            Order::Kill => {
                self.cancel_waiting();
                self.ranks.values_mut().for_each(Rank::kill);
            }
            Order::Expel(rank) if self.waiting.contains(&rank) => self.cancel_waiting(),
            Order::Expel(rank) => self.ranks.get_mut(&rank).into_iter().for_each(Rank::kill),
            Order::Tell(rank, notice) => {
                agent_socket.into_iter().for_each(|to| to.tell(rank, &notice))
            }
            Order::Drain => self.pipes.drain(),
            Order::Written { stream, reader_gone } => self.pipes.acknowledge(stream, reader_gone),
            Order::Input(bytes) => self.pipes.take_input(bytes),
            Order::Post(note) => agent_socket.into_iter().for_each(|to| to.post(note.clone())),
            Order::Silence(author) => agent_socket.into_iter().for_each(|to| to.silence(author)),
            Order::ReserveMaster { variables, port, is_probed } => {
                let (reservation, offer) = Reservation::make(variables, port, is_probed);
                self.master = Some(reservation);
                self.tell(Report::Master(offer));
            }
            Order::ProbeMaster(offer) => {
                let report = self.report.clone();
                tokio::spawn(async move {
                    _ = report.send(Report::Reached(master::probe(offer).await))
                });
            }
            Order::Suspend => {
                self.is_suspended = true;
                self.signal_all(&[Signal::STOP]);
                self.tell(Report::Suspended);
            }
            Order::Resume => {
                self.is_suspended = false;
                self.signal_all(&[Signal::CONT]);
            }
        }
    }

    fn signal_all(&self, signals: &[Signal]) {
        for process in descendants::of(self.ranks.values().map(Rank::keeper)) {
            signals.iter().for_each(|&signal| _ = kill_process(process, signal));
        }
    }

    fn accept(&mut self, mut assignment: Assignment) {
        self.master.iter_mut().for_each(Reservation::stop_answering);
        self.waiting = assignment.ranks.clone();
        if let Some(directory) = &assignment.directory
            && let Err(cause) = access(Path::new(directory).join("."), Access::EXEC_OK)
        {
            self.tell(Report::NoDirectory(io::Error::from(cause).to_string()));
            assignment.directory = None;
        }
        match self.prepare(&mut assignment) {
            Ok(agent_socket) => self.duty = Some((assignment, agent_socket)),
            Err(error) => {
                let fix = "`halay doctor` checks the hosts' limits".into();
                self.tell(Report::Refused { what: error.to_string(), fix });
                self.cancel_waiting();
            }
        }
    }

    /// Adds to `assignment` what only this host knows.
    fn prepare(&self, assignment: &mut Assignment) -> Result<AgentSocket, Error> {
        let (count, size) = (assignment.ranks.len(), assignment.size);
        let held = count as u64 * LEAST_DESCRIPTORS_A_RANK;
        let spare = system::reserve_descriptors(held, size.unwrap_or(count))?;
        fs::metadata("/proc/self/fd")
            .map_err(Error::system("read /proc, which must be mounted"))?;
        if assignment.program.is_none() {
            let own = env::current_exe().map_err(Error::system("find its own executable"))?;
            assignment.program = Some(own.into());
        }
        let threads = (system::cores() / assignment.local_size.max(1)).max(1);
        let pools = [("OMP_NUM_THREADS", threads), ("RAYON_NUM_THREADS", threads)];
        let switches = [("PYTHONUNBUFFERED", 1), ("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1)];
        for (name, value) in switches.into_iter().chain(pools) {
            if env::var_os(name).is_none() {
                assignment.variables.insert(0, (name.into(), Some(value.to_string().into())));
            }
        }
        AgentSocket::open(assignment.ranks.clone(), spare, self.report.clone())
            .map_err(Error::system("open a Unix socket for its ranks"))
    }

    fn start_next(&mut self) {
        let (Some(rank), Some((assignment, agent_socket))) = (self.waiting.next(), &self.duty)
        else {
            return;
        };
        let command = command(assignment, rank, agent_socket);
        match Rank::start(rank, command, &mut self.pipes, self.event.clone()) {
            Ok(started) => _ = self.ranks.insert(rank, started),
            Err(cause) => {
                let errno = cause.raw_os_error().unwrap_or(libc::EINVAL);
                self.tell(Report::Unstarted { rank, errno });
                self.tell(Report::Gone(rank));
                self.cancel_waiting();
            }
        }
    }

    fn cancel_waiting(&mut self) {
        mem::take(&mut self.waiting).for_each(|rank| self.tell(Report::Gone(rank)));
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Ended(rank, status) => self.end_rank(rank, status),
            Event::Stopped(rank, is_so) => self.tell(Report::Stopped(rank, is_so)),
            Event::Gone(rank) => {
                // A keeper that was killed could not report, and took its rank with it.
                self.end_rank(rank, ExitStatus::from_raw(libc::SIGKILL));
                if let Some(gone) = self.ranks.remove(&rank) {
                    gone.reap();
                    self.tell(Report::Gone(rank));
                }
            }
        }
    }

    fn end_rank(&mut self, rank: usize, status: ExitStatus) {
        let Some(ended) = self.ranks.get_mut(&rank).filter(|rank| rank.running) else { return };
        ended.running = false;
        self.tell(Report::Ended { rank, status: status.into_raw(), at_ns: clock_ns() });
        if !status.success() && !self.duty.iter().any(|(duty, _)| duty.outlives_losses) {
            self.cancel_waiting();
        }
    }

    fn tell(&self, report: Report) {
        let _ = self.report.send(report);
    }
}

fn command(assignment: &Assignment, rank: usize, agent_socket: &AgentSocket) -> Command {
    let mut command = Command::new(assignment.program.as_deref().unwrap_or_default());
    command.args(&assignment.arguments);
    for (name, value) in &assignment.variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let slot = assignment.slots.get(rank - assignment.ranks.start).copied().unwrap_or(0);
    let place = [
        ("HALAY_RANK", assignment.size.map(|_| rank)),
        ("HALAY_SIZE", assignment.size),
        ("HALAY_WORKER", assignment.size.is_none().then_some(rank)),
        ("HALAY_LOCAL_RANK", Some(slot)),
        ("HALAY_LOCAL_SIZE", Some(assignment.local_size)),
    ];
    for (name, value) in place {
        match value {
            Some(value) => command.env(name, value.to_string()),
            None => command.env_remove(name),
        };
    }
    command
        .envs(torchrun::of_rank(assignment, rank, slot))
        .env("HALAY_COURIER", agent_socket.address());
    if let Some(directory) = &assignment.directory {
        command.current_dir(directory).env("PWD", directory);
    }
    if rank != 0 {
        command.stdin(Stdio::null());
    } else if assignment.takes_input {
        command.stdin(Stdio::piped());
    }
    if assignment.sends_output {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
    }
    command
}
