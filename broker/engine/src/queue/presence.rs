//! Who is connected to a subscription. Only a worker's own broker knows, and nothing of it is stored.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use tidelog_metadata::{Attachment, Node, NodeRole, Subscription, SubscriptionKey};
use tidelog_proto::wire::queue::v1 as wire;
use tidelog_proto::wire::v1::SubscriptionWorker;
use tidelog_proto::{Result, SubscriptionId, TopicId};
use tokio::time::timeout;

use super::{Hub, Queues, target};
use crate::timing;

/// A subscription's workers at this broker, by token.
pub(super) type Roll = Mutex<BTreeMap<u64, SubscriptionWorker>>;

/// Keeps a worker on the roll until it is dropped.
pub(crate) struct Presence {
    hub: Arc<Hub>,
    token: u64,
}

impl Presence {
    pub(crate) fn set_credit(&self, messages: usize) {
        self.hub.roll.lock().entry(self.token).and_modify(|worker| worker.credit = Some(messages as u32));
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.hub.roll.lock().remove(&self.token);
    }
}

impl Queues {
    pub(crate) fn enrol(&self, key: SubscriptionKey, worker: Attachment, label: &str) -> Presence {
        let hub = self.hub(key);
        hub.roll.lock().insert(worker.token, SubscriptionWorker { label: label.to_owned(), ..Default::default() });
        Presence { hub, token: worker.token }
    }

    /// The workers of every broker that answers in time.
    pub(crate) async fn present(&self, subscription: &Subscription) -> BTreeMap<Attachment, SubscriptionWorker> {
        let (catalog, request) = (self.router.catalog(), wire::ListWorkersRequest { target: target(subscription) });
        let ask = async |broker: &Node| {
            let answer = timeout(timing::ASK_PATIENCE, self.list_workers_at(broker, request)).await;
            let (broker, workers) = (broker.id, answer.ok().and_then(Result::ok).unwrap_or_default().workers);
            workers.into_iter().map(move |(token, worker)| (Attachment { broker, token }, worker))
        };
        let asked = Vec::from_iter(catalog.nodes(NodeRole::Broker).filter(|broker| broker.up).map(ask));
        join_all(asked).await.into_iter().flatten().collect()
    }

    pub(crate) fn list_workers(&self, request: wire::ListWorkersRequest) -> wire::ListWorkersResponse {
        let wire::Target { topic, subscription, .. } = request.target.unwrap_or_default();
        wire::ListWorkersResponse {
            workers: self.hub((TopicId(topic), SubscriptionId(subscription))).roll.lock().clone(),
        }
    }

    async fn list_workers_at(
        &self,
        broker: &Node,
        request: wire::ListWorkersRequest,
    ) -> Result<wire::ListWorkersResponse> {
        if broker.id == self.router.id() {
            return Ok(self.list_workers(request));
        }
        self.router.remotely(broker, self.router.queues_at(&broker.address)?.list_workers(request)).await
    }
}
