//! Steps of groups. Each has one member at most, since the order in which two are heard is a matter of time.

use bytes::Bytes;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::side::Side;
use crate::kafka::wire::text;

/// A member's id, and its generation or epoch.
type Member = (StrBytes, i32);

fn shared_group(side: &mut Side) -> GroupId {
    text(&format!("{} {}", side.pick(&["billing", "eu/mail:1,@home"]), side.seed))
}

fn own_group(side: &Side) -> GroupId {
    text(&format!("step {} of {}", side.step, side.seed))
}

/// The member, or now and then one that is not quite it.
fn claiming(side: &mut Side, (id, generation): &Member) -> Member {
    match side.pick(&["", "", "", "", "", "stranger", "behind", "ahead"]) {
        "stranger" => (text("stranger"), *generation),
        "behind" if *generation > 1 => (id.clone(), generation - 1),
        "ahead" => (id.clone(), generation + 50),
        _ => (id.clone(), *generation),
    }
}

/// The offset is 0, since Tidelog takes none past a partition's end as it is.
fn commit(side: &mut Side, version: i16, group: &GroupId, (id, generation): Member) {
    let metadata = side.mostly(side.step % 3, &[5_000]);
    let offset = offset_commit_request::OffsetCommitRequestPartition::default().with_partition_index(side.partition());
    let offset = offset
        .with_committed_metadata(Some(text(&"m".repeat(metadata))))
        .with_committed_leader_epoch(side.pick(&[-1, 0]));
    let name = side.topic();
    let topic =
        offset_commit_request::OffsetCommitRequestTopic::default().with_topic_id(side.id(&name)).with_name(name);
    let request = OffsetCommitRequest::default().with_group_id(group.clone()).with_member_id(id);
    side.call(
        version,
        &request.with_generation_id_or_member_epoch(generation).with_topics(vec![topic.with_partitions(vec![offset])]),
    );
}

fn fetch_offsets(side: &mut Side, group: &GroupId) {
    let (version, name, wants_all) = (side.version::<OffsetFetchRequest>(), side.topic(), side.one_in(2));
    let request = if version >= 8 {
        let topic =
            offset_fetch_request::OffsetFetchRequestTopics::default().with_topic_id(side.id(&name)).with_name(name);
        let topics = (!wants_all).then(|| vec![topic.with_partition_indexes(vec![0, 1, 9])]);
        let group =
            offset_fetch_request::OffsetFetchRequestGroup::default().with_group_id(group.clone()).with_topics(topics);
        OffsetFetchRequest::default().with_groups(vec![group])
    } else {
        let topic = offset_fetch_request::OffsetFetchRequestTopic::default()
            .with_name(name)
            .with_partition_indexes(vec![0, 1, 9]);
        OffsetFetchRequest::default()
            .with_group_id(group.clone())
            .with_topics((!wants_all || version < 2).then(|| vec![topic]))
    };
    side.call(version, &request);
}

pub(super) fn commit_as_nobody(side: &mut Side) {
    let (version, group) = (side.version::<OffsetCommitRequest>(), shared_group(side));
    commit(side, version, &group, (text(""), -1));
    fetch_offsets(side, &group);
}

pub(super) fn inspect(side: &mut Side) {
    let group = shared_group(side);
    look_at(side, &group);
}

fn look_at(side: &mut Side, group: &GroupId) {
    match side.pick(&["find", "list", "describe", "describe", "offsets", "delete offsets", "delete"]) {
        "find" => {
            let (version, request) = (side.version::<FindCoordinatorRequest>(), FindCoordinatorRequest::default());
            let key = group.0.clone();
            side.call(
                version,
                &if version >= 4 { request.with_coordinator_keys(vec![key]) } else { request.with_key(key) },
            );
        }
        "list" => {
            let (version, mut request) = (side.version::<ListGroupsRequest>(), ListGroupsRequest::default());
            request
                .states_filter
                .extend((version >= 4 && side.one_in(2)).then(|| text(side.pick(&["stable", "Empty"]))));
            request
                .types_filter
                .extend((version >= 5 && side.one_in(2)).then(|| text(side.pick(&["Classic", "consumer"]))));
            let mut response = side.aside(version, &request);
            response.groups.retain(|listed| listed.group_id == *group);
            side.note(version, &request, &response);
        }
        "describe" => {
            let version = side.version::<DescribeGroupsRequest>();
            let request =
                DescribeGroupsRequest::default().with_include_authorized_operations(version >= 3 && side.one_in(2));
            side.call(version, &request.with_groups(vec![group.clone()]));
            let version = side.version::<ConsumerGroupDescribeRequest>();
            side.call(version, &ConsumerGroupDescribeRequest::default().with_group_ids(vec![group.clone()]));
        }
        "offsets" => fetch_offsets(side, group),
        "delete offsets" => {
            let partition =
                offset_delete_request::OffsetDeleteRequestPartition::default().with_partition_index(side.partition());
            let topic = offset_delete_request::OffsetDeleteRequestTopic::default()
                .with_name(side.topic())
                .with_partitions(vec![partition]);
            side.call(0, &OffsetDeleteRequest::default().with_group_id(group.clone()).with_topics(vec![topic]));
        }
        _ => {
            let version = side.version::<DeleteGroupsRequest>();
            side.call(version, &DeleteGroupsRequest::default().with_groups_names(vec![group.clone()]));
        }
    }
}

