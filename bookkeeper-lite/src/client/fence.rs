//! Fence calls. All partitions that are being taken over at one time share one call to each bookie.

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tidelog_metadata::{Segment, majority_of};
use tidelog_proto::wire::bookie::v1 as wire;
use tidelog_proto::{EntryId, Epoch, NodeId, SegmentId};

use super::Bookies;

/// What a bookie says when it is fenced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FenceAnswer {
    /// The fence is on disk, and the bookie has the segment's entries up to here and no more.
    Holds(EntryId),
    /// It did not answer, or it cannot vouch for what it has. This is evidence of nothing.
    CannotTell,
    /// A still newer owner has fenced it.
    Superseded,
}

impl Bookies {
    /// Fences the segment's partition at `epoch` on each bookie of its ensemble, and yields answers as they come.
    pub(crate) fn fence<'a>(
        &'a self,
        segment: &Segment,
        epoch: Epoch,
    ) -> FuturesUnordered<impl Future<Output = (NodeId, FenceAnswer)> + use<'a>> {
        let id = segment.id;
        segment
            .ensemble
            .iter()
            .map(|&bookie| async move { (bookie, self.fence_one(bookie, id, epoch).await) })
            .collect()
    }

    /// Stops the writer of a deleted partition's open segment, even if it has not heard of the deletion.
    pub async fn fence_deleted(&self, segment: &Segment) {
        let fenced = self.fence(segment, Epoch::DELETED);
        let fenced = fenced.filter(|(_, answer)| std::future::ready(*answer != FenceAnswer::CannotTell));
        fenced.take(majority_of(segment.ensemble.len())).count().await;
    }

    async fn fence_one(&self, bookie: NodeId, segment: SegmentId, epoch: Epoch) -> FenceAnswer {
        let Some(peer) = self.peer(bookie) else { return FenceAnswer::CannotTell };
        let fence = wire::Fence { partition: segment.partition.0, epoch: epoch.0, segments: vec![segment.into()] };
        let Ok(result) = peer.fences.ask(fence).await else { return FenceAnswer::CannotTell };
        match result.holdings[..] {
            _ if result.epoch > epoch.0 => FenceAnswer::Superseded,
            [wire::Holding { entries: Some(entries) }] => FenceAnswer::Holds(EntryId(entries)),
            _ => FenceAnswer::CannotTell,
        }
    }
}
