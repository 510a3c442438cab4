//! The pauses that were measured, as a table.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::report::{Report, milliseconds};

#[derive(Serialize)]
pub(crate) struct Results {
    /// What the times are.
    pub(super) measure: String,
    pub(super) faults: Vec<Times>,
    pub(super) confirmed: u64,
}

/// The trials of one fault.
#[derive(Serialize)]
pub(super) struct Times {
    fault: &'static str,
    median_ms: f64,
    max_ms: f64,
    /// What the median should stay under.
    target_ms: Option<u32>,
    trials_ms: Vec<f64>,
}

impl Times {
    pub(super) fn new(fault: &'static str, target_ms: Option<u32>, mut trials: Vec<Duration>) -> Self {
        let trials_ms = trials.iter().copied().map(milliseconds).collect();
        trials.sort_unstable();
        let last = trials.len() - 1;
        let median = (trials[last / 2] + trials[last.div_ceil(2)]) / 2;
        Self { fault, median_ms: milliseconds(median), max_ms: milliseconds(trials[last]), target_ms, trials_ms }
    }
}

// A time depends on the machine, so a missed target is shown and is no failure.
impl Report for Results {}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<24}{:>7}{:>12}{:>12}  TARGET", "FAULT", "TRIALS", "MEDIAN", "MAX")?;
        for Times { fault, median_ms, max_ms, target_ms, trials_ms } in &self.faults {
            let target = match *target_ms {
                Some(target) if *median_ms < f64::from(target) => format!("under {target} ms"),
                Some(target) => format!("under {target} ms: MISSED"),
                None => "-".to_owned(),
            };
            writeln!(f, "{fault:<24}{:>7}{median_ms:>9.1} ms{max_ms:>9.1} ms  {target}", trials_ms.len())?;
        }
        write!(f, "\nTimes are {}.\n{} messages confirmed; none lost or repeated.", self.measure, self.confirmed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        let times = |trials: &[u64]| Times::new("", None, trials.iter().copied().map(Duration::from_millis).collect());
        let (odd, even) = (times(&[9, 1, 4]), times(&[9, 1, 4, 5]));
        assert_eq!([odd.median_ms, even.median_ms, even.max_ms], [4.0, 4.5, 9.0]);
    }
}
