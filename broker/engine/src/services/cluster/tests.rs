use std::collections::BTreeMap;
use std::sync::Arc;

use tidelog_metadata::{
    Catalog, Change, Member, Node, NodeRole, Partition, Registration, Report, Seal, Segment, Status, Topic,
};
use tidelog_proto::wire::batch::v1::GetEndsResponse;
use tidelog_proto::{EntryId, Epoch, LogKind, NodeId, Offset, PartitionId, SegmentId, TopicId, TopicSettings};

use super::*;
use crate::services::topics::describe::describe_topic;

/// Metadata nodes 1 to 3, bookies 11 to 13 and brokers 21 and 22. Broker 21 owns a partition with one sealed segment.
struct World {
    catalog: Catalog,
    status: Option<Status>,
}

impl World {
    fn healthy() -> Self {
        let member = |id| Member {
            id,
            address: format!("node:{id}"),
            leader: id == 1,
            up: true,
            voter: true,
            version: String::new(),
        };
        let status = Status { members: [1, 2, 3].map(member).into(), ..Status::default() };
        let mut world = Self { catalog: Catalog::default(), status: Some(status) };
        for id in [11, 12, 13, 21, 22] {
            world.set_node(id, |_| {});
        }
        let (name, settings, partitions) = ("orders".to_owned(), TopicSettings::default(), vec![PartitionId(1)]);
        let topic = Topic { partitions, ..Topic::new(TopicId(1), name, settings) };
        world.catalog.apply(Change::Topic(Arc::new(topic)));
        world.set_owner(21);
        world.set_ensemble([11, 12, 13]);
        world
    }

    fn set_node(&mut self, id: u64, change: impl FnOnce(&mut Node)) {
        let mut node = Node {
            registration: Registration {
                id: NodeId(id),
                role: if id < 20 { NodeRole::Bookie } else { NodeRole::Broker },
                address: format!("node:{id}"),
                client_address: format!("public:{id}"),
                kafka_address: String::new(),
                release: tidelog_proto::Release::current(),
                zone: String::new(),
            },
            up: true,
            leaving: false,
            lost: false,
            writable: id < 20,
            free_bytes: 0,
            reserve_bytes: 0,
        };
        change(&mut node);
        self.catalog.apply(Change::Node(node));
    }

    fn set_owner(&mut self, owner: u64) {
        self.catalog.apply(Change::Partition(Partition {
            upkeep: Default::default(),
            id: PartitionId(1),
            topic: TopicId(1),
            number: 0,
            owner: Some(NodeId(owner)),
            epoch: Epoch(4),
            successor: None,
            start: Offset(2),
            next_segments: [1, 0, 0],
        }));
    }

    fn set_ensemble(&mut self, ensemble: [u64; 3]) {
        self.catalog.apply(Change::Segment(Segment {
            object: None,
            sealed_at: None,
            id: SegmentId { partition: PartitionId(1), log: LogKind::Messages, number: 0 },
            epoch: Epoch(1),
            ensemble: ensemble.map(NodeId).into(),
            seal: Some(Seal { end: EntryId(5), ..Seal::default() }),
        }));
    }

    fn describe(&self) -> v1::GetClusterResponse {
        health::describe(&self.catalog, self.status.as_ref(), &BTreeMap::from([(1, "node:1".to_owned())]))
    }

    fn unsafe_to_restart(&self) -> Vec<u64> {
        let nodes = self.describe().nodes.into_iter().filter(|node| !node.safe_to_restart);
        nodes.map(|node| u64::from_str_radix(&node.id, 16).unwrap()).collect()
    }
}

#[test]
fn a_healthy_cluster_has_no_problem_and_can_spare_any_one_node() {
    let world = World::healthy();
    let cluster = world.describe();
    assert_eq!((cluster.problems.len(), cluster.topics, cluster.partitions, cluster.missing_copies), (0, 1, 1, 0));
    let states: Vec<_> = cluster.nodes.iter().map(|node| node.state.as_str()).collect();
    assert_eq!(states, ["leader", "up", "up", "up", "up", "up", "up", "up"]);
    assert_eq!(world.unsafe_to_restart(), [0; 0]);
}

#[test]
fn with_one_node_of_three_down_the_other_two_must_stay() {
    let mut world = World::healthy();
    world.set_node(13, |bookie| bookie.up = false);
    world.status.as_mut().unwrap().members[2].up = false;
    let problems = [
        "metadata node 3 at node:3 is down",
        "bookie 000000000000000d at node:13 is down",
        "1 copy of a sealed segment is missing",
    ];
    assert_eq!(world.describe().problems, problems);
    assert_eq!(world.unsafe_to_restart(), [1, 2, 11, 12]);
}

