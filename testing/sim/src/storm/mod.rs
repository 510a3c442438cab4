//! The random scenario: a workload, a storm of overlapping faults, and then a calm in which the cluster must heal.
//!
//! Each seed draws its own cluster, topic, load and subset of the faults, since a fault that is always present hides
//! what happens without it. Only one bookie ever loses stored data, and only while all copies are complete or were
//! when it last did. So a good copy always survives, and any loss is a bug.

mod strikes;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use futures::future::{OptionFuture, try_join_all};
use tidelog_checker::{Load, Workload, WriterKind};
use tidelog_proto::SettingsChange;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use self::strikes::{Kind, Storm};
use crate::cluster::{Cluster, until};
use crate::dice::Dice;
use crate::faults::Fault;
use crate::group::GroupLoad;
use crate::kafka::KafkaLoad;
use crate::node::{Node, Role, Shape};
use crate::queue::{QueueLoad, Workers};
use crate::sqs::SqsLoad;
use crate::transactions::TransactionLoad;
use crate::upkeep::Upkept;
use crate::way_back::WayBack;
use crate::{idle, managed};

const STORM: Duration = Duration::from_secs(10);

const KAFKA_PACE: Duration = Duration::from_millis(150);

pub(crate) fn shape(dice: &Dice) -> Shape {
    Shape {
        metadata_nodes: dice.pick(&[1, 3, 3, 3, 3, 3, 5]),
        bookies: dice.pick(&[3, 3, 3, 4, 4, 5]),
        brokers: dice.pick(&[2, 2, 3]),
        tail_cache_bytes: dice.pick(&[0, 16 << 10, 1 << 20]),
        has_store: dice.one_in(2),
        ..Shape::USUAL
    }
}

pub(crate) async fn run(cluster: Rc<Cluster>) -> Result<()> {
    let dice = &cluster.dice;
    let replicas = dice.pick(&[1, 3, 3, 3, 3, 3, if cluster.shape.bookies >= 5 { 5 } else { 3 }]);
    let settings = SettingsChange {
        partitions: Some(dice.pick(&[1, 1, 2, 3])),
        replicas: Some(replicas),
        // The metadata leader's clock may jump by more than any retention.
        retention: Some(Duration::ZERO),
        segment_bytes: Some(dice.pick(&[8 << 10, 64 << 10, 256 << 20])),
        segment_age: Some(Duration::from_secs(dice.pick(&[2, 3600, 3600]))),
        ..SettingsChange::default()
    };
    cluster.create_topic(settings).await?;
    let optional = [WriterKind::Idempotent, WriterKind::AcksOne, WriterKind::ById, WriterKind::Plain];
    let load = Load {
        writers: optional.into_iter().filter(|_| dice.one_in(2)).chain([WriterKind::Idempotent]).collect(),
        interval: Duration::from_millis(dice.pick(&[20, 60, 60, 200])),
        burst: dice.pick(&[1, 4]),
        body_bytes: 12..=dice.pick(&[40, 600, 6000]),
        ..cluster.load()
    };
    let kinds = draw_kinds(&cluster);
    let upkept = Upkept::create(&cluster, replicas).await?;
    let group = if dice.one_in(2) { Some(GroupLoad::create(&cluster, replicas).await?) } else { None };
    let mut queues = Vec::new();
    for (workers, odds) in [(Workers::Native, 2), (Workers::ShareGroup, 4)] {
        if dice.one_in(odds) {
            queues.push(QueueLoad::create(&cluster, replicas, workers).await?);
        }
    }
    let kafka = OptionFuture::from(dice.one_in(2).then(|| KafkaLoad::create(&cluster, replicas, KAFKA_PACE)))
        .await
        .transpose()?;
    let transactions = if dice.one_in(2) { Some(TransactionLoad::create(&cluster, replicas).await?) } else { None };
    let sqs = if dice.one_in(4) { Some(SqsLoad::create(&cluster).await?) } else { None };
    let way_back = if dice.one_in(3) { Some(WayBack::create(&cluster, replicas).await?) } else { None };
    tracing::info!(?settings, ?load, ?kinds);
    let mut workload = Workload::start(&cluster.env, load).await?;

    let victim = (replicas > 1).then(|| dice.pick(&cluster.all(Role::Bookie)));
    let storm = Storm::new(cluster.clone(), victim);
    let is_over = Cell::new(false);
    let rage = rage(&cluster, (&storm, &kinds), &is_over, || Ok(workload.history().violation().map_or(Ok(()), Err)?));
    let group = async { OptionFuture::from(group.as_ref().map(|group| group.run(&is_over))).await.unwrap_or(Ok(())) };
    let queues = try_join_all(queues.iter().map(|queue| queue.run(&is_over)));
    let conversions = [(); 2].map(|()| dice.one_in(2).then(|| dice.millis(0..=STORM.as_millis() as u64)));
    let kafka = async {
        OptionFuture::from(kafka.as_ref().map(|kafka| kafka.run(&is_over, conversions))).await.unwrap_or(Ok(()))
    };
    let managed = async { if dice.one_in(2) { managed::run(&cluster, replicas, &is_over).await } else { Ok(()) } };
    let transacting =
        async { OptionFuture::from(transactions.as_ref().map(|it| it.run(&is_over))).await.unwrap_or(Ok(())) };
    let sqs = async { OptionFuture::from(sqs.as_ref().map(|sqs| sqs.run(&is_over))).await.unwrap_or(Ok(())) };
    let way_back = async { OptionFuture::from(way_back.as_ref().map(|it| it.run(&is_over))).await.unwrap_or(Ok(())) };
    let gets_store = !cluster.shape.has_store && dice.one_in(5);
    let store = async {
        if gets_store {
            sleep(dice.millis(0..=STORM.as_millis() as u64)).await;
            cluster.add_store().await;
        }
        Ok(())
    };
    futures::try_join!(rage, upkept.run(&is_over), group, queues, kafka, transacting, sqs, managed, way_back, store)?;

    tracing::info!("calm");
    let before = workload.history().tally().confirmed;
    until("messages are confirmed again", async || workload.history().tally().confirmed > before + 10).await?;
    workload.stop_writers().await?;
    // A clock that is set back delays whatever waits for a time.
    cluster.nodes.iter().for_each(|node| node.clock.set_skew(0));
    upkept.check().await?;
    cluster.seal_and_heal().await?;
    OptionFuture::from(transactions.as_ref().map(TransactionLoad::check)).await.transpose()?;
    cluster.until_idle(if dice.one_in(16) { idle::LONG_REST } else { Duration::from_secs(5) }).await?;
    if gets_store || (cluster.shape.has_store && dice.one_in(4)) {
        cluster.until_bucket_is_tidy().await?;
    }
    let _most_copies = leave_one_copy(&cluster, replicas, storm.rotten());
    let tally = workload.finish().await?;
    tracing::info!(?tally);
    Ok(())
}

