//! Where messages wait for their turn: the state that senders share with the producer's task.
//!
//! A batch keeps filling until the task takes it, which it does as soon as the partition can have another one in
//! flight. So a lone message waits for nothing, and batches grow with the load. Bytes count against the limit until
//! their batch has an outcome.

use std::collections::{BTreeSet, VecDeque};

use tidelog_proto::batch::BatchBuilder;
use tidelog_proto::{Error, Message, Published, Result, Timestamp, limits, routing};
use tokio::time::Instant;

use super::ProducerOptions;
use super::delivery::{Delivery, Promise};
use crate::brokers::after;

/// A batch stays under this size, or holds a single message.
const BATCH_BYTES: usize = 1 << 20;

/// About what a batch costs besides its bytes, which matters when each has one small message.
const BATCH_OVERHEAD_BYTES: usize = 512;

/// What stays with a batch from its first message to its outcome.
pub(super) struct Ticket {
    serial: u64,
    charged_bytes: usize,
    promise: Promise,
    pub(super) deadline: Instant,
}

/// A batch that has not been sealed.
pub(super) struct Filling {
    pub(super) builder: BatchBuilder,
    pub(super) ticket: Ticket,
}

impl Filling {
    fn takes(&self, message: &Message) -> bool {
        // Every header takes two bytes at least, so the size limit also keeps a batch under the limit on headers.
        self.builder.size_bytes() + message.size_bytes() <= BATCH_BYTES
            && (self.builder.message_count() as usize) < limits::REQUEST_MESSAGES
    }
}

pub(super) struct Buffer {
    options: ProducerOptions,
    /// By partition, oldest first.
    queues: Vec<VecDeque<Filling>>,
    /// The partitions whose queue has stopped being empty since the task last looked.
    woken: Vec<u32>,
    /// Where messages go that may go anywhere. It moves on when a batch there is full or done with.
    keyless: u32,
    used_bytes: usize,
    next_serial: u64,
    /// The serials of the batches without an outcome.
    unsettled: BTreeSet<u64>,
    /// The first failure that no flush has reported.
    failure: Option<Error>,
}

impl Buffer {
    pub(super) fn new(options: ProducerOptions, partitions: u32, first_keyless: u32) -> Self {
        Self {
            options,
            queues: (0..partitions).map(|_| VecDeque::new()).collect(),
            woken: Vec::new(),
            keyless: first_keyless % partitions,
            used_bytes: 0,
            next_serial: 0,
            unsettled: BTreeSet::new(),
            failure: None,
        }
    }

    pub(super) fn grow(&mut self, partitions: u32) {
        self.queues.resize_with(self.queues.len().max(partitions as usize), VecDeque::new);
    }

    /// Any room is enough for any message, so that small ones cannot keep a large one out.
    pub(super) fn has_room(&self) -> bool {
        self.used_bytes < self.options.buffer_bytes.max(1)
    }

    /// Adds a message, and says whether the task needs to be woken for it.
    pub(super) fn push(&mut self, partition: Option<u32>, message: &Message, now: Timestamp) -> (Delivery, bool) {
        let partition = partition.unwrap_or_else(|| self.choose_partition(message));

        let queue = &mut self.queues[partition as usize];
        let wake = queue.is_empty() && self.woken.is_empty();
        if queue.is_empty() {
            self.woken.push(partition);
        }
        if !queue.back().is_some_and(|batch| batch.takes(message)) {
            let promise = Promise::new(partition, self.options.acks);
            let deadline = after(self.options.delivery_timeout);
            let ticket = Ticket { serial: self.next_serial, charged_bytes: 0, promise, deadline };
            // Behind a full batch, another is likely to fill.
            let expected_bytes = if queue.is_empty() { message.size_bytes() + 32 } else { BATCH_BYTES };
            queue.push_back(Filling { builder: BatchBuilder::with_capacity(expected_bytes), ticket });
            self.unsettled.insert(self.next_serial);
            self.next_serial += 1;
        }
        let Filling { builder, ticket } = queue.back_mut().expect("the queue has a batch that takes the message");
        let delivery = ticket.promise.delivery(builder.message_count());
        builder.push(message, now);
        let charged_bytes = builder.size_bytes() + BATCH_OVERHEAD_BYTES;
        self.used_bytes += charged_bytes - std::mem::replace(&mut ticket.charged_bytes, charged_bytes);
        (delivery, wake)
    }

