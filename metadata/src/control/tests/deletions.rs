//! What is deleted is kept for its time, and never in the way.

use tidelog_proto::{ErrorCode, SettingsChange, TopicId, limits};

use super::storage::{HOUR, with_topic};
use super::*;
use crate::SubscriptionCommand;

const ORDERS: TopicId = TopicId(1);

fn delete(restores: u32) -> Command {
    Command::DeleteTopic { topic: ORDERS, restores, at: Timestamp(7), keep: HOUR }
}

fn restore(restores: u32) -> Command {
    Command::RestoreTopic { topic: ORDERS, restores, name: "orders".to_owned() }
}

fn with_a_segment() -> Leader {
    let mut leader = with_topic(SettingsChange::default(), None);
    leader.add(1);
    leader
}

#[test]
fn a_late_repeat_of_a_deletion_or_a_restore_undoes_nothing() {
    let mut leader = with_a_segment();
    leader.run(delete(0));
    leader.run(restore(0));
    leader.run(delete(0));
    leader.run(Command::erase(ORDERS));
    assert!(leader.catalog.topic_named("orders").is_some());
    leader.run(delete(1));
    leader.run(restore(0));
    assert!(leader.catalog.is_deleted(ORDERS));
    assert_eq!(leader.numbers(), [0]);
}

#[test]
fn a_deleted_topic_is_erased_when_its_time_is_up() {
    let mut leader = with_a_segment();
    leader.run(delete(0));
    leader.wait(HOUR - TICK);
    assert_eq!(leader.numbers(), [0]);
    leader.wait(TICK);
    assert_eq!((leader.numbers(), leader.catalog.partitions().len()), (vec![], 0));
    assert_eq!(leader.rejection(restore(0)).code, ErrorCode::TopicNotFound);
}

#[test]
fn only_a_majority_of_full_bookies_has_deleted_topics_erased_and_only_those_that_take_their_room() {
    let mut leader = with_a_segment();
    let empty = TopicId(2);
    leader.run(create("empty", 1));
    leader.run(delete(0));
    leader.run(Command::DeleteTopic { topic: empty, restores: 0, at: Timestamp(7), keep: HOUR });
    for (bookie, kept) in [(BOOKIES[0], vec![ORDERS, empty]), (BOOKIES[1], vec![empty])] {
        leader.health.insert(bookie, Health::Up(registration(bookie, NodeRole::Bookie), Report::default()));
        leader.wait(TICK);
        leader.wait(TICK);
        assert_eq!(leader.catalog.deleted_topics().map(|topic| topic.id).collect::<Vec<_>>(), kept);
    }
}

#[test]
fn at_a_limit_what_was_deleted_first_makes_room() {
    let mut leader = with_topic(SettingsChange::default(), None);
    let keys: Vec<_> = (0..limits::SUBSCRIPTIONS).map(|_| (ORDERS, leader.subscribe(0, false))).collect();
    for key in [keys[5], keys[2]] {
        leader.run(SubscriptionCommand::Delete { key, restores: 0, at: Timestamp(7), keep: HOUR }.into());
        leader.wait(TICK);
    }
    leader.subscribe(0, false);
    assert_eq!(leader.catalog.deleted_subscriptions().map(|it| it.key).collect::<Vec<_>>(), [keys[2]]);
}
