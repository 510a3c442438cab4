//! A member of a group: it joins, is assigned, and then fetches, commits and sends heartbeats until told to stop. It starts
//! with the classic protocol, and may change to the [other](super::consumer) as a restarted application would.

use std::convert::Infallible;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    FetchRequest, HeartbeatRequest, LeaveGroupRequest, OffsetCommitRequest, OffsetFetchRequest,
};
use tokio::time::{Instant, sleep};

use super::consumer::Held;
use super::reader::take_batch;
use super::seat::{Seat, Terms};
use super::wire::{Wire, text};
use super::{GROUP, KafkaLoad, PARTITIONS, RETRY_PAUSE, TOPIC};

const TERMS: Terms = Terms { group: GROUP, topic: TOPIC, partitions: PARTITIONS as i32, rebalance_millis: 6_000 };

/// What the members know of one partition.
#[derive(Default)]
pub(super) struct Progress {
    /// Every message before this offset has been read.
    pub(super) handled: u64,
    /// The highest commit that was confirmed.
    confirmed: u64,
    /// The lowest commit that got no clear answer. It may yet arrive, and Kafka's commits may go back.
    in_doubt: Option<u64>,
}

impl Progress {
    /// The group's offset cannot be lower than this.
    fn floor(&self) -> u64 {
        self.confirmed.min(self.in_doubt.unwrap_or(u64::MAX))
    }
}

/// Why a generation has ended for a member.
pub(super) enum Ending {
    /// A stock client would find its coordinator and join again.
    Rejoin,
    Violation(anyhow::Error),
}

impl From<anyhow::Error> for Ending {
    fn from(_: anyhow::Error) -> Self {
        Self::Rejoin
    }
}

macro_rules! promise {
    ($holds:expr, $($why:tt)*) => {
        if !$holds {
            return Err(Ending::Violation(anyhow!($($why)*)));
        }
    };
}

pub(super) use promise;

pub(super) struct Member<'a> {
    pub(super) load: &'a KafkaLoad<'a>,
    pub(super) wire: Wire<'a>,
    pub(super) seat: Seat,
    /// When it changes its protocol, if ever.
    pub(super) converts_at: Option<Instant>,
}

/// A partition, the offset to read next, and the address of its leader.
pub(super) type Position = (i32, u64, String);

impl<'a> Member<'a> {
    pub(super) fn new(load: &'a KafkaLoad<'a>, converts_at: Option<Instant>) -> Self {
        Self { load, wire: Wire::new(load.cluster), seat: Seat::default(), converts_at }
    }

    pub(super) async fn run(mut self) -> Result<Infallible> {
        while !self.is_to_convert() {
            survive(self.one_generation().await).await?;
        }
        let leave =
            LeaveGroupRequest::default().with_group_id(text(GROUP)).with_member_id(std::mem::take(&mut self.seat.id));
        drop(self.wire.call(&self.seat.coordinator, 2, &leave).await);
        let mut held = Held::new(&self.load.cluster.dice);
        loop {
            survive(self.heartbeats(&mut held).await).await?;
        }
    }

    fn is_to_convert(&self) -> bool {
        self.converts_at.is_some_and(|time| time <= Instant::now())
    }

    /// Where to go on in these partitions.
    pub(super) async fn positions(
        &mut self,
        partitions: impl IntoIterator<Item = i32>,
    ) -> Result<Vec<Position>, Ending> {
        let mut positions = Vec::new();
        for partition in partitions {
            positions.push((partition, self.committed(partition).await?, self.wire.leader(TOPIC, partition).await?));
        }
        Ok(positions)
    }

    /// Fetches once from each partition, and commits.
    pub(super) async fn work(&mut self, positions: &mut [Position]) -> Result<(), Ending> {
        for (partition, position, leader) in &mut *positions {
            let next = self.fetch(leader, *partition, *position).await?;
            if next > std::mem::replace(position, next) {
                self.commit(*partition, next).await?;
            }
        }
        if positions.is_empty() {
            sleep(self.load.pace).await;
        }
        Ok(())
    }

    async fn one_generation(&mut self) -> Result<Infallible, Ending> {
        let partitions = self.seat.join(&mut self.wire, TERMS).await?;
        self.load.assignments.update(|count| count + 1);
        let mut positions = self.positions(partitions).await?;
        while !self.is_to_convert() {
            self.work(&mut positions).await?;
            let heartbeat = HeartbeatRequest::default().with_group_id(text(GROUP)).with_member_id(self.seat.id.clone());
            let answer =
                self.wire.call(&self.seat.coordinator, 2, &heartbeat.with_generation_id(self.seat.generation)).await?;
            self.seat.check(answer.error_code)?;
        }
        Err(Ending::Rejoin)
    }

