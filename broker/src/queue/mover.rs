//! Moves a queue's dead letters to their topic, and back when they are redriven.

use std::convert::Infallible;
use std::sync::Arc;

use tidelog_metadata::Topic;
use tidelog_proto::batch::{BatchBuilder, Compression, ProducerStamp};
use tidelog_proto::dead_letter::{self, Obituary};
use tidelog_proto::{Acks, Error, ErrorCode, FetchLimits, Message, Offset, Position, Result};

use super::live::{Live, RETRY};
use super::machine::{Moved, Place, Transfer};
use super::reader::private_id;
use crate::core::Turn;

/// One move is one batch, of at most so many messages and about so many bytes.
const MOVE_MESSAGES: usize = 1_000;
const MOVE_BYTES: usize = 4 << 20;

impl Live {
    pub(super) async fn move_letters(&self) -> Result<Infallible> {
        let (mut backoff, mut is_failing) = (RETRY, false);
        loop {
            self.chore(|queue, _| (queue.poll_transfer().is_some() || queue.poll_movable(1).is_some()).then_some(()))
                .await?;
            let Err(error) = Box::pin(self.move_some()).await else {
                (backoff, is_failing) = (RETRY, false);
                continue;
            };
            if !error.code.is_transient() && !std::mem::replace(&mut is_failing, true) {
                let subscription = self.audience()?.subscription;
                tracing::warn!(subscription = subscription.name, %error, "dead letters cannot be moved, and wait");
            }
            backoff.pause(self.host.core.env()).await;
        }
    }

    async fn move_some(&self) -> Result<()> {
        let (begun, movable) = self.look(|queue, _| (queue.poll_transfer(), queue.poll_movable(MOVE_MESSAGES)))?;
        let messages = match (begun, movable) {
            (Some((Transfer { from, offsets, .. }, _)), _) => {
                self.gather(from, &Vec::from_iter(offsets), true).await?.1
            }
            (None, Some((from, mut offsets))) => {
                let to = if from == self.host.place { self.graveyard().await? } else { self.host.place };
                offsets.truncate(self.most_for(to)?);
                let (count, messages) = self.gather(from, &offsets, false).await?;
                let transfer = Transfer { from, to, offsets: offsets[..count].iter().copied().collect() };
                self.change(|queue, _| queue.handle_transfer_begun(transfer, self.host.core.env().random.next_u64()))?;
                messages
            }
            (None, None) => return Ok(()),
        };
        // Were the publish first, a successor that did not know of it would publish under the same sequence again.
        self.stored(false).await?;
        let Some((transfer, stamp)) = self.look(|queue, _| queue.poll_transfer())? else { return Ok(()) };
        let moved =
            if messages.is_empty() { Moved::Beyond } else { self.publish(transfer.to, &messages, stamp).await? };
        self.change(|queue, it| queue.handle_transfer_ended(moved, it.now))
    }

    /// The messages to publish for all of `offsets` or for the first few, and how many of those that covers.
    async fn gather(&self, from: Place, offsets: &[u64], needs_all: bool) -> Result<(usize, Vec<Message>)> {
        let (mut count, mut messages) = (0, Vec::new());
        while count < offsets.len() && (count == 0 || needs_all) {
            let (covered, more) = match from == self.host.place {
                true => self.read_condemned(&offsets[count..]).await?,
                false => self.read_dead(from, &offsets[count..]).await?,
            };
            count += covered;
            messages.extend(more);
        }
        Ok((count, messages))
    }

    async fn read_condemned(&self, offsets: &[u64]) -> Result<(usize, Vec<Message>)> {
        let read = self.audience()?.messages(&self.host, offsets, MOVE_BYTES, true).await?;
        let letters = self.look(|queue, it| {
            let letter = |stored: &tidelog_proto::StoredMessage| {
                let (attempts, reason) = queue.obituary(stored.offset.0);
                Obituary { topic: &it.topic.name, reader: &it.subscription.name, attempts, reason: &reason }
                    .letter(stored)
            };
            read.messages.iter().map(letter).collect()
        })?;
        Ok((read.count, letters))
    }

