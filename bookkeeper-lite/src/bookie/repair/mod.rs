//! Healing: a bookie pulls from its peers whatever the catalog says that it should have.
//!
//! Nothing about a repair is stored but the entries themselves, so one that is interrupted resumes where the copy ends.
//! A bookie asks to join an ensemble only once its copy is complete and flushed, and drops a copy only on the word of a
//! catalog that it has just read from the leader.

mod duty;
mod planner;
#[cfg(test)]
mod tests;

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tidelog_metadata::{Command, MetadataClient, MetadataError, Report, Segment};
use tidelog_node::rate::RateLimit;
use tidelog_proto::entry::Entry;
use tidelog_proto::wire::bookie::v1::AppendResult;
use tidelog_proto::{EntryId, NodeId, Release, SegmentId};
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior};

use self::duty::{Duty, Local, Vacancy};
use self::planner::Planner;
use crate::bookie::BACKGROUND_BURST;
use crate::store::{Query, Source, Store, Unanswered};
use crate::{Bookies, ReadError, ReadFrom, ReadLimits};

/// Enough to keep the rate up with small segments, whose proposals then share a round trip.
const JOBS: usize = 8;
const STEP_BYTES: usize = 1 << 20;
const TICK: Duration = Duration::from_millis(500);

/// Why a job has to be tried again.
#[derive(Debug, thiserror::Error)]
enum Setback {
    #[error(transparent)]
    Peers(#[from] ReadError),
    #[error(transparent)]
    Metadata(#[from] MetadataError),
    #[error(transparent)]
    Disk(#[from] Unanswered),
    #[error("this bookie is read-only")]
    ReadOnly,
    #[error("the segment has been deleted or damaged meanwhile")]
    Overtaken,
}

pub(super) struct Repairer {
    planner: Planner,
    worker: Worker,
    report: watch::Sender<Report>,
}

struct Worker {
    me: NodeId,
    store: Store,
    metadata: MetadataClient,
    peers: Bookies,
    throttle: RateLimit,
}

impl Repairer {
    /// Takes stock, and puts the number of missing copies in the report.
    pub(super) fn new(
        peers: Bookies,
        me: NodeId,
        store: &Store,
        metadata: &MetadataClient,
        bytes_per_second: u64,
        report: &watch::Sender<Report>,
    ) -> Self {
        let planner = Planner::new(me, metadata.catalog(), &|segment: &_| inspect(store, segment), Instant::now());
        let throttle = RateLimit::new(bytes_per_second, BACKGROUND_BURST);
        report_missing(&planner, store.loss().is_some(), report);
        let worker = Worker { me, store: store.clone(), metadata: metadata.clone(), peers, throttle };
        Self { planner, worker, report: report.clone() }
    }

    pub(super) async fn run(self) {
        let Self { mut planner, worker, report } = self;
        let inspect = |segment: &Segment| inspect(&worker.store, segment);
        let (mut jobs, mut is_stuck, mut has_loss) = (FuturesUnordered::new(), false, false);
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let done = tokio::select! {
                biased;
                _ = ticks.tick() => None,
                Some(done) = jobs.next() => Some(done),
            };
            let now = Instant::now();
            planner.handle_catalog(worker.metadata.catalog(), &inspect, now);
            match done {
                Some((id, result)) => {
                    planner.handle_done(id, &inspect, now);
                    log(id, result, &mut is_stuck);
                }
                None => {
                    // In this order, a loss is counted until the segments that it leaves in doubt are.
                    has_loss = worker.store.loss().is_some();
                    worker.store.unsound_segments().into_iter().for_each(|id| planner.review(id, &inspect, now));
                }
            }
            while jobs.len() < JOBS
                && let Some((segment, duty)) = planner.poll_job(&inspect, now)
            {
                jobs.push(worker.carry_out(segment, duty));
            }
            is_stuck &= planner.has_work();
            report_missing(&planner, has_loss, &report);
        }
    }
}

/// A sealed segment that turns out to be complete is no longer in doubt.
fn inspect(store: &Store, segment: &Segment) -> Local {
    match (store.is_sound(segment.id), segment.seal) {
        (None, _) => Local::Nothing,
        (Some(true), None) => Local::Complete,
        (Some(_), Some(seal)) if store.vouch_for(segment.id, seal.end) => Local::Complete,
        _ => Local::Incomplete,
    }
}

fn report_missing(planner: &Planner, has_loss: bool, report: &watch::Sender<Report>) {
    let missing_copies = planner.missing_copies().max(has_loss.into());
    report.send_modify(|report| report.missing_copies = missing_copies);
}

/// Warns once for each spell of trouble, since thousands of segments usually share its cause.
fn log(segment: SegmentId, result: Result<(), Setback>, is_stuck: &mut bool) {
    match result {
        Err(error) if !std::mem::replace(is_stuck, true) => tracing::warn!(%segment, %error, "a repair has to wait"),
        Err(error) => tracing::debug!(%segment, %error, "a repair has to wait"),
        Ok(()) => {}
    }
}

impl Worker {
    async fn carry_out(&self, segment: Segment, duty: Duty) -> (SegmentId, Result<(), Setback>) {
        let result = match duty {
            Duty::CatchUp { end } => self.pull(&segment, end).await,
            Duty::Mend => self.mend(&segment).await,
            Duty::Join { vacancy, end, .. } => self.join(&segment, vacancy, end).await,
            Duty::Release => self.release(&segment).await,
        };
        (segment.id, result)
    }

    /// Only a seal tells where a copy in doubt must end, and an idle segment would not get one for a long time.
    async fn mend(&self, segment: &Segment) -> Result<(), Setback> {
        let pulled = self.pull(segment, self.store.stored_end(segment.id)).await;
        if self.store.is_sound(segment.id) == Some(false) && self.metadata.catalog().format() >= Release::FORMAT_2 {
            self.metadata.propose(Command::SealSoon { segment: segment.id }).await?;
        }
        pulled
    }

    async fn join(&self, segment: &Segment, vacancy: Vacancy, end: EntryId) -> Result<(), Setback> {
        // The other way round, the old member could drop its copy while this one is still short.
        self.pull(segment, end).await?;
        let catalog = self.metadata.catalog();
        // The pull may have taken long enough for the member to come back, or for another to join.
        if catalog.segment(segment.id).and_then(|current| duty::vacancy(&catalog, current)) == Some(vacancy) {
            let (segment, new) = (segment.id, self.me);
            let command = match vacancy {
                Vacancy::Of(old) => Command::ReplaceMember { segment, old, new },
                Vacancy::After(members) => Command::AddMember { segment, members, new },
            };
            self.metadata.propose(command).await?;
        }
        Ok(())
    }

    async fn release(&self, segment: &Segment) -> Result<(), Setback> {
        let catalog = self.metadata.sync().await?;
        let current = catalog.segment(segment.id);
        if current.and_then(|current| duty::duty(&catalog, self.me, current, inspect(&self.store, current)))
            == Some(Duty::Release)
        {
            self.store.drop_segment(segment.id);
        }
        Ok(())
    }

    /// Stores every entry before `end` that is absent or damaged here.
    async fn pull(&self, segment: &Segment, end: EntryId) -> Result<(), Setback> {
        let mut peers = segment.clone();
        peers.ensemble.retain(|member| *member != self.me);
        while let Some(missing) = self.store.first_missing(segment.id, end) {
            // A read that succeeds withdraws the suspicion, and may be the only cure where there are no peers.
            let mut entries =
                self.store.read(Query::entries(segment.id, missing.clone(), STEP_BYTES)).await.unwrap_or_default();
            let is_local = !entries.is_empty();
            if !is_local {
                if !self.store.status().writable {
                    return Err(Setback::ReadOnly);
                }
                let (from, limits) = (ReadFrom::Entry(missing.start), ReadLimits::bytes(STEP_BYTES));
                entries = self.peers.read_entries(&peers, from, missing.end, limits).await?;
            }
            self.throttle.pay(entries.iter().map(Entry::size_bytes).sum()).await;
            if !is_local {
                self.keep(segment.id, entries).await?;
            }
        }
        Ok(())
    }

    async fn keep(&self, segment: SegmentId, entries: Vec<Entry>) -> Result<(), Setback> {
        if self.metadata.catalog().is_segment_deleted(segment) {
            return Err(Setback::Overtaken);
        }
        let results =
            self.store.append(entries.into_iter().map(|entry| (entry, Source::Repair)).collect()).await.await?;
        match results.into_iter().find(|result| *result != AppendResult::Stored) {
            None => Ok(()),
            Some(AppendResult::ReadOnly) => Err(Setback::ReadOnly),
            Some(_) => Err(Setback::Overtaken),
        }
    }
}
