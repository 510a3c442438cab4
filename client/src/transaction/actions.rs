//! What a transaction does, gathered for one call.

use tidelog_proto::wire::v1;
use tidelog_proto::{Message, Offset};

use crate::{Job, Queue};

/// Publishes, acks and commits of offsets. Together they have the limits of one request.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Actions(pub(crate) v1::Actions);

impl Actions {
    /// Adds messages, each for the partition of its key.
    pub fn publish(self, topic: &str, messages: impl IntoIterator<Item = Message>) -> Self {
        messages.into_iter().fold(self, |actions, message| actions.add_message(topic, message.into()))
    }

    /// Adds a message for this partition.
    pub fn publish_to(self, topic: &str, partition: u32, message: Message) -> Self {
        self.add_message(topic, v1::Message { partition: Some(partition), ..message.into() })
    }

    /// Adds the ack of a job. If its worker has lost that, the transaction fails with
    /// [`StaleReceipt`](crate::ErrorCode::StaleReceipt).
    pub fn ack(self, queue: &Queue, job: &Job) -> Self {
        self.add_receipt(queue.names(), job.receipt.to_string())
    }

    /// Adds a group's next offset in a partition that none of its members holds. A member uses
    /// [`Member::transact`](crate::Member::transact).
    pub fn commit_offset(self, group: &str, topic: &str, partition: u32, next: Offset) -> Self {
        self.add_offset((group, 0), v1::PartitionOffset { topic: topic.to_owned(), partition, offset: next.0 })
    }

    fn add_message(mut self, topic: &str, message: v1::Message) -> Self {
        match self.0.publish.last_mut().filter(|last| last.topic == topic) {
            Some(last) => last.messages.push(message),
            None => self.0.publish.push(v1::Publication { topic: topic.to_owned(), messages: vec![message] }),
        }
        self
    }

    pub(crate) fn add_receipt(mut self, (topic, subscription): (String, String), receipt: String) -> Self {
        match self.0.ack.iter_mut().find(|it| it.topic == topic && it.subscription == subscription) {
            Some(same) => same.receipts.push(receipt),
            None => self.0.ack.push(v1::Acknowledgement { topic, subscription, receipts: vec![receipt] }),
        }
        self
    }

    pub(crate) fn add_offset(mut self, (group, member_id): (&str, u64), offset: v1::PartitionOffset) -> Self {
        match self.0.commit.iter_mut().find(|it| it.group == group && it.member_id == member_id) {
            Some(same) => same.offsets.push(offset),
            None => self.0.commit.push(v1::OffsetCommit { group: group.to_owned(), member_id, offsets: vec![offset] }),
        }
        self
    }
}
