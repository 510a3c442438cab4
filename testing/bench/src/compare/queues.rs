//! Share groups beside Kafka's, and the SQS API beside ElasticMQ's: who takes part, and the results as Markdown.

use std::fmt;

use clap::ValueEnum;

use super::contender::System;
use super::figures::{Figures, Measure};
use super::table::ratio_cells;
use crate::report::rounded;

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Protocols {
    Both,
    ShareGroups,
    Sqs,
}

impl Protocols {
    pub(super) fn systems(self) -> Vec<System> {
        match self {
            Self::Both => [Self::ShareGroups, Self::Sqs].map(Self::systems).concat(),
            Self::ShareGroups => vec![System::Kafka, System::Java],
            Self::Sqs => vec![System::ElasticMq, System::Dev, System::Tidelog],
        }
    }
}

/// What is measured on which Tidelog, and how many times the rate of which peer it should reach.
const TARGETS: [(Measure, &str, [System; 2], f64); 3] = [
    (Measure::DrainShared, "three copies", [System::Java, System::Kafka], 2.0),
    (Measure::SqsBatches, "`tidelog dev`", [System::Dev, System::ElasticMq], 3.0),
    (Measure::SqsBatches, "three copies", [System::Tidelog, System::ElasticMq], 3.0),
];

pub(super) fn are_in(figures: &Figures) -> bool {
    TARGETS.iter().any(|&(measure, _, [own, _], _)| figures.of(own, measure).is_some())
}

pub(super) fn write(figures: &Figures, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    writeln!(f, "| | Tidelog | peer | ratio | target | |\n|---|--:|--:|--:|--:|---|")?;
    for (measure, form, systems @ [_, peer], target) in TARGETS {
        let [Some(own), Some(peers)] = systems.map(|system| figures.of(system, measure)) else { continue };
        let ((name, unit), ratio) = (measure.name_and_unit(), ratio_cells(own / peers, target));
        writeln!(f, "| {name}: {form} beside {peer}, {unit} | {} | {} | {ratio} |", rounded(own), rounded(peers))?;
    }
    writeln!(f)
}
