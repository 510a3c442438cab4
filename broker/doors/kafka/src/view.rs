//! The catalog that one request is answered from. It gives out only the topics that the caller may use as it means to.

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use tidelog_broker_engine::access::{Need, Use};
use tidelog_metadata::{COORDINATORS, Catalog, Partition, Topic};
use tidelog_proto::wire::batch::v1::{Isolation, Target};
use tidelog_proto::{Error, TopicId};
use uuid::Uuid;

use super::Door;
use super::brokers::{self, Broker};
use super::refusal::{Refusal, Refused};

/// Short, because publishes wait behind a request for metadata, and they go on through an outage of that service.
const CATCH_UP_PATIENCE: Duration = Duration::from_millis(300);

/// In the place of the leader epoch that a client knows.
pub(super) const NO_EPOCH: i32 = -1;

/// What a consumer sees with this `isolation_level`.
pub(super) fn isolation(level: i8) -> Isolation {
    const READ_COMMITTED: i8 = 1;
    if level == READ_COMMITTED { Isolation::CommittedWithMarkers } else { Isolation::Everything }
}

/// How a request names a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Named<'a> {
    Name(&'a str),
    Id(Uuid),
}

impl<'a> Named<'a> {
    /// Each version of a request has one of the two, and leaves the other blank.
    pub(super) fn of(name: &'a str, id: Uuid) -> Self {
        if id.is_nil() { Self::Name(name) } else { Self::Id(id) }
    }

    pub(super) fn find(self, catalog: &Catalog) -> Option<&Arc<Topic>> {
        match self {
            Self::Name(name) => catalog.topic_named(name),
            Self::Id(id) => catalog
                .topic(TopicId(id.as_u64_pair().1))
                .filter(|topic| topic_id(catalog, topic.id) == id && topic.name != COORDINATORS),
        }
    }
}

impl<'a> From<&'a str> for Named<'a> {
    fn from(name: &'a str) -> Self {
        Self::Name(name)
    }
}

/// A recovered cluster has a new id, and so have its topics. Their epochs may have gone back, which clients must not hold
/// against them.
pub(super) fn topic_id(catalog: &Catalog, topic: TopicId) -> Uuid {
    Uuid::from_u64_pair(catalog.counters().cluster.0, topic.0)
}

pub(super) struct View<'a> {
    door: &'a Door,
    purpose: Use,
    pub(super) catalog: Arc<Catalog>,
    /// Whether what it lacks is certain not to exist.
    pub(super) is_current: bool,
}

