//! When to carry out which duty. Catalogs, findings and the time go in, and jobs come out; it does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::{Catalog, Change, Node, NodeRole, Segment};
use tidelog_proto::{LogKind, NodeId, SegmentId};
use tokio::time::Instant;

use super::duty::{self, Duty, Local, Vacancy};
use crate::timing;

/// A segment is sealed once a majority has it, so the last appends may still be on their way here.
pub(super) const SEAL_GRACE: Duration = Duration::from_secs(1);

const FIRST_RETRY: Duration = Duration::from_millis(500);

/// Tells what is here of a segment.
pub(super) trait Inspect: Fn(&Segment) -> Local {}

impl<F: Fn(&Segment) -> Local> Inspect for F {}

struct Planned {
    duty: Duty,
    /// `None` while it runs.
    due: Option<Instant>,
    failures: u32,
}

pub(super) struct Planner {
    me: NodeId,
    catalog: Arc<Catalog>,
    planned: BTreeMap<SegmentId, Planned>,
    queue: BTreeSet<(Instant, SegmentId)>,
    /// The copies that this bookie should have and lacks, other than those within [`SEAL_GRACE`].
    missing: BTreeSet<SegmentId>,
    /// The places that this bookie has asked for. While one is unfilled, the request may yet commit.
    proposed: BTreeMap<SegmentId, Vec<Vacancy>>,
    /// When a first choice last joined an ensemble.
    last_progress: Instant,
}

impl Planner {
    pub(super) fn new(me: NodeId, catalog: Arc<Catalog>, inspect: &impl Inspect, now: Instant) -> Self {
        let (planned, queue, missing, proposed) = Default::default();
        let mut planner = Self { me, catalog, planned, queue, missing, proposed, last_progress: now };
        planner.review_all(inspect, now);
        planner
    }

    pub(super) fn missing_copies(&self) -> u64 {
        self.missing.len() as u64
    }

    pub(super) fn has_work(&self) -> bool {
        !self.planned.is_empty()
    }

    pub(super) fn handle_catalog(&mut self, catalog: Arc<Catalog>, inspect: &impl Inspect, now: Instant) {
        let earlier = std::mem::replace(&mut self.catalog, catalog.clone());
        let standing = |node: &Node| (node.up, node.lost, node.leaving, node.writable, node.zone.clone());
        let mut all_changed = catalog.format() != earlier.format();
        for change in catalog.changes_since(&earlier) {
            match change {
                Change::Segment(segment) => {
                    if first_choice(&earlier, segment.id).is_some_and(|first| segment.ensemble.contains(&first)) {
                        self.last_progress = now;
                    }
                    self.plan(segment.id, inspect, now, SEAL_GRACE);
                }
                Change::SegmentRemoved(id) => self.review(id, inspect, now),
                Change::Topic(topic)
                    if earlier.topic(topic.id).is_some_and(|was| was.settings.replicas != topic.settings.replicas) =>
                {
                    let logs = topic.partitions.iter().flat_map(|id| LogKind::ALL.map(|log| catalog.log(*id, log)));
                    logs.flatten().for_each(|segment| self.review(segment.id, inspect, now));
                }
                Change::Node(node) if node.role == NodeRole::Bookie => {
                    all_changed |= earlier.node(node.id).map(standing) != Some(standing(&node));
                }
                _ => {}
            }
        }
        if all_changed {
            self.review_all(inspect, now);
        }
    }

    /// Looks at a segment again, after something has happened to its local copy.
    pub(super) fn review(&mut self, id: SegmentId, inspect: &impl Inspect, now: Instant) {
        self.plan(id, inspect, now, Duration::ZERO);
    }

    fn review_all(&mut self, inspect: &impl Inspect, now: Instant) {
        self.catalog.clone().segments_on_bookies().for_each(|segment| self.review(segment.id, inspect, now));
    }

