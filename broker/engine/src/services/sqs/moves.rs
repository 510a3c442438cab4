//! Tasks that move a dead-letter queue's messages back to their queues, or to another one.
//!
//! A task is a record in the catalog, and the owner of the queue's first partition runs it. It receives messages like any
//! worker, stores them as entries that only their new queue sees, and acks them. Their ids are made of their places, so
//! what a successor moves again is not stored twice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidelog_metadata::{Catalog, MoveState, MoveTarget, MoveTask, Subscription, SubscriptionKey, Topic};
use tidelog_proto::batch::{BatchBuilder, Compression};
use tidelog_proto::dead_letter::Origin;
use tidelog_proto::routing::partition_for;
use tidelog_proto::subscription::SubscriptionChange;
use tidelog_proto::wire::v1::{self, Action};
use tidelog_proto::{Error, ErrorCode, Message, Result, StoredMessage};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Queue, Sqs};
use crate::access::{Caller, rules};
use crate::returned;
use crate::returned::partition_now;
use crate::routing::{LengthLimits, MOVE_BYTES, MOVE_MESSAGES};
use crate::services::subscriptions::{Checked, Wish};

/// How many tasks a queue remembers.
const TASKS: usize = 10;

/// How often the catalog is looked at while any task runs, and how long one waits that has got nowhere.
const PAUSE: Duration = Duration::from_millis(100);

/// How long the messages of a runner that has died wait for its successor. Their ids must outlast that.
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(30);
const _: () = assert!(4 * VISIBILITY_TIMEOUT.as_secs() <= tidelog_proto::limits::ID_WINDOW.as_secs());

/// Messages that go to one partition of one queue.
struct Load {
    target: Queue,
    batch: BatchBuilder,
    receipts: Vec<String>,
}

impl Sqs {
    /// Starts a task, and returns its id. Without a `target`, each message goes back to where it has died.
    pub async fn start_move(
        &self,
        caller: &Caller,
        dead: &Queue,
        target: Option<&Queue>,
        per_second: u32,
    ) -> Result<u64> {
        caller.admit(dead.need(rules::REDRIVE_SUBSCRIPTION)).await?;
        let catalog = self.router.catalog();
        let sources =
            catalog.subscriptions().filter_map(|it| Queue::of(&catalog, it)).filter(|it| it.gives_up_to(dead));
        let sources = Vec::from_iter(sources);
        if sources.is_empty() {
            return Err(Error::invalid("Source queue must be configured as a Dead Letter Queue."));
        }
        for queue in target.map_or(&sources[..], std::slice::from_ref) {
            caller.require_for("move messages", rules::PUBLISH.on(&queue.topic.name))?;
        }
        let counts = self.subscriptions.counts(&dead.subscription).await?;
        let task = MoveTask {
            id: self.new_token(),
            started_at: self.router.now(),
            target: target.map(|it| MoveTarget { name: it.name.clone(), key: it.subscription.key }),
            per_second,
            to_move: counts.ready + counts.behind,
            moved: 0,
            state: MoveState::Running,
        };
        let starting = self.rewrite(dead.subscription.key, |queue, record| {
            if queue.subscription.running_move().is_some() {
                return Err(Error::invalid(
                    "There is already a task running. Only one active task is allowed for a source queue arn at a given time.",
                ));
            }
            record.moves.insert(0, task.clone());
            record.moves.truncate(TASKS);
            Ok(SubscriptionChange::default())
        });
        starting.await.map(|()| task.id)
    }

    /// Ends a running task. Messages that are under way still arrive.
    pub async fn cancel_move(&self, caller: &Caller, dead: &Queue, id: u64) -> Result<()> {
        caller.admit(dead.need(rules::REDRIVE_SUBSCRIPTION)).await?;
        self.note_progress(dead.subscription.key, id, 0, MoveState::Cancelled).await
    }

