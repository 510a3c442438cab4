//! The results as Markdown, for the performance page.

use std::fmt;

use super::contender::System;
use super::figures::{Figures, MachineMeasure, Measure};
use super::targets::target;
use super::{Results, against, queues, transactions};
use crate::report::rounded;

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let figures = &self.figures;
        match figures.of(System::OtherBuild, Measure::Publish) {
            Some(_) => against::write(figures, f).and_then(|()| writeln!(f))?,
            None if figures.of(System::Kafka, Measure::CommitEach).is_some() => transactions::write(figures, f)?,
            None if queues::are_in(figures) => queues::write(figures, f)?,
            None => beside_peers(figures, f)?,
        }
        let [write, read] = [MachineMeasure::WriteBytesPerSecond, MachineMeasure::ReadBytesPerSecond]
            .map(|measure| rounded(figures.of_machine(measure) / 1e6));
        let [p50, p99] =
            [MachineMeasure::FlushP50Ms, MachineMeasure::FlushP99Ms].map(|it| rounded(figures.of_machine(it)));
        let hop = rounded(figures.of_machine(MachineMeasure::HopMicros));
        writeln!(f, "- One hop over loopback: {hop} µs of processor time for 1 KiB.")?;
        write!(f, "- The disk: writes {write} MB/s, reads {read} MB/s, and flushes 4 KiB in {p50} ms (p99 {p99} ms).")?;
        self.setting.iter().try_for_each(|(what, text)| write!(f, "\n- {what}: {text}."))
    }
}

/// The last three cells of a row whose target is a ratio.
pub(super) fn ratio_cells(ratio: f64, target: f64) -> String {
    format!("{ratio:.2} | {target} | {}", verdict(ratio >= target))
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}

fn beside_peers(figures: &Figures, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let shown = |system, measure| figures.of(system, measure).map(rounded).unwrap_or_default();
    writeln!(f, "| | {} | target | |", System::COMPARED.map(|system| system.to_string()).join(" | "))?;
    writeln!(f, "|---|{}---|---|", "--:|".repeat(System::COMPARED.len()))?;
    for measure in Measure::ALL {
        let ((name, unit), cells) = (measure.name_and_unit(), System::COMPARED.map(|system| shown(system, measure)));
        write!(f, "| {name}, {unit} | {} |", cells.join(" | "))?;
        match target(figures, measure).zip(figures.of(System::Tidelog, measure)) {
            Some((target, value)) => {
                let verdict = verdict(target.is_met_by(measure, value));
                writeln!(f, " {}: {} | {verdict} |", rounded(target.bound), target.rule)?;
            }
            None => writeln!(f, " | |")?,
        }
    }

    writeln!(f)?;
    for (system, name) in [(System::Tiering, "tiering to MinIO"), (System::Tls, "TLS")] {
        let beside_plain = |measure| {
            let (rate, plain) = (figures.of(system, measure)?, figures.of(System::Tidelog, measure)?);
            Some(format!("{} msg/s ({:.0}%)", rounded(rate), 100.0 * rate / plain))
        };
        if let Some((publish, read)) = beside_plain(Measure::Publish).zip(beside_plain(Measure::Read)) {
            writeln!(f, "- With {name}, Tidelog publishes {publish} and reads {read}.")?;
        }
    }
    Ok(())
}
