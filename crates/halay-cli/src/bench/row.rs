//! One result, as JSON and as columns.

use halay::{DType, Op, Route};
use serde::Serialize;

use super::timing::Measurement;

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
    algo: String,
    transport: String,
    #[serde(flatten)]
    pub in_place: Speed,
    /// In both passes.
    pub wrong: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub out_of_place: Option<Pass>,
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

/// What was measured.
pub struct Subject {
    pub collective: &'static str,
    pub dtype: DType,
    pub op: Op,
    pub ranks: usize,
    /// Bus bandwidth over algorithm bandwidth.
    pub bus_factor: f64,
}

impl Row {
    pub fn new(
        subject: &Subject,
        count: usize,
        route: &Route,
        in_place: &Measurement,
        out_of_place: Option<&Measurement>,
    ) -> Self {
        let bytes = count * subject.dtype.size();
        let speed = |measured: &Measurement| {
            let gbytes_s = bytes as f64 / measured.median_seconds / 1e9;
            Speed {
                time_us: rounded(measured.median_seconds * 1e6),
                worst_us: rounded(measured.worst_seconds * 1e6),
                algbw_gbytes_s: rounded(gbytes_s),
                busbw_gbytes_s: rounded(gbytes_s * subject.bus_factor),
            }
        };
        Row {
            collective: subject.collective,
            ranks: subject.ranks,
            bytes,
            count,
            dtype: subject.dtype.name(),
            redop: subject.op.name(),
            algo: route.algorithm().to_owned(),
            transport: route.transport().to_owned(),
            in_place: speed(in_place),
            wrong: in_place.wrong + out_of_place.map_or(0, |pass| pass.wrong),
            out_of_place: out_of_place.map(|pass| Pass { speed: speed(pass), wrong: pass.wrong }),
        }
    }

    /// The type and operation, which tell a sweep's curves apart.
    pub fn series(&self) -> String {
        format!("{} {}", self.dtype, self.redop)
    }

    pub fn line(&self) -> String {
        let (bytes, count) = (self.bytes.to_string(), self.count.to_string());
        let subject = [&bytes, &count, self.dtype, self.redop, &self.algo, &self.transport];
        let mut line = format!(" {}", subject_columns(subject));
        let mut wrong = self.wrong;
        if let Some(pass) = &self.out_of_place {
            line += &pass.speed.columns(pass.wrong);
            wrong -= pass.wrong;
        }
        format!("{line}{} {:>10.2}", self.in_place.columns(wrong), self.in_place.worst_us)
    }

    /// The three lines above the rows.
    pub fn header(out_of_place: bool) -> [String; 3] {
        let passes = &["out-of-place", "in-place"][usize::from(!out_of_place)..];
        let titles: String = passes.iter().map(|title| format!("{title:^36}")).collect();
        let names = pass_columns(["time", "algbw", "busbw", "#wrong"]).repeat(passes.len());
        let units = pass_columns(["(us)", "(GB/s)", "(GB/s)", ""]).repeat(passes.len());
        [
            (["", "", "", "", "", ""], titles, ""),
            (["size", "count", "type", "redop", "algo", "transport"], names, "worst"),
            (["(B)", "(elements)", "", "", "", ""], units, "(us)"),
        ]
        .map(|(subject, passes, worst)| {
            format!("#{}{passes} {worst:>10}", subject_columns(subject)).trim_end().to_owned()
        })
    }
}

impl Speed {
    fn columns(&self, wrong: u64) -> String {
        // One rank moves nothing in place, at rates too wide for the column.
        let rate = |x: f64| if x < 1e4 { format!("{x:.2}") } else { format!("{x:.1e}") };
        let [algbw, busbw] = [self.algbw_gbytes_s, self.busbw_gbytes_s].map(rate);
        let time = format!("{:.2}", self.time_us);
        pass_columns([&time, &algbw, &busbw, &wrong.to_string()])
    }
}

fn subject_columns([size, count, dtype, op, algo, transport]: [&str; 6]) -> String {
    format!("{size:>11} {count:>11} {dtype:>5} {op:>7} {algo:>9} {transport:>9}")
}

fn pass_columns([time, algbw, busbw, wrong]: [&str; 4]) -> String {
    format!("  {time:>10} {algbw:>7} {busbw:>7} {wrong:>7}")
}

/// Keeps six significant digits, so that the JSON can be read by eye.
pub fn rounded(number: f64) -> f64 {
    format!("{number:.5e}").parse().unwrap_or(number)
}
