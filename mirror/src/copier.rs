//! Copies one topic's messages.

use std::ops::Range;

use futures::future::try_join_all;
use parking_lot::Mutex;
use tidelog_client::mirroring::{self, Batches};
use tidelog_proto::batch::Batch;
use tidelog_proto::wire::batch::v1::Placement;
use tidelog_proto::{Error, ErrorCode, Offset, ProducerId, Result, SettingsChange, StoredBatch, Timestamp, limits};

use crate::Mirror;
use crate::metrics::TopicMetrics;
use crate::source::{Bounds, Read, SourceTopic};

pub(crate) struct Copier<'a> {
    mirror: &'a Mirror,
    pub(crate) source: SourceTopic,
    /// The copy's name.
    pub(crate) name: String,
    target: Batches,
    /// An offset that each partition of the copy has reached. Another mirror may have taken it further.
    ends: Mutex<Vec<Offset>>,
    pub(crate) metrics: TopicMetrics,
}

impl<'a> Copier<'a> {
    /// Begins the mirror if need be. `None` if it has been cut over to.
    pub(crate) async fn open(mirror: &'a Mirror, topic: &str) -> Result<Option<Self>> {
        let (source, name) = (mirror.source.open(topic).await?, mirror.selection.copy_of(topic));
        let copy = mirroring::begin(&mirror.target, &name, source.settings, &source.identity).await?;
        if copy.mirror_of.is_empty() {
            return Ok(None);
        }
        let target = Batches::open(&mirror.target, &name).await?;
        if target.topic_id() != copy.id {
            return Err(crate::source::replaced(&name));
        }
        // A partition that does not answer is at least at its start. What it has is then offered again, and not stored.
        let ends = Mutex::new(copy.partitions.iter().map(|it| Offset(it.end.unwrap_or(it.start))).collect());
        Ok(Some(Self { mirror, metrics: mirror.metrics.of_topic(&name), source, name, target, ends }))
    }

    pub(crate) fn ends(&self) -> Vec<Offset> {
        self.ends.lock().clone()
    }

    /// Asks the copy where it ends, and tells whether it is still a mirror.
    pub(crate) async fn look_again(&self) -> Result<bool> {
        let copy = self.mirror.target.topic(&self.name).await?;
        if copy.id != self.target.topic_id() {
            return Err(crate::source::replaced(&self.name));
        }
        if !copy.mirror_of.is_empty() {
            self.ends.lock().iter_mut().zip(&copy.partitions).for_each(|(end, it)| *end = it.end.map_or(*end, Offset));
        }
        Ok(!copy.mirror_of.is_empty())
    }

    /// Gives the copy as many partitions as the source has.
    pub(crate) async fn grow_to(&self, partitions: usize) -> Result<()> {
        if partitions > self.ends.lock().len() {
            let change = SettingsChange { partitions: Some(partitions as u32), ..SettingsChange::default() };
            self.mirror.target.update_topic(&self.name, change).await?;
            self.ends.lock().resize(partitions, Offset(0));
        }
        Ok(())
    }

    /// Copies all that lies within these bounds.
    pub(crate) async fn catch_up(&self, bounds: &[Bounds]) -> Result<()> {
        self.grow_to(bounds.len()).await?;
        try_join_all((0..).zip(bounds).map(|(partition, bounds)| self.copy(partition, *bounds))).await.map(drop)
    }

    /// Copies one partition as far as `bounds` go.
    pub(crate) async fn copy(&self, partition: u32, bounds: Bounds) -> Result<()> {
        let end = || self.ends.lock()[partition as usize];
        let copying = async {
            while end() < bounds.end {
                let _turn = self.mirror.turns.acquire().await;
                let reached = match end() {
                    from if from < bounds.start => self.pass_deleted(partition, from..bounds.start).await?,
                    from => self.store(partition, from, self.source.read(partition, from).await?).await?,
                };
                if reached <= end() {
                    return Err(Error::unavailable(format!("the source serves nothing at offset {reached} yet")));
                }
                self.ends.lock()[partition as usize] = reached;
            }
            Ok(())
        };
        copying.await.map_err(|error: Error| error.within(format_args!("partition {partition}")))
    }

    /// The source no longer has the messages at `offsets`. A new copy starts after them, and has missed none.
    async fn pass_deleted(&self, partition: u32, offsets: Range<Offset>) -> Result<Offset> {
        if offsets.start == Offset(0) {
            return self.target.skip(partition, (offsets.start, offsets.end), true).await.map(|()| offsets.end);
        }
        let reached = self.store(partition, offsets.start, Read { batches: Vec::new(), reached: offsets.end }).await?;
        tracing::warn!(
            topic = self.name,
            partition,
            ?offsets,
            "the source has deleted messages before they were copied"
        );
        self.metrics.missed_offsets.inc_by(offsets.end - offsets.start);
        Ok(reached)
    }

    /// Stores what has been read `from` an offset on, and returns how far that goes.
    async fn store(&self, partition: u32, from: Offset, Read { batches, reached }: Read) -> Result<Offset> {
        let now = Timestamp::from(self.mirror.env.clock.now());
        let copies = move || {
            let of_batch = |stored: StoredBatch| {
                let first = stored.first_offset;
                stored.copies(from, now).map_err(|error| error.within(format_args!("the batch at offset {first}")))
            };
            batches.into_iter().map(of_batch).collect::<Result<Vec<_>>>()
        };
        let copies = self.mirror.env.compute(copies).await?.concat();
        let (messages, size_bytes) = (
            copies.iter().map(|it| u64::from(it.batch.message_count())).sum(),
            copies.iter().map(|it| it.batch.size_bytes() as u64).sum(),
        );
        let ends_in_gap = copies.last().map_or(from, StoredBatch::next_offset) < reached;
        let nothing = ends_in_gap
            .then(|| StoredBatch { first_offset: reached, batch: Batch::marker((ProducerId(0), 0), true, now) });

        let (mut after, mut placed) = (from, Vec::new());
        for copy in copies.into_iter().chain(nothing) {
            let (first, next) = (copy.first_offset, copy.next_offset());
            if first < after {
                return Err(Error::new(
                    ErrorCode::DataDamaged,
                    format!("the source serves offset {first} after {after}"),
                ));
            }
            if first - after > limits::GAP_OFFSETS {
                self.target.store(partition, std::mem::take(&mut placed)).await?;
                self.target.skip(partition, (std::mem::replace(&mut after, first), first), false).await?;
            }
            placed.push((Placement { after: after.0, first: first.0 }, copy.batch));
            after = next;
        }
        self.target
            .store(partition, placed)
            .await
            .map_err(|error| error.within(format_args!("offsets {from} to {reached}")))?;
        self.metrics.copied_messages.inc_by(messages);
        self.metrics.copied_bytes.inc_by(size_bytes);
        Ok(reached)
    }
}
