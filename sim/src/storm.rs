//! The random scenario: a workload, a storm of overlapping faults, and then a calm in which the cluster must heal.
//!
//! Each seed draws its own cluster, topic, load and subset of the faults, since a fault that is always present hides
//! what happens without it. Only one bookie ever loses stored data, and only while all copies are complete or were
//! when it last did. So a good copy always survives, and any loss is a bug.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::{OptionFuture, try_join4};
use tidelog_audit::{Load, Workload, WriterKind};
use tidelog_env::disk::Failure;
use tidelog_metadata::{Catalog, Command, Segment};
use tidelog_proto::{LogKind, SettingsChange};
use tokio::sync::{Mutex, RwLock};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::cluster::{CLIENTS, Cluster, until};
use crate::dice::Dice;
use crate::faults::{Fault, hosts};
use crate::group::GroupLoad;
use crate::links::Cut;
use crate::node::{Node, Role, Shape};
use crate::queue::QueueLoad;
use crate::upkeep::Upkept;

const STORM: Duration = Duration::from_secs(10);

/// A bookie marks its last flush well within this time. Rot in an unmarked flush cannot be told from a torn write.
const MARKED_WITHIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
enum Kind {
    Kill,
    KillOwner,
    Stop,
    PowerCut,
    Blackout,
    Freeze,
    Isolate,
    CutLinks,
    Split,
    Zombie,
    Delay,
    Leap,
    ClockJump,
    SlowDisk,
    FullDisk,
    DiskErrors,
    Rot,
    Wipe,
    Leave,
    ReplaceMetadata,
    StoreTrouble,
}

impl Kind {
    #[rustfmt::skip]
    const ALL: [Self; 21] = [
        Self::Kill, Self::KillOwner, Self::Stop, Self::PowerCut, Self::Blackout, Self::Freeze, Self::Isolate,
        Self::CutLinks, Self::Split, Self::Zombie, Self::Delay, Self::Leap, Self::ClockJump, Self::SlowDisk,
        Self::FullDisk, Self::DiskErrors, Self::Rot, Self::Wipe, Self::Leave, Self::ReplaceMetadata,
        Self::StoreTrouble,
    ];
}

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

struct Storm {
    cluster: Rc<Cluster>,
    /// The one bookie that may lose data. With a single replica there is none.
    victim: Option<Rc<Node>>,
    rotted: Cell<bool>,
    /// Written while the victim rots; read by every fault that could keep it from marking its last flush.
    victim_undisturbed: RwLock<()>,
    /// Held until the cluster has made up for a wiped disk.
    wiping: Mutex<()>,
    replacing: Mutex<()>,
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
    let mut kinds: Vec<_> = Kind::ALL.into_iter().filter(|_| dice.one_in(3)).chain([dice.pick(&Kind::ALL)]).collect();
    if cluster.shape.has_store && dice.one_in(2) {
        kinds.extend([Kind::StoreTrouble; 3]);
    }
    let upkept = Upkept::create(&cluster, replicas).await?;
    let group = if dice.one_in(2) { Some(GroupLoad::create(&cluster, replicas).await?) } else { None };
    let queue = if dice.one_in(2) { Some(QueueLoad::create(&cluster, replicas).await?) } else { None };
    tracing::info!(?settings, ?load, ?kinds);
    let mut workload = Workload::start(&cluster.env, load).await?;

    let victim = (replicas > 1).then(|| dice.pick(&cluster.all(Role::Bookie)));
    let (rotted, victim_undisturbed, wiping, replacing) = Default::default();
    let storm = Rc::new(Storm { cluster: cluster.clone(), victim, rotted, victim_undisturbed, wiping, replacing });
    let (mut faults, calm_at, longest_lull) = (JoinSet::new(), Instant::now() + STORM, dice.pick(&[600, 1500, 3000]));
    let is_over = Cell::new(false);
    let rage = async {
        while Instant::now() < calm_at {
            sleep(dice.millis(0..=longest_lull)).await;
            faults.spawn_local(storm.clone().strike(dice.pick(&kinds)));
            workload.history().violation().map_or(Ok(()), Err)?;
        }
        is_over.set(true);
        faults.join_all().await.into_iter().try_for_each(|outcome| outcome)
    };
    let group = async { OptionFuture::from(group.as_ref().map(|group| group.run(&is_over))).await.unwrap_or(Ok(())) };
    let queue = async { OptionFuture::from(queue.as_ref().map(|queue| queue.run(&is_over))).await.unwrap_or(Ok(())) };
    try_join4(rage, upkept.run(&is_over), group, queue).await?;

