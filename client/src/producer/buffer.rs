//! Where messages wait for their turn: the state that senders share with the producer's task.
//!
//! A batch keeps filling until the task takes it, which it does as soon as the partition can have another one in
//! flight, or has none if its link is crowded. So a lone message waits for nothing, and batches grow with the load.
//! Bytes count against the limit until their batch has an outcome.
//!
//! Keys are routed by one number of partitions, which every batch names to its owner. It changes only in
//! [`Buffer::route_again`], for all that is not stored at once, so that no message overtakes an earlier one of its key.

use std::collections::{BTreeSet, VecDeque};

use tidelog_proto::batch::{Batch, BatchBuilder, Compression};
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
    /// The serial of the first batch that any of its messages was in, and its own.
    serials: (u64, u64),
    /// The indexes of the messages whose partition the sender has picked.
    pinned: Vec<u32>,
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
    routed_by: u32,
    /// By partition, oldest first.
    queues: Vec<VecDeque<Filling>>,
    /// The partitions whose queue has stopped being empty since the task last looked.
    woken: Vec<u32>,
    /// Where messages go that may go anywhere. It moves on when a batch there is full or done with.
    keyless: u32,
    /// If there are any, it moves among these partitions only: those of the producer's zone, in order.
    near: Vec<u32>,
    used_bytes: usize,
    /// The size of the last batch that was taken, until a new one has been given that much room.
    taken_bytes: usize,
    next_serial: u64,
    /// The serials of the batches without an outcome.
    unsettled: BTreeSet<(u64, u64)>,
    /// The first failure that no flush has reported.
    failure: Option<Error>,
}

impl Buffer {
    pub(super) fn new(options: ProducerOptions, partitions: u32, first_keyless: u32) -> Self {
        Self {
            options,
            routed_by: partitions,
            queues: (0..partitions).map(|_| VecDeque::new()).collect(),
            woken: Vec::new(),
            keyless: first_keyless % partitions,
            near: Vec::new(),
            used_bytes: 0,
            taken_bytes: 0,
            next_serial: 0,
            unsettled: BTreeSet::new(),
            failure: None,
        }
    }

    pub(super) fn routed_by(&self) -> u32 {
        self.routed_by
    }

    /// Routes by `partitions` from now on, and also all that is queued. The batches that owners have `refused` are older
    /// than those, and in order within each partition.
    pub(super) fn route_again(&mut self, partitions: u32, refused: Vec<(u32, Batch, Ticket)>) {
        let queued = (0..).zip(std::mem::take(&mut self.queues)).flat_map(|(partition, queue)| {
            queue
                .into_iter()
                .map(move |Filling { builder, ticket }| (partition, builder.finish(Compression::None, None), ticket))
        });
        (self.routed_by, self.woken) = (partitions, Vec::new());
        self.queues.resize_with(partitions as usize, VecDeque::new);
        for (partition, batch, Ticket { serials, pinned, charged_bytes, promise, deadline }) in
            refused.into_iter().chain(queued)
        {
            self.used_bytes -= charged_bytes;
            self.unsettled.remove(&serials);
            let successors = batch.records().expect("the producer has built it").map(|record| {
                let (index, message) = record.expect("the producer has built it");
                let pinned_to = pinned.binary_search(&index).is_ok().then_some(partition);
                let (delivery, _) = self.push(pinned_to, &message, Timestamp::default());
                let ticket =
                    &mut self.queues[delivery.partition() as usize].back_mut().expect("it was just queued").ticket;
                self.unsettled.remove(&ticket.serials);
                (ticket.serials.0, ticket.deadline) = (ticket.serials.0.min(serials.0), ticket.deadline.min(deadline));
                self.unsettled.insert(ticket.serials);
                delivery
            });
            promise.pass_on(successors.collect());
        }
    }

    /// Any room is enough for any message, so that small ones cannot keep a large one out.
    pub(super) fn has_room(&self) -> bool {
        self.used_bytes < self.options.buffer_bytes.max(1)
    }

    /// Adds a message, and says whether the task needs to be woken for it.
    pub(super) fn push(&mut self, pinned_to: Option<u32>, message: &Message, now: Timestamp) -> (Delivery, bool) {
        let partition = pinned_to.unwrap_or_else(|| self.choose_partition(message));
        self.queues.resize_with(self.queues.len().max(partition as usize + 1), VecDeque::new);
        let queue = &mut self.queues[partition as usize];
        let wake = queue.is_empty() && self.woken.is_empty();
        if queue.is_empty() {
            self.woken.push(partition);
        }
        if !queue.back().is_some_and(|batch| batch.takes(message)) {
            let promise = Promise::new(partition, self.options.acks);
            let deadline = after(self.options.delivery_timeout);
            let serials = (self.next_serial, self.next_serial);
            let ticket = Ticket { serials, pinned: Vec::new(), charged_bytes: 0, promise, deadline };
            // Behind a full batch, another is likely to fill. A batch that outgrows its room is copied.
            let alone_bytes = message.size_bytes() + 32;
            let expected_bytes =
                if queue.is_empty() { alone_bytes.max(std::mem::take(&mut self.taken_bytes)) } else { BATCH_BYTES };
            queue.push_back(Filling { builder: BatchBuilder::with_capacity(expected_bytes), ticket });
            self.unsettled.insert(serials);
            self.next_serial += 1;
        }
        let Filling { builder, ticket } = queue.back_mut().expect("the queue has a batch that takes the message");
        let delivery = ticket.promise.delivery(builder.message_count());
        ticket.pinned.extend(pinned_to.map(|_| builder.message_count()));
        builder.push(message, now);
        let charged_bytes = builder.size_bytes() + BATCH_OVERHEAD_BYTES;
        self.used_bytes += charged_bytes - std::mem::replace(&mut ticket.charged_bytes, charged_bytes);
        (delivery, wake)
    }

