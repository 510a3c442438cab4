//! A queue's deliveries as batches, for the members of a share group.
//!
//! A batch has only what was delivered, as if compaction had removed the rest. So a member never sees a message that a
//! filter leaves out, or one that has returned to another reader.

use bytes::{BufMut, Bytes, BytesMut};
use crc_fast::{CrcAlgorithm, Digest};

use super::{
    ATTRIBUTES_AT, Batch, BatchBuilder, CHECKSUM_AT, Compression, LEADER_EPOCH_AT, LENGTH_AT, malformed, record,
};
use crate::wire::v1;
use crate::{Offset, Result, StoredBatch, StoredMessage, Timestamp};

/// Single messages that are further apart go into different batches. An offset delta is a signed number of 32 bits.
const WIDEST_SPAN: u64 = 1 << 30;

/// One partition's deliveries, each with its first offset and in order, as the pieces of what a Kafka consumer is sent.
/// The records of a run are not copied.
pub fn of_deliveries(
    deliveries: impl IntoIterator<Item = (Offset, v1::Delivery)>,
    leader_epoch: i32,
) -> Result<Vec<Bytes>> {
    let (mut pieces, mut singles) = (Vec::new(), None::<(Offset, BatchBuilder)>);
    let finish = |(first_offset, builder): (_, BatchBuilder)| {
        let (start, rest) =
            StoredBatch { first_offset, batch: builder.finish(Compression::None, None) }.to_kafka(leader_epoch);
        [Bytes::copy_from_slice(&start), rest]
    };
    for (offset, v1::Delivery { message, run, .. }) in deliveries {
        let ended = singles.take_if(|(first, _)| run.is_some() || offset.0 - first.0 > WIDEST_SPAN);
        pieces.extend(ended.into_iter().flat_map(finish));
        if let Some(run) = run {
            pieces.extend([header_of(offset, &run, leader_epoch)?, run.records]);
        } else if let Some(message) = message {
            let (first, builder) = singles.get_or_insert_with(|| (offset, BatchBuilder::default()));
            builder.push_at((offset.0 - first.0) as u32, &StoredMessage::from(message).message);
        }
    }
    pieces.extend(singles.into_iter().flat_map(finish));
    Ok(pieces)
}

/// What makes a batch of a run. The records keep their offset deltas, so it begins where the stored one does.
fn header_of(offset: Offset, run: &v1::Run, leader_epoch: i32) -> Result<Bytes> {
    if crc_fast::crc32_iscsi(&run.records) != run.checksum {
        return Err(malformed("its checksum is wrong"));
    }
    let delta = record::first_delta(&run.records)?;
    let place = offset.0.checked_sub(delta.into()).zip(delta.checked_add(run.count));
    let (first, span) = place.ok_or_else(|| malformed("an offset delta is too large"))?;
    let batch =
        BatchBuilder::without_records(run.count, span, Timestamp(run.base_timestamp)).finish(Compression::None, None);
    let batch = run.append_time.map(Timestamp).into_iter().fold(batch, Batch::appended_at);
    let (start, rest) = StoredBatch { first_offset: Offset(first), batch }.to_kafka(leader_epoch);

    let mut header = BytesMut::from_iter(start.into_iter().chain(rest));
    let mut checksum = Digest::new(CrcAlgorithm::Crc32Iscsi);
    checksum.update(&header[ATTRIBUTES_AT..]);
    checksum.update(&run.records);
    let length = header.len() + run.records.len() - LEADER_EPOCH_AT;
    (&mut header[LENGTH_AT..]).put_u32(length as u32);
    (&mut header[CHECKSUM_AT..]).put_u32(checksum.finalize() as u32);
    Ok(header.freeze())
}

#[cfg(test)]
mod tests {
    use bytes::Buf;

    use super::*;
    use crate::Message;

    fn message(offset: u64) -> Message {
        Message { timestamp: Some(Timestamp(offset as i64)), ..Message::new(offset.to_string()) }
    }

    /// Two messages of a stored batch that has the offsets from 10 to 19.
    fn run(first: u64) -> (Offset, v1::Delivery) {
        let mut builder = BatchBuilder::default();
        (10..20).for_each(|offset| builder.push(&message(offset), Timestamp(0)));
        let mut records = builder.finish(Compression::Lz4, None).records().unwrap();
        let [start, end] = [10, 9].map(|less| records.take_at(first - less).unwrap().unwrap().1);
        (Offset(first), v1::Delivery { run: Some(records.run(start.start..end.end, 2)), ..Default::default() })
    }

    fn single(offset: u64) -> (Offset, v1::Delivery) {
        let mut delivery = v1::Delivery::default();
        delivery.carry(StoredMessage { partition: 0, offset: Offset(offset), message: message(offset) });
        (Offset(offset), delivery)
    }

    #[test]
    fn runs_and_single_messages_keep_their_offsets_and_timestamps() {
        let far = 5 << 30;
        let deliveries = [single(3), single(7), run(12), single(15), run(17), single(20), single(far)];
        let (mut sent, mut found) = (Bytes::from(of_deliveries(deliveries, 1).unwrap().concat()), Vec::new());
        while !sent.is_empty() {
            let (first_offset, length) = (Offset((&sent[..]).get_u64()), (&sent[LENGTH_AT..]).get_u32());
            let batch = Batch::parse(sent.split_to(LEADER_EPOCH_AT + length as usize)).unwrap();
            let records = batch.records().unwrap().map(Result::unwrap);
            found.extend(records.map(|(delta, message)| (first_offset.0 + u64::from(delta), message)));
            assert_eq!(first_offset.0 + u64::from(batch.offset_span()), found.last().unwrap().0 + 1);
        }
        assert_eq!(found, [3, 7, 12, 13, 15, 17, 18, 20, far].map(|offset| (offset, message(offset))));
    }

    #[test]
    fn a_damaged_run_gets_no_new_checksum() {
        let (offset, mut delivery) = run(12);
        delivery.run.as_mut().unwrap().checksum ^= 1;
        assert!(of_deliveries([(offset, delivery)], 1).is_err());
    }
}
