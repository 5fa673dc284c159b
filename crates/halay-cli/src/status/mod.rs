//! `halay status`: what the user's jobs on this host are doing.

pub mod explain;
mod metrics;
mod text;
mod words;

use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::Duration;

use halay_bootstrap::status::{StatusConnection, StatusSocket};
use halay_runtime::status::Overview;
use serde::Serialize;

use crate::failure::Failure;

/// For a rank to greet, before the next is tried. The last has longer, in case it is only slow.
const PATIENCE: Duration = Duration::from_millis(500);
const LAST_PATIENCE: Duration = Duration::from_secs(3);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct Arguments {
    /// The job to ask, or the start of its name. Without it, a lone job is asked and several are listed
    #[arg(value_name = "JOB")]
    job: Option<String>,
    /// Only list the jobs
    #[arg(long, conflicts_with = "job")]
    list: bool,
    /// Print one JSON object for each job
    #[arg(long)]
    json: bool,
    /// Ask again every second, until Ctrl-C
    #[arg(long)]
    watch: bool,
    /// Print metrics of this host's ranks in Prometheus's text format. Root sees every user's, in containers too
    #[arg(long, conflicts_with_all = ["job", "list", "json", "watch"])]
    prometheus: bool,
}

/// A job. All but its name and its ranks on this host are unknown if none of those answers.
#[derive(Serialize)]
struct Report {
    job: String,
    user: u32,
    local_ranks: Vec<usize>,
    program: Option<String>,
    size: Option<usize>,
    age_s: Option<f64>,
    #[serde(flatten)]
    overview: Option<Overview>,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    match arguments {
        Arguments { prometheus: true, .. } => print(&metrics::gather()?),
        Arguments { watch: true, .. } => watch(arguments),
        _ => print(&look(arguments)?),
    }
}

/// It outlasts a job, since an elastic or restarted one goes on under a new name.
fn watch(arguments: &Arguments) -> Result<(), Failure> {
    let start = match arguments.json {
        true => "",
        false if io::stdout().is_terminal() => CLEAR_SCREEN,
        false => "\n",
    };
    loop {
        let outcome = look(arguments);
        print(&format!("{start}{}", outcome.as_deref().unwrap_or_default()))?;
        outcome.err().map(Failure::report);
        thread::sleep(WATCH_INTERVAL);
    }
}

fn look(arguments: &Arguments) -> Result<String, Failure> {
    let sockets = StatusSocket::all().map_err(unlisted)?;
    let wanted = arguments.job.as_deref().unwrap_or_default().trim().to_ascii_lowercase();
    let mut jobs: Vec<_> = (sockets.chunk_by(|a, b| (a.job, a.user) == (b.job, b.user)))
        .filter(|sockets| name(sockets).starts_with(&wanted))
        .filter_map(find)
        .collect();
    if jobs.is_empty() && !arguments.list {
        let which = arguments.job.as_ref().map(|job| format!(" named {job:?}")).unwrap_or_default();
        return Err(Failure::failed(format!(
            "no job{which} of yours has a rank on this host; run this where one has, as its user and \
             inside its container, once all its ranks have started"
        )));
    }
    let asks = jobs.len() == 1 && !arguments.list;
    let reports = match jobs.pop_if(|_| asks) {
        Some((report, visit)) => vec![ask(report, visit)?],
        None => jobs.into_iter().map(|(report, _)| report).collect(),
    };
    if arguments.json { json_lines(&reports) } else { Ok(text::render(&reports)) }
}

fn unlisted(error: io::Error) -> Failure {
    Failure::failed(format!("cannot read /proc/net/unix: {error}"))
}

fn name(sockets: &[StatusSocket]) -> String {
    format!("{:08x}", sockets[0].job)
}

/// Visits the first rank of a job that greets. Gives `None` if the job has ended, or is not the user's.
fn find(sockets: &[StatusSocket]) -> Option<(Report, io::Result<StatusConnection>)> {
    let mut outcome = None;
    for (place, socket) in sockets.iter().enumerate() {
        match socket.visit(if place + 1 == sockets.len() { LAST_PATIENCE } else { PATIENCE }) {
            Ok(visit) => {
                outcome = Some(Ok(visit));
                break;
            }
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Unsupported
                ) =>
            {
                outcome = Some(Err(error));
            }
            Err(_) => {}
        }
    }
    let outcome = outcome?;
    let greeting = outcome.as_ref().ok().map(|visit| &visit.greeting);
    let report = Report {
        job: name(sockets),
        user: sockets[0].user,
        local_ranks: sockets.iter().map(|socket| socket.rank).collect(),
        program: greeting.map(|greeting| greeting.program.clone()),
        size: greeting.map(|greeting| greeting.size),
        age_s: greeting.map(|greeting| greeting.age.as_secs_f64()),
        overview: None,
    };
    Some((report, outcome))
}

fn ask(report: Report, visit: io::Result<StatusConnection>) -> Result<Report, Failure> {
    let answers = visit.and_then(StatusConnection::ask_all).map_err(|error| {
        let why = match error.kind() {
            io::ErrorKind::WouldBlock => {
                "its ranks on this host are frozen; ask on another of its hosts".into()
            }
            io::ErrorKind::UnexpectedEof => "it has just ended".into(),
            _ => error.to_string(),
        };
        Failure::failed(format!("cannot ask job {}: {why}", report.job))
    })?;
    Ok(Report { overview: Some(Overview::new(answers)), ..report })
}

fn json_lines(objects: &[impl Serialize]) -> Result<String, Failure> {
    let line = |object| serde_json::to_string(object).map(|line| line + "\n");
    objects.iter().map(line).collect::<Result<_, _>>().map_err(Failure::failed)
}

fn print(output: &str) -> Result<(), Failure> {
    let mut stdout = io::stdout();
    stdout.write_all(output.as_bytes()).and_then(|()| stdout.flush()).map_err(|cause| {
        match cause.kind() {
            io::ErrorKind::BrokenPipe => Failure::silent(0),
            _ => Failure::failed(format!("cannot print: {cause}")),
        }
    })
}