    fn choose_partition(&mut self, message: &Message) -> u32 {
        routing::partition_for(message, self.routed_by).unwrap_or_else(|| {
            if self.queues[self.keyless as usize].back().is_some_and(|batch| !batch.takes(message)) {
                self.move_on_from(self.keyless);
            }
            self.keyless
        })
    }

    /// Sends keyless messages to the next partition, if they go to this one.
    pub(super) fn move_on_from(&mut self, partition: u32) {
        if self.keyless == partition {
            let near = &self.near[..self.near.partition_point(|it| *it < self.routed_by)];
            let next = near.get(near.partition_point(|it| *it <= partition)).or(near.first());
            self.keyless = next.copied().unwrap_or((partition + 1) % self.routed_by);
        }
    }

    pub(super) fn prefer(&mut self, near: Vec<u32>) {
        self.near = near;
        if !self.near.is_empty() && self.near.binary_search(&self.keyless).is_err() {
            self.move_on_from(self.keyless);
        }
    }

    pub(super) fn take_woken(&mut self) -> Vec<u32> {
        std::mem::take(&mut self.woken)
    }

    pub(super) fn has_full_batch(&self, partition: u32) -> bool {
        self.queues.get(partition as usize).is_some_and(|queue| queue.len() > 1)
    }

    pub(super) fn take_batch(&mut self, partition: u32) -> Option<Filling> {
        let batch = self.queues.get_mut(partition as usize)?.pop_front()?;
        self.taken_bytes = batch.builder.size_bytes().min(BATCH_BYTES);
        Some(batch)
    }

    /// The tickets for the messages before index `at` of a batch of `count`, and for the others.
    pub(super) fn split(&mut self, partition: u32, whole: Ticket, at: u32, count: u32) -> [Ticket; 2] {
        self.unsettled.remove(&whole.serials);
        let mut successors = Vec::new();
        let half_bytes = whole.charged_bytes / 2;
        let parts =
            [(0..at, half_bytes), (at..count, whole.charged_bytes - half_bytes)].map(|(indexes, charged_bytes)| {
                let (serials, promise) =
                    ((whole.serials.0, self.next_serial), Promise::new(partition, self.options.acks));
                self.unsettled.insert(serials);
                self.next_serial += 1;
                successors.extend((0..indexes.end - indexes.start).map(|index| promise.delivery(index)));
                let pinned =
                    whole.pinned.iter().filter(|it| indexes.contains(it)).map(|it| it - indexes.start).collect();
                Ticket { serials, pinned, charged_bytes, promise, deadline: whole.deadline }
            });
        whole.promise.pass_on(successors);
        parts
    }

    pub(super) fn settle(&mut self, partition: u32, ticket: Ticket, outcome: Result<Published>) {
        self.used_bytes -= ticket.charged_bytes;
        self.unsettled.remove(&ticket.serials);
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
        self.unsettled
            .first()
            .is_none_or(|(oldest, _)| *oldest >= mark)
            .then(|| self.failure.take().map_or(Ok(()), Err))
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
        assert_eq!([0, 1].map(|partition| buffer.has_full_batch(partition)), [true, false]);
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
    fn messages_that_are_routed_again_keep_their_order_their_waiters_and_their_flush() {
        let mut buffer = Buffer::new(ProducerOptions::default(), 1, 0);
        let send = |buffer: &mut Buffer, pinned_to, body| {
            buffer.push(pinned_to, &Message::new(body).with_key("kafka"), Timestamp(1)).0
        };
        let first = send(&mut buffer, None, "first");
        let Filling { builder, ticket } = buffer.take_batch(0).unwrap();
        let [pinned, second] = [send(&mut buffer, Some(0), "pinned"), send(&mut buffer, None, "second")];
        let mark = buffer.mark();
        buffer.route_again(12, vec![(0, builder.finish(Compression::Lz4, None), ticket)]);
        for partition in [0, 4] {
            assert!(buffer.flushed(mark).is_none());
            let ticket = buffer.take_batch(partition).unwrap().ticket;
            buffer.settle(partition, ticket, Ok(Published::default()));
        }
        let places = [first, pinned, second]
            .map(|it| it.outcome().unwrap().unwrap())
            .map(|at| (at.partition, at.offset.unwrap().0));
        assert_eq!((places, buffer.flushed(mark), buffer.used_bytes), ([(4, 0), (0, 0), (4, 1)], Some(Ok(())), 0));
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
