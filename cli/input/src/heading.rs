//! Finds the header among the first rows of a CSV file.
//!
//! The first row is the header unless it looks like a title: it has a single value, or a blank row sets it apart from a
//! fuller one. But a single column whose values hold commas looks just like a table under a title, and a wrong guess
//! loses rows. So rows are skipped only on evidence that the one below them holds names, and a first row that looks like
//! values is not taken for names. Without evidence the file is refused, with the flag for each way to read it.

use tidelog_proto::units::quoted;

use super::row::Row;
use super::{BadLine, names};

/// The first rows of a file, blank ones included.
pub(super) struct Table<'a> {
    pub(super) rows: &'a [Row],
    /// The number of cells that most rows have, or `None` if no two rows agree on more than one.
    pub(super) width: Option<usize>,
    pub(super) key_field: Option<&'a str>,
}

impl Table<'_> {
    /// The line on which the header starts, or 0 if there is no row yet.
    pub(super) fn header_line(&self) -> Result<u64, BadLine> {
        let Some(first) = self.rows.iter().position(|row| row.filled() > 0) else { return Ok(0) };
        let header = self.width.and_then(|width| self.likely_header(width)).unwrap_or(first);
        let (top, line) = (self.rows[first].line, self.rows[header].line);
        if header != first && !self.is_proven_under_titles(first, header) {
            let cause = format!(
                "it could be the header, or a title above a header on line {line}; \
                 choose with --header-line {top} or --header-line {line}"
            );
            return Err(BadLine::new(top, cause));
        }
        let holds_names = self.names_key(header) || self.has_index(header) || self.has_name_over_figures(header);
        match self.value_in(header) {
            Some(value) if !holds_names => Err(BadLine::new(
                line,
                format_args!(
                    "{} looks like a value and not a column's name; add a header, or confirm with --header-line {line}",
                    quoted(value)
                ),
            )),
            _ => Ok(line),
        }
    }

    fn likely_header(&self, width: usize) -> Option<usize> {
        let mut candidates = (0..self.rows.len()).filter(|at| self.rows[*at].filled() > 1 || self.has_index(*at));
        let first = candidates.next()?;
        if self.has_index(first) {
            // A title may stand in the last column. Only the row below it can tell.
            let is_title = |next: &usize| self.rows[first].filled() == 1 && self.holds_only_names(*next);
            return candidates.next().filter(is_title).or(Some(first));
        }
        let Some(next) = candidates.find(|at| self.has_blank_row(first, *at)) else { return Some(first) };
        let (above, row) = (&self.rows[first..next], &self.rows[next]);
        let is_fuller = row.cells.len() == width && above.iter().all(|above| above.filled() < row.filled());
        // A header with an unnamed column still fills over half of them.
        let is_table_above = above.iter().any(|row| row.cells.len() == width && row.filled() > (width / 2).max(2));
        Some(if is_fuller && !is_table_above { next } else { first })
    }

    fn is_proven_under_titles(&self, first: usize, header: usize) -> bool {
        let row = &self.rows[header];
        if self.names_key(header) && !(first..header).any(|title| self.names_key(title)) {
            return true;
        }
        let is_double_spaced = self.rows.get(header + 1).is_some_and(|next| next.filled() == 0);
        let is_set_apart = self.has_blank_row(first, header) && !is_double_spaced;
        if (first..header).any(|title| self.has_index(title)) {
            return is_set_apart;
        }
        // A spreadsheet gives a title as many cells as the table has. A single empty one may be a missing name.
        let is_from_sheet = row.cells.len() > 2 && self.rows[first].cells.len() == row.cells.len();
        let is_prose = self.rows[first].cells.len() == 1 && row.cells[1..].iter().all(|cell| cell.starts_with(' '));
        if is_prose {
            return is_set_apart && self.holds_only_names(header);
        }
        self.holds_only_names(header) || ((is_set_apart || is_from_sheet) && self.value_in(header).is_none())
    }

    fn has_blank_row(&self, start: usize, end: usize) -> bool {
        self.rows[start..end].iter().any(|row| row.filled() == 0)
    }

    fn names_key(&self, at: usize) -> bool {
        let cells = self.rows[at].cells.iter().map(|cell| cell.trim());
        self.key_field.is_some_and(|field| names::find(cells, field).is_ok_and(|found| found.is_some()))
    }

    /// Whether the row names all but its first columns, which have values below it. pandas and R write their index so.
    fn has_index(&self, at: usize) -> bool {
        let row = &self.rows[at];
        let named = row.leading_blanks()..row.leading_blanks() + row.filled();
        let has_values = |column| self.below(at, column).next().is_some();
        Some(row.cells.len()) == self.width
            && named.start > 0
            && self.cells(at).last().is_some_and(|(last, _)| last + 1 == named.end)
            && has_values(0)
            && !(named.end..row.cells.len()).any(has_values)
    }

    fn holds_only_names(&self, at: usize) -> bool {
        self.has_name_over_figures(at) && !self.cells(at).any(|(_, cell)| is_figure(cell))
    }

    fn has_name_over_figures(&self, at: usize) -> bool {
        self.cells(at).any(|(column, cell)| !is_figure(cell) && self.is_all_below(at, column, is_figure))
    }

    /// A cell that is of one kind with those below it. Columns may well be named for years or days, or be numbered
    /// from 0 as pandas does it.
    fn value_in(&self, at: usize) -> Option<&str> {
        if self.rows[at].filled() > 1 && self.cells(at).all(|(column, cell)| cell.parse() == Ok(column)) {
            return None;
        }
        let is_value = |(column, cell): &(usize, &str)| match is_date(cell) {
            true => self.is_all_below(at, *column, is_date),
            false => {
                is_figure(cell) && !cell.contains(char::is_alphabetic) && self.is_all_below(at, *column, is_figure)
            }
        };
        self.cells(at).find(is_value).map(|(_, cell)| cell)
    }

    /// False if the column is empty.
    fn is_all_below(&self, at: usize, column: usize, is_of_kind: fn(&str) -> bool) -> bool {
        self.below(at, column).next().is_some() && self.below(at, column).all(is_of_kind)
    }

    /// The cells of a row that are not blank, with their columns.
    fn cells(&self, at: usize) -> impl Iterator<Item = (usize, &str)> {
        self.rows[at].cells.iter().map(|cell| cell.trim()).enumerate().filter(|(_, cell)| !cell.is_empty())
    }

    /// The cells of a column under a row that are not blank.
    fn below(&self, at: usize, column: usize) -> impl Iterator<Item = &str> {
        let cells = self.rows[at + 1..].iter().filter_map(move |row| row.cells.get(column));
        cells.map(|cell| cell.trim()).filter(|cell| !cell.is_empty())
    }
}

/// A number, an amount, a date or a time: after any sign or symbol comes a digit.
fn is_figure(cell: &str) -> bool {
    cell.chars().find(|char| char.is_alphanumeric()).is_some_and(|first| first.is_ascii_digit())
}

/// A figure with a year in it.
fn is_date(cell: &str) -> bool {
    let is_year = |digits: &str| digits.len() == 4 && ("1900"..="2100").contains(&digits);
    is_figure(cell) && cell.split(|char: char| !char.is_ascii_digit()).any(is_year)
}
