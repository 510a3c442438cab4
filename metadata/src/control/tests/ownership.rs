use proptest::prelude::*;

use super::*;
use crate::control::balance::{GENTLE_MOVES, STABLE_AFTER};
use crate::testing::seeded;
use crate::timing;

impl Leader {
    /// How many of the partitions that match each of the brokers `ids` owns.
    fn owned(&self, ids: impl IntoIterator<Item = u64>, matches: impl Fn(&Partition) -> bool) -> Vec<usize> {
        let count = |id| self.catalog.partitions().filter(|p| p.owner == Some(NodeId(id)) && matches(p)).count();
        ids.into_iter().map(count).collect()
    }

    fn asked(&self) -> Vec<Command> {
        let asked = self.catalog.partitions().filter(|partition| partition.successor.is_some());
        asked.map(|partition| Command::Release { partition: partition.id, epoch: partition.epoch }).collect()
    }

    /// Lets owners release what they are asked to until nothing more is asked, and returns how much that was.
    fn settle(&mut self) -> usize {
        let mut moves = 0;
        for _ in 0..100 {
            self.wait(STABLE_AFTER);
            let releases = self.asked();
            if releases.is_empty() {
                return moves;
            }
            moves += self.round(false, releases).len();
        }
        panic!("partitions keep moving");
    }
}

#[test]
fn every_topic_stays_spread_through_a_take_over_and_a_return() {
    let mut leader = Leader::with_brokers(3);
    ["a", "b", "c"].into_iter().for_each(|name| leader.run(create(name, 6)));
    let by_topic = |leader: &Leader| [1, 2, 3].map(|topic| leader.owned(1..=3, |partition| partition.topic.0 == topic));
    assert_eq!(by_topic(&leader), [[2, 2, 2]; 3]);
    leader.lose(NodeId(2));
    assert_eq!(by_topic(&leader), [[3, 0, 3]; 3]);
    leader.hear(registration(NodeId(2), NodeRole::Broker));
    assert_eq!(leader.settle(), 6);
    assert_eq!(by_topic(&leader), [[2, 2, 2]; 3]);
}

#[test]
fn a_dead_brokers_partitions_that_are_in_use_do_not_wait_for_its_idle_ones() {
    let mut leader = Leader::with_brokers(2);
    leader.run(create("a", 5_000));
    let used = leader.catalog.partitions().filter(|it| it.owner == Some(NodeId(2))).last().unwrap().clone();
    let id = used.next_segment(tidelog_proto::LogKind::Messages);
    leader.run(Command::OpenSegment { id, epoch: used.epoch, ensemble: BOOKIES.into() });
    leader.lose(NodeId(2));
    assert_eq!((leader.owned([1], |it| it.id == used.id), leader.owned([2], |_| true)), (vec![1], vec![1_499]));
    (0..2).for_each(|_| leader.wait(Duration::ZERO));
    assert_eq!(leader.owned([1, 2], |_| true), [5_000, 0]);
}

#[test]
fn evening_out_waits_for_calm_and_moves_a_few_at_a_time() {
    let mut leader = Leader::with_brokers(1);
    leader.run(create("orders", 1000));
    leader.hear(registration(NodeId(2), NodeRole::Broker));
    leader.wait(STABLE_AFTER - TICK);
    assert_eq!(leader.asked().len(), 0);
    for _ in 0..3 {
        leader.wait(TICK);
        assert_eq!(leader.asked().len(), GENTLE_MOVES);
    }
    assert_eq!(leader.settle(), 500);
}

#[test]
fn a_leaving_broker_is_asked_for_everything_at_once_and_loses_it_if_it_does_not_answer() {
    let mut leader = Leader::with_brokers(2);
    leader.run(create("orders", 400));
    leader.run(Command::SetLeaving { node: NodeId(1), leaving: true });
    assert_eq!(leader.asked().len(), 200);
    leader.wait(timing::RELEASE_TIMEOUT - TICK);
    assert_eq!(leader.owned(1..=2, |_| true), [200, 200]);
    leader.wait(TICK);
    assert_eq!(leader.owned(1..=2, |_| true), [0, 400]);
}

