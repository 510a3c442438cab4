//! Empties a subscription's default dead-letter topic of the letters that have returned or been purged.
//!
//! A topic loses messages only from its start, so this goes as far as the first message that is not one of those, whoever
//! has put it there.

use std::collections::BTreeMap;

use futures::FutureExt;
use tidelog_metadata::{Command, Subscription};
use tidelog_proto::subscription::default_dead_letter_topic;
use tidelog_proto::wire::queue::v1::Nothing;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::{Offset, Release, Result};

use super::kept;
use crate::offset_set::{self, OffsetSet, decode};
use crate::queue::Queues;
use crate::queue::machine::Kept;

impl Queues {
    pub(crate) async fn tidy(&self, subscription: &Subscription) -> Result<()> {
        self.hub(subscription.key).tidying.run(self.tidy_now(subscription).boxed()).await
    }

    async fn tidy_now(&self, subscription: &Subscription) -> Result<()> {
        let (metadata, catalog) = (self.router.metadata(), self.router.catalog());
        let name = catalog.topic(subscription.key.0).map(|it| default_dead_letter_topic(&it.name, &subscription.name));
        let dead = name.and_then(|name| catalog.topic_named(&name)).filter(|dead| {
            catalog.format() >= Release::FORMAT_2
                && !dead.settings.compact
                && catalog.kept_subscriptions_of(dead.id).next().is_none()
        });
        let Some(dead) = dead else { return Ok(()) };
        let mut spent = BTreeMap::<u32, OffsetSet>::new();
        for answer in self.ask_all(subscription, Question::Spent(Nothing {})).await? {
            for part in answer.spent.iter().filter(|part| part.topic == dead.id.0) {
                *spent.entry(part.partition).or_default() |= decode(&part.offsets)?;
            }
        }
        for (number, offsets) in spent {
            let Some((partition, kept)) = dead.partitions.get(number as usize).zip(kept(&catalog, (dead.id, number)))
            else {
                continue;
            };
            if let Some(start) = new_start(&kept, &offsets) {
                metadata.propose(Command::MoveStart { partition: *partition, start: Offset(start) }).await?;
            }
        }
        Ok(())
    }
}

/// The offset after the `spent` letters that the partition begins with.
fn new_start(Kept { start, holes }: &Kept, spent: &OffsetSet) -> Option<u64> {
    let mut end = None;
    for offset in offset_set::starting_at(spent, *start) {
        let next = holes.iter().fold(end.unwrap_or(*start), |at, hole| if hole.contains(&at) { hole.end } else { at });
        if offset > next {
            break;
        }
        end = Some(offset + 1);
    }
    end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_is_emptied_up_to_the_first_message_that_is_not_a_spent_letter() {
        let kept = Kept { start: 2, holes: vec![4..100, 200..300] };
        let starts = [vec![0, 3], vec![2, 3, 101], vec![1, 2, 3, 100, 101, 103]];
        assert_eq!(starts.map(|spent| new_start(&kept, &spent.into_iter().collect())), [None, Some(4), Some(102)]);
    }
}
