//! Turns RabbitMQ's confirmations, which name single messages, into one for each batch.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use tokio::sync::oneshot;

use super::Confirmation;

#[derive(Clone, Default)]
pub(super) struct Unconfirmed(Arc<Mutex<Batches>>);

/// By the id of its first message: how many of a batch's are unconfirmed.
type Batches = BTreeMap<u64, (u64, oneshot::Sender<()>)>;

impl Unconfirmed {
    pub(super) fn expect(&self, ids: Range<u64>) -> Confirmation {
        let (done, confirmed) = oneshot::channel();
        self.batches().insert(ids.start, (ids.end - ids.start, done));
        Box::pin(async { confirmed.await.context("the broker has refused the message, or has gone") })
    }

    /// Each id may come once.
    pub(super) fn confirm(&self, ids: impl IntoIterator<Item = u64>) {
        let mut batches = self.batches();
        for id in ids {
            let Some((&first, (left, _))) = batches.range_mut(..=id).next_back() else { continue };
            *left -= 1;
            if *left == 0 {
                batches.remove(&first).into_iter().for_each(|(_, done)| _ = done.send(()));
            }
        }
    }

    pub(super) fn fail_all(&self) {
        self.batches().clear();
    }

    fn batches(&self) -> MutexGuard<'_, Batches> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_batch_is_confirmed_only_with_its_last_message() {
        let unconfirmed = Unconfirmed::default();
        let (mut first, second) = (unconfirmed.expect(1..3), unconfirmed.expect(3..5));
        unconfirmed.confirm([2, 4, 3]);
        assert!((&mut first).now_or_never().is_none());
        assert!(second.now_or_never().unwrap().is_ok());
        unconfirmed.fail_all();
        assert!(first.now_or_never().unwrap().is_err());
    }
}
