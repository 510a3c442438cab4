//! One coordinator for one epoch: restores it, stores what it changes, and carries its decisions out.
//!
//! The machine runs ahead of the journal and is never rolled back. Every answer waits for its round, and a host that
//! cannot confirm a round gives the partition up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bookkeeper_lite::{Event, Stopped};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tidelog_env::Task;
use tidelog_metadata::Command;
use tidelog_proto::wire::coordinator::v1::ask_request::Question;
use tidelog_proto::wire::coordinator::v1::{AskResponse, Protocol};
use tidelog_proto::wire::state::v1::CoordinatorRecords;
use tidelog_proto::{Epoch, Error, LogKind, Result};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Coordinators;
use super::machine::{Coordinator, Moment};
use crate::journal::{self, ChangeLog, Journal, Rounds};
use crate::partition::{OwnedPartition, moved};
use crate::queue::RETRY;
use crate::routing::Router;
use crate::timing;

/// The task of one coordinator. Dropping it ends that.
pub(super) struct Host {
    pub(super) epoch: Epoch,
    /// `None` while it is being restored, and closed once it has been given up.
    serving: watch::Receiver<Option<Arc<Serving>>>,
    _task: Task,
}

/// A coordinator that has been restored.
pub(super) struct Serving {
    router: Router,
    state: Mutex<State>,
    rounds: Rounds<()>,
    /// Says that the catalog has changed.
    news: Notify,
}

struct State {
    machine: Coordinator,
    /// The names whose decisions are being carried out. A sender is dropped when that is done.
    finishing: BTreeMap<String, watch::Sender<()>>,
    /// Those among them that have no task yet.
    unattended: Vec<String>,
}

impl Host {
    pub(super) fn start(coordinators: &Coordinators, number: u8, partition: Arc<OwnedPartition>) -> Self {
        let ((publisher, serving), (_, epoch)) = (watch::channel(None), partition.tenure());
        Self { epoch, serving, _task: tidelog_env::spawn(run(coordinators.clone(), number, partition, publisher)) }
    }

    pub(super) fn serving(&self) -> impl Future<Output = Result<Arc<Serving>>> + use<> {
        let mut serving = self.serving.clone();
        async move {
            serving.has_changed().map_err(|_| moved())?;
            let restored = timeout(timing::TAKE_OVER_PATIENCE, serving.wait_for(Option::is_some)).await;
            restored.ok().and_then(|it| it.ok()?.clone()).ok_or_else(moved)
        }
    }

    pub(super) fn handle_catalog(&self) {
        self.serving.borrow().iter().for_each(|serving| serving.news.notify_one());
    }
}

impl Serving {
    pub(super) async fn answer(&self, question: Question) -> Result<AskResponse> {
        // A transaction's first step in a partition must come after its predecessor's marker there.
        let (waits_for, must_finish) = match &question {
            Question::Take(take) => (Some(take.name.clone()), true),
            Question::Join(join) => (Some(join.name.clone()), true),
            Question::End(end) => ((end.protocol() == Protocol::Native).then(|| end.name.clone()), false),
            _ => (None, false),
        };
        let (only_looks, is_join) =
            (matches!(question, Question::Describe(_) | Question::List(_)), matches!(question, Question::Join(_)));
        let (answer, finishing) = {
            let mut state = self.state.lock();
            let answer = state.machine.handle_question(question, self.moment());
            state.note_decisions();
            (answer, waits_for.and_then(|name| state.finishing.get(&name).map(watch::Sender::subscribe)))
        };
        if only_looks {
            return answer;
        }

        // A deposed owner's answer could be wrong, so even "nothing changed" is written. Only a join that passes can do
        // without: the transaction's markers cancel that.
        self.stored(!is_join || answer.is_err()).await?;
        if let Some(mut finishing) = finishing.filter(|_| answer.is_ok())
            && timeout(timing::FINISH_PATIENCE, finishing.changed()).await.is_err()
            && must_finish
        {
            return Err(Error::unavailable(
                "the previous transaction waits for a part that does not answer; try again",
            ));
        }
        answer
    }

    async fn stored(&self, proves_owner: bool) -> Result<()> {
        self.rounds.confirmed(self.rounds.ask((), proves_owner)).await
    }

    fn moment(&self) -> Moment {
        moment(&self.router)
    }

    /// Carries out the decisions under one name, each once it is confirmed.
    async fn finish(&self, coordinators: &Coordinators, name: String) -> Result<()> {
        let mut next = self.state.lock().machine.first_ending(&name).cloned();
        while let Some(transaction) = next {
            self.stored(false).await?;
            coordinators.carry_out(&transaction).await;

            let mut state = self.state.lock();
            state.machine.handle_finished(&name);
            next = state.machine.first_ending(&name).cloned();
            if next.is_none() {
                state.finishing.remove(&name);
            }
        }
        Ok(())
    }

    fn write_round(&self, changes: &mut ChangeLog) {
        let round = self.rounds.close();
        let confirmed =
            changes.write(round.number, round.must_write, |is_whole| self.state.lock().machine.poll_records(is_whole));
        confirmed.into_iter().for_each(|round| self.rounds.confirm(round));
    }
}

