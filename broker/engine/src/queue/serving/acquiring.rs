//! Acquires messages in one partition. Whatever a worker gets, it gets here.

use tidelog_proto::wire::v1;
use tidelog_proto::{Offset, Receipt, Result};

use crate::queue::live::Live;
use crate::queue::machine::{Delivered, Taker};
use crate::queue::reader::wire_bytes;

/// What one queue has delivered. It must not leave the broker before [`Live::stored`].
#[derive(Default)]
pub(super) struct Acquired {
    pub(super) deliveries: Vec<v1::Delivery>,
    pub(super) size_bytes: usize,
    /// The one message must have the worker to itself.
    pub(super) is_alone: bool,
    /// False if the queue's next message is the same as before: it does not fit, or must go alone.
    pub(super) has_moved_on: bool,
}

impl Live {
    /// Chooses messages, reads them, and delivers those that are still due by then.
    pub(super) async fn acquire(&self, taker: Taker, max_bytes: usize) -> Result<Acquired> {
        let _turn = self.turn.lock().await;
        let (chosen, basis) = self.look(|queue, _| (queue.choose(&taker), queue.basis()))?;
        let mut read = self.audience()?.messages(&self.host, &chosen, max_bytes, taker.is_idle).await?;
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
        assert!(delivered.len() <= taker.most, "a worker gets no more than it has asked for");

        let mut messages: Vec<_> = read.messages.into_iter().map(|stored| (stored.offset.0, Some(stored))).collect();
        messages.sort_unstable_by_key(|(offset, _)| *offset);
        let receipt =
            |offset, token| Receipt { partition: self.host.place.1, offset: Offset(offset), token }.to_string();
        let mut acquired = Acquired { has_moved_on, ..Acquired::default() };
        for Delivered { offset, attempt, follows, is_alone } in delivered {
            let found =
                messages.binary_search_by_key(&offset, |(offset, _)| *offset).ok().and_then(|at| messages[at].1.take());
            let stored = found.expect("only what has been read is delivered, and each message once");
            (acquired.size_bytes, acquired.is_alone) = (acquired.size_bytes + wire_bytes(&stored.message), is_alone);
            acquired.deliveries.push(v1::Delivery {
                message: Some(stored.into()),
                receipt: receipt(offset, taker.token),
                attempt,
                follows: follows.map(|(offset, token)| receipt(offset, token)).unwrap_or_default(),
            });
        }
        Ok(acquired)
    }
}
