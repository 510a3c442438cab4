//! How the outcome of a batch reaches those who wait for its messages: through one cell that they all share.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use tidelog_proto::{Acks, Error, Offset, Published, Result};

/// Where a message is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delivered {
    /// The partition's number in its topic.
    pub partition: u32,
    /// Provisional under [`Acks::One`], and absent under [`Acks::None`].
    pub offset: Option<Offset>,
    /// Whether the topic had the message already: under its id, or from a try whose answer was lost.
    pub duplicate: bool,
}

#[derive(Debug)]
struct Cell {
    partition: u32,
    acks: Acks,
    fate: OnceLock<Fate>,
    waiting: Mutex<Vec<Waker>>,
}

#[derive(Debug)]
enum Fate {
    Known(Result<Published>),
    /// Each message is in another batch now, because the topic has grown or the batch has been divided.
    Moved(Vec<Delivery>),
}

/// The outcome of one message, as a future. Dropping it does not take the message back.
///
/// Only after [`ErrorCode::OutcomeUnknown`](crate::ErrorCode::OutcomeUnknown) may a message that failed be stored.
#[derive(Debug)]
pub struct Delivery {
    cell: Arc<Cell>,
    index: u32,
    /// This future's place in the cell's list, once it has waited.
    waker: Option<usize>,
}

impl Delivery {
    /// The partition that the message was queued for. It may end up in another if the topic grows meanwhile.
    pub fn partition(&self) -> u32 {
        self.cell.partition
    }

    /// The outcome, if it is known by now.
    pub fn outcome(&self) -> Option<Result<Delivered>> {
        let Cell { partition, acks, fate, .. } = &*self.cell;
        match fate.get()? {
            Fate::Moved(successors) => successors[self.index as usize].outcome(),
            Fate::Known(outcome) => Some(outcome.as_ref().map_err(Error::clone).map(|published| {
                let placed = published.place(self.index);
                let offset = (*acks != Acks::None).then_some(placed.offset);
                Delivered {
                    partition: published.partition(self.index, *partition),
                    offset,
                    duplicate: placed.duplicate,
                }
            })),
        }
    }
}

impl Future for Delivery {
    type Output = Result<Delivered>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if this.cell.fate.get().is_none() {
            let mut waiting = this.cell.waiting.lock();
            match this.waker.and_then(|place| waiting.get_mut(place)) {
                Some(waker) => waker.clone_from(context.waker()),
                None => {
                    this.waker = Some(waiting.len());
                    waiting.push(context.waker().clone());
                }
            }
        }
        // The fate is set before the list is taken, so whoever joined the list too late sees it here.
        if let Some(Fate::Moved(successors)) = this.cell.fate.get() {
            let Self { cell, index, .. } = &successors[this.index as usize];
            *this = Self { cell: cell.clone(), index: *index, waker: None };
            return Pin::new(this).poll(context);
        }
        this.outcome().map_or(Poll::Pending, Poll::Ready)
    }
}

/// The producer's end of a batch's cell. Dropped without an outcome, it leaves nobody waiting.
pub(super) struct Promise(Arc<Cell>);

impl Promise {
    pub(super) fn new(partition: u32, acks: Acks) -> Self {
        Self(Arc::new(Cell { partition, acks, fate: OnceLock::new(), waiting: Mutex::default() }))
    }

    /// The delivery of the batch's message at `index`.
    pub(super) fn delivery(&self, index: u32) -> Delivery {
        Delivery { cell: self.0.clone(), index, waker: None }
    }

    pub(super) fn keep(self, outcome: Result<Published>) {
        self.0.fate.get_or_init(|| Fate::Known(outcome));
    }

    /// Passes each message's waiters on to its new delivery.
    pub(super) fn pass_on(self, successors: Vec<Delivery>) {
        self.0.fate.get_or_init(|| Fate::Moved(successors));
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        let dropped = "the producer was dropped before the message was confirmed; call `flush` first";
        self.0.fate.get_or_init(|| Fate::Known(Err(Error::outcome_unknown(dropped))));
        let waiting = std::mem::take(&mut *self.0.waiting.lock());
        waiting.into_iter().for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use tidelog_proto::ErrorCode;

    use super::*;

    #[tokio::test]
    async fn each_waiter_gets_the_offset_of_its_own_message() {
        let promise = Promise::new(3, Acks::Majority);
        let waiters = [0, 1].map(|index| tokio::spawn(promise.delivery(index)));
        tokio::task::yield_now().await;
        promise.keep(Ok(Published { first_offset: Offset(10), ..Published::default() }));
        for (waiter, offset) in waiters.into_iter().zip([10, 11]) {
            let expected = Delivered { partition: 3, offset: Some(Offset(offset)), duplicate: false };
            assert_eq!(waiter.await.unwrap(), Ok(expected));
        }
    }

    #[tokio::test]
    async fn a_dropped_producer_leaves_nobody_waiting() {
        let delivery = Promise::new(0, Acks::Majority).delivery(0);
        assert_eq!(delivery.await.unwrap_err().code, ErrorCode::OutcomeUnknown);
    }
}
