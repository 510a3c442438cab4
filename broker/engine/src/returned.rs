//! A dead letter that has returned to its group, as it is stored: in a private entry of the topic that it came from.
//!
//! Its stored id names the group and the letter's place, as in `g7:12:0:345:`, and its own id rides in a header. So a
//! redrive that is cut off and repeated stores nothing twice, and the group gets the message as it was first published.

use tidelog_proto::batch::Batch;
use tidelog_proto::{GroupId, Message, Result, StoredMessage, TopicId, dead_letter};

/// The message that returns to `group` for a letter of the topic `dead`.
pub(crate) fn wrap(group: GroupId, dead: TopicId, letter: &StoredMessage) -> Message {
    let audience = format!("g{}:{}:{}:{}", group.0, dead.0, letter.partition, letter.offset);
    dead_letter::addressed(dead_letter::revived(&letter.message), &audience)
}

/// The group that the stored id of a private message names, if it is no subscription's.
pub(crate) fn addressee(stored_id: &str) -> Option<GroupId> {
    stored_id.strip_prefix('g')?.split_once(':')?.0.parse().ok().map(GroupId)
}

/// A private entry's batch with its messages as they were first published, if they have returned to `group`.
pub(crate) fn unwrap(batch: &Batch, group: GroupId) -> Result<Option<Batch>> {
    batch.edited(|message| {
        let stored_id = message.id.clone().filter(|id| addressee(id) == Some(group));
        let audience = stored_id.as_ref().and_then(|id| id.rsplit_once(':'));
        audience.is_some_and(|(audience, _)| dead_letter::opened(message, audience))
    })
}
