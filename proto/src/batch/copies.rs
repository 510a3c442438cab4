//! Another cluster's batches, as a mirror stores them.

use bytes::{BufMut, BytesMut};

use super::{ATTRIBUTES_AT, BatchBuilder, COMPRESSION_BITS, TRANSACTIONAL, builder};
use crate::{Offset, Result, StoredBatch, Timestamp, limits};

impl StoredBatch {
    /// Its messages from offset `from` on, as plain batches without a producer and without gaps. As a rule that is one,
    /// with the same records. Those that have no timestamps are dated `now`.
    pub fn copies(self, from: Offset, now: Timestamp) -> Result<Vec<Self>> {
        let Self { first_offset, batch } = self;
        let batch = if batch.is_undated() { batch.dated(now) } else { batch };
        let (count, attributes) = (batch.message_count(), batch.attributes());
        let is_whole = first_offset >= from
            && count == batch.offset_span()
            && (1..=limits::REQUEST_MESSAGES).contains(&(count as usize));
        if is_whole && attributes & !(COMPRESSION_BITS | TRANSACTIONAL) == 0 {
            let mut bytes = BytesMut::from(batch.0);
            (&mut bytes[ATTRIBUTES_AT..]).put_u16(attributes & COMPRESSION_BITS);
            return Ok(vec![Self { first_offset, batch: builder::stamp(bytes, None) }]);
        }
        let mut runs = Vec::<(Offset, BatchBuilder)>::new();
        for record in batch.records()? {
            let (delta, mut message) = record?;
            let offset = first_offset + u64::from(delta);
            let goes_on = |(first, run): &mut (Offset, BatchBuilder)| {
                *first + u64::from(run.message_count()) == offset
                    && (run.message_count() as usize) < limits::REQUEST_MESSAGES
            };
            if offset >= from {
                let (first, mut run) = runs.pop_if(goes_on).unwrap_or((offset, BatchBuilder::default()));
                message.timestamp.take_if(|time| time.0 < 0);
                run.push(&message, now);
                runs.push((first, run));
            }
        }
        let compression = batch.compression()?;
        Ok(runs
            .into_iter()
            .map(|(first_offset, run)| Self { first_offset, batch: run.finish(compression, None) })
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::{Batch, Compression, ProducerStamp};
    use crate::{Message, ProducerId, Sequence};

    fn batch() -> Batch {
        let mut builder = BatchBuilder::default();
        (0..6)
            .for_each(|number| builder.push(&Message::new(number.to_string().repeat(100)), Timestamp(1_000 + number)));
        builder.finish(Compression::Zstd, Some(ProducerStamp { id: ProducerId(7), epoch: 1, sequence: Sequence(40) }))
    }

    /// The offsets and timestamps in each copy, all of which a broker takes.
    fn copied(batch: Batch, from: u64) -> Vec<Vec<(u64, i64)>> {
        let copies = StoredBatch { first_offset: Offset(10), batch }.copies(Offset(from), Timestamp(5)).unwrap();
        let messages = |copy: &StoredBatch| {
            assert!(
                Batch::parse(copy.batch.clone().into()).unwrap().validate().is_ok() && copy.batch.producer().is_none()
            );
            let messages = copy.messages(0, Offset(0)).unwrap().map(Result::unwrap);
            messages.map(|it| (it.offset.0, it.message.timestamp.unwrap().0)).collect()
        };
        copies.iter().map(messages).collect()
    }

    #[test]
    fn every_message_keeps_its_offset_and_its_time() {
        let whole = Vec::from_iter((0..6).map(|number| (10 + number, 1_000 + number as i64)));
        assert_eq!(copied(batch(), 3), [&whole[..]]);
        assert_eq!(copied(batch(), 14), [&whole[4..]]);
        let compacted = batch().compacted(|delta, _| [1, 2, 4].contains(&delta)).unwrap().unwrap();
        assert_eq!(copied(compacted, 0), [&whole[1..3], &whole[4..5]]);
        assert_eq!(copied(batch().appended_at(Timestamp(77)), 15), [[(15, 77)]]);
    }
}
