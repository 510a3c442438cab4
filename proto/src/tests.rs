//! What stored entries and batches may hold beyond the plainest of each, which their own tests have.

use bytes::Bytes;

use crate::batch::{Batch, Compression, ProducerStamp};
use crate::entry::{Contents, EntryHeader, HEADER_BYTES};
use crate::{LogKind, Message, ProducerId, Sequence, Timestamp, dead_letter};

/// Written by aiokafka. Each has a gap between its two messages, as compaction leaves.
const BATCHES: [(Compression, &[u8]); 4] = [
    (Compression::Gzip, include_bytes!("../fixtures/batch-v2-gzip.bin")),
    (Compression::Snappy, include_bytes!("../fixtures/batch-v2-snappy.bin")),
    (Compression::Lz4, include_bytes!("../fixtures/batch-v2-lz4.bin")),
    (Compression::Zstd, include_bytes!("../fixtures/batch-v2-zstd.bin")),
];

#[test]
fn batches_keep_opening_in_every_codec_with_every_reserved_header() {
    let scheduled = Message {
        timestamp: Some(Timestamp(1_700_000_000_000)),
        priority: Some(7),
        deliver_at: Some(Timestamp(1_700_000_001_000)),
        expires_at: Some(Timestamp(1_700_000_002_000)),
        ..Message::new("paid".repeat(50)).with_key("order-7").with_id("m-1")
    };
    for (compression, stored) in BATCHES {
        let batch = Batch::parse(Bytes::from_static(stored)).unwrap();
        let producer = Some(ProducerStamp { id: ProducerId(77), epoch: 2, sequence: Sequence(40) });
        assert_eq!((batch.compression(), batch.producer(), batch.offset_span()), (Ok(compression), producer, 3));
        let records: Vec<_> = batch.records().unwrap().map(Result::unwrap).collect();
        let [(0, first), (2, letter)] = &records[..] else { panic!("{compression:?}: {records:?}") };
        assert_eq!(first, &scheduled);
        assert_eq!(dead_letter::origin_partition(letter), Some(3));
        assert_eq!(dead_letter::revived(letter), Message::new("failed").with_header("trace", "abc"));
    }
}

#[test]
fn entries_keep_opening_with_every_flag_and_in_every_log() {
    let stored = Bytes::from_static(include_bytes!("../fixtures/entry-v1-flags.bin"));
    let headers = (0..stored.len()).step_by(HEADER_BYTES).map(|at| EntryHeader::parse(&stored.slice(at..)).unwrap());
    let plain = Contents::default();
    assert_eq!(
        headers.map(|header| (header.segment.log, header.contents)).collect::<Vec<_>>(),
        [
            (LogKind::Messages, Contents { is_urgent: true, ..plain }),
            (LogKind::Messages, Contents { is_timed: true, ..plain }),
            (LogKind::Messages, Contents { is_private: true, ..plain }),
            (LogKind::State, plain),
            (LogKind::Queues, plain),
        ]
    );
}
