//! `halay status`: what the user's jobs on this host are doing.

mod text;

use std::io::{self, Write};
use std::time::Duration;

use halay_bootstrap::status::{StatusConnection, StatusSocket};
use halay_runtime::status::Overview;
use serde::Serialize;

use crate::failure::Failure;

/// For a rank to greet, before the next is tried. The last has longer, in case it is only slow.
const PATIENCE: Duration = Duration::from_millis(500);
const LAST_PATIENCE: Duration = Duration::from_secs(3);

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
}

/// A job. All but its name and its ranks on this host are unknown if none of those answers.
#[derive(Serialize)]
struct Report {
    job: String,
    local_ranks: Vec<usize>,
    program: Option<String>,
    size: Option<usize>,
    age_s: Option<f64>,
    #[serde(flatten)]
    overview: Option<Overview>,
}

pub fn run(arguments: &Arguments) -> Result<(), Failure> {
    let sockets = StatusSocket::all()
        .map_err(|error| Failure::failed(format!("cannot read /proc/net/unix: {error}")))?;
    let wanted = arguments.job.as_deref().unwrap_or_default().trim().to_ascii_lowercase();
    let mut jobs: Vec<_> = (sockets.chunk_by(|a, b| a.job == b.job))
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
    print(&reports, arguments.json)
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

fn print(reports: &[Report], json: bool) -> Result<(), Failure> {
    let output = if json {
        let line = |report| serde_json::to_string(report).map(|line| line + "\n");
        reports.iter().map(line).collect::<Result<_, _>>().map_err(Failure::failed)?
    } else {
        text::render(reports)
    };
    match io::stdout().write_all(output.as_bytes()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::failed(format!("cannot print: {cause}")))
        }
        _ => Ok(()),
    }
}
