//! The catalog that one request is answered from. It gives out only the topics that the caller may use as it means to.

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use tidelog_broker_engine::access::{Need, Use};
use tidelog_metadata::{Catalog, Partition, Topic};
use tidelog_proto::wire::batch::v1::Target;
use tidelog_proto::{Error, check_name};

use super::refusal::{Refusal, Refused};
use super::{Door, brokers};

/// Short, because publishes wait behind a request for metadata, and they go on through an outage of that service.
const CATCH_UP_PATIENCE: Duration = Duration::from_millis(300);

pub(super) struct View<'a> {
    door: &'a Door,
    purpose: Use,
    pub(super) catalog: Arc<Catalog>,
    /// Whether what it lacks is certain not to exist.
    pub(super) is_current: bool,
}

impl Door {
    /// The latest catalog, or else the last one seen.
    pub(super) async fn latest_view(&self, purpose: Use) -> View<'_> {
        let is_current =
            matches!(tokio::time::timeout(CATCH_UP_PATIENCE, self.services.catalogs.sync()).await, Ok(Ok(_)));
        View { door: self, purpose, catalog: self.services.catalogs.current(), is_current }
    }

    /// The last catalog seen if that has all these partitions, and else the latest.
    pub(super) async fn view_of(&self, purpose: Use, partitions: Vec<(&str, i32)>) -> View<'_> {
        let view = View { door: self, purpose, catalog: self.services.catalogs.current(), is_current: false };
        if partitions.into_iter().all(|(topic, number)| view.partition(topic, number).is_ok()) {
            return view;
        }
        self.latest_view(purpose).await
    }
}

impl View<'_> {
    pub(super) fn topic(&self, name: &str) -> Refused<&Arc<Topic>> {
        self.door.caller.require(Need::Topic(self.purpose, name))?;
        self.catalog.topic_named(name).ok_or_else(|| match check_name("topic", name) {
            Ok(()) => self.missing(Error::topic_not_found(name)),
            Err(error) => Refusal::new(ResponseError::InvalidTopicException, error),
        })
    }

    pub(super) fn partition(&self, topic: &str, number: i32) -> Refused<&Partition> {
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

    /// The target for reading a partition that this broker leads. Where it is the owner too, nothing is tried twice: the
    /// client does that, and the other partitions of its request need not wait.
    pub(super) fn target(&self, topic: &str, number: i32) -> Refused<Target> {
        let partition = self.partition(topic, number)?;
        self.check_leader(partition)?;
        let owner_only = partition.owner == Some(self.door.services.node);
        Ok(Target { topic: topic.to_owned(), partition: partition.number, owner_only, ..Target::default() })
    }

    /// Clients give up on what is unknown, so that is said only when it is certain.
    fn missing(&self, error: Error) -> Refusal {
        if self.is_current {
            return error.into();
        }
        Refusal::new(ResponseError::LeaderNotAvailable, "the metadata service does not answer; try again")
    }
}
