//! A queue at work: its state machine under a lock, and the chores that nobody asks for.
//!
//! Every use first brings the machine up to date with the partition's end, the catalog and the clock, in that order: the
//! catalog is then at least as new as the messages. Afterwards it tells whoever must know.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_env::backoff::Backoff;
use tidelog_metadata::{Catalog, NodeRole, Partition, Subscription, SubscriptionKey, Topic};
use tidelog_proto::wire::state::v1::QueueRecord;
use tidelog_proto::{ErrorCode, LogKind, NodeId, Offset, Release, Result, Timestamp, TransactionId};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::Hub;
use super::host::Host;
use super::length::Ages;
use super::letters::Progress;
use super::machine::{Capacity, Compaction, Gate, Log, Queue, Terms};
use super::reader::{Audience, Sieve};
use crate::metrics::Meter;
use crate::partition::{Watcher, moved};

pub(super) const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(2));

/// The wall clock may jump, so no sleep is trusted for longer.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);

pub(super) struct Live {
    pub(super) host: Arc<Host>,
    pub(super) hub: Arc<Hub>,
    pub(super) key: SubscriptionKey,
    state: Mutex<State>,
    /// The round that stores it for the first time, unless an earlier owner has.
    first_round: Option<u64>,
    /// Held from choosing messages to delivering them, so that two workers do not read the same ones.
    pub(super) turn: tokio::sync::Mutex<()>,
    /// Wakes the chores, and those who wait for a read.
    pub(super) changed: Notify,
    pub(super) ages: Ages,
    pub(super) progress: Progress,
}

struct State {
    queue: Queue,
    /// What the queue's terms and company were last made from.
    known: Option<(Arc<Topic>, Arc<Subscription>)>,
    format: u32,
    brokers: Vec<NodeId>,
    acks: Meter,
}

/// The moment at which a queue is used.
pub(super) struct Moment<'a> {
    pub(super) now: Timestamp,
    pub(super) catalog: &'a Catalog,
    pub(super) topic: &'a Arc<Topic>,
    pub(super) subscription: &'a Arc<Subscription>,
}

impl Live {
    pub(super) fn restore(
        host: &Arc<Host>,
        catalog: &Catalog,
        subscription: &Subscription,
        records: Vec<QueueRecord>,
    ) -> Result<Arc<Self>> {
        let (key, id) = (subscription.key, host.partition.tenure().0);
        let (topic, record) = catalog.kept_topic(key.0).zip(catalog.partition(id)).ok_or_else(moved)?;
        let (terms, start, holes) = (terms(host, catalog, record, topic, subscription), record.start.0, &holes(record));
        let deferral = record.upkeep.deferrals.get(&key.1);
        let restored = host.partition.with_marks(|end, marks, transactions| {
            Queue::restore(&terms, records, Log { start, end: end.0, holes, marks, transactions, deferral })
        });
        let restored = restored.ok_or_else(moved)??;
        let first_round = restored.is_none().then(|| host.rounds.ask(key.1, false));
        let queue = restored.unwrap_or_else(|| Queue::new(terms, catalog.floor(id, key.1)));
        let state = Mutex::new(State { queue, known: None, format: 0, brokers: Vec::new(), acks: Meter::default() });
        let (hub, turn, changed) = (host.queues.hub(key), Default::default(), Notify::new());
        let (host, (ages, progress)) = (host.clone(), Default::default());
        let live = Arc::new(Self { host, hub, key, state, first_round, turn, changed, ages, progress });
        live.host.partition.add_watcher(Arc::<Self>::downgrade(&live));
        Ok(live)
    }

    /// Lets `look` at the queue. It may change the queue in ways that nobody waits for.
    pub(super) fn look<T>(&self, look: impl FnOnce(&mut Queue, &Moment<'_>) -> T) -> Result<T> {
        self.with(look, false)
    }

    /// Changes the queue. The change is stored, and [`Live::stored`] waits for that.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Queue, &Moment<'_>) -> T) -> Result<T> {
        self.with(change, true)
    }

