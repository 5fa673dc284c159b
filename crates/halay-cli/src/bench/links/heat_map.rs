//! Draws the matrix as SVG: a square for each direction, darker for more bandwidth.

use std::fs;
use std::path::Path;

use halay_bootstrap::checkup::cards::readable_rate;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::matrix::Matrix;
use crate::failure::Failure;

pub const MAX_HOSTS: usize = 256;
/// With more, the squares are too small for their figures.
const HOSTS_WITH_FIGURES: usize = 24;
const FONT: &str = "sans-serif";
const PALEST: [f64; 3] = [247.0, 251.0, 255.0];
const DARKEST: [f64; 3] = [8.0, 69.0, 148.0];
const SLOW: RGBColor = RGBColor(213, 94, 0);
/// In pixels, as are the lengths below.
const MARGIN: i32 = 24;
const TITLE_HEIGHT: i32 = 70;
const LEGEND_HEIGHT: i32 = 90;
const LEGEND_WIDTH: i32 = 200;
const LEAST_WIDTH: i32 = 560;
/// Enough for most letters.
const LETTER_WIDTH: i32 = 9;

type Page<'a> = DrawingArea<SVGBackend<'a>, plotters::coord::Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

pub fn write(path: &Path, matrix: &Matrix, floor: Option<f64>) -> Result<(), Failure> {
    let fail = |why: String| Failure::failed(format!("--plot {}: {why}", path.display()));
    let mut svg = String::new();
    draw(&mut svg, matrix, floor).map_err(|cause| fail(cause.to_string()))?;
    fs::write(path, svg).map_err(|cause| fail(format!("cannot write the file: {cause}")))
}

fn draw(svg: &mut String, matrix: &Matrix, floor: Option<f64>) -> Drawn {
    let (count, has_figures) =
        (matrix.hosts.len() as i32, matrix.hosts.len() <= HOSTS_WITH_FIGURES);
    let side = if has_figures { 64 } else { 18 };
    let longest = matrix.hosts.iter().map(|host| host.name.chars().count()).max().unwrap_or(0);
    let names = LETTER_WIDTH * longest as i32 + 12;
    let (left, top) = (MARGIN + names, TITLE_HEIGHT + names);
    let size =
        ((left + count * side + MARGIN).max(LEAST_WIDTH), top + count * side + LEGEND_HEIGHT);
    let page = SVGBackend::with_string(svg, (size.0 as u32, size.1 as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    let title = format!("Bandwidth between hosts ({})", matrix.unit.0);
    page.draw_text(&title, &text(22, HPos::Left), (MARGIN, 26))?;
    page.draw_text(
        "from the host of a row to that of a column",
        &text(14, HPos::Left),
        (MARGIN, 52),
    )?;

    for (place, host) in (0..).zip(&matrix.hosts) {
        let middle = place * side + side / 2;
        page.draw_text(&host.name, &text(14, HPos::Right), (left - 8, top + middle))?;
        let upright = text(14, HPos::Left).transform(FontTransform::Rotate270);
        page.draw_text(&host.name, &upright, (left + middle, top - 8))?;
    }
    let most = matrix.directions().map(|(.., cell)| cell.gbits_s).fold(f64::MIN_POSITIVE, f64::max);
    for (from, to, cell) in matrix.directions() {
        let (x, y, share) =
            (left + to as i32 * side, top + from as i32 * side, cell.gbits_s / most);
        page.draw(&Rectangle::new(
            [(x + 1, y + 1), (x + side - 1, y + side - 1)],
            shade(share).filled(),
        ))?;
        if matrix.is_slow(cell, floor) {
            page.draw(&Rectangle::new(
                [(x + 2, y + 2), (x + side - 2, y + side - 2)],
                SLOW.stroke_width(3),
            ))?;
        }
        if has_figures {
            let style = text(15, HPos::Center).color(if share > 0.55 { &WHITE } else { &BLACK });
            page.draw_text(&matrix.figure(cell.gbits_s), &style, (x + side / 2, y + side / 2))?;
        }
    }
    legend(&page, size.1 - LEGEND_HEIGHT + MARGIN, most)?;
    page.present()
}

fn legend(page: &Page, top: i32, most: f64) -> Drawn {
    for x in (0..LEGEND_WIDTH).step_by(5) {
        let colour = shade(f64::from(x) / f64::from(LEGEND_WIDTH)).filled();
        page.draw(&Rectangle::new([(MARGIN + x, top), (MARGIN + x + 5, top + 18)], colour))?;
    }
    let (end, below) = (MARGIN + LEGEND_WIDTH, top + 32);
    page.draw_text("0", &text(14, HPos::Left), (MARGIN, below))?;
    page.draw_text(&readable_rate(most), &text(14, HPos::Right), (end, below))?;
    page.draw(&Rectangle::new([(end + 40, top), (end + 58, top + 18)], SLOW.stroke_width(3)))?;
    page.draw_text("slow", &text(14, HPos::Left), (end + 68, top + 9))
}

fn text(size: i32, side: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, size + 3)).pos(Pos::new(side, VPos::Center))
}

fn shade(share: f64) -> RGBColor {
    let part = |at: usize| (PALEST[at] + share * (DARKEST[at] - PALEST[at])) as u8;
    RGBColor(part(0), part(1), part(2))
}

#[cfg(test)]
mod tests {
    use super::super::matrix::tests::matrix;
    use super::*;

    #[test]
    fn a_host_name_stays_text() {
        let mut svg = String::new();
        draw(&mut svg, &matrix(&["<script>&\u{1}", "b"], |_, _| 1.0), None).unwrap();
        assert!(svg.contains("&lt;script&gt;&amp;\u{fffd}") && !svg.contains("<script>"));
    }
}
