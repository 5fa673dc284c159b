//! Lists of hosts, as Horovod, Open MPI, MPICH and Slurm write them.

mod allocation;
pub mod gpus;
mod ranges;
mod words;

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use halay_core::settings::MAX_RANKS;

use crate::Error;
pub use allocation::Allocation;
use allocation::Node;

/// The longest name that DNS allows.
const MAX_NAME_BYTES: usize = 253;
const MAX_KEY_BYTES: usize = 512;
const MAX_WORD_BYTES: usize = 4096;

/// A host, how to log in to it, and how many ranks it takes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub(crate) name: String,
    pub(crate) user: Option<String>,
    pub(crate) port: Option<u16>,
    pub(crate) key: Option<String>,
    pub(crate) slots: usize,
    /// Whether `slots` was stated, and is not just the times that the host was listed.
    pub(crate) has_limit: bool,
    /// What `CUDA_VISIBLE_DEVICES` lists there, if the entry says.
    pub(crate) gpus: Arc<[String]>,
    /// Set if it comes from a Slurm allocation.
    pub(crate) node: Option<Node>,
}

/// What tells one host from another.
pub type Login = (String, Option<String>, Option<u16>, Option<String>);

impl Host {
    /// Reads a hostfile, or the value of `-H`.
    ///
    /// Commas and line ends separate hosts. Each is `[USER@]NAME[:SLOTS]`, and may be followed by
    /// `slots=`, `max_slots=`, `user=`, `port=`, `key=` and `gpus=`. `NAME` may hold ranges, as
    /// in `n[01-04]`. A host has one slot unless it says otherwise, and repeats add up.
    ///
    /// - `max_slots=` counts only where the slots are not given. MPICH's `ifhn=` and `binding=`
    ///   have no effect, and any other field is refused.
    /// - `gpus=` takes what [`Job::gpus`](crate::Job::gpus) does, and gives the host no slots. A
    ///   repeated host adds its GPUs to its first entry.
    /// - An IPv6 address with slots goes in brackets: `[fd77::6]:2`.
    /// - No name is looked up. `localhost` and this host's own name and addresses need no login,
    ///   unless the entry has a user, port or key.
    /// - A list has at most 65,536 hosts, and a word 4,096 bytes. The `halay` command reads a file
    ///   of up to 8 MiB, in UTF-8 or in UTF-16 with a byte order mark, with any line ending.
    pub fn parse_list(text: &str) -> Result<Vec<Host>, Error> {
        let hosts =
            merge_repeats(parse_lines(text).map_err(Error::HostList)?, usize::saturating_add);
        if hosts.iter().all(|host| host.slots == 0) {
            return Err(Error::HostList("no host has a slot; write, say, node1:4".into()));
        }
        Ok(hosts)
    }

    /// Reads what a discovery script printed. There may be no host, one that states no slots has
    /// `slots`, and a repeat adds none.
    pub(crate) fn parse_discovered(text: &str, slots: usize) -> Result<Vec<Host>, String> {
        let mut hosts = parse_lines(text)?;
        hosts.iter_mut().filter(|host| !host.has_limit).for_each(|host| host.slots = slots);
        Ok(merge_repeats(hosts, usize::max))
    }

    /// The name as it was listed, which may mean something to ssh alone.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The ranks that it takes.
    pub fn slots(&self) -> usize {
        self.slots
    }

    pub(crate) fn login(&self) -> Login {
        (self.name.to_lowercase(), self.user.clone(), self.port, self.key.clone())
    }

    /// A login of its own may lead anywhere, such as into a container on this machine.
    pub(crate) fn is_one_of(&self, own: &OwnNames) -> bool {
        if let Some(node) = self.node {
            return node.is_local;
        }
        let has_login = self.user.is_some() || self.port.is_some() || self.key.is_some();
        !has_login
            && match self.name.parse::<IpAddr>() {
                Ok(address) => address.is_loopback() || own.addresses.contains(&address),
                Err(_) => own.names.iter().any(|name| name.eq_ignore_ascii_case(&self.name)),
            }
    }
}

/// What this host is called. No name is looked up: most may be ssh's aliases.
pub struct OwnNames {
    names: [String; 3],
    addresses: Vec<IpAddr>,
}

impl OwnNames {
    pub fn find() -> Self {
        let full = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let short = full.split('.').next().unwrap_or_default().to_owned();
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let addresses = interfaces.iter().map(if_addrs::Interface::ip).collect();
        OwnNames { names: ["localhost".into(), full, short], addresses }
    }
}

/// A host, or a range of them, and the fields read so far.
struct Entry {
    names: Vec<String>,
    host: Host,
    max_slots: Option<usize>,
}

fn parse_lines(text: &str) -> Result<Vec<Host>, String> {
    let (mut hosts, is_file) = (Vec::new(), text.contains('\n'));
    for (line, number) in text.lines().zip(1..) {
        let placed = |why| if is_file { format!("line {number}: {why}") } else { why };
        parse_line(line, &mut hosts).map_err(placed)?;
    }
    Ok(hosts)
}

