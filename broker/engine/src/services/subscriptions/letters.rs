//! Shows a subscription's dead letters, and chooses among them.
//!
//! The queues know where their letters are, and only the letters say why and when they died. So the queues list them,
//! and they are read here.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::ops::ControlFlow;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use prost::Message as _;
use tidelog_metadata::Subscription;
use tidelog_proto::wire::queue::v1 as wire;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Message, Result, StoredMessage, Timestamp, TopicId, dead_letter, limits};

use super::Subscriptions;
use crate::access::{Caller, rules};
use crate::offset_set::{self, OffsetSet, decode, encode};
use crate::routing::MOVE_MESSAGES;

const LARGEST_COUNT: u32 = 1_000_000;

/// A partition of a dead-letter topic.
type Place = (TopicId, u32);

type Letters = BTreeMap<Place, OffsetSet>;

/// By the number of the queue's partition. `None` stands for all that it has.
pub(super) type Reaches = BTreeMap<u32, Option<wire::Reach>>;

/// Orders letters by age. Within a place it follows their offsets, whatever the clocks of their senders said.
type Rank = (Timestamp, Place, u64);

impl Subscriptions {
    /// Splits the reaches of a redrive into what `choice` takes, and the rest.
    pub(super) async fn choose(
        &self,
        subscription: &Subscription,
        within: Reaches,
        choice: &v1::RedriveChoice,
    ) -> Result<[Reaches; 2]> {
        check(choice)?;
        let listed = self.list_letters(subscription, within, choice.key.clone()).await?;
        let names_letters =
            !choice.reason.is_empty() || choice.since.or(choice.until).is_some() || !choice.letters.is_empty();
        let mut room = if choice.count == 0 { usize::MAX } else { choice.count as usize };
        let mut blocked = BTreeMap::new();
        for (number, reach) in listed.iter().filter(|_| !names_letters) {
            let taken = OffsetSet::from_iter(decode(&reach.messages)?.iter().take(room));
            room -= taken.len() as usize;
            blocked.insert(*number, taken);
        }

        let mut candidates = letters_of(listed.values())?;
        if !choice.letters.is_empty() {
            let (catalog, mut named) = (self.router.catalog(), Letters::new());
            for v1::PartitionOffset { topic, partition, offset } in &choice.letters {
                let topic = catalog.topic_named(topic).ok_or_else(|| Error::topic_not_found(topic))?;
                named.entry((topic.id, *partition)).or_default().insert(*offset);
            }
            candidates.iter_mut().for_each(|(place, offsets)| *offsets &= named.remove(place).unwrap_or_default());
        }
        let chosen = self.matching(candidates, choice, (choice.count > 0).then_some(room)).await?;

        let side = |is_taken: bool| {
            let pick = |all: &[u8], taken: Option<&OffsetSet>| {
                let (all, none) = (decode(all)?, OffsetSet::new());
                Ok::<_, Error>(encode(&if is_taken {
                    all & taken.unwrap_or(&none)
                } else {
                    all - taken.unwrap_or(&none)
                }))
            };
            let mut reaches = Reaches::new();
            for (number, mut reach) in listed.clone() {
                reach.messages = pick(&reach.messages, blocked.get(&number))?;
                for part in &mut reach.letters {
                    part.only = pick(&part.only, chosen.get(&place_of(part)))?;
                }
                reach.letters.retain(|part| !part.only.is_empty());
                if !reach.letters.is_empty() || !reach.messages.is_empty() {
                    reaches.insert(number, Some(reach));
                }
            }
            Ok::<_, Error>(reaches)
        };
        Ok([side(true)?, side(false)?])
    }

    /// The candidates that meet the conditions, or the oldest of those if there is a `most`.
    async fn matching(&self, candidates: Letters, choice: &v1::RedriveChoice, most: Option<usize>) -> Result<Letters> {
        let (mut chosen, mut oldest) = (Letters::new(), BinaryHeap::<Rank>::new());
        for (place, offsets) in candidates {
            let consider = |rank: Rank, letter: StoredMessage| {
                match most {
                    Some(most) if oldest.len() == most && oldest.peek().is_none_or(|newest| *newest < rank) => {
                        return ControlFlow::Break(());
                    }
                    _ if !meets(choice, &letter.message) => {}
                    Some(most) => {
                        oldest.push(rank);
                        if oldest.len() > most {
                            oldest.pop();
                        }
                    }
                    None => _ = chosen.entry(place).or_default().insert(letter.offset.0),
                }
                ControlFlow::Continue(())
            };
            self.read_letters(place, &offsets, consider).await?;
        }
        oldest.into_iter().for_each(|(_, place, offset)| _ = chosen.entry(place).or_default().insert(offset));
        Ok(chosen)
    }

