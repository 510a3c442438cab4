//! Dead letters: messages that were given up on, with headers that say where they come from and why.

use crate::{Header, Message, Result, SettingsChange, StoredMessage, check_name, limits};

const PREFIX: &str = "tidelog-dead-";
const TOPIC: &str = "tidelog-dead-topic";
const PARTITION: &str = "tidelog-dead-partition";
const OFFSET: &str = "tidelog-dead-offset";
const READER: &str = "tidelog-dead-reader";
const ATTEMPTS: &str = "tidelog-dead-attempts";
const REASON: &str = "tidelog-dead-reason";

const REASON_CHARS: usize = 1_000;

/// Where a group's dead letters from `topic` go.
pub fn group_topic(topic: &str, group: &str) -> Result<String> {
    let name = format!("{topic}.{group}.group.dlq");
    check_name("topic", &name).map_err(|error| error.within("the names are too long for a dead-letter topic"))?;
    Ok(name)
}

/// The settings of a dead-letter topic that nobody has created: it keeps what it gets.
pub fn topic_settings(replicas: u32) -> SettingsChange {
    SettingsChange { replicas: Some(replicas), retention: Some(std::time::Duration::ZERO), ..SettingsChange::default() }
}

/// Why a message was given up on.
#[derive(Clone, Copy, Debug)]
pub struct Obituary<'a> {
    /// The topic that it was read from.
    pub topic: &'a str,
    /// The group or subscription that gave up.
    pub reader: &'a str,
    /// How often it was tried.
    pub attempts: u32,
    /// For people.
    pub reason: &'a str,
}

impl Obituary<'_> {
    /// The dead letter of a message. It has no id, due time or expiry, and gets the time at which it is published.
    ///
    /// If the message is so near a limit that these headers do not fit, it goes without the reason, or without them all.
    pub fn letter(&self, StoredMessage { partition, offset, message }: &StoredMessage) -> Message {
        let headers = [
            (TOPIC, self.topic.to_owned()),
            (PARTITION, partition.to_string()),
            (OFFSET, offset.to_string()),
            (READER, self.reader.to_owned()),
            (ATTEMPTS, self.attempts.to_string()),
            (REASON, self.reason.chars().take(REASON_CHARS).collect()),
        ];
        let mut letter = revived(message);
        let own_headers = letter.headers.len();
        letter.headers.extend(headers.map(|(name, value)| Header { name: name.to_owned(), value: Some(value.into()) }));
        let fits = |letter: &Message| {
            letter.size_bytes() <= limits::MESSAGE_BYTES && letter.headers.len() <= limits::MESSAGE_HEADERS
        };
        if !fits(&letter) {
            letter.headers.pop();
        }
        if !fits(&letter) {
            letter.headers.truncate(own_headers);
        }
        letter
    }
}

/// The message that a dead letter stands for, ready to be published again.
pub fn revived(letter: &Message) -> Message {
    let headers = letter.headers.iter().filter(|header| !header.name.starts_with(PREFIX)).cloned().collect();
    Message {
        key: letter.key.clone(),
        body: letter.body.clone(),
        headers,
        priority: letter.priority,
        ..Message::default()
    }
}

/// The partition that a dead letter was read from, if it says.
pub fn origin_partition(letter: &Message) -> Option<u32> {
    header(letter, PARTITION)?.parse().ok()
}

fn header<'a>(letter: &'a Message, name: &str) -> Option<&'a str> {
    str::from_utf8(letter.headers.iter().rfind(|header| header.name == name)?.value.as_deref()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Offset, Timestamp};

    fn letter_of(message: Message) -> Message {
        let obituary = Obituary { topic: "orders", reader: "billing", attempts: 5, reason: "no such card" };
        obituary.letter(&StoredMessage { partition: 2, offset: Offset(7), message })
    }

    #[test]
    fn a_message_that_dies_twice_has_one_set_of_headers_and_neither_id_nor_expiry() {
        let plain = Message::new("paid").with_key("k").with_header("trace", "1");
        let first = letter_of(Message { expires_at: Some(Timestamp(9)), ..plain.clone().with_id("x") });
        assert_eq!((header(&first, OFFSET), header(&first, REASON)), (Some("7"), Some("no such card")));
        assert_eq!(letter_of(first.clone()), first);
        assert_eq!(revived(&first), plain);
    }

    #[test]
    fn a_message_of_the_largest_size_can_still_be_a_dead_letter() {
        for (spare_bytes, headers) in [(0, 0), (130, 5), (200, 6)] {
            let letter = letter_of(Message::new(vec![0; limits::MESSAGE_BYTES - spare_bytes]));
            assert_eq!((letter.check(), letter.headers.len()), (Ok(()), headers));
        }
    }
}
