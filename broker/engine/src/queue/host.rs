//! The queues of one partition while they are awake: restores them, stores what they change, and gives them up or puts
//! them to sleep.
//!
//! Queues run ahead of the log and are never rolled back. An answer that rests on a change waits for its round, and a
//! host that cannot confirm a round gives the partition up, so that the next owner starts from what the bookies hold.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bookkeeper_lite::{Event, RollPolicy, Stopped};
use tidelog_env::Task;
use tidelog_metadata::{Catalog, Command, Sleeper, Sleepers, SubscriptionCommand};
use tidelog_proto::entry::EntryHeader;
use tidelog_proto::wire::state::v1::{QueueRecord, QueueRecords};
use tidelog_proto::{Error, LogKind, Offset, PartitionId, Release, Result, SubscriptionId};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use super::Queues;
use super::agenda::Slot;
use super::live::{Live, RETRY};
use super::machine::Place;
use crate::journal::{self, ChangeLog, Journal, Rounds};
use crate::partition::{OwnedPartition, moved};
use crate::routing::Router;
use crate::timing;

type Running = BTreeMap<SubscriptionId, Arc<Live>>;

pub(super) struct Host {
    pub(super) router: Router,
    pub(super) queues: Queues,
    pub(super) partition: Arc<OwnedPartition>,
    pub(super) place: Place,
    pub(super) slot: Slot,
    pub(super) rounds: Rounds<SubscriptionId>,
    /// Says that the catalog has something new for this partition.
    pub(super) news: Notify,
    state: watch::Sender<State>,
    /// Since it last looked whether its queues can sleep.
    was_used: AtomicBool,
}

enum State {
    /// With why the last try failed.
    Loading(Option<Error>),
    Serving(Running),
    /// The next host, if there is need for one, has the queues.
    Asleep,
    Over,
}

impl Host {
    pub(super) fn new(queues: &Queues, partition: Arc<OwnedPartition>, place: Place, slot: Slot) -> Arc<Self> {
        let (router, queues, state) = (queues.router.clone(), queues.clone(), watch::Sender::new(State::Loading(None)));
        let (rounds, news, was_used) = Default::default();
        Arc::new(Self { router, queues, partition, place, slot, rounds, news, state, was_used })
    }

    pub(super) fn note_use(&self) {
        self.was_used.store(true, Relaxed);
    }

    /// A subscription's queue, if it is being served at this moment.
    pub(super) fn queue_now(&self, id: SubscriptionId) -> Option<Arc<Live>> {
        if let State::Serving(running) = &*self.state.borrow() { running.get(&id).cloned() } else { None }
    }

    /// Those that are being served at this moment.
    pub(super) fn queues_now(&self) -> Vec<Arc<Live>> {
        if let State::Serving(running) = &*self.state.borrow() {
            running.values().cloned().collect()
        } else {
            Vec::new()
        }
    }

    /// A subscription's queue, once it has been restored or started.
    pub(super) async fn queue(&self, id: SubscriptionId) -> Result<Arc<Live>> {
        let mut states = self.state.subscribe();
        loop {
            let has_slept = match &*states.borrow_and_update() {
                State::Loading(Some(failure)) => return Err(failure.clone()),
                State::Serving(running) if running.contains_key(&id) => return Ok(running[&id].clone()),
                State::Over => return Err(moved()),
                state => matches!(state, State::Asleep),
            };
            match has_slept {
                true => states = self.queues.host(self.slot.0).ok_or_else(moved)?.state.subscribe(),
                false => states.changed().await.map_err(|_| moved())?,
            }
        }
    }

