//! Compression of a batch's records, with a bound on what decompression may produce.

use std::io::{self, Read, Write};
use std::str::FromStr;

use bytes::{BufMut, Bytes, BytesMut};
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use super::{RECORDS_BYTES, malformed, records_too_large, snappy};
use crate::units::quoted;
use crate::{Error, Result};

/// zstd's fastest regular level: a producer that wants speed should not pay for the last few percent.
const ZSTD_LEVEL: i32 = 1;

/// How a batch's records are compressed. The numbers are Kafka's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// Not at all.
    #[default]
    None = 0,
    /// Gzip, which Kafka clients may choose: slow.
    Gzip = 1,
    /// Snappy, which Kafka clients may choose.
    Snappy = 2,
    /// The LZ4 frame format: fastest.
    Lz4 = 3,
    /// Zstandard: smallest.
    Zstd = 4,
}

impl Compression {
    /// Every kind, in order of number.
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub(super) fn from_code(code: u16) -> Result<Self> {
        Self::ALL.get(usize::from(code)).copied().ok_or_else(|| {
            Error::invalid(format!("the batch uses compression type {code}; use none, gzip, snappy, lz4 or zstd"))
        })
    }

    /// `prefix_bytes` of zeros followed by the compressed records, or `None` without compression.
    pub(super) fn compress(self, records: &[u8], prefix_bytes: usize) -> Option<BytesMut> {
        let output = || BytesMut::zeroed(prefix_bytes).writer();
        let written = match self {
            Self::None => return None,
            Self::Gzip => {
                let mut encoder = GzEncoder::new(output(), flate2::Compression::default());
                encoder.write_all(records).and_then(|()| encoder.finish())
            }
            Self::Snappy => {
                let mut output = output();
                snappy::compress(records, &mut output).map(|()| output)
            }
            Self::Lz4 => {
                let mut encoder =
                    FrameEncoder::with_frame_info(FrameInfo::new().block_size(BlockSize::Max64KB), output());
                encoder.write_all(records).and_then(|()| Ok(encoder.finish()?))
            }
            Self::Zstd => zstd::bulk::compress(records, ZSTD_LEVEL).and_then(|compressed| {
                let mut output = output();
                output.write_all(&compressed).map(|()| output)
            }),
        };
        Some(written.expect("compressing into memory cannot fail").into_inner())
    }

    pub(super) fn decompress(self, stored: Bytes) -> Result<Bytes> {
        let mut rest = &*stored;
        let records = match self {
            Self::None => return Ok(stored),
            Self::Gzip => read_bounded(GzDecoder::new(&mut rest)),
            Self::Snappy => snappy::decompress(std::mem::take(&mut rest)),
            Self::Lz4 => read_bounded(FrameDecoder::new(&mut rest)),
            Self::Zstd => zstd::Decoder::with_buffer(&mut rest).and_then(|mut decoder| {
                // The frame's header says how much memory to set aside, so that needs a bound of its own.
                decoder.window_log_max(RECORDS_BYTES.ilog2())?;
                read_bounded(decoder)
            }),
        };
        match records {
            // Consumers decompress with other libraries, some of which would read on.
            Ok(_) if !rest.is_empty() => Err(malformed("there are bytes left over after its compressed records")),
            Ok(records) => Ok(records.into()),
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Err(records_too_large()),
            Err(error) => Err(malformed(format_args!("it does not decompress ({error})"))),
        }
    }
}

fn read_bounded(decoder: impl Read) -> io::Result<Vec<u8>> {
    let mut records = Vec::new();
    decoder.take(RECORDS_BYTES as u64 + 1).read_to_end(&mut records)?;
    if records.len() > RECORDS_BYTES { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(records) }
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "none" => Ok(Self::None),
            "lz4" => Ok(Self::Lz4),
            "zstd" => Ok(Self::Zstd),
            _ => Err(Error::invalid(format!("compression must be none, lz4 or zstd, not {}", quoted(text)))),
        }
    }
}