impl State {
    fn note_decisions(&mut self) {
        for name in self.machine.poll_decided() {
            if !self.finishing.contains_key(&name) {
                self.finishing.insert(name.clone(), watch::Sender::new(()));
                self.unattended.push(name);
            }
        }
    }
}

fn moment(router: &Router) -> Moment {
    Moment { now: router.context().log_state_time(), random: router.env().random.next_u64() }
}

async fn run(
    coordinators: Coordinators,
    number: u8,
    partition: Arc<OwnedPartition>,
    publisher: watch::Sender<Option<Arc<Serving>>>,
) {
    struct End(Arc<Serving>);

    impl Drop for End {
        fn drop(&mut self) {
            self.0.rounds.end();
        }
    }

    let (router, mut backoff) = (&coordinators.router, RETRY);
    let (machine, changes) = loop {
        match Box::pin(restore(router, number, &partition)).await {
            Ok(restored) => break restored,
            Err(error) => tracing::debug!(%error, number, "a coordinator cannot be restored yet"),
        }
        backoff.pause(router.env()).await;
    };
    let mut state = State { machine, finishing: BTreeMap::new(), unattended: Vec::new() };
    state.note_decisions();
    let end = End(Arc::new(Serving {
        router: router.clone(),
        state: state.into(),
        rounds: Rounds::default(),
        news: Notify::new(),
    }));
    publisher.send_replace(Some(end.0.clone()));

    let Some(cause) = Box::pin(serve(&coordinators, &end.0, &partition, changes, publisher)).await else { return };
    drop(end);
    let (partition, epoch) = partition.tenure();
    tracing::warn!(number, %cause, "giving a coordinator up, because its transactions cannot be stored");
    drop(router.metadata().propose_until_decided(Command::Release { partition, epoch }).await);
}

async fn restore(router: &Router, number: u8, partition: &OwnedPartition) -> Result<(Coordinator, ChangeLog)> {
    partition.end().await?;
    let (context, (id, epoch)) = (router.context(), partition.tenure());
    let (mut position, records): (_, CoordinatorRecords) =
        journal::load(&context.bookies, &router.catalog(), id, LogKind::Queues).await?;
    let catalog = router.catalog();
    let record = catalog.partition(id).filter(|record| record.epoch == epoch).ok_or_else(moved)?;
    position.wants_checkpoint = records.losses != record.upkeep.losses;
    let machine = Coordinator::restore(number, records, record.upkeep.losses, moment(router));
    let policy = ChangeLog::roll_policy(&catalog, id).ok_or_else(moved)?;
    let journal = Journal::open(&context.bookies, &context.metadata, record, LogKind::Queues, position.next, policy);
    Ok((machine, ChangeLog::new(journal, position)))
}

/// That a decision has been carried out is stored with the next write, or after this long. A successor that had to do it
/// again would write a second marker to any partition that has forgotten the producer meanwhile.
const QUIET: Duration = Duration::from_millis(500);

/// Returns why the partition must be given up, unless somebody else sees to that.
async fn serve(
    coordinators: &Coordinators,
    serving: &Serving,
    partition: &OwnedPartition,
    mut changes: ChangeLog,
    publisher: watch::Sender<Option<Arc<Serving>>>,
) -> Option<Stopped> {
    let (mut finishers, mut given_up, mut publisher) =
        (FuturesUnordered::new(), std::pin::pin!(partition.given_up()), Some(publisher));
    let mut quiet_at = None;
    loop {
        let (is_open, wait) = {
            let mut state = serving.state.lock();
            finishers.extend(state.unattended.drain(..).map(|name| serving.finish(coordinators, name)));
            let now = || serving.router.context().log_state_time().steady;
            (publisher.is_some(), state.machine.poll_deadline().map(|at| at.since(now())))
        };
        tokio::select! {
            biased;
            event = changes.journal.next_event() => match event {
                Event::Confirmed(entry) => {
                    changes.handle_confirmed(&entry.header).into_iter().for_each(|round| serving.rounds.confirm(round));
                }
                Event::Stopped(Stopped::Closed) => return None,
                Event::Stopped(stopped) => return Some(stopped),
                Event::Writable | Event::Unwritable(_) | Event::Flushed(_) | Event::Refused => {}
            },
            Some(_) = finishers.next() => quiet_at = Some(Instant::now() + QUIET),
            Some(()) = async { sleep_until(quiet_at?).await; Some(()) } => {
                quiet_at = None;
                serving.rounds.ask((), false);
            }
            () = serving.rounds.asked.notified(), if changes.has_room() && is_open => serving.write_round(&mut changes),
            () = serving.news.notified(), if is_open => {
                let policy = ChangeLog::roll_policy(&serving.router.catalog(), partition.tenure().0);
                policy.into_iter().for_each(|policy| changes.journal.review(policy));
            }
            Some(()) = async { sleep(wait?.max(Duration::from_millis(1))).await; Some(()) } => {
                let mut state = serving.state.lock();
                state.machine.handle_time(serving.moment());
                state.note_decisions();
            }
            () = &mut given_up, if is_open => {
                publisher = None;
                serving.write_round(&mut changes);
                changes.journal.close();
            }
        }
    }
}
