//! Draws a sweep as SVG: bandwidth and time against size, on logarithmic axes.

use std::fs::{self, File};
use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::row::{Row, Speed};
use super::sizes::readable;
use crate::failure::Failure;

/// Okabe and Ito's palette, which colour-blind readers can tell apart, less its pale yellow.
const COLOURS: [RGBColor; 7] = [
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

/// Refuses, before the sweep, a plot that could not be made after it. Leaves the path as it was.
pub fn check(path: &Path, curves: usize) -> Result<(), Failure> {
    let refuse = |why| Failure::usage(format!("--plot {}: {why}", path.display()));
    if path.extension().is_some_and(|extension| !extension.eq_ignore_ascii_case("svg")) {
        return Err(refuse("the plot is SVG, so end the name with .svg".to_owned()));
    }
    if curves > COLOURS.len() {
        let most = COLOURS.len();
        return Err(refuse(format!("-d, -o and -r give {curves} curves, and a plot holds {most}")));
    }
    let writable = match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(_) => File::options().append(true).create(true).open(path).map(drop),
    };
    writable.map_err(|cause| refuse(format!("cannot write the file: {cause}")))
}

pub fn write(path: &Path, collective: &str, rows: &[Row]) -> Result<(), Failure> {
    let fail = |why: String| Failure::failed(format!("--plot {}: {why}", path.display()));
    let mut svg = String::new();
    draw(&mut svg, collective, rows).map_err(|cause| fail(cause.to_string()))?;
    fs::write(path, svg).map_err(|cause| fail(format!("cannot write the file: {cause}")))
}

struct Curve<'a> {
    name: String,
    points: Vec<(usize, &'a Speed)>,
}

fn draw(svg: &mut String, collective: &str, rows: &[Row]) -> Drawn {
    let ranks = rows.first().map_or(1, |row| row.ranks);
    let title = format!("Halay {collective}, {ranks} rank{}", if ranks == 1 { "" } else { "s" });
    let page = SVGBackend::with_string(svg, (1200, 520)).into_drawing_area();
    page.fill(&WHITE)?;
    let (left, right) =
        page.margin(12, 0, 0, 0).titled(&title, (FONT, 26))?.split_horizontally(600);

    let curves = curves(rows);
    if ranks == 1 {
        // Bus bandwidth is zero, which has no logarithm.
        panel(&left, "algorithm bandwidth (GB/s)", &curves, |speed| speed.algbw_gbytes_s)?;
    } else {
        panel(&left, "bus bandwidth (GB/s)", &curves, |speed| speed.busbw_gbytes_s)?;
    }
    panel(&right, "time (µs)", &curves, |speed| speed.time_us)?;
    page.present()
}

/// One curve for each type, operation and root. A lone one gets its second pass as well.
fn curves(rows: &[Row]) -> Vec<Curve<'_>> {
    let series = rows.chunk_by(|a, b| a.series == b.series);
    let mut curves: Vec<_> = series
        .map(|rows| Curve {
            name: format!("{}, {}", rows[0].series, rows[0].placement.replace('-', " ")),
            points: rows.iter().map(|row| (row.bytes, &row.speed)).collect(),
        })
        .collect();
    let points: Vec<_> = rows
        .iter()
        .filter_map(|row| Some((row.bytes, &row.out_of_place.as_ref()?.speed)))
        .collect();
    if curves.len() == 1 && !points.is_empty() {
        curves.push(Curve { name: format!("{}, out of place", rows[0].series), points });
    }
    curves.iter_mut().for_each(|curve| curve.points.sort_by_key(|&(bytes, _)| bytes));
    curves
}

fn panel(
    area: &DrawingArea<SVGBackend, Shift>,
    quantity: &str,
    curves: &[Curve],
    value: fn(&Speed) -> f64,
) -> Drawn {
    // The axes are linear in the logarithms, so that ticks fall on powers of 2 and of 10.
    let place = |&(bytes, speed): &(usize, &Speed)| ((bytes as f64).log2(), value(speed).log10());
    let (xs, ys): (Vec<_>, Vec<_>) = curves.iter().flat_map(|c| &c.points).map(place).unzip();
    let (x_axis, y_axis) = (Axis::around(&xs), Axis::around(&ys));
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
        .x_label_formatter(&|power| readable(power.exp2()))
        .y_label_formatter(&|power| format!("{:.*}", -power as usize, 10_f64.powf(*power)))
        .x_desc("size")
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
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 16));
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