    /// Letters that have gone from their topic are passed over.
    async fn read_dead(&self, (topic, partition): Place, offsets: &[u64]) -> Result<(usize, Vec<Message>)> {
        let (core, before) = (&self.host.core, |end: Offset| offsets.partition_point(|offset| *offset < end.0).max(1));
        let Some(dead) = self.topic(topic).await? else { return Ok((offsets.len(), Vec::new())) };
        let limits = FetchLimits { max_messages: MOVE_MESSAGES, max_bytes: MOVE_BYTES / 4, ..FetchLimits::default() };
        let fetched = match core
            .fetch(&core.route_to(&dead, partition).await?, Position::Offset(Offset(offsets[0])), limits)
            .await
        {
            Err(Error { offsets: Some(kept), .. }) => return Ok((before(kept.start), Vec::new())),
            fetched => fetched?,
        };
        let (mut messages, mut size_bytes, mut reached) = (Vec::new(), 0, fetched.next_offset());
        for batch in &fetched.batches {
            if size_bytes > MOVE_BYTES {
                reached = batch.first_offset;
                break;
            }
            for letter in batch.messages(partition, fetched.offset)? {
                let letter = letter?;
                if offsets.binary_search(&letter.offset.0).is_ok() {
                    let id = private_id(self.key.1, format_args!("{topic}:{partition}:{}", letter.offset));
                    size_bytes += letter.message.size_bytes();
                    messages.push(dead_letter::revived(&letter.message).with_id(id));
                }
            }
        }
        Ok((before(reached), messages))
    }

    /// This queue's partition of the dead-letter topic, which is created if it is missing.
    async fn graveyard(&self) -> Result<Place> {
        let core = &self.host.core;
        let (name, replicas) =
            self.look(|_, it| (it.subscription.settings.dead_letter_topic.clone(), it.topic.settings.replicas))?;
        let dead = match core.topic(&name).await {
            Err(error) if error.code == ErrorCode::TopicNotFound => {
                core.create_topic(&name, dead_letter::topic_settings(replicas)).await?.0
            }
            found => found?,
        };
        if dead.settings.compact {
            return Err(Error::invalid(format!("topic {name:?} is compacted, and would not keep them; name another")));
        }
        Ok((dead.id, self.host.place.1 % dead.settings.partitions))
    }

    /// A move cannot be split once it has begun, so it must fit under the length limits of its target.
    fn most_for(&self, (topic, _): Place) -> Result<usize> {
        let catalog = self.host.core.metadata()?.catalog();
        let partitions = catalog.topic(topic).map_or(1, |topic| topic.partitions.len() as u64);
        let limiting = catalog.subscriptions_of(topic).filter(|it| it.settings.limits_publishes());
        Ok(limiting.map(|it| it.settings.max_length.div_ceil(partitions)).fold(MOVE_MESSAGES as u64, u64::min) as usize)
    }

    async fn publish(&self, (topic, partition): Place, messages: &[Message], stamp: ProducerStamp) -> Result<Moved> {
        let core = &self.host.core;
        let Some(target) = self.topic(topic).await? else { return Ok(Moved::Not) };
        let (mut builder, now) = (BatchBuilder::default(), core.now());
        messages.iter().for_each(|message| builder.push(message, now));
        let batch = builder.finish(Compression::None, Some(stamp));
        let route = core.route_to(&target, partition).await?.for_dead_letters();
        let route = if (topic, partition) == self.host.place { route.private() } else { route };
        let memory = core.reserve(batch.size_bytes()).await?;
        match core.publish(&route, batch, Acks::Majority, memory, Turn::default()).await {
            Ok(published) => Ok(Moved::To(published.first_offset.0..published.first_offset.0 + messages.len() as u64)),
            // The sequence is taken, and only by this very move, when it had more messages.
            Err(error) if error.code == ErrorCode::OutOfOrderSequence => Ok(Moved::Beyond),
            Err(error) if error.code == ErrorCode::UnknownProducer => Ok(Moved::Not),
            Err(error) => Err(error),
        }
    }

    /// A topic that an earlier owner may have known of before this broker does. `None` if it has been deleted.
    async fn topic(&self, id: tidelog_proto::TopicId) -> Result<Option<Arc<Topic>>> {
        let metadata = self.host.core.metadata()?;
        match metadata.catalog().topic(id) {
            Some(topic) => Ok(Some(topic.clone())),
            None => Ok(metadata.sync().await?.topic(id).cloned()),
        }
    }
}
