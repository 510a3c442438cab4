//! The way from a dead-letter topic back to the subscription, as entries that no other reader sees.

use tidelog_proto::{Message, Release, Result};

use super::mover::Plan;
use crate::offset_set::OffsetSet;
use crate::queue::live::Live;
use crate::queue::machine::Transfer;
use crate::returned::{Addressee, era_of, partition_now};

impl Live {
    /// The move of the next few letters that go to one partition, or `None` if those that were looked at must wait.
    pub(super) async fn plan_way_back(&self) -> Result<Option<Plan>> {
        let (queues, subscription) = (&self.host.queues, self.audience()?.subscription);
        let Some(candidates) = self.next_candidates().await? else { return Ok(None) };
        let (from, offsets) = (candidates.place, &candidates.offsets);
        let claim = match subscription.settings.max_length {
            0 => None,
            _ => Some(self.hub.room.claim_for_letters(queues, &subscription, offsets.len() as u64).await?),
        };
        let (count, letters) = queues.read_dead(from, offsets).await?;

        let (topic, may_leave) = self.look(|_, it| (it.topic.clone(), it.catalog.format() >= Release::FORMAT_2))?;
        let (own, partitions) = (self.host.place.1, topic.settings.partitions);
        let era = |letter: &Message| era_of(&topic, letter, own).filter(|_| may_leave);

        let target_of = |letter: &Message| if may_leave { partition_now(&topic, letter, own) } else { own };
        let mut due = letters.iter().filter(|letter| era(&letter.message) <= Some(candidates.era)).peekable();
        let target = due.peek().map_or(own, |first| target_of(&first.message));
        let most = claim.as_ref().map_or(usize::MAX, |claim| claim.count as usize);
        let going: Vec<_> = due.filter(|letter| target_of(&letter.message) == target).take(most).collect();

        let read: OffsetSet = offsets[..count].iter().copied().collect();
        let mut offsets = read - letters.iter().map(|letter| letter.offset.0).collect::<OffsetSet>();
        offsets.extend(going.iter().map(|letter| letter.offset.0));
        if offsets.is_empty() {
            self.progress.pass_over(&candidates, count);
            return Ok(None);
        }
        let routed_by = if going.iter().any(|letter| era(&letter.message).is_some()) { partitions } else { 0 };
        let messages = going.iter().map(|letter| self.addressee().wrap(from.0, letter)).collect();
        Ok(Some(Plan { transfer: Transfer { from, to: (topic.id, target), offsets, routed_by }, messages, claim }))
    }

    pub(super) fn addressee(&self) -> Addressee {
        Addressee::Subscription(self.key.1)
    }
}
