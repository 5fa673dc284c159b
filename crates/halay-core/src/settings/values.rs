//! The grammar of each kind of value. An error says what was expected.

use std::fmt;
use std::net::Ipv6Addr;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use crate::Algorithm;

/// For a coordinator that is given with no port. torchrun takes 29400 and 29500.
const COORDINATOR_PORT: u16 = 29_300;

/// Where a listener is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// An abstract Unix socket, by its name without the `@`.
    Local(String),
    /// A host name or IP address, and a TCP port.
    Network(String, u16),
}

/// The transports that may carry data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transports {
    /// Shared memory, between ranks on one host.
    pub shm: bool,
    /// TCP.
    pub tcp: bool,
    /// InfiniBand or RoCE.
    pub verbs: bool,
}

/// What may leave a host in the clear. Control messages and objects never do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encryption {
    /// Tensors, over anything but TCP.
    #[default]
    Auto,
    /// Nothing.
    Required,
    /// Tensors.
    Off,
}

/// How buffers in GPU memory travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GpuPath {
    /// Through NCCL where it can, and otherwise through host memory.
    #[default]
    Auto,
    /// Through NCCL, or not at all.
    Nccl,
    /// Through host memory.
    Host,
}

/// How much the library prints by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum LogLevel {
    /// Nothing.
    Off,
    /// What a user should act on.
    Warn,
    /// Also one line on what start-up found.
    #[default]
    Info,
}

/// Reads a size such as `8`, `64K`, `16 MiB` or `1g`. Suffixes are powers of 1024.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    const EXPECTED: &str = "expected a whole number of bytes, such as 4096, 64K, 16M or 1G";
    let text = text.trim().to_ascii_lowercase();
    let (digits, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match suffix.trim_start() {
        _ if digits.is_empty() => return Err(EXPECTED.into()),
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return Err(EXPECTED.into()),
    };
    let bytes = digits.parse::<u64>().ok().and_then(|count| count.checked_mul(1 << shift));
    bytes.ok_or_else(|| "the size is too large".into())
}

pub(super) fn parse_number(text: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number
        .ok_or_else(|| format!("expected a whole number from {} to {}", range.start(), range.end()))
}

pub(super) fn parse_switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("expected 1 or 0".into()),
    }
}

pub(super) fn parse_seconds(text: &str) -> Result<Option<Duration>, String> {
    // The bound keeps every deadline within what `Instant` can hold.
    match text.parse::<f64>() {
        Ok(0.0) => Ok(None),
        Ok(seconds @ 0.001..=1e9) => Ok(Some(Duration::from_secs_f64(seconds))),
        _ => Err("expected seconds from 0.001 to 1000000000, or 0 for no limit".into()),
    }
}

pub(super) fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected a port or a range of ports, such as 40000-40007".into()),
    }
}

pub(super) fn parse_coordinator(text: &str) -> Result<Address, String> {
    text.parse().or_else(|why| match parse_advertised(text) {
        Ok((host, _)) if !host.is_empty() && host.parse::<u16>().is_err() => {
            Ok(Address::Network(host, COORDINATOR_PORT))
        }
        _ => Err(why),
    })
}

pub(super) fn parse_advertised(text: &str) -> Result<(String, Option<u16>), String> {
    let bare = text.trim_matches(['[', ']']);
    match text.parse() {
        Ok(Address::Network(host, port)) => Ok((host, Some(port))),
        _ if !text.contains([':', '/', ' ', '@']) || bare.parse::<Ipv6Addr>().is_ok() => {
            Ok((bare.to_owned(), None))
        }
        _ => Err("expected host or host:port".into()),
    }
}

pub(super) fn parse_algorithm(text: &str) -> Result<Option<Algorithm>, String> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let known = Algorithm::ALL.iter().find(|known| text.eq_ignore_ascii_case(known.name()));
    known.map(|&algorithm| Some(algorithm)).ok_or_else(|| {
        let names: Vec<_> = Algorithm::ALL.iter().map(|known| known.name()).collect();
        format!("expected auto, {}", names.join(", "))
    })
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(name) = text.strip_prefix('@') {
            return match name.len() {
                1..=100 => Ok(Address::Local(name.to_owned())),
                _ => Err("expected a name of 1 to 100 bytes after the @".into()),
            };
        }
        text.rsplit_once(':')
            .and_then(|(host, port)| {
                let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
                let host = bracketed.or((!host.contains([':', '/', ' '])).then_some(host))?;
                let port = port.parse().ok().filter(|&port| port != 0)?;
                (!host.is_empty()).then(|| Address::Network(host.to_owned(), port))
            })
            .ok_or_else(|| "expected host:port, such as node1:29400 or [fd00::1]:29400".into())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Local(name) => write!(f, "@{name}"),
            Address::Network(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Address::Network(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

impl Default for Transports {
    fn default() -> Self {
        Transports { shm: true, tcp: true, verbs: true }
    }
}

impl FromStr for Transports {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "expected auto, or a list of shm, tcp and verbs";
        if text.eq_ignore_ascii_case("auto") {
            return Ok(Transports::default());
        }
        let mut allowed = Transports { shm: false, tcp: false, verbs: false };
        for name in text.to_ascii_lowercase().split(',').map(str::trim) {
            match name {
                "shm" => allowed.shm = true,
                "tcp" => allowed.tcp = true,
                "verbs" => allowed.verbs = true,
                "" => {}
                _ => return Err(EXPECTED.into()),
            }
        }
        if allowed.shm || allowed.tcp || allowed.verbs { Ok(allowed) } else { Err(EXPECTED.into()) }
    }
}

impl fmt::Display for Transports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = [(self.shm, "shm"), (self.tcp, "tcp"), (self.verbs, "verbs")];
        let names = named.into_iter().filter_map(|(allowed, name)| allowed.then_some(name));
        f.write_str(&Vec::from_iter(names).join(","))
    }
}

impl FromStr for Encryption {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let all = [Encryption::Auto, Encryption::Required, Encryption::Off];
        let named = all.into_iter().find(|mode| text.eq_ignore_ascii_case(&mode.to_string()));
        named.ok_or_else(|| "expected auto, required or off".into())
    }
}

impl fmt::Display for Encryption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Encryption::Auto => "auto",
            Encryption::Required => "required",
            Encryption::Off => "off",
        })
    }
}

impl FromStr for GpuPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let paths = [GpuPath::Auto, GpuPath::Nccl, GpuPath::Host];
        let named = paths.into_iter().find(|path| text.eq_ignore_ascii_case(&path.to_string()));
        named.ok_or_else(|| "expected auto, nccl or host".into())
    }
}

impl fmt::Display for GpuPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            GpuPath::Auto => "auto",
            GpuPath::Nccl => "nccl",
            GpuPath::Host => "host",
        })
    }
}

impl FromStr for LogLevel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "off" | "error" | "fatal" => Ok(LogLevel::Off),
            "warn" | "warning" => Ok(LogLevel::Warn),
            "info" | "debug" | "trace" => Ok(LogLevel::Info),
            _ => Err("expected off, warn or info".into()),
        }
    }
}