    tracing::info!("calm");
    let before = workload.history().tally().confirmed;
    until("messages are confirmed again", async || workload.history().tally().confirmed > before + 10).await?;
    workload.stop_writers().await?;
    // A clock that is set back delays whatever waits for a time.
    cluster.nodes.iter().for_each(|node| node.clock.set_skew(0));
    upkept.check().await?;
    seal_and_heal(&cluster).await?;
    if cluster.shape.has_store && dice.one_in(4) {
        cluster.until_bucket_is_tidy().await?;
    }
    let _most_copies = leave_one_copy(&cluster, replicas, storm.rotted.get().then(|| storm.victim.clone()).flatten());
    let tally = workload.finish().await?;
    tracing::info!(?tally);
    Ok(())
}

/// Restarts the brokers, which empties their caches and has every segment sealed, and waits for complete copies.
pub(crate) async fn seal_and_heal(cluster: &Cluster) -> Result<()> {
    cluster
        .all(Role::Broker)
        .iter()
        .map(|broker| cluster.kill(broker))
        .collect::<Fault>()
        .lasting(Duration::from_millis(10))
        .await;
    let is_at_rest = |catalog: &Catalog, segment: &Segment| {
        let covered = catalog.partition(segment.id.partition).map_or(0, |partition| partition.upkeep.covered);
        segment.seal.is_some() && (segment.id.log != LogKind::Messages || segment.id.number < covered)
    };
    let all_sealed =
        async || cluster.metadata.sync().await.is_ok_and(|now| now.segments().all(|s| is_at_rest(&now, s)));
    until("every segment is sealed", all_sealed).await?;
    cluster.until_healthy().await
}

/// Takes so many bookies away that the last read finds a copy that is missing or wrong.
fn leave_one_copy(cluster: &Cluster, replicas: u32, rotten: Option<Rc<Node>>) -> Fault {
    let mut bookies = cluster.all(Role::Bookie);
    // The scrubber takes longer than a run to find all rot, so a bookie that has some is among those that go.
    let first = rotten.unwrap_or_else(|| cluster.dice.pick(&bookies));
    bookies.rotate_left(first.number as usize - 1);
    bookies.iter().take(replicas as usize - 1).map(|bookie| cluster.kill(bookie)).collect()
}

impl Storm {
    async fn strike(self: Rc<Self>, kind: Kind) -> Result<()> {
        match kind {
            Kind::Rot => self.rot().await,
            Kind::Wipe => self.wipe().await?,
            Kind::Zombie => self.raise_zombie().await,
            Kind::Leave => self.leave().await,
            Kind::ReplaceMetadata => self.replace_metadata_node().await?,
            _ => {
                let _undisturbed = self.victim_undisturbed.read().await;
                let longest = self.cluster.dice.pick(&[100, 1500, 1500, 5000, 9000]);
                self.begin(kind).lasting(self.cluster.dice.millis(5..=longest)).await;
            }
        }
        Ok(())
    }

    /// Starts a fault that needs nothing but time to end.
    fn begin(&self, kind: Kind) -> Fault {
        let (cluster, dice) = (&self.cluster, &self.cluster.dice);
        let node = dice.pick(&cluster.nodes);
        let with_disk =
            dice.pick(&[cluster.all(Role::Bookie), cluster.all(Role::Bookie), cluster.all(Role::Metadata)].concat());
        let cut = dice.pick(&[Cut::Hold, Cut::Drop, Cut::DropOneWay]);
        let some_hosts = || hosts(&cluster.nodes).into_iter().chain([CLIENTS.to_owned()]).filter(|_| dice.one_in(2));
        match kind {
            Kind::Kill => cluster.kill(&node),
            Kind::KillOwner => cluster.kill(&cluster.owner().unwrap_or(node)),
            Kind::Stop => cluster.stop(&node),
            Kind::PowerCut => cluster.cut_power(&node),
            Kind::Blackout => cluster.nodes.iter().map(|node| cluster.cut_power(node)).collect(),
            Kind::Freeze => cluster.freeze(&cluster.owner().ok().filter(|_| dice.one_in(2)).unwrap_or(node)),
            Kind::Isolate => cluster.isolate(&node, cut),
            Kind::CutLinks => {
                cluster.cut(&cluster.owner().ok().filter(|_| dice.one_in(2)).unwrap_or(node).host, some_hosts(), cut)
            }
            Kind::Split => {
                let (one, other): (Vec<_>, Vec<_>) = hosts(&cluster.nodes).into_iter().partition(|_| dice.one_in(2));
                one.iter().map(|host| cluster.cut(host, other.clone(), cut)).collect()
            }
            Kind::Delay => cluster.delay(&node, dice.millis(50..=1500)),
            Kind::SlowDisk => cluster.slow_disk(&with_disk, dice.millis(20..=MARKED_WITHIN.as_millis() as u64 / 4)),
            Kind::FullDisk => cluster.fill_disk(&with_disk),
            Kind::DiskErrors => {
                let failure = dice.pick(&[Failure::Read, Failure::Write, Failure::Flush]);
                cluster.fail_disk(&with_disk, failure, dice.pick(&[1, 1, 50]))
            }
            Kind::StoreTrouble => cluster.store_weather(match dice.between(0..=3) {
                0 => |weather| &mut weather.down,
                1 => |weather| &mut weather.slow,
                _ => |weather| &mut weather.flaky,
            }),
            Kind::Leap => {
                tracing::info!(node.host, "leaps");
                node.leap(dice.millis(200..=8000));
                Fault::default()
            }
            Kind::ClockJump => {
                // Brokers' clocks bound the five minutes for which ids are remembered, so theirs stay within reason.
                let most: u64 = if node.role == Role::Broker { 60_000 } else { 400 * 86_400_000 };
                node.clock.set_skew(dice.between(0..=2 * most) as i64 - most as i64);
                Fault::default()
            }
            Kind::Rot | Kind::Wipe | Kind::Zombie | Kind::Leave | Kind::ReplaceMetadata => {
                unreachable!("has its own steps")
            }
        }
    }

