//! Transactions of Kafka's Java client on Tidelog and on Kafka, as Markdown.

use std::fmt;

use super::contender::System;
use super::figures::{Figures, Measure};
use super::table::ratio_cells;
use crate::report::rounded;

pub(super) const SYSTEMS: [System; 2] = [System::Java, System::Kafka];

/// How many times Kafka's rate Tidelog should reach.
const TARGETS: [(Measure, f64); 2] = [(Measure::CommitEach, 3.0), (Measure::PublishCommitting, 1.5)];

pub(super) fn write(figures: &Figures, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    writeln!(f, "| | Tidelog | Kafka | ratio | target | |\n|---|--:|--:|--:|--:|---|")?;
    for (measure, target) in TARGETS {
        let [Some(own), Some(kafkas)] = SYSTEMS.map(|system| figures.of(system, measure)) else { continue };
        let ((name, unit), ratio) = (measure.name_and_unit(), ratio_cells(own / kafkas, target));
        writeln!(f, "| {name}, {unit} | {} | {} | {ratio} |", rounded(own), rounded(kafkas))?;
    }
    writeln!(f)
}
