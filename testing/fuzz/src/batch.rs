//! The formats of `tidelog-proto`.

use bytes::Bytes;
use tidelog_proto::Message;
use tidelog_proto::batch::Batch;
use tidelog_proto::entry::{self, EntryHeader};

/// Places in a batch's header.
const LENGTH_AT: usize = 8;
const CHECKSUM_AT: usize = 17;
const ATTRIBUTES_AT: usize = 21;

/// Batches with their records under each compression, snappy's framing included, and entries.
pub fn batch(bytes: &[u8]) {
    for candidate in [bytes.to_vec(), sealed_batch(bytes)] {
        if let Ok(batch) = Batch::parse(candidate.into()) {
            read_batch(&batch);
        }
    }
    for candidate in [bytes.to_vec(), sealed_entry(bytes)].map(Bytes::from) {
        if let Ok(header) = EntryHeader::parse(&candidate) {
            let payload = candidate.slice(header.encoded().len()..);
            drop(header.with_payload(payload));
        }
    }
}

/// What passes validation can be read, and says the same after a broker has rewritten it.
fn read_batch(batch: &Batch) {
    if batch.validate().is_err() {
        return drop(batch.records().map(|mut records| (records.take_at(1), records.count())));
    }
    let messages = |batch: Option<Batch>| -> Vec<Message> {
        let records = batch.into_iter().flat_map(|batch| batch.records().expect("a valid batch decompresses"));
        records.map(|record| record.expect("a valid batch has sound records").1).collect()
    };
    let all = messages(Some(batch.clone()));
    assert_eq!(all.len(), batch.message_count() as usize);
    assert_eq!(messages(batch.retain(|index| index > 0).expect("it is valid")), all[1..]);
    assert_eq!(messages(batch.compacted(|delta, _| delta > 0).expect("it is valid")), all[1..]);
}

fn sealed_batch(bytes: &[u8]) -> Vec<u8> {
    let mut sealed = bytes.to_vec();
    if let Some(covered) = bytes.get(ATTRIBUTES_AT..) {
        sealed[LENGTH_AT..][..4].copy_from_slice(&((bytes.len() - LENGTH_AT - 4) as u32).to_be_bytes());
        sealed[CHECKSUM_AT..][..4].copy_from_slice(&crc_fast::crc32_iscsi(covered).to_be_bytes());
    }
    sealed
}

fn sealed_entry(bytes: &[u8]) -> Vec<u8> {
    let mut sealed = bytes.to_vec();
    if let Some((covered, checksum)) = sealed.get_mut(..entry::HEADER_BYTES).and_then(<[u8]>::split_last_chunk_mut) {
        *checksum = crc_fast::crc32_iscsi(covered).to_le_bytes();
    }
    sealed
}