    /// The next job that is due. [`Self::handle_done`] must follow, and the segment gets no other job until then.
    pub(super) fn poll_job(&mut self, inspect: &impl Inspect, now: Instant) -> Option<(Segment, Duty)> {
        while let Some((due, id)) = self.queue.first().copied().filter(|(due, _)| *due <= now) {
            self.review(id, inspect, now);
            let Some(planned) = self.planned.get_mut(&id).filter(|planned| planned.due == Some(due)) else { continue };
            self.queue.remove(&(due, id));
            planned.due = None;
            let duty = planned.duty;
            match duty {
                Duty::Join { rank, .. } if now < self.last_progress + timing::STEP_IN_AFTER * rank => {
                    self.schedule(id, self.last_progress + timing::STEP_IN_AFTER * rank);
                    continue;
                }
                Duty::Join { vacancy, .. } => {
                    let proposed = self.proposed.entry(id).or_default();
                    proposed.extend(Some(vacancy).filter(|vacancy| !proposed.contains(vacancy)));
                }
                _ => {}
            }
            return self.catalog.segment(id).map(|segment| (segment.clone(), duty));
        }
        None
    }

    /// A job has ended. If its duty still stands, it has failed, and is tried again after a pause.
    pub(super) fn handle_done(&mut self, id: SegmentId, inspect: &impl Inspect, now: Instant) {
        let planned = self.planned.get_mut(&id).expect("a running job stays planned");
        let pause = FIRST_RETRY.saturating_mul(1 << planned.failures.min(16)).min(timing::LONGEST_RETRY);
        planned.failures += 1;
        self.schedule(id, now + pause);
        self.review(id, inspect, now);
    }

    fn plan(&mut self, id: SegmentId, inspect: &impl Inspect, now: Instant, grace: Duration) {
        let current = self.planned.get(&id).map(|planned| (planned.duty, planned.due));
        let duty = match current {
            Some((_, None)) => return,
            _ => self.duty(id, inspect),
        };
        match duty {
            Some(Duty::CatchUp { .. } | Duty::Mend) => self.missing.extend(grace.is_zero().then_some(id)),
            _ => drop(self.missing.remove(&id)),
        }
        if duty == current.map(|(duty, _)| duty) {
            return;
        }
        if let Some((_, Some(due))) = current {
            self.queue.remove(&(due, id));
            self.planned.remove(&id);
        }
        let Some(duty) = duty else { return };
        let delay = match duty {
            Duty::CatchUp { .. } | Duty::Mend => grace,
            Duty::Join { rank, .. } => timing::STEP_IN_AFTER * rank,
            Duty::Release => timing::RELEASE_AFTER,
        };
        self.planned.insert(id, Planned { duty, due: None, failures: 0 });
        self.schedule(id, now + delay);
    }

    fn duty(&mut self, id: SegmentId, inspect: &impl Inspect) -> Option<Duty> {
        let segment = self.catalog.segment(id);
        let is_unfilled = |vacancy: &Vacancy| segment.is_some_and(|segment| vacancy.is_unfilled(segment));
        if self.proposed.get(&id).is_some_and(|proposed| !proposed.iter().any(is_unfilled)) {
            self.proposed.remove(&id);
        }
        let local = inspect(segment?);
        let may_be_counted = local == Local::Complete && self.proposed.contains_key(&id);
        duty::duty(&self.catalog, self.me, segment?, local).filter(|duty| !(*duty == Duty::Release && may_be_counted))
    }

    fn schedule(&mut self, id: SegmentId, due: Instant) {
        self.planned.entry(id).and_modify(|planned| planned.due = Some(due));
        self.queue.insert((due, id));
    }
}

fn first_choice(catalog: &Catalog, id: SegmentId) -> Option<NodeId> {
    let segment = catalog.segment(id)?;
    duty::successors(catalog, segment, duty::vacancy(catalog, segment)?).first().copied()
}
