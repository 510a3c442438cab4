//! A dead letter that has returned to its reader, as it is stored: in a private entry of the topic that it came from.
//!
//! Its stored id names the reader, and its own id rides in a header, so the reader gets the message as it was first
//! published. For a subscription that is `7:`. For a group it is `g7:12:0:345:`, with the letter's place, so that a redrive
//! which is cut off and repeated stores nothing twice. A queue needs none of that, since it has a producer sequence.

use tidelog_metadata::Topic;
use tidelog_proto::routing::partition_for;
use tidelog_proto::{GroupId, Message, Offset, StoredMessage, SubscriptionId, TopicId, dead_letter};

/// The one reader that sees a private entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Addressee {
    Group(GroupId),
    Subscription(SubscriptionId),
}

impl Addressee {
    /// The message that returns for a letter of the topic `dead`.
    pub(crate) fn wrap(self, dead: TopicId, letter: &StoredMessage) -> Message {
        let address = match self {
            Self::Group(group) => format!("g{}:{}:{}:{}", group.0, dead.0, letter.partition, letter.offset),
            Self::Subscription(subscription) => subscription.to_string(),
        };
        dead_letter::addressed(dead_letter::revived(&letter.message), &address)
    }

    /// Makes a private message what it was when it was first published, and tells whether it is for this reader.
    pub(crate) fn open(self, message: &mut Message) -> bool {
        let address = match self {
            Self::Group(group) => {
                let stored_id = message.id.as_ref().filter(|id| group_of(id) == Some(group));
                stored_id.and_then(|id| Some(id.rsplit_once(':')?.0.to_owned()))
            }
            Self::Subscription(subscription) => Some(subscription.to_string()),
        };
        address.is_some_and(|address| dead_letter::opened(message, &address))
    }
}

/// A message of the topic `from` as a new one for a subscription. Its stored id has its place, as a group's letter does.
pub(crate) fn forwarded(to: SubscriptionId, from: TopicId, stored: &StoredMessage) -> Message {
    dead_letter::revived(&stored.message).with_id(format!("{to}:{from}:{}:{}", stored.partition, stored.offset))
}

/// The group that the stored id of a private message names, if it is no subscription's.
pub(crate) fn group_of(stored_id: &str) -> Option<GroupId> {
    stored_id.strip_prefix('g')?.split_once(':')?.0.parse().ok().map(GroupId)
}

/// The number of partitions among which a message's key chose the one that it is in, unless its publisher chose another.
pub(crate) fn routed_by(topic: &Topic, message: &Message, partition: u32, offset: Offset) -> Option<u32> {
    let later = topic.growths.iter().find(|growth| offset < growth.boundary(partition));
    let count = match later {
        Some(growth) => growth.ends.len(),
        None if topic.is_growing() => topic.growing_from.len(),
        None => topic.partitions.len(),
    } as u32;
    (message.key.is_some() && partition_for(message, count) == Some(partition)).then_some(count)
}

/// The same of a letter whose message has died in `partition`.
pub(crate) fn era_of(topic: &Topic, letter: &Message, partition: u32) -> Option<u32> {
    // The first release's letters do not say, and neither do a group's.
    dead_letter::routed_by(letter).or_else(|| routed_by(topic, letter, partition, dead_letter::origin_offset(letter)?))
}

/// Where a letter lines up with the other messages of its key. That is where it has died, if its publisher chose that.
pub(crate) fn partition_now(topic: &Topic, letter: &Message, died_in: u32) -> u32 {
    era_of(topic, letter, died_in).and_then(|_| partition_for(letter, topic.settings.partitions)).unwrap_or(died_in)
}

#[cfg(test)]
mod tests {

    use tidelog_proto::dead_letter::Provenance;

    use super::*;

    #[test]
    fn a_returned_letter_opens_as_its_message_for_its_addressee_alone() {
        let readers = [7, 77].map(|id| [Addressee::Group(GroupId(id)), Addressee::Subscription(SubscriptionId(id))]);
        let stored = |message| StoredMessage { partition: 1, offset: Offset(5), message };
        for message in [Message::new("paid").with_key("k"), Message::new("paid").with_id("g7:1:2:3:")] {
            let provenance = Provenance { topic: "orders", reader: "billing", attempts: 5, reason: "no such card" };
            let letter = stored(provenance.letter(&stored(message.clone())));
            for addressee in readers.as_flattened() {
                for reader in readers.as_flattened() {
                    let mut returned = addressee.wrap(TopicId(2), &letter);
                    let opened = reader.open(&mut returned).then_some(returned);
                    assert_eq!(opened, (reader == addressee).then(|| message.clone()));
                }
            }
        }
    }
}
