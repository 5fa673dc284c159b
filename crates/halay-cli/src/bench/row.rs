//! One result, as JSON and as columns.

use halay::{DType, Route, World};
use halay_core::quantisation::Format;
use serde::Serialize;

use super::collective::{Collective, Kind, Placement};
use super::timing::Measurement;
use super::types::WireType;

/// The field names are the JSON keys, on which users rely.
#[derive(Serialize)]
pub struct Row {
    collective: &'static str,
    pub ranks: usize,
    pub bytes: usize,
    count: usize,
    #[serde(rename = "type")]
    dtype: &'static str,
    redop: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    root: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    compression: Option<&'static str>,
    algo: String,
    transport: String,
    pub device: &'static str,
    /// The form that `speed` was measured in.
    pub placement: &'static str,
    #[serde(flatten)]
    pub speed: Speed,
    /// In both passes.
    pub wrong: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub out_of_place: Option<Pass>,
    /// What tells a sweep's curves apart.
    #[serde(skip)]
    pub series: String,
}

#[derive(Serialize)]
pub struct Pass {
    #[serde(flatten)]
    pub speed: Speed,
    wrong: u64,
}

#[derive(Serialize)]
pub struct Speed {
    pub time_us: f64,
    worst_us: f64,
    pub algbw_gbytes_s: f64,
    pub busbw_gbytes_s: f64,
}

impl Row {
    /// A route cannot know where the buffers are, so the counter says what ran.
    pub fn note_sharing(&mut self, shared_bytes: u64) {
        if shared_bytes > 0 {
            self.algo = "shared".into();
        }
    }

    /// Nor does it know the compression. `elements` are those of the largest tensor.
    pub fn note_quantisation(&mut self, world: &World, collective: &Collective, elements: usize) {
        let format = Format::of(collective.reduction().compression, elements);
        let spans_hosts = world.local_size() < world.size();
        if format != Format::Exact && collective.dtype != DType::F64 && spans_hosts {
            self.algo = "quantised".into();
        }
    }

    pub fn new(
        collective: &Collective,
        count: usize,
        route: &Route,
        measured: &Measurement,
        out_of_place: Option<&Measurement>,
    ) -> Self {
        let bytes = collective.bytes(count);
        let kind = collective.kind;
        let speed = |measured: &Measurement| {
            let gbytes_s = bytes as f64 / measured.median_seconds / 1e9;
            Speed {
                time_us: rounded(measured.median_seconds * 1e6),
                worst_us: rounded(measured.worst_seconds * 1e6),
                algbw_gbytes_s: rounded(gbytes_s),
                busbw_gbytes_s: rounded(gbytes_s * collective.bus_factor()),
            }
        };
        Row {
            collective: kind.name(),
            ranks: collective.ranks,
            bytes,
            count,
            dtype: if kind == Kind::Barrier { "none" } else { collective.dtype.name() },
            redop: if kind.reduces() { collective.op.name() } else { "none" },
            root: kind.has_root().then_some(collective.root),
            compression: collective.compress.map(WireType::name),
            algo: if kind == Kind::Allreduce { route.algorithm() } else { "auto" }.to_owned(),
            transport: route.transport().to_owned(),
            device: "cpu",
            placement: placement(kind),
            speed: speed(measured),
            series: collective.label(),
            wrong: measured.wrong + out_of_place.map_or(0, |pass| pass.wrong),
            out_of_place: out_of_place.map(|pass| Pass { speed: speed(pass), wrong: pass.wrong }),
        }
    }

    /// The same measurement, as that of a parameter server. A worker's link carries the bytes once
    /// each way.
    pub fn pushed_and_pulled(self) -> Self {
        let busbw_gbytes_s = if self.ranks > 1 { self.speed.algbw_gbytes_s } else { 0.0 };
        let (name, speed) = ("push-pull", Speed { busbw_gbytes_s, ..self.speed });
        Row { collective: name, algo: name.into(), speed, ..self }
    }

    pub fn line(&self) -> String {
        let (bytes, count) = (self.bytes.to_string(), self.count.to_string());
        let subject = [&bytes, &count, self.dtype, self.redop, &self.algo, &self.transport];
        let root = self.root.map(|root| root.to_string());
        let mut line = format!(" {}", subject_columns(subject, root.as_deref()));
        let mut wrong = self.wrong;
        if let Some(pass) = &self.out_of_place {
            line += &pass.speed.columns(pass.wrong);
            wrong -= pass.wrong;
        }
        format!("{line}{} {:>10.2}", self.speed.columns(wrong), self.speed.worst_us)
    }

    /// The three lines above the rows.
    pub fn header(kind: Kind, two_passes: bool) -> [String; 3] {
        let passes = &["out-of-place", placement(kind)][usize::from(!two_passes)..];
        let titles: String = passes.iter().map(|title| format!("{title:^36}")).collect();
        let names = pass_columns(["time", "algbw", "busbw", "#wrong"]).repeat(passes.len());
        let units = pass_columns(["(us)", "(GB/s)", "(GB/s)", ""]).repeat(passes.len());
        [
            (["", "", "", "", "", ""], "", titles, ""),
            (["size", "count", "type", "redop", "algo", "transport"], "root", names, "worst"),
            (["(B)", "(elements)", "", "", "", ""], "", units, "(us)"),
        ]
        .map(|(subject, root, passes, worst)| {
            let subject = subject_columns(subject, kind.has_root().then_some(root));
            format!("#{subject}{passes} {worst:>10}").trim_end().to_owned()
        })
    }
}

impl Speed {
    fn columns(&self, wrong: u64) -> String {
        let [algbw, busbw] = [self.algbw_gbytes_s, self.busbw_gbytes_s].map(rate);
        let time = format!("{:.2}", self.time_us);
        pass_columns([&time, &algbw, &busbw, &wrong.to_string()])
    }
}

fn placement(kind: Kind) -> &'static str {
    match kind.placement() {
        Placement::InPlace => "in-place",
        Placement::OutOfPlace => "out-of-place",
    }
}

fn subject_columns(
    [size, count, dtype, op, algo, transport]: [&str; 6],
    root: Option<&str>,
) -> String {
    let root = root.map(|root| format!(" {root:>5}")).unwrap_or_default();
    format!("{size:>11} {count:>11} {dtype:>5} {op:>7}{root} {algo:>9} {transport:>9}")
}

fn pass_columns([time, algbw, busbw, wrong]: [&str; 4]) -> String {
    format!("  {time:>10} {algbw:>7} {busbw:>7} {wrong:>7}")
}

/// A bandwidth in at most seven characters, with two significant digits or more.
pub fn rate(gbytes_s: f64) -> String {
    match gbytes_s {
        0.0 | 1.0..1e4 => format!("{gbytes_s:.2}"),
        0.1..1.0 => format!("{gbytes_s:.3}"),
        0.01..0.1 => format!("{gbytes_s:.4}"),
        1e-4..0.01 => format!("{gbytes_s:.5}"),
        _ => format!("{gbytes_s:.1e}"),
    }
}

/// Keeps six significant digits, so that the JSON can be read by eye.
pub fn rounded(number: f64) -> f64 {
    format!("{number:.5e}").parse().unwrap_or(number)
}