    pub(super) async fn run(self: Arc<Self>) {
        /// The queues hold their host, so they must be let go of.
        struct End<'a>(&'a Host);

        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.rounds.end();
                self.0.state.send_modify(|state| {
                    if !matches!(state, State::Asleep) {
                        *state = State::Over;
                    }
                });
            }
        }

        let end = End(&self);
        let (partition, epoch) = self.partition.tenure();
        let Ok(Some(cause)) = Box::pin(self.serve()).await else { return };
        drop(end);
        tracing::warn!(%partition, %cause, "giving the partition up, because its queues cannot be stored");
        drop(self.router.metadata().propose_until_decided(Command::Release { partition, epoch }).await);
    }

    /// Returns why the partition must be given up, unless somebody else sees to that.
    async fn serve(self: &Arc<Self>) -> Result<Option<Stopped>> {
        self.partition.want_marks();
        self.partition.reaches(Offset(0)).await?;
        let mut backoff = RETRY;
        let mut log = loop {
            match QueueLogWriter::restore(self).await {
                Ok(log) => break log,
                Err(error) => {
                    drop(self.state.send_replace(State::Loading(Some(error.within("cannot load the queues")))))
                }
            }
            backoff.pause(self.router.env()).await;
        };
        let mut given_up = std::pin::pin!(self.partition.given_up());
        let mut drowse = std::pin::pin!(sleep(timing::IDLE_BEFORE_SLEEP));
        loop {
            tokio::select! {
                biased;
                event = log.changes.journal.next_event() => match event {
                    Event::Confirmed(entry) => log.handle_confirmed(&entry.header),
                    Event::Stopped(Stopped::Closed) => break,
                    Event::Stopped(stopped) => return Ok(Some(stopped)),
                    Event::Writable | Event::Unwritable(_) | Event::Flushed(_) | Event::Refused => {}
                },
                () = self.news.notified(), if !log.is_closing => log.follow_catalog(BTreeMap::new())?,
                () = self.rounds.asked.notified(), if log.changes.has_room() && !log.is_closing => log.write_round(),
                () = &mut given_up, if !log.is_closing => log.close(State::Over),
                () = &mut drowse, if !log.is_closing => {
                    drowse.as_mut().reset(Instant::now() + timing::IDLE_BEFORE_SLEEP);
                    log.sleep_if_idle();
                }
            }
        }
        if let Some(sleepers) = log.sleepers {
            self.record_sleep(sleepers).await?;
            self.queues.handle_asleep(self);
            self.state.send_replace(State::Asleep);
        }
        Ok(None)
    }

    /// Spares whoever owns the partition, now or later, loading its queues.
    async fn record_sleep(&self, sleepers: Sleepers) -> Result<()> {
        let (catalog, (partition, epoch)) = (self.router.catalog(), self.partition.tenure());
        let record = catalog.partition(partition).ok_or_else(moved)?;
        let next_segment = record.next_segment(LogKind::Queues).number;
        if record.upkeep.sleepers.as_ref() != Some(&sleepers) {
            let sleep = SubscriptionCommand::Sleep { partition, epoch, next_segment, sleepers };
            drop(catalog);
            self.router.metadata().propose_until_decided(sleep.into()).await.map_err(|_| moved())?;
        }
        Ok(())
    }
}

/// The writer of a host's queue log.
struct QueueLogWriter<'a> {
    host: &'a Arc<Host>,
    changes: ChangeLog,
    running: Running,
    tasks: BTreeMap<SubscriptionId, Task>,
    /// The newest segment whose seal has had the log trimmed for lack of space.
    trimmed_for: Option<u64>,
    is_closing: bool,
    /// Set if it is closing for the queues to sleep.
    sleepers: Option<Sleepers>,
}

impl<'a> QueueLogWriter<'a> {
    async fn restore(host: &'a Arc<Host>) -> Result<Self> {
        let (context, (id, epoch)) = (host.router.context(), host.partition.tenure());
        let (position, QueueRecords { queues: records }) =
            journal::load(&context.bookies, &context.metadata.catalog(), id, LogKind::Queues).await?;
        let catalog = context.metadata.catalog();
        let record = catalog.partition(id).filter(|record| record.epoch == epoch).ok_or_else(moved)?;
        let policy = roll_policy(&catalog, host)?;
        let journal =
            Journal::open(&context.bookies, &context.metadata, record, LogKind::Queues, position.next, policy);
        let (changes, (running, tasks, trimmed_for, is_closing)) =
            (ChangeLog::new(journal, position), Default::default());
        let mut log = Self { host, changes, running, tasks, trimmed_for, is_closing, sleepers: None };
        let mut by_queue = BTreeMap::<_, Vec<_>>::new();
        records
            .into_iter()
            .for_each(|record| by_queue.entry(SubscriptionId(record.subscription)).or_default().push(record));
        log.follow_catalog(by_queue)?;
        Ok(log)
    }

    /// Starts and ends queues, and has the others look at the catalog.
    fn follow_catalog(&mut self, mut stored: BTreeMap<SubscriptionId, Vec<QueueRecord>>) -> Result<()> {
        let catalog = self.host.router.catalog();
        self.keep_to_share(&catalog)?;
        let mut running = Running::new();
        for subscription in catalog.kept_subscriptions_of(self.host.place.0) {
            let id = subscription.key.1;
            let live = match self.running.remove(&id) {
                Some(live) => live,
                None => Live::restore(self.host, &catalog, subscription, stored.remove(&id).unwrap_or_default())?,
            };
            live.poke();
            self.tasks.entry(id).or_insert_with(|| tidelog_env::spawn(live.clone().run()));
            running.insert(id, live);
        }
        for id in std::mem::replace(&mut self.running, running).into_keys() {
            self.tasks.remove(&id);
        }
        // A partition that is being handed over goes in a moment, and a delivery from now on might be confirmed too late.
        let stays = catalog.partition(self.host.partition.tenure().0).is_some_and(|record| record.successor.is_none());
        self.host.state.send_replace(if stays {
            State::Serving(self.running.clone())
        } else {
            State::Loading(Some(moved()))
        });
        Ok(())
    }

