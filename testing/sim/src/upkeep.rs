//! More topics for a storm: one compacted and one cut by retention, each written and read all the way through it, and one
//! with [`Reminders`]. The second may keep enough segments to have a manifest.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::{try_join, try_join_all};
use tidelog_proto::SettingsChange;
use tokio::time::sleep;

use crate::cluster::{Cluster, until};
use crate::keyed::Keyed;
use crate::reminders::Reminders;

pub(crate) struct Upkept<'a> {
    cluster: &'a Cluster,
    table: Option<Keyed<'a>>,
    window: Option<Keyed<'a>>,
    reminders: Option<Reminders<'a>>,
}

impl<'a> Upkept<'a> {
    /// Each topic is there in some runs only.
    pub(crate) async fn create(cluster: &'a Cluster, replicas: u32) -> Result<Self> {
        let dice = &cluster.dice;
        let common = SettingsChange {
            replicas: Some(replicas),
            retention: Some(Duration::ZERO),
            segment_age: Some(Duration::from_secs(1)),
            segment_bytes: Some(dice.pick(&[4 << 10, 1 << 20])),
            ..SettingsChange::default()
        };
        let mut this = Self { cluster, table: None, window: None, reminders: None };
        if !dice.one_in(3) {
            let tombstone_grace = Some(Duration::from_secs(dice.pick(&[0, 3, 3600])));
            let settings = SettingsChange { compact: Some(true), tombstone_grace, ..common };
            this.table = Some(Keyed::create(cluster, "table", settings).await?);
        }
        if dice.one_in(2) {
            let (retention_bytes, segment_bytes) =
                dice.pick(&[(8 << 10, common.segment_bytes), (40 << 10, Some(4 << 10)), (80 << 10, Some(4 << 10))]);
            let settings = SettingsChange { retention_bytes: Some(retention_bytes), segment_bytes, ..common };
            this.window = Some(Keyed::create(cluster, "window", settings).await?);
        }
        if cluster.shape.has_store && dice.one_in(2) {
            this.reminders = Some(Reminders::create(cluster, common).await?);
        }
        Ok(this)
    }

    /// Writes and reads until `stop` is set.
    pub(crate) async fn run(&self, stop: &Cell<bool>) -> Result<()> {
        let dice = &self.cluster.dice;
        let write = async |topic: &Keyed<'_>, deletes: bool| {
            while !stop.get() {
                let key = dice.between(0..=9) as u8;
                if deletes && dice.one_in(4) {
                    topic.delete(key).await?
                } else {
                    topic.put(key).await?
                }
                sleep(dice.millis(20..=200)).await;
            }
            anyhow::Ok(())
        };
        let read = async |topic: &Keyed<'_>| {
            while !stop.get() {
                topic.read(0, dice.pick(&[5, 100])).await?;
                sleep(dice.millis(200..=2000)).await;
            }
            Ok(())
        };
        let topics = self.table.iter().map(|topic| (topic, true)).chain(self.window.iter().map(|topic| (topic, false)));
        let keyed = try_join_all(topics.map(|(topic, deletes)| try_join(write(topic, deletes), read(topic))));
        try_join(keyed, try_join_all(self.reminders.iter().map(|it| it.run(stop)))).await.map(drop)
    }

    /// In the calm, compaction and retention must get done, and have removed only what they may.
    pub(crate) async fn check(&self) -> Result<()> {
        if let Some(table) = &self.table {
            table.settle().await?;
            table.expect_table().await?;
            table.carriers().await?;
        }
        if let Some(window) = &self.window {
            let is_cut = async || {
                let (Ok(partition), catalog) = (window.partition(), self.cluster.metadata.catalog()) else {
                    return false;
                };
                let seals = catalog.log(partition.id, tidelog_proto::LogKind::Messages).filter_map(|s| s.seal);
                let is_split = catalog
                    .manifests(partition.id)
                    .all(|it| it.seal.is_some_and(|it| it.first_offset > partition.start));
                let limit = catalog.settings_of(partition.id).and_then(|settings| settings.size_limit());
                is_split && Some(seals.skip(1).map(|seal| seal.size_bytes).sum::<u64>()) < limit
            };
            until("retention has caught up", is_cut).await?;
            ensure!(window.read(0, 100).await?.last().map_or(0, |last| last + 1) == window.end());
        }
        try_join_all(self.reminders.iter().map(Reminders::check)).await.map(drop)
    }
}
