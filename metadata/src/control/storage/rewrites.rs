//! When a partition's objects are worth writing again: to compact them, or to make one of many small ones.

use std::time::Duration;

use tidelog_proto::{LogKind, Offset, Timestamp, TopicSettings};

use super::claims::Job;
use crate::{Catalog, NodeRole, Object, Partition, Seal, Segment, Store, Work};

/// This many small objects of one level make one of the next, so a byte is rewritten a few times at most.
const MERGE_WIDTH: usize = 8;

/// A compacted part up to this size is rewritten for any new segment, unless its topic asks for more patience than most.
const CHEAP_BYTES: u64 = 16 << 20;

/// However little is new, it is compacted this long after its seal, unless its topic has a deadline.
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
    ages_from: Timestamp,
    object: Object,
}

impl Tiered {
    fn of(segment: &Segment) -> Option<Self> {
        let (seal, object) = segment.seal.zip(segment.object)?;
        Some(Self { number: segment.id.number, seal, ages_from: segment.ages_from()?, object })
    }
}

pub(super) fn due(catalog: &Catalog, partition: &Partition, settings: TopicSettings, now: Timestamp) -> Due {
    let tiered: Vec<_> = catalog.log(partition.id, LogKind::Messages).map_while(Tiered::of).collect();
    // A subscription is owed every value of a key. A floor that rises brings the partition up for another look.
    let is_settled = |segment: &Tiered| catalog.holding_back(partition.id, segment.seal.next_offset).next().is_none();
    let is_ready = |segment: &&Tiered| settings.compact && segment.object.manifest.is_none() && is_settled(segment);
    let ready = &tiered[..tiered.iter().take_while(is_ready).count()];
    let ripe_at = |segment: &Tiered| segment.ages_from.plus(settings.compaction_delay);
    let is_ripe = |segment: &&Tiered| settings.compaction_delay.is_zero() || ripe_at(segment) <= now;
    let (compactable, young) = ready.split_at(ready.iter().take_while(is_ripe).count());
    let compact_at = compaction_due(compactable, partition.upkeep.compacted_to, settings);
    let job = |work, run: &[Tiered]| Due::Now(Job { work, segments: run[0].number..=run[run.len() - 1].number });
    if compact_at.is_some_and(|due| due <= now) {
        return job(Work::Compact, compactable);
    }
    let room_bytes = room_for_a_merge(catalog);
    match tiered.windows(MERGE_WIDTH).find(|run| is_worth_merging(run, settings) && size_bytes(run) <= room_bytes) {
        Some(run) => job(Work::Merge, run),
        None => compact_at.into_iter().chain(young.first().map(ripe_at)).min().map_or(Due::Never, Due::At),
    }
}

/// How many of the newest `tiered` segments may yet become part of a merge.
pub(super) fn mergeable(tiered: &[&Segment], settings: TopicSettings) -> usize {
    let newest_first = || tiered.iter().rev().map_while(|segment| Tiered::of(segment));
    let (newest, mut total_bytes) = (newest_first().next().map(|it| it.ages_from).unwrap_or_default(), 0);
    let may_merge = |segment: &Tiered| {
        total_bytes += segment.seal.size_bytes;
        segment.object.manifest.is_none()
            && total_bytes.max(MERGE_WIDTH as u64 * segment.seal.size_bytes) <= settings.roll_bytes()
            && settings.age_limit().is_none_or(|limit| newest.since(segment.ages_from) <= limit / 8)
    };
    newest_first().take_while(may_merge).count()
}

fn compaction_due(tiered: &[Tiered], compacted_to: Offset, settings: TopicSettings) -> Option<Timestamp> {
    let (compacted, new) = tiered.split_at(tiered.partition_point(|segment| segment.seal.next_offset <= compacted_to));
    let [compacted_bytes, new_bytes] = [compacted, new].map(size_bytes);
    let is_cheap = compacted_bytes <= CHEAP_BYTES && settings.dirty_percent <= TopicSettings::default().dirty_percent;
    let is_dirty = 100 * new_bytes >= u64::from(settings.dirty_percent) * (compacted_bytes + new_bytes);
    // A segment's first message is as old as the segment was at its seal.
    let patience = settings.compacts_within().map_or(LONGEST_UNCOMPACTED, |it| it.saturating_sub(settings.roll_age()));
    let for_new = new
        .first()
        .map(|oldest| if is_cheap || is_dirty { Timestamp(i64::MIN) } else { oldest.ages_from.plus(patience) });
    let graces = tiered.iter().filter_map(|segment| segment.object.oldest_tombstone);
    graces.map(|since| since.plus(settings.tombstone_grace)).chain(for_new).min()
}

fn is_worth_merging(run: &[Tiered], settings: TopicSettings) -> bool {
    let (oldest, newest) = (run[0], run[run.len() - 1]);
    let follows = |pair: &[Tiered]| pair[0].seal.next_offset == pair[1].seal.first_offset;
    // Retention removes whole segments, so a merge may delay it by an eighth at most.
    let time_span = newest.ages_from.since(oldest.ages_from);
    run.iter().all(|segment| segment.object.level == oldest.object.level && segment.object.manifest.is_none())
        && run.windows(2).all(follows)
        && size_bytes(run) <= settings.roll_bytes()
        && settings.age_limit().is_none_or(|limit| time_span <= limit / 8)
        // The merged segment is as young as its newest part, and would put the compaction of the others off.
        && (!settings.compact || settings.compaction_delay.is_zero())
}

/// A merge stores its messages twice for a while, which counts where objects take the bookies' space: without a
/// store, and with that of `tidelog dev`.
fn room_for_a_merge(catalog: &Catalog) -> u64 {
    if !["", Store::OWN_FOLDER].contains(&catalog.store().url.as_str()) {
        return u64::MAX;
    }
    catalog.nodes(NodeRole::Bookie).map(|bookie| bookie.free_bytes / 4).max().unwrap_or(0)
}

fn size_bytes(segments: &[Tiered]) -> u64 {
    segments.iter().map(|segment| segment.seal.size_bytes).sum()
}
