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
