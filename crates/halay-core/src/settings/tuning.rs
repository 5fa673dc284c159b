//! Tuning files: what `halay bench --save-tuning` measured, for `HALAY_TUNING` to load.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;

use super::values::parse_bytes;
use crate::text;

const VERSION: u64 = 1;
const MAX_FILE_KIB: u64 = 64;
const KEYS: [&str; 7] =
    ["version", "fabric", "latency_us", "message_us", "gbytes_s", "step_bytes", "fusion_bytes"];
const REMAKE: &str = "write a new file with `halay bench allreduce -np 2 --save-tuning FILE`";

/// The constants of one kind of fabric. It prints as its file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tuning {
    /// Where they were measured, and so where they apply.
    pub fabric: FabricKind,
    /// For a message to cross, beyond the work at its ends.
    pub latency_us: f64,
    /// The work of sending one message and receiving one.
    pub message_us: f64,
    /// How fast a rank sends while it receives as much.
    pub gbytes_s: f64,
    /// The most that one step of a schedule should move.
    pub step_bytes: u64,
    /// As `HALAY_FUSION_BYTES`.
    pub fusion_bytes: u64,
}

/// The slowest kind of link among some ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FabricKind {
    /// Shared memory.
    SharedMemory,
    /// TCP within one host.
    Loopback,
    /// Links between hosts.
    Network,
}

impl Tuning {
    /// The times that a file may give.
    pub const MICROSECONDS: RangeInclusive<f64> = 0.001..=1e6;
    /// The bandwidths that a file may give.
    pub const GBYTES_S: RangeInclusive<f64> = 1e-5..=1e4;
    const STEP_BYTES: RangeInclusive<u64> = 4 << 10..=16 << 20;
    const FUSION_BYTES: RangeInclusive<u64> = 0..=16 << 30;

    pub(super) fn read(path: &Path) -> Result<Self, String> {
        text::read(path, MAX_FILE_KIB)
            .map_err(|cause| format!("cannot read it: {cause}; every host needs the tuning file"))?
            .parse()
    }

    /// What all ranks must share, on one line. Of the fusion size, only rank 0's counts.
    pub(super) fn agreed(&self) -> String {
        let Tuning { fabric, latency_us, message_us, gbytes_s, step_bytes, .. } = self;
        format!(
            "({fabric}, latency_us {latency_us}, message_us {message_us}, gbytes_s {gbytes_s}, \
             step_bytes {step_bytes})"
        )
    }
}

impl FromStr for Tuning {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let entries = Entries::of(text)?;
        let microseconds = |text: &str| number(text, Tuning::MICROSECONDS);
        Ok(Tuning {
            fabric: entries.get("fabric", str::parse)?,
            latency_us: entries.get("latency_us", microseconds)?,
            message_us: entries.get("message_us", microseconds)?,
            gbytes_s: entries.get("gbytes_s", |text| number(text, Tuning::GBYTES_S))?,
            step_bytes: entries.get("step_bytes", |text| size(text, Tuning::STEP_BYTES))?,
            fusion_bytes: entries.get("fusion_bytes", |text| size(text, Tuning::FUSION_BYTES))?,
        })
    }
}

/// Each key's line number and value.
struct Entries(BTreeMap<&'static str, (usize, String)>);

impl Entries {
    /// The version is judged first, since another one may differ in everything else.
    fn of(text: &str) -> Result<Self, String> {
        let (mut entries, mut first_fault) = (Entries(BTreeMap::new()), None);
        for (line, number) in text.lines().zip(1..) {
            if let Err(why) = entries.add(line, number) {
                first_fault.get_or_insert(format!("line {number}: {why}"));
            }
        }
        if !entries.0.contains_key("version") {
            return Err(format!("it has no `version = 1` line, so it is no tuning file; {REMAKE}"));
        }
        entries.get("version", |text| match text.parse::<u64>() {
            Ok(VERSION) => Ok(()),
            Ok(VERSION..) => {
                Err(format!("this Halay reads only version {VERSION}; upgrade it, or {REMAKE}"))
            }
            _ => Err(format!("expected {VERSION}")),
        })?;
        first_fault.map_or(Ok(entries), Err)
    }

    fn add(&mut self, line: &str, number: usize) -> Result<(), String> {
        let line = line.split(['#', ';']).next().unwrap_or_default().trim().to_lowercase();
        if line.is_empty() {
            return Ok(());
        }
        let is_separator = |c: char| c == '=' || c == ':' || c.is_whitespace();
        let (key, value) = line.split_once(is_separator).unwrap_or((&line, ""));
        let Some(key) = KEYS.into_iter().find(|known| *known == key.replace('-', "_")) else {
            let (key, keys) = (excerpt(key), KEYS.join(", "));
            return Err(format!("{key:?} is not one of {keys}; a comment needs a # before it"));
        };
        let value = value.trim_start_matches(is_separator).trim_matches(['"', '\'']);
        match self.0.insert(key, (number, value.to_owned())) {
            Some((first, _)) => Err(format!("{key} is also on line {first}; remove one")),
            None => Ok(()),
        }
    }

    fn get<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, String> {
        let (line, value) = self.0.get(key).ok_or_else(|| format!("{key} is missing; {REMAKE}"))?;
        parse(value).map_err(|why| format!("line {line}: {key} is {:?}: {why}", excerpt(value)))
    }
}

fn excerpt(text: &str) -> String {
    text.chars().take(40).collect()
}

fn number(text: &str, range: RangeInclusive<f64>) -> Result<f64, String> {
    let (least, most) = (range.start(), range.end());
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("expected a number from {least} to {most}, such as 2.5"))
}

fn size(text: &str, range: RangeInclusive<u64>) -> Result<u64, String> {
    let (least, most) = (with_suffix(*range.start()), with_suffix(*range.end()));
    let bytes = Some(parse_bytes(text)?).filter(|bytes| range.contains(bytes));
    bytes.ok_or_else(|| format!("expected a size from {least} to {most}"))
}

fn with_suffix(bytes: u64) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(3) };
    format!("{}{}", bytes >> (10 * power), ["", "K", "M", "G"][power as usize])
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "version = {VERSION}")?;
        writeln!(f, "fabric = {}", self.fabric)?;
        writeln!(f, "latency_us = {}", self.latency_us)?;
        writeln!(f, "message_us = {}", self.message_us)?;
        writeln!(f, "gbytes_s = {}", self.gbytes_s)?;
        writeln!(f, "step_bytes = {}", with_suffix(self.step_bytes))?;
        writeln!(f, "fusion_bytes = {}", with_suffix(self.fusion_bytes))
    }
}

impl FromStr for FabricKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let kinds = [FabricKind::SharedMemory, FabricKind::Loopback, FabricKind::Network];
        let kind = kinds.into_iter().find(|kind| kind.to_string() == text);
        kind.ok_or_else(|| "expected shm, loopback or network".into())
    }
}

impl fmt::Display for FabricKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            FabricKind::SharedMemory => "shm",
            FabricKind::Loopback => "loopback",
            FabricKind::Network => "network",
        })
    }
}
