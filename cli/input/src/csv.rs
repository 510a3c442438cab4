//! The `csv` format: each row becomes a JSON object of strings, named by the header. Text stays text: `007` is not 7.

use std::collections::{BTreeSet, VecDeque};

use serde::Serializer;
use tidelog_proto::units::quoted;
use tidelog_proto::{Message, limits};

use super::layout::{self, Known, Layout};
use super::lines::{Line, Lines};
use super::row::{Row, Rows, delimiter_named};
use super::{BadLine, InputOptions, Item, Skipped, names};

/// The layout is worked out from this many lines, if they are at hand.
const SAMPLE_LINES: usize = 50;

/// Input that trickles in is held back for at most this many, and for only two if those agree.
const SLOW_SAMPLE_LINES: usize = 10;

const OTHER_HEADER: &str = "name the real header with --header-line";

pub(super) struct Csv {
    known: Known,
    /// Lines that were read ahead.
    sample: VecDeque<Line>,
    /// Once the layout is known: the splitter, and the line before which rows are titles.
    rows: Option<(Rows, u64)>,
    header: Option<Header>,
}

impl Csv {
    pub(super) fn new(options: &InputOptions) -> Self {
        let (key_field, delimiter, header_line) = (options.key_field.clone(), options.delimiter, options.header_line);
        Self { known: Known { delimiter, header_line, key_field }, sample: VecDeque::new(), rows: None, header: None }
    }

    pub(super) fn next_message(&mut self, lines: &mut Lines, skipped: &mut Skipped) -> Result<Option<Item>, BadLine> {
        if self.rows.is_none() {
            self.rows =
                self.find_layout(lines, skipped)?.map(|layout| (Rows::new(layout.delimiter), layout.header_line));
        }
        let Some((rows, header_line)) = &mut self.rows else { return Ok(None) };
        while let Some(line) = self.sample.pop_front().map_or_else(|| lines.next_line(), |line| Ok(Some(line)))? {
            let Some(row) = rows.push(&line)? else { continue };
            match &self.header {
                _ if row.filled() == 0 => skipped.blank_lines += 1,
                _ if row.line < *header_line => skipped.title_rows += 1,
                None => self.header = Some(Header::new(&row, self.known.key_field.as_deref())?),
                Some(header) => {
                    return Ok(Some(Item { line: row.line, message: header.message(&row)?, partition: None }));
                }
            }
        }
        if lines.has_ended() { rows.end().map(|()| None) } else { Ok(None) }
    }

    /// Reads ahead, and returns `None` if that needs more input.
    fn find_layout(&mut self, lines: &mut Lines, skipped: &mut Skipped) -> Result<Option<Layout>, BadLine> {
        let is_last_chance = self.read_sample(lines, skipped) || self.sample.len() >= SLOW_SAMPLE_LINES;
        let layout = layout::recognise(self.sample.make_contiguous(), &self.known);
        if !is_last_chance && !layout.as_ref().is_ok_and(|layout| layout.is_borne_out) {
            return Ok(None);
        }
        layout.map(Some)
    }

    /// Says whether the sample can grow no further. An error comes again once the lines before it are dealt with.
    fn read_sample(&mut self, lines: &mut Lines, skipped: &mut Skipped) -> bool {
        let size_bytes = |sample: &VecDeque<Line>| sample.iter().map(|line| line.bytes.len()).sum::<usize>();
        while self.sample.len() < SAMPLE_LINES && size_bytes(&self.sample) < limits::MESSAGE_BYTES {
            let line = match lines.next_line() {
                Ok(Some(line)) => line,
                Ok(None) => return lines.has_ended(),
                Err(_) => return true,
            };
            if let Some(declared) = declared_delimiter(&line).filter(|_| self.sample.is_empty()) {
                self.known.delimiter.get_or_insert(declared);
            } else if line.is_blank() && self.sample.is_empty() {
                skipped.blank_lines += 1;
            } else if self.known.header_line.is_some_and(|header_line| line.number < header_line) {
                skipped.title_rows += 1;
            } else {
                self.sample.push_back(line);
            }
        }
        true
    }
}

