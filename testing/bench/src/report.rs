//! How a run's results are printed.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::bail;
use serde::Serialize;

/// The results of a run: a table for people, or JSON.
pub(crate) trait Report: Display + Serialize {
    /// The promise that the results show to be broken, if there is one.
    fn broken_promise(&self) -> Option<String> {
        None
    }
}

/// Prints the results, also when they make the run a failure.
pub(crate) fn publish(report: &impl Report, json: bool) -> anyhow::Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? } else { report.to_string() };
    writeln!(io::stdout(), "{text}")?;
    report.broken_promise().map_or(Ok(()), |promise| bail!(promise))
}

/// To a tenth.
pub(crate) fn milliseconds(time: Duration) -> f64 {
    (time.as_secs_f64() * 1e4).round() / 10.0
}

/// The middle one by `key`, or the higher of the two.
pub(crate) fn median<T>(mut values: Vec<T>, key: impl Fn(&T) -> f64) -> T {
    values.sort_by(|one, other| key(one).total_cmp(&key(other)));
    values.swap_remove(values.len() / 2)
}

pub(crate) fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

/// To three significant digits, with commas between thousands.
pub(crate) fn rounded(value: f64) -> String {
    let magnitude = value.max(0.1).log10().floor() as i32;
    if magnitude < 2 {
        return format!("{value:.*}", (2 - magnitude).min(2) as usize);
    }
    let step = 10f64.powi(magnitude - 2);
    let mut text = format!("{:.0}", (value / step).round() * step);
    (1..=text.len().saturating_sub(3)).rev().step_by(3).for_each(|place| text.insert(place, ','));
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_have_three_significant_digits() {
        let texts = [0.0, 0.456, 1.234, 45.67, 456.7, 7_149.0, 157_499.0, 999_999.0].map(rounded);
        assert_eq!(texts, ["0.00", "0.46", "1.23", "45.7", "457", "7,150", "157,000", "1,000,000"]);
    }
}
