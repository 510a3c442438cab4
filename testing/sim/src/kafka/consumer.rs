//! A member's life under the consumer protocol. It keeps its partitions through errors and changes of coordinator, and says
//! what it has only when that has changed or an answer may have been lost.

use std::collections::BTreeSet;
use std::convert::Infallible;

use anyhow::anyhow;
use kafka_protocol::messages::ConsumerGroupHeartbeatRequest;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;

use super::member::{Ending, Member, promise};
use super::wire::text;
use super::{GROUP, TOPIC};
use crate::dice::Dice;

const REBALANCE_MILLIS: i32 = 20_000;

pub(super) struct Held {
    /// The member keeps it for all its life, and so joins again under it.
    id: String,
    assignor: &'static str,
    topics: Vec<TopicPartitions>,
}

impl Held {
    pub(super) fn new(dice: &Dice) -> Self {
        Self {
            id: format!("member-{}", dice.between(0..=1 << 40)),
            assignor: dice.pick(&["uniform", "range"]),
            topics: Vec::new(),
        }
    }

    fn partitions(&self) -> BTreeSet<i32> {
        self.topics.iter().flat_map(|topic| &topic.partitions).copied().collect()
    }
}

impl Member<'_> {
    pub(super) async fn heartbeats(&mut self, held: &mut Held) -> Result<Infallible, Ending> {
        if self.seat.id.is_empty() {
            (self.seat.id, self.seat.generation, held.topics) = (text(&held.id), 0, Vec::new());
        }
        self.seat.coordinator = self.wire.coordinator(GROUP).await?;
        let bare =
            ConsumerGroupHeartbeatRequest::default().with_group_id(text(GROUP)).with_member_id(self.seat.id.clone());
        let mut request = (bare.clone().with_rebalance_timeout_ms(REBALANCE_MILLIS))
            .with_subscribed_topic_regex(Some(text(&format!("{TOPIC}|no-such-topic"))))
            .with_server_assignor(Some(text(held.assignor)))
            .with_topic_partitions(Some(held.topics.clone()));
        let mut positions = None;
        loop {
            let answer =
                self.wire.call(&self.seat.coordinator, 1, &request.with_member_epoch(self.seat.generation)).await?;
            self.seat.check(answer.error_code)?;
            promise!(answer.member_epoch >= self.seat.generation.max(1), "a Kafka member's epoch has gone back");
            (self.seat.generation, request) = (answer.member_epoch, bare.clone());
            if let Some(assignment) = answer.assignment {
                let topics = assignment.topic_partitions.into_iter();
                held.topics =
                    Vec::from_iter(topics.map(|it| {
                        TopicPartitions::default().with_topic_id(it.topic_id).with_partitions(it.partitions)
                    }));
                (request.topic_partitions, positions) = (Some(held.topics.clone()), None);
            }
            let positions = match &mut positions {
                Some(positions) => positions,
                none => none.insert(self.positions(held.partitions()).await?),
            };
            self.work(positions).await?;
        }
    }
}
