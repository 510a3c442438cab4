//! Works out from the first lines of a CSV file what separates its cells and which row is its header.
//!
//! The delimiter is the one under which the most rows have the same number of cells. A row above the header is a title
//! if it has a single value, or if a blank row sets it apart from a fuller one. Any other first row is the header, so a
//! wrong guess ends in an error about the number of cells and not in rows that are dropped.

use std::collections::BTreeMap;

use super::BadLine;
use super::lines::Line;
use super::row::{Row, Rows};

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

pub(super) struct Layout {
    pub(super) delimiter: char,
    /// The rows that start before this line are titles.
    pub(super) header_line: u64,
    /// Whether two rows or more bear the layout out.
    pub(super) is_borne_out: bool,
}

/// The sample as one delimiter splits it.
struct Reading {
    delimiter: char,
    rows: Vec<Row>,
    /// The most rows that have the same number of cells, above one, and that number.
    agreement: (usize, usize),
}

impl Reading {
    fn new(sample: &[Line], delimiter: char) -> Self {
        let mut splitter = Rows::new(delimiter);
        let rows: Vec<_> = sample.iter().map_while(|line| splitter.push(line).ok()).flatten().collect();
        let mut by_width = BTreeMap::new();
        for row in rows.iter().filter(|row| row.cells.len() > 1) {
            *by_width.entry(row.cells.len()).or_default() += 1;
        }
        let agreement = by_width.into_iter().map(|(width, rows)| (rows, width)).max().unwrap_or_default();
        Self { delimiter, rows, agreement }
    }

    fn header_line(&self) -> u64 {
        if self.agreement.0 < 2 {
            return 0;
        }
        let mut candidates = self.rows.iter().enumerate().filter(|(_, row)| row.filled() > 1);
        let Some((first_index, first)) = candidates.next() else { return 0 };
        let mut fullest_above = first.filled();
        for (index, row) in candidates {
            let is_set_apart = self.rows[first_index..index].iter().any(|above| above.filled() == 0);
            if is_set_apart {
                let is_header = row.filled() > fullest_above && row.cells.len() == self.agreement.1;
                return if is_header && !self.is_table_above(first_index, index) { row.line } else { first.line };
            }
            fullest_above = fullest_above.max(row.filled());
        }
        first.line
    }

    /// Whether the rows in the range fill over half of the columns, as a header with an unnamed column would.
    fn is_table_above(&self, first: usize, end: usize) -> bool {
        let width = self.agreement.1;
        self.rows[first..end].iter().any(|row| row.cells.len() == width && row.filled() > (width / 2).max(2))
    }
}

/// The layout of a file that starts with `sample`, with the `delimiter` if that is known.
pub(super) fn recognise(sample: &[Line], delimiter: Option<char>) -> Result<Layout, BadLine> {
    let candidates = delimiter.map_or(DELIMITERS.to_vec(), |known| vec![known]);
    // Of equals the last is the best, and that should be the comma.
    let mut readings: Vec<_> = candidates.into_iter().rev().map(|delimiter| Reading::new(sample, delimiter)).collect();
    readings.sort_by_key(|reading| {
        let first_width = reading.rows.iter().find(|row| row.filled() > 0).map_or(0, |row| row.cells.len());
        if reading.agreement.0 < 2 { (0, first_width) } else { reading.agreement }
    });
    let best = readings.pop().expect("there is a candidate");
    let is_borne_out = best.agreement.0 >= 2;
    if let Some(rival) = readings.pop().filter(|rival| is_borne_out && rival.agreement == best.agreement) {
        let (one, other) = (best.delimiter, rival.delimiter);
        let cause = format!("both {one:?} and {other:?} could separate the cells; choose with --delimiter");
        return Err(BadLine::new(best.rows[0].line, cause));
    }
    Ok(Layout { delimiter: best.delimiter, header_line: best.header_line(), is_borne_out })
}
