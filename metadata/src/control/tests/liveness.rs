use proptest::prelude::*;
use tidelog_proto::{LogKind, SegmentId};

use super::*;
use crate::control::nodes::{FORGET_BROKER_AFTER, LOSE_BOOKIE_AFTER};
use crate::testing::seeded;
use crate::timing;

const BROKER: NodeId = NodeId(1);

/// A leader that has just been elected, with one broker up in its catalog.
struct Watching {
    catalog: Catalog,
    liveness: Liveness,
    now: Instant,
}

impl Watching {
    fn new() -> Self {
        let Leader { catalog, now, .. } = Leader::with_brokers(1);
        Self { liveness: Liveness::new(&catalog, now, timing::FIRST_GRACE), catalog, now }
    }

    fn open(&mut self, id: NodeId) -> Result<StreamId, Error> {
        let node = Registration { id, ..registration(BROKER, NodeRole::Broker) };
        self.liveness.open(node, Report::default(), self.now)
    }

    fn is_down_after(&mut self, gap: Duration, in_touch: bool) -> bool {
        self.now += gap;
        let health = self.liveness.look(&self.catalog, self.now, in_touch);
        health.iter().any(|(id, health)| *id == BROKER && matches!(health, Health::Down { .. }))
    }

    fn time_until_down(&mut self) -> Duration {
        TICK * (1..100).find(|_| self.is_down_after(TICK, true)).unwrap()
    }
}

#[test]
fn a_new_leader_waits_longer_for_a_node_than_for_a_heartbeat() {
    let mut leader = Watching::new();
    assert_eq!(leader.time_until_down(), timing::FIRST_GRACE);
    leader.open(BROKER).unwrap();
    assert_eq!(leader.time_until_down(), timing::NODE_SILENCE);
}

#[test]
fn an_unhurried_node_is_waited_for_longer_until_it_hurries_again() {
    let mut leader = Watching::new();
    let stream = leader.open(BROKER).unwrap();
    for (unhurried, patience) in [(true, timing::NODE_SILENCE * 10), (false, timing::NODE_SILENCE)] {
        leader.liveness.beat(stream, Report::default(), unhurried, leader.now).unwrap();
        assert_eq!(leader.time_until_down(), patience);
    }
}

#[test]
fn a_node_that_died_while_it_was_being_registered_does_not_stay_up() {
    let mut leader = Watching::new();
    leader.liveness = Liveness::new(&Catalog::default(), leader.now, timing::FIRST_GRACE);
    let stream = leader.open(BROKER).unwrap();
    leader.liveness.close(stream, leader.now);
    assert_eq!(leader.liveness.look(&Catalog::default(), leader.now, true), []);
    assert!(leader.time_until_down() <= timing::NODE_SILENCE + TICK);
}

#[test]
fn an_address_passes_to_another_node_only_once_the_first_is_down() {
    let mut leader = Watching::new();
    let frozen = leader.open(BROKER).unwrap();
    assert_eq!(leader.open(NodeId(2)).unwrap_err().code, ErrorCode::Conflict);
    leader.time_until_down();
    leader.open(NodeId(2)).unwrap();
    assert_eq!(leader.liveness.beat(frozen, Report::default(), false, leader.now), None);
    assert!(leader.open(BROKER).is_err());
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Open,
    Beat,
    CloseOldest,
    Tick,
    TickOutOfTouch,
    Stall,
}

