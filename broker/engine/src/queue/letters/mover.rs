//! Carries out a queue's moves, one at a time, and notes what hinders them.
//!
//! The two directions take turns, and a move that is refused is taken back, so that neither holds the other up.

use std::convert::Infallible;
use std::time::Duration;

use tidelog_env::backoff::Backoff;
use tidelog_proto::batch::{BatchBuilder, Compression, ProducerStamp};
use tidelog_proto::{Error, ErrorCode, Message, Published, Result};

use crate::partition::Claim;
use crate::queue::live::Live;
use crate::queue::machine::{Direction, Moved, Queue, Transfer};

/// Nothing tells a queue when another partition has room, so this is how late it may notice.
const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));

const DIRECTIONS: [Direction; 2] = [Direction::Out, Direction::Back];

/// A move that is about to begin.
pub(super) struct Plan {
    pub(super) transfer: Transfer,
    pub(super) messages: Vec<Message>,
    /// Their room under the subscription's own length limit.
    pub(super) claim: Option<Claim>,
}

impl Live {
    pub(crate) async fn move_letters(&self) -> Result<Infallible> {
        let has_work = |queue: &Queue| {
            queue.must_search() || queue.poll_transfer().is_some() || DIRECTIONS.iter().any(|it| queue.moving(*it) > 0)
        };
        let has_new_work =
            |queue: &Queue| DIRECTIONS.iter().any(|it| queue.moving(*it) > 0 && queue.hindrance(*it).is_none());
        let (mut backoff, mut has_returned) = (RETRY, false);
        loop {
            self.chore(|queue, _| has_work(queue).then_some(())).await?;
            let mut moves = [false; 2];
            for direction in DIRECTIONS {
                let outcome = Box::pin(self.move_some(direction)).await;
                moves[direction as usize] = matches!(outcome, Ok(true));
                self.note_hindrance(direction, outcome.err())?;
            }
            has_returned |= moves[Direction::Back as usize];
            if has_returned && !self.look(|queue, _| has_new_work(queue))? {
                let subscription = self.audience()?.subscription;
                has_returned = self.host.queues.tidy(&subscription).await.is_err();
            }
            if moves.contains(&true) {
                backoff.reset();
                continue;
            }
            tokio::select! {
                biased;
                found = self.chore(|queue, _| has_new_work(queue).then_some(())) => found?,
                () = backoff.pause(self.host.router.env()) => {}
            }
        }
    }

    fn note_hindrance(&self, direction: Direction, error: Option<Error>) -> Result<()> {
        let why = error.as_ref().map(|error| match direction {
            Direction::Out => format!("the dead-letter topic takes no letters: {error}"),
            Direction::Back => format!("redriven letters cannot return to the subscription: {error}"),
        });
        let (was_hindered, is_news) = self.look(|queue, _| {
            let before = queue.hindrance(direction);
            (before.is_some(), before != why.as_deref())
        })?;
        if !was_hindered && error.is_some_and(|it| !it.code.is_transient() && it.code != ErrorCode::SubscriptionFull) {
            tracing::warn!(subscription = self.audience()?.subscription.name, why, "dead letters wait");
        }
        self.look(|queue, _| queue.handle_hindrance(direction, why))?;
        if is_news {
            self.changed.notify_waiters();
        }
        Ok(())
    }

    /// Tells whether there was something to do.
    async fn move_some(&self, direction: Direction) -> Result<bool> {
        self.forget_gone_letters()?;
        self.search_after_loss().await?;
        let (begun, moving) = self.look(|queue, _| (queue.poll_transfer(), queue.moving(direction)))?;
        if let Some((transfer, _)) = begun {
            return self.finish(&self.read_again(&transfer).await?, false).await.map(|()| true);
        }
        let plan = match direction {
            _ if moving == 0 => return Ok(false),
            Direction::Out => self.plan_outward().await?,
            Direction::Back => self.plan_way_back().await?,
        };
        let Some(Plan { transfer, messages, claim }) = plan else { return Ok(true) };
        let (epoch, random) = (self.host.partition.tenure().1, self.host.router.env().random.next_u64());
        let has_begun = self.change(|queue, _| queue.handle_transfer_begun(transfer, epoch, random))?;
        // From here on the queue itself counts the letters toward the length limit.
        drop(claim);
        if has_begun {
            self.finish(&messages, true).await?;
        }
        Ok(true)
    }

    /// Those of a move's messages that still exist.
    async fn read_again(&self, Transfer { from, offsets, .. }: &Transfer) -> Result<Vec<Message>> {
        let (offsets, mut count, mut messages) = (Vec::from_iter(offsets), 0, Vec::new());
        while count < offsets.len() {
            if *from == self.host.place {
                let (covered, more) = self.read_condemned(&offsets[count..]).await?;
                count += covered;
                messages.extend(more);
            } else {
                let (covered, more) = self.host.queues.read_dead(*from, &offsets[count..]).await?;
                count += covered;
                messages.extend(more.iter().map(|letter| self.addressee().wrap(from.0, letter)));
            }
        }
        Ok(messages)
    }

    /// Publishes the move that has begun, and ends it. Unless this `is_first_try`, an earlier one may still arrive.
    async fn finish(&self, messages: &[Message], is_first_try: bool) -> Result<()> {
        // Were the publish first, a successor that did not know of it would publish the same messages again.
        self.stored(false).await?;
        let Some((transfer, stamp)) = self.look(|queue, _| queue.poll_transfer())? else { return Ok(()) };
        let end = |moved| self.change(|queue, it| queue.handle_transfer_ended(moved, it.now));
        if messages.is_empty() {
            return end(Moved::Gone);
        }
        let count = messages.len() as u64;
        let error = match self.publish(&transfer, messages, stamp).await {
            Ok(Published { first_offset, .. }) => return end(Moved::To(first_offset.0..first_offset.0 + count)),
            Err(error) => error,
        };
        match error.code {
            ErrorCode::OutcomeUnknown => Err(error),
            // The sequence is taken by this very move, from when it had more messages.
            ErrorCode::OutOfOrderSequence if !is_first_try && count < transfer.offsets.len() => end(Moved::Earlier),
            ErrorCode::OutOfOrderSequence
            | ErrorCode::UnknownProducer
            | ErrorCode::Conflict
            | ErrorCode::TopicNotFound
            | ErrorCode::TopicGrew
            | ErrorCode::InvalidArgument => end(Moved::Not).and(Err(error)),
            _ if is_first_try => end(Moved::Refused).and(Err(error)),
            _ => Err(error),
        }
    }

    async fn publish(&self, transfer: &Transfer, messages: &[Message], stamp: ProducerStamp) -> Result<Published> {
        let (queues, (topic, partition)) = (&self.host.queues, transfer.to);
        let deleted = || Error::new(ErrorCode::TopicNotFound, "the topic has been deleted");
        let target = queues.topic(topic).await?.ok_or_else(deleted)?;
        let (mut builder, now) = (BatchBuilder::default(), queues.router.now());
        messages.iter().for_each(|message| builder.push(message, now));
        let batch = builder.finish(Compression::None, Some(stamp));
        if transfer.from != self.host.place {
            return queues
                .router
                .return_letters((&target, partition), transfer.routed_by, self.addressee(), batch)
                .await;
        }
        let route = queues.router.route_to(&target, partition).await?.for_dead_letters();
        queues.router.publish_letters(&route, batch, Some(&self.host.queues)).await
    }
}
