//! Dead letters: messages that were given up on, with headers that say where they come from and why.
//!
//! A letter stands for its message exactly. Its own headers have room beyond a message's limits, so they always fit, and
//! a header of the message that has one of their names is set aside under another until the letter is revived.

use std::str::FromStr;

use crate::names::is_plain;
use crate::{Header, Message, Offset, Result, SettingsChange, StoredMessage, SubscriptionId, check_name};

const PREFIX: &str = "tidelog-dead-";
const SET_ASIDE: &str = "tidelog-dead-earlier-";

const TOPIC: &str = "tidelog-dead-topic";
const PARTITION: &str = "tidelog-dead-partition";
const OFFSET: &str = "tidelog-dead-offset";
const READER: &str = "tidelog-dead-reader";
const ATTEMPTS: &str = "tidelog-dead-attempts";
const REASON: &str = "tidelog-dead-reason";
const ID: &str = "tidelog-dead-id";
const SUBSCRIPTION: &str = "tidelog-dead-subscription";
const ROUTED_BY: &str = "tidelog-dead-routed-by";
const NAMES: [&str; 9] = [TOPIC, PARTITION, OFFSET, READER, ATTEMPTS, REASON, ID, SUBSCRIPTION, ROUTED_BY];

/// The room for such headers: enough for the letter of a letter.
pub(crate) const SPARE_HEADERS: usize = 2 * NAMES.len();
const SPARE_BYTES: usize = 16 << 10;

const REASON_CHARS: usize = 1_000;

/// Ends the stored id of a private message whose own id is in its last header.
const WITH_ID: &str = "id";

/// Where a group's dead letters from `topic` go.
pub fn group_topic(topic: &str, group: &str) -> Result<String> {
    let escaped = |byte: u8| match is_plain(byte) && byte != b'_' {
        true => char::from(byte).to_string(),
        false => format!("_{byte:02X}"),
    };
    // The ending keeps "a b" apart from "a_20b".
    let name = match group.bytes().all(is_plain) {
        true => format!("{topic}.{group}.group.dlq"),
        false => format!("{topic}.{}.group-hex.dlq", String::from_iter(group.bytes().map(escaped))),
    };
    check_name("topic", &name).map_err(|error| error.within("the names are too long for a dead-letter topic"))?;
    Ok(name)
}

/// The settings of a dead-letter topic that nobody has created: it keeps what it gets.
pub fn topic_settings(replicas: u32) -> SettingsChange {
    let (partitions, replicas, retention) = (Some(1), Some(replicas), Some(std::time::Duration::ZERO));
    SettingsChange { partitions, replicas, retention, ..SettingsChange::default() }
}

/// Where a dead letter comes from, and why its message was given up on.
#[derive(Clone, Copy, Debug)]
pub struct Provenance<'a> {
    /// The topic that it was read from.
    pub topic: &'a str,
    /// The group or subscription that gave up.
    pub reader: &'a str,
    /// How often it was tried.
    pub attempts: u32,
    /// For people.
    pub reason: &'a str,
}

impl Provenance<'_> {
    /// The dead letter of a message. It has no id, due time or expiry, and gets the time at which it is published.
    pub fn letter(&self, stored: &StoredMessage) -> Message {
        self.letter_with(stored, [])
    }

    /// The same for a subscription. `routed_by` is the number of partitions that chose the message's own, if its key did.
    pub fn letter_of(&self, subscription: SubscriptionId, stored: &StoredMessage, routed_by: Option<u32>) -> Message {
        let routed_by = routed_by.map(|count| (ROUTED_BY, count.to_string()));
        self.letter_with(stored, [(SUBSCRIPTION, subscription.to_string())].into_iter().chain(routed_by))
    }

    fn letter_with(
        &self,
        StoredMessage { partition, offset, message }: &StoredMessage,
        more: impl IntoIterator<Item = (&'static str, String)>,
    ) -> Message {
        let set_aside = |Header { name, value }: &Header| {
            let name = if NAMES.contains(&name.as_str()) { name.replacen(PREFIX, SET_ASIDE, 1) } else { name.clone() };
            Header { name, value: value.clone() }
        };
        // Only one earlier death is remembered, so that a message in a loop of retries does not grow.
        let kept = message.headers.iter().filter(|header| restored_name(&header.name).is_none());
        let mut letter = with_headers(message, kept.map(set_aside).collect());
        let own_from = letter.headers.len();
        let own = [
            (TOPIC, self.topic.to_owned()),
            (PARTITION, partition.to_string()),
            (OFFSET, offset.to_string()),
            (READER, self.reader.to_owned()),
            (ATTEMPTS, self.attempts.to_string()),
            (REASON, self.reason.chars().take(REASON_CHARS).collect()),
        ];
        let own = own.into_iter().chain(message.id.clone().map(|id| (ID, id))).chain(more);
        letter.headers.extend(own.map(|(name, value)| Header { name: name.to_owned(), value: Some(value.into()) }));
        if letter.check().is_err() {
            // The publisher has filled the spare room.
            letter.headers.extract_if(..own_from, |header| header.name.starts_with(PREFIX)).for_each(drop);
        }
        letter
    }
}

