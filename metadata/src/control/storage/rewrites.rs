//! When a partition's objects are worth writing again: to compact them, or to make one of many small ones.

use std::time::Duration;

use tidelog_proto::{LogKind, Offset, Timestamp, TopicSettings};

use super::claims::Job;
use crate::{Catalog, Object, Partition, Seal, Work};

/// This many small objects of one level make one of the next, so a byte is rewritten a few times at most.
const MERGE_WIDTH: usize = 8;

/// A compacted part up to this size is rewritten for any new segment. A larger one waits until there is half as much new.
const CHEAP_BYTES: u64 = 16 << 20;

/// However little is new, it is compacted after this long.
const LONGEST_UNCOMPACTED: Duration = Duration::from_secs(24 * 3600);

pub(super) enum Due {
    Now(Job),
    At(Timestamp),
    Never,
}

#[derive(Clone, Copy)]
struct Tiered {
    number: u64,
    seal: Seal,
    object: Object,
}

pub(super) fn due(catalog: &Catalog, partition: &Partition, settings: TopicSettings, now: Timestamp) -> Due {
    let log = catalog.log(partition.id, LogKind::Messages);
    let tiered: Vec<_> =
        log.map_while(|s| Some(Tiered { number: s.id.number, seal: s.seal?, object: s.object? })).collect();
    let compact_at =
        settings.compact.then(|| compaction_due(&tiered, partition.upkeep.compacted_to, settings)).flatten();
    let job = |work, run: &[Tiered]| Due::Now(Job { work, segments: run[0].number..=run[run.len() - 1].number });
    if compact_at.is_some_and(|due| due <= now) {
        return job(Work::Compact, &tiered);
    }
    match tiered.windows(MERGE_WIDTH).find(|run| is_worth_merging(run, settings)) {
        Some(run) => job(Work::Merge, run),
        None => compact_at.map_or(Due::Never, Due::At),
    }
}

fn compaction_due(tiered: &[Tiered], compacted_to: Offset, settings: TopicSettings) -> Option<Timestamp> {
    let (compacted, new) = tiered.split_at(tiered.partition_point(|segment| segment.seal.next_offset <= compacted_to));
    let [compacted_bytes, new_bytes] = [compacted, new].map(size_bytes);
    let for_new = new.first().map(|oldest| match compacted_bytes <= CHEAP_BYTES.max(2 * new_bytes) {
        true => Timestamp(i64::MIN),
        false => oldest.seal.appended_at.plus(LONGEST_UNCOMPACTED),
    });
    let graces = tiered.iter().filter_map(|segment| segment.object.oldest_tombstone);
    graces.map(|since| since.plus(settings.tombstone_grace)).chain(for_new).min()
}

fn is_worth_merging(run: &[Tiered], settings: TopicSettings) -> bool {
    let (oldest, newest) = (run[0], run[run.len() - 1]);
    let follows = |pair: &[Tiered]| pair[0].seal.next_offset == pair[1].seal.first_offset;
    // Retention removes whole segments, so a merge may delay it by an eighth at most.
    let time_span = newest.seal.appended_at.since(oldest.seal.appended_at);
    run.iter().all(|segment| segment.object.level == oldest.object.level)
        && run.windows(2).all(follows)
        && size_bytes(run) <= settings.roll_bytes()
        && settings.age_limit().is_none_or(|limit| time_span <= limit / 8)
}

fn size_bytes(segments: &[Tiered]) -> u64 {
    segments.iter().map(|segment| segment.seal.size_bytes).sum()
}
