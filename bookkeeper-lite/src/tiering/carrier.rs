//! Keeps an object on bookies, as the entries of one segment: see `metadata/src/catalog/carriers.rs`.
//!
//! Each entry has the next piece of the object, and the positions of its bytes as its offsets. So a read by offset finds
//! any byte.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use tidelog_metadata::{Seal, Segment};
use tidelog_node::bucket::BucketError;
use tidelog_proto::entry::{Contents, Entry, HEADER_BYTES};
use tidelog_proto::{Epoch, NodeId, Offset, SegmentId};
use tokio::sync::mpsc;

use crate::client::{Ack, AckSender, Origin, Stored};
use crate::placement::Need;
use crate::writer::Quorum;
use crate::{Bookies, ReadError, ReadFrom, ReadLimits, seal_through};

/// A read gets up to this much more than it needs, at each end.
const PIECE_BYTES: usize = 128 << 10;

/// How many pieces are sent ahead of the slowest member that has not failed.
const PIECES_IN_FLIGHT: usize = 16;

/// Writes one carrier. If it is dropped half-way, the bookies drop what they have once its claim has ended.
pub(super) struct CarrierWriter {
    bookies: Bookies,
    id: SegmentId,
    ensemble: Vec<NodeId>,
    quorum: Quorum,
    /// The extent of what has been sent.
    sent: Seal,
    unsent: BytesMut,
    unanswered: usize,
    lacks_room: bool,
    acks: (AckSender, mpsc::UnboundedReceiver<Ack>),
}

impl CarrierWriter {
    pub(super) fn new(bookies: &Bookies, id: SegmentId, replicas: usize) -> Result<Self, BucketError> {
        let placed = bookies.place(Need { replicas, may_use_reserve: true, full: &[] });
        let ensemble = placed.map_err(|error| BucketError::Unavailable(error.to_string()))?.ensemble;
        Ok(Self {
            bookies: bookies.clone(),
            id,
            quorum: Quorum::new(&ensemble),
            ensemble,
            sent: Seal::default(),
            unsent: BytesMut::new(),
            unanswered: 0,
            lacks_room: false,
            acks: mpsc::unbounded_channel(),
        })
    }

    pub(super) async fn write(&mut self, bytes: &[u8]) -> Result<(), BucketError> {
        self.unsent.extend_from_slice(bytes);
        while self.unsent.len() > PIECE_BYTES {
            self.send_piece();
            self.await_answers(PIECES_IN_FLIGHT * self.quorum.followers().count()).await?;
        }
        Ok(())
    }

    /// Returns the carrier's record, once a majority has flushed all of it. The other members catch up later.
    pub(super) async fn finish(mut self) -> Result<Segment, BucketError> {
        self.send_piece();
        self.await_answers(0).await?;
        assert_eq!(self.quorum.confirmed(), self.sent.end, "a majority has stored each piece");
        let Self { id, ensemble, sent, .. } = self;
        Ok(Segment { id, epoch: Epoch(0), ensemble, seal: Some(sent), sealed_at: None, object: None })
    }

    fn send_piece(&mut self) {
        let (piece, first_offset) = (self.unsent.split_to(self.unsent.len().min(PIECE_BYTES)), self.sent.next_offset);
        let contents = Contents { first_offset, next_offset: first_offset + piece.len() as u64, ..Contents::default() };
        let entry = Entry::new(self.id, self.sent.end, self.sent.size_bytes, contents, piece.freeze());
        self.sent = seal_through(Offset(0), &entry.header);
        for bookie in self.quorum.followers() {
            self.bookies.append(bookie, entry.clone(), Origin::Copy, &self.acks.0);
            self.unanswered += 1;
        }
    }

    async fn await_answers(&mut self, leaving: usize) -> Result<(), BucketError> {
        while self.unanswered > leaving {
            let Ack { bookie, entry, stored, .. } = self.acks.1.recv().await.expect("the writer has a sender");
            self.unanswered -= 1;
            self.lacks_room |= stored == Stored::NoRoom;
            match stored {
                Stored::Yes => self.quorum.handle_stored(bookie, entry),
                Stored::Fenced | Stored::NoRoom | Stored::Unknown => self.quorum.handle_failed(bookie),
            }
            if !self.quorum.has_majority() {
                let lack = if self.lacks_room { "have free space for" } else { "have stored" };
                return Err(BucketError::Unavailable(format!("too few bookies {lack} segment {}", self.id)));
            }
        }
        Ok(())
    }
}

/// Reads `bytes` of the object in the carrier `id`.
pub(super) async fn read(bookies: &Bookies, id: SegmentId, bytes: Range<u64>) -> Result<Bytes, BucketError> {
    let catalog = bookies.metadata().catalog();
    let gone = || BucketError::Unavailable(format!("segment {id} has been rewritten"));
    let (carrier, seal) = catalog.segment(id).and_then(|it| Some((it, it.seal?))).ok_or_else(gone)?;
    let (mut next, mut found) = (bytes.start, BytesMut::with_capacity((bytes.end - bytes.start) as usize));
    while next < bytes.end {
        let pieces = bytes.end.div_ceil(PIECE_BYTES as u64) - next / PIECE_BYTES as u64;
        let limits = ReadLimits::bytes(pieces as usize * (PIECE_BYTES + HEADER_BYTES));
        let read = bookies.read_entries(carrier, ReadFrom::Offset(Offset(next)), seal.end, limits).await;
        for Entry { header, payload } in read.map_err(failure)? {
            let within = |position: u64| position.saturating_sub(header.contents.first_offset.0) as usize;
            let part = &payload[within(next).min(payload.len())..within(bytes.end).min(payload.len())];
            found.extend_from_slice(part);
            next += part.len() as u64;
        }
    }
    Ok(found.freeze())
}

fn failure(error: ReadError) -> BucketError {
    if error.is_damage() {
        BucketError::Damaged(error.to_string())
    } else {
        BucketError::Unavailable(error.to_string())
    }
}
