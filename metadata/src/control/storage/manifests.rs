//! Which segments move from the catalog into a manifest, and back.
//!
//! The catalog keeps both ends of a log: the newest segments, which may still be merged, and the oldest few, so that
//! retention can take them without the store. Those between are *archived*. When retention has used up the oldest, the
//! next are *recalled*.

use tidelog_proto::{ClaimId, LogKind, PartitionId, Release, Timestamp, TopicSettings};

use super::claims::Job;
use super::{retention, rewrites};
use crate::control::conflict;
use crate::{Catalog, Change, Manifest, Object, Partition, Recalled, Refusal, Seal, Segment, Work};

/// So many of a log's oldest segments are kept out of manifests.
const OLDEST: usize = 4;

/// A manifest is written for no fewer new segments than the first, and no more than the second.
const ARCHIVED_AT_ONCE: (usize, usize) = (4, 4_096);

/// A manifest that is in the way: of retention, because nothing older is left, or of compaction.
pub(super) fn recall_due(catalog: &Catalog, partition: &Partition, settings: TopicSettings) -> Option<Job> {
    let manifest = catalog.manifests(partition.id).next()?;
    let older = || catalog.log(partition.id, LogKind::Messages).take_while(|it| it.id < manifest.id);
    let is_compacted = |it: &Segment| it.seal.is_some_and(|seal| seal.next_offset <= partition.upkeep.compacted_to);
    let is_next = settings.compact && older().all(is_compacted);
    (older().next().is_none() || is_next)
        .then_some(Job { work: Work::Recall, segments: manifest.id.number..=manifest.id.number })
}

/// Segments that will not change any more, after the manifest that they go on from, if there is one.
pub(super) fn archive_due(catalog: &Catalog, partition: &Partition, settings: TopicSettings) -> Option<Job> {
    if settings.compact || catalog.format() < Release::FORMAT_2 {
        return None;
    }
    let tiered: Vec<_> = catalog.log(partition.id, LogKind::Messages).take_while(|it| it.is_tiered()).collect();
    // Counting the messages of a compacted segment takes its object.
    let was_compacted = |it: &Segment| it.seal.is_some_and(|seal| seal.first_offset < partition.upkeep.compacted_to);
    let stays = |(place, it): &(usize, &&Segment)| it.manifest().is_none() && (*place < OLDEST || was_compacted(it));
    let first = tiered.iter().enumerate().take_while(stays).count();
    let between = tiered.get(first..tiered.len().saturating_sub(rewrites::mergeable(&tiered, settings).max(1)))?;

    let mut runs = between.chunk_by(|earlier, later| later.follows(earlier) && later.manifest().is_none());
    let run = runs.find(|run| run.iter().filter(|it| it.manifest().is_none()).count() >= ARCHIVED_AT_ONCE.0)?;
    let last = run[run.len().min(ARCHIVED_AT_ONCE.1) - 1];
    Some(Job { work: Work::Archive, segments: run[0].id.number..=last.id.number })
}

/// Ends a claim to recall segments, and takes as many of those that it offers as are needed.
pub(in crate::control) fn recall(
    draft: &mut Catalog,
    claim: ClaimId,
    mut offered: Recalled,
    now: Timestamp,
) -> Result<(), Refusal> {
    let Some(id) = draft.claim(claim).map(|claim| claim.partition) else { return Ok(()) };
    let mut trial = draft.clone();
    take_out(&mut trial, id, &offered)?;
    if !draft.settings_of(id).is_some_and(|settings| settings.compact) {
        retention::expire(&mut trial, id, now);
        let expired = offered.segments.iter().take_while(|it| trial.segment(it.id).is_none()).count();
        offered.segments.truncate(expired + OLDEST);
    }
    take_out(draft, id, &offered).map(|()| draft.apply(Change::ClaimRemoved(claim)))
}

/// Puts a manifest's oldest segments back into the catalog, if it still begins with them.
pub(in crate::control) fn take_out(draft: &mut Catalog, id: PartitionId, recalled: &Recalled) -> Result<(), Refusal> {
    let Recalled { manifest: written_by, segments } = recalled;
    let found = draft.manifests(id).find(|it| it.object.is_some_and(|object| object.claim == *written_by));
    let rest = found.and_then(|manifest| without(manifest, segments));
    let rest = rest.ok_or_else(|| conflict("the manifest has changed since it was read".to_owned()))?;
    rest.into_iter().chain(segments.iter().cloned()).for_each(|segment| draft.apply(Change::Segment(segment)));
    Ok(())
}

/// What is left of a manifest without its `oldest` segments, unless those are not its oldest.
fn without(whole: &Segment, oldest: &[Segment]) -> Option<Option<Segment>> {
    let (seal, object, manifest, last) = (whole.seal?, whole.object?, whole.manifest()?, oldest.last()?);
    if oldest.iter().any(|it| it.manifest().is_some()) {
        return None;
    }
    if whole.is_made_of(oldest) {
        return Some(None);
    }
    let less = |total: u64, part: fn(&Segment) -> u64| total.checked_sub(oldest.iter().map(part).sum());
    let (first_segment, objects) = (last.id.number + 1, less(manifest.objects, Segment::objects)?);
    let manifest = Some(Manifest { first_segment, objects, ..manifest });
    let object = Object { size_bytes: less(object.size_bytes, Segment::tiered_bytes)?, manifest, ..object };
    let size_bytes = less(seal.size_bytes, |it| it.seal.unwrap_or_default().size_bytes)?;
    let seal = Seal { first_offset: last.seal?.next_offset, size_bytes, ..seal };
    let rest = Segment { seal: Some(seal), object: Some(object), ..whole.clone() };
    whole.is_made_of(&[oldest, std::slice::from_ref(&rest)].concat()).then_some(Some(rest))
}
