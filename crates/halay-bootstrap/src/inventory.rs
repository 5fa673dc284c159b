//! What a rank would find on this host, for `halay info`. Nothing here listens, dials or writes.

use std::error::Error;
use std::{fs, mem};

use halay_core::settings::{SETTINGS, Setting, Settings};
use serde::Serialize;

use crate::cores::Cores;
use crate::rank_info::host_name;
use crate::{Environment, launchers, network};

/// The libraries that start-up may load, and when it does.
const LIBRARIES: [(&str, &str); 4] = [
    ("libibverbs.so.1", "if an RDMA port is active"),
    ("libpmix.so.2", "under mpirun and srun --mpi=pmix"),
    ("libmpi.so.40", "under mpirun with no libpmix, or if the program runs Open MPI"),
    ("libmpi.so.12", "if the program runs MPICH or Intel MPI"),
];

/// What a rank would use on this host, and what it would not.
#[derive(Serialize)]
#[allow(missing_docs)]
pub struct Inventory {
    pub host: String,
    /// As far as affinity and quota allow.
    pub cores: usize,
    pub launcher: Option<String>,
    pub interfaces: Vec<Choice>,
    pub filters: Vec<Choice>,
    pub libraries: Vec<Choice>,
    /// Those that the environment gives a good value count as taken.
    pub settings: Vec<Choice>,
    /// What would keep a job from starting.
    pub problems: Vec<String>,
}

/// Something that is taken or skipped, and the reason.
#[derive(Serialize)]
#[allow(missing_docs)]
pub struct Choice {
    pub name: String,
    pub value: String,
    pub taken: bool,
    pub why: String,
}

impl Inventory {
    /// It never holds the secret.
    pub fn take(environment: &Environment) -> Self {
        let (interfaces, filters, problem) = network::account(environment);
        let mut problems = Vec::from_iter(problem.map(|why| format!("this host {why}")));
        let launch = launchers::detect(environment).map_err(|why| problems.push(why));
        let known = SETTINGS.iter().map(|known| setting(known, environment, &mut problems));
        let settings = known.chain(misspelt(environment)).collect();
        Inventory {
            host: host_name(),
            cores: Cores::of_this_thread().count(),
            launcher: launch.ok().flatten().map(|launch| launch.launcher.to_owned()),
            interfaces,
            filters,
            libraries: LIBRARIES.map(library).into(),
            settings,
            problems,
        }
    }
}

fn setting(setting: &Setting, environment: &Environment, problems: &mut Vec<String>) -> Choice {
    let name = setting.name.to_owned();
    let Some(given) = environment.get(&name).filter(|value| !value.trim().is_empty()) else {
        let why = if setting.default.is_some() { "the default" } else { "not set" };
        let value = setting.default.unwrap_or_default().into();
        return Choice { name, value, taken: false, why: why.into() };
    };
    let parsed = Settings::parse([(name.clone(), given.to_owned())]);
    let taken = parsed.map_err(|error| problems.push(error.to_string())).is_ok();
    let is_secret = matches!(setting.name, "HALAY_SECRET" | "HALAY_COURIER");
    let value = if is_secret { "(hidden)" } else { given }.into();
    let why = if taken { "from the environment" } else { "a bad value" }.into();
    Choice { name, value, taken, why }
}

/// Their values are left out, since one may have been meant for the secret.
fn misspelt(environment: &Environment) -> impl Iterator<Item = Choice> {
    environment.0.iter().filter_map(|(name, _)| {
        let why = Settings::parse([(name.clone(), String::new())]).ok()?.warnings.pop()?;
        Some(Choice { name: name.clone(), value: String::new(), taken: false, why })
    })
}

#[allow(unsafe_code)]
fn library((name, when): (&str, &str)) -> Choice {
    // SAFETY: these libraries' initialisers are meant to run in any program. They cannot be unloaded.
    let loaded = unsafe { libloading::Library::new(name) }.map(mem::forget);
    let (value, why) = match &loaded {
        Ok(()) => (mapped_path(name).unwrap_or_default(), when.to_owned()),
        Err(error) => (String::new(), error.source().unwrap_or(error).to_string()),
    };
    Choice { name: name.into(), value, taken: loaded.is_ok(), why }
}

fn mapped_path(library: &str) -> Option<String> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains(library))?;
    Some(line[line.find('/')?..].to_owned())
}