    /// The newest letters that the pages before have not had.
    pub(super) async fn peek_letters(
        &self,
        caller: &Caller,
        subscription: &Subscription,
        most: usize,
        page_token: &str,
    ) -> Result<v1::PeekResponse> {
        self.check_format()?;
        let listed = self.list_letters(subscription, self.whole_reaches(subscription), None).await?;
        let (mut letters, catalog) = (letters_of(listed.values())?, self.router.catalog());
        if !page_token.is_empty() {
            let ends = parse_page_token(page_token)?;
            letters.iter_mut().for_each(|(place, all)| _ = all.remove_range(ends.get(place).copied().unwrap_or(0)..));
        }
        let topics = BTreeSet::from_iter(letters.keys().map(|(topic, _)| *topic));
        let names = BTreeMap::from_iter(topics.into_iter().filter_map(|id| Some((id, &catalog.topic(id)?.name))));
        for name in names.values() {
            caller.admit(rules::READ.on(name)).await?;
        }
        letters.retain(|(topic, _), _| names.contains_key(topic));

        let (mut page, mut size_bytes) = (BTreeMap::<Rank, v1::Peeked>::new(), 0);
        for (place, all) in &letters {
            let keep = |rank, letter| {
                let peeked = peeked(names[&place.0], letter);
                size_bytes += peeked.encoded_len();
                page.insert(rank, peeked);
                while page.len() > most || (page.len() > 1 && size_bytes > limits::DEFAULT_ANSWER_BYTES) {
                    size_bytes -= page.pop_first().map_or(0, |(_, oldest)| oldest.encoded_len());
                }
                ControlFlow::Continue(())
            };
            self.read_letters(*place, &all.iter().rev().take(most).collect(), keep).await?;
        }
        for (_, place, offset) in page.keys() {
            letters.entry(*place).and_modify(|older| _ = older.remove_range(offset..));
        }
        let next_page_token = if page.is_empty() { String::new() } else { self::page_token(&letters) };
        Ok(v1::PeekResponse { messages: page.into_values().rev().collect(), next_page_token })
    }

    async fn list_letters(
        &self,
        subscription: &Subscription,
        within: Reaches,
        key: Option<Bytes>,
    ) -> Result<BTreeMap<u32, wire::Reach>> {
        let question = |(number, reach)| (number, Question::ListLetters(wire::ListLetters { reach, key: key.clone() }));
        let answers = self.queues.ask(subscription, Vec::from_iter(within.into_iter().map(question))).await?;
        Ok(answers.into_iter().filter_map(|(number, answer)| Some((number, answer.reach?))).collect())
    }

    /// Hands those that still exist to `take`, in order, until it has enough.
    async fn read_letters(
        &self,
        place: Place,
        offsets: &OffsetSet,
        mut take: impl FnMut(Rank, StoredMessage) -> ControlFlow<()>,
    ) -> Result<()> {
        let (mut next, mut time) = (0, Timestamp(0));
        loop {
            let some = Vec::from_iter(offset_set::starting_at(offsets, next).take(MOVE_MESSAGES));
            if some.is_empty() {
                return Ok(());
            }
            let (count, letters) = self.queues.read_dead(place, &some).await?;
            for letter in letters {
                time = time.max(letter.message.timestamp.unwrap_or_default());
                if take((time, place, letter.offset.0), letter).is_break() {
                    return Ok(());
                }
            }
            next = some[count - 1] + 1;
        }
    }
}

fn check(choice: &v1::RedriveChoice) -> Result<()> {
    let [since, until] = [choice.since, choice.until].map(|time| time.map(Timestamp::from));
    Err(Error::invalid(if choice.count > LARGEST_COUNT {
        format!("`count` must be at most {LARGEST_COUNT}")
    } else if choice.letters.len() > limits::DELIVERIES {
        format!("`letters` must name at most {}", limits::DELIVERIES)
    } else if since.zip(until).is_some_and(|(since, until)| since > until) {
        "`since` is after `until`".to_owned()
    } else {
        return Ok(());
    }))
}

fn meets(choice: &v1::RedriveChoice, letter: &Message) -> bool {
    let died_at = letter.timestamp.unwrap_or_default();
    (choice.key.is_none() || choice.key == letter.key)
        && choice.since.is_none_or(|since| Timestamp::from(since) <= died_at)
        && choice.until.is_none_or(|until| died_at < Timestamp::from(until))
        && dead_letter::cause(letter).0.contains(&choice.reason)
}

fn peeked(topic: &str, letter: StoredMessage) -> v1::Peeked {
    let (text, attempts) = dead_letter::cause(&letter.message);
    v1::Peeked {
        message: Some(StoredMessage { message: letter.message.detached(), ..letter }.into()),
        explanation: Some(v1::Explanation { state: "dead_letter".to_owned(), text, attempts, ..Default::default() }),
        topic: topic.to_owned(),
    }
}

fn place_of(part: &wire::LettersBefore) -> Place {
    (TopicId(part.topic), part.partition)
}

fn letters_of<'a>(listed: impl Iterator<Item = &'a wire::Reach>) -> Result<Letters> {
    let mut letters = Letters::new();
    for part in listed.flat_map(|reach| &reach.letters) {
        *letters.entry(place_of(part)).or_default() |= decode(&part.only)?;
    }
    Ok(letters)
}

/// Where the `older` letters end in each place. It is empty if there are none.
fn page_token(older: &Letters) -> String {
    let end = |((topic, partition), offsets): (&Place, &OffsetSet)| {
        Some(wire::LettersBefore {
            topic: topic.0,
            partition: *partition,
            offset: offsets.max()? + 1,
            only: Bytes::new(),
        })
    };
    URL_SAFE_NO_PAD
        .encode(wire::Reach { letters: older.iter().filter_map(end).collect(), ..Default::default() }.encode_to_vec())
}

fn parse_page_token(text: &str) -> Result<BTreeMap<Place, u64>> {
    let reach = URL_SAFE_NO_PAD.decode(text).ok().and_then(|bytes| wire::Reach::decode(&*bytes).ok());
    let reach = reach.ok_or_else(|| Error::invalid("`page_token` is not one that a peek has answered with"))?;
    Ok(reach.letters.iter().map(|part| (place_of(part), part.offset)).collect())
}
