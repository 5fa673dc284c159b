//! Finding the filters that are set, and settling what they allow together.
//!
//! `HALAY_IFACE` stands alone. Otherwise each filter narrows what the ones before it left, and is
//! overruled if it would leave nothing. Those from the environment come before those from files.

use std::path::PathBuf;

use halay_core::parameter_files::{self, ParameterFile};

use super::Interface;
use super::grammars::{self, Selection};
use crate::{Choice, Environment};

const INCLUDE: &str = "btl_tcp_if_include";
const EXCLUDE: &str = "btl_tcp_if_exclude";

pub struct Verdict {
    pub allowed: Vec<Interface>,
    filters: Vec<(Filter, Outcome)>,
}

enum Outcome {
    Obeyed,
    /// It bars nothing that the filters before it allow.
    Idle,
    Overruled(String),
}

struct Filter {
    name: &'static str,
    value: String,
    file: Option<PathBuf>,
    grammar: Grammar,
}

type Grammar = fn(&str, &[Interface]) -> Selection;

pub fn apply(present: &[Interface], environment: &Environment) -> Result<Verdict, String> {
    let mut verdict = Verdict { allowed: present.to_vec(), filters: Vec::new() };
    let stands_alone = environment.get("HALAY_IFACE").is_some();
    let filters = find(environment);
    let is_set = |name| filters.iter().any(|filter| filter.name == name);
    if !stands_alone && is_set(INCLUDE) && is_set(EXCLUDE) {
        return Err(format!("has both {INCLUDE} and {EXCLUDE} set; Open MPI allows only one"));
    }

    for filter in filters {
        let selected = (filter.grammar)(&filter.value, present);
        let Some((winner, _)) = verdict.filters.first() else {
            verdict.allowed = first_selection(&filter, selected, present)?;
            verdict.filters.push((filter, Outcome::Obeyed));
            continue;
        };
        let selected = selected.unwrap_or_default();
        let (kept, lost): (Vec<_>, Vec<_>) = (verdict.allowed.iter())
            .filter(|interface| !interface.is_loopback())
            .cloned()
            .partition(|interface| selected.contains(interface));
        let outcome = if lost.is_empty() {
            Outcome::Idle
        } else if stands_alone || kept.is_empty() {
            let (winner, loser) = (winner.describe(), filter.describe());
            Outcome::Overruled(format!("{winner} wins over {loser}, which bars {}", list(&lost)))
        } else {
            verdict.allowed = kept;
            Outcome::Obeyed
        };
        verdict.filters.push((filter, outcome));
    }
    Ok(verdict)
}

impl Verdict {
    /// The filters in force.
    pub fn obeyed(&self) -> Vec<String> {
        let obeyed = self.filters.iter().filter(|(_, outcome)| matches!(outcome, Outcome::Obeyed));
        obeyed.map(|(filter, _)| filter.describe()).collect()
    }

    pub fn conflicts(&self) -> Vec<String> {
        let conflict = |(_, outcome): &(Filter, Outcome)| match outcome {
            Outcome::Overruled(conflict) => Some(conflict.clone()),
            _ => None,
        };
        self.filters.iter().filter_map(conflict).collect()
    }

    pub fn choices(self) -> Vec<Choice> {
        let choice = |(Filter { name, value, file, .. }, outcome)| {
            let source = file.map_or("the environment".into(), |path| path.display().to_string());
            let (taken, why) = match outcome {
                Outcome::Obeyed => (true, format!("from {source}")),
                Outcome::Idle => (true, format!("from {source}; it bars nothing further")),
                Outcome::Overruled(conflict) => (false, conflict),
            };
            Choice { name: name.into(), value, taken, why }
        };
        self.filters.into_iter().map(choice).collect()
    }
}

fn first_selection(filter: &Filter, selected: Selection, present: &[Interface]) -> Selection {
    match selected {
        Ok(selected) if !selected.is_empty() => Ok(selected),
        Ok(_) => Err(format!(
            "has no interface that {} allows; it has {}; correct or unset the filter",
            filter.describe(),
            list(present)
        )),
        Err(why) => Err(format!("cannot read {}: {why}", filter.describe())),
    }
}

/// In order of precedence.
fn find(environment: &Environment) -> Vec<Filter> {
    let variable = |name: &'static str, prefix: &str, grammar: Grammar| {
        let value = environment.get(&format!("{prefix}{name}"))?.to_owned();
        Some(Filter { name, value, file: None, grammar })
    };
    let in_file = |name: &'static str, file: &ParameterFile, grammar: Grammar| {
        Some(Filter { name, value: file.get(name)?.into(), file: Some(file.path.clone()), grammar })
    };
    let files = parameter_files::of_nccl(|name| environment.get(name));
    let nccl = |name, grammar: Grammar| {
        variable(name, "", grammar).or(files.iter().find_map(|file| in_file(name, file, grammar)))
    };
    // One source gives both of Open MPI's, so a user's include beats a site's exclude.
    let open_mpi =
        [(INCLUDE, grammars::open_mpi_include as Grammar), (EXCLUDE, grammars::open_mpi_exclude)];
    let from_variables = open_mpi.map(|(name, grammar)| variable(name, "OMPI_MCA_", grammar));
    let files = parameter_files::of_open_mpi(|name| environment.get(name));
    let from_files =
        files.iter().map(|file| open_mpi.map(|(name, grammar)| in_file(name, file, grammar)));
    let [include, exclude] = [from_variables]
        .into_iter()
        .chain(from_files)
        .find(|pair| pair.iter().any(Option::is_some))
        .unwrap_or_default();

    let mut filters: Vec<_> = [
        variable("HALAY_IFACE", "", grammars::halay),
        // NCCL takes a value of one character, and any other family, as unset.
        nccl("NCCL_SOCKET_IFNAME", grammars::nccl).filter(|filter| filter.value.len() > 1),
        nccl("NCCL_SOCKET_FAMILY", grammars::nccl_family)
            .filter(|filter| matches!(filter.value.as_str(), "AF_INET" | "AF_INET6")),
        include,
        exclude,
        variable("GLOO_SOCKET_IFNAME", "", grammars::gloo),
        variable("HOROVOD_GLOO_IFACE", "", grammars::gloo),
    ]
    .into_iter()
    .flatten()
    .collect();
    filters.sort_by_key(|filter| filter.file.is_some());
    filters
}

impl Filter {
    fn describe(&self) -> String {
        let place = self.file.as_ref().map(|path| format!(" (in {})", path.display()));
        format!("{}={}{}", self.name, self.value.escape_debug(), place.unwrap_or_default())
    }
}

fn list(interfaces: &[Interface]) -> String {
    interfaces.iter().map(Interface::to_string).collect::<Vec<_>>().join(", ")
}