impl Door {
    /// The last catalog seen.
    pub(super) fn view(&self, purpose: Use) -> View<'_> {
        View { door: self, purpose, catalog: self.services.catalogs.current(), is_current: false }
    }

    /// The latest catalog, or else the last one seen.
    pub(super) async fn latest_view(&self, purpose: Use) -> View<'_> {
        self.view_within(purpose, CATCH_UP_PATIENCE).await
    }

    /// The same for a change, which needs the metadata service anyway and so waits for it.
    pub(super) async fn current_view(&self, purpose: Use) -> View<'_> {
        self.view_within(purpose, Duration::MAX).await
    }

    async fn view_within(&self, purpose: Use, patience: Duration) -> View<'_> {
        let is_current = matches!(tokio::time::timeout(patience, self.services.catalogs.sync()).await, Ok(Ok(_)));
        View { is_current, ..self.view(purpose) }
    }

    /// The last catalog seen if that has all these partitions, and else the latest.
    pub(super) async fn view_of(&self, purpose: Use, partitions: Vec<(Named<'_>, i32)>) -> View<'_> {
        let view = self.view(purpose);
        if partitions.into_iter().all(|(topic, number)| view.partition(topic, number).is_ok()) {
            return view;
        }
        self.latest_view(purpose).await
    }
}

impl View<'_> {
    pub(super) fn topic<'n>(&self, named: impl Into<Named<'n>>) -> Refused<&Arc<Topic>> {
        let named = named.into();
        let found = named.find(&self.catalog);
        let name = match named {
            Named::Name(name) => name,
            Named::Id(_) => {
                let unknown = || self.missing(Refusal::new(ResponseError::UnknownTopicId, "no topic has this id"));
                found.ok_or_else(unknown)?.name.as_str()
            }
        };
        self.door.caller.require(Need::Topic(self.purpose, name)).map_err(|error| match named {
            Named::Name(_) => error.into(),
            // The reason would give its name away.
            Named::Id(_) => {
                Refusal::new(ResponseError::TopicAuthorizationFailed, "the token lacks the right on this topic")
            }
        })?;
        found.ok_or_else(|| self.missing(Error::topic_not_found(name)))
    }

    pub(super) fn partition<'n>(&self, topic: impl Into<Named<'n>>, number: i32) -> Refused<&Partition> {
        let (topic, number) = (self.topic(topic)?, number as u32);
        let id = topic.partitions.get(number as usize).filter(|_| number < topic.settings.partitions);
        let missing = || self.missing(Error::partition_not_found(&topic.name, number, topic.settings.partitions));
        id.and_then(|id| self.catalog.partition(*id)).ok_or_else(missing)
    }

    /// Sends a client to the broker that it would be told is the leader, unless that is this one.
    pub(super) fn check_leader(&self, partition: &Partition) -> Refused<()> {
        match brokers::leader(&self.catalog, partition) {
            Some(leader) if leader.id == self.door.id => Ok(()),
            _ => Err(Refusal::new(ResponseError::NotLeaderOrFollower, "another broker leads the partition")),
        }
    }

    /// The leader that a client which has been refused is to go to, with its epoch, unless it has both already.
    pub(super) fn better_leader(&self, topic: Named, number: i32, known_epoch: i32) -> Option<(Broker<'_>, i32)> {
        let partition = self.partition(topic, number).ok()?;
        let (leader, epoch) = (brokers::leader(&self.catalog, partition)?, brokers::leader_epoch(partition));
        let is_news = if known_epoch == NO_EPOCH { leader.id != self.door.id } else { known_epoch < epoch };
        is_news.then_some((leader, epoch))
    }

    /// The target for reading a partition that this broker leads in the epoch that the client knows, and that epoch. Where it
    /// is the owner too, nothing is tried twice: the client does that, and the other partitions of its request need not wait.
    pub(super) fn target<'n>(
        &self,
        topic: impl Into<Named<'n>>,
        number: i32,
        known_epoch: i32,
        isolation: Isolation,
    ) -> Refused<(Target, i32)> {
        self.target_for("", topic, number, known_epoch, isolation)
    }

    /// The same for a consumer in `rack`, which any broker of that zone serves.
    pub(super) fn target_for<'n>(
        &self,
        rack: &str,
        topic: impl Into<Named<'n>>,
        number: i32,
        known_epoch: i32,
        isolation: Isolation,
    ) -> Refused<(Target, i32)> {
        let topic = topic.into();
        let (partition, topic) = (self.partition(topic, number)?, self.topic(topic)?);
        let epoch = brokers::leader_epoch(partition);
        if known_epoch > epoch {
            return Err(Refusal::new(ResponseError::UnknownLeaderEpoch, "this broker has not heard of that epoch yet"));
        }
        if (0..epoch).contains(&known_epoch) {
            return Err(Refusal::new(ResponseError::FencedLeaderEpoch, "the partition has a later epoch"));
        }
        if rack.is_empty() || self.catalog.node(self.door.services.node).is_none_or(|own| own.zone != rack) {
            self.check_leader(partition)?;
        }
        let (owner_only, name) = (partition.owner == Some(self.door.services.node), topic.name.clone());
        Ok((
            Target {
                topic: name,
                topic_id: topic.id.0,
                partition: partition.number,
                owner_only,
                isolation: isolation.into(),
                zone: rack.to_owned(),
                ..Target::default()
            },
            epoch,
        ))
    }

    /// Clients give up on what is unknown, so that is said only when it is certain.
    fn missing(&self, error: impl Into<Refusal>) -> Refusal {
        if self.is_current {
            return error.into();
        }
        Refusal::new(ResponseError::LeaderNotAvailable, "the metadata service does not answer; try again")
    }
}
