//! Splits lines into the cells of CSV rows.
//!
//! A cell may be quoted, and then hold delimiters, line breaks and doubled quotes. A quote that is never closed, or
//! text after a closing one, is an error: a lenient reader would silently swallow the rows that follow.

use tidelog_proto::limits;

use super::BadLine;
use super::lines::Line;

/// Far more than any spreadsheet has. Empty cells cost memory that their bytes do not account for.
const CELLS: usize = 100_000;

pub(super) fn delimiter_named(name: &str) -> Result<char, &'static str> {
    match name {
        "tab" | "\\t" => Ok('\t'),
        _ => name.parse().ok().filter(|char| !matches!(char, '"' | '\n' | '\r')).ok_or("use one character, or `tab`"),
    }
}

#[derive(Debug, Default)]
pub(super) struct Row {
    /// Where it starts.
    pub(super) line: u64,
    pub(super) cells: Vec<String>,
}

impl Row {
    /// The number of cells that are not blank.
    pub(super) fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    /// The number of blank cells before the first that is not.
    pub(super) fn leading_blanks(&self) -> usize {
        self.cells.iter().take_while(|cell| cell.trim().is_empty()).count()
    }
}

pub(super) struct Rows {
    delimiter: char,
    /// A row whose last cell is inside its quotes at the end of a line, and its size so far.
    unfinished: Option<(Row, usize)>,
}

impl Rows {
    pub(super) fn new(delimiter: char) -> Self {
        Self { delimiter, unfinished: None }
    }

    /// The row that ends with `line`, if one does.
    pub(super) fn push(&mut self, line: &Line) -> Result<Option<Row>, BadLine> {
        let mut rest = line.text()?;
        let mut in_quotes = self.unfinished.is_some();
        let (mut row, size) = self.unfinished.take().unwrap_or((Row { line: line.number, cells: Vec::new() }, 0));
        loop {
            if !in_quotes {
                let opened = self.without_padding(rest).strip_prefix('"');
                let (cell, after) = match opened {
                    Some(inside) => ("", inside),
                    None => rest.split_at(rest.find(self.delimiter).unwrap_or(rest.len())),
                };
                row.cells.push(cell.to_owned());
                (in_quotes, rest) = (opened.is_some(), after);
            }
            if in_quotes {
                let Some(after) = read_quoted(rest, row.cells.last_mut().expect("a cell has been opened")) else {
                    return self.hold(row, size + line.bytes.len() + 1).map(|()| None);
                };
                (in_quotes, rest) = (false, self.without_padding(after));
            }
            match rest.strip_prefix(self.delimiter) {
                Some(_) if row.cells.len() == CELLS => return Err(line.bad(format_args!("it has over {CELLS} cells"))),
                Some(next) => rest = next,
                None if rest.is_empty() => return Ok(Some(row)),
                None => {
                    let advice = "close each quoted cell, and write a quote inside one as \"\"";
                    let cause = format!("text follows the closing quote of cell {}; {advice}", row.cells.len());
                    return Err(BadLine::new(row.line, cause));
                }
            }
        }
    }

    /// Says that no more lines follow.
    pub(super) fn end(&self) -> Result<(), BadLine> {
        self.unfinished.as_ref().map_or(Ok(()), |(row, _)| Err(unclosed(row, "")))
    }

    fn hold(&mut self, row: Row, size: usize) -> Result<(), BadLine> {
        if size > limits::MESSAGE_BYTES {
            return Err(unclosed(&row, " within the size limit of a message"));
        }
        self.unfinished = Some((row, size));
        Ok(())
    }

    fn without_padding<'a>(&self, text: &'a str) -> &'a str {
        text.trim_start_matches(|char| char == ' ' && char != self.delimiter)
    }
}

/// Adds to `cell` up to the closing quote, and returns what follows that, or `None` if the line ends first.
fn read_quoted<'a>(mut text: &'a str, cell: &mut String) -> Option<&'a str> {
    while let Some((inside, after)) = text.split_once('"') {
        cell.push_str(inside);
        let Some(after_pair) = after.strip_prefix('"') else { return Some(after) };
        cell.push('"');
        text = after_pair;
    }
    cell.extend([text, "\n"]);
    None
}

fn unclosed(row: &Row, limit: &str) -> BadLine {
    BadLine::new(row.line, format_args!("the quote that opens cell {} is not closed{limit}", row.cells.len()))
}
