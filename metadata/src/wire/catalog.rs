//! The catalog's records.

use std::collections::BTreeMap;
use std::ops::Range;

use prost::Message;
use tidelog_proto::wire::state::v1::Tally;
use tidelog_proto::{GroupId, Offset, PartitionId, SubscriptionId};

use super::mapping::{by_cases, by_fields, by_functions, by_variants, required_in_fields};
use super::pb::change::Change as Kind;
use super::{Wire, pb};
use crate::*;
use crate::{Deletion, Mirror};

const PIECE_BYTES: usize = 256 << 10;

/// Groups changes into pieces that are small enough to send or store one at a time. The flag marks the last piece,
/// and there always is one.
pub(crate) fn in_pieces(changes: impl Iterator<Item = Change>) -> impl Iterator<Item = (Vec<pb::Change>, bool)> {
    let (mut changes, mut ended) = (changes.map(pb::Change::from).peekable(), false);
    std::iter::from_fn(move || {
        if ended {
            return None;
        }
        let (mut piece, mut size_bytes) = (Vec::new(), 0);
        while let Some(change) = changes.next_if(|_| size_bytes < PIECE_BYTES) {
            size_bytes += change.encoded_len();
            piece.push(change);
        }
        ended = changes.peek().is_none();
        Some((piece, ended))
    })
}

by_variants! {
    Change = Change.change: Kind;
    messages {}
    values {
        Counters, Node, NodeRemoved, Topic, TopicRemoved, Partition, PartitionRemoved, Segment, SegmentRemoved, Store, Claim,
        ClaimRemoved, Group, GroupRemoved, Member, MemberRemoved, OffsetRemoved, Subscription, SubscriptionRemoved,
        FloorRemoved, TokenRemoved
    }
    bookie, position: [Change::Progress(bookie, position)] [Kind::Progress(pb::Progress { bookie, position })];
    group, partition, offset:
        [Change::Offset((group, partition), offset)] [Kind::Offset(pb::GroupOffset { group, partition, offset })];
    group, partition, offset:
        [Change::Commit((group, partition), offset)] [Kind::Commit(pb::Commit { group, partition, offset })];
    group, roster: [Change::Roster(group, roster)] [Kind::Roster(pb::RosterChange { group, roster })];
    group, partition, note: [Change::Note((group, partition), note)] [Kind::Note(pb::NoteChange { group, partition, note })];
    partition, subscription, generation, offset:
        [Change::Floor((partition, subscription), Floor { generation, offset })]
        [Kind::Floor(pb::Floor { partition, subscription, generation, offset })];
    name, group: [Change::ShareGroup(name, group)] [Kind::ShareGroup(pb::ShareGroupChange { name, group })];
    credential: [Change::Token(credential)] [Kind::Token(credential)];
    producer, pending: [Change::Pending(producer, pending)] [Kind::Pending(pb::PendingChange { producer, pending })];
}

by_fields! {
    Counters = Counters { cluster, last_topic, last_partition, last_group, last_subscription, format, token_changes as revoked_tokens, time }
    Node = Node { registration, up, leaving, lost, writable, free_bytes, reserve_bytes }
    Topic = Topic {
        id, name, settings, partitions, creation_token, growths, growing_from, former_partitions, kafka_settings,
        deletion, restores, mirror
    }
    Deletion = Deletion { at, keep as keep_ms, ends_at }
    Mirror = Mirror { source, has_ended }
    Growth = Growth { ends }
    Segment = Segment { id, epoch, ensemble, seal, sealed_at, object }
    Seal = Seal { end, first_offset, next_offset, latest_timestamp, appended_at, size_bytes, has_transactions }
    Object = Object { claim, size_bytes, index_at, level, oldest_tombstone, manifest, carrier }
    Manifest = Manifest { first_segment, objects, page_depth }
    Turn = Turn { number, token }
    Group = Group { id, name }
    ShareGroup = ShareGroup { exists, subscriptions, created, settings }
    Credential = Token { digest, token, is_replaced, scram }
    ShareEdit = ShareEdit { added, created, dropped }
    GroupMember = GroupMember { key, terms, attachment, assignment, assigned, revoked }
    Terms = Terms {
        instance, label, topics, session_timeout as session_timeout_ms, processing_timeout as processing_timeout_ms,
        kafka
    }
    Sleeper = Sleeper { tally, has_letters }
    Attachment = Attachment { broker, token }
    Subscription = Subscription {
        key, name, settings, revision, token, is_temporary as temporary, workers, former_dead_letter_topics, sqs, deletion,
        restores, former_filters
    }
    FormerFilter = FormerFilter { filter, ends }
}

by_cases! { MemberKey = pb::MemberKey; group, member: [(group, member)] [pb::MemberKey { group, member }]; }
by_cases! {
    SubscriptionKey = pb::SubscriptionKey;
    topic, subscription: [(topic, subscription)] [pb::SubscriptionKey { topic, subscription }];
}
by_cases! { Range<Offset> = pb::Deferred; start, end: [Range { start, end }] [pb::Deferred { start, end }]; }
by_fields! { Deferral = Deferral { end, offsets } }
by_cases! { Range<Offset> = pb::Hole; start, end: [Range { start, end }] [pb::Hole { start, end }]; }
by_cases! {
    Partition = pb::Partition;
    id, topic, number, owner, epoch, successor, start, messages, state, queues, upkeep:
    [Partition { id, topic, number, owner, epoch, successor, start, next_segments: [messages, state, queues], upkeep }]
    [pb::Partition {
        id, topic, number, owner, epoch, successor, start, upkeep,
        next_message_segment: messages, next_state_segment: state, next_queue_segment: queues
    }];
}

by_functions! {
    [Tally] = [Option<Tally>]: |it| Some(it), |wire, _| Ok(wire.unwrap_or_default());
    [BTreeMap<SubscriptionId, Sleeper>] = [pb::Sleepers]:
        |it| pb::Sleepers { queues: it.to_wire() }, |wire, field| Wire::from_wire(wire.queues, field);
}
required_in_fields!(BTreeMap<SubscriptionId, Sleeper> = pb::Sleepers);

// The keys of what is removed are sent as a record without its value.
by_functions! {
    [(GroupId, PartitionId)] = [pb::GroupOffset]:
        |(group, partition)| pb::GroupOffset { group: group.0, partition: partition.0, offset: 0 },
        |wire, _| Ok((GroupId(wire.group), PartitionId(wire.partition)));
    [(PartitionId, SubscriptionId)] = [pb::Floor]:
        |(partition, it)| pb::Floor { partition: partition.0, subscription: it.0, ..Default::default() },
        |wire, _| Ok((PartitionId(wire.partition), SubscriptionId(wire.subscription)));
}
