//! Keeps the publishes of one stream in order within each partition, although each is routed and retried by itself.
//!
//! A publish goes ahead once the one before it has its offsets, or has ended. It does not wait for the confirmation.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tidelog_proto::PartitionId;
use tokio::sync::oneshot;

/// Completes when a publish is out of the way. One that ended before its turn sends on what it was waiting for.
struct Predecessor(oneshot::Receiver<Option<Predecessor>>);

/// The last publish of a stream for each partition.
#[derive(Default)]
pub struct Turns(BTreeMap<PartitionId, Predecessor>);

impl Turns {
    /// A turn after all that have been taken for the partition.
    pub(crate) fn next_in(&mut self, partition: PartitionId) -> Turn {
        let (done, successor) = oneshot::channel();
        Turn {
            after: self.0.insert(partition, Predecessor(successor)),
            go_ahead: GoAhead(Some(Arc::new(Mutex::new(Some(done))))),
        }
    }
}

/// One publish's place in its stream. The default is a publish that is part of none.
#[derive(Default)]
pub(crate) struct Turn {
    after: Option<Predecessor>,
    go_ahead: GoAhead,
}

impl Turn {
    pub(crate) async fn wait(&mut self) {
        while let Some(Predecessor(done)) = &mut self.after {
            self.after = done.await.ok().flatten();
        }
    }

    pub(crate) fn go_ahead(&self) -> GoAhead {
        self.go_ahead.clone()
    }

    pub(crate) fn is_in_stream(&self) -> bool {
        self.go_ahead.0.is_some()
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // Skipping those that have ended keeps a run of refused publishes from forming a chain without bound.
        while let Some(Ok(earlier)) = self.after.as_mut().map(|Predecessor(done)| done.try_recv()) {
            self.after = earlier;
        }
        self.go_ahead.hand_on(self.after.take());
    }
}

type Done = oneshot::Sender<Option<Predecessor>>;

/// Lets the next publish go ahead.
#[derive(Clone, Default)]
pub(crate) struct GoAhead(Option<Arc<Mutex<Option<Done>>>>);

impl GoAhead {
    pub(crate) fn give(&self) {
        self.hand_on(None);
    }

    fn hand_on(&self, unfinished: Option<Predecessor>) {
        if let Some(done) = self.0.as_ref().and_then(|done| done.lock().take()) {
            drop(done.send(unfinished));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn may_go(turn: &mut Turn) -> bool {
        turn.wait().now_or_never().is_some()
    }

    #[test]
    fn a_publish_that_fails_early_lets_nothing_overtake_the_one_before() {
        let mut turns = Turns::default();
        let [mut first, second, mut third] = [(); 3].map(|()| turns.next_in(PartitionId(1)));
        assert!(may_go(&mut first) && may_go(&mut turns.next_in(PartitionId(2))));
        drop(second);
        assert!(!may_go(&mut third));
        first.go_ahead().give();
        assert!(may_go(&mut third));
    }

    #[test]
    fn refused_publishes_do_not_pile_up() {
        let mut turns = Turns::default();
        let first = turns.next_in(PartitionId(1));
        (0..100_000).for_each(|_| drop(turns.next_in(PartitionId(1))));
        let mut last = turns.next_in(PartitionId(1));
        drop(first);
        assert!(may_go(&mut last));
        // A chain of all these would overflow the stack as it is dropped.
        (0..100_000).for_each(|_| drop(turns.next_in(PartitionId(1))));
    }
}