/// A subscription or an assignment in version 0: one topic, then `rest`, and no user data.
fn consumer_bytes(topic: &TopicName, rest: &[u8]) -> Bytes {
    [&[0, 0, 0, 0, 0, 1, 0, topic.len() as u8], topic.as_bytes(), rest, &[0xff; 4]].concat().into()
}

pub(super) fn live_by_the_classic_protocol(side: &mut Side) {
    let (version, group, topic) = (side.version::<JoinGroupRequest>(), own_group(side), side.topic());
    let instance: Option<StrBytes> = (version >= 5 && side.one_in(3)).then(|| text("first"));
    let protocol = join_group_request::JoinGroupRequestProtocol::default().with_name(text("range"));
    let mut join = JoinGroupRequest::default()
        .with_group_id(group.clone())
        .with_group_instance_id(instance.clone())
        .with_session_timeout_ms(side.mostly(30_000, &[100]))
        .with_rebalance_timeout_ms(30_000)
        .with_protocol_type(text(side.mostly("consumer", &[""])))
        .with_protocols(vec![protocol.with_metadata(consumer_bytes(&topic, &[]))]);
    let joined = loop {
        let joined = side.aside(version, &join);
        if !joined.member_id.is_empty() {
            side.alias(&joined.member_id, "the member");
        }
        side.note(version, &join, &joined);
        match joined.error_code {
            0 => break joined,
            79 => join.member_id = joined.member_id,
            _ => return,
        }
    };

    let (member, version) = ((joined.member_id, joined.generation_id), side.version::<SyncGroupRequest>());
    let assignment = sync_group_request::SyncGroupRequestAssignment::default().with_member_id(member.0.clone());
    let sync = SyncGroupRequest::default()
        .with_group_id(group.clone())
        .with_protocol_type(Some(join.protocol_type))
        .with_protocol_name(joined.protocol_name)
        .with_assignments(vec![assignment.with_assignment(consumer_bytes(&topic, &[0, 0, 0, 1, 0, 0, 0, 0]))]);
    for (id, generation) in [(text("stranger"), member.1), member.clone()] {
        side.call(version, &sync.clone().with_member_id(id).with_generation_id(generation));
    }
    for _ in 0..4 {
        let (version, (id, generation)) = (side.version::<HeartbeatRequest>(), claiming(side, &member));
        let heartbeat =
            HeartbeatRequest::default().with_group_id(group.clone()).with_member_id(id).with_generation_id(generation);
        side.call(version, &heartbeat.with_group_instance_id(instance.clone().filter(|_| version >= 3)));
        let (version, by) = (side.version::<OffsetCommitRequest>(), claiming(side, &member));
        commit(side, version, &group, (by.0, by.1.min(member.1)));
        look_at(side, &group);
    }
    for id in [text("stranger"), member.0] {
        let (version, leave) =
            (side.version::<LeaveGroupRequest>(), LeaveGroupRequest::default().with_group_id(group.clone()));
        let members = vec![leave_group_request::MemberIdentity::default().with_member_id(id.clone())];
        side.call(version, &if version >= 3 { leave.with_members(members) } else { leave.with_member_id(id) });
    }
    look_at(side, &group);
}

pub(super) fn live_by_the_consumer_protocol(side: &mut Side) {
    let (version, group) = (side.version::<ConsumerGroupHeartbeatRequest>(), own_group(side));
    let bare = ConsumerGroupHeartbeatRequest::default().with_group_id(group.clone()).with_member_id(text("the member"));
    let mut join = (bare.clone().with_rebalance_timeout_ms(30_000))
        .with_instance_id(side.one_in(3).then(|| text("first")))
        .with_rack_id(side.one_in(3).then(|| text("a")))
        .with_subscribed_topic_names(Some(vec![side.topic(), side.topic()]))
        .with_server_assignor(side.pick(&[None, Some("range"), Some("uniform")]).map(text))
        .with_topic_partitions(Some(Vec::new()));
    let faulty = match side.pick(&["assignor", "timeout", "topics", "pattern", "epoch"]) {
        "assignor" => join.clone().with_server_assignor(Some(text("best"))),
        "timeout" => join.clone().with_rebalance_timeout_ms(-1),
        "pattern" if version >= 1 => join.clone().with_subscribed_topic_regex(Some(text("["))),
        "epoch" => join.clone().with_member_epoch(-3),
        _ => join.clone().with_subscribed_topic_names(None),
    };
    side.call(version, &faulty);
    let joined = side.call(version, &join);
    let owned = joined.assignment.into_iter().flat_map(|it| it.topic_partitions).map(|it| {
        consumer_group_heartbeat_request::TopicPartitions::default()
            .with_topic_id(it.topic_id)
            .with_partitions(it.partitions)
    });
    let member = (bare.member_id.clone(), joined.member_epoch);
    side.call(version, &bare.clone().with_member_epoch(member.1).with_topic_partitions(Some(owned.collect())));
    for _ in 0..4 {
        let (id, epoch) = claiming(side, &member);
        side.call(version, &bare.clone().with_member_id(id).with_member_epoch(epoch.max(member.1)));
        let (version, (id, epoch)) = (side.pick(&[9, 10]), claiming(side, &member));
        commit(side, version, &group, (id, epoch.max(member.1)));
        look_at(side, &group);
    }
    if join.instance_id.is_some() {
        join.member_id = text("its successor");
        side.call(version, &join);
        side.call(version, &bare.clone().with_instance_id(join.instance_id.clone()).with_member_epoch(-2));
        side.call(version, &join);
    }
    side.call(version, &bare.with_member_id(join.member_id).with_member_epoch(-1));
    look_at(side, &group);
}
