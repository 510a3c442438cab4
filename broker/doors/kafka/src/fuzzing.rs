//! The way from the fuzz targets to the door's parsers.

use bytes::Bytes;

use super::groups::consumer;
use super::request::{Header, PREFIX_BYTES};

/// A request's frame after its length, and what consumers put inside the group protocol. If a layout let a false
/// count pass, decoding would ask for more memory than the fuzzer allows.
pub fn kafka(bytes: &[u8]) {
    let frame = Bytes::copy_from_slice(bytes);
    drop((consumer::topics(&frame), consumer::assigned_topics(&frame).count()));
    let Some(prefix) = bytes.first_chunk() else { return };
    if let Ok(checked) = Header::parse(*prefix, bytes.len()).and_then(|it| it.check(frame.slice(PREFIX_BYTES..))) {
        drop((checked.cost_bytes(), checked.decode()));
    }
}