    /// Where space is short, rolls the log sooner, and has each seal followed by a checkpoint that trims it. Otherwise
    /// the dead weight of many logs would fill the bookies, and in the end leave no room to settle anything.
    fn keep_to_share(&mut self, catalog: &Catalog) -> Result<()> {
        let (partition, policy) = (self.host.partition.tenure().0, roll_policy(catalog, self.host)?);
        let share_bytes = share_of_space(catalog, partition).max(self.changes.position.trimmed_bytes());
        self.changes.journal.review(RollPolicy { segment_bytes: policy.segment_bytes.min(share_bytes), ..policy });

        let sealed =
            || catalog.log(partition, LogKind::Queues).filter_map(|it| Some((it.id.number, it.seal?.size_bytes)));
        let newest = sealed().next_back().map(|(number, _)| number);
        if newest > self.trimmed_for && sealed().map(|(_, size_bytes)| size_bytes).sum::<u64>() >= share_bytes {
            (self.trimmed_for, self.changes.position.wants_checkpoint) = (newest, true);
            self.host.rounds.asked.notify_one();
        }
        Ok(())
    }

    fn write_round(&mut self) {
        let round = self.host.rounds.close();
        self.changes.position.add_read(round.read_bytes);
        let confirmed = self.changes.write(round.number, round.must_write, |is_whole| {
            let queues = self.running.iter().filter(|(id, _)| is_whole || round.machines.contains(id));
            QueueRecords { queues: queues.filter_map(|(_, live)| live.poll_record(is_whole)).collect() }
        });
        confirmed.into_iter().for_each(|round| self.host.rounds.confirm(round));
    }

    fn handle_confirmed(&mut self, header: &EntryHeader) {
        self.changes.handle_confirmed(header).into_iter().for_each(|round| self.host.rounds.confirm(round));
    }

    /// Closes the log if nobody has used the queues since the last call, and none has anything to do.
    fn sleep_if_idle(&mut self) {
        let Host { router, slot: (id, _), was_used, .. } = &**self.host;
        let catalog = router.catalog();
        let is_used = was_used.swap(false, Relaxed);
        let record = catalog.partition(*id).filter(|it| it.successor.is_none() && catalog.is_settled(it));
        let Some(record) = record.filter(|_| !is_used && catalog.format() >= Release::FORMAT_2) else { return };
        let sleeper = |(id, live): (&SubscriptionId, &Arc<Live>)| {
            live.forget_gone_letters().ok()?;
            Some((*id, live.look(|queue, _| queue.as_sleeper()).ok()??))
        };
        let Some(mut sleepers) = self.running.iter().map(sleeper).collect::<Option<BTreeMap<_, _>>>() else { return };
        sleepers.retain(|_, sleeper| *sleeper != Sleeper::default());
        // The next host reads nothing but this checkpoint, and finds the same totals there.
        self.changes.position.wants_checkpoint |= record.upkeep.sleepers.as_deref() != Some(&sleepers);
        self.sleepers = Some(Arc::new(sleepers));
        self.close(State::Loading(None));
    }

    /// Writes what is left, and seals the log if there is time, so that the next owner has nothing to recover.
    fn close(&mut self, state: State) {
        self.host.state.send_replace(state);
        self.tasks.clear();
        self.write_round();
        self.changes.journal.close();
        self.is_closing = true;
    }
}

/// How large a queue log may grow: all of them together take a quarter of what its fullest bookie has left for them.
fn share_of_space(catalog: &Catalog, partition: PartitionId) -> u64 {
    let members = catalog.log(partition, LogKind::Queues).flat_map(|segment| &segment.ensemble);
    let bookies = members.filter_map(|id| catalog.node(*id)).filter(|bookie| bookie.is_serving());
    let left = bookies.map(|bookie| bookie.reserve_bytes + if bookie.writable { bookie.free_bytes } else { 0 });
    left.min().map_or(u64::MAX, |left_bytes| left_bytes / 4 / catalog.partitions().len().max(1) as u64)
}

fn roll_policy(catalog: &Catalog, host: &Host) -> Result<RollPolicy> {
    ChangeLog::roll_policy(catalog, host.partition.tenure().0).ok_or_else(moved)
}
