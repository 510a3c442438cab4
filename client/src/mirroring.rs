//! What `tidelog mirror` needs of the clusters on both of its sides. It is no part of this crate's API.

use std::sync::Arc;

use tidelog_proto::batch::Batch;
use tidelog_proto::wire::batch::v1::publish_stream_response::Outcome;
use tidelog_proto::wire::batch::v1::{
    FETCH, FetchRequest, PUBLISH_STREAM, Placement, PublishRequest, PublishStreamRequest, Target,
};
use tidelog_proto::wire::mirror::v1 as wire;
use tidelog_proto::wire::v1::{GetTopicRequest, Topic};
use tidelog_proto::{Acks, Error, Fetched, Offset, Position, Result, SettingsChange, limits};
use tokio::time::timeout;

use crate::Client;
use crate::brokers::no_answer;
use crate::call::{call, present};
use crate::routes::{Route, Routes};

/// Makes a topic the mirror of `source`, and creates it if need be. One that has been cut over to stays so.
pub async fn begin(client: &Client, name: &str, settings: SettingsChange, source: &str) -> Result<Topic> {
    let request =
        wire::BeginMirrorRequest { name: name.to_owned(), settings: Some(settings.into()), source: source.to_owned() };
    present(call!(client, repeatable_write, mirrors.begin_mirror(request))?.topic)
}

/// Whether a topic still takes copies.
pub async fn is_mirror(client: &Client, name: &str) -> Result<bool> {
    let request = GetTopicRequest { name: name.to_owned(), without_ends: true, ..GetTopicRequest::default() };
    Ok(!present(call!(client, read, topics.get_topic(request))?.topic)?.mirror_of.is_empty())
}

/// Has a mirror take publishes.
pub async fn end(client: &Client, name: &str) -> Result<()> {
    call!(client, repeatable_write, mirrors.end_mirror(wire::EndMirrorRequest { name: name.to_owned() })).map(drop)
}

/// A topic's partitions, batch by batch. Each call is tried once, and is safe to repeat.
pub struct Batches(Arc<Routes>);

impl Batches {
    /// Those of the topic that has this name now.
    pub async fn open(client: &Client, topic: &str) -> Result<Self> {
        Routes::open(&client.brokers, topic, false).await.map(Self)
    }

    /// The topic's id.
    pub fn topic_id(&self) -> u64 {
        self.0.topic_id
    }

    /// What is committed from `offset` on.
    pub async fn fetch(&self, partition: u32, offset: Offset) -> Result<Fetched> {
        self.0.check_partition(partition).await?;
        let route = self.0.route_for_reading(partition);
        let (target, from) = (Some(self.0.target(partition, &route)), Some(Position::Offset(offset).into()));
        let fetching = async {
            let answer =
                FETCH.call(route.broker.channel(), FetchRequest { target, from, ..FetchRequest::default() }).await;
            Fetched::try_from(route.broker.answered(answer, Error::from_read)?)
        };
        self.once(partition, &route, fetching).await
    }

    /// Stores copies, in order.
    pub async fn store(&self, partition: u32, copies: Vec<(Placement, Batch)>) -> Result<()> {
        self.0.check_partition(partition).await?;
        let (route, count) = (self.0.route(partition), copies.len());
        let (target, acks) = (self.0.target(partition, &route), Acks::Majority.to_wire());
        let requests = copies.into_iter().zip(0..).map(move |((placement, batch), tag)| {
            let target = Some(Target { placement: Some(placement), ..target.clone() });
            PublishStreamRequest { tag, publish: Some(PublishRequest { target, batch: batch.into(), acks }) }
        });
        let storing = async {
            let opened = PUBLISH_STREAM.open(route.broker.channel(), futures::stream::iter(requests)).await;
            let (mut answers, mut failures) = (route.broker.answered(opened, Error::from_write)?, Vec::new());
            for _ in 0..count {
                let answer = answers.message().await.map_err(|status| Error::from_write(&status))?;
                let answer = answer.ok_or_else(|| Error::outcome_unknown("the broker ended the stream"))?;
                if !matches!(answer.outcome, Some(Outcome::Published(_))) {
                    failures.push(answer);
                }
            }
            // The first failure is the cause of the later ones.
            match failures.into_iter().min_by_key(|answer| answer.tag).map(|answer| answer.outcome) {
                None => Ok(()),
                Some(Some(Outcome::Error(error))) => Err(error.into()),
                Some(_) => Err(Error::outcome_unknown("the broker's answer is empty")),
            }
        };
        self.once(partition, &route, storing).await
    }

    /// Has a partition go on at `to`, which `is_start` of its source or not.
    pub async fn skip(&self, partition: u32, (from, to): (Offset, Offset), is_start: bool) -> Result<()> {
        let Routes { brokers, topic, topic_id, .. } = &*self.0;
        let request = wire::SkipOffsetsRequest {
            topic: topic.clone(),
            topic_id: *topic_id,
            partition,
            from: from.0,
            to: to.0,
            is_start,
        };
        call!(Client { brokers: brokers.clone() }, repeatable_write, mirrors.skip_offsets(request))?;
        self.0.refresh();
        Ok(())
    }

    /// Gives up on a call whose broker is silent, or no longer the owner.
    async fn once<T>(&self, partition: u32, route: &Route, call: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::select! {
            biased;
            outcome = timeout(limits::ANSWER_TIME, call) => outcome.unwrap_or_else(|_| {
                route.broker.mark_unreachable();
                Err(no_answer(limits::ANSWER_TIME).within(&route.broker.address))
            }),
            () = self.0.until_moved(partition, route) => Err(Error::unavailable("the partition has another owner")),
        };
        outcome.inspect_err(|_| self.0.refresh())
    }
}
