//! One message inside a batch.
//!
//! ```text
//! length  attributes (1 byte, 0)  timestamp delta  offset delta  key  body  header count  (name  value)...
//! ```
//!
//! Numbers are zigzag varints. A key, body, name or value is its length and then its bytes; length -1 means null.

use std::ops::Range;

use bytes::{BufMut, Bytes, BytesMut};

use super::malformed;
use crate::message::{RESERVED, too_many_headers};
use crate::wire::v1;
use crate::{Error, Message, Result, Timestamp, dead_letter, limits};

pub(super) fn write(output: &mut BytesMut, message: &Message, offset_delta: u32, timestamp_delta: i64) {
    let reserved = message.reserved_headers();
    let headers = || {
        let own = message.headers.iter().map(|header| (header.name.as_bytes(), header.value.as_deref()));
        own.chain(reserved.iter().map(|(name, value)| (name.as_bytes(), Some(value.as_bytes()))))
    };
    let header_count = (message.headers.len() + reserved.len()) as i64;
    let (key, body) = (message.key.as_deref(), message.body.as_deref());

    let length = 1
        + [timestamp_delta, offset_delta.into(), header_count].map(number_size).iter().sum::<usize>()
        + field_size(key)
        + field_size(body)
        + headers().map(|(name, value)| field_size(Some(name)) + field_size(value)).sum::<usize>();
    output.reserve(number_size(length as i64) + length);
    put_number(output, length as i64);
    output.put_u8(0);
    put_number(output, timestamp_delta);
    put_number(output, offset_delta.into());
    put_field(output, key);
    put_field(output, body);
    put_number(output, header_count);
    for (name, value) in headers() {
        put_field(output, Some(name));
        put_field(output, value);
    }
}

fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)) as u64
}

fn number_size(number: i64) -> usize {
    prost::encoding::encoded_len_varint(zigzag(number))
}

fn put_number(output: &mut BytesMut, number: i64) {
    prost::encoding::encode_varint(zigzag(number), output);
}

fn field_size(field: Option<&[u8]>) -> usize {
    field.map_or(number_size(-1), |bytes| number_size(bytes.len() as i64) + bytes.len())
}

fn put_field(output: &mut BytesMut, field: Option<&[u8]>) {
    put_number(output, field.map_or(-1, |bytes| bytes.len() as i64));
    output.put_slice(field.unwrap_or_default());
}

/// The messages of a batch, each with its offset relative to the first. Keys and bodies share the batch's memory.
/// After an error there are no more.
#[derive(Clone, Debug)]
pub struct Records {
    bytes: Bytes,
    position: usize,
    remaining: u32,
    base_timestamp: Timestamp,
    append_time: Option<Timestamp>,
}

impl Records {
    pub(super) fn new(bytes: Bytes, count: u32, base_timestamp: Timestamp, append_time: Option<Timestamp>) -> Self {
        Self { bytes, position: 0, remaining: count, base_timestamp, append_time }
    }

    /// The messages of a run that has come from a broker.
    pub fn of_run(run: v1::Run) -> Result<Self> {
        if crc_fast::crc32_iscsi(&run.records) != run.checksum {
            return Err(malformed("its checksum is wrong"));
        }
        Ok(Self::new(run.records, run.count, Timestamp(run.base_timestamp), run.append_time.map(Timestamp)))
    }

    /// The `count` messages that [`Records::take_at`] has found at `bytes`, without a copy.
    pub fn run(&self, bytes: Range<usize>, count: u32) -> v1::Run {
        let (records, append_time) = (self.bytes.slice(bytes), self.append_time.map(|time| time.0));
        v1::Run {
            count,
            checksum: crc_fast::crc32_iscsi(&records),
            records,
            base_timestamp: self.base_timestamp.0,
            append_time,
        }
    }

    /// The size of all its messages, uncompressed.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Passes over the messages before `offset_delta` without building them.
    pub(crate) fn skip_to(&mut self, offset_delta: u64) -> Result<()> {
        while self.remaining > 0 {
            let mut rest = &self.bytes[self.position..];
            let record = &mut take_field(&mut rest)?.ok_or_else(cut_short)?;
            record.split_off_first().ok_or_else(cut_short)?;
            take_number(record)?;
            if take_number(record)? as u64 >= offset_delta {
                break;
            }
            self.position = self.bytes.len() - rest.len();
            self.remaining -= 1;
        }
        Ok(())
    }

    /// The message at `offset_delta`, unless compaction has removed it. The ones before it are passed over.
    /// It comes with the place of its bytes.
    pub fn take_at(&mut self, offset_delta: u64) -> Result<Option<(Message, Range<usize>)>> {
        self.skip_to(offset_delta)?;
        let before = (self.position, self.remaining);
        match self.next().transpose()? {
            Some((delta, message)) if u64::from(delta) == offset_delta => {
                return Ok(Some((message, before.0..self.position)));
            }
            _ => (self.position, self.remaining) = before,
        }
        Ok(None)
    }

    fn read(&mut self) -> Result<(u32, Message)> {
        let mut rest = &self.bytes[self.position..];
        let record = &mut take_field(&mut rest)?.ok_or_else(cut_short)?;
        let share = |field: Option<&[u8]>| field.map(|bytes| self.bytes.slice_ref(bytes));

        record.split_off_first().ok_or_else(cut_short)?;
        let timestamp = self.append_time.or(Some(Timestamp(self.base_timestamp.0.wrapping_add(take_number(record)?))));
        let offset_delta = u32::try_from(take_number(record)?).map_err(|_| malformed("an offset delta is negative"))?;
        let (key, body) = (share(take_field(record)?), share(take_field(record)?));
        let mut message = Message { key, body, timestamp, ..Message::default() };

        let header_count =
            usize::try_from(take_number(record)?).map_err(|_| malformed("a header count is negative"))?;
        if header_count > limits::MESSAGE_HEADERS + RESERVED.len() + dead_letter::SPARE_HEADERS {
            return Err(too_many_headers());
        }
        for _ in 0..header_count {
            let name = take_field(record)?.and_then(|name| str::from_utf8(name).ok());
            let name = name.ok_or_else(|| malformed("a header's name is not UTF-8 text"))?;
            message.add_header(name, share(take_field(record)?))?;
        }

        self.remaining -= 1;
        if !record.is_empty() || (self.remaining == 0 && !rest.is_empty()) {
            return Err(malformed("there are bytes left over after a record"));
        }
        self.position = self.bytes.len() - rest.len();
        Ok((offset_delta, message))
    }
}

impl Iterator for Records {
    type Item = Result<(u32, Message)>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.remaining > 0).then(|| self.read().inspect_err(|_| self.remaining = 0))
    }
}

/// The offset delta of the first of some records.
pub(super) fn first_delta(mut records: &[u8]) -> Result<u32> {
    let record = &mut take_field(&mut records)?.ok_or_else(cut_short)?;
    record.split_off_first().ok_or_else(cut_short)?;
    take_number(record)?;
    u32::try_from(take_number(record)?).map_err(|_| malformed("an offset delta is negative"))
}

fn take_number(input: &mut &[u8]) -> Result<i64> {
    let zigzag = prost::encoding::decode_varint(input).map_err(|_| cut_short())?;
    Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

fn take_field<'a>(input: &mut &'a [u8]) -> Result<Option<&'a [u8]>> {
    match take_number(input)? {
        -1 => Ok(None),
        length => usize::try_from(length).ok().and_then(|n| input.split_off(..n)).map(Some).ok_or_else(cut_short),
    }
}

fn cut_short() -> Error {
    malformed("a record is cut short, or a length in it is wrong")
}