proptest! {
    #![proptest_config(seeded(300))]

    /// The model counts open streams, and the ticks since the last heartbeat that are evidence against the node.
    #[test]
    fn a_node_is_down_when_its_streams_are_gone_or_it_is_silent_while_the_leader_listens(
        events in prop::collection::vec(
            prop_oneof![
                1 => Just(Event::Open), 1 => Just(Event::Beat), 1 => Just(Event::CloseOldest),
                10 => Just(Event::Tick), 1 => Just(Event::TickOutOfTouch), 1 => Just(Event::Stall),
            ],
            1..80,
        ),
    ) {
        let mut leader = Watching::new();
        let (mut streams, mut silent) = (vec![leader.open(BROKER).unwrap()], Duration::ZERO);
        for event in events {
            let (mut gap, mut in_touch) = (Duration::ZERO, true);
            match (event, streams.first().copied()) {
                (Event::Open, _) => {
                    streams.push(leader.open(BROKER).unwrap());
                    silent = Duration::ZERO;
                }
                (Event::Beat, Some(stream)) => {
                    let urgent = leader.liveness.beat(stream, Report::default(), false, leader.now);
                    prop_assert_eq!(urgent, Some(silent >= timing::NODE_SILENCE));
                    silent = Duration::ZERO;
                }
                (Event::CloseOldest, Some(_)) => leader.liveness.close(streams.remove(0), leader.now),
                (Event::Beat | Event::CloseOldest, None) => {}
                (Event::Tick, _) => (gap, silent) = (TICK, silent + TICK),
                (Event::TickOutOfTouch, _) => (gap, in_touch) = (TICK, false),
                (Event::Stall, _) => gap = 10 * timing::NODE_SILENCE,
            }
            prop_assert_eq!(leader.is_down_after(gap, in_touch), streams.is_empty() || silent >= timing::NODE_SILENCE);
        }
    }
}

#[test]
fn a_broker_is_removed_when_another_takes_its_address_or_it_stays_down() {
    let mut leader = Leader::with_brokers(2);
    leader.run(create("orders", 2));
    leader.health.insert(BROKER, Health::Awaited);
    leader.hear(Registration { id: NodeId(3), ..registration(BROKER, NodeRole::Broker) });
    assert!(leader.catalog.node(BROKER).is_none());
    assert_eq!(leader.catalog.partition(PartitionId(1)).unwrap().owner, Some(NodeId(3)));

    leader.lose(NodeId(2));
    leader.wait(FORGET_BROKER_AFTER - TICK);
    assert!(leader.catalog.node(NodeId(2)).is_some());
    leader.wait(TICK);
    assert!(leader.catalog.node(NodeId(2)).is_none());
}

#[test]
fn a_bookie_is_lost_until_it_returns_and_removed_once_no_segment_needs_it() {
    let mut leader = Leader::with_brokers(1);
    leader.run(create("orders", 1));
    let id = SegmentId { partition: PartitionId(1), log: LogKind::Messages, number: 0 };
    leader.run(Command::OpenSegment { id, epoch: Epoch(1), ensemble: BOOKIES.into() });
    let lost = |leader: &Leader| BOOKIES.map(|id| leader.catalog.node(id).map(|bookie| bookie.lost));

    BOOKIES.into_iter().for_each(|id| leader.lose(id));
    leader.hear(Registration { id: NodeId(104), ..registration(BOOKIES[0], NodeRole::Bookie) });
    leader.round(false, vec![Command::SetLeaving { node: BOOKIES[1], leaving: true }]);
    leader.wait(LOSE_BOOKIE_AFTER - TICK);
    assert_eq!(lost(&leader), [true, true, false].map(Some));
    leader.wait(TICK);
    assert_eq!(lost(&leader), [Some(true); 3]);

    leader.hear(registration(BOOKIES[2], NodeRole::Bookie));
    leader.run(Command::erase(tidelog_proto::TopicId(1)));
    leader.wait(SWEEP_INTERVAL);
    assert_eq!(lost(&leader), [None, None, Some(false)]);
}

#[test]
fn free_space_is_recorded_once_it_is_off_by_a_tenth() {
    let mut leader = Leader::with_brokers(0);
    for (reported_gib, recorded_gib) in [(100, 100), (91, 100), (109, 100), (89, 89), (0, 0)] {
        let report = Report { writable: true, free_bytes: reported_gib << 30, ..Report::default() };
        leader.health.insert(BOOKIES[0], Health::Up(registration(BOOKIES[0], NodeRole::Bookie), report));
        leader.wait(TICK);
        assert_eq!(leader.catalog.node(BOOKIES[0]).unwrap().free_bytes, recorded_gib << 30);
    }
}
