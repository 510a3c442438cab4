//! What a subscription remembers of its former filters.

use tidelog_proto::json::parse_filter;
use tidelog_proto::{Offset, SettingsChange, SubscriptionChange, TopicId};

use super::storage::{PARTITION, with_store};
use super::*;

#[test]
fn former_filters_are_bounded_and_none_is_forgotten_while_it_has_messages() {
    let mut leader = with_store(SettingsChange::default());
    let key = (TopicId(1), leader.subscribe(0, false));
    let filter = |number: u64| parse_filter(&format!(r#"{{"key": "{number}"}}"#)).unwrap();
    let change = |number: u64, end: u64| {
        let change = Box::new(SubscriptionChange { filter: Some(filter(number)), ..Default::default() });
        Command::from(SubscriptionCommand::Update { key, change, ends: [(PARTITION, Offset(end))].into() })
    };
    let at = |leader: &Leader, offset| {
        leader.catalog.subscription(key).unwrap().filter_at(PARTITION, Offset(offset)).clone()
    };
    (1..=16).for_each(|number| leader.run(change(number, 10 * number)));
    // Neither a repeat nor a filter that has had no message takes a place.
    [change(16, 165), change(17, 160)].into_iter().for_each(|command| leader.run(command));
    assert_eq!(
        [9, 10, 159, 160].map(|offset| at(&leader, offset)),
        [Default::default(), filter(1), filter(15), filter(17)]
    );

    assert!(leader.rejection(change(18, 170)).message.contains("16 changes of `filter`"));
    leader.raise_floor(key.1, 10);
    leader.run(change(18, 170));
    assert_eq!([10, 169, 170].map(|offset| at(&leader, offset)), [1, 17, 18].map(filter));

    leader.run(SubscriptionCommand::Seek { key, token: 9, starts: [(PARTITION, Offset(0))].into() }.into());
    assert_eq!(at(&leader, 10), filter(18));
}