    fn choose_partition(&mut self, message: &Message) -> u32 {
        routing::partition_for(message, self.queues.len() as u32).unwrap_or_else(|| {
            if self.queues[self.keyless as usize].back().is_some_and(|batch| !batch.takes(message)) {
                self.move_on_from(self.keyless);
            }
            self.keyless
        })
    }

    /// Sends keyless messages to the next partition, if they go to this one.
    pub(super) fn move_on_from(&mut self, partition: u32) {
        if self.keyless == partition {
            self.keyless = (partition + 1) % self.queues.len() as u32;
        }
    }

    pub(super) fn take_woken(&mut self) -> Vec<u32> {
        std::mem::take(&mut self.woken)
    }

    pub(super) fn take_batch(&mut self, partition: u32) -> Option<Filling> {
        self.queues.get_mut(partition as usize)?.pop_front()
    }

    pub(super) fn settle(&mut self, partition: u32, ticket: Ticket, outcome: Result<Published>) {
        self.used_bytes -= ticket.charged_bytes;
        self.unsettled.remove(&ticket.serial);
        self.move_on_from(partition);
        if let (None, Err(error)) = (&self.failure, &outcome) {
            self.failure = Some(error.clone());
        }
        ticket.promise.keep(outcome);
    }

    /// Stands for all messages so far.
    pub(super) fn mark(&self) -> u64 {
        self.next_serial
    }

    /// How a flush up to `mark` ends, or `None` if it has to wait.
    pub(super) fn flushed(&mut self, mark: u64) -> Option<Result<()>> {
        self.unsettled.first().is_none_or(|oldest| *oldest >= mark).then(|| self.failure.take().map_or(Ok(()), Err))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(buffer: &mut Buffer, body_bytes: usize) -> bool {
        buffer.push(None, &Message::new(vec![0; body_bytes]), Timestamp(0)).1
    }

    fn batch_sizes(buffer: &mut Buffer, partition: u32) -> Vec<u32> {
        std::iter::from_fn(|| buffer.take_batch(partition)).map(|batch| batch.builder.message_count()).collect()
    }

    #[test]
    fn keyless_messages_fill_a_batch_before_they_go_to_the_next_partition() {
        let mut buffer = Buffer::new(ProducerOptions::default(), 2, 0);
        let wakes = (0..25).filter(|_| push(&mut buffer, 100_000)).count();
        assert_eq!((wakes, buffer.take_woken()), (1, vec![0, 1]));
        assert_eq!([0, 1].map(|partition| batch_sizes(&mut buffer, partition)), [vec![10, 5], vec![10]]);
    }

    #[test]
    fn a_large_message_gets_a_batch_of_its_own() {
        let mut buffer = Buffer::new(ProducerOptions::default(), 1, 0);
        for body_bytes in [1, limits::MESSAGE_BYTES, 1, 1] {
            push(&mut buffer, body_bytes);
        }
        assert_eq!(batch_sizes(&mut buffer, 0), [1, 1, 2]);
    }

    #[test]
    fn room_returns_and_a_flush_ends_only_with_the_outcome() {
        let mut buffer = Buffer::new(ProducerOptions::default().buffer_bytes(1000), 1, 0);
        push(&mut buffer, 1000);
        let (mark, batch) = (buffer.mark(), buffer.take_batch(0).unwrap());
        assert!(!buffer.has_room() && buffer.flushed(mark).is_none());
        buffer.settle(0, batch.ticket, Err(Error::invalid("why")));
        assert!(buffer.has_room());
        assert_eq!([buffer.flushed(mark), buffer.flushed(mark)], [Some(Err(Error::invalid("why"))), Some(Ok(()))]);
    }
}
