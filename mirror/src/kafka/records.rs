//! The committed batches among those that Kafka has served.

use std::collections::BTreeSet;

use bytes::{Buf, Bytes};
use tidelog_proto::batch::Batch;
use tidelog_proto::{Error, Offset, Result, StoredBatch};

use crate::source::Read;

/// A batch begins with its offset and its length.
const PREFIX_BYTES: usize = 12;

/// `aborted` has the first offset and the producer of each aborted transaction that these batches may be part of.
pub(super) fn committed(mut records: Bytes, mut aborted: BTreeSet<(u64, u64)>, from: Offset) -> Result<Read> {
    let (mut read, mut aborting) = (Read { batches: Vec::new(), reached: from }, BTreeSet::new());
    while let Some(mut prefix) = records.get(..PREFIX_BYTES) {
        let (first_offset, size_bytes) = (Offset(prefix.get_u64()), PREFIX_BYTES + prefix.get_u32() as usize);
        // The last one may be cut off.
        if size_bytes > records.len() {
            break;
        }
        let at_offset = |error: Error| error.within(format_args!("offset {first_offset}"));
        if first_offset.0 > i64::MAX as u64 {
            return Err(at_offset(Error::invalid("it is negative")));
        }
        let stored =
            StoredBatch { first_offset, batch: Batch::parse(records.split_to(size_bytes)).map_err(at_offset)? };
        read.reached = read.reached.max(stored.next_offset());
        aborting.extend(aborted.extract_if(..(stored.next_offset().0, 0), |_| true).map(|(_, producer)| producer));
        let producer = stored.batch.producer().map(|stamp| stamp.id.0).filter(|_| stored.batch.is_transactional());
        if stored.batch.is_marker() {
            if is_abort(&stored.batch).map_err(at_offset)? {
                producer.into_iter().for_each(|producer| _ = aborting.remove(&producer));
            }
        } else if stored.next_offset() > from && producer.is_none_or(|producer| !aborting.contains(&producer)) {
            read.batches.push(stored);
        }
    }
    Ok(read)
}

/// A marker's key is a version and a type. Compaction may have left the batch without it.
fn is_abort(marker: &Batch) -> Result<bool> {
    let record = marker.records()?.next().transpose()?;
    Ok(record.and_then(|(_, message)| message.key).is_some_and(|key| key.get(2..4) == Some(&[0, 0])))
}

#[cfg(test)]
mod tests {
    use tidelog_proto::batch::{BatchBuilder, Compression, ProducerStamp};
    use tidelog_proto::{Message, ProducerId, Sequence, Timestamp};

    use super::*;

    /// Two messages, in a transaction of `producer` unless that is zero.
    fn pair(producer: u64) -> Batch {
        let mut builder = BatchBuilder::default();
        ["a", "b"].into_iter().for_each(|body| builder.push(&Message::new(body), Timestamp(1)));
        let mut bytes = Bytes::from(builder.finish(Compression::None, None)).to_vec();
        bytes[22] = if producer > 0 { 0b1_0000 } else { 0 };
        let checksum = crc_fast::crc32_iscsi(&bytes[21..]);
        bytes[17..21].copy_from_slice(&checksum.to_be_bytes());
        let stamp = ProducerStamp { id: ProducerId(producer), epoch: 0, sequence: Sequence(0) };
        Batch::parse(bytes.into()).unwrap().stamped((producer > 0).then_some(stamp))
    }

    #[test]
    fn an_abort_hides_only_its_own_transaction_and_a_batch_that_is_cut_off_waits() {
        let marker = |producer, is_commit| Batch::marker((ProducerId(producer), 0), is_commit, Timestamp(1));
        let log = [
            (0, pair(7)),
            (2, pair(8)),
            (4, pair(0)),
            (6, marker(7, false)),
            (7, pair(7)),
            (9, marker(7, true)),
            (10, marker(8, true)),
        ];
        let mut records = Vec::new();
        for (first, batch) in log.into_iter().chain([(11, pair(0))]) {
            let (start, rest) = StoredBatch { first_offset: Offset(first), batch }.to_kafka(0);
            records.extend(start.into_iter().chain(rest));
        }
        records.pop();
        let read = committed(records.into(), [(0, 7)].into(), Offset(1)).unwrap();
        assert_eq!(Vec::from_iter(read.batches.iter().map(|it| it.first_offset.0)), [2, 4, 7]);
        assert_eq!(read.reached, Offset(11));
    }
}
