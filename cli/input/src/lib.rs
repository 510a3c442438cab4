//! Turns the bytes that `produce` reads into messages. No I/O: bytes are fed in as they come, in pieces of any size.
//!
//! `decode` makes UTF-8 of them, `lines` cuts that into lines, and the format makes a message of each line or row.
//! A file gives the same messages however it was saved, or an error that names a line. Memory is bounded by the size
//! limit of a message.

mod csv;
mod decode;
mod heading;
mod jsonl;
mod layout;
mod lines;
mod names;
mod row;
#[cfg(test)]
mod tests;

use std::fmt::Display;

use bytes::Bytes;
use clap::{Args, ValueEnum};
use encoding_rs::Encoding;
use tidelog_proto::{Message, json, limits};

use self::csv::Csv;
use self::lines::{Line, Lines};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
enum Format {
    /// Each line is a body, byte for byte
    #[default]
    Lines,
    /// Each line is a JSON value, which is checked and stored as its text
    Jsonl,
    /// Each row becomes a JSON object of strings, named by the header
    Csv,
    /// Each line is a whole message, as `consume --json` prints it
    Messages,
}

/// The flags that say how to read the input.
#[derive(Args, Clone, Default)]
pub struct InputOptions {
    /// What the input holds
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// The key of every message
    #[arg(long, value_name = "K", conflicts_with = "key_field")]
    key: Option<String>,
    /// The JSON field or CSV column that holds each message's key
    #[arg(long, value_name = "F")]
    key_field: Option<String>,
    /// Publish each message to the partition that its line names (messages format only)
    #[arg(long)]
    keep_partitions: bool,
    /// Publish blank lines too, in place of skipping them (lines format only)
    #[arg(long)]
    keep_blank_lines: bool,
    /// The input's encoding, such as windows-1252. Without it, UTF-16 is recognised and all else is taken as it is
    #[arg(long, value_name = "NAME", value_parser = decode::encoding_named)]
    encoding: Option<&'static Encoding>,
    /// What separates CSV cells: one character, or `tab`. Without it, `,` `;` `|` and tab are recognised
    #[arg(long, value_name = "CHAR", value_parser = row::delimiter_named)]
    delimiter: Option<char>,
    /// The line that holds the CSV header. Without it, title rows above the header are recognised
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    header_line: Option<u64>,
}

impl InputOptions {
    fn check(&self) -> Result<(), &'static str> {
        let problem = if self.key_field.is_some() && !matches!(self.format, Format::Jsonl | Format::Csv) {
            "--key-field needs --format jsonl or --format csv"
        } else if self.keep_partitions && self.format != Format::Messages {
            "--keep-partitions needs --format messages"
        } else if self.keep_blank_lines && self.format != Format::Lines {
            "--keep-blank-lines goes with --format lines only"
        } else if (self.delimiter.is_some() || self.header_line.is_some()) && self.format != Format::Csv {
            "--delimiter and --header-line need --format csv"
        } else {
            return Ok(());
        };
        Err(problem)
    }
}

/// A line that could not be published, and why.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct BadLine {
    line: u64,
    cause: String,
}

impl BadLine {
    /// Lines count from 1.
    pub fn new(line: u64, cause: impl Display) -> Self {
        Self { line, cause: cause.to_string() }
    }
}

/// What the input held besides messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Skipped {
    /// Empty lines, lines of white space, and rows of empty cells.
    pub blank_lines: u64,
    /// Rows above the header of a CSV file.
    pub title_rows: u64,
}

/// A message, and where it is from.
#[derive(Debug, PartialEq, Eq)]
pub struct Item {
    /// The line that it starts on.
    pub line: u64,
    /// What is to be published.
    pub message: Message,
    /// Set if the input chooses it.
    pub partition: Option<u32>,
}

/// One file or stream that is being read.
pub struct Input {
    options: InputOptions,
    key: Option<Bytes>,
    lines: Lines,
    csv: Csv,
    skipped: Skipped,
}

impl Input {
    /// Fails if the flags do not go together.
    pub fn new(options: InputOptions) -> Result<Self, &'static str> {
        options.check()?;
        let longest_bytes =
            if options.format == Format::Messages { json::EXPORTED_BYTES } else { limits::MESSAGE_BYTES };
        let (lines, csv) = (Lines::new(options.encoding, longest_bytes), Csv::new(&options));
        let key = options.key.clone().map(Bytes::from);
        Ok(Self { options, key, lines, csv, skipped: Skipped::default() })
    }

    /// Adds bytes. Take all messages before adding more.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.lines.feed(bytes, false);
    }

    /// Says that no more bytes follow.
    pub fn end(&mut self) {
        self.lines.feed(&[], true);
    }

    /// The next message, or `None` if the bytes so far hold no more.
    pub fn next_message(&mut self) -> Result<Option<Item>, BadLine> {
        let mut next = match self.options.format {
            Format::Csv => self.csv.next_message(&mut self.lines, &mut self.skipped)?,
            _ => self.next_line()?.map(|line| self.message_on(line)).transpose()?,
        };
        if let (Some(item), Some(key)) = (&mut next, &self.key) {
            item.message.key = Some(key.clone());
        }
        Ok(next)
    }

    /// What has been skipped so far.
    pub fn skipped(&self) -> Skipped {
        self.skipped
    }

    fn message_on(&self, line: Line) -> Result<Item, BadLine> {
        let (message, partition) = match self.options.format {
            Format::Jsonl => (jsonl::message(&line, self.options.key_field.as_deref())?, None),
            Format::Messages => match (jsonl::exported(&line)?, self.options.keep_partitions) {
                ((_, None), true) => return Err(line.bad("it has no `partition` for --keep-partitions")),
                ((message, partition), is_kept) => (message, partition.filter(|_| is_kept)),
            },
            Format::Lines | Format::Csv => (Message::new(line.bytes), None),
        };
        Ok(Item { line: line.number, message, partition })
    }

    fn next_line(&mut self) -> Result<Option<Line>, BadLine> {
        while let Some(line) = self.lines.next_line()? {
            if self.options.keep_blank_lines || !line.is_blank() {
                return Ok(Some(line));
            }
            self.skipped.blank_lines += 1;
        }
        Ok(None)
    }
}
