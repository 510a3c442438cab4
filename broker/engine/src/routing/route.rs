//! Finds a partition's owner, and finds it again when it changes under a call.

use std::sync::Arc;
use std::time::Duration;

use tidelog_env::backoff::Backoff;
use tidelog_metadata::Topic;
use tidelog_proto::wire::batch::v1 as wire;
use tidelog_proto::wire::v1;
use tidelog_proto::{Epoch, Error, ErrorCode, PartitionId, Result, SubscriptionId};
use tokio::time::Instant;

use super::{Router, deleted};
use crate::partition::{OwnedPartition, Reader};

const RETRY: Backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(100));

/// The partition that a call is for.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub(crate) topic: Arc<Topic>,
    pub(crate) partition: u32,
    /// The caller does its own routing and retrying: nothing is forwarded or repeated for it.
    owner_only: bool,
    /// In a publish, the number of partitions that keys were routed by. Zero if the caller has picked the partition.
    pub(crate) routed_by: u32,
    /// In a fetch, the group that reads, or empty.
    pub(crate) group: String,
    /// In a fetch from a time, the subscription that it is for.
    subscription: Option<SubscriptionId>,
    /// In a publish, whether a message is stored even if its id has been seen.
    pub(crate) ignore_ids: bool,
    /// In a publish, whether its producer has no earlier batch under way.
    pub(crate) is_oldest_unanswered: bool,
    /// In a fetch from a time, whether timestamps count as they are, even if they lie ahead.
    pub(crate) trust_timestamps: bool,
    /// In a publish, the transaction that it is part of.
    pub(crate) transaction: Option<Box<v1::Transaction>>,
    /// With that, whether its producer has added the partition to it beforehand.
    pub(crate) is_added: bool,
    /// In a publish, where a copy goes.
    pub(super) placement: Option<wire::Placement>,
    /// Whether the client has named another zone than this broker's.
    pub(super) is_from_afar: bool,
    /// In a fetch.
    pub(crate) isolation: wire::Isolation,
    pub(super) is_private: bool,
    pub(super) has_dead_letters: bool,
}

impl Route {
    /// A client cannot ask for a route that is private, or one for dead letters.
    fn new(topic: Arc<Topic>, target: wire::Target) -> Self {
        Self {
            topic,
            isolation: target.isolation(),
            transaction: target.transaction.map(Box::new),
            is_added: target.is_added,
            placement: target.placement,
            is_from_afar: false,
            partition: target.partition,
            owner_only: target.owner_only,
            routed_by: target.routed_by,
            group: target.group,
            subscription: (target.subscription > 0).then_some(SubscriptionId(target.subscription)),
            ignore_ids: target.ignore_ids,
            is_oldest_unanswered: target.is_oldest_unanswered,
            trust_timestamps: target.trust_timestamps,
            is_private: false,
            has_dead_letters: false,
        }
    }

    /// The same route, for a fetch on behalf of a group.
    pub(crate) fn for_group(mut self, group: String) -> Self {
        self.group = group;
        self
    }

    /// The same route, for a lookup on behalf of `reader`.
    pub(crate) fn for_reader(self, Reader { group, subscription, trusts_timestamps, isolation }: Reader<'_>) -> Self {
        Self { group: group.to_owned(), subscription, trust_timestamps: trusts_timestamps, isolation, ..self }
    }

    pub(crate) fn with_isolation(self, isolation: wire::Isolation) -> Self {
        Self { isolation, ..self }
    }

    /// The same route, for dead letters that return. Only the reader that they name sees them.
    pub(crate) fn private(self) -> Self {
        Self { is_private: true, ..self }
    }

    /// The same route, for dead letters on their way out or back. Full bookies keep room for those, since the segment
    /// that a letter comes from can go only after it has moved.
    pub(crate) fn for_dead_letters(self) -> Self {
        Self { has_dead_letters: true, ..self }
    }

    pub(super) fn reader(&self) -> Reader<'_> {
        let Self { subscription, trust_timestamps: trusts_timestamps, isolation, .. } = *self;
        Reader { group: &self.group, subscription, trusts_timestamps, isolation }
    }

    pub(crate) fn partition_id(&self) -> PartitionId {
        self.topic.partitions[self.partition as usize]
    }

    /// How a forwarded call names the partition. It is never forwarded a second time.
    pub(super) fn forwarded(&self) -> wire::Target {
        wire::Target {
            topic: self.topic.name.clone(),
            topic_id: self.topic.id.0,
            partition: self.partition,
            owner_only: true,
            routed_by: self.routed_by,
            group: self.group.clone(),
            ignore_ids: self.ignore_ids,
            is_oldest_unanswered: self.is_oldest_unanswered,
            has_dead_letters: self.has_dead_letters,
            trust_timestamps: self.trust_timestamps,
            subscription: self.subscription.unwrap_or_default().0,
            transaction: self.transaction.as_deref().cloned(),
            is_added: self.is_added,
            placement: self.placement,
            zone: String::new(),
            isolation: self.isolation.into(),
        }
    }

    fn describe(&self) -> String {
        format!("partition {} of topic {:?}", self.partition, self.topic.name)
    }
}

