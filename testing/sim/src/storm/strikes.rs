//! The kinds of fault in a storm: whom each strikes, for how long, and which must not overlap.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidelog_metadata::{Command, NodeRole};
use tidelog_test_disk::Failure;
use tokio::sync::{Mutex, RwLock};
use tokio::time::sleep;

use crate::cluster::{CLIENTS, Cluster, until};
use crate::faults::{Fault, hosts};
use crate::links::Cut;
use crate::node::{Node, Role};
use crate::restores;

/// A bookie marks its last flush well within this time. Rot in an unmarked flush cannot be told from a torn write.
const MARKED_WITHIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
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
    RestoreBookie,
    RestoreMetadata,
    Leave,
    ReplaceMetadata,
    StoreTrouble,
}

impl Kind {
    #[rustfmt::skip]
    pub(super) const ALL: [Self; 23] = [
        Self::Kill, Self::KillOwner, Self::Stop, Self::PowerCut, Self::Blackout, Self::Freeze, Self::Isolate,
        Self::CutLinks, Self::Split, Self::Zombie, Self::Delay, Self::Leap, Self::ClockJump, Self::SlowDisk,
        Self::FullDisk, Self::DiskErrors, Self::Rot, Self::Wipe, Self::Leave, Self::ReplaceMetadata,
        Self::StoreTrouble, Self::RestoreBookie, Self::RestoreMetadata,
    ];
}

pub(super) struct Storm {
    cluster: Rc<Cluster>,
    /// The one bookie that may lose data. With a single replica there is none.
    victim: Option<Rc<Node>>,
    rotted: Cell<bool>,
    /// Written while the victim rots; read by every fault that could keep it from marking its last flush.
    victim_undisturbed: RwLock<()>,
    /// Held until the cluster has made up for a wiped or restored disk.
    wiping: Mutex<()>,
    replacing: Mutex<()>,
}

impl Storm {
    pub(super) fn new(cluster: Rc<Cluster>, victim: Option<Rc<Node>>) -> Rc<Self> {
        let (rotted, victim_undisturbed, wiping, replacing) = Default::default();
        Rc::new(Self { cluster, victim, rotted, victim_undisturbed, wiping, replacing })
    }

    /// The bookie that has had some of its data damaged, if one has.
    pub(super) fn rotten(&self) -> Option<Rc<Node>> {
        self.victim.clone().filter(|_| self.rotted.get())
    }

    pub(super) async fn strike(self: Rc<Self>, kind: Kind) -> Result<()> {
        match kind {
            Kind::Rot => self.rot().await,
            Kind::Wipe => self.wipe().await?,
            Kind::RestoreBookie => self.restore_bookie().await?,
            Kind::RestoreMetadata => self.restore_metadata_node().await?,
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
            Kind::Rot
            | Kind::Wipe
            | Kind::RestoreBookie
            | Kind::RestoreMetadata
            | Kind::Zombie
            | Kind::Leave
            | Kind::ReplaceMetadata => {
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

    async fn restore_bookie(&self) -> Result<()> {
        let (Some(victim), Ok(_wiping)) = (&self.victim, self.wiping.try_lock()) else { return Ok(()) };
        restores::strike_bookie(&self.cluster, victim).await
    }

    async fn restore_metadata_node(&self) -> Result<()> {
        match self.replacing.try_lock() {
            Ok(_replacing) if self.cluster.shape.metadata_nodes > 1 => {
                restores::strike_metadata_node(&self.cluster).await
            }
            _ => Ok(()),
        }
    }

    /// An owner is deposed without hearing of it or of its bookies' restart, and then gets publishes again.
    async fn raise_zombie(&self) {
        let (cluster, dice) = (&self.cluster, &self.cluster.dice);
        let Ok(owner) = cluster.owner() else { return };
        let _undisturbed = self.victim_undisturbed.read().await;
        let _unaware = cluster.cut_from_metadata(&owner, Cut::Hold);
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
        let role = dice.pick(&[NodeRole::Broker, NodeRole::Bookie]);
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
