//! Aborts what is left of transactions that no coordinator has.
//!
//! An ack can reach its queue after its transaction's end, and a loss can take a marker or a coordinator's journal.
//! Nobody would come for those parts, and a stable offset would stick. A coordinator has a transaction from before its
//! first step until every part has its outcome. So if it denies one *after* a part was seen open, that part either has
//! its outcome by now and ignores the abort, or is an orphan.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, stream};
use tidelog_proto::TransactionId;
use tidelog_proto::wire::coordinator::v1::ask_request::Question;
use tidelog_proto::wire::state::v1::{Holder, Outcome, Parts, Transaction};
use tokio::time::{sleep, timeout};

use super::{Coordinators, coordinator_for, partition_of};
use crate::timing;

/// A coordinator is asked about a transaction that two looks in a row have found open.
const INTERVAL: Duration = Duration::from_secs(5);

const AT_ONCE: usize = 64;

impl Coordinators {
    pub(super) async fn abort_orphans(self) {
        let mut earlier = BTreeMap::new();
        loop {
            sleep(INTERVAL).await;
            let open = self.open_here();
            let lasting = open.iter().filter(|(id, _)| earlier.contains_key(*id));
            let asking = Vec::from_iter(lasting.map(|(id, parts)| self.abort_if_orphaned(*id, parts)));
            stream::iter(asking).buffer_unordered(AT_ONCE).count().await;
            earlier = open;
        }
    }

    /// The open parts that this broker answers for, as the aborted transactions that they would be.
    fn open_here(&self) -> BTreeMap<TransactionId, Transaction> {
        fn parts_of(all: &mut BTreeMap<TransactionId, Transaction>, id: TransactionId, epoch: u16) -> &mut Parts {
            let by = Some(Holder { producer: id.producer.0, epoch: epoch.into() });
            let outcome = Outcome::Aborted.into();
            let aborted =
                Transaction { by, number: id.number, marker_epoch: epoch.into(), outcome, ..Transaction::default() };
            all.entry(id).or_insert(aborted).parts.get_or_insert_default()
        }

        let (mut all, catalog) = (BTreeMap::new(), self.router.catalog());
        for partition in self.router.awake() {
            for (id, epoch) in partition.open_transactions() {
                parts_of(&mut all, id, epoch).partitions.push(partition.tenure().0.0);
            }
        }
        self.queues.pledges().into_iter().for_each(|(id, queue)| parts_of(&mut all, id, 0).queues.push(queue));
        let is_here = |id: &TransactionId| {
            partition_of(&catalog, coordinator_for(*id)).is_some_and(|it| it.owner == Some(self.router.id()))
        };
        catalog.pending_transactions().filter(is_here).for_each(|id| parts_of(&mut all, id, 0).has_offsets = true);
        all
    }

    async fn abort_if_orphaned(&self, id: TransactionId, aborted: &Transaction) {
        if self.ask(coordinator_for(id), Question::Find(id.into())).await.is_ok_and(|it| it.ids.is_empty()) {
            tracing::info!(transaction = %id, "aborting what is left of a transaction that no coordinator has");
            drop(timeout(timing::OWNER_PATIENCE, self.carry_out(aborted)).await);
        }
    }
}
