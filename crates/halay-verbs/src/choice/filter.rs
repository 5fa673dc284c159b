//! The settings that select ports, each in its owner's grammar.
//!
//! `HALAY_HCA` stands alone. Otherwise each filter narrows what those before it left, and is
//! overruled if it would leave nothing, as with interfaces.

use halay_core::filters::{self, entries, nccl_selects};

use super::Port;

pub const OWN: &str = "HALAY_HCA";
pub const NCCL: &str = "NCCL_IB_HCA";
pub const INCLUDE: &str = "btl_openib_if_include";
pub const EXCLUDE: &str = "btl_openib_if_exclude";
/// NCCL reads no more entries than this.
const NCCL_ENTRIES: usize = 32;

#[derive(Clone, Debug)]
pub struct Filter {
    pub name: &'static str,
    pub value: String,
}

/// The names of the ports that `filters` allow, and the words for the filters that barred any.
pub fn apply(filters: &[Filter], alive: &[&Port]) -> (Vec<String>, String) {
    let (mut allowed, mut in_force) = (alive.to_vec(), Vec::new());
    for (turn, Filter { name, value }) in filters.iter().enumerate() {
        let kept = match *name {
            OWN => own(value, &allowed).unwrap_or_default(),
            NCCL => only(&allowed, |port| {
                nccl_selects(
                    &value.replace([' ', '\t'], ""),
                    NCCL_ENTRIES,
                    &port.device,
                    Some(port.number),
                )
            }),
            _ => only(&allowed, |port| {
                entries(value).any(|entry| is_called(port, entry)) == (*name == INCLUDE)
            }),
        };
        if turn == 0 || !kept.is_empty() {
            in_force.extend(
                (kept.len() < allowed.len()).then(|| format!("{name}={}", value.escape_debug())),
            );
            allowed = kept;
        }
    }
    (allowed.into_iter().map(Port::name).collect(), in_force.join(" and "))
}

/// What is wrong with a value of `HALAY_HCA`, if anything.
pub fn objection(list: &str) -> Option<String> {
    own(list, &[]).err()
}

/// A port goes by its device's name and its own, and has the addresses of its GIDs.
fn own<'a>(list: &str, among: &[&'a Port]) -> Result<Vec<&'a Port>, String> {
    filters::halay(list, among, |port| {
        (vec![port.device.clone(), port.name()], port.gids.iter().map(|gid| gid.ip()).collect())
    })
}

/// Open MPI's entries are exactly `device` or `device:port`.
fn is_called(port: &Port, entry: &str) -> bool {
    entry == port.device || entry == port.name()
}

fn only<'a>(among: &[&'a Port], keep: impl Fn(&Port) -> bool) -> Vec<&'a Port> {
    among.iter().copied().filter(|port| keep(port)).collect()
}
