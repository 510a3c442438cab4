//! Copies one topic's messages.

use std::ops::Range;

use futures::future::try_join_all;
use parking_lot::Mutex;
use tidelog_client::Topic;
use tidelog_client::mirroring::{self, Batches};
use tidelog_proto::batch::Batch;
use tidelog_proto::wire::batch::v1::Placement;
use tidelog_proto::{Error, ErrorCode, Offset, ProducerId, Result, SettingsChange, StoredBatch, Timestamp, limits};

use crate::Mirror;
use crate::metrics::TopicMetrics;
use crate::source::{Bounds, Look, Read, SourceTopic};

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

/// A copy that is stored before the growth is complete could count as older than that.
fn check_has_grown(copy: &Topic) -> Result<()> {
    if copy.growing { Err(Error::unavailable(format!("topic {:?} is growing", copy.name))) } else { Ok(()) }
}

impl<'a> Copier<'a> {
    /// Begins the mirror if need be. `None` if it has been cut over to.
    pub(crate) async fn open(mirror: &'a Mirror, topic: &str) -> Result<Option<Self>> {
        let (source, name) = (mirror.source.open(topic).await?, mirror.selection.copy_of(topic));
        let copy = mirroring::begin(&mirror.target, &name, source.settings, &source.identity).await?;
        if copy.mirror_of.is_empty() {
            return Ok(None);
        }
        check_has_grown(&copy)?;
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
            check_has_grown(&copy)?;
            let mut ends = self.ends.lock();
            ends.resize(copy.partitions.len(), Offset(0));
            ends.iter_mut().zip(&copy.partitions).for_each(|(end, it)| *end = it.end.map_or(*end, Offset))
        }
        Ok(!copy.mirror_of.is_empty())
    }

    /// Whether the copy has a message there.
    pub(crate) async fn has(&self, partition: u32, offset: Offset) -> Result<bool> {
        match self.target.fetch(partition, offset).await {
            Err(error) if error.code == ErrorCode::OffsetOutOfRange => Ok(false),
            fetched => Ok(fetched?.batches.first().is_some_and(|batch| batch.first_offset <= offset)),
        }
    }

    async fn grow_to(&self, partitions: usize) -> Result<()> {
        if partitions > self.ends.lock().len() {
            let change = SettingsChange { partitions: Some(partitions as u32), ..SettingsChange::default() };
            self.mirror.target.update_topic(&self.name, change).await?;
            self.look_again().await?;
        }
        Ok(())
    }

    /// How far each partition may be copied now.
    ///
    /// The copy grows when it has all that came before a growth of the source, and nothing later. So it remembers the same
    /// growth, by which its groups and subscriptions keep each key's order.
    pub(crate) async fn next_stage(&self, Look { bounds, growths }: &Look) -> Result<Vec<Option<Bounds>>> {
        for ends in growths {
            self.grow_to(ends.len()).await?;
            let is_passed = || self.ends.lock().iter().zip(ends).all(|(own, end)| own >= end);
            if self.ends.lock().len() == ends.len() && !is_passed() {
                let until = |(bounds, end): (&Option<Bounds>, &Offset)| {
                    bounds.map(|it| Bounds {
                        end: it.end.min(it.start.max(*end)),
                        held_back: it.held_back.max(1),
                        ..it
                    })
                };
                return Ok(bounds.iter().zip(ends).map(until).collect());
            }
            if !(is_passed() || (self.look_again().await? && is_passed())) {
                let (name, count) = (&self.name, ends.len());
                let why = format!(
                    "topic {name:?} has more partitions than the {count} that its source began with, so keys would lose their order; create it with that many"
                );
                return Err(Error::invalid(why));
            }
        }
        self.grow_to(bounds.len()).await.map(|()| bounds.clone())
    }

    /// Copies all that lies within these bounds.
    pub(crate) async fn catch_up(&self, bounds: &[Bounds]) -> Result<()> {
        let look = Look { bounds: bounds.iter().copied().map(Some).collect(), ..self.source.look().await? };
        for _ in 0..=look.growths.len() {
            let stage = self.next_stage(&look).await?.into_iter().flatten();
            try_join_all((0..).zip(stage).map(|(partition, bounds)| self.copy(partition, bounds))).await?;
        }
        Ok(())
    }

    /// Copies one partition as far as `bounds` go.
    pub(crate) async fn copy(&self, partition: u32, bounds: Bounds) -> Result<()> {
        let end = || self.ends.lock()[partition as usize];
        let copying = async {
            while end() < bounds.end {
                let _turn = self.mirror.turns.acquire().await;
                let reached = match end() {
                    from if from < bounds.start => self.pass_deleted(partition, from..bounds.start).await?,
                    from => self.store(partition, from, self.source.read(partition, from..bounds.end).await?).await?,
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
