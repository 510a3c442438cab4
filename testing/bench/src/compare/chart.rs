//! The results as SVG: a panel of bars for each measure, each with a line from its lowest round to its highest.

use super::contender::System;
use super::figures::{Figures, Measure};
use crate::report::rounded;

const COLUMNS: usize = 2;
const PANEL_WIDTH: usize = 440;
const PANEL_HEIGHT: usize = 42 + System::COMPARED.len() * ROW_HEIGHT;
const ROW_HEIGHT: usize = 21;
const NAMES_WIDTH: f64 = 132.0;
const BARS_WIDTH: f64 = 230.0;

pub(super) fn draw(figures: &Figures) -> String {
    let (width, height) = (COLUMNS * PANEL_WIDTH, Measure::ALL.len().div_ceil(COLUMNS) * PANEL_HEIGHT + 10);
    let mut lines = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}""#),
        r##"font-family="sans-serif" font-size="12" fill="#1f2933"><rect width="100%" height="100%" fill="#fff"/>"##
            .into(),
    ];
    for (place, measure) in Measure::ALL.into_iter().enumerate() {
        let (left, top) = (place % COLUMNS * PANEL_WIDTH, place / COLUMNS * PANEL_HEIGHT);
        lines.push(format!(r#"<g transform="translate({left} {top})">"#));
        lines.extend(panel(figures, measure));
        lines.push("</g>".into());
    }
    lines.join("\n") + "\n</svg>\n"
}

fn panel(figures: &Figures, measure: Measure) -> Vec<String> {
    let ((name, unit), better) = (measure.name_and_unit(), if measure.is_more_better() { "more" } else { "less" });
    let title = format!(r#"<tspan font-weight="bold">{name}</tspan>, {unit}; {better} is better"#);
    let mut lines = vec![format!(r#"<text x="12" y="24">{title}</text>"#)];
    let rounds = |system| figures.rounds(system, measure).unwrap_or_default().iter().copied();
    let scale = BARS_WIDTH / System::COMPARED.into_iter().flat_map(rounds).fold(f64::MIN_POSITIVE, f64::max);
    let measured = System::COMPARED.into_iter().filter_map(|system| Some((system, figures.of(system, measure)?)));
    for (row, (system, median)) in measured.enumerate() {
        let (top, colour) =
            (34 + row * ROW_HEIGHT, if !System::PEERS.contains(&system) { "#0f8b8d" } else { "#b8c2cc" });
        let [from, to] = [f64::min, f64::max].map(|pick| NAMES_WIDTH + scale * rounds(system).fold(median, pick));
        let (middle, baseline) = (top + 8, top + 12);
        lines.extend([
            format!(r#"<text x="{}" y="{baseline}" text-anchor="end">{system}</text>"#, NAMES_WIDTH - 8.0),
            format!(r#"<rect x="{NAMES_WIDTH}" y="{top}" width="{:.1}" height="16" fill="{colour}"/>"#, scale * median),
            format!(r##"<path d="M{from:.1} {middle}H{to:.1}" stroke="#1f2933"/>"##),
            format!(r#"<text x="{:.1}" y="{baseline}">{}</text>"#, to + 6.0, rounded(median)),
        ]);
    }
    lines
}
