//! The results of `--against` as Markdown: this build beside another.

use std::fmt;

use super::contender::System;
use super::figures::{Figures, Measure};
use crate::report::rounded;

/// A median that is worse by more than this is marked.
const TOLERANCE: f64 = 0.05;

pub(super) fn write(figures: &Figures, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    writeln!(f, "| | this build | its rounds | the other | its rounds | ratio |\n|---|--:|--:|--:|--:|--:|")?;
    for measure in Measure::ALL {
        let (name, unit) = measure.name_and_unit();
        write!(f, "| {name}, {unit} |")?;
        let mut medians = Vec::new();
        for system in System::BUILDS {
            let rounds = figures.rounds(system, measure).unwrap_or_default().iter().map(|value| rounded(*value));
            let median = figures.of(system, measure).unwrap_or(f64::NAN);
            write!(f, " {} | {} |", rounded(median), rounds.collect::<Vec<_>>().join("; "))?;
            medians.push(median);
        }
        let ratio = medians[0] / medians[1];
        writeln!(f, " {ratio:.2}{} |", if is_worse(measure, ratio) { " **worse**" } else { "" })?;
    }
    Ok(())
}

fn is_worse(measure: Measure, ratio: f64) -> bool {
    if measure.is_more_better() { ratio < 1.0 - TOLERANCE } else { ratio > 1.0 + TOLERANCE }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rate_is_worse_when_lower_and_time_when_higher() {
        let verdicts = |measure| [0.94, 0.96, 1.04, 1.06].map(|ratio| is_worse(measure, ratio));
        assert_eq!(verdicts(Measure::Publish), [true, false, false, false]);
        assert_eq!(verdicts(Measure::Pause), [false, false, false, true]);
    }
}