    async fn rot(&self) {
        let Some(victim) = &self.victim else { return };
        let _undisturbed = self.victim_undisturbed.write().await;
        sleep(MARKED_WITHIN).await;
        if victim.is_ready() {
            self.rotted.set(true);
            self.cluster.rot(victim, self.cluster.dice.one_in(4));
            sleep(MARKED_WITHIN).await;
            if self.cluster.dice.one_in(2) {
                self.cluster.kill(victim).lasting(Duration::from_millis(10)).await;
            }
        }
    }

    async fn wipe(&self) -> Result<()> {
        let (Some(victim), Ok(_wiping)) = (&self.victim, self.wiping.try_lock()) else { return Ok(()) };
        self.cluster.wipe(victim).lasting(self.cluster.dice.millis(5..=2000)).await;
        self.cluster.until_healthy().await
    }

    /// An owner is deposed without hearing of it or of its bookies' restart, and then gets publishes again.
    async fn raise_zombie(&self) {
        let (cluster, dice) = (&self.cluster, &self.cluster.dice);
        let Ok(owner) = cluster.owner() else { return };
        let _undisturbed = self.victim_undisturbed.read().await;
        let _unaware = cluster.cut(&owner.host, hosts(&cluster.all(Role::Metadata)), Cut::Hold);
        let callers = hosts(&cluster.all(Role::Broker)).into_iter().chain([CLIENTS.to_owned()]);
        let idle = cluster.cut(&owner.host, callers, Cut::Hold);
        sleep(dice.millis(800..=1500)).await;
        let bookies = cluster.all(Role::Bookie).into_iter().filter(|_| !dice.one_in(4));
        bookies.map(|bookie| cluster.kill(&bookie)).collect::<Fault>().lasting(Duration::from_millis(10)).await;
        idle.lasting(dice.millis(500..=1500)).await;
        sleep(dice.millis(200..=1000)).await;
    }

    /// Drains a broker or decommissions a bookie for a while.
    async fn leave(&self) {
        let (metadata, dice) = (&self.cluster.metadata, &self.cluster.dice);
        let catalog = metadata.catalog();
        let role = dice.pick(&[tidelog_metadata::NodeRole::Broker, tidelog_metadata::NodeRole::Bookie]);
        let nodes: Vec<_> = catalog.nodes(role).map(|node| node.id).collect();
        let Some(node) = (!nodes.is_empty()).then(|| dice.pick(&nodes)) else { return };
        for leaving in [true, false] {
            let outcome = metadata.propose_until_decided(Command::SetLeaving { node, leaving }).await;
            tracing::info!(%node, leaving, ?outcome);
            sleep(dice.millis(100..=3000)).await;
        }
    }

    async fn replace_metadata_node(&self) -> Result<()> {
        let cluster = &self.cluster;
        let Some(_replacing) = self.replacing.try_lock().ok().filter(|_| cluster.shape.metadata_nodes > 1) else {
            return Ok(());
        };
        let node = cluster.dice.pick(&cluster.all(Role::Metadata));
        node.joins.set(true);
        cluster.wipe(&node).lasting(cluster.dice.millis(5..=1000)).await;
        let mut outcome = Ok(());
        let replaced = until("the metadata node is replaced", async || {
            outcome = cluster.metadata.replace_member(node.number, node.number, &node.address()).await;
            outcome.is_ok()
        });
        let replaced = replaced.await;
        ensure!(replaced.is_ok(), "{} was not replaced: {outcome:?}", node.host);
        cluster.until_healthy().await.context("after a metadata node was replaced")
    }
}
