//! Sets of offsets, and their stored form.

use std::ops::Range;

use bytes::Bytes;
use tidelog_proto::{Error, ErrorCode, Offset, Result};

/// A run costs a few bytes however long it is, and no offset more than two.
pub(crate) type OffsetSet = roaring::RoaringTreemap;

pub(crate) fn encode(set: &OffsetSet) -> Bytes {
    if set.is_empty() {
        return Bytes::new();
    }
    let (mut set, mut bytes) = (set.clone(), Vec::new());
    set.optimize();
    set.serialize_into(&mut bytes).expect("a vector grows");
    bytes.into()
}

pub(crate) fn decode(bytes: &[u8]) -> Result<OffsetSet> {
    if bytes.is_empty() {
        return Ok(OffsetSet::new());
    }
    let unreadable = |error| Error::new(ErrorCode::DataDamaged, format!("a set of offsets is unreadable: {error}"));
    OffsetSet::deserialize_from(bytes).map_err(unreadable)
}

pub(crate) fn of_range(range: Range<u64>) -> OffsetSet {
    let mut set = OffsetSet::new();
    set.insert_range(range);
    set
}

pub(crate) fn of_runs(runs: impl IntoIterator<Item = Range<u64>>) -> OffsetSet {
    let mut set = OffsetSet::new();
    for run in runs {
        _ = if run.end == run.start + 1 { set.insert(run.start).into() } else { set.insert_range(run) };
    }
    set
}

/// The members, as runs of consecutive ones.
pub(crate) fn runs(set: &OffsetSet) -> impl Iterator<Item = Range<u64>> {
    set.bitmaps().flat_map(|(high, bitmap)| {
        let (base, mut members) = (u64::from(high) << u32::BITS, bitmap.iter());
        let run =
            move || members.next_range().map(|run| base + u64::from(*run.start())..base + u64::from(*run.end()) + 1);
        std::iter::from_fn(run)
    })
}

/// The members from `first` on, in order.
pub(crate) fn starting_at(set: &OffsetSet, first: u64) -> impl Iterator<Item = u64> {
    let mut members = set.iter();
    members.advance_to(first);
    members
}

/// The members before `end`.
pub(crate) fn before(set: &OffsetSet, end: u64) -> OffsetSet {
    let mut part = set.clone();
    part.remove_range(end..);
    part
}

/// The members within `range`.
pub(crate) fn within(set: &OffsetSet, range: Range<u64>) -> OffsetSet {
    let mut part = before(set, range.end);
    part.remove_range(..range.start);
    part
}

/// How many members are before `end`.
pub(crate) fn count_before(set: &OffsetSet, end: u64) -> u64 {
    end.checked_sub(1).map_or(0, |last| set.rank(last))
}

/// How many of `offsets` are members.
pub(crate) fn count(set: &OffsetSet, offsets: &Range<Offset>) -> u64 {
    count_before(set, offsets.end.0).saturating_sub(count_before(set, offsets.start.0))
}

/// The first offset from `first` on that is no member.
pub(crate) fn first_outside(set: &OffsetSet, first: Offset) -> Offset {
    first + starting_at(set, first.0).zip(first.0..).take_while(|(member, offset)| member == offset).count() as u64
}