/// A storm with transactions as its only load.
pub(crate) async fn run_on_transactions(cluster: Rc<Cluster>) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let load = TransactionLoad::create(&cluster, 3).await?;
    rage_on(&cluster, async |is_over| load.run(is_over).await).await?;

    tracing::info!("calm");
    cluster.nodes.iter().for_each(|node| node.clock.set_skew(0));
    cluster.kill_all(Role::Broker).lasting(Duration::from_millis(10)).await;
    load.check().await
}

/// A storm with SQS's clients as its only load.
pub(crate) async fn run_on_sqs(cluster: Rc<Cluster>) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let load = SqsLoad::create(&cluster).await?;
    rage_on(&cluster, async |is_over| load.run(is_over).await).await
}

/// A storm with one of Kafka's share groups as its only load.
pub(crate) async fn run_on_share_group(cluster: Rc<Cluster>) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let load = QueueLoad::create(&cluster, 3, Workers::ShareGroup).await?;
    rage_on(&cluster, async |is_over| load.run(is_over).await).await
}

/// A storm whose only load is deleted, restored and mirrored.
pub(crate) async fn run_on_way_back(cluster: Rc<Cluster>) -> Result<()> {
    cluster.create_topic(SettingsChange::default()).await?;
    let prepared = WayBack::create(&cluster, 3).await?;
    rage_on(&cluster, async |is_over| prepared.run(is_over).await).await
}

/// Runs a single load under more of the faults that move partitions and coordinators. Some of those aim at the owner of
/// the scenarios' topic, which must exist.
async fn rage_on(cluster: &Rc<Cluster>, load: impl AsyncFnOnce(&Cell<bool>) -> Result<()>) -> Result<()> {
    let mut kinds = draw_kinds(cluster);
    kinds.extend([Kind::KillOwner, Kind::KillOwner, Kind::Freeze, Kind::CutLinks, Kind::Zombie]);
    tracing::info!(?kinds);
    let victim = cluster.dice.pick(&cluster.all(Role::Bookie));
    let (storm, is_over) = (Storm::new(cluster.clone(), Some(victim)), Cell::new(false));
    futures::try_join!(rage(cluster, (&storm, &kinds), &is_over, || Ok(())), load(&is_over)).map(drop)
}

fn draw_kinds(cluster: &Cluster) -> Vec<Kind> {
    let dice = &cluster.dice;
    let mut kinds: Vec<_> = Kind::ALL.into_iter().filter(|_| dice.one_in(3)).chain([dice.pick(&Kind::ALL)]).collect();
    if cluster.shape.has_store && dice.one_in(2) {
        kinds.extend([Kind::StoreTrouble; 3]);
    }
    kinds
}

/// Strikes for the length of a storm, or until `check` fails. Then it sets `is_over`, and waits for the faults to end.
async fn rage(
    cluster: &Cluster,
    (storm, kinds): (&Rc<Storm>, &[Kind]),
    is_over: &Cell<bool>,
    check: impl Fn() -> Result<()>,
) -> Result<()> {
    let dice = &cluster.dice;
    let (mut faults, calm_at, longest_lull) = (JoinSet::new(), Instant::now() + STORM, dice.pick(&[600, 1500, 3000]));
    while Instant::now() < calm_at {
        sleep(dice.millis(0..=longest_lull)).await;
        faults.spawn_local(storm.clone().strike(dice.pick(kinds)));
        check()?;
    }
    is_over.set(true);
    faults.join_all().await.into_iter().try_for_each(|outcome| outcome)
}

/// Takes so many bookies away that the last read finds a copy that is missing or wrong.
fn leave_one_copy(cluster: &Cluster, replicas: u32, rotten: Option<Rc<Node>>) -> Fault {
    let mut bookies = cluster.all(Role::Bookie);
    // The scrubber takes longer than a run to find all rot, so a bookie that has some is among those that go.
    let first = rotten.unwrap_or_else(|| cluster.dice.pick(&bookies));
    bookies.rotate_left(first.number as usize - 1);
    bookies.iter().take(replicas as usize - 1).map(|bookie| cluster.kill(bookie)).collect()
}
