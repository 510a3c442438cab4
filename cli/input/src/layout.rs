//! Works out from the first lines of a CSV file what separates its cells and which row is its header.
//!
//! The delimiter is the one under which the most rows have the same number of cells.

use std::collections::BTreeMap;

use super::BadLine;
use super::heading::Table;
use super::lines::Line;
use super::row::{Row, Rows};

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

/// The delimiter of a file with a single column: no line holds it.
const NO_DELIMITER: char = '\n';

/// What the user, or the file itself, has said.
pub(super) struct Known {
    pub(super) delimiter: Option<char>,
    pub(super) header_line: Option<u64>,
    pub(super) key_field: Option<String>,
}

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

    /// The number of cells in the first row that is not blank, or 0 if there is none yet.
    fn first_width(&self) -> usize {
        self.rows.iter().find(|row| row.filled() > 0).map_or(0, |row| row.cells.len())
    }
}

/// The layout of a file that starts with `sample`. If the header's line is known, the sample starts there.
pub(super) fn recognise(sample: &[Line], known: &Known) -> Result<Layout, BadLine> {
    let candidates = known.delimiter.map_or(DELIMITERS.to_vec(), |delimiter| vec![delimiter]);
    // Of equals the last is the best, and that should be the comma.
    let mut readings: Vec<_> = candidates.into_iter().rev().map(|delimiter| Reading::new(sample, delimiter)).collect();
    if known.header_line.is_some() && known.delimiter.is_none() {
        readings.retain(|reading| reading.first_width() != 1);
        if readings.is_empty() {
            return Ok(Layout { delimiter: NO_DELIMITER, header_line: 0, is_borne_out: true });
        }
    }
    readings
        .sort_by_key(|reading| if reading.agreement.0 < 2 { (0, reading.first_width()) } else { reading.agreement });
    let best = readings.pop().expect("there is a candidate");
    let is_borne_out = best.agreement.0 >= 2;
    if let Some(rival) = readings.pop().filter(|rival| is_borne_out && rival.agreement == best.agreement) {
        let (one, other) = (best.delimiter, rival.delimiter);
        let cause = format!("both {one:?} and {other:?} could separate the cells; choose with --delimiter");
        return Err(BadLine::new(best.rows[0].line, cause));
    }
    let (width, key_field) = (is_borne_out.then_some(best.agreement.1), known.key_field.as_deref());
    let header_line = match known.header_line {
        Some(_) => 0,
        None => Table { rows: &best.rows, width, key_field }.header_line()?,
    };
    Ok(Layout { delimiter: best.delimiter, header_line, is_borne_out })
}
