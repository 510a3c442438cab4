//! Decides what becomes of sealed segments: which are uploaded, merged, compacted, archived or removed, and by whom.
//!
//! A partition is looked at when its records have changed or a time that it waits for has come, so an idle cluster
//! costs nothing however many partitions it has. A new leader looks at each once.

pub(super) mod aside;
mod carriers;
pub(super) mod claims;
pub(super) mod manifests;
mod retention;
mod rewrites;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tidelog_proto::{LogKind, NodeId, PartitionId, Release, SegmentId, Timestamp, TopicId};

use self::claims::{Job, Lane};
pub(super) use self::retention::move_start;
use self::rewrites::Due;
use super::{conflict, topic_deleted};
use crate::{Catalog, Change, Claim, Node, NodeRole, Refusal, Store, Work};

/// Bounds a round. Each is a tenth of a second, so a partition of 10,000 waits a second at most.
const LOOKS_PER_ROUND: usize = 1_000;
const RETRIES_PER_ROUND: usize = 200;

/// The pause after a partition's first failure. It doubles with each that follows, up to the longest.
const PAUSE_AFTER_UPLOAD: Duration = Duration::from_secs(1);
const PAUSE_AFTER_REWRITE: Duration = Duration::from_secs(10);
const LONGEST_UPLOAD_PAUSE: Duration = Duration::from_secs(8);
const LONGEST_REWRITE_PAUSE: Duration = Duration::from_secs(3600);

/// The leader's memory of what needs looking at.
#[derive(Default)]
pub(super) struct StorageManager {
    seen: Catalog,
    /// The claims as of the last look. One may come and go without `seen` showing it.
    claims: Vec<Claim>,
    changed: Queue,
    /// Partitions with work that no bookie could take.
    waiting: Queue,
    alarms: BTreeSet<(Timestamp, PartitionId)>,
    /// The partitions whose last claim in a lane has failed.
    pauses: BTreeMap<(PartitionId, Lane), Pause>,
    upload_failed_at: Option<Timestamp>,
    /// The most that each bookie has had free since it last caused seals.
    free_bytes: BTreeMap<NodeId, u64>,
    unused_carriers: carriers::Unused,
}

#[derive(Clone, Copy)]
struct Pause {
    since: Timestamp,
    length: Duration,
}

impl Pause {
    fn lasts(&self, now: Timestamp) -> bool {
        now < self.since.plus(self.length)
    }
}

/// First in, first out, and each partition once.
#[derive(Default)]
struct Queue {
    order: VecDeque<PartitionId>,
    queued: BTreeSet<PartitionId>,
}

impl Queue {
    fn push(&mut self, id: PartitionId) {
        if self.queued.insert(id) {
            self.order.push_back(id);
        }
    }

    fn take(&mut self, most: usize) -> Vec<PartitionId> {
        let taken = self.order.drain(..most.min(self.order.len()));
        taken.inspect(|id| _ = self.queued.remove(id)).collect()
    }
}

impl StorageManager {
    pub(super) fn run(&mut self, draft: &mut Catalog, now: Timestamp) {
        claims::revoke_stale(draft);
        self.notice_changes(draft);
        for ended in self.claims.iter().filter(|claim| draft.claim(claim.id).is_none()) {
            self.changed.push(ended.partition);
        }
        while let Some(&(_, id)) = self.alarms.first().filter(|(at, _)| *at <= now) {
            self.alarms.pop_first();
            self.changed.push(id);
        }
        // A failure is remembered for as long as its retry is under way.
        self.pauses.retain(|&(id, lane), pause| {
            let is_retry = |claim: &Claim| claim.partition == id && Lane::of(claim.work) == lane;
            let is_waiting = self.changed.queued.contains(&id) || self.waiting.queued.contains(&id);
            let stays = pause.lasts(now) || is_waiting || draft.claims().any(is_retry);
            if !stays {
                self.changed.push(id);
            }
            stays && draft.partition(id).is_some()
        });
        for id in [self.waiting.take(RETRIES_PER_ROUND), self.changed.take(LOOKS_PER_ROUND)].concat() {
            let due = [
                retention::expire(draft, id, now),
                self.grant_work(draft, id, now),
                self.unused_carriers.remove_due(draft, id, now),
            ];
            self.alarms.extend(due.into_iter().flatten().min().map(|at| (at, id)));
        }
        self.claims = draft.claims().cloned().collect();
        // The work that failed may have gone with its topic.
        if self.claims.is_empty() && self.pauses.is_empty() && self.waiting.queued.is_empty() {
            draft.apply(Change::Store(Store { problem: String::new(), ..draft.store().clone() }));
        }
    }

