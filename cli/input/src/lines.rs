//! Cuts input into numbered lines. A line ends with LF, CRLF or the input; in input that has no LF at all, with CR.

use std::io::BufRead;

use bytes::{Bytes, BytesMut};
use encoding_rs::Encoding;
use tidelog_proto::units::format_size;

use super::BadLine;
use super::decode::Decoder;

/// Files that hold their text inside something else, by their first bytes.
const PACKED: [(&[u8], &str); 5] = [
    (b"```", "in a Markdown code block; remove the block's first and last lines"),
    (b"PK\x03\x04", "a zip file or a spreadsheet; unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "a spreadsheet; save it as CSV"),
    (b"\x1f\x8b", "compressed with gzip; pipe it through `gunzip`"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; pipe it through `unzstd`"),
];

/// A line without its ending.
#[derive(Clone, Debug)]
pub(super) struct Line {
    /// From 1.
    pub(super) number: u64,
    pub(super) bytes: Bytes,
}

impl Line {
    pub(super) fn is_blank(&self) -> bool {
        self.bytes.trim_ascii_start().is_empty()
    }

    /// The line for a format that needs text. Files that were joined may have a byte order mark on any line.
    pub(super) fn text(&self) -> Result<&str, BadLine> {
        if let Some((_, kind)) = PACKED.iter().find(|(start, _)| self.number == 1 && self.bytes.starts_with(start)) {
            return Err(self.bad(format_args!("the input is {kind}")));
        }
        let text = str::from_utf8(&self.bytes).map_err(|error| {
            let advice = "save the file as UTF-8, or name its encoding, as in --encoding windows-1252";
            self.bad(format_args!("byte {} is not UTF-8; {advice}", error.valid_up_to() + 1))
        })?;
        Ok(text.trim_start_matches('\u{feff}').trim_end_matches('\r'))
    }

    pub(super) fn bad(&self, cause: impl std::fmt::Display) -> BadLine {
        BadLine::new(self.number, cause)
    }
}

pub(super) struct Lines {
    decoder: Decoder,
    longest_bytes: usize,
    /// What has been decoded and not handed out.
    rest: BytesMut,
    /// How much of `rest` is known to hold no ending.
    searched: usize,
    ending: u8,
    next_number: u64,
    ended: bool,
    /// Why decoding stopped where `rest` ends.
    undecodable: Option<String>,
}

impl Lines {
    pub(super) fn new(encoding: Option<&'static Encoding>, longest_bytes: usize) -> Self {
        let (decoder, rest) = (Decoder::new(encoding), BytesMut::new());
        Self {
            decoder,
            longest_bytes,
            rest,
            searched: 0,
            ending: b'\n',
            next_number: 1,
            ended: false,
            undecodable: None,
        }
    }

    pub(super) fn feed(&mut self, bytes: &[u8], last: bool) {
        self.ended = last;
        if self.undecodable.is_none() {
            self.undecodable = self.decoder.decode(bytes, last, &mut self.rest).err();
        }
    }

    /// Whether `None` from [`Lines::next_line`] is final.
    pub(super) fn has_ended(&self) -> bool {
        self.ended
    }

    /// The next whole line. After an error, the same error comes again.
    pub(super) fn next_line(&mut self) -> Result<Option<Line>, BadLine> {
        // The standard library's fast search for a byte is to be had only through this trait.
        self.searched += (&self.rest[self.searched..]).skip_until(self.ending).expect("a slice can always be read");
        let is_whole = self.searched > 0 && self.rest[self.searched - 1] == self.ending;
        let content = &self.rest[..self.searched - usize::from(is_whole)];
        let length = content.strip_suffix(b"\r").unwrap_or(content).len();
        let too_long = length > self.longest_bytes;

        let has_no_lf = !is_whole && (self.ended || too_long) && self.next_number == 1 && self.ending == b'\n';
        if has_no_lf && content.contains(&b'\r') {
            (self.ending, self.searched) = (b'\r', 0);
            return self.next_line();
        }
        if too_long {
            self.searched = 0;
            let limit = format_size(self.longest_bytes as u64);
            return Err(BadLine::new(self.next_number, format_args!("it is longer than a message's limit of {limit}")));
        }
        if let Some(cause) = self.undecodable.as_ref().filter(|_| !is_whole) {
            return Err(BadLine::new(self.next_number, cause));
        }
        if self.rest.is_empty() || !(is_whole || self.ended) {
            return Ok(None);
        }
        let mut bytes = self.rest.split_to(std::mem::take(&mut self.searched));
        bytes.truncate(length);
        self.next_number += 1;
        Ok(Some(Line { number: self.next_number - 1, bytes: bytes.freeze() }))
    }
}
