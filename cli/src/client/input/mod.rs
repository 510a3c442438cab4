//! Turns the bytes that `produce` reads into messages. No I/O: bytes are fed in as they come, in pieces of any size.
//!
//! `decode` makes UTF-8 of them, `lines` cuts that into lines, and the format makes a message of each line or row.
//! A file gives the same messages however it was saved, or an error that names a line. Memory is bounded by the size
//! limit of a message.

mod csv;
mod decode;
mod jsonl;
mod layout;
mod lines;
mod row;
#[cfg(test)]
mod tests;

use std::fmt::Display;

use bytes::Bytes;
use clap::{Args, ValueEnum};
use encoding_rs::Encoding;
use tidelog_client::Message;

use self::csv::Csv;
use self::lines::{Line, Lines};
use crate::exit::Usage;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
enum Format {
    /// Each line is a body, byte for byte
    #[default]
    Lines,
    /// Each line is a JSON value, which is checked and stored as its text
    Jsonl,
    /// Each row becomes a JSON object of strings, named by the header
    Csv,
}

#[derive(Args, Clone, Default)]
pub(super) struct InputOptions {
    /// What the input holds
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// The key of every message
    #[arg(long, value_name = "K", conflicts_with = "key_field")]
    key: Option<String>,
    /// The JSON field or CSV column that holds each message's key
    #[arg(long, value_name = "F")]
    key_field: Option<String>,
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
    fn check(&self) -> Result<(), Usage> {
        let problem = if self.key_field.is_some() && self.format == Format::Lines {
            "--key-field needs --format jsonl or --format csv"
        } else if self.keep_blank_lines && self.format != Format::Lines {
            "--keep-blank-lines goes with --format lines only"
        } else if (self.delimiter.is_some() || self.header_line.is_some()) && self.format != Format::Csv {
            "--delimiter and --header-line need --format csv"
        } else {
            return Ok(());
        };
        Err(Usage(problem.to_owned()))
    }
}

/// A line that could not be published, and why.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub(super) struct BadLine {
    line: u64,
    cause: String,
}

impl BadLine {
    pub(super) fn new(line: u64, cause: impl Display) -> Self {
        Self { line, cause: cause.to_string() }
    }
}

/// What the input held besides messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Skipped {
    pub(super) blank_lines: u64,
    pub(super) title_rows: u64,
}

pub(super) struct Input {
    options: InputOptions,
    key: Option<Bytes>,
    lines: Lines,
    csv: Csv,
    skipped: Skipped,
}

impl Input {
    pub(super) fn new(options: InputOptions) -> Result<Self, Usage> {
        options.check()?;
        let (key, lines, csv) =
            (options.key.clone().map(Bytes::from), Lines::new(options.encoding), Csv::new(&options));
        Ok(Self { options, key, lines, csv, skipped: Skipped::default() })
    }

    /// Adds bytes. Take all messages before adding more.
    pub(super) fn feed(&mut self, bytes: &[u8]) {
        self.lines.feed(bytes, false);
    }

    /// Says that no more bytes follow.
    pub(super) fn end(&mut self) {
        self.lines.feed(&[], true);
    }

    /// The next message and the line that it starts on, or `None` if the bytes so far hold no more.
    pub(super) fn next_message(&mut self) -> Result<Option<(u64, Message)>, BadLine> {
        let mut next = match self.options.format {
            Format::Lines => self.next_line()?.map(|line| (line.number, Message::new(line.bytes))),
            Format::Jsonl => {
                self.next_line()?.map(|line| jsonl::message(&line, self.options.key_field.as_deref())).transpose()?
            }
            Format::Csv => self.csv.next_message(&mut self.lines, &mut self.skipped)?,
        };
        if let (Some((_, message)), Some(key)) = (&mut next, &self.key) {
            message.key = Some(key.clone());
        }
        Ok(next)
    }

    pub(super) fn skipped(&self) -> Skipped {
        self.skipped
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