fn parse_line(line: &str, hosts: &mut Vec<Host>) -> Result<(), String> {
    let mut entry: Option<Entry> = None;
    for word in gpus::rejoin(words::split(line)?) {
        let text = word.text.trim();
        let is_number =
            text.starts_with(|first: char| first.is_ascii_digit()) && slots(text).is_ok();
        let read = match (&mut entry, text.split_once('=')) {
            _ if text.len() > MAX_WORD_BYTES => Err(format!("it is over {MAX_WORD_BYTES} bytes")),
            (Some(entry), Some((field, value))) => entry.set(field.trim(), value.trim()),
            (Some(entry), None) if is_number => entry.set("slots", text),
            (None, field) if field.is_some() || is_number => Err("a host must come first".into()),
            _ if !word.leads => Err(
                "expected a field such as slots=4; a comma separates hosts, and # starts a comment"
                    .into(),
            ),
            _ => {
                entry.take().map_or(Ok(()), |done| done.add_to(hosts))?;
                Entry::parse(text).map(|next| entry = Some(next))
            }
        };
        read.map_err(|why| format!("{:?}: {why}", text.chars().take(80).collect::<String>()))?;
    }
    entry.map_or(Ok(()), |done| done.add_to(hosts))
}

impl Entry {
    fn parse(text: &str) -> Result<Self, String> {
        let (user, rest) =
            text.rsplit_once('@').map_or((None, text), |(user, rest)| (Some(user), rest));
        let is_ipv6 = |text: &str| text.trim_matches(['[', ']']).parse::<Ipv6Addr>().is_ok();
        let (name, count) = match rest.rsplit_once(':') {
            Some((name, count)) if !is_ipv6(rest) => (name, Some(count)),
            _ => (rest, None),
        };
        let names = match is_ipv6(name) {
            true => vec![name.trim_matches(['[', ']']).to_owned()],
            false => {
                ranges::expand(name)?.into_iter().map(checked_name).collect::<Result<_, _>>()?
            }
        };
        let mut entry = Entry { names, host: Host::default(), max_slots: None };
        for (field, value) in [("user", user), ("slots", count)] {
            value.map_or(Ok(()), |value| entry.set(field, value))?;
        }
        Ok(entry)
    }

    fn set(&mut self, field: &str, value: &str) -> Result<(), String> {
        let host = &mut self.host;
        match field.to_lowercase().replace(['-', '_'], "").as_str() {
            "slots" | "cpu" | "count" if host.has_limit => {
                return Err("the slots are given twice".into());
            }
            "slots" | "cpu" | "count" => (host.slots, host.has_limit) = (slots(value)?, true),
            "maxslots" => self.max_slots = Some(slots(value)?),
            "user" | "username" if is_plain(value, "@\\") => host.user = Some(value.into()),
            "user" | "username" => return Err("this is no user name".into()),
            "port" => {
                let port = value.parse().ok().filter(|&port| port > 0);
                host.port = Some(port.ok_or("a port is a number from 1 to 65535")?);
            }
            "gpus" if host.gpus.is_empty() => host.gpus = gpus::parse(value)?.into(),
            "gpus" => return Err("the GPUs are given twice".into()),
            "key" | "identityfile" if (1..=MAX_KEY_BYTES).contains(&value.len()) => {
                host.key = Some(value.into())
            }
            // MPICH's, for pinning and for the address to dial. Halay needs neither.
            "binding" | "ifhn" => {}
            _ => {
                return Err(
                    "the fields are slots=N, max_slots=N, gpus=LIST, user=NAME, port=N and key=FILE".into()
                );
            }
        }
        Ok(())
    }

    fn add_to(self, hosts: &mut Vec<Host>) -> Result<(), String> {
        let mut host = self.host;
        if !host.has_limit {
            (host.slots, host.has_limit) = (self.max_slots.unwrap_or(1), self.max_slots.is_some());
        }
        if hosts.len() + self.names.len() > MAX_RANKS {
            return Err(format!("a list has at most {MAX_RANKS} hosts"));
        }
        hosts.extend(self.names.into_iter().map(|name| Host { name, ..host.clone() }));
        Ok(())
    }
}

fn slots(text: &str) -> Result<usize, String> {
    // Data frames write `4.0`.
    let count = text.strip_suffix(".0").unwrap_or(text).parse().ok();
    count
        .filter(|&count| count <= MAX_RANKS)
        .ok_or_else(|| format!("slots are a number from 0 to {MAX_RANKS}"))
}

fn checked_name(name: String) -> Result<String, String> {
    if name.eq_ignore_ascii_case("slots") {
        return Err("a heading needs a # before it".into());
    }
    if !is_plain(&name, "") {
        return Err(format!(
            "expected [USER@]NAME[:SLOTS], with a name of up to {MAX_NAME_BYTES} letters, digits, \
             dots, dashes and underscores; ssh's port is written port=N"
        ));
    }
    Ok(name)
}

/// Whether ssh can take `text` for neither an option nor shell syntax.
fn is_plain(text: &str, extra: &str) -> bool {
    let allowed = |letter: char| {
        letter.is_ascii_alphanumeric() || "._-".contains(letter) || extra.contains(letter)
    };
    (1..=MAX_NAME_BYTES).contains(&text.len())
        && !text.starts_with('-')
        && text.chars().all(allowed)
}

fn merge_repeats(listed: Vec<Host>, combine_slots: fn(usize, usize) -> usize) -> Vec<Host> {
    let (mut hosts, mut places) = (Vec::<Host>::new(), HashMap::new());
    for host in listed {
        let place = *places.entry(host.login()).or_insert(hosts.len());
        match hosts.get_mut(place) {
            Some(first) => {
                first.slots = combine_slots(first.slots, host.slots);
                first.gpus = gpus::union(&first.gpus, &host.gpus);
                first.has_limit |= host.has_limit;
            }
            None => hosts.push(host),
        }
    }
    hosts
}

#[cfg(test)]
mod tests;
