//! Judges the cluster's health from the catalog and from what the metadata leader has heard.

use std::collections::{BTreeMap, BTreeSet};

use tidelog_metadata::{
    COORDINATORS, Catalog, Member, Node, NodeRole, Report, Segment, Snapshots, Status, Store, majority_of,
};
use tidelog_proto::wire::v1;
use tidelog_proto::{EntryId, LogKind, NodeId};

/// A snapshot that is later than this is a problem, even if no try has failed yet.
const SNAPSHOT_PATIENCE_SECONDS: u64 = 60;

/// The state of the cluster. Without a `status`, no leader has answered, and `known_members` is all that is known.
pub(super) fn describe(
    catalog: &Catalog,
    status: Option<&Status>,
    known_members: &BTreeMap<u64, String>,
) -> v1::GetClusterResponse {
    let mut cluster = v1::GetClusterResponse {
        id: catalog.counters().cluster.to_string(),
        topics: catalog.topics().count() as u32,
        partitions: catalog.topics().map(|topic| topic.partitions.len() as u32).sum(),
        format: catalog.format(),
        ..v1::GetClusterResponse::default()
    };
    match status {
        Some(status) => add_members(&mut cluster, &status.members),
        None => add_leaderless_members(&mut cluster, known_members),
    }
    add_publishing(&mut cluster, catalog);
    add_bookies(&mut cluster, catalog, status.map_or(&BTreeMap::new(), |status| &status.reports));
    add_brokers(&mut cluster, catalog, status.is_some());
    add_store(&mut cluster, catalog);
    status.and_then(|status| status.snapshots.as_ref()).into_iter().for_each(|it| add_snapshots(&mut cluster, it));
    cluster
}

fn add_members(cluster: &mut v1::GetClusterResponse, members: &[Member]) {
    let voters = || members.iter().filter(|member| member.voter);
    for member in members {
        let others_up = voters().filter(|other| other.up && other.id != member.id).count();
        let state = match member {
            Member { leader: true, .. } => "leader",
            Member { up: true, .. } => "up",
            Member { id, address, .. } => {
                cluster.problems.push(format!("metadata node {id} at {address} is down"));
                "down"
            }
        };
        let safe_to_restart = others_up >= majority_of(voters().count());
        let version = member.version.clone();
        cluster.nodes.push(v1::Node { safe_to_restart, version, ..member_node(member.id, &member.address, state) });
    }
}

fn add_leaderless_members(cluster: &mut v1::GetClusterResponse, members: &BTreeMap<u64, String>) {
    cluster.problems.push("metadata has no leader within reach, so this is what the broker last knew".to_owned());
    cluster.nodes.extend(members.iter().map(|(id, address)| member_node(*id, address, "unknown")));
}

/// Names the topics that take no publishes. Their owners need a majority of bookies with room, and first a majority of
/// any segment that an earlier owner has left open.
fn add_publishing(cluster: &mut v1::GetClusterResponse, catalog: &Catalog) {
    let bookies = || catalog.nodes(NodeRole::Bookie);
    let serving = bookies().filter(|bookie| bookie.is_serving()).count();
    let writable = bookies().filter(|bookie| bookie.is_serving() && bookie.writable).count();
    let awaiting_bookies = |segment: &Segment| {
        let partition = catalog.partition(segment.id.partition).filter(|now| segment.epoch < now.epoch)?;
        let up = segment.ensemble.iter().filter(|id| catalog.node(**id).is_some_and(|bookie| bookie.up)).count();
        (up < majority_of(segment.ensemble.len())).then_some(partition.topic)
    };
    let not_taken_over: BTreeSet<_> =
        catalog.segments_on_bookies().filter(|it| it.seal.is_none()).filter_map(awaiting_bookies).collect();

    if catalog.coordinators().is_some_and(|topic| not_taken_over.contains(&topic.id)) {
        cluster.problems.push(format!(
            "some transactions have stopped: a partition of {COORDINATORS:?} waits for bookies that are down"
        ));
    }
    let mut stopped = BTreeMap::<_, Vec<_>>::new();
    for topic in catalog.topics() {
        let replicas = topic.settings.replicas as usize;
        let cause = if serving < majority_of(replicas) || bookies().count() < replicas {
            "too few bookies are up"
        } else if writable < majority_of(replicas) {
            "too few bookies have free space"
        } else if not_taken_over.contains(&topic.id) {
            "a partition waits for bookies that are down"
        } else {
            continue;
        };
        stopped.entry(cause).or_default().push(&topic.name);
        cluster.unwritable_topics += 1;
    }
    for (cause, names) in stopped {
        let topics = match names[..] {
            [name] => format!("topic {name:?}"),
            _ if names.len() == cluster.topics as usize => "all topics".to_owned(),
            _ => format!("{} topics, such as {:?}", names.len(), names[0]),
        };
        cluster.problems.push(format!("publishing has stopped for {topics}: {cause}"));
    }
}

