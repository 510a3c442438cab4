//! The way from the fuzz targets to the door's parsers.

use bytes::Bytes;

use super::groups::consumer;
use super::request::{Header, PREFIX_BYTES};

/// A request's frame after its length, and what consumers put inside the group protocol. If a false count passed,
/// decoding would ask for more memory than the fuzzer allows.
pub fn kafka(bytes: &[u8]) {
    let frame = Bytes::copy_from_slice(bytes);
    drop((consumer::subscription(&frame), consumer::assigned_topics(&frame).count()));
    let Some(prefix) = bytes.first_chunk() else { return };
    drop(Header::parse(*prefix, bytes.len()).and_then(|header| header.decode(frame.slice(PREFIX_BYTES..))));
}
