//! A member's place in a group of the classic protocol, and the round of joining and syncing that gives it one.

use anyhow::anyhow;
use bytes::{BufMut, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, JoinGroupRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};

use super::member::{Ending, promise};
use super::wire::{Wire, text};

const SESSION_MILLIS: i32 = 6_000;

/// What all members of a group agree on.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub(super) group: &'static str,
    pub(super) topic: &'static str,
    pub(super) partitions: i32,
    pub(super) rebalance_millis: i32,
}

#[derive(Default)]
pub(super) struct Seat {
    pub(super) coordinator: String,
    pub(super) id: StrBytes,
    /// Or its epoch.
    pub(super) generation: i32,
}

impl Seat {
    /// Goes on only without an error, and takes one that ends a stock client for a violation.
    pub(super) fn check(&mut self, code: i16) -> Result<(), Ending> {
        match ResponseError::try_from_code(code) {
            None => return Ok(()),
            Some(ResponseError::UnknownMemberId | ResponseError::FencedMemberEpoch) => self.id = StrBytes::default(),
            Some(
                ResponseError::RebalanceInProgress | ResponseError::IllegalGeneration | ResponseError::StaleMemberEpoch,
            ) => {}
            Some(error) => promise!(error.is_retriable(), "a Kafka consumer would give up on {error}"),
        }
        Err(Ending::Rejoin)
    }

    /// Returns the member's partitions.
    pub(super) async fn join(&mut self, wire: &mut Wire<'_>, terms: Terms) -> Result<Vec<i32>, Ending> {
        self.coordinator = wire.coordinator(terms.group).await?;
        let mut subscription = vec![0, 0];
        ConsumerProtocolSubscription::default().with_topics(vec![text(terms.topic)]).encode(&mut subscription, 0)?;
        let protocol =
            JoinGroupRequestProtocol::default().with_name(text("roundrobin")).with_metadata(subscription.into());
        let join = JoinGroupRequest::default()
            .with_group_id(text(terms.group))
            .with_member_id(self.id.clone())
            .with_session_timeout_ms(SESSION_MILLIS)
            .with_rebalance_timeout_ms(terms.rebalance_millis)
            .with_protocol_type(text("consumer"))
            .with_protocols(vec![protocol]);
        let joined = wire.call(&self.coordinator, 3, &join).await?;
        self.check(joined.error_code)?;
        (self.id, self.generation) = (joined.member_id, joined.generation_id);

        // Only the leader is told of the members.
        let assignments = (0..).zip(&joined.members).map(|(place, member)| {
            let share = (place..terms.partitions).step_by(joined.members.len()).collect();
            let topics = vec![TopicPartition::default().with_topic(text(terms.topic)).with_partitions(share)];
            let mut bytes = BytesMut::new();
            bytes.put_i16(0);
            ConsumerProtocolAssignment::default().with_assigned_partitions(topics).encode(&mut bytes, 0)?;
            Ok(SyncGroupRequestAssignment::default()
                .with_member_id(member.member_id.clone())
                .with_assignment(bytes.freeze()))
        });
        let sync = SyncGroupRequest::default()
            .with_group_id(text(terms.group))
            .with_member_id(self.id.clone())
            .with_generation_id(self.generation)
            .with_assignments(assignments.collect::<anyhow::Result<_>>()?);
        let synced = wire.call(&self.coordinator, 2, &sync).await?;
        self.check(synced.error_code)?;
        promise!(!synced.assignment.is_empty(), "a Kafka member has got no assignment");
        let assigned = ConsumerProtocolAssignment::decode(&mut synced.assignment.slice(size_of::<i16>()..), 0)?;
        Ok(assigned.assigned_partitions.into_iter().flat_map(|topic| topic.partitions).collect())
    }
}
