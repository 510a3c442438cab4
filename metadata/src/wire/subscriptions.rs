//! The records and commands of subscriptions.

use tidelog_proto::{Error, Offset, PartitionId, Result, SubscriptionId, TopicId};

use super::groups::{offsets_from_wire, offsets_to_wire};
use super::pb::subscription_command::Command as Kind;
use super::{pb, required};
use crate::{Attachment, Floor, Subscription, SubscriptionCommand, SubscriptionKey};

pub(super) fn key_to_wire((topic, subscription): SubscriptionKey) -> pb::SubscriptionKey {
    pb::SubscriptionKey { topic: topic.0, subscription: subscription.0 }
}

pub(super) fn key_from_wire(wire: Option<pb::SubscriptionKey>) -> Result<SubscriptionKey> {
    required("key", wire).map(|key| (TopicId(key.topic), SubscriptionId(key.subscription)))
}

pub(super) fn floor_to_wire((partition, subscription): (PartitionId, SubscriptionId), floor: Floor) -> pb::Floor {
    pb::Floor {
        partition: partition.0,
        subscription: subscription.0,
        generation: floor.generation,
        offset: floor.offset.0,
    }
}

pub(super) fn floor_from_wire(wire: pb::Floor) -> ((PartitionId, SubscriptionId), Floor) {
    let floor = Floor { generation: wire.generation, offset: Offset(wire.offset) };
    ((PartitionId(wire.partition), SubscriptionId(wire.subscription)), floor)
}

impl From<&Subscription> for pb::Subscription {
    fn from(subscription: &Subscription) -> Self {
        Self {
            key: Some(key_to_wire(subscription.key)),
            name: subscription.name.clone(),
            settings: Some(subscription.settings.clone().into()),
            revision: subscription.revision,
            token: subscription.token,
            temporary: subscription.is_temporary,
            workers: subscription.workers.iter().map(|worker| (*worker).into()).collect(),
            former_dead_letter_topics: subscription.former_dead_letter_topics.clone(),
        }
    }
}

impl TryFrom<pb::Subscription> for Subscription {
    type Error = Error;

    fn try_from(wire: pb::Subscription) -> Result<Self> {
        Ok(Self {
            key: key_from_wire(wire.key)?,
            name: wire.name,
            settings: required("settings", wire.settings)?.try_into()?,
            revision: wire.revision,
            token: wire.token,
            is_temporary: wire.temporary,
            workers: wire.workers.into_iter().map(Into::into).collect(),
            former_dead_letter_topics: wire.former_dead_letter_topics,
        })
    }
}

impl From<SubscriptionCommand> for pb::SubscriptionCommand {
    fn from(command: SubscriptionCommand) -> Self {
        let enlistment =
            |key, worker: Attachment| pb::Enlistment { key: Some(key_to_wire(key)), worker: Some(worker.into()) };
        let kind = match command {
            SubscriptionCommand::Create { topic, name, settings, token, starts, worker } => {
                Kind::Create(pb::CreateSubscription {
                    topic: topic.0,
                    name,
                    settings: Some((*settings).into()),
                    token,
                    starts: offsets_to_wire(starts),
                    worker: worker.map(Into::into),
                })
            }
            SubscriptionCommand::Update { key, change } => {
                Kind::Update(pb::UpdateSubscription { key: Some(key_to_wire(key)), change: Some((*change).into()) })
            }
            SubscriptionCommand::Delete { key } => Kind::Delete(key_to_wire(key)),
            SubscriptionCommand::Seek { key, token, starts } => {
                Kind::Seek(pb::SeekSubscription { key: Some(key_to_wire(key)), token, starts: offsets_to_wire(starts) })
            }
            SubscriptionCommand::RaiseFloor { partition, subscription, floor } => {
                Kind::RaiseFloor(floor_to_wire((partition, subscription), floor))
            }
            SubscriptionCommand::Enlist { key, worker } => Kind::Enlist(enlistment(key, worker)),
            SubscriptionCommand::Dismiss { key, worker } => Kind::Dismiss(enlistment(key, worker)),
        };
        Self { command: Some(kind) }
    }
}

impl TryFrom<pb::SubscriptionCommand> for SubscriptionCommand {
    type Error = Error;

    fn try_from(wire: pb::SubscriptionCommand) -> Result<Self> {
        let worker = |wire: Option<pb::Attachment>| required("worker", wire).map(Attachment::from);
        Ok(match required("command", wire.command)? {
            Kind::Create(create) => Self::Create {
                topic: TopicId(create.topic),
                name: create.name,
                settings: Box::new(required("settings", create.settings)?.try_into()?),
                token: create.token,
                starts: offsets_from_wire(create.starts),
                worker: create.worker.map(Into::into),
            },
            Kind::Update(wire) => Self::Update {
                key: key_from_wire(wire.key)?,
                change: Box::new(required("change", wire.change)?.try_into()?),
            },
            Kind::Delete(key) => Self::Delete { key: key_from_wire(Some(key))? },
            Kind::Seek(wire) => {
                Self::Seek { key: key_from_wire(wire.key)?, token: wire.token, starts: offsets_from_wire(wire.starts) }
            }
            Kind::RaiseFloor(wire) => {
                let ((partition, subscription), floor) = floor_from_wire(wire);
                Self::RaiseFloor { partition, subscription, floor }
            }
            Kind::Enlist(wire) => Self::Enlist { key: key_from_wire(wire.key)?, worker: worker(wire.worker)? },
            Kind::Dismiss(wire) => Self::Dismiss { key: key_from_wire(wire.key)?, worker: worker(wire.worker)? },
        })
    }
}
