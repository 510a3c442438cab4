//! How retention passes messages that are delayed for long.

use tidelog_proto::{Offset, SettingsChange, SubscriptionId, TopicId};

use super::storage::{HOUR, PARTITION, with_store};
use super::*;
use crate::{Deferral, Object, ObjectName, Work};

/// Three tiered segments that have expired, and a subscription that has settled all but the messages at 5 and 15.
fn deferring() -> (Leader, SubscriptionId) {
    let mut leader = with_store(SettingsChange { retention: Some(HOUR), ..Default::default() });
    let subscription = leader.subscribe(5, false);
    leader.add(3);
    leader.finish_uploads();
    leader.wait(2 * HOUR);
    assert_eq!(leader.numbers(), [0, 1, 2]);
    leader.defer(subscription, 30, &[5, 15]);
    (leader, subscription)
}

impl Leader {
    fn defer(&mut self, subscription: SubscriptionId, end: u64, offsets: &[u64]) {
        let offsets = offsets.iter().map(|offset| Offset(*offset)..Offset(offset + 1)).collect();
        let deferral = Deferral { end: Offset(end), offsets };
        self.run(SubscriptionCommand::Defer { partition: PARTITION, subscription, generation: 0, deferral }.into());
        self.wait(TICK);
    }

    fn set_aside(&mut self) {
        let claim = self.claims().remove(0);
        assert_eq!(claim.work, Work::SetAside);
        let stored = self.stored(&claim, Object::default());
        // The second is a repeat.
        (0..2).for_each(|_| self.run(stored.clone()));
        (0..2).for_each(|_| self.wait(TICK));
    }

    fn deferred(&self) -> Vec<u64> {
        self.record().deferred().map(|range| range.start.0).collect()
    }
}

#[test]
fn a_segment_goes_once_its_deferred_messages_are_set_aside_and_those_once_they_are_settled() {
    let (mut leader, subscription) = deferring();
    leader.set_aside();
    assert_eq!((leader.numbers(), leader.record().start), (vec![1, 2], Offset(10)));
    leader.set_aside();
    assert_eq!((leader.numbers(), leader.record().start), (vec![], Offset(30)));
    let names: Vec<_> = leader.record().upkeep.set_aside.iter().filter_map(ObjectName::of).collect();
    let dead = |leader: &Leader| Vec::from_iter(names.iter().map(|name| name.is_dead(&leader.catalog)));
    assert_eq!(dead(&leader), [false, false]);
    leader.defer(subscription, 30, &[5]);
    assert_eq!(dead(&leader), [false, true]);
    leader.raise_floor(subscription, 30);
    assert_eq!((dead(&leader), leader.record().upkeep.deferrals.len()), (vec![true, true], 0));
}

#[test]
fn an_object_that_does_not_match_is_refused_and_its_claim_stays() {
    let (mut leader, _) = deferring();
    let claim = leader.claims().remove(0);
    let mut short = leader.stored(&claim, Object::default());
    if let Command::StoreObject { seal, .. } = &mut short {
        seal.next_offset = Offset(9);
    }
    leader.rejection(short);
    assert_eq!((leader.claims(), leader.numbers()), (vec![claim], vec![0, 1, 2]));
}

#[test]
fn a_late_word_neither_gives_a_message_up_nor_brings_a_deleted_one_back() {
    let (mut leader, subscription) = deferring();
    leader.defer(subscription, 10, &[5]);
    assert_eq!(leader.deferred(), [5, 15]);
    leader.run(Command::MoveStart { partition: PARTITION, start: Offset(8) });
    leader.defer(subscription, 30, &[5, 15]);
    assert_eq!(leader.deferred(), [15]);
}

#[test]
fn a_seek_or_a_new_subscription_keeps_the_whole_segment_that_was_being_set_aside() {
    for seeks in [true, false] {
        let (mut leader, subscription) = deferring();
        let stored = leader.stored(&leader.claims()[0], Object::default());
        if seeks {
            let starts = [(PARTITION, Offset(0))].into();
            leader.run(SubscriptionCommand::Seek { key: (TopicId(1), subscription), token: 9, starts }.into());
        } else {
            leader.subscribe(0, false);
        }
        assert!(leader.rejection(stored).to_string().contains("has ended"));
        leader.wait(HOUR);
        assert_eq!((leader.numbers(), leader.claims()), (vec![0, 1, 2], vec![]));
    }
}

#[test]
fn a_limit_on_size_takes_deferred_messages_too() {
    let (mut leader, _) = deferring();
    leader.set_aside();
    let change = SettingsChange { retention_bytes: Some(1), ..Default::default() };
    leader.run(Command::UpdateTopic { topic: TopicId(1), change, kafka: Default::default() });
    (0..2).for_each(|_| leader.wait(TICK));
    assert_eq!((leader.deferred(), leader.record().upkeep.set_aside.len()), (vec![], 0));
}