    async fn note_progress(&self, key: SubscriptionKey, id: u64, moved: u64, state: MoveState) -> Result<()> {
        let noting = self.rewrite(key, |_, record| {
            if let Some(task) = record.moves.iter_mut().find(|task| task.id == id) {
                task.moved += moved;
                task.state = if task.state == MoveState::Running { state } else { task.state };
            }
            Ok(SubscriptionChange::default())
        });
        noting.await
    }

    /// Never returns. Runs the tasks that fall to this broker.
    pub(crate) async fn run_moves(self) {
        let (mut catalogs, mut runners, mut running) =
            (self.router.metadata().watch(), JoinSet::new(), BTreeSet::new());
        while catalogs.wait_for(|catalog| catalog.subscriptions_with_moves().next().is_some()).await.is_ok() {
            while let Some(Ok(ended)) = runners.try_join_next() {
                running.remove(&ended);
            }
            let catalog = self.router.catalog();
            for subscription in catalog.subscriptions_with_moves().filter(|it| self.runs_moves_of(&catalog, it)) {
                if running.insert(subscription.key) {
                    runners.spawn(self.clone().run_move(subscription.key));
                }
            }
            drop(catalog);
            sleep(PAUSE).await;
        }
    }

    fn runs_moves_of(&self, catalog: &Catalog, subscription: &Subscription) -> bool {
        let first = catalog.topic(subscription.key.0).and_then(|topic| catalog.partition(*topic.partitions.first()?));
        first.is_some_and(|partition| partition.owner == Some(self.router.id()))
    }

    /// It is never cut off between storing messages and acking them, unless the broker dies.
    async fn run_move(self, key: SubscriptionKey) -> SubscriptionKey {
        while let Ok(dead) = self.by_key(key)
            && let Some(task) = dead.subscription.running_move()
            && self.runs_moves_of(&self.router.catalog(), &dead.subscription)
        {
            let (started, mut moved) = (Instant::now(), 0);
            let state = match self.move_some(&dead, task, &mut moved).await {
                _ if task.moved + moved >= task.to_move => MoveState::Completed,
                Ok(state) => state,
                Err(error) if error.code.is_transient() || error.code == ErrorCode::SubscriptionFull => {
                    MoveState::Running
                }
                // The next round finds out what that means.
                Err(Error { code: ErrorCode::TopicGrew | ErrorCode::TopicNotFound, .. }) => MoveState::Running,
                Err(error) => {
                    tracing::warn!(queue = dead.name, %error, "a move of dead letters has failed");
                    MoveState::Refused
                }
            };
            if moved > 0 || state != MoveState::Running {
                // If that fails, the task goes on until its queue is empty.
                drop(self.note_progress(key, task.id, moved, state).await);
            }
            let took = Duration::from_secs(moved).checked_div(task.per_second).unwrap_or_default();
            sleep_until(if moved == 0 { Instant::now() + PAUSE } else { started + took }).await;
        }
        key
    }

    /// Counts what it has `moved`, also if it then fails.
    async fn move_some(&self, dead: &Queue, task: &MoveTask, moved: &mut u64) -> Result<MoveState> {
        let pace = if task.per_second == 0 { MOVE_MESSAGES } else { MOVE_MESSAGES.min(task.per_second as usize) };
        let wish = Wish {
            is_idle: true,
            max_messages: pace.min(task.to_move.saturating_sub(task.moved) as usize),
            max_bytes: MOVE_BYTES,
            visibility_timeout: Some(VISIBILITY_TIMEOUT),
            several_per_key: true,
            ..Wish::default()
        };
        let deliveries = self.subscriptions.pull(dead.subscription.key, wish).await?.deliveries;
        if deliveries.is_empty() {
            let counts = self.subscriptions.counts(&dead.subscription).await?;
            return Ok(if counts.ready + counts.in_flight == 0 { MoveState::Completed } else { MoveState::Running });
        }
        let mut held = BTreeSet::from_iter(deliveries.iter().map(|it| it.receipt.clone()));
        let (loads, state) = self.load(&*self.catch_up().await, dead, task, deliveries);
        let carrying = async {
            for ((_, partition), Load { target, batch, receipts }) in loads {
                self.store(&target, partition, batch).await?;
                receipts.iter().for_each(|receipt| _ = held.remove(receipt));
                let count = receipts.len();
                *moved += (count - self.settle_own(dead, Action::Ack, receipts).await?.len()) as u64;
            }
            Ok(state)
        };
        let outcome = carrying.await;
        drop(self.settle_own(dead, Action::Release, held.into_iter().collect()).await);
        outcome
    }

