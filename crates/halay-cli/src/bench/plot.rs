//! Draws a sweep as SVG: two quantities side by side, such as bandwidth and time against size.

use std::fs::{self, File};
use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::row::{Row, Speed};
use super::sizes::readable;
use crate::failure::Failure;

pub const MAX_CURVES: usize = 7;
/// Okabe and Ito's palette, which colour-blind readers can tell apart, less its pale yellow.
const COLOURS: [RGBColor; MAX_CURVES] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
const FONT: &str = "sans-serif";

type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

/// What runs from left to right, on a logarithmic axis.
#[derive(Clone, Copy)]
pub enum Across {
    Bytes,
    Ranks,
}

pub struct Panel {
    quantity: &'static str,
    curves: Vec<Curve>,
    is_linear: bool,
}

pub struct Curve {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

/// Refuses, before the sweep, a plot that could not be made after it. Leaves the path as it was.
pub fn check(path: &Path, curves: usize) -> Result<(), Failure> {
    let refuse = |why| Failure::usage(format!("--plot {}: {why}", path.display()));
    if path.extension().is_some_and(|extension| !extension.eq_ignore_ascii_case("svg")) {
        return Err(refuse("the plot is SVG, so end the name with .svg".to_owned()));
    }
    if curves > MAX_CURVES {
        return Err(refuse(format!(
            "-d, -o and -r give {curves} curves, and a plot holds {MAX_CURVES}"
        )));
    }
    let writable = match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(_) => File::options().append(true).create(true).open(path).map(drop),
    };
    writable.map_err(|cause| refuse(format!("cannot write the file: {cause}")))
}

/// Draws a benchmark's rows.
pub fn write(path: &Path, collective: &str, rows: &[Row]) -> Result<(), Failure> {
    let ranks = rows.first().map_or(1, |row| row.ranks);
    let title = format!("Halay {collective}, {ranks} rank{}", if ranks == 1 { "" } else { "s" });
    let bandwidth = match ranks {
        // Bus bandwidth is zero, which has no logarithm.
        1 => Panel::new("algorithm bandwidth (GB/s)", curves(rows, |speed| speed.algbw_gbytes_s)),
        _ => Panel::new("bus bandwidth (GB/s)", curves(rows, |speed| speed.busbw_gbytes_s)),
    };
    let time = Panel::new("time (µs)", curves(rows, |speed| speed.time_us));
    write_panels(path, &title, Across::Bytes, [bandwidth, time])
}

pub fn write_panels(
    path: &Path,
    title: &str,
    across: Across,
    panels: [Panel; 2],
) -> Result<(), Failure> {
    let fail = |why: String| Failure::failed(format!("--plot {}: {why}", path.display()));
    let mut svg = String::new();
    draw(&mut svg, title, across, panels).map_err(|cause| fail(cause.to_string()))?;
    fs::write(path, svg).map_err(|cause| fail(format!("cannot write the file: {cause}")))
}

impl Panel {
    pub fn new(quantity: &'static str, mut curves: Vec<Curve>) -> Self {
        curves.iter_mut().for_each(|curve| curve.points.sort_by(|a, b| a.0.total_cmp(&b.0)));
        Panel { quantity, curves, is_linear: false }
    }

    /// One whose upright axis is linear, and starts at zero.
    pub fn linear(quantity: &'static str, curves: Vec<Curve>) -> Self {
        Panel { is_linear: true, ..Panel::new(quantity, curves) }
    }
}

fn draw(svg: &mut String, title: &str, across: Across, panels: [Panel; 2]) -> Drawn {
    let page = SVGBackend::with_string(svg, (1200, 520)).into_drawing_area();
    page.fill(&WHITE)?;
    let (left, right) = page.margin(12, 0, 0, 0).titled(title, (FONT, 26))?.split_horizontally(600);
    draw_panel(&left, across, &panels[0])?;
    draw_panel(&right, across, &panels[1])?;
    page.present()
}

/// One curve for each type, operation and root. A lone one gets its second pass as well.
fn curves(rows: &[Row], value: fn(&Speed) -> f64) -> Vec<Curve> {
    let series = rows.chunk_by(|a, b| a.series == b.series);
    let mut curves: Vec<_> = series
        .map(|rows| Curve {
            name: format!("{}, {}", rows[0].series, rows[0].placement.replace('-', " ")),
            points: rows.iter().map(|row| (row.bytes as f64, value(&row.speed))).collect(),
        })
        .collect();
    let points: Vec<_> = rows
        .iter()
        .filter_map(|row| Some((row.bytes as f64, value(&row.out_of_place.as_ref()?.speed))))
        .collect();
    if curves.len() == 1 && !points.is_empty() {
        curves.push(Curve { name: format!("{}, out of place", rows[0].series), points });
    }
    curves
}

fn draw_panel(area: &DrawingArea<SVGBackend, Shift>, across: Across, panel: &Panel) -> Drawn {
    let Panel { quantity, ref curves, is_linear } = *panel;
    // The axes are linear in the logarithms, so that ticks fall on powers of 2 and of 10.
    let place = |&(x, y): &(f64, f64)| (x.log2(), if is_linear { y } else { y.log10() });
    let (xs, mut ys): (Vec<_>, Vec<_>) = curves.iter().flat_map(|c| &c.points).map(place).unzip();
    ys.extend(is_linear.then_some(0.0));
    let (x_axis, y_axis) = (Axis::around(&xs), Axis::around(&ys));
    let (x_name, x_label): (_, fn(&f64) -> String) = match across {
        Across::Bytes => ("size", |power| readable(power.exp2())),
        Across::Ranks => ("ranks", |power| format!("{:.0}", power.exp2())),
    };
    let y_label = |&y: &f64| match is_linear {
        true => format!("{y:.0}"),
        false => format!("{:.*}", -y as usize, 10_f64.powf(y)),
    };
    let mut chart = ChartBuilder::on(area)
        .margin(16)
        .margin_right(36)
        .x_label_area_size(50)
        .y_label_area_size(80)
        .build_cartesian_2d(x_axis.range(), y_axis.range())?;
    chart
        .configure_mesh()
        .x_labels(x_axis.labels(7))
        .y_labels(y_axis.labels(10))
        .x_label_formatter(&x_label)
        .y_label_formatter(&y_label)
        .x_desc(x_name)
        .y_desc(quantity)
        .label_style((FONT, 16))
        .axis_desc_style((FONT, 18))
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.12))
        .draw()?;
    for (curve, colour) in curves.iter().zip(COLOURS) {
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(curve.points.iter().map(place), style).point_size(3))?
            .label(&curve.name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    let corner =
        if is_linear { SeriesLabelPosition::LowerRight } else { SeriesLabelPosition::UpperLeft };
    legend.position(corner).label_font((FONT, 16));
    legend.background_style(WHITE.mix(0.8)).draw()
}

/// The whole powers between which some values lie.
struct Axis {
    low: f64,
    high: f64,
}

impl Axis {
    fn around(powers: &[f64]) -> Self {
        let low = powers.iter().copied().fold(f64::INFINITY, f64::min).floor();
        Axis { low, high: powers.iter().copied().fold(low + 1.0, f64::max).ceil() }
    }

    fn range(&self) -> std::ops::Range<f64> {
        self.low..self.high
    }

    /// Few enough ticks that each is a whole power.
    fn labels(&self, most: usize) -> usize {
        most.min((self.high - self.low) as usize + 1)
    }
}
