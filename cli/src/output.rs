//! What commands print with: lines, JSON and tables on standard output, and progress on a terminal.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tidelog_proto::duration_from_wire;

use crate::exit::output_error;

pub(crate) fn print(text: impl Display) -> anyhow::Result<()> {
    writeln!(io::stdout(), "{text}").map_err(output_error)
}

pub(crate) fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

/// Rows with their columns lined up.
fn table<const COLUMNS: usize>(rows: impl IntoIterator<Item = [String; COLUMNS]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [_; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let lines = rows.iter().map(|row| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// A table under a row of `titles`.
pub(crate) fn titled_table<const COLUMNS: usize>(
    titles: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> String {
    table(std::iter::once(titles.map(str::to_owned)).chain(rows))
}

/// Named values, one a line.
pub(crate) fn facts<'a>(rows: impl IntoIterator<Item = (&'a str, String)>) -> String {
    table(rows.into_iter().map(|(name, value)| [name.to_owned(), value]))
}

/// A table's cell for a value that may be absent.
pub(crate) fn cell(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// A table's cell for a text that is empty when it is absent.
pub(crate) fn text_cell(text: &str) -> String {
    cell((!text.is_empty()).then_some(text))
}

/// A table's cell for so many a second. Only a small rate shows its tenths.
pub(crate) fn rate_cell(rate: Option<f64>) -> String {
    cell(rate.map(|rate| if rate < 100.0 { rate } else { rate.round() }))
}

/// A table's cell for a time that may be absent.
pub(crate) fn duration_cell(time: Option<prost_types::Duration>) -> String {
    cell(time.and_then(|time| duration_from_wire("", time).ok()).map(rough))
}

/// A time in its largest unit, and the next if that adds much: `350ms`, `12s`, `3m 20s`, `6d 23h`.
pub(crate) fn rough(time: Duration) -> String {
    const UNITS: [(u64, &str); 4] = [(86_400, "d"), (3_600, "h"), (60, "m"), (1, "s")];
    let seconds = time.as_secs();
    let Some(largest) = UNITS.iter().position(|(length, _)| seconds >= *length) else {
        return if time.as_millis() == 0 { "0s".to_owned() } else { format!("{}ms", time.as_millis()) };
    };
    let (length, unit) = UNITS[largest];
    let rest = UNITS.get(largest + 1).map(|(next, unit)| (seconds % length / next, unit)).filter(|(rest, _)| *rest > 0);
    format!("{}{unit}{}", seconds / length, rest.map(|(rest, unit)| format!(" {rest}{unit}")).unwrap_or_default())
}

/// `1 message` or `2 messages`.
pub(crate) fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// A line of progress that shows only if standard error is a terminal, and leaves no trace. `details` is an indicatif
/// template.
pub(crate) fn progress(total: Option<u64>, details: &str) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), format!("{{bar:30}} {{percent}}%  {details}  {{eta}} left")),
        None => (ProgressBar::no_length(), format!("{{spinner}} {details}")),
    };
    let style = ProgressStyle::with_template(&template).expect("the templates are the program's own");
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rough_time_has_two_units_at_most() {
        let times = [0, 350, 12_900, 200_000, 3_600_000, 604_799_000].map(Duration::from_millis);
        assert_eq!(times.map(rough), ["0s", "350ms", "12s", "3m 20s", "1h", "6d 23h"]);
    }
}
