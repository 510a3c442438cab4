//! Frames on a connection: a length of 32 bits, and that many bytes. Neither direction lets a slow client keep memory
//! that others need.

use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use bytes_utils::SegmentedBuf;
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use tidelog_broker_doors::{Pace, Room, Uploads};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::memory::Share;
use super::request::{Header, PREFIX_BYTES};

/// How long a part of an answer may go unread in any case.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(600);

/// While memory is short, a client has to take this much of its answer in each period.
const DRAIN_BYTES: usize = 256 << 10;
const DRAIN_PERIOD: Duration = Duration::from_secs(2);

/// An answer, in the pieces that it is sent from.
pub(super) type Frame = SegmentedBuf<Bytes>;

/// Why a connection ends.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// The client has gone, or has been idle.
    Left,
    /// The door cuts it, which is the protocol's only answer to what it has no error code for.
    Cut(String),
}

impl From<io::Error> for Ending {
    fn from(_: io::Error) -> Self {
        Self::Left
    }
}

impl From<String> for Ending {
    fn from(why: String) -> Self {
        Self::Cut(why)
    }
}

impl From<tidelog_proto::Error> for Ending {
    fn from(error: tidelog_proto::Error) -> Self {
        Self::Cut(error.message)
    }
}

/// Reads a request's header, and tells how much follows it.
pub(super) async fn read_header(
    input: &mut (impl AsyncRead + Unpin),
    idle_timeout: Duration,
) -> Result<(Header, usize), Ending> {
    let frame_bytes = timeout(idle_timeout, input.read_u32()).await.map_err(|_| Ending::Left)?? as usize;
    let rest_bytes = frame_bytes.checked_sub(PREFIX_BYTES).ok_or_else(|| "a frame has no header".to_owned())?;
    let mut prefix = [0; PREFIX_BYTES];
    Pace::start().keep(input.read_exact(&mut prefix)).await??;
    Ok((Header::parse(prefix, frame_bytes)?, rest_bytes))
}

/// Waits for room, and reads the rest of a request.
pub(super) async fn read_rest(
    input: &mut (impl AsyncRead + Unpin),
    rest_bytes: usize,
    uploads: &Uploads,
) -> Result<(Bytes, Room), Ending> {
    let room = uploads.room(rest_bytes).await?;
    let (mut rest, mut pace) = (BytesMut::with_capacity(rest_bytes).limit(rest_bytes), Pace::start());
    while rest.has_remaining_mut() {
        match pace.keep(input.read_buf(&mut rest)).await?? {
            0 => return Err(Ending::Left),
            read_bytes => pace.count(read_bytes),
        }
    }
    Ok((rest.into_inner().freeze(), room))
}

/// The frame of an answer.
pub(super) fn encode<R: Encodable + HeaderVersion>(header: Header, response: &R) -> Result<Bytes, Ending> {
    let encoded = response.compute_size(header.version).and_then(|size_bytes| {
        let mut frame = start::<R>(header, size_bytes);
        frame.reserve(size_bytes);
        response.encode(&mut frame, header.version).map(|()| frame.freeze())
    });
    Ok(encoded.map_err(|error| format!("an answer cannot be encoded: {error}"))?)
}

/// What stands before an answer of this size.
pub(super) fn start<R: HeaderVersion>(header: Header, size_bytes: usize) -> BytesMut {
    let (mut start, tags_bytes) = (BytesMut::new(), usize::from(R::header_version(header.version) > 0));
    start.put_u32((4 + tags_bytes + size_bytes) as u32);
    start.put_i32(header.correlation_id);
    start.put_bytes(0, tags_bytes);
    start
}

/// Sends a frame that `share` pays for. A consumer may leave its answer unread while it works, unless that costs others.
pub(super) async fn write(
    output: &mut (impl AsyncWrite + Unpin),
    mut frame: impl Buf,
    share: &Share,
) -> Result<(), Ending> {
    while frame.has_remaining() {
        let (mut part, since) = ((&mut frame).take(DRAIN_BYTES), Instant::now());
        // TLS keeps what the socket does not take, until it is flushed.
        while timeout(DRAIN_PERIOD, async { output.write_all_buf(&mut part).await.and(output.flush().await) })
            .await
            .ok()
            .transpose()?
            .is_none()
        {
            if share.is_wanted() || since.elapsed() >= UNREAD_TIMEOUT {
                return Err("the client does not read its answer".to_owned().into());
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Pools;

    async fn ending(sent: &[u8]) -> Ending {
        let (mut client, mut server) = tokio::io::duplex(1 << 10);
        client.write_all(sent).await.unwrap();
        let reading = async {
            let (_, rest_bytes) = read_header(&mut server, UNREAD_TIMEOUT).await?;
            read_rest(&mut server, rest_bytes, &Uploads::default()).await
        };
        reading.await.err().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn what_is_no_request_is_cut_and_silence_is_not_blamed() {
        let cases: [(&[u8], &str); 5] = [
            (b"GET / HTTP/1.1\r\n", "no Kafka client"),
            (&[0, 0, 0, 7], "no header"),
            (&[0xff, 0xff, 0xff, 0xff, 0, 0, 0, 8, 0, 0, 0, 1], "the limit is"),
            (&[0, 0, 0, 99, 0, 0, 0, 2, 0, 0, 0, 1], "versions 3..=13, not 2"),
            (&[0, 0, 0, 99, 0, 0, 0, 8, 0, 0, 0, 1, 0], "stalled"),
        ];
        for (sent, cause) in cases {
            assert!(matches!(ending(sent).await, Ending::Cut(why) if why.contains(cause)), "{cause}");
        }
        assert_eq!(ending(b"").await, Ending::Left);
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_does_not_read_is_cut_early_only_if_memory_is_short() {
        for (held_bytes, patience) in [(1 << 20, UNREAD_TIMEOUT), (200 << 20, DRAIN_PERIOD)] {
            let ((_client, server), start) = (tokio::io::duplex(16), Instant::now());
            let mut server = tokio::io::BufWriter::new(server);
            let share = Pools::default().batches.take(held_bytes).await;
            assert!(write(&mut server, &[0; 64][..], &share).await.is_err());
            assert_eq!(start.elapsed(), patience);
        }
    }
}
