//! Which of the messages that are read are shown.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use tidelog_client::subscription::Filter;
use tidelog_client::{Client, ConsumerOptions, Message, Offset, Position, Timestamp};
use tidelog_proto::json::parse_filter;

use crate::client::CALLS_AT_ONCE;

#[derive(Args)]
pub(super) struct Choice {
    /// Only messages with this key
    #[arg(long, value_name = "K", conflicts_with = "group")]
    key: Option<String>,
    /// Only messages that pass, as for a subscription: '{"headers": {"type": ["paid", "refunded"]}}'
    #[arg(long, value_name = "JSON", value_parser = parse_filter, conflicts_with = "group")]
    filter: Option<Filter>,
    /// Start with the newest N messages of all partitions together
    #[arg(long, value_name = "N", conflicts_with_all = ["group", "from"])]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=10_000_000))]
    last: Option<u64>,
}

impl Choice {
    pub(super) fn takes_all(&self) -> bool {
        self.key.is_none() && self.filter.is_none()
    }

    pub(super) fn passes(&self, message: &Message) -> bool {
        self.key.as_ref().is_none_or(|key| message.key.as_deref() == Some(key.as_bytes()))
            && self.filter.as_ref().is_none_or(|filter| filter.passes(message))
    }

    /// Where `--last` begins in each of these partitions, or in all. It reads the candidates once, and keeps only their places.
    pub(super) async fn starts(
        &self,
        client: &Client,
        topic: &str,
        only: &[u32],
        options: ConsumerOptions,
    ) -> anyhow::Result<BTreeMap<u32, Offset>> {
        let Some(last) = self.last else { return Ok(BTreeMap::new()) };
        let mut starts = BTreeMap::new();
        if self.takes_all() {
            let all = client.topic(topic).await?.partitions.into_iter().map(|it| it.partition);
            let chosen = stream::iter(all.filter(|it| only.is_empty() || only.contains(it)));
            let start = async |partition| anyhow::Ok((partition, client.offset_of_last(topic, partition, last).await?));
            starts = chosen.map(start).buffered(CALLS_AT_ONCE).try_collect().await?;
        }
        let options = options.from(Position::Earliest).resume(starts.clone()).until_end(true);
        let (mut consumer, mut newest, mut times) =
            (client.consumer(topic, options).await?, BinaryHeap::new(), BTreeMap::new());
        while let Some(stored) = consumer.next().await? {
            starts.insert(stored.partition, stored.offset + 1);
            // A partition's log has the last word where its timestamps go back.
            let time: &mut Option<Timestamp> = times.entry(stored.partition).or_default();
            *time = stored.message.timestamp.max(*time);
            if self.passes(&stored.message) {
                newest.push(Reverse((*time, stored.partition, stored.offset)));
            }
            if newest.len() as u64 > last {
                newest.pop();
            }
        }
        for Reverse((_, partition, offset)) in newest {
            starts.entry(partition).and_modify(|start| *start = offset.min(*start));
        }
        Ok(starts)
    }
}
