//! Looking at a subscription's dead letters, and choosing among them.

use anyhow::{Result, ensure};
use tidelog_proto::access::Right;
use tidelog_proto::wire::v1;
use tidelog_proto::{Message, Timestamp};

use super::queue::Preview;
use super::{Answer, Fate, Model, Place, Queue, accepted, same};

impl Model {
    /// The letters that wait, oldest first.
    pub(crate) fn letters_of(&self, queue: &Queue) -> Vec<(String, Place)> {
        let mut dead = Vec::from_iter(queue.letters.iter().filter(|it| *it.1 == Fate::Dead).map(|it| it.0.clone()));
        dead.sort_by_key(|at @ (topic, place)| (self.letter(at).timestamp, self.topics[topic].id, *place));
        dead
    }

    pub(crate) fn letter(&self, (topic, (partition, offset)): &(String, Place)) -> &Message {
        &self.topics[topic].logs[*partition as usize].entries[offset].message
    }

    pub(super) fn peek_letters(
        &self,
        queue: &Queue,
        request: &v1::PeekRequest,
        answer: &Answer<v1::PeekResponse>,
    ) -> Result<()> {
        let all = self.letters_of(queue);
        all.iter().try_for_each(|(topic, _)| self.require(Right::Consume, topic))?;
        let (seen, due) = (accepted(answer)?, Vec::from_iter(all.iter().rev().take(request.max_messages as usize)));
        same("how many are shown", seen.messages.len(), due.len())?;
        for (v1::Peeked { message, explanation, topic }, due) in seen.messages.iter().cloned().zip(due) {
            let (message, explanation) = (message.unwrap_or_default(), explanation.unwrap_or_default());
            same("the next letter", &(topic, (message.partition, message.offset)), due)?;
            same("its reason", explanation.text, reason(self.letter(due)))?;
        }
        ensure!(
            seen.next_page_token.is_empty() == (seen.messages.len() == all.len()),
            "the last page has no token, and no other"
        );
        Ok(())
    }

    /// The part of a redrive's scope that a choice takes.
    pub(super) fn choose(&self, queue: &Queue, scope: Preview, choice: &v1::RedriveChoice) -> Result<Preview> {
        let v1::RedriveChoice { reason: text, key, since, until, count, letters: named } = choice;
        named.iter().try_for_each(|it| self.topic(&it.topic).map(drop))?;
        let (has_key, room) =
            (|it: &Message| key.is_none() || it.key == *key, if *count == 0 { usize::MAX } else { *count as usize });
        let takes_blocked = text.is_empty() && since.is_none() && until.is_none() && named.is_empty();
        let jobs = scope.jobs.iter().filter(|place| takes_blocked && has_key(&queue.jobs[place].entry.message));
        let jobs = Vec::from_iter(jobs.take(room).copied());
        let is_taken = |at: &(String, Place)| {
            let (letter, is_it) =
                (self.letter(at), |it: &v1::PartitionOffset| (it.topic.clone(), (it.partition, it.offset)) == *at);
            scope.letters.contains(at)
                && has_key(letter)
                && reason(letter).contains(text)
                && since.is_none_or(|since| letter.timestamp >= Some(Timestamp::from(since)))
                && until.is_none_or(|until| letter.timestamp < Some(Timestamp::from(until)))
                && (named.is_empty() || named.iter().any(is_it))
        };
        let letters = self.letters_of(queue).into_iter().filter(is_taken).take(room - jobs.len()).collect();
        Ok(Preview { jobs: jobs.into_iter().collect(), letters, ..scope })
    }
}

fn reason(letter: &Message) -> String {
    let header = letter.headers.iter().find(|header| header.name == "tidelog-dead-reason");
    String::from_utf8_lossy(header.and_then(|it| it.value.as_deref()).unwrap_or_default()).into_owned()
}