    pub(super) fn handle_failure(&mut self, claim: &Claim, now: Timestamp) {
        let lane = Lane::of(claim.work);
        let (first, longest) = match lane {
            Lane::Uploads | Lane::Manifests => (PAUSE_AFTER_UPLOAD, LONGEST_UPLOAD_PAUSE),
            Lane::Rewrites => (PAUSE_AFTER_REWRITE, LONGEST_REWRITE_PAUSE),
        };
        let length = self.pauses.get(&(claim.partition, lane)).map_or(first, |last| longest.min(last.length * 2));
        self.pauses.insert((claim.partition, lane), Pause { since: now, length });
        self.alarms.insert((now.plus(length), claim.partition));
        self.upload_failed_at = (lane != Lane::Rewrites).then_some(now).or(self.upload_failed_at);
    }

    fn is_paused(&self, id: PartitionId, lane: Lane, now: Timestamp) -> bool {
        self.pauses.get(&(id, lane)).is_some_and(|pause| pause.lasts(now))
    }

    fn notice_changes(&mut self, draft: &mut Catalog) {
        let (earlier, later) = (std::mem::replace(&mut self.seen, draft.clone()), draft.clone());
        for change in later.changes_since(&earlier) {
            match change {
                Change::Partition(partition) => self.changed.push(partition.id),
                Change::Segment(segment) if segment.seal.is_some() => self.changed.push(segment.id.partition),
                Change::Topic(topic) => topic.partitions.iter().for_each(|id| self.changed.push(*id)),
                Change::Floor((id, _), _) | Change::FloorRemoved((id, _)) => self.changed.push(id),
                Change::Subscription(now)
                    if earlier.subscription(now.key).is_some_and(|was| was.settings != now.settings) =>
                {
                    self.notice_topic(&later, now.key.0);
                }
                // A floor at zero has no record, and held its partition back all the same.
                Change::SubscriptionRemoved((topic, _)) => self.notice_topic(&later, topic),
                Change::Counters(_) if later.format() != earlier.format() => {
                    later.partitions().for_each(|partition| self.changed.push(partition.id));
                }
                Change::Store(store) if store.url != earlier.store().url => {
                    later.partitions().for_each(|partition| self.changed.push(partition.id));
                }
                Change::Node(node) if node.role == NodeRole::Bookie => self.relieve(draft, &node),
                Change::NodeRemoved(id) => drop(self.free_bytes.remove(&id)),
                _ => {}
            }
        }
    }

    fn notice_topic(&mut self, catalog: &Catalog, id: TopicId) {
        catalog.kept_topic(id).into_iter().flat_map(|topic| &topic.partitions).for_each(|id| self.changed.push(*id));
    }

    /// Has a bookie's open segments sealed whenever an eighth of its free space has gone, since tiering, retention and
    /// `drop_settled` free only sealed ones.
    fn relieve(&mut self, draft: &mut Catalog, bookie: &Node) {
        let most = self.free_bytes.entry(bookie.id).or_default();
        *most = bookie.free_bytes.max(*most);
        if bookie.writable && bookie.free_bytes >= *most - *most / 8 {
            return;
        }
        *most = bookie.free_bytes;
        let before = draft.clone();
        for partition in before.partitions() {
            let newest = before.log(partition.id, LogKind::Messages).next_back();
            if newest.is_some_and(|segment| segment.ensemble.contains(&bookie.id)) {
                ask_for_seal(draft, partition.id);
            }
        }
    }

