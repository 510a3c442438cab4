//! Snappy as Kafka clients write it: one raw block, or blocks in the framing of the xerial library.
//!
//! ```text
//! 0x82 "SNAPPY" 0x00   version i32   lowest compatible version i32   (length i32, raw block)...
//! ```

use std::io::{self, Write};

use super::RECORDS_BYTES;

const MAGIC: &[u8] = b"\x82SNAPPY\0";
const VERSIONS: [u8; 8] = [0, 0, 0, 1, 0, 0, 0, 1];
const BLOCK_BYTES: usize = 32 << 10;

/// Writes the framed form, which every client reads.
pub(super) fn compress(records: &[u8], output: &mut impl Write) -> io::Result<()> {
    output.write_all(&[MAGIC, &VERSIONS].concat())?;
    let mut encoder = snap::raw::Encoder::new();
    for block in records.chunks(BLOCK_BYTES) {
        let block = encoder.compress_vec(block)?;
        output.write_all(&(block.len() as u32).to_be_bytes())?;
        output.write_all(&block)?;
    }
    Ok(())
}

/// Reads either form. Each block announces its size, so one that is too large is refused before it costs anything.
pub(super) fn decompress(stored: &[u8]) -> io::Result<Vec<u8>> {
    let mut records = Vec::new();
    let Some(mut rest) = stored.strip_prefix(MAGIC) else {
        return append_block(stored, &mut records).map(|()| records);
    };
    let cut_short = || io::Error::from(io::ErrorKind::UnexpectedEof);
    rest.split_off(..VERSIONS.len()).ok_or_else(cut_short)?;
    while !rest.is_empty() {
        let (length, blocks) = rest.split_first_chunk().ok_or_else(cut_short)?;
        let block;
        (block, rest) = blocks.split_at_checked(u32::from_be_bytes(*length) as usize).ok_or_else(cut_short)?;
        append_block(block, &mut records)?;
    }
    Ok(records)
}

fn append_block(block: &[u8], records: &mut Vec<u8>) -> io::Result<()> {
    /// The densest element of a block copies 64 bytes and takes 3.
    const GREATEST_RATIO: usize = 22;

    let (start, size_bytes) = (records.len(), snap::raw::decompress_len(block)?);
    if size_bytes > block.len() * GREATEST_RATIO {
        return Err(io::Error::other("a block announces more than it can hold"));
    }
    if size_bytes > RECORDS_BYTES - start {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    records.resize(start + size_bytes, 0);
    snap::raw::Decoder::new().decompress(block, &mut records[start..])?;
    Ok(())
}
