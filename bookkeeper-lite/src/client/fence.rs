//! Fence calls. All partitions that are being taken over at one time share one call to each bookie.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tidelog_env::Task;
use tidelog_env::coalesce::{self, Batches, Caller};
use tidelog_metadata::{Segment, majority_of};
use tidelog_proto::wire::bookie::v1 as wire;
use tidelog_proto::wire::bookie::v1::bookie_client::BookieClient;
use tidelog_proto::{EntryId, Epoch, NodeId, SegmentId};
use tonic::transport::Channel;

use super::Bookies;

const FENCES_PER_CALL: usize = 16_384;
const FENCE_TIMEOUT: Duration = Duration::from_secs(2);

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

pub(super) struct Fencer {
    calls: Caller<wire::Fence, wire::FenceResult>,
    _task: Task,
}

impl Fencer {
    pub(super) fn start(client: BookieClient<Channel>, target: wire::Target) -> Self {
        let (calls, batches) = coalesce::channel(FENCES_PER_CALL);
        Self { calls, _task: tidelog_env::spawn(send_batches(client, target, batches)) }
    }
}

async fn send_batches(
    mut client: BookieClient<Channel>,
    target: wire::Target,
    mut batches: Batches<wire::Fence, wire::FenceResult>,
) {
    while let Some((fences, answers)) = batches.next().await {
        let call = client.fence(wire::FenceRequest { target: Some(target), fences });
        if let Ok(Ok(response)) = tokio::time::timeout(FENCE_TIMEOUT, call).await {
            answers.send(response.into_inner().results);
        }
    }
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
        let Some(result) = peer.fencer.calls.call(fence).await else { return FenceAnswer::CannotTell };
        match result.holdings[..] {
            _ if result.epoch > epoch.0 => FenceAnswer::Superseded,
            [wire::Holding { entries: Some(entries) }] => FenceAnswer::Holds(EntryId(entries)),
            _ => FenceAnswer::CannotTell,
        }
    }
}
