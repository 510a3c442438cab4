//! What brokers ask of each other about the partitions, queues and coordinators that they own.

use tidelog_proto::batch::Batch;
use tidelog_proto::wire::batch::v1 as batch;
use tidelog_proto::wire::coordinator::v1 as coordinator;
use tidelog_proto::wire::owner::v1 as owner;
use tidelog_proto::wire::queue::v1 as queue;
use tidelog_proto::{Published, Result};

use crate::coordinator::Coordinators;
use crate::queue::Queues;
use crate::routing::Router;

/// The service for other brokers. It answers only for what this one owns.
pub struct Peers {
    pub(super) router: Router,
    pub(super) queues: Queues,
    pub(super) coordinators: Coordinators,
}

impl Peers {
    /// The ends of a topic's partitions, and what lies between a group and those.
    pub async fn ends(&self, request: batch::GetEndsRequest) -> batch::GetEndsResponse {
        self.router.survey_owned(&request).await
    }

    /// Answers questions about partitions.
    pub async fn ask_partitions(&self, request: owner::AskRequest) -> owner::AskResponse {
        self.router.answer_as_owner(request).await
    }

    /// Stores dead letters that return to a group or a subscription.
    pub async fn publish_private(&self, request: batch::PublishRequest) -> Result<Published> {
        let (batch, target) = (Batch::parse(request.batch)?, request.target.unwrap_or_default());
        let (has_dead_letters, route) = (target.has_dead_letters, self.router.route(target).await?.private());
        self.router.publish_letters(&if has_dead_letters { route.for_dead_letters() } else { route }, batch, None).await
    }

    /// Delivers from a subscription's queues, or tells what they offer.
    pub async fn take(&self, request: queue::TakeRequest) -> Result<queue::TakeResponse> {
        self.queues.take(request).await
    }

    /// Answers questions about a subscription's queues.
    pub async fn ask_queues(&self, request: queue::AskRequest) -> Result<queue::AskResponse> {
        self.queues.answer(request).await
    }

    /// The workers of a subscription that are connected here.
    pub fn list_workers(&self, request: queue::ListWorkersRequest) -> queue::ListWorkersResponse {
        self.queues.list_workers(request)
    }

    /// How much of a subscription's length limit is taken here.
    pub async fn measure(&self, request: queue::MeasureRequest) -> Result<queue::MeasureResponse> {
        self.queues.answer_measure(request).await
    }

    /// Answers a question for a coordinator.
    pub async fn ask_coordinator(&self, request: coordinator::AskRequest) -> Result<coordinator::AskResponse> {
        self.coordinators.answer(request).await
    }

    /// Stores a transaction's markers.
    pub async fn mark(&self, request: coordinator::MarkRequest) -> coordinator::MarkResponse {
        self.router.mark_owned(request).await
    }

    /// Drops what is over a subscription's length limit.
    pub async fn trim(&self, request: queue::TrimRequest) -> Result<()> {
        self.queues.trim(request).await
    }
}