    async fn committed(&mut self, partition: i32) -> Result<u64, Ending> {
        let known = self.load.progress.borrow()[partition as usize].floor();
        let topics =
            vec![OffsetFetchRequestTopic::default().with_name(text(TOPIC)).with_partition_indexes(vec![partition])];
        let request = OffsetFetchRequest::default().with_group_id(text(GROUP)).with_topics(Some(topics));
        let answer = self.wire.call(&self.seat.coordinator, 5, &request).await?;
        self.seat.check(answer.error_code)?;
        let offset = answer.topics[0].partitions[0].committed_offset.max(0) as u64;
        let progress = &self.load.progress.borrow()[partition as usize];
        promise!(offset <= progress.handled, "Kafka's offset {offset} skips messages from {}", progress.handled);
        promise!(offset >= known.min(progress.floor()), "Kafka's offset {offset} has lost the commit of {known}");
        Ok(offset)
    }

    /// Returns where to go on.
    async fn fetch(&mut self, leader: &str, partition: i32, mut next: u64) -> Result<u64, Ending> {
        let asked = FetchPartition::default().with_partition(partition).with_fetch_offset(next as i64);
        let topic =
            FetchTopic::default().with_topic(text(TOPIC)).with_partitions(vec![asked.with_partition_max_bytes(2_000)]);
        let request = FetchRequest::default().with_max_wait_ms(self.load.pace.as_millis() as i32).with_min_bytes(1);
        let answer = self
            .wire
            .call(leader, 12, &request.with_topics(vec![topic]))
            .await?
            .responses
            .remove(0)
            .partitions
            .remove(0);
        self.seat.check(answer.error_code)?;
        let mut records = answer.records.unwrap_or_default();
        while !records.is_empty() {
            let bodies = take_bodies(&mut records).map_err(Ending::Violation)?;
            promise!(bodies == [(next, next.to_string().into())], "Kafka's offset {next} has {bodies:?}");
            next += 1;
        }
        let progress = &mut self.load.progress.borrow_mut()[partition as usize];
        progress.handled = progress.handled.max(next);
        Ok(next)
    }

    async fn commit(&mut self, partition: i32, offset: u64) -> Result<(), Ending> {
        let known = self.load.progress.borrow()[partition as usize].floor();
        let asked = OffsetCommitRequestPartition::default()
            .with_partition_index(partition)
            .with_committed_offset(offset as i64);
        let request = OffsetCommitRequest::default()
            .with_group_id(text(GROUP))
            .with_member_id(self.seat.id.clone())
            .with_generation_id_or_member_epoch(self.seat.generation)
            .with_topics(vec![OffsetCommitRequestTopic::default().with_name(text(TOPIC)).with_partitions(vec![asked])]);
        let code =
            self.wire.call(&self.seat.coordinator, 9, &request).await.map(|it| it.topics[0].partitions[0].error_code);
        let progress = &mut self.load.progress.borrow_mut()[partition as usize];
        match code.as_ref().map(|code| ResponseError::try_from_code(*code)) {
            Ok(None) => {
                promise!(
                    offset >= known.min(progress.floor()),
                    "a deposed Kafka member has set {known} back to {offset}"
                );
                progress.confirmed = progress.confirmed.max(offset);
            }
            Ok(Some(error)) if !error.is_retriable() => {}
            _ => progress.in_doubt = Some(progress.in_doubt.map_or(offset, |lowest| lowest.min(offset))),
        }
        self.seat.check(code?)
    }
}

async fn survive(ended: Result<Infallible, Ending>) -> Result<()> {
    match ended {
        Err(Ending::Violation(error)) => Err(error),
        Err(Ending::Rejoin) => {
            sleep(RETRY_PAUSE).await;
            Ok(())
        }
    }
}

/// The offsets and bodies of the first batch in `records`.
fn take_bodies(records: &mut Bytes) -> Result<Vec<(u64, Bytes)>> {
    let stored = take_batch(records)?;
    let messages = stored.messages(0, stored.first_offset)?;
    Ok(messages
        .map(|stored| stored.map(|it| (it.offset.0, it.message.body.unwrap_or_default())))
        .collect::<Result<_, _>>()?)
}