    /// Sorts messages by where they go, up to the first that can go nowhere.
    fn load(
        &self,
        catalog: &Catalog,
        dead: &Queue,
        task: &MoveTask,
        deliveries: Vec<v1::Delivery>,
    ) -> (BTreeMap<(SubscriptionKey, u32), Load>, MoveState) {
        let mut loads = BTreeMap::new();
        for v1::Delivery { message, receipt, .. } in deliveries {
            let stored = StoredMessage::from(message.unwrap_or_default());
            let target = match target_of(catalog, dead, task, &stored.message) {
                Ok(target) => target,
                Err(state) => return (loads, state),
            };
            let key = target.subscription.key;
            let message = returned::forwarded(key.1, dead.topic.id, &stored);
            let load = loads.entry((key, partition_in(&target.topic, &stored)));
            let load = load.or_insert_with(|| Load { target, batch: BatchBuilder::default(), receipts: Vec::new() });
            load.batch.push(&message, self.router.now());
            load.receipts.push(receipt);
        }
        (loads, MoveState::Running)
    }

    async fn store(&self, target: &Queue, partition: u32, batch: BatchBuilder) -> Result<()> {
        let mut route = self.router.route_to(&target.topic, partition).await?.private().for_dead_letters();
        route.routed_by = target.topic.settings.partitions;
        let queues: &dyn LengthLimits = &self.subscriptions.queues;
        let limits = target.subscription.settings.limits_publishes().then_some(queues);
        self.router.publish_letters(&route, batch.finish(Compression::None, None), limits).await.map(drop)
    }

    async fn settle_own(&self, queue: &Queue, action: Action, receipts: Vec<String>) -> Result<Vec<String>> {
        let settlement = Checked::new(v1::Settlement { action: action.into(), receipts, ..Default::default() })?;
        self.subscriptions.settle_checked(&queue.subscription, settlement).await
    }
}

/// Where the other messages of its key are, whether or not it has come from this topic.
fn partition_in(topic: &Topic, StoredMessage { message, partition, .. }: &StoredMessage) -> u32 {
    let count = topic.settings.partitions;
    let home = Origin::of(message).filter(|it| it.topic == topic.name && it.partition < count).map(|it| it.partition);

    let by_key = || message.key.as_ref().and_then(|_| partition_for(message, count));
    home.map(|home| partition_now(topic, message, home)).or_else(by_key).unwrap_or(partition % count)
}

/// A letter's headers are anybody's word, so they count only for a queue whose letters do come here.
fn target_of(catalog: &Catalog, dead: &Queue, task: &MoveTask, letter: &Message) -> Result<Queue, MoveState> {
    let queue = |key| Queue::of(catalog, catalog.subscription(key)?);
    if let Some(target) = &task.target {
        return queue(target.key).ok_or(MoveState::TargetGone);
    }
    let origin = Origin::of(letter).ok_or(MoveState::OriginUnknown)?;
    let source = catalog.topic_named(&origin.topic).and_then(|topic| queue((topic.id, origin.subscription)));
    // Its topic may have been restored under another name.
    let source = source.or_else(|| queue(catalog.subscriptions().find(|it| it.key.1 == origin.subscription)?.key));
    Some(source.ok_or(MoveState::TargetGone)?).filter(|it| it.gives_up_to(dead)).ok_or(MoveState::OriginUnknown)
}