#[test]
fn a_bookie_that_is_catching_up_does_not_count_toward_a_majority() {
    let mut world = World::healthy();
    world.status.as_mut().unwrap().reports.insert(NodeId(13), Report { missing_copies: 4, ..Report::default() });
    assert_eq!(world.describe().problems, ["4 copies of sealed segments are missing"]);
    assert_eq!(world.unsafe_to_restart(), [11, 12]);
}

#[test]
fn a_lost_bookie_is_a_problem_until_its_copies_are_made_again() {
    let mut world = World::healthy();
    world.set_node(13, |bookie| (bookie.up, bookie.lost) = (false, true));
    world.set_node(14, |_| {});
    assert_eq!(world.describe().problems.len(), 2);
    world.set_ensemble([11, 12, 14]);
    assert_eq!(world.describe().problems, [""; 0]);
}

#[test]
fn a_read_only_bookie_is_a_problem() {
    let mut world = World::healthy();
    world.set_node(11, |bookie| bookie.writable = false);
    let cluster = world.describe();
    assert_eq!((cluster.problems.len(), cluster.nodes[3].state.as_str()), (1, "read_only"));
}

#[test]
fn with_two_bookies_of_three_dead_or_full_publishing_is_said_to_have_stopped() {
    let stopped = |change: fn(&mut Node)| {
        let mut world = World::healthy();
        world.set_node(12, change);
        assert_eq!(world.describe().unwritable_topics, 0);
        world.set_node(13, change);
        (world.describe().unwritable_topics, world.describe().problems.remove(0))
    };
    let said = |cause| (1, format!("publishing has stopped for topic \"orders\": too few bookies {cause}"));
    assert_eq!(stopped(|bookie| bookie.up = false), said("are up"));
    assert_eq!(stopped(|bookie| bookie.writable = false), said("have free space"));
}

#[test]
fn the_space_of_a_dead_bookie_is_unknown_and_not_free() {
    let mut world = World::healthy();
    let report = Report { used_bytes: 5, free_bytes: 7, ..Report::default() };
    world.status.as_mut().unwrap().reports.insert(NodeId(11), report);
    world.set_node(13, |bookie| (bookie.up, bookie.free_bytes) = (false, 1 << 30));
    let cluster = world.describe();
    assert_eq!((cluster.nodes[5].space_unknown, cluster.nodes[5].free_bytes), (true, 0));
    let json = serde_json::to_value(tidelog_proto::json::cluster(&cluster)).unwrap();
    let space =
        |node: usize| ["used_bytes", "free_bytes"].map(|field| json["nodes"][node].get(field).unwrap().as_u64());
    assert_eq!([space(3), space(5)], [[Some(5), Some(7)], [None, None]]);
}

#[test]
fn a_cluster_is_not_healthy_until_old_segments_have_the_copies_that_their_topic_asks_for() {
    let mut world = World::healthy();
    let segment = world.catalog.segments().next().cloned().unwrap();
    world.catalog.apply(Change::Segment(Segment { ensemble: vec![NodeId(11)], ..segment }));
    let cluster = world.describe();
    assert_eq!((cluster.problems.len(), cluster.missing_copies), (1, 2));
}

#[test]
fn a_dead_broker_is_a_problem_until_its_partitions_have_moved() {
    let mut world = World::healthy();
    world.set_node(21, |broker| broker.up = false);
    assert_eq!(world.describe().problems, ["1 partition has no owner"]);
    world.set_owner(22);
    let cluster = world.describe();
    assert_eq!((cluster.problems.len(), cluster.nodes[6].state.as_str(), cluster.nodes[7].partitions), (0, "down", 1));
    assert_eq!(world.unsafe_to_restart(), [22]);
}

#[test]
fn without_a_metadata_leader_no_owner_can_be_spared() {
    let world = World { status: None, ..World::healthy() };
    let cluster = world.describe();
    assert!(cluster.problems[0].starts_with("metadata has no leader"));
    assert_eq!(cluster.nodes[0].state, "unknown");
    assert_eq!(world.unsafe_to_restart(), [1, 21]);
}

#[test]
fn a_partition_names_its_owner_by_the_address_for_clients() {
    let catalog = World::healthy().catalog;
    let survey = GetEndsResponse { ends: [(0, 9)].into(), open_bytes: [(0, 7)].into(), ..Default::default() };
    let topic = describe_topic(&catalog, catalog.topic(TopicId(1)).unwrap(), &survey);
    let (owner, sealed) = ("public:21".to_owned(), catalog.segments().find_map(|segment| segment.seal).unwrap());
    let expected = v1::Partition { owner, epoch: 4, start: 2, end: Some(9), tiered_end: 2, ..Default::default() };
    assert_eq!(topic.partitions, [v1::Partition { bookie_bytes: sealed.size_bytes + 7, ..expected }]);
}