fn add_bookies(cluster: &mut v1::GetClusterResponse, catalog: &Catalog, reports: &BTreeMap<NodeId, Report>) {
    let copies = Copies::count(catalog, reports);
    let serving = catalog.nodes(NodeRole::Bookie).filter(|bookie| bookie.is_serving()).count();
    // An idle topic has no segment yet, and needs a majority all the same to open one.
    let needed = catalog.topics().map(|topic| majority_of(topic.settings.replicas as usize)).max().unwrap_or(0);
    for bookie in catalog.nodes(NodeRole::Bookie) {
        let problem = match bookie {
            Node { lost: true, .. } => copies.held.contains_key(&bookie.id).then_some("is lost, and still had copies"),
            Node { up: false, .. } => Some("is down"),
            Node { writable: false, .. } => Some("is read-only: its disk is full or has failed"),
            _ => None,
        };
        cluster.problems.extend(problem.map(|problem| format!("bookie {} at {} {problem}", bookie.id, bookie.address)));
        let report = reports.get(&bookie.id).filter(|_| bookie.up);
        let others_serving = serving - usize::from(bookie.is_serving());
        cluster.nodes.push(v1::Node {
            safe_to_restart: others_serving >= needed && !copies.indispensable.contains(&bookie.id),
            segments: copies.held.get(&bookie.id).copied().unwrap_or(0),
            used_bytes: report.map_or(0, |report| report.used_bytes),
            free_bytes: report.map_or(0, |report| report.free_bytes),
            space_unknown: report.is_none(),
            ..registered_node(bookie, v1::Role::Bookie)
        });
    }
    if serving == 0 {
        cluster.problems.push("no bookie is up".to_owned());
    }
    cluster.missing_copies = copies.missing + copies.wanted;
    match copies.wanted {
        0 => {}
        1 => cluster.problems.push("1 copy has yet to be made for a topic whose `replicas` was raised".to_owned()),
        wanted => {
            cluster.problems.push(format!("{wanted} copies have yet to be made for topics whose `replicas` was raised"))
        }
    }
    match copies.missing {
        0 => {}
        1 => cluster.problems.push("1 copy of a sealed segment is missing".to_owned()),
        missing => cluster.problems.push(format!("{missing} copies of sealed segments are missing")),
    }
}

fn add_brokers(cluster: &mut v1::GetClusterResponse, catalog: &Catalog, has_leader: bool) {
    let mut unserved = cluster.partitions;
    for broker in catalog.nodes(NodeRole::Broker) {
        let coordinators = catalog.coordinators().map_or(0, |topic| catalog.share_of_topic(broker.id, topic.id).owned);
        let deleted: i64 =
            catalog.deleted_topics().map(|topic| catalog.share_of_topic(broker.id, topic.id).owned).sum();
        let partitions = (catalog.share(broker.id).owned - coordinators - deleted) as u32;
        unserved -= if broker.up { partitions } else { 0 };
        let has_successor = catalog.nodes(NodeRole::Broker).any(|other| other.id != broker.id && other.takes_work());
        let safe_to_restart = (partitions == 0 && coordinators == 0) || (has_leader && has_successor);
        cluster.nodes.push(v1::Node { partitions, safe_to_restart, ..registered_node(broker, v1::Role::Broker) });
    }
    match unserved {
        0 => {}
        1 => cluster.problems.push("1 partition has no owner".to_owned()),
        _ => cluster.problems.push(format!("{unserved} partitions have no owner")),
    }
}