    /// Grants what is due in one partition, and returns when more will be if nothing changes.
    fn grant_work(&mut self, draft: &mut Catalog, id: PartitionId, now: Timestamp) -> Option<Timestamp> {
        let before = draft.clone();
        let (partition, settings) = (before.partition(id)?, before.settings_of(id)?);
        // Without a store, only compaction has a use for objects.
        if before.store().url.is_empty() && !(settings.compact && before.format() >= Release::FORMAT_2) {
            return None;
        }
        let is_wary = self.upload_failed_at.is_some_and(|since| Pause { since, length: PAUSE_AFTER_UPLOAD }.lasts(now));
        let held: Vec<_> = before.claims().filter(|claim| claim.partition == id).collect();
        if !self.is_paused(id, Lane::Uploads, now) {
            let untiered = before.log(id, LogKind::Messages).filter(|s| s.seal.is_some() && s.object.is_none());
            let covered = untiered.map(|segment| segment.id.number).take_while(|n| *n < partition.upkeep.covered);
            let mut unclaimed = covered.filter(|number| !held.iter().any(|claim| claim.segments.contains(number)));
            if !unclaimed.all(|n| claims::grant(draft, id, Job { work: Work::Upload, segments: n..=n }, now, is_wary)) {
                self.waiting.push(id);
            }
        }
        if held.iter().any(|claim| claim.work != Work::Upload) {
            return None;
        }
        let (rewrite, again_at) = match rewrites::due(&before, partition, settings, now) {
            Due::Now(job) => (Some(job), None),
            Due::At(time) => (None, Some(time)),
            Due::Never => (None, None),
        };
        let recall = manifests::recall_due(&before, partition, settings);
        let (aside, transfer) = (aside::due(&before, id, now), carriers::transfer_due(&before, id));
        let jobs = [recall, aside, transfer, rewrite, manifests::archive_due(&before, partition, settings)];
        if let Some(job) = jobs.into_iter().flatten().find(|job| !self.is_paused(id, Lane::of(job.work), now))
            && !claims::grant(draft, id, job, now, is_wary)
        {
            self.waiting.push(id);
        }
        again_at
    }
}

pub(super) fn set_store(draft: &mut Catalog, url: String) -> Result<(), Refusal> {
    let store = draft.store().clone();
    if !store.url.is_empty() && store.url != url {
        return Err(conflict(format!("the cluster's object store is {}, not {url}; correct --store", store.url)));
    }
    draft.apply(Change::Store(Store { url, ..store }));
    Ok(())
}

pub(super) fn seal_now(draft: &mut Catalog, id: TopicId) -> Result<(), Refusal> {
    let topic = draft.topic(id).ok_or_else(topic_deleted)?;
    topic.clone().partitions.iter().for_each(|partition| ask_for_seal(draft, *partition));
    Ok(())
}

fn ask_for_seal(draft: &mut Catalog, id: PartitionId) {
    let newest = draft.log(id, LogKind::Messages).next_back().map(|segment| segment.id);
    newest.into_iter().for_each(|segment| seal_soon(draft, segment));
}

pub(super) fn seal_soon(draft: &mut Catalog, id: SegmentId) {
    let is_open = draft.segment(id).is_some_and(|segment| segment.seal.is_none());
    let Some(mut partition) = draft.partition(id.partition).filter(|_| is_open).cloned() else { return };
    let seal_before = match id.log {
        LogKind::Messages => &mut partition.upkeep.seal_before,
        LogKind::Queues => &mut partition.upkeep.seal_queues_before,
        // Their segments are open for seconds at most.
        LogKind::State | LogKind::Objects => return,
    };
    *seal_before = (id.number + 1).max(*seal_before);
    draft.apply(Change::Partition(partition));
}