/// How many of a message's headers, and how many of its bytes, lie in the room for a dead letter's headers.
pub(crate) fn spared(message: &Message) -> (usize, usize) {
    let all = || message.headers.iter().filter(|header| header.name.starts_with(PREFIX));
    (all().count().min(SPARE_HEADERS), all().map(Header::size_bytes).sum::<usize>().min(SPARE_BYTES))
}

/// The message that a dead letter stands for, ready to be published again.
pub fn revived(letter: &Message) -> Message {
    let restored = |Header { name, value }: &Header| Header {
        name: restored_name(name).unwrap_or(name).to_owned(),
        value: value.clone(),
    };
    let kept = letter.headers.iter().filter(|header| !NAMES.contains(&header.name.as_str()));
    let id = header::<String>(letter, ID).filter(|id| (1..=crate::limits::ID_BYTES).contains(&id.len()));
    Message { id, ..with_headers(letter, kept.map(restored).collect()) }
}

/// A revived message as it is stored in an entry that only one reader sees. Its id gives way to that `audience`.
pub fn addressed(mut message: Message, audience: &str) -> Message {
    match message.id.take() {
        Some(id) => message.with_header(ID, id).with_id(format!("{audience}:{WITH_ID}")),
        None => message.with_id(format!("{audience}:")),
    }
}

/// Undoes [`addressed`], and tells whether the message is meant for `audience`.
pub fn opened(message: &mut Message, audience: &str) -> bool {
    let stored_id = message.id.take().unwrap_or_default();
    let Some(rest) = stored_id.strip_prefix(audience).and_then(|rest| rest.strip_prefix(':')) else { return false };
    if rest == WITH_ID {
        message.id = header(message, ID);
        message.headers.pop();
    }
    true
}

/// Where a subscription's dead letter says that it comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "named as the headers are")]
pub struct Origin {
    pub topic: String,
    pub subscription: SubscriptionId,
    pub partition: u32,
    pub offset: Offset,
    pub attempts: u32,
}

impl Origin {
    /// `None` for any other message.
    pub fn of(letter: &Message) -> Option<Self> {
        Some(Self {
            subscription: SubscriptionId(header(letter, SUBSCRIPTION)?),
            topic: header(letter, TOPIC)?,
            partition: origin_partition(letter)?,
            offset: origin_offset(letter)?,
            attempts: header(letter, ATTEMPTS)?,
        })
    }
}

/// Whether a header is one of those that a message gains as a dead letter.
pub fn is_own_header(name: &str) -> bool {
    NAMES.contains(&name) || restored_name(name).is_some()
}

/// Why a dead letter's message was given up on, and after how many attempts, as far as it says.
pub fn cause(letter: &Message) -> (String, u32) {
    (header(letter, REASON).unwrap_or_default(), header(letter, ATTEMPTS).unwrap_or_default())
}

/// The partition that a dead letter was read from, if it says.
pub fn origin_partition(letter: &Message) -> Option<u32> {
    header(letter, PARTITION)
}

/// The offset that a dead letter was read from, if it says.
pub fn origin_offset(letter: &Message) -> Option<Offset> {
    header(letter, OFFSET).map(Offset)
}

/// The number of partitions among which its key chose, if a subscription's letter says that it did.
pub fn routed_by(letter: &Message) -> Option<u32> {
    header(letter, ROUTED_BY)
}

/// Whether a letter says that a subscription has given up on it, and not a group.
pub fn is_of_subscription(letter: &Message) -> bool {
    header::<u64>(letter, SUBSCRIPTION).is_some()
}