#[test]
fn a_broker_that_is_leaving_serves_only_while_no_other_can() {
    let mut leader = Leader::with_brokers(2);
    leader.run(create("orders", 4));
    leader.run(Command::SetLeaving { node: NodeId(1), leaving: true });
    leader.lose(NodeId(2));
    assert_eq!((leader.owned(1..=2, |_| true), leader.asked().len()), (vec![4, 0], 0));
    leader.lose(NodeId(1));
    assert!(leader.catalog.partitions().all(|partition| partition.owner.is_none()));
    leader.hear(registration(NodeId(3), NodeRole::Broker));
    assert_eq!(leader.owned([3], |_| true), [4]);
}

#[derive(Clone, Debug)]
enum Event {
    Up(u64),
    Down(u64),
    Leaving(u64, bool),
    Create(u32),
    Delete(u64),
    Release(u64),
    Wait(u64),
    Election,
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        3 => (1..=5u64).prop_map(Event::Up),
        2 => (1..=5u64).prop_map(Event::Down),
        2 => (1..=5u64, any::<bool>()).prop_map(|(id, leaving)| Event::Leaving(id, leaving)),
        2 => (1..30u32).prop_map(Event::Create),
        1 => (1..5u64).prop_map(Event::Delete),
        2 => (1..40u64).prop_map(Event::Release),
        3 => (0..6_000u64).prop_map(Event::Wait),
        1 => Just(Event::Election),
    ]
}

/// Which brokers are up and which are leaving, tracked without the controller.
#[derive(Default)]
struct Model(BTreeMap<NodeId, (bool, bool)>);

impl Model {
    fn up(&self) -> Vec<NodeId> {
        self.0.iter().filter(|(_, (up, _))| *up).map(|(id, _)| *id).collect()
    }

    fn working(&self) -> Vec<NodeId> {
        self.up().into_iter().filter(|id| !self.0[id].1).collect()
    }

    fn play(&mut self, leader: &mut Leader, event: Event) {
        match event {
            Event::Up(id) => {
                self.0.entry(NodeId(id)).or_default().0 = true;
                leader.hear(registration(NodeId(id), NodeRole::Broker));
            }
            Event::Down(id) => {
                self.0.entry(NodeId(id)).and_modify(|broker| broker.0 = false);
                leader.lose(NodeId(id));
            }
            Event::Leaving(id, leaving) => {
                self.0.entry(NodeId(id)).and_modify(|broker| broker.1 = leaving);
                leader.round(false, vec![Command::SetLeaving { node: NodeId(id), leaving }]);
            }
            Event::Create(partitions) => leader.run(create(&leader.catalog.version.to_string(), partitions)),
            Event::Delete(id) => leader.run(Command::erase(tidelog_proto::TopicId(id))),
            Event::Release(id) => {
                if let Some(&Partition { id, epoch, .. }) = leader.catalog.partition(PartitionId(id)) {
                    leader.run(Command::Release { partition: id, epoch });
                }
            }
            Event::Wait(milliseconds) => leader.wait(Duration::from_millis(milliseconds)),
            Event::Election => leader.controller = Controller::new(leader.now),
        }
    }

    fn check(&self, before: &Catalog, after: &Catalog) {
        let (up, working) = (self.up(), self.working());
        for partition in after.partitions() {
            assert!(partition.owner.map_or(up.is_empty(), |owner| up.contains(&owner)), "{partition:?}");
            assert!(partition.successor.is_none_or(|next| working.contains(&next) && Some(next) != partition.owner));
            let earlier = before.partition(partition.id);
            if earlier.is_none_or(|earlier| earlier.owner != partition.owner) {
                assert!(earlier.is_none_or(|earlier| earlier.epoch < partition.epoch), "{partition:?}");
                assert!(working.is_empty() || working.contains(&partition.owner.unwrap()), "{partition:?}");
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn owners_are_always_up_and_end_evenly_loaded(events in prop::collection::vec(event(), 1..40)) {
        let (mut leader, mut model) = (Leader::with_brokers(0), Model::default());
        for event in events {
            let before = leader.catalog.clone();
            model.play(&mut leader, event);
            model.check(&before, &leader.catalog);
        }
        leader.settle();
        leader.settle();
        let counts = leader.owned(model.working().into_iter().map(|id| id.0), |_| true);
        if let (Some(least), Some(most)) = (counts.iter().min(), counts.iter().max()) {
            prop_assert!(most - least <= 1, "{counts:?}");
            prop_assert_eq!(counts.iter().sum::<usize>(), leader.catalog.partitions().len());
        }
        let version = leader.catalog.version;
        leader.wait(timing::RELEASE_TIMEOUT);
        prop_assert_eq!(leader.catalog.version, version, "an idle cluster makes no proposals");
    }
}
