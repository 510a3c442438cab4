//! A transaction's markers, from its coordinator to the partitions' owners.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::{BoxFuture, join_all};
use tidelog_proto::wire::coordinator::v1::{MarkRequest, MarkResponse};
use tidelog_proto::{PartitionId, TransactionId};

use super::Router;

impl Router {
    /// Makes one try at each partition that is `unmarked`, and takes out those that have the marker or are erased.
    pub(crate) async fn mark(&self, (id, epoch): (TransactionId, u32), is_commit: bool, unmarked: &mut BTreeSet<u64>) {
        let (catalog, mut by_owner) = (self.catalog(), BTreeMap::<_, Vec<_>>::new());
        unmarked.retain(|partition| !catalog.is_partition_deleted(PartitionId(*partition)));
        for partition in unmarked.iter().filter_map(|id| catalog.partition(PartitionId(*id))) {
            by_owner.entry(partition.owner).or_default().push(partition.id.0);
        }

        let calls = by_owner.into_iter().filter_map(|(owner, partitions)| {
            let (owner, request) =
                (catalog.node(owner?)?, MarkRequest { transaction: Some(id.into()), epoch, is_commit, partitions });
            Some(async move {
                if owner.id == self.id() {
                    return Ok(self.mark_owned(request).await);
                }
                self.remotely(owner, self.coordinators_at(&owner.address)?.mark(request)).await
            })
        });
        for answer in join_all(calls.collect::<Vec<_>>()).await {
            answer.into_iter().flat_map(|it| it.partitions).for_each(|marked| _ = unmarked.remove(&marked));
        }
    }

    /// Marks those of the partitions that this broker serves.
    pub(crate) fn mark_owned(&self, request: MarkRequest) -> BoxFuture<'_, MarkResponse> {
        Box::pin(async move {
            let (catalog, id) = (self.catalog(), request.transaction.unwrap_or_default().into());
            let owned = request
                .partitions
                .iter()
                .filter_map(|at| Some((*at, self.owned(catalog.partition(PartitionId(*at))?)?)));
            // A mirror has refused the transaction's messages, and a marker would take the offset of a copy.
            let is_mirror = |at| {
                let catalog = self.catalog();
                let topic = catalog.partition(PartitionId(at)).and_then(|record| catalog.kept_topic(record.topic));
                topic.is_some_and(|topic| topic.mirror_of().is_some())
            };
            let marking = owned.map(|(at, partition)| async move {
                if is_mirror(at) {
                    Ok(at)
                } else {
                    partition.mark(id, request.epoch as u16, request.is_commit).await.map(|()| at)
                }
            });
            MarkResponse { partitions: join_all(marking.collect::<Vec<_>>()).await.into_iter().flatten().collect() }
        })
    }
}