/// Whether a letter says that it is from this subscription of `topic`. The first release's letters have only names.
pub fn is_from(letter: &Message, topic: &str, (id, name): (SubscriptionId, &str)) -> bool {
    let says = |name, wanted: &str| header::<String>(letter, name).is_some_and(|found| found == wanted);
    says(TOPIC, topic) && says(READER, name) && header(letter, SUBSCRIPTION).is_none_or(|its: u64| its == id.0)
}

fn with_headers(message: &Message, headers: Vec<Header>) -> Message {
    let (key, body, priority) = (message.key.clone(), message.body.clone(), message.priority);
    Message { key, body, headers, priority, ..Message::default() }
}

/// The name that a header had before it was set aside.
fn restored_name(name: &str) -> Option<&'static str> {
    let rest = name.strip_prefix(SET_ASIDE)?;
    NAMES.into_iter().find(|own| own[PREFIX.len()..] == *rest)
}

fn header<T: FromStr>(letter: &Message, name: &str) -> Option<T> {
    str::from_utf8(letter.headers.iter().rfind(|header| header.name == name)?.value.as_deref()?).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_has_a_topic_of_its_own_whatever_its_name() {
        let topics = ["a_20b", "a b", "a_ b"].map(|group| group_topic("t", group).unwrap());
        assert_eq!(topics, ["t.a_20b.group.dlq", "t.a_20b.group-hex.dlq", "t.a_5F_20b.group-hex.dlq"]);
    }
    use crate::batch::{BatchBuilder, Compression};
    use crate::{Timestamp, limits};

    fn letter_of(message: Message, offset: u64) -> Message {
        let provenance = Provenance { topic: "orders", reader: "billing", attempts: 5, reason: "no such card" };
        provenance.letter_of(
            SubscriptionId(3),
            &StoredMessage { partition: 2, offset: Offset(offset), message },
            Some(4),
        )
    }

    #[test]
    fn a_letter_revives_as_its_message_whatever_that_calls_its_headers() {
        let plain = Message::new("paid").with_key("k").with_id("x").with_header("tidelog-dead-line", "noon");
        let forged = plain.clone().with_header(OFFSET, "99").with_header(ID, "y");
        for message in [plain, forged] {
            let letter = letter_of(Message { expires_at: Some(Timestamp(9)), ..message.clone() }, 7);
            assert_eq!((&letter.id, letter.expires_at, origin_offset(&letter)), (&None, None, Some(Offset(7))));
            assert_eq!(revived(&letter), message);

            let mut private = addressed(revived(&letter), "3");
            assert!(!opened(&mut private.clone(), "33") && opened(&mut private, "3"));
            assert_eq!(private, message);
        }
    }

    #[test]
    fn a_message_that_keeps_dying_remembers_one_earlier_death() {
        let first = letter_of(Message::new("paid"), 1);
        let second = letter_of(first.clone(), 2);
        let third = letter_of(second.clone(), 3);
        assert_eq!((revived(&second), third.headers.len()), (first, second.headers.len()));
        assert_eq!(origin_offset(&revived(&third)), Some(Offset(2)));
    }

    #[test]
    fn a_message_at_every_limit_becomes_a_letter_that_names_its_origin() {
        let mut largest = Message::new(vec![0; limits::MESSAGE_BYTES - limits::MESSAGE_HEADERS]).with_id("x");
        largest.headers = vec![Header { name: "h".to_owned(), value: None }; limits::MESSAGE_HEADERS];
        let mut greedy = largest.clone();
        greedy.headers.extend(vec![Header { name: format!("{PREFIX}x"), value: None }; SPARE_HEADERS]);
        for message in [largest.clone(), letter_of(largest.clone(), 1), greedy] {
            assert_eq!(message.check(), Ok(()));
            let letter = letter_of(message, 7);
            let mut builder = BatchBuilder::default();
            [&letter, &addressed(revived(&letter), "3")].into_iter().for_each(|it| builder.push(it, Timestamp(1)));
            assert_eq!(builder.finish(Compression::None, None).validate().err(), None);
            assert!(is_from(&letter, "orders", (SubscriptionId(3), "billing")) && origin_partition(&letter) == Some(2));
        }
        assert!(largest.with_header("one", "more").check().is_err());
    }

    #[test]
    fn a_private_message_of_the_first_release_still_names_its_subscription() {
        let mut stored = Message::new("a").with_header("h", "1").with_id("7:2:0:15");
        assert!(opened(&mut stored, "7"));
        assert_eq!(stored, Message::new("a").with_header("h", "1"));
    }
}
