//! A protobuf message with a format version and a checksum. Numbers are little-endian.
//!
//! ```text
//! 0         4        8          12        12 + length
//! | version | length | checksum | message |
//! ```
//!
//! The checksum is the CRC-32C of the other three fields. This much of the layout holds for every version, which is
//! how an unknown version is told from a damaged one.

use crc_fast::{CrcAlgorithm, Digest};
use prost::Message;

use super::Fault;

pub(crate) const VERSION: u32 = 1;
const HEADER_BYTES: usize = 12;

pub(crate) fn put(bytes: &mut Vec<u8>, message: &impl Message) {
    put_as(VERSION, bytes, &message.encode_to_vec());
}

pub(crate) fn put_as(version: u32, bytes: &mut Vec<u8>, message: &[u8]) {
    let length = u32::try_from(message.len()).expect("proposals and pieces are far below 4 GiB");
    bytes.extend([version, length, checksum(version, length, message)].into_iter().flat_map(u32::to_le_bytes));
    bytes.extend_from_slice(message);
}

/// The message at `position` and where it ends, or `None` if no whole frame with the right checksum is there.
pub(crate) fn get<M: Message + Default>(bytes: &[u8], position: usize) -> Result<Option<(M, usize)>, Fault> {
    match intact(bytes, position) {
        None => Ok(None),
        Some((VERSION, message)) => match M::decode(message) {
            Ok(decoded) => Ok(Some((decoded, position + HEADER_BYTES + message.len()))),
            Err(error) => Err(Fault::Damaged(format!("at byte {position}: {error}"))),
        },
        Some((version, _)) => Err(Fault::UnknownVersion(version)),
    }
}

pub(crate) fn bad_checksum(position: usize) -> Fault {
    Fault::Damaged(format!("the record at byte {position} is cut short or fails its checksum"))
}

fn intact(bytes: &[u8], position: usize) -> Option<(u32, &[u8])> {
    let (header, rest) = bytes.get(position..)?.split_first_chunk::<HEADER_BYTES>()?;
    let [version, length, stored] = std::array::from_fn(|field| u32::from_le_bytes(header.as_chunks().0[field]));
    let message = rest.get(..length as usize)?;
    (checksum(version, length, message) == stored).then_some((version, message))
}

fn checksum(version: u32, length: u32, message: &[u8]) -> u32 {
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    [&version.to_le_bytes(), &length.to_le_bytes(), message].into_iter().for_each(|field| digest.update(field));
    digest.finalize() as u32
}
