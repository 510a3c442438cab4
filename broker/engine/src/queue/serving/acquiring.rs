//! Acquires messages in one partition. Whatever a worker gets, it gets here.

use tidelog_proto::wire::v1;
use tidelog_proto::{Offset, Receipt, Result, limits};

use crate::queue::live::Live;
use crate::queue::machine::{Delivered, Taker};
use crate::queue::reader::{Keep, Read, wire_bytes};

/// What one queue has delivered. It must not leave the broker before [`Live::stored`].
#[derive(Default)]
pub(super) struct Acquired {
    pub(super) deliveries: Vec<v1::Delivery>,
    /// How many messages those have.
    pub(super) count: usize,
    pub(super) size_bytes: usize,
    /// The one message must have the worker to itself.
    pub(super) is_alone: bool,
    /// False if the queue's next message is the same as before: it does not fit, or must go alone.
    pub(super) has_moved_on: bool,
}

impl Live {
    /// Chooses messages, reads them, and delivers those that are still due by then.
    pub(super) async fn acquire(&self, taker: Taker, max_bytes: usize, takes_runs: bool) -> Result<Acquired> {
        let turn = self.turn.lock().await;
        let (chosen, basis) = self.look(|queue, _| (queue.choose(&taker), queue.basis()))?;
        let audience = self.audience()?;
        // A message that follows another of its key has to say so.
        let keep =
            if takes_runs && !audience.subscription.settings.is_keyed() { Keep::Stretches } else { Keep::Messages };
        let mut read = audience.messages(&self.host, &chosen, max_bytes, taker.is_idle, keep).await?;
        read.facts.sort_unstable_by_key(|facts| facts.offset);
        let (delivered, has_moved_on) = self.change(|queue, it| {
            let delivered = match queue.basis() == basis {
                true => queue.handle_delivery(&taker, &chosen[..read.count], &read.facts, it.now),
                false => Vec::new(),
            };
            let has_moved_on =
                !delivered.is_empty() || queue.choose(&Taker { most: 1, ..taker }).first() != chosen.first();
            (delivered, has_moved_on)
        })?;
        // Another worker's messages are chosen and read while these are packed.
        drop(turn);
        assert!(delivered.len() <= taker.most, "a worker gets no more than it has asked for");
        Ok(Acquired { has_moved_on, ..pack(&delivered, read, self.host.place.1, taker.token) })
    }

    /// The deliveries that are in flight under the taker's token, in order of offset.
    pub(super) async fn repeat(&self, taker: Taker) -> Result<Vec<v1::Delivery>> {
        let held = self.look(|queue, _| queue.held_under(taker.token))?;
        if held.is_empty() {
            return Ok(Vec::new());
        }
        let read =
            self.audience()?.messages(&self.host, &held, limits::DEFAULT_ANSWER_BYTES, true, Keep::Messages).await?;
        let offsets = Vec::from_iter(read.facts.iter().map(|facts| facts.offset));
        let delivered = self.change(|queue, it| queue.handle_repeat(&taker, &offsets, it.now))?;
        Ok(pack(&delivered, read, self.host.place.1, taker.token).deliveries)
    }
}

fn pack(
    mut delivered: &[Delivered],
    Read { messages, mut stretches, .. }: Read,
    partition: u32,
    token: u64,
) -> Acquired {
    let mut messages: Vec<_> = messages.into_iter().map(|stored| (stored.offset.0, Some(stored))).collect();
    messages.sort_unstable_by_key(|(offset, _)| *offset);
    stretches.sort_unstable_by_key(|stretch| stretch.first_offset);
    let receipt = |(offset, token)| Receipt { partition, offset: Offset(offset), token }.to_string();
    let is_alone = delivered.last().is_some_and(|last| last.is_alone);
    let mut acquired = Acquired { count: delivered.len(), is_alone, ..Acquired::default() };
    while let Some(&Delivered { offset, attempt, first_delivered_at, follows, .. }) = delivered.first() {
        let follows = follows.map(receipt).unwrap_or_default();
        let mut delivery = v1::Delivery { receipt: receipt((offset, token)), attempt, follows, ..Default::default() };
        let stretch = stretches.get(stretches.partition_point(|stretch| stretch.next_offset() <= offset));
        if let Some(stretch) = stretch.filter(|stretch| stretch.first_offset <= offset) {
            let is_alike = |(it, next): &(&Delivered, u64)| (it.offset, it.attempt) == (*next, attempt);
            let count = delivered.iter().zip(offset..stretch.next_offset()).take_while(is_alike).count();
            delivery.run = Some(stretch.run(offset..offset + count as u64));
            acquired.size_bytes += prost::encoding::message::encoded_len(1, &delivery);
        } else {
            let found =
                messages.binary_search_by_key(&offset, |(offset, _)| *offset).ok().and_then(|at| messages[at].1.take());
            let stored = found.expect("only what has been read is delivered, and each message once");
            acquired.size_bytes += wire_bytes(&stored.message);
            delivery.first_delivered_at = first_delivered_at.map(Into::into);
            delivery.carry(stored);
        }
        delivered = &delivered[delivery.count() as usize..];
        acquired.deliveries.push(delivery);
    }
    acquired
}