pub(super) enum Owner {
    Here(Arc<OwnedPartition>),
    There(Remote),
}

/// Another broker, as the owner of a partition.
pub(super) struct Remote {
    pub(super) address: String,
    pub(super) epoch: Epoch,
    /// Whether it is in another zone.
    pub(super) is_far: bool,
}

impl Router {
    pub(crate) async fn route(&self, target: wire::Target) -> Result<Route> {
        let is_meant = |topic: &Topic| [0, topic.id.0].contains(&target.topic_id);
        let fits = |topic: &Topic| {
            is_meant(topic) && target.partition.saturating_add(1).max(target.routed_by) <= topic.settings.partitions
        };
        let topic = self.topic_that(&target.topic, fits).await?;
        if !is_meant(&topic) {
            return Err(deleted(&topic.name));
        }
        if target.partition >= topic.settings.partitions {
            return Err(Error::partition_not_found(&topic.name, target.partition, topic.settings.partitions));
        }
        let (routed_by, count) = (target.routed_by, topic.settings.partitions);
        if routed_by > count {
            return Err(Error::invalid(format!("topic {:?} has {count} partitions, not {routed_by}", topic.name)));
        }
        let own = &self.context().zone;
        let is_from_afar = !target.zone.is_empty() && !own.is_empty() && target.zone != *own;
        Ok(Route { is_from_afar, ..Route::new(topic, target) })
    }

    pub(crate) async fn route_to(&self, topic: &Arc<Topic>, partition: u32) -> Result<Route> {
        if partition < topic.settings.partitions {
            return Ok(Route::new(topic.clone(), wire::Target { partition, ..Default::default() }));
        }
        // The topic may have grown a moment ago.
        self.route(wire::Target { topic: topic.name.clone(), topic_id: topic.id.0, partition, ..Default::default() })
            .await
    }

    pub(super) fn owner(&self, route: &Route) -> Result<Owner> {
        let catalog = self.catalog();
        let record = catalog.partition(route.partition_id()).filter(|record| !catalog.is_deleted(record.topic));
        let record = record.ok_or_else(|| deleted(&route.topic.name))?;
        if let Some(owned) = self.owned(record) {
            return Ok(Owner::Here(owned));
        }
        match record.owner.and_then(|owner| catalog.node(owner)) {
            Some(node) if route.owner_only || node.id == self.id() => {
                Err(Error::new(ErrorCode::NotOwner, format!("{} is at {}", route.describe(), node.client_address)))
            }
            Some(node) => {
                let is_far = node.is_far_from(&self.context().zone);
                Ok(Owner::There(Remote { address: node.address.clone(), epoch: record.epoch, is_far }))
            }
            None => Err(Error::new(ErrorCode::NotOwner, format!("{} has no owner", route.describe()))),
        }
    }

    /// Completes once the partition has left `epoch` behind, or has been deleted.
    pub(super) async fn owner_changed(&self, route: &Route, epoch: Epoch) {
        let (id, mut catalogs) = (route.partition_id(), self.metadata().watch());
        drop(catalogs.wait_for(|catalog| catalog.partition(id).is_none_or(|now| now.epoch != epoch)).await);
    }
}

/// The attempts of one call.
pub(super) struct Attempts<'a> {
    router: &'a Router,
    route: &'a Route,
    deadline: Instant,
    backoff: Backoff,
}

impl<'a> Attempts<'a> {
    pub(super) fn until(deadline: Instant, router: &'a Router, route: &'a Route) -> Self {
        Self { router, route, deadline, backoff: RETRY }
    }

    /// Pauses before the next attempt, or returns what to tell the caller if there is to be none.
    pub(super) async fn after(&mut self, error: Error) -> Result<()> {
        let will_last = error.code == ErrorCode::Overloaded || error.retry_after.is_some();
        if self.route.owner_only || !error.code.is_transient() || will_last {
            return Err(error);
        }
        if Instant::now() >= self.deadline {
            // Whoever let this broker route has no use for "look it up again".
            let code = if error.code == ErrorCode::NotOwner { ErrorCode::Unavailable } else { error.code };
            return Err(Error::new(code, error.message).within(self.route.describe()));
        }
        self.backoff.pause(self.router.env()).await;
        Ok(())
    }
}
