//! Times for any number of messages, in bounded memory.
//!
//! Messages share a bucket with those whose times are next to theirs. A narrow bucket fires at its last time, so never
//! early. When there are too many buckets, the distant ones are merged into wide ones that know no single time. Shortly
//! before its turn, a wide bucket's messages are reported as vague: they are to be read, and set again.

use std::collections::BTreeMap;

use tidelog_proto::Timestamp;

use crate::offset_set::OffsetSet;

/// The width of a narrow bucket, and so how late a time may fire.
const NARROW_MS: i64 = 10;

/// A merged bucket is this many times as far away as it is wide. A year then takes some 1,300 buckets, and a message
/// is read again three or four times at most.
const DISTANCE_PER_WIDTH: i64 = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Timers {
    /// By first time. They do not overlap.
    pub(super) buckets: BTreeMap<Timestamp, Bucket>,
    /// Nothing is to be done before this.
    next: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Bucket {
    pub(super) last: Timestamp,
    pub(super) offsets: OffsetSet,
}

impl Bucket {
    fn turn(&self, first: Timestamp) -> Timestamp {
        match self.last.0 - first.0 {
            ..NARROW_MS => self.last,
            width => Timestamp(first.0 - width),
        }
    }
}

impl Timers {
    pub(super) fn from_buckets(buckets: BTreeMap<Timestamp, Bucket>) -> Self {
        Self { next: buckets.iter().map(|(first, bucket)| bucket.turn(*first)).min(), buckets }
    }

    pub(super) fn set(&mut self, offset: u64, at: Timestamp) {
        let near = self.buckets.range(..=at).next_back();
        let first = near
            .filter(|(first, bucket)| at <= bucket.last || at.0 - first.0 < NARROW_MS)
            .map_or(at, |(first, _)| *first);
        let bucket = self.buckets.entry(first).or_insert_with(|| Bucket { last: at, offsets: OffsetSet::new() });
        bucket.last = bucket.last.max(at);
        bucket.offsets.insert(offset);
        self.next = self.next.into_iter().chain([bucket.turn(first)]).min();
    }

    /// Merges buckets if there are more than `most`.
    pub(super) fn shrink(&mut self, most: usize, now: Timestamp) {
        if self.buckets.len() <= most {
            return;
        }
        let mut merged = Vec::<(Timestamp, Bucket)>::new();
        for (first, bucket) in std::mem::take(&mut self.buckets) {
            match merged.last_mut() {
                Some((start, wide))
                    if bucket.last.0 - start.0 < NARROW_MS.max((start.0 - now.0) / DISTANCE_PER_WIDTH) =>
                {
                    wide.last = bucket.last;
                    wide.offsets |= bucket.offsets;
                    wide.offsets.optimize();
                }
                _ => merged.push((first, bucket)),
            }
        }
        *self = Self::from_buckets(merged.into_iter().collect());
    }

    /// Takes out the messages whose time has come, and those that have become vague.
    pub(super) fn take_due(&mut self, now: Timestamp) -> Option<[OffsetSet; 2]> {
        self.next.filter(|next| *next <= now)?;
        let mut taken = <[OffsetSet; 2]>::default();
        for (_, bucket) in self.buckets.extract_if(.., |first, bucket| bucket.turn(*first) <= now) {
            taken[usize::from(bucket.last > now)] |= bucket.offsets;
        }
        *self = Self::from_buckets(std::mem::take(&mut self.buckets));
        Some(taken)
    }

    /// Forgets the messages that are not among `wanted`.
    pub(super) fn retain(&mut self, wanted: &OffsetSet) {
        self.buckets.retain(|_, bucket| {
            bucket.offsets &= wanted;
            !bucket.offsets.is_empty()
        });
    }

    pub(super) fn next(&self) -> Option<Timestamp> {
        self.next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_year_of_scattered_times_fits_in_few_buckets_and_none_fires_early_or_late() {
        let time_of =
            |offset: u64| Timestamp(1 + (offset.wrapping_mul(0x9e37_79b9_7f4a_7c15) % (366 * 86_400_000)) as i64);
        let (mut timers, mut fired, mut reads) = (Timers::default(), 0, 0);
        let mut set_all = |timers: &mut Timers, offsets: OffsetSet, now| {
            reads += offsets.len();
            offsets.iter().for_each(|offset| timers.set(offset, time_of(offset)));
            timers.shrink(1_500, now);
            assert!(timers.buckets.len() <= 1_500);
        };
        set_all(&mut timers, (0..4_000).collect(), Timestamp(0));
        while let Some(now) = timers.next() {
            let [due, vague] = timers.take_due(now).unwrap();
            assert!(due.iter().all(|offset| (0..NARROW_MS).contains(&(now.0 - time_of(offset).0))));
            fired += due.len();
            set_all(&mut timers, vague, now);
        }
        assert!(fired == 4_000 && reads <= 4 * 4_000, "{fired} fired after {reads} reads");
    }
}