fn add_store(cluster: &mut v1::GetClusterResponse, catalog: &Catalog) {
    let Store { url, problem, .. } = catalog.store();
    if url.is_empty() {
        cluster.problems.extend((!problem.is_empty()).then(|| format!("compaction fails: {problem}")));
        return;
    }
    let (objects, tiered_bytes) = catalog.tiered();
    let mut store = v1::Store {
        read_only: catalog.store().is_read_only(),
        url: url.clone(),
        problem: problem.clone(),
        objects,
        tiered_bytes,
        ..v1::Store::default()
    };
    let has_messages = |segment: &&Segment| matches!(segment.id.log, LogKind::Messages | LogKind::Objects);
    for seal in catalog.segments_on_bookies().filter(has_messages).filter_map(|it| it.seal) {
        (store.lag_segments, store.lag_bytes) = (store.lag_segments + 1, store.lag_bytes + seal.size_bytes)
    }
    cluster.problems.extend((!problem.is_empty()).then(|| format!("tiering fails: {problem}")));
    cluster.store = Some(store);
}

fn add_snapshots(cluster: &mut v1::GetClusterResponse, Snapshots { age_ms, overdue_ms, problem }: &Snapshots) {
    let Some(store) = &mut cluster.store else { return };
    (store.snapshot_age_seconds, store.snapshot_overdue_seconds) = (age_ms.map(|age| age / 1000), overdue_ms / 1000);
    if !problem.is_empty() || store.snapshot_overdue_seconds > SNAPSHOT_PATIENCE_SECONDS {
        let (late, cause) =
            (store.snapshot_overdue_seconds, if problem.is_empty() { "the store is slow" } else { problem });
        cluster.problems.push(format!("a snapshot of the catalog is {late} s overdue: {cause}"));
    }
}

/// What the segments' ensembles say about the bookies.
#[derive(Default)]
struct Copies {
    /// Copies of sealed segments that are incomplete or out of reach.
    missing: u64,
    /// Copies that no bookie has been given yet, since a topic's `replicas` was raised.
    wanted: u64,
    /// How many segments count on each bookie.
    held: BTreeMap<NodeId, u64>,
    /// The bookies without which some segment has no majority.
    indispensable: BTreeSet<NodeId>,
}

impl Copies {
    fn count(catalog: &Catalog, reports: &BTreeMap<NodeId, Report>) -> Self {
        let serves = |id: NodeId| catalog.node(id).is_some_and(Node::is_serving);
        let lacks = |id: NodeId| reports.get(&id).map_or(0, |report| report.missing_copies);
        let reported = reports.keys().filter(|id| serves(**id)).map(|id| lacks(*id)).sum();
        let mut copies = Self { missing: reported, ..Self::default() };
        for segment in
            catalog.segments_on_bookies().filter(|segment| segment.seal.is_none_or(|seal| seal.end > EntryId(0)))
        {
            let sealed = segment.seal.is_some();
            copies.wanted += catalog.members_wanted(segment) as u64;
            // A report does not say which copies are incomplete, so none of that bookie's is relied on.
            let is_good = |id: NodeId| serves(id) && !(sealed && lacks(id) > 0);
            let good = segment.ensemble.iter().filter(|id| is_good(**id)).count();
            for &member in &segment.ensemble {
                *copies.held.entry(member).or_default() += 1;
                copies.missing += u64::from(sealed && !serves(member));
                if good - usize::from(is_good(member)) < majority_of(segment.ensemble.len()) {
                    copies.indispensable.insert(member);
                }
            }
        }
        copies
    }
}

fn member_node(id: u64, address: &str, state: &str) -> v1::Node {
    let role = v1::Role::Metadata.into();
    v1::Node { id: id.to_string(), role, address: address.to_owned(), state: state.to_owned(), ..v1::Node::default() }
}

fn registered_node(node: &Node, role: v1::Role) -> v1::Node {
    let state = match node {
        Node { lost: true, .. } => "lost",
        Node { up: false, .. } => "down",
        Node { leaving: true, .. } => "leaving",
        Node { writable: false, .. } if node.role == NodeRole::Bookie => "read_only",
        _ => "up",
    };
    v1::Node {
        id: node.id.to_string(),
        role: role.into(),
        address: node.address.clone(),
        client_address: node.client_address.clone(),
        zone: node.zone.clone(),
        version: node.release.version.clone(),
        state: state.to_owned(),
        ..v1::Node::default()
    }
}