/// The delimiter of a line such as `sep=;`, which spreadsheets read and write.
fn declared_delimiter(line: &Line) -> Option<char> {
    let (name, value) = line.text().ok()?.trim_matches('"').split_once('=')?;
    delimiter_named(value).ok().filter(|_| name.eq_ignore_ascii_case("sep"))
}

struct Header {
    line: u64,
    /// `None` for a column without a name, which must have no values either.
    names: Vec<Option<String>>,
    /// The number of columns before the first named one. They are a margin, or the index of a data frame.
    index_columns: usize,
    /// The number of cells up to the last named one.
    width: usize,
    key_column: Option<usize>,
    /// Whether the header has a space after each delimiter. Then spaces around values are layout too.
    is_padded: bool,
}

impl Header {
    fn new(row: &Row, key_field: Option<&str>) -> Result<Self, BadLine> {
        let index_columns = row.leading_blanks();
        let name = |(column, cell): (usize, &String)| match cell.trim() {
            "" if column == 0 => Some(String::new()),
            "" => (column < index_columns).then(|| format!("_{}", column + 1)),
            name => Some(name.to_owned()),
        };
        let names: Vec<_> = row.cells.iter().enumerate().map(name).collect();
        let mut seen = BTreeSet::new();
        if let Some(repeated) = names.iter().flatten().find(|name| !seen.insert(*name)) {
            let cause = format!("the header names two columns {}; rename one, or {OTHER_HEADER}", quoted(repeated));
            return Err(BadLine::new(row.line, cause));
        }
        let key_column = key_field.map(|field| key_column(&names, field)).transpose();
        let key_column = key_column.map_err(|cause| BadLine::new(row.line, cause))?;
        let width = names.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let is_padded = width > 1 && row.cells[1..width].iter().all(|name| name.starts_with(' '));
        Ok(Self { line: row.line, key_column, names, index_columns, width, is_padded })
    }

    fn message(&self, row: &Row) -> Result<Message, BadLine> {
        self.check(row).map_err(|cause| BadLine::new(row.line, cause))?;
        let value =
            |column: usize| if self.is_padded { row.cells[column].trim_matches(' ') } else { &row.cells[column] };
        let is_margin = |column: usize| column < self.index_columns && row.cells[column].trim().is_empty();
        let columns = self.names.iter().enumerate().filter(|(column, _)| !is_margin(*column));
        let mut body = Vec::new();
        serde_json::Serializer::new(&mut body)
            .collect_map(columns.filter_map(|(column, name)| Some((name.as_ref()?, value(column)))))
            .expect("strings can always be written to memory");
        match self.key_column.map(value) {
            None => Ok(Message::new(body)),
            Some("") => Err(BadLine::new(row.line, "the column for the key is empty")),
            Some(key) => Ok(Message::new(body).with_key(key.to_owned())),
        }
    }

    fn check(&self, row: &Row) -> Result<(), String> {
        let is_unnamed = |column: usize| self.names.get(column).is_none_or(Option::is_none);
        let stray = (0..row.cells.len()).find(|column| is_unnamed(*column) && !row.cells[*column].trim().is_empty());
        let Self { line, width, .. } = self;
        match stray {
            Some(column) if column < self.names.len() => {
                let cell = column + 1;
                Err(format!("cell {cell} has no name in the header on line {line}; add one, or {OTHER_HEADER}"))
            }
            None if row.cells.len() >= *width => Ok(()),
            _ => {
                let cells =
                    if row.cells.len() == 1 { "1 cell".to_owned() } else { format!("{} cells", row.cells.len()) };
                let advice = match self.names.len() {
                    1 => format!("--header-line {line} takes each line whole, as a single column"),
                    _ => format!("mend the row, or {OTHER_HEADER}"),
                };
                Err(format!("it has {cells}, and the header on line {line} has {width}; {advice}"))
            }
        }
    }
}

fn key_column(names: &[Option<String>], field: &str) -> Result<usize, String> {
    let (columns, names): (Vec<_>, Vec<_>) =
        names.iter().enumerate().filter_map(|(column, name)| Some((column, name.as_deref()?))).unzip();
    let missing =
        || format!("the header has no column {} for the key, only {}", quoted(field), quoted(&names.join(", ")));
    names::find(names.iter().copied(), field)?.map(|place| columns[place]).ok_or_else(missing)
}
