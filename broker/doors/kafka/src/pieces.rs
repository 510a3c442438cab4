//! A frame in which large batches stay where they are.
//!
//! kafka-protocol encodes into one buffer. So each structure on the way to the batches is encoded with its list empty,
//! and cut open there.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::protocol::{Encodable, HeaderVersion};

use crate::frame::{self, Ending, Frame};
use crate::request::Header;

/// Fewer bytes are copied, which costs less than a piece of their own.
pub(crate) const SHARED_BYTES: usize = 16 << 10;

/// The body of an answer, while it is being written.
pub(crate) struct Pieces {
    version: i16,
    /// Whether lengths are varints, and tagged fields end each structure.
    is_flexible: bool,
    finished: Vec<Bytes>,
    growing: BytesMut,
}

impl Pieces {
    /// The frame of the `Response` that `write` makes.
    pub(crate) fn frame<Response: HeaderVersion>(
        header: Header,
        write: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> Result<Frame, Ending> {
        let (version, is_flexible) = (header.version, Response::header_version(header.version) > 0);
        let mut body = Self { version, is_flexible, finished: Vec::new(), growing: BytesMut::new() };
        write(&mut body).map_err(|error| format!("an answer cannot be encoded: {error}"))?;
        body.finished.push(body.growing.freeze());
        let start = frame::start::<Response>(header, body.finished.iter().map(Bytes::len).sum());
        Ok(std::iter::once(start.freeze()).chain(body.finished).collect())
    }

    pub(crate) fn encode(&mut self, fields: &impl Encodable) -> io::Result<()> {
        fields.encode(&mut self.growing, self.version).map_err(io::Error::other)
    }

    pub(crate) fn copy(&mut self, bytes: &[u8]) {
        self.growing.put_slice(bytes);
    }

    pub(crate) fn share(&mut self, bytes: Bytes) {
        match bytes.len() < SHARED_BYTES {
            true => self.copy(&bytes),
            false => self.finished.extend([self.growing.split().freeze(), bytes]),
        }
    }

    /// Writes `fields` up to their empty list, which gets this `length`, and returns what follows that.
    ///
    /// `bare` has the same size up to there. After it, it has only so many more empty lists, and no tagged fields.
    pub(crate) fn open<T: Encodable>(
        &mut self,
        fields: &T,
        (bare, later_lists): (&T, usize),
        length: usize,
    ) -> io::Result<Vec<u8>> {
        let (empty_list_bytes, no_tags_bytes) = if self.is_flexible { (1, 1) } else { (4, 0) };
        let bare_bytes = bare.compute_size(self.version).map_err(io::Error::other)?;
        let rest_at = self.growing.len() + bare_bytes - later_lists * empty_list_bytes - no_tags_bytes;
        self.encode(fields)?;
        let rest = self.growing[rest_at..].to_vec();
        self.growing.truncate(rest_at - empty_list_bytes);
        if self.is_flexible {
            prost::encoding::encode_varint(length as u64 + 1, &mut self.growing);
        } else {
            self.growing.put_u32(length as u32);
        }
        Ok(rest)
    }
}