    /// Waits until all changes so far are confirmed. With `proves_owner` that takes a write even if there are none.
    pub(super) fn stored(&self, proves_owner: bool) -> impl Future<Output = Result<()>> + use<'_> {
        self.host.rounds.confirmed(self.host.rounds.ask(self.key.1, proves_owner))
    }

    /// Waits until a successor would find this queue. Only from a stored one can it work out what a seek has skipped.
    pub(super) async fn stored_once(&self) -> Result<()> {
        match self.first_round {
            Some(round) => self.host.rounds.confirmed(round).await,
            None => Ok(()),
        }
    }

    /// Waits until the queue is as `wanted`, or the deadline has come.
    pub(super) async fn until(&self, deadline: Instant, mut wanted: impl FnMut(&mut Queue) -> bool) -> Result<()> {
        if !self.look(|queue, _| wanted(queue))? {
            // The question may be what makes the queue want to read.
            self.changed.notify_waiters();
            drop(timeout_at(deadline, self.chore(|queue, _| wanted(queue).then_some(()))).await);
        }
        Ok(())
    }

    /// Says that the catalog has changed.
    pub(super) fn poke(&self) {
        let brokers = brokers_up(&self.host.router.catalog());
        {
            let mut state = self.state.lock();
            if state.brokers != brokers {
                state.known = None;
            }
        }
        drop(self.change(|queue, it| {
            let partition = it.catalog.partition(self.host.partition.tenure().0);
            if let Some(partition) = partition.filter(|it| it.upkeep.compacted_to > queue.floor().offset) {
                queue.handle_compaction(compaction(it.catalog, partition));
            }
        }));
    }

    pub(super) fn poll_record(&self, is_whole: bool) -> Option<QueueRecord> {
        let queue = &mut self.state.lock().queue;
        (is_whole || queue.has_changes()).then(|| queue.poll_record(self.key.1, is_whole))
    }

    pub(super) fn pledgees(&self) -> Vec<TransactionId> {
        self.state.lock().queue.pledgees()
    }

    /// For reading unsettled messages that have been chosen by now.
    pub(super) fn audience(&self) -> Result<Audience> {
        self.look(|queue, it| Audience {
            subscription: it.subscription.clone(),
            partition: self.host.place.1,
            sieve: Sieve::OfItsTime { partition: self.host.slot.0, passed_before: queue.own_before() },
        })
    }

    pub(super) fn acked_per_second(&self) -> f64 {
        self.state.lock().acks.per_second(self.host.router.now())
    }

    fn with<T>(&self, work: impl FnOnce(&mut Queue, &Moment<'_>) -> T, is_change: bool) -> Result<T> {
        let (Host { router, partition, rounds, .. }, mut state) = (&*self.host, self.state.lock());
        let (metadata, now, before) =
            (router.metadata(), router.now(), (state.queue.taken_in(), state.queue.poll_deadline()));
        let caught_up = partition.with_marks(|end, marks, transactions| {
            let catalog = metadata.catalog();
            let (record, topic) = catalog.partition(partition.tenure().0).zip(catalog.kept_topic(self.key.0))?;
            let subscription = catalog.kept_subscription(self.key)?;
            let is_known = std::mem::replace(&mut state.format, catalog.format()) == catalog.format()
                && state.known.as_ref().is_some_and(|it| Arc::ptr_eq(&it.0, topic) && Arc::ptr_eq(&it.1, subscription));
            if !is_known {
                state.queue.handle_terms(terms(&self.host, &catalog, record, topic, subscription), marks);
            }
            let deferral = record.upkeep.deferrals.get(&self.key.1);
            let log = Log { start: record.start.0, end: end.0, holes: &holes(record), marks, transactions, deferral };
            state.queue.handle_log(log, catalog.floor(record.id, self.key.1));
            if !is_known {
                // A seek in any partition can bring back messages from before a growth.
                let has_sought = state.known.as_ref().is_none_or(|(_, known)| known.token != subscription.token);
                (state.known, state.brokers) = (Some((topic.clone(), subscription.clone())), brokers_up(&catalog));
                let (gates, State { queue, brokers, .. }) =
                    (gates(topic, record.number, if has_sought { &[] } else { state.queue.gates() }), &mut *state);
                queue.handle_company(&subscription.workers, gates, |worker| brokers.contains(&worker.broker), now);
            }
            state.queue.advance(now);
            Some((topic.clone(), subscription.clone(), catalog.clone(), is_known))
        });
        let (topic, subscription, catalog, was_known) = caught_up.flatten().ok_or_else(moved)?;
        let has_moved_on = is_change || !was_known || before != (state.queue.taken_in(), state.queue.poll_deadline());
        let acked_before = state.queue.acked();
        let result =
            work(&mut state.queue, &Moment { now, catalog: &catalog, topic: &topic, subscription: &subscription });
        if let acked @ 1.. = state.queue.acked() - acked_before {
            state.acks.add(now, acked);
        }

        self.hub.agenda.lock().handle_standing(self.host.slot, subscription.revision, state.queue.standing());
        if state.queue.has_changes() {
            rounds.ask(self.key.1, false);
        }
        if has_moved_on {
            self.changed.notify_waiters();
            if subscription.settings.needs_stream() {
                self.hub.offers.notify_waiters();
            } else if state.queue.has_ready() {
                self.hub.offers.notify_one();
            }
        }
        Ok(result)
    }

    /// Does the chores, until the queue or the partition has gone.
    pub(super) async fn run(self: Arc<Self>) {
        tokio::select! {
            biased;
            _ = self.keep_up() => {}
            _ = self.read_on() => {}
            _ = self.move_letters() => {}
            _ = self.keep_to_length() => {}
            _ = self.tell_floor() => {}
            _ = self.open_gates() => {}
        }
    }

    /// Waits until `find` finds something to do. The queue of a deleted subscription does nothing.
    pub(super) async fn chore<T>(&self, mut find: impl FnMut(&mut Queue, &Moment<'_>) -> Option<T>) -> Result<T> {
        loop {
            let changed = self.changed.notified();
            if let Some(found) =
                self.look(|queue, it| it.catalog.is_shown(it.subscription).then(|| find(queue, it))?)?
            {
                return Ok(found);
            }
            changed.await;
        }
    }

    /// Follows the log and the clock.
    async fn keep_up(&self) -> Result<Infallible> {
        loop {
            let changed = self.changed.notified();
            let (end, wait) =
                self.look(|queue, it| (queue.taken_in(), queue.poll_deadline().map(|at| at.since(it.now))))?;
            tokio::select! {
                biased;
                () = changed => {}
                reached = self.host.partition.reaches(Offset(end + 1)) => reached?,
                Some(()) = async { sleep(wait?.clamp(Duration::from_millis(1), LONGEST_SLEEP)).await; Some(()) } => {}
            }
        }
    }

    async fn read_on(&self) -> Result<Infallible> {
        let (mut backoff, mut has_warned) = (RETRY, false);
        loop {
            let wanted = self.chore(|queue, _| queue.poll_wanted()).await?;
            match Box::pin(self.audience()?.facts(&self.host, &wanted.offsets)).await {
                Ok(read) => {
                    self.change(|queue, it| queue.handle_read(&wanted, read.count, &read.facts, it.now))?;
                    self.host.rounds.note_read(if wanted.is_kept() { read.size_bytes } else { 0 });
                    backoff.reset();
                    tokio::task::yield_now().await;
                }
                Err(error) => {
                    match error.code == ErrorCode::DataDamaged && !std::mem::replace(&mut has_warned, true) {
                        true => {
                            tracing::warn!(%error, subscription = %self.key.1, "a queue waits for damaged messages")
                        }
                        false => tracing::debug!(%error, "a queue cannot read its messages"),
                    }
                    backoff.pause(self.host.router.env()).await;
                }
            }
        }
    }
}

impl Watcher for Live {
    fn handle_messages(&self, end: Offset) {
        self.hub.agenda.lock().handle_messages(self.host.slot, end.0);
    }
}

fn terms(host: &Host, catalog: &Catalog, record: &Partition, topic: &Topic, subscription: &Subscription) -> Terms {
    Terms {
        settings: Arc::new(subscription.settings.clone()),
        filtered_otherwise_before: subscription.filtered_otherwise_before(record.id).0,
        place: host.place,
        losses: record.upkeep.losses,
        has_format_2: catalog.format() >= Release::FORMAT_2,
        is_compacted: topic.settings.compact || record.upkeep.compacted_to > record.start,
        capacity: Capacity::shared_by(topic.partitions.len()),
    }
}

pub(super) fn compaction(catalog: &Catalog, partition: &Partition) -> Compaction {
    let end = partition.upkeep.compacted_to;
    let segments = catalog.log(partition.id, LogKind::Messages);
    let rewritten = segments.take_while(|segment| segment.seal.is_some_and(|seal| seal.first_offset < end));
    let claim = rewritten.filter_map(|segment| Some(segment.object?.claim)).max();
    Compaction { end: end.0, claim: claim.unwrap_or_default() }
}

pub(super) fn holes(partition: &Partition) -> Vec<Range<u64>> {
    partition.upkeep.holes.iter().map(|hole| hole.start.0..hole.end.0).collect()
}

fn brokers_up(catalog: &Catalog) -> Vec<NodeId> {
    catalog.nodes(NodeRole::Broker).filter(|broker| broker.up).map(|broker| broker.id).collect()
}

/// A gate for each growth, with what is `known` about it.
fn gates(topic: &Topic, partition: u32, known: &[Gate]) -> Vec<Gate> {
    let gate = |growth: &tidelog_metadata::Growth| {
        let partitions = growth.ends.len() as u32;
        let holdovers = known.iter().find(|gate| gate.partitions == partitions).and_then(|it| it.holdovers.clone());
        Gate { partitions, boundary: growth.boundary(partition).0, holdovers }
    };
    topic.growths.iter().map(gate).collect()
}
