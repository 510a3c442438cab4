//! Decodes any message in bounded memory, whatever its counts claim.
//!
//! kafka-protocol refuses a count that is higher than the bytes which remain, and otherwise sets aside room for as many
//! elements. An element of one byte may take a hundred. So the decoder is given a buffer that charges each read to a budget,
//! and that never admits to more bytes than there are reads left.

use std::ops::Range;

use bytes::{Buf, Bytes};
use kafka_protocol::protocol::Decodable;
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};

/// A message, and how many fields it has. As in Kafka, bytes after its last field are ignored.
pub(super) fn decode<T: Decodable>(bytes: Bytes, version: i16, most_fields: usize) -> Result<(T, usize), String> {
    let mut metered = Metered { rest: bytes, reads_left: most_fields };
    match T::decode(&mut metered, version) {
        Ok(message) => Ok((message, most_fields - metered.reads_left)),
        Err(_) if metered.reads_left < metered.rest.len() => {
            Err(format!("it has more than {most_fields} fields, or a length or count in it is wrong"))
        }
        Err(error) => Err(error.to_string()),
    }
}

struct Metered {
    rest: Bytes,
    reads_left: usize,
}

impl Buf for Metered {
    fn remaining(&self) -> usize {
        self.rest.len().min(self.reads_left)
    }

    fn chunk(&self) -> &[u8] {
        &self.rest[..self.remaining()]
    }

    fn advance(&mut self, count: usize) {
        self.reads_left = self.reads_left.saturating_sub(1);
        self.rest.advance(count);
    }
}

/// Texts and batches share the frame's memory, so they cost one read whatever their size.
impl ByteBuf for Metered {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.rest.slice(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.reads_left = self.reads_left.saturating_sub(1);
        self.rest.split_to(size)
    }

    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        if size <= self.rest.len() { Ok(self.get_bytes(size)) } else { Err(NotEnoughBytesError) }
    }
}
